// Drawing the page from the state, and the controls that belong to the whole page.

const FAILURES = {
  replaced: "The server has been restarted, perhaps on another input. Open its new address.",
  stopped: "The server has stopped.",
  timeout: "The server did not answer in time.",
  error: "The server could not compute these weights; see its terminal.",
};

/** The numbers on show. Asking for them also notes what the server has yet to send, in this order. */
function shownNumbers(state) {
  return {
    row: shownRow(state),
    ranking: shownRanking(state),
    map: shownMap(state),
    matches: shownMatches(state),
  };
}

function draw(state) {
  server.wanted = [];
  if (state.seeking) askRegion(state.head, state.seeking);
  const shown = shownNumbers(state);
  const waiting = isLive(state) && server.wanted.length > 0;
  document.body.dataset.text = state.text;
  document.body.ariaBusy = waiting;
  drawFailure(state);
  drawHead(state.head);
  drawSearch(state, shown);
  drawReading(state, shown);
  drawOverview(state, shown);
  drawMap(state, shown);
  drawReadout(state, shown);
  writeAddress(toAddress(state));
  if (waiting) server.askNext();
}

function drawFailure({ failure }) {
  byId("failure").hidden = !failure;
  setText(
    "failure-text",
    failure ? `${FAILURES[failure]} This page shows what it holds of its own survey.` : "",
  );
  byId("failure-action").hidden = failure === "replaced";
}

/** The weight under the pointer, beside it. */
function drawReadout({ pointer, dragFrom, head: { layer } }, { map, row }) {
  const readout = byId("readout");
  const { over } = pointer ?? {};
  const onMap =
    over === "map" && !dragFrom && Math.min(...Object.values(onCanvas(pointer))) >= MARGIN;
  readout.hidden = !onMap && !panelsOf(layer).includes(over?.panel);
  if (readout.hidden) return;
  readout.textContent = onMap
    ? describeCell(map, layer, pairAt(map, pointer))
    : over.panel.describe(over.index, row);
  const left = clamp(pointer.x - readout.offsetWidth / 2, 4, innerWidth - readout.offsetWidth - 4);
  const top = Math.min(pointer.y + 20, innerHeight - readout.offsetHeight);
  readout.style.translate = `${left}px ${top}px`;
}

function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", {
    href,
    download: `${data.model.split(/[/\\]/).findLast(Boolean)}-${name}`,
  }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const SAVES = {
  "save-figure": (shown) => [`head-${state.head.title}.png`, headFigure(state, shown)],
  "save-map": ({ map }) => [`head-${state.head.title}.csv`, mapCsv(state, map)],
  "save-row": ({ row }) => [`head-${state.head.title}-query-${state.query}.csv`, rowCsv(row)],
  "save-ranking": ({ ranking }) => [`heads-by-${state.measure}.png`, rankingFigure(state, ranking)],
};

const SHORTCUTS = {
  "[": () => stepHead(-1),
  "]": () => stepHead(1),
  ",": () => chooseToken("query", state.query - 1),
  ".": () => chooseToken("query", state.query + 1),
  "<": () => chooseToken("key", focusOf(state).key - 1),
  ">": () => chooseToken("key", focusOf(state).key + 1),
  Escape: clearKey,
  "/": () => byId("search").select(),
  "+": () => zoom(2),
  "=": () => zoom(2),
  "-": () => zoom(0.5),
  0: showWholeMap,
};

/** Gives the keyboard back to the text, and so to the shortcuts. */
function leaveField(field) {
  if (field === byId("search")) update({ search: "", match: null });
  panelsOf(state.head.layer)[0].box.focus({ preventScroll: true });
}

function describeSurvey() {
  const size = ({ labels, unit, image, side }) => {
    const half = data.layers[0].stack ? ` in the ${side === "decoder" ? "target" : "source"}` : "";
    return count(labels.length - (image?.first ?? 0), unit) + half;
  };
  return [
    count(data.layers.length, "layer"),
    count(heads.length, "head"),
    ...data.sequences.slice(0, 2).map(size),
    ...(data.batch > 1
      ? [`entry ${data.entry} of a batch of ${data.batch}, scored as a whole`]
      : []),
  ].join(" · ");
}

for (const [id, make] of Object.entries(SAVES)) {
  byId(id).addEventListener("click", async () => {
    const [name, blob] = make(shownNumbers(state));
    download(name, await blob);
  });
}
document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=radio])");
  if (typing && event.key === "Escape" && !event.isComposing) return leaveField(event.target);
  const browserShortcut = event.metaKey || (event.ctrlKey && !event.altKey);
  if (typing || browserShortcut || !(event.key in SHORTCUTS)) return;
  event.preventDefault();
  SHORTCUTS[event.key]();
});
byId("failure-action").addEventListener("click", () => server.retry());
byId("theme").addEventListener("click", () => theme.toggle());
document.addEventListener("themechange", () =>
  update({ theme: document.documentElement.dataset.theme }),
);
// By now a delayed write may have put the old address back in `location`.
addEventListener("hashchange", (event) =>
  update({ ...fromAddress(new URL(event.newURL).hash), failure: state.failure }),
);

setText("model", data.model);
setText("facts", describeSurvey());
update(fromAddress(location.hash));
document.body.dataset.ready = true;
