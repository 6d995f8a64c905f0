// A text or an image, whose tokens can be chosen, and shaded by where the chosen one looked.

const SHADES = 48;
const UNSEEN = -1;

class TokenPanel {
  static made = 0;

  constructor(sequence, onChoose) {
    this.sequence = sequence;
    this.id = `tokens-${TokenPanel.made++}`;
    this.firstPatch = sequence.image?.first ?? Infinity;
    this.tokens = sequence.labels.map((label, index) => this.token(label, index));
    this.shades = new Int8Array(this.tokens.length);
    this.panel = element("div", { class: sequence.image ? "text image" : "text", tabindex: 0 });
    const words = element("div");
    for (const token of this.tokens.slice(0, this.firstPatch)) {
      if (/^ \S/.test(token.textContent)) { // the space before a word stays unshaded
        token.textContent = token.textContent.slice(1);
        if (words.lastChild) words.append(" ");
      }
      words.append(token);
    }
    this.panel.append(words, ...(sequence.image ? [this.picture(sequence.image)] : []));

    this.panel.addEventListener("click", ({ target }) => {
      const index = this.tokens.indexOf(target);
      if (this.choosable && index >= 0) onChoose(index);
    });
    this.panel.addEventListener("keydown", (event) => {
      const next = this.choosable ? stepAmong(this.tokens, this.chosen, event.key) : null;
      if (next === null) return;
      event.preventDefault();
      onChoose(next);
    });
    this.panel.addEventListener("pointerover", ({ target }) => {
      const index = this.tokens.indexOf(target);
      if (index >= 0) target.title = this.describe(index);
    });
  }

  token(label, index) {
    const token = element("span", { class: "token", role: "option", id: `${this.id}-${index}` });
    if (index >= this.firstPatch) token.setAttribute("aria-label", label);
    else token.textContent = visible(label).replaceAll("↵", "↵\n");
    if (this.sequence.padding.values[index]) token.classList.add("padding");
    return token;
  }

  picture({ rows, columns, first, pixels: { shape: [height, width], values } }) {
    const canvas = element("canvas", { width, height });
    const image = new ImageData(width, height);
    image.data.fill(255);
    for (let i = 0; i < width * height; i++) image.data.set(values.subarray(3 * i, 3 * i + 3), 4 * i);
    canvas.getContext("2d").putImageData(image, 0, 0);
    const style = `aspect-ratio: ${width} / ${height};
      grid-template: repeat(${rows}, 1fr) / repeat(${columns}, 1fr)`;
    return element("div", { class: "picture", style }, canvas, ...this.tokens.slice(first));
  }

  /** Whether these are the queries, of which one is chosen, and not only the keys. */
  serveAs(choosable, name) {
    this.choosable = choosable;
    this.panel.setAttribute("role", choosable ? "listbox" : "group");
    this.panel.setAttribute("aria-label", name);
    this.tokens[this.chosen]?.removeAttribute("aria-selected");
    this.shade(null);
  }

  mark(index) {
    this.tokens[this.chosen]?.removeAttribute("aria-selected");
    this.chosen = index;
    this.tokens[index].setAttribute("aria-selected", true);
    this.panel.setAttribute("aria-activedescendant", this.tokens[index].id);
    this.reveal(index);
  }

  reveal(index) {
    reveal(this.panel, this.tokens[index]);
  }

  /** Touches only the tokens whose shade changes, since there may be tens of thousands. */
  shade(row, afresh = false) {
    this.row = row;
    const largest = (values) => values.reduce((most, x) => (x > most ? x : most), 0);
    const peak = row && largest(row.values);
    // The class token often takes most of the weight, which would leave the whole image dark.
    const patchPeak = row && this.sequence.image && largest(row.values.subarray(this.firstPatch));
    this.tokens.forEach((token, index) => {
      const isPatch = index >= this.firstPatch;
      let shade = isPatch ? SHADES : 0;
      if (row?.values[index] === HIDDEN) shade = UNSEEN;
      else if (row) shade = Math.round(SHADES * strength(row.values[index], isPatch ? patchPeak : peak));
      if (shade === this.shades[index] && !afresh && !isPatch) return;
      this.shades[index] = shade;
      token.classList.toggle("unseen", shade === UNSEEN);
      if (isPatch) {
        token.style.background = `rgb(8 12 24 / ${0.9 * (1 - Math.max(shade, 0) / SHADES)})`;
        return;
      }
      const colour = sequential(shade / SHADES);
      token.style.background = shade > 0 ? cssColour(colour) : "";
      token.style.color = shade > 0 ? inkOn(colour) : "";
    });
  }

  describe(index) {
    const name = `${tokenName(this.sequence, index)} (${index})`, { row } = this;
    if (this.sequence.padding.values[index]) return `${name}: padding`;
    if (!row || (row.kept !== undefined && !row.values[index])) return name;
    return `${name}: ${formatWeight(row.values[index], row.rough)}`;
  }
}
