// The stage: the step's matrices, what is lit in them, and what the pointer and the keys do there.

const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const REST_MS = 250;
const WHEEL_PER_ZOOM = 40;

const stage = {
  terms: [],
  matrices: [],
  drawnFor: "", // the step, head, size and theme, which decide the layout
  zoom: 0,
  // The pointer is not part of the state.
  pointed: null, // the cell under it, or under the keyboard's cursor
  preview: null, // the result's cell that is explained while none is pinned
  rested: null, // the last one on which the pointer stopped
  wheel: 0,

  get followed() {
    return state.pin ?? this.preview;
  },

  get canZoomIn() {
    return this.matrices.some((matrix) => `${matrix.unitAt(state.zoom + 1)}` !== `${matrix.unit}`);
  },

  render() {
    const view = `${state.step} ${state.head}`;
    if (state.pin || !this.drawnFor.startsWith(`${view} `)) this.preview = this.rested = null;
    readout.showArithmetic(this.followed); // first, since its height decides the stage's
    const node = byId("stage"),
      room = [node.offsetHeight - 4, node.clientWidth - 4];
    const wanted = `${view} ${room} ${document.documentElement.dataset.theme}`;
    if (wanted !== this.drawnFor) {
      this.drawnFor = wanted;
      this.draw(room);
    } else if (state.zoom !== this.zoom) {
      for (const matrix of this.matrices) matrix.zoomTo(state.zoom, this.anchorIn(matrix));
    }
    this.zoom = state.zoom;
    this.light();
  },

  draw(room) {
    const node = byId("stage"),
      hadFocus = node.contains(document.activeElement);
    const { rows, units } = layOut(stepNamed(state.step), state.head, room);
    this.terms = rows.flat();
    this.matrices = this.terms.filter((term) => term instanceof Matrix);
    this.pointed = null;
    node.replaceChildren(
      ...rows.map((row) => {
        const line = element("div", { class: "equation" }, ...row.map((term) => term.draw(units)));
        const lowest = Math.min(
          ...row.filter((term) => term.paneSize).map((term) => term.paneSize[0]),
        );
        line.style.setProperty("--middle", `${lowest / 2}px`);
        return line;
      }),
    );
    for (const matrix of this.matrices) {
      matrix.zoomTo(state.zoom);
      this.listen(matrix);
    }

    const results = this.matrices.filter(({ name }) => name === state.step);
    const showing = results.filter((matrix) => matrix.has(this.followed));
    for (const matrix of showing) {
      matrix.cursor = matrix.placeOf(this.followed);
      matrix.reveal(matrix.ranges(regionOf(this.followed)));
    }
    const result = showing.at(-1) ?? results[0];
    node.scrollTop = 0;
    const below = result.pane.getBoundingClientRect().bottom - node.getBoundingClientRect().bottom;
    if (below > 0) node.scrollTop = below + GAP;
    if (hadFocus) result.pane.focus({ preventScroll: true });
  },

  /** What a zoom keeps still: the pointer's cell, or else the followed cell or its sources. */
  anchorIn(matrix) {
    const own = [this.pointed, this.followed].find((of) => matrix.has(of));
    if (own) return matrix.placeOf(own);
    return matrix.lit[0]?.map(([start, stop]) => (stop === start + 1 ? start : undefined));
  },

  /** Frame the followed number, and light its sources. */
  light() {
    const { followed } = this,
      regions = followed ? sourcesOf(followed).regions : [];
    for (const box of byId("stage").querySelectorAll(".lit, .followed")) box.remove();
    for (const matrix of this.matrices) {
      matrix.lit = regions
        .filter((region) => matrix.has(region))
        .map((region) => matrix.ranges(region))
        .filter(Boolean);
      for (const ranges of matrix.lit) matrix.frame("lit", ranges);
      if (matrix.lit.length && !matrix.has(this.pointed)) {
        matrix.reveal(matrix.lit[0]);
        matrix.cursor = matrix.lit[0].map(([start]) => start);
      }
      if (matrix.has(followed))
        matrix.frame(state.pin ? "followed pinned" : "followed", matrix.ranges(regionOf(followed)));
    }
    for (const term of this.terms) term.showPairOf?.(followed);
    this.point(this.pointed);
  },

  /** `pointed` is a cell, or null. */
  point(pointed) {
    this.pointed = pointed;
    if (!state.pin && pointed?.name === state.step && !sameCell(pointed, this.preview))
      return this.setPreview(pointed);
    for (const box of byId("stage").querySelectorAll(".pointed")) box.remove();
    for (const matrix of this.matrices) {
      if (matrix.has(pointed)) matrix.frame("pointed", matrix.ranges(regionOf(pointed)));
    }
    readout.showPointed(pointed, this.followed);
  },

  setPreview(made) {
    this.preview = made;
    readout.showArithmetic(made);
    this.light();
  },

  /** Pin a number of the result, or follow an input to the step that made it. */
  choose(chosen) {
    if (chosen.name === state.step) {
      update({ pin: sameCell(chosen, state.pin) ? null : chosen });
    } else if (stepIndex(chosen.name) >= 0) {
      update({ pin: this.followed }); // so that Back finds it lit
      goToStep(chosen.name, chosen);
    }
  },

  zoomBy(levels) {
    if (levels < 0 || this.canZoomIn) update({ zoom: clamp(state.zoom + levels, 0, MAX_ZOOM) });
  },

  listen(matrix) {
    const { cells, pane } = matrix;
    let since = 0;
    const moveTo = (place) => {
      matrix.cursor = place;
      if (!sameCell(matrix.cellAt(place), this.pointed)) this.point(matrix.cellAt(place));
    };
    const track = (event) => moveTo(matrix.under(event, matrix.lit[0]));
    const noteRest = ({ timeStamp }) => {
      const isOnResult = matrix.name === state.step && matrix.has(this.pointed);
      if (isOnResult && timeStamp - since >= REST_MS) this.rested = this.pointed;
      since = timeStamp;
    };
    cells.addEventListener("pointerenter", ({ timeStamp }) => {
      since = timeStamp;
    });
    cells.addEventListener("pointermove", (event) => {
      noteRest(event);
      track(event);
    });
    cells.addEventListener("pointerdown", track);
    cells.addEventListener("pointerleave", (event) => {
      // On its way to the sources, the pointer crosses other numbers, even other heads.
      // The one that it rested on stays lit.
      noteRest(event);
      if (event.pointerType === "touch") return;
      this.point(null);
      if (!state.pin && this.rested) this.setPreview(this.rested);
    });
    cells.addEventListener("click", (event) => {
      if (event.detail > 1) return; // the first click of the two has already acted
      track(event);
      this.choose(this.pointed);
    });
    cells.addEventListener(
      "wheel",
      (event) => {
        if (!event.ctrlKey && !event.metaKey) return; // a pinch on a trackpad also sets ctrlKey
        event.preventDefault();
        this.wheel -= event.deltaMode ? event.deltaY * WHEEL_PER_ZOOM : event.deltaY;
        if (Math.abs(this.wheel) < WHEEL_PER_ZOOM) return;
        if (!matrix.has(this.pointed)) track(event);
        this.zoomBy(Math.sign(this.wheel));
        this.wheel = 0;
      },
      { passive: false },
    );
    pane.addEventListener("focus", () => {
      if (pane.matches(":focus-visible")) moveTo(matrix.cursor);
    });
    pane.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && !event.repeat) this.choose(matrix.cellAt(matrix.cursor));
      const move = ARROWS[event.key];
      if (!move || event.altKey || event.metaKey) return; // with those, the browser's Back and Forward
      event.preventDefault();
      this.rested = null;
      moveTo(
        matrix.within(
          matrix.cursor.map((index, side) => index + move[side] * (event.shiftKey ? 10 : 1)),
        ),
      );
      matrix.reveal(
        matrix.cursor.map((index) => [index, index + 1]),
        false,
      );
    });
  },
};
