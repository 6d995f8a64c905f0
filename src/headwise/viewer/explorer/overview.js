// Every head as a tile: by layer or in order of a measure, and shaded by it.

const THUMBNAIL_CELLS = 40;
const MEASURE_NAMES = { pair: "query → key", effect: "effect" };

const headList = byId("heads");
const tiles = new Map(heads.map((head) => [head, headTile(head)]));
const measureButtons = new Map([null, ...MEASURES].map((name) => [name, measureButton(name)]));

function headTile(head) {
  const tile = element(
    "div",
    { class: "head", role: "option", tabindex: -1, "data-head": head.title },
    element("canvas"),
    element("span", { class: "badges" }, ...head.labels.map(badge)),
    element("span", { class: "caption" }),
  );
  tile.addEventListener("click", () => update({ head }));
  return tile;
}

function measureButton(measure) {
  const name = measure ? (MEASURE_NAMES[measure] ?? scoreName(measure)) : "maps";
  const button = element(
    "button",
    { type: "button" },
    ...(SCORES[measure]?.letter ? [badge(measure)] : []),
    name,
  );
  button.disabled = !measureApplies(measure);
  if (button.disabled) button.title = "This score applies to no token of this input";
  button.addEventListener("click", () =>
    update({ measure, picks: measure === "pair" && state.key === null ? "key" : state.picks }),
  );
  return button;
}

/** The heads in the order in which they are shown. */
function headOrder(state) {
  const ranking = state.order === "rank" && shownRanking(state);
  return ranking ? [...ranking.entries.keys()] : heads;
}

/** While a key is chosen, it passes over the heads that do not have that pair. */
function stepHead(steps) {
  const hasPair = ({ layer }) => state.key === null || sameTokens(layer, state.head.layer);
  const order = headOrder(state).filter(hasPair);
  update({ head: order[clamp(order.indexOf(state.head) + steps, 0, order.length - 1)] });
}

function* tilesByLayer() {
  const axis = (text, kind) =>
    element("span", { class: `axis ${kind}`, "aria-hidden": "true" }, text);
  yield axis("\u00a0", "column");
  for (let number = 0; number < mostHeads; number++) yield axis(number, "column");
  for (const head of heads) {
    if (head.number === 0) yield axis(layerAxisName(head.layer), "layer");
    yield tiles.get(head);
  }
}

function layerAxisName(layer) {
  return `${partName(layer)} ${layer.title.padStart(2, "\u00a0")}`;
}

/** As short as it can be, for a tile of the grid. */
function shortNumber(text) {
  return text === "hidden" ? "" : text.replace(/[\s+]/g, "").replace(/\b0\./, ".");
}

/** In at most four characters, for the smallest tiles. */
function shortestNumber(text, value) {
  const short = shortNumber(text);
  if (short.length <= 4 || value === null) return short.length <= 4 ? short : "";
  const size = Math.abs(value);
  const rounded = size.toFixed(size < 0.995 ? 2 : size < 9.95 ? 1 : 0);
  return Number(rounded) ? shortNumber(`${value < 0 ? "−" : ""}${rounded}`) : "0";
}

const paintThumbnails = memo((_theme) => {
  for (const [head, tile] of tiles) paint(tile.firstChild, savedMap(head), THUMBNAIL_CELLS);
});

const captionTiles = memo((ranking, ranked, _theme) => {
  for (const [head, tile] of tiles) {
    const { text = "", share = null, value = null, meaning } = ranking?.entries.get(head) ?? {};
    const caption = tile.lastChild;
    const name = [`Head ${head.title}`, partName(head.layer), ...head.labels.map(scoreName)];
    tile.title = tile.ariaLabel = [...name, text, meaning].filter(Boolean).join(", ");
    const colour = share === null ? null : diverging(share);
    caption.style.background = colour ? cssColour(colour) : "";
    caption.style.color = colour ? inkOn(colour) : "";
    caption.replaceChildren(
      element("b", {}, head.title),
      element(
        "span",
        { "data-shortest": shortestNumber(text, value) },
        ranked ? text : shortNumber(text),
      ),
      element("i", {}, [partName(head.layer), meaning?.split(" ")[0]].filter(Boolean).join(" · ")),
    );
  }
});

/** `ranking` is null for the grid of layers. */
const arrangeTiles = memo((ranking) => {
  headList.replaceChildren(
    ...(ranking ? [...ranking.entries.keys()].map((head) => tiles.get(head)) : tilesByLayer()),
  );
  if (ranking) headList.scrollTop = 0;
  else reveal(headList, tiles.get(state.head));
});

const markHead = memo((chosen) => {
  for (const [head, tile] of tiles) {
    tile.ariaSelected = head === chosen;
    tile.tabIndex = head === chosen ? 0 : -1;
  }
  reveal(headList, tiles.get(chosen));
});

function overviewNote({ measure }, ranking) {
  if (ranking) return ranking.about;
  if (measure) {
    return "Choose a key in the text, to rank the heads by its weight from the chosen query.";
  }
  const pooled = data.layers.some((layer) => isPooled(layer) || layer.whole.k1 > THUMBNAIL_CELLS);
  return `Layers down, heads across.${pooled ? " Small maps are pooled by the largest weight." : ""}`;
}

function drawOverview(state, { ranking }) {
  const ranked = Boolean(ranking) && state.order === "rank";
  const hadFocus = headList.contains(document.activeElement);
  for (const [measure, button] of measureButtons) button.ariaPressed = measure === state.measure;
  for (const button of byId("orders").children) button.ariaPressed = button.value === state.order;
  setText("measure-note", overviewNote(state, ranking));
  byId("ranking-tools").hidden = !ranking;
  if (ranking) {
    byId("ranking-ramp").classList.toggle("signed", ranking.signed);
    setText("ranking-least", ranking.ends[0]);
    setText("ranking-most", ranking.ends[1]);
  }
  headList.className = ranked ? "ranked" : ranking ? "shaded" : "";
  paintThumbnails(state.theme);
  captionTiles(ranking, ranked, state.theme);
  arrangeTiles(ranked ? ranking : null);
  markHead(state.head);
  if (hadFocus) tiles.get(state.head).focus({ preventScroll: true });
}

headList.style.setProperty("--columns", mostHeads);
headList.addEventListener("keydown", (event) => {
  const order = headOrder(state);
  const next = stepAmong(
    order.map((head) => tiles.get(head)),
    order.indexOf(state.head),
    event.key,
  );
  if (next === null) return;
  event.preventDefault();
  update({ head: order[next] });
});
byId("measures").append(...measureButtons.values());
for (const button of byId("orders").children) {
  button.addEventListener("click", () => update({ order: button.value }));
}
