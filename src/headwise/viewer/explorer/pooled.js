// Finding the pair that makes a pooled cell bright.

/** The tokens of the cell of `map` that holds a pair. */
function cellRegion({ queries, keys }, { query, key }) {
  const [row, column] = [queries.cellOf(query), keys.cellOf(key)];
  const [q0, q1] = [queries.firstOf(row), queries.firstOf(row + 1)];
  return { q0, q1, k0: keys.firstOf(column), k1: keys.firstOf(column + 1) };
}

/** The strongest pair in a region among those that the page holds, or null. */
function strongestSavedPair(head, region) {
  let [best, most] = [null, 0];
  for (let query = region.q0; query < region.q1; query++) {
    for (const [key, weight] of strongestSaved(head, query)) {
      if (weight > most && inView(region, "key", key)) [best, most] = [{ query, key }, weight];
    }
  }
  return best;
}

/** What a click on a pooled map changes. Until a server says better, the page's best pair stands. */
function choosePooledCell(state, map, clicked) {
  const region = cellRegion(map, clicked);
  return {
    ...(strongestSavedPair(state.head, region) ?? clicked),
    seeking: isLive(state) ? region : null,
  };
}

/** What the server's reply about the region `seeking` changes, if it has come. */
function soughtPair({ head, seeking }) {
  const reply = seeking && askRegion(head, seeking);
  if (!reply) return {};
  const { shape, values } = reply.max;
  const map = new WeightMap(seeking, shape, values, "exact", seeking);
  if (!map.peak) return { seeking: null };
  const at = values.indexOf(map.peak);
  const pair = {
    query: map.queries.firstOf(Math.floor(at / shape[1])),
    key: map.keys.firstOf(at % shape[1]),
  };
  return { ...pair, seeking: map.pooled ? cellRegion(map, pair) : null };
}
