// The explorer's one state. A control changes it through `update`, and main.js draws it.

let state = null;

function openingState(head = openingHead()) {
  return {
    // These are kept in the address.
    head,
    query: openingQuery(head.layer.queries),
    key: null,
    view: head.layer.whole,
    pooling: "max", // or "sum"
    measure: data.effect === null ? null : "effect", // or another of MEASURES
    order: data.effect === null ? "rank" : "layer", // of the heads, while there is a measure
    search: "",
    text: "small", // "large" gives the text the overview's place
    // These are not.
    picks: "query", // what a click in the text chooses, where it could be either
    match: null, // the place of the chosen one among the search's matches
    pointer: null, // {x, y} in the window, and `over`: "map", or the {panel, index} of a token
    dragFrom: null, // where a drag on the map began
    seeking: null, // a pooled cell's region, while the server looks for its strongest pair
    earlier: { query: new Map(), key: new Map() }, // what was chosen in each text that is not shown
    failure: null, // why the server's weights are not available
    theme: document.documentElement.dataset.theme,
  };
}

function bestOf(candidates, rate) {
  const ratings = candidates.map(rate);
  return candidates[ratings.indexOf(Math.max(...ratings))];
}

/** The sum of each key's largest weight: high where sharp attention moves through the source. */
function keysCovered(head) {
  const map = savedMap(head);
  const most = new Float32Array(map.keys.cells);
  map.forEachInView((weight, _, column) => {
    if (weight > most[column]) most[column] = weight;
  });
  return most.reduce((sum, weight) => sum + weight);
}

/** The largest effect, the clearest alignment of two texts, or the clearest of a telling role. */
function openingHead() {
  if (data.effect !== null) {
    const ranked = [...rankByEffect().entries.keys()];
    return ranked.find(({ layer }) => layer.queries.measured !== null) ?? ranked[0];
  }
  const cross = heads.filter(({ layer }) => layer.kind === "cross");
  if (cross.length) return bestOf(cross, keysCovered);
  if (data.sequences[0].image) return heads.at(-1);
  for (const role of ["induction", "duplicate_token", "previous_token", "next_token"]) {
    const found = heads.filter((head) => head.labels.includes(role));
    if (found.length) return bestOf(found, ({ scores }) => scores[role]);
  }
  return heads[0];
}

/** Where effects were measured, an image's class token, or the real token that can see the most. */
function openingQuery({ measured, image, padding }) {
  return measured ?? (image ? 0 : Math.max(padding.values.lastIndexOf(0), 0));
}

/** What changes with the layer: a choice among other tokens is put aside until they return. */
function choicesFor(to, { head: { layer: from }, query, key, earlier }) {
  if (sameTokens(from, to)) return {};
  const queries = new Map(earlier.query).set(from.queries, query);
  const keys = new Map(earlier.key).set(from.keys, key);
  return {
    query: queries.get(to.queries) ?? openingQuery(to.queries),
    key: keys.get(to.keys) ?? null,
    earlier: { query: queries, key: keys },
    view: to.whole,
    match: null,
  };
}

/** Apply the changes, bring every choice into range, and draw. */
function update(changes = {}) {
  const moved = state && changes.head ? choicesFor(changes.head.layer, state) : {};
  const choosesAgain = ["head", "query", "key"].some((name) => name in changes);
  const next = { ...state, ...moved, ...(choosesAgain ? { seeking: null } : {}), ...changes };
  Object.assign(next, soughtPair(next));
  const { q1, k1 } = next.head.layer.whole;
  next.query = clamp(next.query, 0, q1 - 1);
  next.key &&= clamp(next.key, 0, k1 - 1);
  if (changes.view || !next.failure) next.view = moveView(next); // a failure keeps the zoom
  if (!changes.view && ("query" in changes || "key" in changes)) {
    next.view = followingView(next, changes);
  }
  state = next;
  draw(state);
}

/** Choosing a key asks which heads give it weight, unless they are already ranked by something. */
function chooseToken(role, token, more = {}) {
  update({
    [role]: token,
    ...(role === "key" ? { measure: state.measure ?? "pair" } : {}),
    ...more,
  });
}

function clearKey() {
  update({ key: null, picks: "query", measure: state.measure === "pair" ? null : state.measure });
}
