// Drawing a map of weights with its axes, for the screen and for a saved figure.

const MARGIN = 84; // pixels for the tokens and their positions, above and to the left
const LABEL_PIXELS = 10.5; // a token gets its name once its row is this tall
const RAMP_STEPS = 64;
const ROLE_COLOURS = { query: "negative", key: "head-2" };

function themeColour(name) {
  return cssColour(theme.rgb(name));
}

/** For each of up to `most` pixels over the tokens `from` to `to`, its cells as [first, end]. */
function cellsOfPixels(axis, from, to, most) {
  const pixels = new Axis(from, to, clamp(Math.floor(most), 1, to - from));
  return Array.from({ length: pixels.cells }, (_, pixel) => {
    const first = axis.cellOf(pixels.firstOf(pixel));
    return [first, Math.max(axis.cellOf(pixels.firstOf(pixel + 1)), first + 1)];
  });
}

/**
 * A pixel for each token in view, as far as `side` pixels allow, and otherwise the largest of its
 * cells, so that one sharp weight is still seen. Hidden cells are clear, and NaN is orange.
 */
function paint(canvas, map, side) {
  const { q0, q1, k0, k1 } = map.view;
  const rows = cellsOfPixels(map.queries, q0, q1, side);
  const columns = cellsOfPixels(map.keys, k0, k1, side);
  const image = new ImageData(columns.length, rows.length);
  const pixels = image.data;
  const ramp = Array.from({ length: RAMP_STEPS + 1 }, (_, step) => sequential(step / RAMP_STEPS));
  const undefinedColour = theme.rgb("negative");
  rows.forEach(([top, bottom], y) =>
    columns.forEach(([left, right], x) => {
      let value = HIDDEN;
      for (let row = top; row < bottom; row++) {
        for (let column = left; column < right; column++) {
          value = Math.max(value, map.cell(row, column));
        }
      }
      if (value === HIDDEN) return;
      const colour = Number.isNaN(value)
        ? undefinedColour
        : ramp[Math.round(RAMP_STEPS * strength(value, map.peak))];
      const at = 4 * (y * columns.length + x);
      for (let channel = 0; channel < 3; channel++) pixels[at + channel] = colour[channel];
      pixels[at + 3] = 255;
    }),
  );
  Object.assign(canvas, { width: image.width, height: image.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

const mapPicture = memo((map, side, _theme) => paint(element("canvas"), map, side));

/** A map in a square of `side` pixels, with MARGIN above it and to its left. */
class Plot {
  constructor(map, side) {
    Object.assign(this, { map, side });
  }

  range(role) {
    const { q0, q1, k0, k1 } = this.map.view;
    return role === "query" ? [q0, q1] : [k0, k1];
  }

  /** Where a token begins: down for a query, across for a key. */
  place(role, token) {
    const [from, to] = this.range(role);
    return MARGIN + ((token - from) * this.side) / (to - from);
  }

  tokenAt(role, place) {
    const [from, to] = this.range(role);
    return clamp(from + Math.floor(((place - MARGIN) / this.side) * (to - from)), from, to - 1);
  }

  /** `density` is the canvas's pixels for each of the pen's. */
  draw(pen, state, density) {
    const { side } = this;
    pen.save();
    pen.font = "10.5px system-ui, sans-serif";
    pen.textBaseline = "middle";
    this.drawAxes(pen, state);
    pen.strokeStyle = themeColour("line");
    pen.strokeRect(MARGIN - 0.5, MARGIN - 0.5, side + 1, side + 1);
    pen.beginPath();
    pen.rect(MARGIN, MARGIN, side, side);
    pen.clip();
    hatch(pen, MARGIN, MARGIN, side);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(mapPicture(this.map, side * density, state.theme), MARGIN, MARGIN, side, side);
    this.drawChoices(pen, state);
    pen.restore();
  }

  drawChoices(pen, { query, key }) {
    const band = (role, token) => {
      const start = this.place(role, token);
      pen.strokeStyle = themeColour(ROLE_COLOURS[role]);
      return [start - 0.5, this.place(role, token + 1) - start + 1];
    };
    const [top, height] = band("query", query);
    pen.strokeRect(MARGIN - 1, top, this.side + 2, height);
    if (key === null) return;
    const [left, width] = band("key", key);
    pen.strokeRect(left, MARGIN - 1, width, this.side + 2);
  }

  drawAxes(pen, state) {
    const { layer } = state.head;
    pen.textAlign = "right";
    pen.fillStyle = themeColour("muted");
    pen.fillText(`${axisName(layer, "key")} →`, MARGIN - 6, MARGIN - 30, MARGIN - 6);
    pen.fillText(`${axisName(layer, "query")} ↓`, MARGIN - 6, MARGIN - 16, MARGIN - 6);
    this.drawTicks(pen, state, "query", (inset) => MARGIN - inset);
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.textAlign = "left";
    this.drawTicks(pen, state, "key", (inset) => inset - MARGIN);
    pen.restore();
  }

  /** Each token's position and name where a cell is one token and they fit, or else round positions. */
  drawTicks(pen, state, role, outward) {
    const [from, to] = this.range(role);
    const sequence = sequenceOf(state.head.layer, role);
    const axis = role === "query" ? this.map.queries : this.map.keys;
    const named = !axis.pooled && this.side / (to - from) >= LABEL_PIXELS;
    const step = named ? 1 : roundStep(to - from);
    const nameInset = pen.measureText(to - 1).width + 9;
    for (let token = Math.ceil(from / step) * step; token < to; token += step) {
      const middle = this.place(role, token + 0.5);
      const chosen = token === state[role];
      pen.fillStyle = themeColour(chosen ? ROLE_COLOURS[role] : "muted");
      pen.fillText(token, outward(4), middle);
      if (!named || sequence.labels[token].trim() === String(token)) continue;
      pen.fillStyle = themeColour(chosen ? ROLE_COLOURS[role] : "ink");
      pen.fillText(
        fittedName(pen, sequence, token, MARGIN - nameInset),
        outward(nameInset),
        middle,
      );
    }
  }
}

/** The least of 1, 2, 5, 10, 20... that puts at most ten ticks on this many tokens. */
function roundStep(tokens) {
  const power = 10 ** Math.max(Math.floor(Math.log10(tokens / 10)), 0);
  return [1, 2, 5, 10].map((n) => n * power).find((step) => tokens / step <= 10);
}

function fittedName(pen, sequence, token, width) {
  for (let longest = 16; ; longest--) {
    const name = tokenName(sequence, token, longest);
    if (longest === 2 || pen.measureText(name).width <= width) return name;
  }
}

/** Shows through a map's hidden cells, so that they look different from zeros. */
function hatch(pen, left, top, side) {
  pen.beginPath();
  for (let at = 0; at < 2 * side; at += 7) {
    const [along, past] = [Math.min(at, side), Math.max(at - side, 0)];
    pen.moveTo(left + along, top + past);
    pen.lineTo(left + past, top + along);
  }
  pen.lineWidth = 0.6;
  pen.stroke();
  pen.lineWidth = 1;
}

/** The weights at the start, the middle and the end of a square-root scale. */
function scaleMarks(peak, precision) {
  const mark = (value) => `${precision === "coarse" ? "≈ " : ""}${Number(value.toPrecision(2))}`;
  return ["0", mark(peak / 4), mark(peak)];
}

/** What a map's cells are: a word, and a sentence. */
function describeMap({ pooled, precision, queries, keys }, pooling) {
  const rounding = { exact: "", fine: ", to 0.0001", coarse: ", to about 0.01" }[precision];
  if (!pooled) {
    return [
      precision === "coarse" ? "Rounded weights." : "Exact weights.",
      `Each cell is one weight${rounding}.`,
    ];
  }
  const weights = `up to ${queries.mostInCell} × ${keys.mostInCell} weights`;
  const holds =
    pooling === "max"
      ? `the largest of ${weights}`
      : `the sum of ${weights}, divided by its queries`;
  return ["Pooled weights.", `Each cell is ${holds}${rounding}.`];
}
