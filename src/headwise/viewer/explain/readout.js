// Under the stage: the arithmetic of the number that is followed, and what the pointer is on.

const FIRST_TERMS = 6;

const readout = {
  numbers: new Map(), // each number written in the arithmetic, and its cell

  /** `made` is a cell of the step's result, or null. */
  showArithmetic(made) {
    const line = byId("arithmetic");
    this.numbers.clear();
    byId("readout").classList.toggle("whole", state.allTerms);
    const arithmetic = made ? sourcesOf(made).arithmetic : [];
    byId("terms").hidden = !arithmetic.some((part) => part.held > FIRST_TERMS);
    byId("terms").setAttribute("aria-pressed", state.allTerms);
    if (!made)
      return line.replaceChildren("Point at a number of the result to light up what made it.");
    line.replaceChildren(
      element("b", {}, ...this.equation(made)),
      arithmetic.length ? " ← " : "",
      ...this.nodes(arithmetic),
    );
  },

  equation(of) {
    const value = valueAt(of);
    return [...cellName(of), " = ", isText(of.name) ? isolated(value) : written(value)];
  },

  nodes(part) {
    if (typeof part === "string") return [part];
    if (Array.isArray(part)) return part.flatMap((inner) => this.nodes(inner));
    if (part.term) return this.sum(part);
    const number = element(
      isText(part.name) ? "bdi" : "span",
      { class: "number" },
      written(valueAt(part)),
    );
    number.classList.toggle("leads-on", stepIndex(part.name) >= 0);
    this.numbers.set(number, part);
    return [number];
  },

  sum({ length, held, term }) {
    const shown = state.allTerms ? held : Math.min(held, FIRST_TERMS),
      nodes = [];
    for (let t = 0; t < shown; t++) {
      nodes.push(t ? " + " : "", element("span", { class: "term" }, ...this.nodes(term(t))));
    }
    if (shown < held) nodes.push(` + … (${length} terms)`);
    else if (shown < length) nodes.push(` + ${length - held} more that the page does not hold`);
    return nodes;
  },

  /** `pointed` is any cell, or null. Its place in the arithmetic is marked. */
  showPointed(pointed, made) {
    for (const [number, of] of this.numbers)
      number.classList.toggle("marked", sameCell(of, pointed));
    let nodes = [];
    if (pointed && !sameCell(pointed, made)) {
      nodes = [...this.equation(pointed), ` · ${this.origin(pointed)}`];
    } else if (made) {
      const canFollow = stepNamed(made.name).inputs.some((name) => stepIndex(name) >= 0);
      nodes = [
        state.pin
          ? `Pinned.${canFollow ? " Click a lit number to follow it." : ""}`
          : "Click to pin it.",
      ];
    }
    byId("pointed").replaceChildren(...nodes);
  },

  origin({ name, i, j }) {
    if (name === state.step) return "click to pin this one";
    if (stepIndex(name) >= 0) return `click to follow it to step ${stepIndex(name) + 1}`;
    if (name === "bias") return "added to the score";
    if (name === "sum") return "this row's weights, added up";
    if (name === "position_embedding") return `from the learned row for position ${i}`;
    if (name === "token_embedding")
      return `from row ${valueAt(cell("ids", null, i, 0))} of the embedding table`;
    if (name !== "angle") return "a parameter of the layer";
    const frequency = valueAt(cell(name, null, 1, j));
    return frequency === undefined ? "radians" : `position ${i} × ${written(frequency)} rad`;
  },
};
