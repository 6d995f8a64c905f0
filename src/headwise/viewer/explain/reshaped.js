// An array with heads as it lies between the reshape and the transpose: (tokens, heads, d).
// It is drawn as one tall matrix, in which each token has a row for every head.

const RESHAPED_ROWS = 10; // it may be as tall as this many tokens, and more rows are thinner

/** Rows in groups: a token's label stands beside its group, and a head's band beside each row. */
class GroupedAxis {
  constructor(tokens, heads, inKeyHeads) {
    Object.assign(this, { tokens, heads, inKeyHeads, kind: "token" });
    Object.assign(this, { labelRoom: tokens.labelRoom, bandRoom: BAND });
  }

  labels(unit, scroll, length) {
    return this.tokens.labels(unit * this.heads, scroll, length);
  }

  bands(unit, scroll, length) {
    const bands = [];
    if (unit < 2) return bands;
    for (let row = Math.floor(scroll / unit); row * unit < scroll + length - 1; row++) {
      const head = row % this.heads;
      const band = element("span", {}, unit >= LINE - 2 ? `${head}` : "");
      bands.push(placed(colourAsHead(band, head, this.inKeyHeads), 0, row * unit - scroll, unit));
    }
    return bands;
  }
}

/** Its cells are those of the array itself, so pointing and pinning work in both drawings. */
class ReshapedMatrix extends Matrix {
  constructor(name, style) {
    super(name, null, style);
    const { axes, shape } = trace.arrays[name];
    const swapped = ([heads, tokens, size]) => [tokens, heads, size];
    this.heads = headsOf(name).length;
    this.tokens = this.size[0];
    this.size[0] *= this.heads;
    this.cut[0] ||= this.heads < shape[0];
    this.axes[0] = new GroupedAxis(this.axes[0], this.heads, inKeyHeads(name));
    this.title = `${name} as ${tuple(swapped(axes))}`;
    this.setCaption(["reshaped", ` ${swapped(shape).join("×")}`], [tuple(swapped(axes))]);
  }

  cellAt([row, column]) {
    return cell(this.name, row % this.heads, Math.floor(row / this.heads), column);
  }

  placeOf({ head, i, j }) {
    return [i * this.heads + head, j];
  }

  has(part) {
    return part?.name === this.name;
  }

  ranges({ head, rows: [i], columns: [j] }) {
    if (head >= this.heads || i >= this.tokens || j >= this.size[1]) return null;
    return this.placeOf({ head, i, j }).map((index) => [index, index + 1]);
  }

  fittedUnit(side, units) {
    const share = side ? 1 : Math.min(Math.max(this.tokens, RESHAPED_ROWS) / this.size[0], 1);
    return super.fittedUnit(side, units) * share;
  }

  draw(units) {
    const figure = super.draw(units);
    figure.classList.add("reshaped");
    const { labelRoom, bandRoom } = this.axes[0];
    figure.style.gridTemplateColumns = `${labelRoom}px ${bandRoom}px ${this.paneSize[1]}px ${this.cut[1] * CUT_MARK}px 1fr`;
    figure.style.setProperty("--tokens", this.tokens);
    return figure;
  }
}
