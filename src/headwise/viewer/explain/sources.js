// What made each number: for every operation, the regions that it read and its arithmetic.
//
// Arithmetic is a nested list of strings, cells (written as their values) and sums.

const fullSize = (name) => trace.arrays[name].shape.slice(-2);
const regionOf = ({ name, head, i, j }) => ({ name, head, rows: [i, i + 1], columns: [j, j + 1] });
const rowOf = (name, head, i) => ({
  name,
  head,
  rows: [i, i + 1],
  columns: [0, fullSize(name)[1]],
});
const columnOf = (name, head, j) => ({
  name,
  head,
  rows: [0, fullSize(name)[0]],
  columns: [j, j + 1],
});

const factor = (of) => (valueAt(of) < 0 ? ["(", of, ")"] : of);

/** A sum of `length` terms, of which the page holds the first `held`. */
const sumOf = (length, held, term) => ({ length, held, term });

/** A row of one matrix times a column of another. `transposed` reads a row of the second too. */
function dotProduct([left, leftHead, i], [right, rightHead, j], transposed = false) {
  const second = (t) => (transposed ? cell(right, rightHead, j, t) : cell(right, rightHead, t, j));
  const term = (t) => [factor(cell(left, leftHead, i, t)), "×", factor(second(t))];
  return {
    regions: [rowOf(left, leftHead, i), (transposed ? rowOf : columnOf)(right, rightHead, j)],
    arithmetic: [sumOf(fullSize(left)[1], heldSize(left)[1], term)],
  };
}

/** From the same place in each input. */
function elementwise(describe) {
  return (inputs, made) => {
    const cells = inputs.map((name) => ({ ...made, name }));
    return { regions: cells.map(regionOf), arithmetic: describe(cells, made) };
  };
}

function lookup(describe) {
  return ([name], made) => {
    const axis = trace.arrays[made.name].axes[0];
    const remark = isPadding(axis, made.i) ? "padding" : "";
    if (name === undefined) {
      const isState = trace.layer.pretrained && !isText(made.name);
      const origin = isState ? "what the model has made of this token before this layer" : remark;
      return { regions: [], arithmetic: origin ? [origin] : [] };
    }
    const source = cell(name, null, made.i, 0);
    const arithmetic = [...describe(source, made), remark && `: ${remark}`];
    return { regions: [regionOf(source)], arithmetic };
  };
}

function copyOf(source, ...words) {
  const arithmetic =
    valueAt(source) === undefined
      ? [...words, ", which the page does not hold"]
      : [source, " in ", ...words];
  return { regions: [regionOf(source)], arithmetic };
}

const HIDDEN_BECAUSE = {
  padding: "hidden: the key is padding",
  later: "hidden: the key is a later token",
  other: "hidden by the mask or a bias of -inf",
};

/** The pair of features that RoPE rotates a cell with, or null if it leaves the feature alone. */
function rotatedPair(name, { head, i, j }) {
  const { first, second } = trace.layer.rope,
    pair = Math.max(first.indexOf(j), second.indexOf(j));
  if (pair < 0) return null;
  const [a, b] = [first, second].map((features) => cell(name, head, i, features[pair]));
  return { a, b, angle: cell("angle", null, i, pair) };
}

/** Each takes the step's inputs and one of its cells, and gives {regions, arithmetic}. */
const SOURCES = {
  tokens: lookup(),
  ids: lookup((token) => ["the vocabulary's number for ", token]),
  input: lookup((id, { j }) => ["row ", id, `, column ${j} of the embedding table`]),

  embed(parts, made) {
    const cells = parts.map((name) => ({ ...made, name }));
    const total = cells.map((part, at) => [at ? [" + ", factor(part)] : part, ` of ${part.name}`]);
    if (!trace.layer.embeddingsNormed) return { regions: cells.map(regionOf), arithmetic: total };
    return {
      regions: cells.map(regionOf),
      arithmetic: [total, ", normalised with the rest of its row"],
    };
  },

  project([x, w, biases], { i, j }) {
    const found = dotProduct([x, null, i], [w, null, j]);
    if (biases) {
      const bias = cell(biases, null, 0, j);
      found.regions.push(regionOf(bias));
      found.arithmetic.push(" + ", factor(bias));
    }
    return found;
  },

  split([joined], { name, head, i, j }) {
    const column = head * fullSize(name)[1] + j;
    return copyOf(cell(joined, null, i, column), `column ${column} of ${joined}`);
  },

  merge([heads], { i, j }) {
    const size = fullSize(heads)[1],
      head = Math.floor(j / size);
    return copyOf(cell(heads, head, i, j % size), `column ${j % size} of head ${head}`);
  },

  normed: ([x], made) => ({
    regions: [rowOf(x, made.head, made.i)],
    arithmetic: [{ ...made, name: x }, ", normalised with the rest of its row"],
  }),

  rotated([x], made) {
    const pair = rotatedPair(x, made),
      { gain } = trace.layer.rope;
    if (!pair) return copyOf({ ...made, name: x }, `${x}: RoPE leaves this feature as it is`);
    const { a, b, angle } = pair;
    const [first, sign, second] = made.j === a.j ? ["cos", "-", "sin"] : ["sin", "+", "cos"];
    const turned = [
      factor(a),
      `×${first}(`,
      angle,
      `) ${sign} `,
      factor(b),
      `×${second}(`,
      angle,
      ")",
    ];
    return {
      regions: [a, b, angle].map(regionOf),
      arithmetic: Math.abs(gain - 1) < 1e-4 ? turned : ["(", turned, `)×${written(gain)}`],
    };
  },

  scores: ([q, k], { head, i, j }) => dotProduct([q, head, i], [k, keyHead(head), j], true),
  scaled: elementwise(([score]) => {
    const { usualScale, scale, d_k } = trace.layer;
    return usualScale
      ? [score, ` / ${+written(Math.sqrt(d_k))}`]
      : [factor(score), `×${+scale.toPrecision(4)}`];
  }),
  capped: elementwise(([score]) => [
    `${trace.layer.softcap}×tanh(`,
    score,
    ` / ${trace.layer.softcap})`,
  ]),
  biased: elementwise(([score, bias]) => [score, " + ", factor(bias)]),
  masked: elementwise(([score], made) => [
    score,
    `, ${HIDDEN_BECAUSE[reasonAt(made)] ?? "visible"}`,
  ]),
  dropped: elementwise(([weight], made) => [
    weight,
    valueAt(made) || !valueAt(weight) ? ` / (1 - ${trace.layer.dropout})` : ", dropped",
  ]),

  weights([masked], made) {
    const power = (t) => ["exp(", cell(masked, made.head, made.i, t), ")"];
    const sum = sumOf(fullSize(masked)[1], heldSize(masked)[1], power);
    const because = HIDDEN_BECAUSE[reasonAt(made)];
    const total = ["; the row adds up to ", cell("sum", made.head, made.i, 0)];
    return {
      regions: [rowOf(masked, made.head, made.i)],
      arithmetic: because
        ? [power(made.j), `, ${because}`]
        : [power(made.j), " / (", sum, trace.layer.sinks ? " + exp(sink))" : ")", total],
    };
  },

  mix: ([weights, v], { head, i, j }) => dotProduct([weights, head, i], [v, keyHead(head), j]),
};

function sourcesOf(made) {
  const { operation, inputs } = stepNamed(made.name);
  return SOURCES[operation](inputs, made);
}
