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
    failure: null, // why the server's weights are not available
    theme: document.documentElement.dataset.theme,
  };
}

/** The head with the largest effect, or the clearest of the most telling role in this input. */
function openingHead() {
  if (data.effect !== null) return rankByEffect().entries.keys().next().value;
  if (data.sequences[0].image) return heads.at(-1);
  for (const role of ["induction", "duplicate_token", "previous_token", "next_token"]) {
    const found = heads.filter((head) => head.labels.includes(role));
    if (found.length) return found.reduce((a, b) => (b.scores[role] > a.scores[role] ? b : a));
  }
  return heads[0];
}

/** An image's class token, or a text's last real token, which can see the most. */
function openingQuery(sequence) {
  return sequence.image ? 0 : Math.max(sequence.padding.values.lastIndexOf(0), 0);
}

/** What cannot stay from one layer to the next, since it was chosen among other tokens. */
function choicesLost(from, to) {
  return {
    ...(from.queries === to.queries ? {} : { query: openingQuery(to.queries) }),
    ...(from.keys === to.keys ? {} : { key: null }),
    ...(sameTokens(from, to) ? {} : { view: to.whole, match: null }),
  };
}

/** Apply the changes, bring every choice into range, and draw. */
function update(changes = {}) {
  const lost = state && changes.head ? choicesLost(state.head.layer, changes.head.layer) : {};
  const next = { ...state, ...lost, ...changes };
  const { q1, k1 } = next.head.layer.whole;
  next.query = clamp(next.query, 0, q1 - 1);
  next.key &&= clamp(next.key, 0, k1 - 1);
  next.view = moveView(next);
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
