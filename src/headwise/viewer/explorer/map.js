// The chosen head's large map, with its legend, its notes and its controls.

const DRAG_PIXELS = 6; // a shorter drag is a click
const ARROWS = {
  ArrowUp: { query: -1, key: 0 },
  ArrowDown: { query: 1, key: 0 },
  ArrowLeft: { query: 0, key: -1 },
  ArrowRight: { query: 0, key: 1 },
};

const mapCanvas = byId("map");

function screenPlot(map) {
  return new Plot(map, mapCanvas.clientWidth - MARGIN - 1);
}

/** A point of the window, on the canvas. */
function onCanvas({ x, y }) {
  const { left, top } = mapCanvas.getBoundingClientRect();
  return { x: x - left, y: y - top };
}

/** The query and the key at a point of the window. */
function pairAt(map, point) {
  const plot = screenPlot(map);
  const { x, y } = onCanvas(point);
  return { query: plot.tokenAt("query", y), key: plot.tokenAt("key", x) };
}

function describeCell(map, layer, { query, key }) {
  const weight = formatWeight(map.at(query, key));
  if (!map.pooled) return `${pairName(layer, query, key)}: ${weight}`;
  const span = (axis, token) =>
    `${axis.firstOf(axis.cellOf(token))}–${axis.lastOf(axis.cellOf(token))}`;
  return `Queries ${span(map.queries, query)} → keys ${span(map.keys, key)}, pooled: ${weight}`;
}

function mapAdvice(state, map) {
  if (map.precision === "coarse") return remedy(state);
  if (map.pooled) return "Zoom in for single weights.";
  const crowded =
    Math.max(map.view.q1 - map.view.q0, map.view.k1 - map.view.k0) >
    screenPlot(map).side * devicePixelRatio;
  return crowded ? "Until you zoom in, a pixel shows the largest of several." : "";
}

const drawPlot = memo((map, _query, _key, _theme, width, dragFrom, dragTo) => {
  if (width <= MARGIN + 1) return;
  mapCanvas.width = mapCanvas.height = Math.round(width * devicePixelRatio);
  const pen = mapCanvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  screenPlot(map).draw(pen, state, devicePixelRatio);
  if (!dragTo) return;
  const [from, to] = [onCanvas(dragFrom), onCanvas(dragTo)];
  pen.strokeStyle = themeColour("ink");
  pen.setLineDash([4, 3]);
  pen.strokeRect(from.x, from.y, to.x - from.x, to.y - from.y);
});

function drawMap(state, { map }) {
  const { layer } = state.head;
  const { query, key, view, pooling, dragFrom } = state;
  drawPlot(
    map,
    query,
    key,
    state.theme,
    mapCanvas.clientWidth,
    dragFrom,
    dragFrom && state.pointer,
  );
  const size = ({ q0, q1, k0, k1 }) => q1 - q0 + k1 - k0;
  byId("zoom-in").disabled = size(moveView(state, () => ({ length: 0 }))) >= size(view);
  byId("zoom-out").disabled = byId("zoom-reset").disabled = sameView(view, layer.whole);
  Object.assign(byId("pooling"), { hidden: !map.pooled, value: pooling });
  scaleMarks(map.peak, map.precision).forEach((mark, i) =>
    setText(["floor", "quarter", "peak"][i], mark),
  );

  const [kind, sentence] = describeMap(map, pooling);
  byId("map-note").classList.toggle("inexact", map.pooled || map.precision === "coarse");
  setText("map-kind", kind);
  setText("map-about", `${sentence} ${mapAdvice(state, map)}`);
  const cellShown = key !== null && inView(view, "query", query) && inView(view, "key", key);
  setText("cell", cellShown ? describeCell(map, layer, state) : "");
}

function zoom(factor) {
  update({ view: zoomedView(state, factor) });
}

function showWholeMap() {
  update({ view: state.head.layer.whole });
}

function pointOf({ clientX: x, clientY: y }) {
  return { x, y };
}

/** A click chooses the cell, or on an axis only its token. A drag zooms to its rectangle. */
function releaseOnMap(from, to) {
  const map = shownMap(state);
  const [start, end] = [pairAt(map, from), pairAt(map, to)];
  if (Math.hypot(to.x - from.x, to.y - from.y) > DRAG_PIXELS) {
    const [q0, q1] = [Math.min(start.query, end.query), Math.max(start.query, end.query) + 1];
    const [k0, k1] = [Math.min(start.key, end.key), Math.max(start.key, end.key) + 1];
    return { view: { q0, q1, k0, k1 } };
  }
  const { x, y } = onCanvas(from);
  if (map.pooled && x >= MARGIN && y >= MARGIN) return choosePooledCell(state, map, start);
  return {
    ...(y >= MARGIN ? { query: start.query } : {}),
    ...(x >= MARGIN ? { key: start.key } : {}),
  };
}

// A finger only taps, so that a swipe scrolls the page.
mapCanvas.addEventListener("pointerdown", (event) => {
  if (event.button !== 0 || event.pointerType === "touch") return;
  mapCanvas.setPointerCapture(event.pointerId);
  update({ dragFrom: pointOf(event) });
});
mapCanvas.addEventListener("pointerup", (event) => {
  const from = event.pointerType === "touch" ? pointOf(event) : state.dragFrom;
  if (from) update({ ...releaseOnMap(from, pointOf(event)), dragFrom: null });
});
mapCanvas.addEventListener("pointermove", (event) => {
  if (event.pointerType !== "touch") update({ pointer: { ...pointOf(event), over: "map" } });
});
for (const name of ["pointerleave", "pointercancel"]) {
  mapCanvas.addEventListener(name, () => update({ pointer: null, dragFrom: null }));
}
mapCanvas.addEventListener("keydown", (event) => {
  const steps = ARROWS[event.key];
  if (!steps) return;
  event.preventDefault();
  const { query, key } = focusOf(state);
  update(
    event.shiftKey
      ? { view: pannedView(state, steps) }
      : { query: query + steps.query, key: key + steps.key },
  );
});
byId("zoom-in").addEventListener("click", () => zoom(2));
byId("zoom-out").addEventListener("click", () => zoom(0.5));
byId("zoom-reset").addEventListener("click", showWholeMap);
byId("pooling").addEventListener("change", ({ target }) => update({ pooling: target.value }));
new ResizeObserver(() => update()).observe(mapCanvas);
