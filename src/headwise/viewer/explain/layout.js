// Fits a step's equation to the stage, so that all of it is in view.
//
// A term is a Sign, a Matrix or a Rotation. Each has extent(side, units), in pixels.
// Side 0 is the height and side 1 the width. `units` has the pixels of a token and of a feature.

const GAP = 12; // also the room for a zoomed matrix's scroll bars
const LARGEST_UNIT = 44;
const NUMBER_ROOM = [13, 32]; // the least that holds a number
const COMFORTABLE = [22, 38];

class Sign {
  /** A `word` is written above it. */
  constructor(text, word = "") {
    Object.assign(this, { text, word, width: Math.max(textWidth(word), 12) });
  }
  extent(side) {
    return side ? this.width : 0;
  }
  draw() {
    const style = `width: ${this.width}px`;
    return element("span", { class: "sign", style }, element("small", {}, this.word), this.text);
  }
}

const SIGNS = {
  embed: [],
  project: ["@", "+"],
  scores: ["@"],
  mix: ["@"],
  biased: ["+"],
  rotated: ["↺"],
};

const isRegrouping = (operation) => operation === "split" || operation === "merge";

/** Every way to break a list into rows. */
function lineBreaks([first, ...rest]) {
  if (!rest.length) return [[first]];
  return lineBreaks(rest).flatMap(([row, ...rows]) => [
    [[...first, ...row], ...rows],
    [first, row, ...rows],
  ]);
}

function givesSign(operation) {
  if (operation === "embed" && trace.layer.embeddingsNormed) return new Sign("→", "norm");
  return new Sign(SIGNS[operation] && operation !== "rotated" ? "=" : "→");
}

/** The ways to lay out `inputs → result` for one of the result's heads. */
function equationLayouts({ name, inputs, operation }, head, style) {
  const terms = [...inputs, name].map((term, index) => {
    let own = hasHeads(term) ? head : null;
    if (own !== null && !inKeyHeads(name)) own = ownHead(term, own);
    const matrix = new Matrix(term, own, {
      ...style,
      transposed: operation === "scores" && index === 1,
    });
    if (!index) return [matrix];
    return [
      term === name ? givesSign(operation) : new Sign(SIGNS[operation][index - 1] ?? "+"),
      matrix,
    ];
  });
  if (name === "weights" && style.totals)
    terms.at(-1).push(new Matrix("sum", head, { ...style, compact: true }));
  if (operation === "rotated") terms.push([new Rotation(inputs[0], head)]);
  return lineBreaks(terms);
}

/** The ways to lay out all the heads of an array, in rows of equal length. */
function headGrids(name, style) {
  const heads = headsOf(name);
  return heads.map((last) => {
    const rows = [];
    for (const head of heads) {
      const starts = head % (last + 1) === 0;
      if (starts) rows.push([]);
      rows.at(-1).push(new Matrix(name, head, { ...style, compact: !starts && heads.length > 2 }));
    }
    return rows;
  });
}

/** The ways to lay out a matrix, its reshape, and the heads that the transpose makes of that. */
function regroupingLayouts({ name, inputs: [input], operation }, style) {
  const [parts, joined] = operation === "split" ? [name, input] : [input, name];
  const [whole, reshaped] = [new Matrix(joined, null, style), new ReshapedMatrix(parts, style)];
  const [reshape, transpose] = ["reshape", "transpose"].map(
    (word) => new Sign("→", style.narrow ? "" : word),
  );
  return headGrids(parts, style).flatMap((grid) => {
    const stages =
      operation === "split"
        ? [[whole], [reshape, reshaped, transpose]]
        : [
            [transpose, reshaped],
            [reshape, whole],
          ];
    const around = (rows, heads) =>
      operation === "split" ? [...rows, ...heads] : [...heads, ...rows];
    const stacked = lineBreaks(stages).map((rows) => around(rows, grid));
    return grid.length === 1 ? [[around(stages, grid).flat()], ...stacked] : stacked;
  });
}

/** Two heads' equations go under or beside each other. Of more heads, only the results fit. */
function allHeadsLayouts(step, style) {
  const heads = headsOf(step.name);
  if (heads.length > 2 || (style.narrow && heads.length > 1)) return headGrids(step.name, style);
  const [first, ...others] = heads.map((head) => equationLayouts(step, head, style)[0][0]);
  return [[first, ...others], [[first, ...others.map((row) => [new Sign(""), ...row])].flat()]];
}

function extentOf(rows, side, units) {
  const total = (lengths) => lengths.reduce((sum, length) => sum + length + GAP, 0);
  const lengths = rows.map((row) => row.map((term) => term.extent(side, units)));
  return side ? Math.max(...lengths.map(total)) : total(lengths.map((row) => Math.max(...row)));
}

/** By bisection, the largest number up to `most` that fits. */
function largestThat(fits, most) {
  if (fits(most)) return most;
  let low = 0,
    high = most;
  while (high - low > 0.002) {
    const middle = (low + high) / 2;
    if (fits(middle)) low = middle;
    else high = middle;
  }
  return low;
}

/** Tokens and features get one unit, unless tokens need more for their labels or their scores. */
function unitsAlong(rows, side, room) {
  const fits = (token, feature) => extentOf(rows, side, { token, feature }) <= room[side];
  const even = largestThat((unit) => fits(unit, unit), LARGEST_UNIT);
  const token = largestThat((unit) => fits(unit, even * 0.4), COMFORTABLE[side]);
  const hasTokens = rows.flat().some((term) => term.axes?.[side].kind === "token");
  const gainsNumbers = hasTokens && even < NUMBER_ROOM[side] && token >= NUMBER_ROOM[side];
  if (even >= LINE && !gainsNumbers) return { token: even, feature: even };
  return { token, feature: largestThat((unit) => fits(token, unit), token) };
}

/** [units of height, units of width]. Cells are square, or wider where that lets numbers fit. */
function fitUnits(rows, room) {
  const units = [0, 1].map((side) => unitsAlong(rows, side, room));
  for (const kind of ["token", "feature"]) {
    const [height, width] = units.map((along) => along[kind]),
      square = Math.min(height, width);
    const holdsNumber = height >= NUMBER_ROOM[0] && width >= NUMBER_ROOM[1];
    units[0][kind] = square;
    units[1][kind] = holdsNumber ? clamp(square, Math.min(width, COMFORTABLE[1]), width) : square;
  }
  return units;
}

/** Higher is better: large cells, legible numbers and labels, few rows, and no overflow. */
function rate(rows, units, room) {
  const matrices = rows.flat().filter((term) => term instanceof Matrix && term.name !== "sum");
  const ratings = matrices.map((matrix) => {
    const unit = [0, 1].map((side) =>
      Math.min(matrix.fittedUnit(side, units[side]), COMFORTABLE[side]),
    );
    const holdsNumber = unit.every((length, side) => length >= NUMBER_ROOM[side]);
    return Math.log(unit[0] * unit[1]) + (holdsNumber ? 1 : 0) + matrix.columnAxis.rate(unit[1]);
  });
  const overflow = Math.max(
    ...room.map((length, side) => extentOf(rows, side, units[side]) - length),
    0,
  );
  const hasTotals = rows.flat().some((term) => term.name === "sum");
  return (
    (hasTotals ? (units[0].token >= NUMBER_ROOM[0] ? 0.6 : -1) : 0) +
    ratings.reduce((sum, rating) => sum + rating) / ratings.length -
    0.3 * rows.length -
    overflow / 10
  );
}

/** {rows, units} for a step. `room` is the stage's [height, width]. */
function layOut(step, shownHead, [height, width]) {
  const room = [height, width];
  const layouts = (style) => {
    if (isRegrouping(step.operation)) return regroupingLayouts(step, style);
    if (!hasHeads(step.name)) return equationLayouts(step, null, style);
    if (shownHead === "all") return allHeadsLayouts(step, style);
    return equationLayouts(step, ownHead(step.name, shownHead), style);
  };
  const styles = (step.name === "weights" ? [false, true] : [false]).flatMap((totals) =>
    [false, true].map((upright) => ({ narrow: width < 600, upright, totals })),
  );
  const rated = styles.flatMap(layouts).map((rows) => {
    const units = fitUnits(rows, room);
    return { rows, units, rating: rate(rows, units, room) };
  });
  return rated.reduce((best, next) => (next.rating > best.rating ? next : best));
}
