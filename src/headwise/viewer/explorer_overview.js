// Every head as a small map, in the model's order or sorted by a score.

const SCORES = {
  previous_token: { letter: "P", colour: "head-2", about: "weight on the token before" },
  next_token: { letter: "N", colour: "head-4", about: "weight on the token after" },
  first_token: { letter: "F", colour: "faint", about: "weight on the first token" },
  duplicate_token: { letter: "D", colour: "head-3", about: "weight on the same token's latest earlier use" },
  induction: { letter: "I", colour: "head-1", about: "weight on what followed the same token last time" },
  entropy: { unit: "nats", about: "entropy, which is high where the weight is spread" },
  distance: { unit: "tokens", about: "distance from a query to the keys that it weighs" },
};
const THUMBNAIL_CELLS = 40;

function scoreName(name) {
  return name.replace("_", " ");
}

function scoreOf({ layer, number }, name) {
  return layer.scores[name][number];
}

function formatScore(value) {
  return value === null ? "–" : value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
}

function badge(role) {
  const { letter, colour } = SCORES[role];
  const style = `--role: var(--${colour})`;
  return element("span", { class: "badge", style, "data-role": role, "aria-hidden": true }, letter);
}

class Overview {
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.list = byId("heads");
    this.list.style.setProperty("--columns", Math.max(...data.layers.map((layer) => layer.heads)));
    this.tiles = new Map(heads.map((head) => [head, this.tile(head)]));
    this.list.addEventListener("keydown", (event) => {
      const tiles = this.order.map((head) => this.tiles.get(head));
      const next = stepAmong(tiles, this.order.indexOf(this.chosen), event.key);
      if (next === null) return;
      event.preventDefault();
      onChoose(this.order[next]);
    });
    this.buttons = new Map([null, ...Object.keys(SCORES)].map((name) => [name, this.button(name)]));
    byId("sorts").append(...this.buttons.values());
    this.sort(null);
    this.paint();
  }

  tile(head) {
    const name = [`Head ${head.title}`, ...head.labels.map(scoreName)].join(", ");
    const tile = element(
      "div",
      { class: "head", role: "option", tabindex: -1, title: name, "data-head": head.title },
      element("canvas"),
      element("span", { class: "badges" }, ...head.labels.map(badge)),
      element("span", { class: "caption" }, element("b", {}, head.title), element("span")),
    );
    tile.setAttribute("aria-label", name);
    tile.addEventListener("click", () => this.onChoose(head));
    return tile;
  }

  button(name) {
    const mark = SCORES[name]?.letter ? [badge(name)] : [];
    const button = element("button", { type: "button" }, ...mark, name ? scoreName(name) : "by layer");
    button.disabled = name !== null && heads.every((head) => scoreOf(head, name) === null);
    if (button.disabled) button.title = "This score applies to no token of this input";
    button.addEventListener("click", () => {
      this.sort(name);
      this.onChoose(name ? this.order[0] : this.chosen);
    });
    return button;
  }

  paint() {
    for (const [head, tile] of this.tiles) {
      paint(tile.firstChild, savedMap(head), THUMBNAIL_CELLS, THUMBNAIL_CELLS);
    }
  }

  sort(name) {
    for (const [own, button] of this.buttons) button.setAttribute("aria-pressed", own === name);
    this.list.classList.toggle("sorted", name !== null);
    const pooled = data.layers.some((layer) => layer.sum || layer.whole.k1 > THUMBNAIL_CELLS);
    const maps = pooled ? " Small maps are pooled by the largest weight." : "";
    if (name === null) {
      this.order = heads;
      this.list.replaceChildren(...this.byLayer());
      byId("sort-note").textContent = `Layers down, heads across.${maps}`;
      return;
    }
    this.order = [...heads].sort((a, b) => (scoreOf(b, name) ?? -1) - (scoreOf(a, name) ?? -1));
    for (const [head, tile] of this.tiles) {
      tile.lastChild.lastChild.textContent = formatScore(scoreOf(head, name));
    }
    this.list.replaceChildren(...this.order.map((head) => this.tiles.get(head)));
    const least = data.thresholds[name];
    const label = least ? ` From ${least} a head gets the label.` : "";
    byId("sort-note").textContent = `Mean ${SCORES[name].about}.${label}${maps}`;
  }

  *byLayer() {
    const axis = (text, kind) => element("span", { class: `axis ${kind}`, "aria-hidden": "true" }, text);
    const columns = Number(this.list.style.getPropertyValue("--columns"));
    const mixed = data.layers.some((layer) => layer.kind === "cross");
    yield axis("", "layer");
    for (let number = 0; number < columns; number++) yield axis(number, "column");
    for (const head of heads) {
      const { title, kind } = head.layer;
      if (head.number === 0) yield axis(mixed ? `${kind} ${title.padStart(2, "\u00a0")}` : title, "layer");
      yield this.tiles.get(head);
    }
  }

  mark(head) {
    const hadFocus = this.list.contains(document.activeElement);
    for (const [one, chosen] of [[this.chosen, false], [head, true]]) {
      this.tiles.get(one)?.setAttribute("aria-selected", chosen);
      this.tiles.get(one)?.setAttribute("tabindex", chosen ? 0 : -1);
    }
    this.chosen = head;
    reveal(this.list, this.tiles.get(head));
    if (hadFocus) this.tiles.get(head).focus({ preventScroll: true });
  }

  /** The head `steps` after the chosen one, in the order shown. */
  beside(steps) {
    return this.order[clamp(this.order.indexOf(this.chosen) + steps, 0, this.order.length - 1)];
  }
}

/** Scroll a panel to its child. scrollIntoView would also move the notebook around the page. */
function reveal(panel, child) {
  const outer = panel.getBoundingClientRect(), inner = child.getBoundingClientRect();
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    panel.scrollTop += (inner.top + inner.bottom - outer.top - outer.bottom) / 2;
  }
}
