// What made each number: for every operation, the cells that it read and its arithmetic in words.

const trace = pageData();
const MAX_TERMS = 6;

/** One number, or undefined where the page does not hold it. `head` is null without a head axis. */
function valueAt(name, head, row, column) {
  const { held } = trace.arrays[name];
  if (Array.isArray(held)) return held[row];
  const [rows, columns] = held.shape.slice(-2);
  if (row >= rows || column >= columns) return undefined;
  return held.values[((head ?? 0) * rows + row) * columns + column];
}

function written(value) {
  if (value === undefined) return "…";
  if (typeof value === "string") return value;
  if (value === -Infinity) return "-inf";
  const size = Math.abs(value);
  if (size >= 1e5 || (size > 0 && size < 1e-3)) return value.toExponential(1);
  return value.toFixed(size >= 100 ? 1 : 3);
}

/** Rows and columns are half-open ranges. */
const region = (name, head, rows, columns) => ({ name, head, rows, columns });
const width = (name) => trace.arrays[name].shape.at(-1);
const height = (name) => trace.arrays[name].shape.at(-2);
const cell = (name, head, i, j) => region(name, head, [i, i + 1], [j, j + 1]);
const wholeRow = (name, head, i) => region(name, head, [i, i + 1], [0, width(name)]);
const wholeColumn = (name, head, j) => region(name, head, [0, height(name)], [j, j + 1]);
const keyHead = (head) => Math.floor(head / trace.layer.group);
const at = (...place) => written(valueAt(...place));
const times = (...factors) => factors.map((f) => (f.startsWith("-") ? `(${f})` : f)).join("×");

function series(length, term) {
  const terms = Array.from({ length: Math.min(length, MAX_TERMS) }, (_, t) => term(t));
  return terms.join(" + ") + (length > MAX_TERMS ? ` + … (${length} terms)` : "");
}

function sameCell(describe) {
  return ({ inputs }, head, i, j, value) => ({
    regions: inputs.map((name) => cell(name, head, i, j)),
    text: describe(inputs.map((name) => at(name, head, i, j)), value),
  });
}

function lookup(describe) {
  return ({ inputs }, _, i, j) => ({
    regions: inputs.map((name) => cell(name, null, i, 0)),
    text: inputs.length ? describe(at(inputs[0], null, i, 0), j) : "",
  });
}

/** Each takes (step, head, row, column, value) and gives {regions, text}. */
const SOURCES = {
  tokens: lookup(),
  ids: lookup((token) => `the vocabulary's number for “${token}”`),
  input: lookup((id, j) => `row ${id}, column ${j} of the embedding table`),

  project({ inputs: [x, w, bias] }, _, i, j) {
    const regions = [wholeRow(x, null, i), wholeColumn(w, null, j)];
    let text = series(width(x), (t) => times(at(x, null, i, t), at(w, null, t, j)));
    if (bias) {
      regions.push(cell(bias, null, 0, j));
      text += ` + ${at(bias, null, 0, j)}`;
    }
    return { regions, text };
  },

  split({ name, inputs: [joined] }, head, i, j) {
    const column = head * width(name) + j;
    return { regions: [cell(joined, null, i, column)], text: `column ${column} of ${joined}` };
  },

  merge({ inputs: [heads] }, _, i, j) {
    const head = Math.floor(j / width(heads)), column = j % width(heads);
    return { regions: [cell(heads, head, i, column)], text: `column ${column} of head ${head}` };
  },

  normed: ({ inputs: [x] }, head, i, j) => ({
    regions: [wholeRow(x, head, i)],
    text: `${at(x, head, i, j)}, normalised with the rest of its row`,
  }),

  rotated({ inputs: [x] }, head, i, j) {
    const partner = trace.layer.partner[j];
    const angle = (name) => `${at(name, null, i, j)} (${name})`;
    return {
      regions: [...new Set([j, partner])].map((column) => cell(x, head, i, column)),
      text: `${at(x, head, i, j)}×${angle("cos")} + ${at(x, head, i, partner)}×${angle("sin")}`,
    };
  },

  scores: ({ inputs: [q, k] }, head, i, j) => ({
    regions: [wholeRow(q, head, i), wholeRow(k, keyHead(head), j)],
    text: series(width(q), (t) => times(at(q, head, i, t), at(k, keyHead(head), j, t))),
  }),

  scaled: sameCell(([score]) => times(score, written(trace.layer.scale))),
  capped: sameCell(([score]) => `${trace.layer.softcap}×tanh(${score} / ${trace.layer.softcap})`),
  biased: sameCell(([score, bias]) => `${score} + ${bias}`),
  masked: sameCell(([score], value) => `${score}, ${value === -Infinity ? "hidden" : "visible"}`),
  dropped: sameCell(([weight], value) =>
    value ? `${weight} / (1 - ${trace.layer.dropout})` : `${weight}, dropped`),

  weights({ inputs: [masked] }, head, i, j) {
    const power = (t) => `exp(${at(masked, head, i, t)})`;
    const sum = series(width(masked), power) + (trace.layer.sinks ? " + exp(sink)" : "");
    return { regions: [wholeRow(masked, head, i)], text: `${power(j)} / (${sum})` };
  },

  mix: ({ inputs: [weights, v] }, head, i, j) => ({
    regions: [wholeRow(weights, head, i), wholeColumn(v, keyHead(head), j)],
    text: series(width(weights), (t) => times(at(weights, head, i, t), at(v, keyHead(head), t, j))),
  }),
};
