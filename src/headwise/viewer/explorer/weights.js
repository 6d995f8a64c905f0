// The weights that the page holds, as __init__.py packed them.
//
// Every weight comes with its precision:
//   "exact"   from the server
//   "fine"    saved in two bytes, so right to 0.0001
//   "coarse"  saved in one byte, so right to 0.01
//   "bound"   not saved; the weight is below this value

const HIDDEN = -1;

/** The tokens `from` to `to`, divided evenly among cells. */
class Axis {
  constructor(from, to, cells) {
    Object.assign(this, { from, to, cells });
  }

  get pooled() {
    return this.cells < this.to - this.from;
  }
  get mostInCell() {
    return Math.ceil((this.to - this.from) / this.cells);
  }
  cellOf(token) {
    return Math.floor(((token - this.from) * this.cells) / (this.to - this.from));
  }
  firstOf(cell) {
    return this.from + Math.ceil((cell * (this.to - this.from)) / this.cells);
  }
  lastOf(cell) {
    return this.firstOf(cell + 1) - 1;
  }
}

/** The weights of a region of a map, in rows x columns cells, of which `view` is shown. */
class WeightMap {
  constructor(region, [rows, columns], values, precision, view) {
    Object.assign(this, { values, precision, view });
    this.queries = new Axis(region.q0, region.q1, rows);
    this.keys = new Axis(region.k0, region.k1, columns);
    this.pooled = this.queries.pooled || this.keys.pooled;
    this.peak = 0;
    this.forEachInView((value) => {
      if (value > this.peak) this.peak = value;
    });
  }

  cell(row, column) {
    return this.values[row * this.keys.cells + column];
  }

  at(query, key) {
    return {
      value: this.cell(this.queries.cellOf(query), this.keys.cellOf(key)),
      precision: this.precision,
    };
  }

  forEachInView(visit) {
    const { queries, keys, view } = this;
    const [firstColumn, lastColumn] = [keys.cellOf(view.k0), keys.cellOf(view.k1 - 1)];
    for (let row = queries.cellOf(view.q0); row <= queries.cellOf(view.q1 - 1); row++) {
      for (let column = firstColumn; column <= lastColumn; column++) {
        visit(this.cell(row, column), row, column);
      }
    }
  }
}

function savedPrecision(layer) {
  return layer.max.values.BYTES_PER_ELEMENT === 1 ? "coarse" : "fine";
}

function isPooled(layer) {
  return "sum" in layer;
}

/** `length` values of a packed array, from the `index`th such stretch. */
function decode({ values: packed }, index, length) {
  const largest = 2 ** (8 * packed.BYTES_PER_ELEMENT) - 1;
  const values = new Float32Array(length);
  for (let i = 0; i < length; i++) {
    const code = packed[index * length + i];
    const root = (code - 1) / (largest - 2);
    values[i] = code === 0 ? HIDDEN : code === largest ? NaN : root * root;
  }
  return values;
}

/** `pooling` is "max" or "sum". */
function savedMap({ layer, number }, pooling = "max", view = layer.whole) {
  const packed = layer[pooling] ?? layer.max;
  const [, rows, columns] = packed.shape;
  const values = decode(packed, number, rows * columns);
  return new WeightMap(layer.whole, [rows, columns], values, savedPrecision(layer), view);
}

/** Of a pooled layer, the page holds each query's strongest keys: a Map from key to weight. */
function strongestSaved({ layer: { top, whole }, number }, query) {
  const kept = new Map();
  const slots = top?.keys.shape[2] ?? 0;
  const first = (number * whole.q1 + query) * slots;
  for (let at = first; at < first + slots; at++) {
    if (top.keys.values[at]) {
      kept.set(top.keys.values[at] - 1, top.weights.values[at] / data.topSteps);
    }
  }
  return kept;
}

/** A pooled cell may hold both hidden pairs and visible ones, so it cannot say which are which. */
function isHidden({ spans, queries, keys }, query, key) {
  if (queries.padding.values[query] || keys.padding.values[key]) return true;
  return key < spans.start.values[query] || key >= spans.stop.values[query];
}

/** One weight as {value, precision}. */
function savedWeight(head, query, key) {
  const { layer, number } = head;
  const { q1, k1 } = layer.whole;
  const [, rows, columns] = layer.max.shape;
  const row = number * rows + new Axis(0, q1, rows).cellOf(query);
  const [value] = decode(layer.max, row * columns + new Axis(0, k1, columns).cellOf(key), 1);
  if (!isPooled(layer) || !(value >= 0)) return { value, precision: savedPrecision(layer) };
  const kept = strongestSaved(head, query);
  if (kept.has(key)) return { value: kept.get(key), precision: "coarse" };
  if (isHidden(layer, query, key)) return { value: HIDDEN, precision: "coarse" };
  const most = Math.min(value, ...kept.values()) + 0.005; // both were rounded
  return { value: Math.ceil(100 * most) / 100, precision: "bound" };
}

/** One query's weights. `kept` lists the only keys that are known, if not all are. */
class WeightRow {
  constructor(head, query, values, precision, kept = null) {
    Object.assign(this, { head, query, values, precision, kept });
  }

  at(key) {
    if (this.kept) return savedWeight(this.head, this.query, key);
    return { value: this.values[key], precision: this.precision };
  }

  /** Up to `most` keys, the strongest first, without those that would read as nothing. */
  strongest(most) {
    const { values } = this;
    return [...values.keys()]
      .filter((key) => values[key] > 0)
      .sort((a, b) => values[b] - values[a])
      .slice(0, most)
      .filter((key, rank) => rank === 0 || values[key] >= 0.0005);
  }
}

function savedRow(head, query) {
  const { layer, number } = head;
  const { q1, k1 } = layer.whole;
  if (!isPooled(layer)) {
    return new WeightRow(
      head,
      query,
      decode(layer.max, number * q1 + query, k1),
      savedPrecision(layer),
    );
  }
  const kept = strongestSaved(head, query);
  const values = new Float32Array(k1).map((_, key) => (isHidden(layer, query, key) ? HIDDEN : 0));
  for (const [key, weight] of kept) values[key] = weight;
  return new WeightRow(head, query, values, "coarse", [...kept.keys()]);
}

function largest(values) {
  return values.reduce((most, value) => (value > most ? value : most), 0);
}

/** How strongly to colour a weight. The square root keeps small weights in sight. */
function strength(weight, peak) {
  return weight > 0 ? Math.sqrt(weight / peak) : 0;
}
