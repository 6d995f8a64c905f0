// The survey that the page holds: its layers, its heads and their scores.

const data = pageData();

const SCORES = {
  previous_token: { letter: "P", colour: "head-2", about: "weight on the token before" },
  next_token: { letter: "N", colour: "head-4", about: "weight on the token after" },
  first_token: { letter: "F", colour: "faint", about: "weight on the first token" },
  duplicate_token: {
    letter: "D",
    colour: "head-3",
    about: "weight on the same token's latest earlier use",
  },
  induction: {
    letter: "I",
    colour: "head-1",
    about: "weight on what followed the same token last time",
  },
  entropy: { unit: "nats", about: "entropy, which is high where the weight is spread" },
  distance: { unit: "tokens", about: "distance from a query to the keys that it weighs" },
};

const heads = data.layers.flatMap((layer, place) => {
  layer.place = place;
  layer.queries = data.sequences[layer.queries];
  layer.keys = data.sequences[layer.keys];
  layer.spans = data.spans[layer.spans];
  layer.whole = { q0: 0, q1: layer.queries.labels.length, k0: 0, k1: layer.keys.labels.length };
  return layer.labels.map((labels, number) => ({
    layer,
    number,
    labels,
    title: `${layer.title}.${number}`,
    effect: layer.effects?.[number] ?? null,
    scores: Object.fromEntries(
      Object.keys(SCORES).map((name) => [name, layer.scores[name][number]]),
    ),
  }));
});
const mostHeads = Math.max(...data.layers.map((layer) => layer.heads));

/** Whether a query and a key of one layer are the same tokens in the other. */
function sameTokens(layer, other) {
  return layer.queries === other.queries && layer.keys === other.keys;
}

/** The tokens of a layer that a role, "query" or "key", is chosen from. */
function sequenceOf(layer, role) {
  return role === "query" ? layer.queries : layer.keys;
}
