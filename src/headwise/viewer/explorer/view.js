// The part of a map that is in view, {q0, q1, k0, k1}. It always covers whole cells: single tokens,
// or the page's pooled cells if no server can split them.

const FEWEST_TOKENS = 8;
const FEWEST_POOLED_CELLS = 4;

/**
 * The view after `move` has changed each axis. It gets {middle, length} in cells, the axis and its
 * role, and returns what it changes.
 */
function moveView(state, move = () => ({})) {
  const { layer } = state.head;
  const { view } = state;
  const [, rows, columns] = layer.max.shape;
  const span = (role, from, to, n, savedCells) => {
    const axis = new Axis(0, n, isLive(state) ? n : savedCells);
    const [first, end] = [axis.cellOf(from), axis.cellOf(to - 1) + 1];
    const now = { middle: (first + end) / 2, length: end - first };
    const next = { ...now, ...move(now, axis, role) };
    const length = clamp(
      Math.round(next.length),
      axis.pooled ? FEWEST_POOLED_CELLS : FEWEST_TOKENS,
      axis.cells,
    );
    const start = clamp(Math.round(next.middle - length / 2), 0, axis.cells - length);
    return [axis.firstOf(start), axis.firstOf(start + length)];
  };
  const [q0, q1] = span("query", view.q0, view.q1, layer.whole.q1, rows);
  const [k0, k1] = span("key", view.k0, view.k1, layer.whole.k1, columns);
  return { q0, q1, k0, k1 };
}

function sameView(view, other) {
  return Object.keys(view).every((edge) => view[edge] === other[edge]);
}

function inView({ q0, q1, k0, k1 }, role, token) {
  return role === "query" ? q0 <= token && token < q1 : k0 <= token && token < k1;
}

/** The chosen query, and the chosen key or else the query's strongest. */
function focusOf({ head, query, key }) {
  return {
    query,
    key: key ?? savedRow(head, query).strongest(1)[0] ?? Math.min(query, head.layer.whole.k1 - 1),
  };
}

/** Closes in on the focus, if that is in view. */
function zoomedView(state, factor) {
  const focus = focusOf(state);
  return moveView(state, ({ middle, length }, axis, role) => ({
    middle: inView(state.view, role, focus[role]) ? axis.cellOf(focus[role]) + 0.5 : middle,
    length: length / factor,
  }));
}

/** `steps` is {query, key}, in quarters of the view. */
function pannedView(state, steps) {
  return moveView(state, ({ middle, length }, _, role) => ({
    middle: middle + steps[role] * Math.ceil(length / 4),
  }));
}

/** Moved, if it must be, so that it shows the query or the key that has just been chosen. */
function followingView(state, changes) {
  const focus = focusOf(state);
  const lost = (role) => Number.isInteger(changes[role]) && !inView(state.view, role, focus[role]);
  if (!lost("query") && !lost("key")) return state.view;
  return moveView(state, (_, axis, role) =>
    inView(state.view, role, focus[role]) ? {} : { middle: axis.cellOf(focus[role]) + 0.5 },
  );
}
