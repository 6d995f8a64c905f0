// Fits a step's equation to the stage, so that all of it is in view.
//
// A term is a Sign, a Matrix or a Rotation. Each has extent(side, units), in pixels.
// Side 0 is the height and side 1 the width. `units` has the pixels of a token and of a feature.

const GAP = 12; // also the room for a zoomed matrix's scroll bars
const LARGEST_UNIT = 44;
const NUMBER_ROOM = [13, 32]; // the least that holds a number
const COMFORTABLE = [22, 38];
const LEAST_LINE = 150; // with more heads than fit at this height, the stage scrolls

class Sign {
  constructor(text) {
    this.text = text;
  }
  extent(side) {
    return side ? 12 : 0;
  }
  draw() {
    return element("span", { class: "sign" }, this.text);
  }
}

const SIGNS = { project: ["@", "+"], scores: ["@"], mix: ["@"], biased: ["+"], rotated: ["↺"] };

/** Every way to break a list into rows. */
function lineBreaks([first, ...rest]) {
  if (!rest.length) return [[first]];
  return lineBreaks(rest).flatMap(([row, ...rows]) => [
    [[...first, ...row], ...rows],
    [first, row, ...rows],
  ]);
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
    const gives = SIGNS[operation] && operation !== "rotated" ? "=" : "→";
    return index
      ? [new Sign(term === name ? gives : SIGNS[operation][index - 1]), matrix]
      : [matrix];
  });
  if (operation === "rotated") terms.push([new Rotation(inputs[0], head)]);
  return lineBreaks(terms);
}

/** The ways to lay out a matrix and all the heads that it is split into, or merged from. */
function splitLayouts({ name, inputs: [input], operation }, style) {
  const [parts, joined] = operation === "split" ? [name, input] : [input, name];
  const heads = headsOf(parts),
    whole = new Matrix(joined, null, style),
    arrow = new Sign("→");
  return heads.flatMap((last) => {
    const rows = [];
    for (const head of heads) {
      const starts = head % (last + 1) === 0;
      if (starts) rows.push([]);
      rows.at(-1).push(new Matrix(parts, head, { ...style, compact: !starts && heads.length > 2 }));
    }
    const oneRow = operation === "split" ? [whole, arrow, ...rows[0]] : [...rows[0], arrow, whole];
    const stacked = operation === "split" ? [[whole, arrow], ...rows] : [...rows, [arrow, whole]];
    return rows.length === 1 ? [[oneRow], stacked] : [stacked];
  });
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
  const matrices = rows.flat().filter((term) => term instanceof Matrix);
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
  return (
    ratings.reduce((sum, rating) => sum + rating) / ratings.length -
    0.3 * rows.length -
    overflow / 10
  );
}

/** {rows, units} for a step. `room` is the stage's [height, width]. */
function layOut(step, shownHead, [height, width]) {
  const narrow = width < 600,
    isSplit = ["split", "merge"].includes(step.operation);
  let heads = [null];
  if (hasHeads(step.name) && !isSplit) {
    heads = shownHead === "all" ? headsOf(step.name) : [ownHead(step.name, shownHead)];
  }
  const room = [
    Math.max(height / heads.length, narrow ? height : Math.min(height, LEAST_LINE)),
    width,
  ];
  const layouts = (head) =>
    [false, true].flatMap((upright) =>
      isSplit
        ? splitLayouts(step, { narrow, upright })
        : equationLayouts(step, head, { narrow, upright }),
    );

  const rated = layouts(heads.at(-1)).map((rows, index) => {
    const units = fitUnits(rows, room);
    return { index, units, rating: rate(rows, units, room) };
  });
  const { index, units } = rated.reduce((best, next) => (next.rating > best.rating ? next : best));
  return { rows: heads.flatMap((head) => layouts(head)[index]), units };
}
