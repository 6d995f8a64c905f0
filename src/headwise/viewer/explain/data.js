// The trace's arrays, and how a place in them is addressed and named.
//
// A cell is {name, head, i, j}; head is null in an array without heads.
// A region is {name, head, rows, columns}, with half-open ranges.

const trace = pageData();

const stepIndex = (name) => trace.steps.findIndex((step) => step.name === name);
const stepNamed = (name) => trace.steps[stepIndex(name)];
const isText = (name) => Array.isArray(trace.arrays[name].held);
const hasHeads = (name) => trace.arrays[name].shape.length === 3;
const headsOf = (name) => [...Array(trace.arrays[name].held.shape[0]).keys()];
const inKeyHeads = (name) => trace.arrays[name].axes[0] === "kv_heads";
const keyHead = (head) => Math.floor(head / trace.layer.group);
const isTokenAxis = (axis) => ["tokens", "n_q", "n_k"].includes(axis);
const sideAlong = (axis) => (axis === "n_k" ? trace.keys : trace.queries);
const tokensAlong = (axis) => sideAlong(axis).labels;
const isPadding = (axis, index) => isTokenAxis(axis) && index >= sideAlong(axis).unpadded;
const isWeight = (name) => ["weights", "dropped", "sum"].includes(name);
const tuple = (items) => `(${items.join(", ")})`;

/** The query heads that a KV head serves, as "3–5". */
function servedBy(kvHead) {
  return `${kvHead * trace.layer.group}–${(kvHead + 1) * trace.layer.group - 1}`;
}

/** [rows, columns] of one head, as far as the page holds them. */
function heldSize(name) {
  const { held } = trace.arrays[name];
  return isText(name) ? [held.length, 1] : held.shape.slice(-2);
}

const cell = (name, head, i, j) => ({ name, head, i, j });
const sameCell = (a, b) => ["name", "head", "i", "j"].every((key) => a?.[key] === b?.[key]);

/** A number or a token, or undefined where the page does not hold it. */
function valueAt({ name, head, i, j }) {
  const { held } = trace.arrays[name],
    [rows, columns] = heldSize(name);
  if (i >= rows || j >= columns) return undefined;
  return isText(name) ? held[i] : held.values[((head ?? 0) * rows + i) * columns + j];
}

/** "visible", "padding", "later" or "other", for a cell of the scores. */
const reasonAt = ({ head, i, j }) => trace.layer.reasons[valueAt(cell("reason", head, i, j))];

function written(value) {
  if (value === undefined) return "…";
  if (typeof value === "string") return value;
  if (value === -Infinity) return "-inf";
  const size = Math.abs(value);
  if (size >= 1e5 || (size > 0 && size < 1e-3)) return value.toExponential(1);
  return value.toFixed(size >= 100 ? 1 : 3);
}

/** Users' text. Isolated, or a right-to-left token would reorder the numbers around it. */
const isolated = (text) => element("bdi", {}, text);

/** Nodes such as `weights[head 0, 4 “the”, 1 “cat”]`. */
function cellName({ name, head, i, j }) {
  const index = (axis, at) => {
    const token = isTokenAxis(axis) && !isText(name) ? tokensAlong(axis)[at] : `${at}`;
    return token === `${at}`
      ? [token]
      : [element("span", { class: "term" }, `${at} “`, isolated(token), "”")];
  };
  const axes = trace.arrays[name].axes.slice(-2);
  const owner = head === null ? "" : `${inKeyHeads(name) ? "KV head" : "head"} ${head}, `;
  const [first, second] = axes.flatMap((axis, side) =>
    axis === "1" ? [] : [index(axis, side ? j : i)],
  );
  return [`${name}[${owner}`, ...first, ...(second ? [", ", ...second] : []), "]"];
}
