// The best numbers at hand for a state: the server's if they have come, and otherwise the page's.

function askRegion({ layer, number }, region) {
  const work = (region.q1 - region.q0) * layer.whole.k1;
  return server.reply("weights", { layer: layer.place, head: number, ...region }, work);
}

const rowFrom = memo((head, query, reply) =>
  reply ? new WeightRow(head, query, reply.max.values, "exact") : savedRow(head, query),
);

/** Asked for even if the page holds it, which tells a page that its server is gone or replaced. */
function shownRow({ head, query }) {
  return rowFrom(head, query, askRegion(head, { ...head.layer.whole, q0: query, q1: query + 1 }));
}

const mapFrom = memo((head, pooling, q0, q1, k0, k1, reply) => {
  const view = { q0, q1, k0, k1 };
  if (!reply) return savedMap(head, pooling, view);
  return new WeightMap(view, reply[pooling].shape, reply[pooling].values, "exact", view);
});

function shownMap({ head, pooling, view: { q0, q1, k0, k1 } }) {
  const reply =
    savedPrecision(head.layer) === "coarse" ? askRegion(head, { q0, q1, k0, k1 }) : null;
  return mapFrom(head, pooling, q0, q1, k0, k1, reply);
}

const pairFrom = memo((queries, keys, query, key, reply) => {
  const layers = data.layers.filter((layer) => sameTokens(layer, { queries, keys }));
  const weight = (head) =>
    reply
      ? { value: reply[layers.indexOf(head.layer)].values[head.number], precision: "exact" }
      : savedWeight(head, query, key);
  return new Map(
    heads.filter(({ layer }) => layers.includes(layer)).map((head) => [head, weight(head)]),
  );
});

/** For each head over the same tokens, its weight from the chosen query to the chosen key. */
function shownPair({ head: { layer }, query, key }) {
  const layers = data.layers.filter((other) => sameTokens(layer, other));
  const parameters = [
    ...layers.map(({ place }) => ["layer", place]),
    ["query", query],
    ["key", key],
  ];
  const rounded = layers.some((one) => savedPrecision(one) === "coarse");
  const reply = rounded ? server.reply("pair", parameters, heads.length * layer.whole.k1) : null;
  return pairFrom(layer.queries, layer.keys, query, key, reply);
}

/** What a reader can do about a saved number, after a sentence that says what it lacks. */
function remedy(state) {
  if (!data.live) return "The option --serve gives exact weights.";
  return state.failure ? "The server is not available." : "Computing the exact weights…";
}
