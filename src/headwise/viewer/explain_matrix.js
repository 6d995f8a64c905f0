// One matrix on the page: a canvas with a pixel for each cell, its labels, and what is lit in it.

const ROOM_FOR_A_NUMBER = 36;
const ROOM_FOR_A_LABEL = 11;
const MOST_NUMBERS = 5000;
const TEXT_WIDTH = 150;

const isTokenAxis = (axis) => ["tokens", "n_q", "n_k"].includes(axis);
const tokensAlong = (axis) => (axis === "n_k" ? trace.keys : trace.queries);
const placeName = (axis, index) => (isTokenAxis(axis) ? tokensAlong(axis)[index] : String(index));

function colourAsHead(node, head) {
  node.style.setProperty("--head", `var(--${headColour(head)})`);
  return node;
}

/** The value that gets the full colour. Outliers are left out, or they would wash out the rest. */
function fullScale(array) {
  if (array.fullScale === undefined) {
    const { values } = array.held, stride = Math.floor(values.length / 20000) | 1;
    const sizes = values.filter((v, i) => i % stride === 0 && Number.isFinite(v)).map(Math.abs);
    array.fullScale = sizes.sort()[Math.floor(sizes.length * 0.995)] || sizes.at(-1) || 1;
  }
  return array.fullScale;
}

class Matrix {
  constructor(name, head = null, transposed = false) {
    Object.assign(this, { name, head, transposed, array: trace.arrays[name] });
    const { axes, held } = this.array;
    this.isText = Array.isArray(held);
    this.axes = this.turn(this.isText ? [axes[0], "1"] : axes.slice(-2));
    this.size = this.turn(this.isText ? [held.length, 1] : held.shape.slice(-2));
    this.cursor = [0, 0];
  }

  /** Between the array's (row, column) and the drawing's, in either direction. */
  turn([first, second]) {
    return this.transposed ? [second, first] : [first, second];
  }

  value(row, column) {
    return valueAt(this.name, this.head, ...this.turn([row, column]));
  }

  /** `units` gives the pixels for a token and for any other place. */
  draw(units) {
    const along = (axis) => (isTokenAxis(axis) || axis === "1" ? units.token : units.place);
    this.unit = this.isText ? [Math.max(units.token, 16), TEXT_WIDTH] : this.axes.map(along);
    const [rows, columns] = this.size;
    this.cells = element("div", {
      class: "cells", tabindex: 0, role: "application", "aria-label": this.title(),
    });
    this.cells.style.width = `${columns * this.unit[1]}px`;
    this.cells.style.height = `${rows * this.unit[0]}px`;
    if (!this.isText) this.cells.append(this.paint());
    const fits = this.unit[1] >= ROOM_FOR_A_NUMBER && this.unit[0] >= ROOM_FOR_A_LABEL;
    if (fits && rows * columns <= MOST_NUMBERS) this.cells.append(this.numbers());

    const shape = this.isText ? this.array.shape : this.turn(this.array.shape.slice(-2));
    const caption = element("figcaption", {}, element("b", {}, this.title()), ` ${shape.join("×")}`);
    const figure = element(
      "figure", { "data-name": this.name, "data-head": this.head ?? "" },
      caption, this.cells, this.labels(0), this.labels(1), this.owners(0), this.owners(1),
    );
    figure.classList.toggle("text", this.isText);
    if (this.head !== null) colourAsHead(figure, this.head).classList.add("of-head");
    return figure;
  }

  title() {
    return this.name + (this.head === null ? "" : `[${this.head}]`) + (this.transposed ? ".T" : "");
  }

  colour(value) {
    const isShare = this.name === "weights" || this.name === "dropped";
    return diverging(value / (isShare ? 1 : fullScale(this.array)));
  }

  paint() {
    const [rows, columns] = this.size;
    const canvas = element("canvas", { width: columns, height: rows });
    const image = new ImageData(columns, rows);
    for (let row = 0, at = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++, at += 4) {
        const value = this.value(row, column);
        if (!Number.isFinite(value)) continue; // left clear, so that the hatching shows
        image.data.set(this.colour(value), at);
        image.data[at + 3] = 255;
      }
    }
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  numbers() {
    const [rows, columns] = this.size, grid = element("div", { class: "numbers" });
    grid.style.gridTemplateColumns = `repeat(${columns}, minmax(0, 1fr))`;
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        const value = this.value(row, column), span = element("span", {}, written(value));
        if (Number.isFinite(value)) {
          const size = Math.abs(value);
          const decimals = size < 10 ? 2 : size < 100 ? 1 : 0;
          if (size < 1e4) span.textContent = (size < 0.005 ? 0 : value).toFixed(decimals);
          span.style.color = inkOn(this.colour(value));
        }
        grid.append(span);
      }
    }
    return grid;
  }

  /** Tokens or indices, beside the rows (side 0) or over the columns (side 1). */
  labels(side) {
    const axis = this.axes[side], unit = this.unit[side];
    const strip = element("div", { class: side ? "column-labels" : "rows" });
    const words = isTokenAxis(axis) && !this.isText;
    if (axis === "1" || unit < (words || !side ? ROOM_FOR_A_LABEL : 22)) return strip;
    const names = Array.from({ length: this.size[side] }, (_, index) =>
      words ? placeName(axis, index) : String(index));
    const upright = side && names.some((name) => name.length * 6.7 > unit);
    strip.classList.toggle("words", upright);
    for (const name of names) {
      const label = element("span", { title: name }, name);
      label.style[side ? "width" : "height"] = `${unit}px`;
      if (!side || upright) label.style.lineHeight = `${unit}px`;
      strip.append(label);
    }
    return strip;
  }

  /** A coloured band over the columns, or beside the rows, that each head owns. */
  owners(side) {
    const strip = element("div", { class: side ? "bands" : "owners" });
    const each = trace.layer[this.axes[side].split("*")[1]];
    for (let head = 0; each && head * each < this.size[side]; head++) {
      const length = Math.min(each, this.size[side] - head * each) * this.unit[side];
      const band = element("span", {}, length > 48 ? `head ${head}` : length > 13 ? `${head}` : "");
      band.style[side ? "width" : "height"] = `${length}px`;
      strip.append(colourAsHead(band, head));
    }
    return strip;
  }

  /** The drawing's cell under a pointer event. */
  under({ clientX, clientY }) {
    const box = this.cells.getBoundingClientRect();
    const shares = [(clientY - box.top) / box.height, (clientX - box.left) / box.width];
    return this.within(shares.map((share, side) => Math.floor(share * this.size[side])));
  }

  within(place) {
    return place.map((index, side) => clamp(index, 0, this.size[side] - 1));
  }

  /** Frame a region of the array, as far as the page holds it. */
  frame(kind, { rows, columns }) {
    const [down, across] = this.turn([rows, columns]).map(([start, stop], side) =>
      [start, Math.min(stop, this.size[side])].map((index) => index * this.unit[side]));
    if (down[0] >= down[1] || across[0] >= across[1]) return undefined;
    const box = element("div", { class: kind });
    Object.assign(box.style, {
      top: `${down[0]}px`, height: `${down[1] - down[0]}px`,
      left: `${across[0]}px`, width: `${across[1] - across[0]}px`,
    });
    return this.cells.appendChild(box);
  }
}
