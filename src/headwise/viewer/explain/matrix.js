// One matrix: a pane of fixed size, in which a canvas with a pixel for each cell zooms and scrolls.
// Numbers and labels are written only for the part in view.

const CAPTION_LINE = 15;
const CUT_MARK = 14;
const LEAST_PANE = 13;
const SNAP = 4; // a pointer this near to a thin lit row or column is on it

/** The value that gets the full colour. Outliers are left out, or they would wash out the rest. */
function fullScale(name) {
  const array = trace.arrays[name];
  if (array.fullScale === undefined) {
    const { values } = array.held,
      stride = Math.floor(values.length / 20000) | 1;
    const sizes = values.filter((v, i) => i % stride === 0 && Number.isFinite(v)).map(Math.abs);
    array.fullScale = sizes.sort()[Math.floor(sizes.length * 0.995)] || sizes.at(-1) || 1;
  }
  return array.fullScale;
}

/** From -1 to 1. Among many keys every weight is small, so weights go by their square root. */
function colourShare(name, value) {
  if (name === "sum") return 0;
  const share = clamp(value / fullScale(name), -1, 1);
  return isWeight(name) ? Math.sqrt(share) : share;
}

function briefly(value) {
  const size = Math.abs(value);
  if (!(size < 1e4)) return written(value);
  return (size < 0.005 ? 0 : value).toFixed(size < 10 ? 2 : size < 100 ? 1 : 0);
}

/** A place is a [row, column] of the drawing, which for a transposed matrix is not the array's. */
class Matrix {
  /** A `compact` one follows another head of its array in a row, and repeats none of its labels. */
  constructor(name, head, { transposed = false, compact = false, narrow, upright }) {
    Object.assign(this, { name, head, transposed, isText: isText(name), cursor: [0, 0] });
    const { axes, shape } = trace.arrays[name];
    this.size = this.turn(heldSize(name));
    const whole = this.isText ? [shape[0], 1] : this.turn(shape.slice(-2));
    this.cut = whole.map((size, side) => size > this.size[side]);
    const names = this.isText ? [axes[0], "1"] : this.turn(axes.slice(-2));
    this.axes = names.map(
      (axis, side) =>
        new Axis(axis, this.size[side], side, {
          narrow,
          upright,
          unlabelled: compact && !side,
          wordless: this.isText,
        }),
    );
    this.columnAxis = this.axes[1];
    if (name === "sum") this.fixedWidth = COMFORTABLE[1];
    if (this.isText)
      this.fixedWidth = clamp(
        Math.max(...trace.arrays[name].held.map(textWidth)) * 1.2 + 16,
        60,
        narrow ? 130 : 260,
      );

    this.title = name + (head === null ? "" : `[${head}]`) + (transposed ? ".T" : "");
    const remarks = [];
    if (inKeyHeads(name) && head !== null)
      remarks.push(`${compact ? "" : "serves heads "}${servedBy(head)}`);
    if (this.cut.includes(true) && !compact) remarks.push(`cut at ${this.size.join("×")}`);
    const brief = name === "sum" ? name : `[${head}]`;
    const sizes = ` ${(this.isText ? shape : whole).join("×")}`;
    this.setCaption(compact ? [brief, ""] : [this.title, sizes], remarks);
  }

  /** `caption` is a name and its sizes. Each remark takes a line under it. */
  setCaption(caption, remarks) {
    Object.assign(this, { caption, remarks });
    this.captionWidth = Math.max(...[caption.join(""), ...remarks].map(textWidth));
  }

  /** Between the array's (row, column) and the drawing's, in either direction. */
  turn([first, second]) {
    return this.transposed ? [second, first] : [first, second];
  }

  cellAt(place) {
    return cell(this.name, this.head, ...this.turn(place));
  }

  placeOf({ i, j }) {
    return this.turn([i, j]);
  }

  /** Whether a cell or a region is of this matrix. */
  has(part) {
    return part?.name === this.name && part.head === this.head;
  }

  fittedUnit(side, units) {
    if (this.fixedWidth && side) return this.fixedWidth;
    return Math.max(units[this.axes[side].kind], LEAST_PANE / this.size[side]);
  }

  extent(side, units) {
    const { labelRoom, bandRoom } = this.axes[1 - side];
    const body =
      bandRoom +
      labelRoom +
      this.size[side] * this.fittedUnit(side, units) +
      this.cut[side] * CUT_MARK;
    return side
      ? Math.max(body, this.captionWidth)
      : body + CAPTION_LINE * (1 + this.remarks.length);
  }

  draw(units) {
    this.fitted = units.map((along, side) => this.fittedUnit(side, along));
    this.paneSize = this.fitted.map((unit, side) => unit * this.size[side]);
    this.numbers = element("div", { class: "numbers" });
    this.cells = element("div", { class: "cells" }, this.isText ? "" : this.paint(), this.numbers);
    this.pane = element(
      "div",
      { class: "pane", tabindex: 0, role: "application", "aria-label": this.title },
      this.cells,
    );
    this.pane.addEventListener("scroll", () => this.write());
    this.strips = this.axes.map(({ upright }, side) => ({
      labels: element("div", {
        class: side ? `column-labels ${upright ? "upright" : "level"}` : "row-labels",
      }),
      bands: element("div", { class: side ? "column-bands" : "row-bands" }),
    }));

    const caption = element(
      "figcaption",
      {},
      element("b", {}, this.caption[0]),
      this.caption[1],
      ...this.remarks.map((remark) => element("div", { class: "muted" }, remark)),
    );
    const marks = ["below", "right"]
      .filter((_, side) => this.cut[side])
      .map((edge) => element("div", { class: `cut ${edge}`, title: "The rest is not drawn" }, "…"));
    const figure = element(
      "figure",
      { "data-name": this.name, "data-head": this.head ?? "" },
      caption,
      this.pane,
      ...this.strips.flatMap(Object.values),
      ...marks,
    );
    const [down, across] = [0, 1].map((side) => {
      const { labelRoom, bandRoom } = this.axes[1 - side];
      return [bandRoom, labelRoom, this.paneSize[side], this.cut[side] * CUT_MARK]
        .map((length) => `${length}px`)
        .join(" ");
    });
    figure.style.gridTemplateRows = `auto ${down}`;
    figure.style.gridTemplateColumns = `${across} 1fr`;
    figure.style.width = `${this.extent(1, units[1])}px`;
    figure.classList.toggle("text", this.isText);
    if (this.head !== null)
      colourAsHead(figure, this.head, inKeyHeads(this.name)).classList.add("of-head");
    return figure;
  }

  paint() {
    const [rows, columns] = this.size,
      STEPS = 64;
    const palette = Array.from({ length: 2 * STEPS + 1 }, (_, at) => [
      ...diverging(at / STEPS - 1),
      255,
    ]);
    const padding = [...theme.rgb("hidden"), 255],
      image = new ImageData(columns, rows);
    const { values } = trace.arrays[this.name].held,
      [heldRows, heldColumns] = heldSize(this.name);
    const across = this.transposed ? heldColumns : 1;
    for (let row = 0, at = 0; row < rows; row++) {
      const { head, i, j } = this.cellAt([row, 0]);
      const first = ((head ?? 0) * heldRows + i) * heldColumns + j;
      for (let column = 0; column < columns; column++, at += 4) {
        const value = values[first + column * across];
        // What is not finite, and not padding, stays clear, so that the hatching shows.
        if (Number.isFinite(value))
          image.data.set(palette[Math.round((colourShare(this.name, value) + 1) * STEPS)], at);
        else if (this.name === "masked" && reasonAt(this.cellAt([row, column])) === "padding")
          image.data.set(padding, at);
      }
    }
    const canvas = element("canvas", { width: columns, height: rows });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  /** Each level doubles a side, until it holds a number. Tokens are always readable. */
  unitAt(zoom) {
    return this.fitted.map((unit, side) => {
      if (unit >= NUMBER_ROOM[side]) return unit;
      return this.isText ? COMFORTABLE[side] : Math.min(unit * 2 ** zoom, COMFORTABLE[side]);
    });
  }

  get scroll() {
    return [this.pane.scrollTop, this.pane.scrollLeft];
  }

  /** Zoom so that the place `anchor` stays where it is; by default, the first in view. */
  zoomTo(zoom, anchor) {
    const before = this.unit ?? this.fitted,
      { pane, scroll } = this;
    this.unit = this.unitAt(zoom);
    const [top, left] = scroll.map((scrolled, side) => {
      const kept = anchor?.[side] === undefined ? scrolled / before[side] : anchor[side] + 0.5;
      return scrolled + kept * (this.unit[side] - before[side]);
    });
    const [scrollsDown, scrollsAcross] = this.unit.map((unit, side) => unit > this.fitted[side]);
    const resize = (node, [height, width]) =>
      Object.assign(node.style, { height: `${height}px`, width: `${width}px` });
    resize(
      this.cells,
      this.unit.map((unit, side) => unit * this.size[side]),
    );
    pane.style.overflow = [scrollsAcross, scrollsDown]
      .map((scrolls) => (scrolls ? "scroll" : "hidden"))
      .join(" ");
    const bars = [pane.offsetHeight - pane.clientHeight, pane.offsetWidth - pane.clientWidth];
    resize(
      pane,
      this.paneSize.map((length, side) => length + bars[side]),
    );
    pane.scrollTo(left, top);
    this.write();
  }

  /** The numbers, labels and bands that are in view. */
  write() {
    const { scroll, unit, paneSize } = this,
      spans = [];
    this.axes.forEach((axis, side) => {
      for (const [part, strip] of Object.entries(this.strips[side])) {
        strip.replaceChildren(...axis[part](unit[side], scroll[side], paneSize[side]));
      }
    });
    if (unit.every((length, side) => length >= NUMBER_ROOM[side])) {
      const [first, last] = [0, 1].map((end) =>
        this.placeAt(scroll.map((from, side) => from + end * paneSize[side])),
      );
      for (let row = first[0]; row <= last[0]; row++) {
        for (let column = first[1]; column <= last[1]; column++) {
          const value = valueAt(this.cellAt([row, column]));
          const span = element("span", {}, this.isText ? isolated(value) : briefly(value));
          if (Number.isFinite(value))
            span.style.color = inkOn(diverging(colourShare(this.name, value)));
          if (this.isText && isPadding(this.axes[0].name, row)) span.className = "padding";
          spans.push(placed(placed(span, 0, row * unit[0], unit[0]), 1, column * unit[1], unit[1]));
        }
      }
    }
    this.numbers.classList.toggle("small", unit[1] < COMFORTABLE[1]);
    this.numbers.replaceChildren(...spans);
  }

  within(place) {
    return place.map((index, side) => clamp(index, 0, this.size[side] - 1));
  }

  placeAt(pixels) {
    return this.within(pixels.map((offset, side) => Math.floor(offset / this.unit[side])));
  }

  /** A region's ranges in the drawing, or null if the page holds none of it. */
  ranges({ rows, columns }) {
    const held = this.turn([rows, columns]).map(([start, stop], side) => [
      start,
      Math.min(stop, this.size[side]),
    ]);
    return held.every(([start, stop]) => start < stop) ? held : null;
  }

  /** The place under a pointer event, given the ranges that are lit. */
  under({ clientX, clientY }, lit) {
    const box = this.cells.getBoundingClientRect(),
      pixels = [clientY - box.top, clientX - box.left];
    return this.placeAt(pixels).map((index, side) => {
      const [start, stop] = lit?.[side] ?? [],
        unit = this.unit[side];
      return stop === start + 1 && Math.abs(pixels[side] - (start + 0.5) * unit) <= SNAP
        ? start
        : index;
    });
  }

  frame(kind, ranges) {
    const box = element("div", { class: kind });
    ranges.forEach(([start, stop], side) =>
      placed(box, side, start * this.unit[side], (stop - start) * this.unit[side]),
    );
    return this.cells.appendChild(box);
  }

  /** Scroll to a single row or column that is out of view. Along a whole one, any part will do. */
  reveal(ranges, centre = true) {
    const [top, left] = this.scroll.map((scrolled, side) => {
      const [start, stop] = ranges[side],
        unit = this.unit[side];
      const least = stop * unit - this.paneSize[side],
        most = start * unit;
      if (stop > start + 1) return scrolled;
      const isOut = scrolled < least - unit || scrolled > most + unit;
      return centre && isOut ? (least + most) / 2 : clamp(scrolled, least, most);
    });
    this.pane.scrollTo(left, top);
  }
}
