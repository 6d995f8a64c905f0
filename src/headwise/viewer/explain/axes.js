// What is written along one side of a matrix: positions, tokens, and the heads that own them.

const LINE = 13; // pixels for a line of labels
const BAND = 19;

const textWidth = (() => {
  const context = element("canvas").getContext("2d"),
    known = new Map();
  context.font = `11px ${getComputedStyle(document.documentElement).getPropertyValue("--mono")}`;
  return (text) => {
    if (!known.has(text)) known.set(text, Math.ceil(context.measureText(text).width));
    return known.get(text);
  };
})();

/** KV heads are grey: their numbers are not those of the query heads, which have the colours. */
function colourAsHead(node, head, isKeyHead = false) {
  node.style.setProperty("--head", `var(--${isKeyHead ? "muted" : headColour(head)})`);
  return node;
}

function placed(node, side, start, length) {
  node.style[side ? "left" : "top"] = `${start}px`;
  node.style[side ? "width" : "height"] = `${length}px`;
  return node;
}

class Axis {
  /** `side` is 0 for rows and 1 for columns. `upright` turns the columns' tokens on end. */
  constructor(name, size, side, { narrow, upright, unlabelled, wordless }) {
    Object.assign(this, { name, size, side });
    this.kind = isTokenAxis(name) || name === "1" ? "token" : "feature";
    this.labelled = name !== "1" && !unlabelled;
    const tokens = isTokenAxis(name) && !wordless ? tokensAlong(name) : [];
    this.words = tokens.some((token, index) => token !== `${index}`) ? tokens : null;
    this.upright = Boolean(side && upright && this.words);
    this.headSize = trace.layer[name.split("*")[1]];

    this.indexWidth = textWidth(`${size - 1}`);
    const longest = (side ? 44 : 54) + (narrow ? 0 : side ? 16 : 40);
    this.wordWidth = this.words ? Math.min(Math.max(...this.words.map(textWidth)), longest) : 0;
    const lengthwise = this.indexWidth + (this.words ? this.wordWidth + 5 : 0) + 5;
    const stacked = LINE * (this.words ? 2 : 1) + 2;
    this.labelRoom = !this.labelled ? 0 : side && !this.upright ? stacked : lengthwise;
    this.bandRoom = this.headSize ? BAND : 0;
  }

  /** For the layout: level tokens are best, if they fit whole. */
  rate(unit) {
    if (!this.words || !this.labelled) return 0;
    return this.upright ? -0.1 : this.wordWidth > unit + 3 ? -2 : 0;
  }

  /** The labels of the places in view. Where not all fit, every second, fourth... is written. */
  labels(unit, scroll, length) {
    if (!this.labelled) return [];
    const needed = this.side && !this.upright ? this.indexWidth + 6 : LINE - 2;
    const stride = 2 ** Math.max(Math.ceil(Math.log2(needed / unit)), 0),
      labels = [];
    let index = Math.floor(scroll / unit / stride) * stride;
    for (; index < this.size && index * unit < scroll + length; index += stride) {
      const start = index * unit - scroll,
        word = this.words?.[index];
      if (stride > 1 && (start < -1 || start + needed - 6 > length)) continue;
      const label = element(
        "span",
        stride > 1 ? { class: "sparse" } : {},
        element("i", {}, `${index}`),
      );
      label.classList.toggle("padding", isPadding(this.name, index));
      const isQuery = ["tokens", "n_q"].includes(this.name);
      label.classList.toggle("query", isQuery && index === trace.followed?.query);
      if (word) label.append(element("bdi", { title: word }, word));
      labels.push(placed(label, this.side, start, stride * unit));
    }
    return labels;
  }

  /** A band for each head in view. */
  bands(unit, scroll, length) {
    const bands = [],
      shared = this.name.startsWith("kv_"),
      each = this.headSize;
    for (let head = 0; each && head * each < this.size; head++) {
      const [start, stop] = [head, head + 1].map((edge) =>
        clamp(edge * each * unit - scroll, 0, length),
      );
      const names = [`${shared ? "KV " : ""}head ${head}`, `${head}`, ""];
      const text = names.find((name) => !name || textWidth(name) + 4 <= stop - start);
      const band = colourAsHead(element("span", {}, text), head, shared);
      if (stop > start) bands.push(placed(band, this.side, start, stop - start - 1));
    }
    return bands;
  }
}
