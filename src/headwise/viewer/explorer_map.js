// The chosen head's large map: queries down, keys across, with zoom.

const MARGIN = 62; // pixels for the tokens, above and to the left
const SMALLEST_VIEW = 8;
const LABEL_PIXELS = 10.5; // a token gets its name once its row is this tall

class HeadMap {
  constructor(onChoose) {
    this.canvas = byId("map");
    this.channel = new LiveChannel();
    this.listenToPointer(onChoose);
    this.canvas.addEventListener("keydown", (event) => {
      const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
      if (!(event.key in step)) return;
      event.preventDefault();
      this.pan(...step[event.key]);
    });
    byId("pooling").addEventListener("change", () => this.look(this.view));
    new ResizeObserver(() => this.head && this.use(this.map)).observe(this.canvas);
  }

  /** The zoom stays as it is from head to head, while they are over the same tokens. */
  show(head) {
    const old = this.head?.layer;
    const same = old?.queries === head.layer.queries && old?.keys === head.layer.keys;
    this.head = head;
    this.look(same ? this.view : head.layer.whole);
  }

  /** The chosen query, and the key that zooming closes in on. */
  point(query, key) {
    this.query = query;
    this.key = key;
    const { q0, q1, k0, k1 } = this.view;
    if (q0 <= query && query < q1) this.draw();
    else this.centre(query, key, q1 - q0, k1 - k0);
  }

  zoom(factor) {
    const { q0, q1, k0, k1 } = this.view;
    const inside = (at, from, to) => (from <= at && at < to ? at : (from + to) / 2);
    const [query, key] = [inside(this.query, q0, q1), inside(this.key, k0, k1)];
    this.centre(query, key, (q1 - q0) / factor, (k1 - k0) / factor);
  }

  pan(down, across) {
    const { q0, q1, k0, k1 } = this.view;
    const moved = (from, to, steps) => (from + to) / 2 + steps * Math.ceil((to - from) / 4);
    this.centre(moved(q0, q1, down), moved(k0, k1, across), q1 - q0, k1 - k0);
  }

  centre(query, key, height, width) {
    const span = (middle, size, n) => {
      const length = Math.min(Math.max(Math.round(size), SMALLEST_VIEW), n);
      const start = clamp(Math.round(middle - length / 2), 0, n - length);
      return [start, start + length];
    };
    const { whole } = this.head.layer;
    const [[q0, q1], [k0, k1]] = [span(query, height, whole.q1), span(key, width, whole.k1)];
    this.look({ q0, q1, k0, k1 });
  }

  look(view) {
    const { whole, sum: pooledLayer } = this.head.layer, pooling = byId("pooling").value;
    const isWhole = Object.keys(whole).every((edge) => view[edge] === whole[edge]);
    byId("zoom-out").disabled = byId("zoom-reset").disabled = isWhole;
    this.view = view;
    this.channel.cancel();
    const saved = savedMap(this.head, pooling), ask = data.live && (pooledLayer || saved.rough);
    this.use(saved, ask ? "Computing the exact weights…" : "");
    if (!ask) return;
    this.channel.ask(this.head, view, (cells) => {
      if (cells) this.use(new Weights(view, cells[pooling].shape, cells[pooling].values));
      else this.use(saved, "The server has stopped.");
    });
  }

  use(map, status = "") {
    this.map = map;
    this.picture = null;
    byId("peak").textContent = map.peak.toPrecision(2);
    byId("pooling").hidden = !map.pooled;
    byId("map-note").classList.toggle("pooled", map.pooled);
    byId("readout").textContent = "";
    this.draw();
    byId("map-note").replaceChildren(...this.note(map, status));
  }

  note(map, status) {
    if (!map.pooled) {
      const rounding = map.rough ? ", rounded to about 0.01" : "";
      const shrunk = this.picture?.width < map.columns || this.picture?.height < map.rows;
      const pixels = shrunk ? " Until you zoom in, a pixel shows the largest of several." : "";
      return [element("b", {}, "Exact."), ` Each cell is one weight${rounding}.${pixels} ${status}`];
    }
    const size = (n, cells) => Math.ceil(n / cells).toLocaleString("en");
    const cell = `${size(map.q1 - map.q0, map.rows)} × ${size(map.k1 - map.k0, map.columns)}`;
    const holds = byId("pooling").value === "max"
      ? `the largest of up to ${cell} weights`
      : `the sum of up to ${cell} weights, divided by its queries`;
    const more = data.live ? "Zoom in for single weights." : "The option --serve zooms to single weights.";
    return [element("b", {}, "Pooled."), ` Each cell is ${holds}. ${status || more}`];
  }

  x(key) { return MARGIN + (key - this.view.k0) * this.side / (this.view.k1 - this.view.k0); }
  y(query) { return MARGIN + (query - this.view.q0) * this.side / (this.view.q1 - this.view.q0); }

  draw() {
    const { canvas, map } = this;
    const side = this.side = canvas.clientWidth - MARGIN - 1;
    if (side <= 0) return;
    canvas.width = canvas.height = Math.round(canvas.clientWidth * devicePixelRatio);
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.drawAxes(pen);
    pen.strokeStyle = cssColour(theme.rgb("line"));
    pen.strokeRect(MARGIN - 0.5, MARGIN - 0.5, side + 1, side + 1);
    pen.beginPath();
    pen.rect(MARGIN, MARGIN, side, side);
    pen.clip();

    pen.beginPath();
    for (let at = 0; at < 2 * side; at += 7) {
      pen.moveTo(MARGIN + at, MARGIN);
      pen.lineTo(MARGIN, MARGIN + at);
    }
    pen.lineWidth = 0.6;
    pen.stroke();
    const [left, top] = [this.x(map.k0), this.y(map.q0)];
    const [width, height] = [this.x(map.k1) - left, this.y(map.q1) - top];
    this.picture ??= paint(element("canvas"), map, height * devicePixelRatio, width * devicePixelRatio);
    pen.imageSmoothingEnabled = false;
    pen.drawImage(this.picture, left, top, width, height);

    pen.strokeStyle = cssColour(theme.rgb("negative"));
    pen.lineWidth = 1;
    const [from, to] = [this.y(this.query), this.y(this.query + 1)];
    pen.strokeRect(MARGIN - 1, from - 0.5, side + 2, to - from + 1);
    if (this.drag?.moved) {
      const { start, end } = this.drag;
      pen.setLineDash([4, 3]);
      pen.strokeRect(start.x, start.y, end.x - start.x, end.y - start.y);
    }
  }

  drawAxes(pen) {
    const { q0, q1, k0, k1 } = this.view, { queries, keys } = this.head.layer;
    const ink = (name) => { pen.fillStyle = cssColour(theme.rgb(name)); };
    pen.font = "10.5px system-ui, sans-serif";
    pen.textBaseline = "middle";
    pen.textAlign = "right";
    ink("muted");
    pen.fillText("keys →", MARGIN - 6, MARGIN - 30);
    pen.fillText("queries ↓", MARGIN - 6, MARGIN - 16);
    for (const [query, text] of this.ticks(pen, queries, q0, q1)) {
      ink(query === this.query ? "negative" : "muted");
      pen.fillText(text, MARGIN - 5, this.y(query + 0.5));
    }
    pen.save();
    pen.rotate(-Math.PI / 2);
    pen.textAlign = "left";
    ink("muted");
    for (const [key, text] of this.ticks(pen, keys, k0, k1)) {
      pen.fillText(text, 5 - MARGIN, this.x(key + 0.5));
    }
    pen.restore();
  }

  /** The tokens' names where they fit, and round numbers where they do not. */
  *ticks(pen, sequence, from, to) {
    if (this.side / (to - from) >= LABEL_PIXELS) {
      for (let at = from; at < to; at++) {
        let text = tokenName(sequence, at).replace(/^patch /, "");
        while (pen.measureText(text).width > MARGIN - 7) text = `${text.slice(0, -2)}…`;
        yield [at, text];
      }
      return;
    }
    const power = 10 ** Math.floor(Math.log10((to - from) / 8));
    const step = [1, 2, 5, 10].map((n) => n * power).find((size) => (to - from) / size <= 10);
    for (let at = Math.ceil(from / step) * step; at < to; at += step) {
      yield [at, at.toLocaleString("en")];
    }
  }

  under(event) {
    const box = this.canvas.getBoundingClientRect(), { q0, q1, k0, k1 } = this.view;
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    const token = (at, from, to) => (
      clamp(from + Math.floor((at - MARGIN) / this.side * (to - from)), from, to - 1)
    );
    return { x, y, query: token(y, q0, q1), key: token(x, k0, k1) };
  }

  listenToPointer(onChoose) {
    const on = (name, handle) => this.canvas.addEventListener(name, handle);
    on("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.drag = { start: this.under(event) };
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      const end = this.under(event);
      byId("readout").textContent = this.describe(end);
      if (!this.drag) return;
      const { start } = this.drag;
      this.drag = { start, end, moved: Math.hypot(end.x - start.x, end.y - start.y) > 6 };
      this.draw();
    });
    on("pointerup", () => {
      if (!this.drag) return;
      const { start, end, moved } = this.drag;
      this.drag = null;
      if (!moved) return onChoose(start.query);
      const middle = (axis) => (start[axis] + end[axis] + 1) / 2;
      const size = (axis) => Math.abs(start[axis] - end[axis]) + 1;
      this.centre(middle("query"), middle("key"), size("query"), size("key"));
    });
    on("pointercancel", () => { this.drag = null; });
    on("pointerleave", () => { byId("readout").textContent = ""; });
  }

  describe({ query, key }) {
    const { map } = this, { queries, keys } = this.head.layer;
    const weight = formatWeight(map.at(query, key), map.rough);
    if (!map.pooled) {
      const [from, to] = [tokenName(queries, query), tokenName(keys, key)];
      return `“${from}” (${query}) → “${to}” (${key}): ${weight}`;
    }
    const [row, column] = [map.rowOf(query), map.columnOf(key)];
    const queryRange = `${map.firstQuery(row)}–${map.firstQuery(row + 1) - 1}`;
    const keyRange = `${map.firstKey(column)}–${map.firstKey(column + 1) - 1}`;
    return `Queries ${queryRange} → keys ${keyRange}, pooled: ${weight}`;
  }
}
