// The explorer's weights: decoding what explorer.py packed, and asking the server for more.

const data = pageData();
const HIDDEN = -1;

const heads = data.layers.flatMap((layer, place) => {
  layer.place = place;
  layer.queries = data.sequences[layer.queries];
  layer.keys = data.sequences[layer.keys];
  layer.whole = { q0: 0, q1: layer.queries.labels.length, k0: 0, k1: layer.keys.labels.length };
  return layer.labels.map((labels, number) => (
    { layer, number, labels, title: `${layer.title}.${number}` }
  ));
});

/** The first of the `n` tokens that lies in `cell`, where token i lies in floor(i * cells / n). */
function cellStart(cell, cells, n) {
  return Math.ceil(cell * n / cells);
}

/**
 * Weights over the queries q0 to q1 and the keys k0 to k1, in rows x columns cells.
 * `rough` weights were stored in one byte each.
 */
class Weights {
  constructor(region, [rows, columns], values, rough = false) {
    Object.assign(this, region, { rows, columns, values, rough });
    this.pooled = rows < this.q1 - this.q0 || columns < this.k1 - this.k0;
    this.peak = values.reduce((most, value) => (value > most ? value : most), 0);
  }

  rowOf(query) { return Math.floor((query - this.q0) * this.rows / (this.q1 - this.q0)); }
  columnOf(key) { return Math.floor((key - this.k0) * this.columns / (this.k1 - this.k0)); }
  firstQuery(row) { return this.q0 + cellStart(row, this.rows, this.q1 - this.q0); }
  firstKey(column) { return this.k0 + cellStart(column, this.columns, this.k1 - this.k0); }
  at(query, key) { return this.values[this.rowOf(query) * this.columns + this.columnOf(key)]; }
}

function decode(codes) {
  const largest = 2 ** (8 * codes.BYTES_PER_ELEMENT) - 1;
  const values = new Float32Array(codes.length);
  for (let i = 0; i < codes.length; i++) {
    const root = (codes[i] - 1) / (largest - 2);
    values[i] = codes[i] === 0 ? HIDDEN : codes[i] === largest ? NaN : root * root;
  }
  return values;
}

/** A head's whole map as the page holds it. `pooling` is "max" or "sum". */
function savedMap({ layer, number }, pooling = "max") {
  const { shape: [, rows, columns], values } = layer[pooling] ?? layer.max;
  const codes = values.subarray(number * rows * columns, (number + 1) * rows * columns);
  return new Weights(layer.whole, [rows, columns], decode(codes), codes.BYTES_PER_ELEMENT === 1);
}

/** One query's weights. Of a pooled layer, the page holds only the `kept` strongest. */
function savedRow({ layer, number }, query) {
  const { q1: queries, k1: keys } = layer.whole;
  const row = number * queries + query;
  if (!layer.sum) {
    const codes = layer.max.values.subarray(row * keys, (row + 1) * keys);
    return { values: decode(codes), rough: codes.BYTES_PER_ELEMENT === 1 };
  }
  const values = new Float32Array(keys), kept = layer.top?.keys.shape[2] ?? 0;
  for (let at = row * kept; at < (row + 1) * kept; at++) {
    const key = layer.top.keys.values[at] - 1;
    if (key >= 0) values[key] = layer.top.weights.values[at] / data.topSteps;
  }
  return { values, rough: true, kept };
}

/** Asks the server one thing at a time, and delivers only the answer to the latest question. */
class LiveChannel {
  wanted = null;
  busy = false;

  cancel() { this.wanted = null; }

  /** `deliver` gets {max, sum}, or null if the server is gone. */
  async ask({ layer, number }, region, deliver) {
    this.wanted = { query: { layer: layer.place, head: number, ...region }, deliver };
    while (this.wanted && !this.busy) {
      const asked = this.wanted;
      this.busy = true;
      const cells = await fetch(`weights?${new URLSearchParams(asked.query)}`)
        .then(async (reply) => (reply.ok ? parseData(await reply.text()) : null))
        .catch(() => null);
      this.busy = false;
      if (asked !== this.wanted) continue;
      this.wanted = null;
      asked.deliver(cells);
    }
  }
}

/** How strongly to colour a weight. The square root keeps small weights in sight. */
function strength(weight, peak) {
  return weight > 0 ? Math.sqrt(weight / peak) : 0;
}

/** Shrinks by the largest weight, so that one sharp weight is still seen. */
function shrink(map, rows, columns) {
  const cells = new Float32Array(rows * columns).fill(HIDDEN);
  for (let row = 0; row < map.rows; row++) {
    const start = Math.floor(row * rows / map.rows) * columns;
    for (let column = 0; column < map.columns; column++) {
      const cell = start + Math.floor(column * columns / map.columns);
      cells[cell] = Math.max(cells[cell], map.values[row * map.columns + column]);
    }
  }
  return cells;
}

/** A pixel for each cell, as far as they fit. Hidden cells are clear, and NaN is orange. */
function paint(canvas, map, height, width) {
  const fit = (cells, pixels) => clamp(Math.floor(pixels), 1, cells);
  const rows = fit(map.rows, height), columns = fit(map.columns, width);
  const values = shrink(map, rows, columns), { peak } = map;
  canvas.width = columns;
  canvas.height = rows;
  const image = new ImageData(columns, rows);
  const ramp = Array.from({ length: 65 }, (_, step) => sequential(step / 64));
  for (let i = 0; i < values.length; i++) {
    if (values[i] === HIDDEN) continue;
    const colour = Number.isNaN(values[i])
      ? theme.rgb("negative") : ramp[Math.round(64 * strength(values[i], peak))];
    for (let channel = 0; channel < 3; channel++) image.data[4 * i + channel] = colour[channel];
    image.data[4 * i + 3] = 255;
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function formatWeight(weight, rough) {
  if (weight === HIDDEN) return "hidden";
  if (rough) return weight < 0.005 ? "< 0.01" : `≈ ${weight.toFixed(2)}`;
  return weight > 0 && weight < 0.0005 ? "< 0.001" : weight.toFixed(3);
}

function count(n, noun) {
  const plural = noun.endsWith("ch") ? "es" : "s";
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : plural}`;
}

/** A token with nothing in it that is invisible or that reorders the text around it. */
function visible(label) {
  return label.replace(/\r?\n/g, "↵").replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => {
      const code = character.charCodeAt(0).toString(16);
      return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
    },
  );
}

/** A token as it is named outside its text. */
function tokenName(sequence, index) {
  return visible(sequence.labels[index]).trim() || "␣";
}

/** Where an arrow key, Home or End leads among elements that are laid out in lines. */
function stepAmong(elements, index, key) {
  const plain = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: elements.length - 1 };
  if (key in plain) return clamp(plain[key], 0, elements.length - 1);
  const direction = { ArrowUp: -1, ArrowDown: 1 }[key];
  if (!direction) return null;
  const box = (at) => elements[at].getClientRects()[0] ?? elements[at].getBoundingClientRect();
  const from = box(index);
  let best = index, line = null, nearest = Infinity;
  for (let at = index + direction; elements[at]; at += direction) {
    const { top, left } = box(at);
    if (Math.abs(top - from.top) < 4) continue;
    line ??= top;
    if (Math.abs(top - line) >= 4) break;
    if (Math.abs(left - from.left) < nearest) [best, nearest] = [at, Math.abs(left - from.left)];
  }
  return best;
}
