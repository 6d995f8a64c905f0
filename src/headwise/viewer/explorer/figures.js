// Figures to save, with the labels that they need to stand alone: a head's map, and all heads' numbers.

const FIGURE_DENSITY = 2;
const FIGURE_PADDING = 24;
const FIGURE_SIDE = 560; // of a map
const FIGURE_TEXT = 600; // characters of an input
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
    for (const { segment } of new Intl.Segmenter([], { granularity: "word" }).segment(text)) {
      const startsLine = /^[\p{L}\p{N}]/u.test(segment) && !/[“(\u2066\u2068]$/.test(lines.at(-1));
      const fits = this.pen.measureText(lines.at(-1) + segment).width <= this.width - size;
      lines.push(lines.length && (fits || !startsLine) ? lines.pop() + segment : segment);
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
    const width = Math.min(this.width, 420);
    return this.add(48, (pen) => {
      for (let x = 0; x < width; x++) {
        pen.fillStyle = cssColour(diverging(least + ((1 - least) * x) / width));
        pen.fillRect(x, 12, 1, 10);
      }
      pen.fillStyle = themeColour("muted");
      marks.forEach((mark, i) => {
        pen.textAlign = i === 0 ? "left" : i === marks.length - 1 ? "right" : "center";
        pen.fillText(mark, (width * i) / (marks.length - 1), 33, width / marks.length - 8);
      });
    });
  }

  /** The texts that a layer reads, each from its token `from` to `to`. */
  addInputs(layer, { q0, q1, k0, k1 }) {
    const parts =
      layer.queries === layer.keys
        ? [["key", Math.min(q0, k0), Math.max(q1, k1)]]
        : [
            ["key", k0, k1],
            ["query", q0, q1],
          ];
    for (const [role, from, to] of parts) {
      const { labels, unit } = sequenceOf(layer, role);
      if (unit !== "token") continue;
      const letters = [...visible(labels.slice(from, to).join("")).trim()];
      const isCut = to < labels.length || letters.length > FIGURE_TEXT;
      const text = `${from ? "…" : ""}${letters.slice(0, FIGURE_TEXT).join("")}${isCut ? "…" : ""}`;
      const name = { source: "Source", target: "Target" }[sideName(layer, role)] ?? "Text";
      this.addText(`${name}: ${text}`, 13, "ink");
    }
    return this;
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
    .addInputs(layer, map.view)
    .add(MARGIN + FIGURE_SIDE, (pen) => new Plot(map, FIGURE_SIDE).draw(pen, state, FIGURE_DENSITY))
    .addLegend(0, scaleMarks(map.peak, map.precision))
    .addText(
      `Attention weights, on a square-root scale. ${describeMap(map, state.pooling).join(" ")}`,
    )
    .addText("Hatched pairs are hidden by the mask.")
    .addText(nextTokenNote(state));
  if (head.effect !== null) {
    figure.addText(`Effect: ${formatEffect(head.effect)} ${effectMeaning(head.effect)}`, 13, "ink");
    figure.addText(describeEffects());
  }
  if (key !== null) {
    figure.addText(`${pairName(layer, query, key)}: ${formatWeight(row.at(key))}`, 13, "ink");
  }
  if (layer.keys.image) {
    const chosen = { query: layer.queries === layer.keys ? query : null, key };
    addPatches(figure, layer.keys.image, row, chosen).addText(
      `Where ${quotedToken(layer.queries, query)} looks. ${keysNote(layer)} A chosen query's patch has an orange frame, and a key's a green one. ${shadingNote(state, row)}`,
    );
  }
  return figure.toBlob();
}

/** The image, and beside it the same with a row's weights. `chosen` has a token for each role. */
function addPatches(figure, image, row, chosen) {
  const { rows, columns } = image;
  const { shape } = image.pixels;
  const width = figure.width / 2 - 6;
  const height = (width * shape[0]) / shape[1];
  const left = figure.width - width;
  return figure.add(height + 20, (pen) => {
    pen.drawImage(pictureCanvas(image, false), 0, 12, width, height);
    pen.drawImage(pictureCanvas(image, true), left, 12, width, height);
    const [across, down] = [width / columns, height / rows];
    const box = (from, patch) => [
      from + (patch % columns) * across,
      12 + Math.floor(patch / columns) * down,
      across,
      down,
    ];
    patchColours(row, image).forEach((colour, patch) => {
      pen.fillStyle = colour;
      pen.fillRect(...box(left, patch));
    });
    for (const [role, token] of Object.entries(chosen)) {
      if (token === null || token < image.first) continue;
      for (const [strokeStyle, lineWidth] of [
        ["white", 5],
        [themeColour(ROLE_COLOURS[role]), 2.5],
      ]) {
        Object.assign(pen, { strokeStyle, lineWidth });
        for (const from of [0, left]) pen.strokeRect(...box(from, token - image.first));
      }
    }
  });
}

function rankingFigure({ head }, { about, entries, signed, ends }) {
  const reader = data.layers.find(({ kind }) => kind === "cross") ?? head.layer;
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
    .addInputs(reader, reader.whole)
    .addText(`${about} Layers down, heads across.`)
    .add((data.layers.length + 1) * height, drawGrid)
    .addLegend(signed ? -1 : 0, ends)
    .toBlob();
}
