// The explain page: the controls around the stage, drawn from the state.

const stepAfter = (count) => trace.steps[stepIndex(state.step) + count]?.name;

const ACTIONS = {
  previous: () => goToStep(stepAfter(-1)),
  next: () => goToStep(stepAfter(1)),
  back: goBack,
  smaller: () => stage.zoomBy(-1),
  larger: () => stage.zoomBy(1),
  terms: () => update({ pin: stage.followed, allTerms: !state.allTerms }),
  close: () => update({ answer: null }),
  theme: () => theme.toggle(),
};
const KEYS = {
  p: ACTIONS.previous,
  n: ACTIONS.next,
  b: ACTIONS.back,
  "-": ACTIONS.smaller,
  "+": ACTIONS.larger,
  "=": ACTIONS.larger,
  escape: () => update(state.answer ? { answer: null } : { pin: null }),
};

/** Scroll a list, and never the page, until one of its items is in view. */
function revealIn(list, item) {
  const outer = list.getBoundingClientRect(),
    inner = item.getBoundingClientRect();
  list.scrollBy(
    clamp(0, inner.right + 30 - outer.right, inner.left - 30 - outer.left),
    clamp(0, inner.bottom - outer.bottom, inner.top - outer.top),
  );
}

function scaleNote() {
  const drawn = stage.matrices.filter((matrix) => !matrix.fixedWidth);
  const { inputs, operation } = stepNamed(state.step);
  if (
    !isRegrouping(operation) &&
    !inputs.every((name) => stage.matrices.some((matrix) => matrix.name === name))
  )
    return "Choose a head to see its inputs.";
  if (drawn.some(({ cut }) => cut.includes(true))) return "Cut at the dashed edges.";
  if (drawn.some(({ unit, fitted }) => `${unit}` !== `${fitted}`))
    return "Zoomed: each matrix scrolls.";
  const units = new Set(drawn.flatMap(({ unit }) => unit));
  return units.size > 1 ? "Not to scale." : units.size ? "Drawn to scale." : "";
}

function render() {
  const step = stepNamed(state.step),
    index = stepIndex(step.name);
  document.title = `${step.name} · ${trace.title}`;
  byId("name").textContent = `${index + 1}. ${step.name}`;
  byId("shape").textContent = `${tuple(step.axes)} = ${tuple(step.shape)}`;
  byId("formula").textContent = step.formula;
  byId("sentence").textContent = step.sentence;
  byId("steps")
    .querySelectorAll("button")
    .forEach((button, at) => {
      button.setAttribute("aria-current", at === index ? "step" : "false");
      if (at === index) revealIn(byId("steps"), button);
    });
  byId("heads").hidden = !hasHeads(step.name) || step.operation === "split";
  for (const button of byId("heads").querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.value === `${state.head}`);
    if (button.value === `${state.head}`) revealIn(byId("heads"), button);
  }
  byId("legend").replaceChildren(...legendOf(step));

  answers.render(); // first, since it decides the stage's size
  stage.render();
  byId("scale").textContent = scaleNote();
  const possible = {
    previous: stepAfter(-1),
    next: stepAfter(1),
    back: visited.depth(),
    smaller: state.zoom,
    larger: stage.canZoomIn,
  };
  // Not `disabled`, which would take the keyboard's focus away.
  for (const [id, is] of Object.entries(possible)) byId(id).setAttribute("aria-disabled", !is);
}

function actionButton(onClick, attributes, ...children) {
  const made = element("button", { type: "button", ...attributes }, ...children);
  made.addEventListener("click", onClick);
  return made;
}

/** With GQA, the query heads are grouped under the KV head that serves them. */
function headButtons() {
  const heads = headsOf("weights"),
    shared = trace.layer.group > 1;
  const button = (head) =>
    colourAsHead(
      actionButton(
        () => chooseHead(head),
        { value: head, "aria-label": `Head ${head}` },
        `${head}`,
      ),
      head,
    );
  const group = (kvHead) =>
    element(
      "span",
      { class: "shared", role: "group", "aria-label": `KV head ${kvHead}` },
      `KV ${kvHead}`,
      ...heads.filter((head) => keyHead(head) === kvHead).map(button),
    );
  return [
    actionButton(() => chooseHead("all"), { value: "all" }, "All heads"),
    ...(shared ? [...new Set(heads.map(keyHead))].map(group) : heads.map(button)),
    heads.length < trace.layer.heads
      ? element("span", { class: "muted" }, `… of ${trace.layer.heads}`)
      : "",
  ];
}

function maskLegend() {
  const found = new Set(
    [...new Set(trace.arrays.reason.held.values)].map((code) => trace.layer.reasons[code]),
  );
  const hatched = found.has("other") ? "hidden" : found.has("later") && "later token";
  return Object.entries({ hatched, grey: found.has("padding") && "padding" })
    .filter(([, meaning]) => meaning)
    .map(([fill, meaning]) => element("span", { class: fill }, meaning));
}

function legendOf({ name, axes }) {
  if (name === "masked") return maskLegend();
  if (isWeight(name)) {
    const most = +fullScale(name).toPrecision(2);
    return ["0", element("span", { class: "ramp" }), ` ${most}, √ scale`];
  }
  const { unpadded } = sideAlong(axes[0]);
  const isPadded = isText(name) && unpadded < heldSize(name)[0];
  return isPadded ? [element("span", { class: "grey" }, "padding")] : [];
}

function start() {
  for (const id of ["title", "sizes"]) byId(id).textContent = trace[id];
  byId("notes").textContent = trace.notes.join(" ");
  // On a narrow screen, the header has no room for these.
  byId("footnotes").textContent = [`${trace.title}.`, ...trace.notes].join(" ");
  byId("checks").textContent = trace.checks.join(" ");
  for (const [what, ...cells] of trace.costs) {
    const figures = cells.map((text) => element("td", {}, text));
    byId("costs").append(element("tr", {}, element("th", { scope: "row" }, what), ...figures));
  }
  trace.steps.forEach(({ name, shape }, index) => {
    const label = [
      element("span", {}, `${index + 1}. ${name}`),
      element("code", {}, shape.join("×")),
    ];
    byId("steps").append(
      element(
        "li",
        {},
        actionButton(() => goToStep(name), {}, ...label),
      ),
    );
  });
  byId("heads").append(...headButtons());
  answers.writeIndex();

  for (const [id, action] of Object.entries(ACTIONS)) byId(id).addEventListener("click", action);
  document.addEventListener("keydown", (event) => {
    const action = KEYS[event.key.toLowerCase()];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (!(event.repeat && action === goBack)) action?.(); // or a held key could leave the page
  });
  const numberUnder = ({ target }) => readout.numbers.get(target) ?? null;
  byId("arithmetic").addEventListener("pointerover", (event) => stage.point(numberUnder(event)));
  byId("arithmetic").addEventListener("pointerleave", () => stage.point(null));
  byId("arithmetic").addEventListener("click", (event) => {
    if (numberUnder(event) && event.detail < 2) stage.choose(numberUnder(event));
  });

  show(stateFromAddress());
  addEventListener("popstate", () => show(stateFromAddress()));
  document.addEventListener("themechange", render);
  new ResizeObserver(render).observe(byId("stage"));
}

start();
