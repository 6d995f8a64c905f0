// Figures to save, with the labels that they need to stand alone: a head's map, and all heads' numbers.

const FIGURE_DENSITY = 2;
const FIGURE_PADDING = 24;
const FIGURE_SIDE = 560; // of a map
const HEAD_CELL = { width: 48, height: 30 };

/** A column of text and drawings, `width` wide. It is measured first, and drawn when it is complete. */
class Figure {
  constructor(width) {
    Object.assign(this, { width, height: 0, parts: [], canvas: element("canvas") });
    this.pen = this.canvas.getContext("2d");
  }

  /** `draw` gets a pen whose origin is the top left of its room. */
  add(height, draw) {
    this.parts.push({ top: this.height, draw });
    this.height += height;
    return this;
  }

  addText(text, size = 13, colour = "muted") {
    const font = (this.pen.font = `${size}px system-ui, sans-serif`);
    const lines = [];
    for (const word of text.split(" ")) {
      const fits =
        lines.length && this.pen.measureText(`${lines.at(-1)} ${word}`).width <= this.width;
      lines.push(fits ? `${lines.pop()} ${word}` : word);
    }
    for (const line of lines) {
      this.add(1.5 * size, (pen) => {
        Object.assign(pen, { font, fillStyle: themeColour(colour) });
        pen.fillText(line, 0, 0.75 * size, this.width);
      });
    }
    return this;
  }

  /** A ramp of colours, from `least` to 1 on the diverging scale, with its `marks` spread under it. */
  addLegend(least, marks) {
    const width = 280;
    return this.add(48, (pen) => {
      for (let x = 0; x < width; x++) {
        pen.fillStyle = cssColour(diverging(least + ((1 - least) * x) / width));
        pen.fillRect(x, 12, 1, 10);
      }
      pen.fillStyle = themeColour("muted");
      marks.forEach((mark, i) => {
        pen.textAlign = i === 0 ? "left" : i === marks.length - 1 ? "right" : "center";
        pen.fillText(mark, (width * i) / (marks.length - 1), 33);
      });
    });
  }

  toBlob() {
    const { canvas, pen } = this;
    const padded = (size) => FIGURE_DENSITY * (size + 2 * FIGURE_PADDING);
    Object.assign(canvas, { width: padded(this.width), height: padded(this.height) });
    pen.fillStyle = themeColour("page");
    pen.fillRect(0, 0, canvas.width, canvas.height);
    pen.scale(FIGURE_DENSITY, FIGURE_DENSITY);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    for (const { top, draw } of this.parts) {
      pen.save();
      pen.translate(FIGURE_PADDING, FIGURE_PADDING + top);
      draw(pen);
      pen.restore();
    }
    return new Promise((done) => canvas.toBlob(done));
  }
}

function headFigure(state, { map, row }) {
  const { head, query, key } = state;
  const { layer } = head;
  const about = [data.model, layer.name, layerDescription(layer), ...head.labels.map(scoreName)];
  const figure = new Figure(MARGIN + FIGURE_SIDE)
    .addText(headName(head), 19, "ink")
    .addText(about.filter(Boolean).join(" · "))
    .add(MARGIN + FIGURE_SIDE, (pen) => new Plot(map, FIGURE_SIDE).draw(pen, state, FIGURE_DENSITY))
    .addLegend(0, scaleMarks(map.peak, map.precision))
    .addText(
      `Attention weights, on a square-root scale. ${describeMap(map, state.pooling).join(" ")}`,
    )
    .addText("Hatched pairs are hidden by the mask.");
  if (key !== null) {
    figure.addText(`${pairName(layer, query, key)}: ${formatWeight(row.at(key))}`, 13, "ink");
  }
  if (layer.keys.image) {
    addPatches(figure, layer.keys.image, row).addText(
      `Where ${quotedToken(layer.queries, query)} looks. ${keysNote(layer)} ${shadingNote(state, row)}`,
    );
  }
  return figure.toBlob();
}

/** The image, and beside it the same with a row's weights. */
function addPatches(figure, image, row) {
  const { rows, columns } = image;
  const { shape } = image.pixels;
  const width = figure.width / 2 - 6;
  const height = (width * shape[0]) / shape[1];
  const left = figure.width - width;
  return figure.add(height + 20, (pen) => {
    pen.drawImage(pictureCanvas(image, false), 0, 12, width, height);
    pen.drawImage(pictureCanvas(image, true), left, 12, width, height);
    pen.transform(width / columns, 0, 0, height / rows, left, 12);
    patchColours(row, image).forEach((colour, i) => {
      pen.fillStyle = colour;
      pen.fillRect(i % columns, Math.floor(i / columns), 1, 1);
    });
  });
}

function rankingFigure({ about, entries, signed, ends }) {
  const { width, height } = HEAD_CELL;
  const left = partName(data.layers[0]) ? 84 : 36;
  const drawGrid = (pen) => {
    Object.assign(pen, {
      font: "11px system-ui, sans-serif",
      textAlign: "center",
      fillStyle: themeColour("muted"),
    });
    for (let number = 0; number < mostHeads; number++) {
      pen.fillText(number, left + (number + 0.5) * width, 0.6 * height);
    }
    for (const layer of data.layers) {
      pen.fillText(layerAxisName(layer), left / 2, (layer.place + 1.5) * height);
    }
    for (const [{ layer, number }, { text, share }] of entries) {
      const [x, y] = [left + number * width, (layer.place + 1) * height];
      const colour = share === null ? theme.rgb("page") : diverging(share);
      pen.fillStyle = cssColour(colour);
      pen.fillRect(x, y, width - 1, height - 1);
      pen.fillStyle = inkOn(colour);
      pen.fillText(text, x + width / 2, y + height / 2, width - 4);
    }
  };
  return new Figure(Math.max(left + mostHeads * width, 420))
    .addText(`Heads of ${data.model}`, 19, "ink")
    .addText(`${about} Layers down, heads across.`)
    .add((data.layers.length + 1) * height, drawGrid)
    .addLegend(signed ? -1 : 0, ends)
    .toBlob();
}
