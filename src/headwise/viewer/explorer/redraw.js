// The whole page is drawn after every change of state. These skip the parts that are up to date.

/**
 * `compute`, run again only when its arguments differ from those of the last call.
 * An argument whose name begins with _ is there only to make it run again.
 */
function memo(compute) {
  let last = null;
  let result;
  return (...given) => {
    if (!last || given.some((value, i) => value !== last[i])) {
      [last, result] = [given, compute(...given)];
    }
    return result;
  };
}

/** Leaves the same text alone, which keeps a selection and keeps a screen reader quiet. */
function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}
