// A text or an image, whose tokens can be chosen, and are shaded by where the chosen query looked.

const SHADES = 48;
const RIGHT_TO_LEFT = /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]/;
const NARROW = /^ ?[\p{P}|`´ijlI]$/u; // too thin to hit, unless it is given room

class TokenPanel {
  static made = 0;

  constructor(sequence) {
    this.sequence = sequence;
    this.id = `tokens-${TokenPanel.made++}`;
    this.firstPatch = sequence.image?.first ?? sequence.labels.length;
    this.hasPieces = sequence.labels.includes("");
    this.roles = []; // "query", "key" or both
    this.looks = new Map(); // each element's shading, as it was last set
    // An element for each token. The pieces of one character share theirs, so that it stays readable.
    this.elements = [];
    sequence.labels.forEach((label, index) => {
      this.elements.push(
        label === "" && index ? this.elements.at(-1) : this.tokenElement(label, index),
      );
    });
    this.box = element("div", {
      class: sequence.image ? "text image" : "text",
      tabindex: 0,
      role: "listbox",
    });
    this.box.append(this.words(), ...(sequence.image ? this.pictures(sequence.image) : []));
    this.caption = element("figcaption", { class: "muted" });
    this.figure = element("figure", {}, this.caption, this.box);
    this.listen();
  }

  tokenElement(label, index) {
    const token = element("span", {
      class: "token",
      role: "option",
      id: `${this.id}-${index}`,
      "data-index": index,
    });
    if (index >= this.firstPatch) token.ariaLabel = label;
    else token.textContent = visible(label).replaceAll("↵", "↵\n");
    if (this.sequence.padding.values[index]) token.classList.add("padding");
    if (this.sequence.labels[index + 1] === "") token.classList.add("split");
    if (index === this.sequence.measured) token.classList.add("measured");
    if (NARROW.test(label)) token.classList.add("narrow");
    return token;
  }

  words() {
    const words = element("div", { class: "words" });
    for (const token of new Set(this.elements.slice(0, this.firstPatch))) {
      if (/^ \S/.test(token.textContent)) {
        // the space before a word stays unshaded
        token.textContent = token.textContent.slice(1);
        if (words.lastChild) words.append(" ");
      }
      words.append(token);
    }
    return words;
  }

  pictures(image) {
    const { rows, columns, first } = image;
    const [height, width] = image.pixels.shape;
    const style = `aspect-ratio: ${width} / ${height};
      grid-template: repeat(${rows}, 1fr) / repeat(${columns}, 1fr)`;
    return [
      element(
        "div",
        { class: "picture", style },
        pictureCanvas(image, true),
        ...this.elements.slice(first),
      ),
      element("div", { class: "picture original", style }, pictureCanvas(image, false)),
    ];
  }

  /** What a click or an arrow key chooses here. Shift asks for the other role. */
  roleFor({ shiftKey }) {
    if (this.roles.length === 1) return this.roles[0];
    return shiftKey === (state.picks === "query") ? "key" : "query";
  }

  /** The token under the pointer, or null. The pieces of a character lie side by side. */
  indexAt({ target, clientX, clientY }) {
    if (target.matches(".original canvas")) {
      const { rows, columns, first } = this.sequence.image;
      const { left, top, width, height } = target.getBoundingClientRect();
      const patch = (share, patches) => clamp(Math.floor(share * patches), 0, patches - 1);
      return (
        first +
        patch((clientY - top) / height, rows) * columns +
        patch((clientX - left) / width, columns)
      );
    }
    if (!target.dataset.index) return null;
    const { first, pieces } = piecesOf(this.sequence, Number(target.dataset.index));
    const { left, right, width } = target.getBoundingClientRect();
    const along = RIGHT_TO_LEFT.test(target.textContent) ? right - clientX : clientX - left;
    return first + clamp(Math.floor((along / width) * pieces), 0, pieces - 1);
  }

  listen() {
    const on = (name, handle) => this.box.addEventListener(name, handle);
    on("mousedown", (event) => event.shiftKey && getSelection().removeAllRanges());
    on("click", (event) => {
      const index = this.indexAt(event);
      if (index !== null) chooseToken(this.roleFor(event), index);
    });
    on("keydown", (event) => {
      const role = this.roleFor(event);
      const next = stepAmong(this.elements, focusOf(state)[role], event.key);
      if (next === null) return;
      event.preventDefault();
      chooseToken(role, next);
    });
    const point = (event) => {
      const index = event.pointerType === "touch" ? null : this.indexAt(event);
      update({
        pointer: index === null ? null : { ...pointOf(event), over: { panel: this, index } },
      });
    };
    on("pointermove", point);
    on("pointerover", point); // the text may scroll under a resting pointer
    on("pointerleave", () => update({ pointer: null }));
  }

  serveAs(roles, caption) {
    this.roles = roles;
    this.caption.textContent = caption;
    this.box.ariaLabel = `${caption || "Tokens"}. Arrow keys choose one.`;
  }

  draw(state, row, matches) {
    const chosen = (role) => (this.roles.includes(role) ? state[role] : null);
    this.shade(this.roles.includes("key") ? row : null, state.theme);
    this.markMatches(matches);
    this.markKey(chosen("key"), state.text);
    this.markQuery(chosen("query"), state.text);
  }

  markQuery = memo((index, _size) => this.mark("query", index));
  markKey = memo((index, _size) => this.mark("key", index));

  mark(role, index) {
    for (const token of this.box.querySelectorAll(`.${role}`)) {
      token.classList.remove(role);
      token.ariaSelected = token.matches(".query, .key");
    }
    if (index === null) return;
    const token = this.elements[index];
    token.classList.add(role);
    token.ariaSelected = true;
    this.box.setAttribute("aria-activedescendant", token.id);
    reveal(this.box, token);
  }

  markMatches = memo((matches) => {
    for (const token of this.box.querySelectorAll(".found")) token.classList.remove("found");
    const own = matches.filter(({ panel }) => panel === this);
    for (const { first, last } of own) {
      for (let index = first; index <= last; index++) this.elements[index].classList.add("found");
    }
    if (own.length) reveal(this.box, this.elements[own[0].first]);
  });

  /** Touches only the elements whose shade changes, since there may be tens of thousands. */
  shade = memo((row, _theme) => {
    const weights = new Map(); // of each element, so a character has the sum of its pieces
    this.elements.forEach((token, index) => {
      const weight = row?.values[index] ?? 0;
      const before = weights.get(token) ?? HIDDEN;
      weights.set(token, before === HIDDEN ? weight : before + Math.max(weight, 0));
    });
    const peak = largest([...weights.values()]);
    const patches = row && this.sequence.image && patchColours(row, this.sequence.image);
    for (const [token, weight] of weights) {
      const patch = token.dataset.index - this.firstPatch;
      const look =
        patch < 0 ? wordStyle(weight, peak) : `background: ${patches?.[patch] ?? "none"}`;
      token.classList.toggle("unseen", weight === HIDDEN);
      if (look !== (this.looks.get(token) ?? "")) token.style.cssText = look;
      this.looks.set(token, look);
    }
  });

  describe(index, row) {
    const name = quotedToken(this.sequence, index);
    if (this.sequence.padding.values[index]) return `${name}: padding`;
    return this.roles.includes("key") ? `${name}: ${formatWeight(row.at(index))}` : name;
  }
}

function wordStyle(weight, peak) {
  const shade = Math.round(SHADES * strength(weight, peak));
  const colour = sequential(shade / SHADES);
  return shade ? `background: ${cssColour(colour)}; color: ${inkOn(colour)}` : "";
}
