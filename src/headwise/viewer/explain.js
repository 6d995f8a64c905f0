// The explain page: one step at a time, drawn as an equation of matrices.

const LARGEST_UNIT = 44;
const SMALLEST_TOKEN = 12;
const HEADS_AT_ONCE = 4;
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const INVITATION = "Point at a number to light up the numbers that made it.";

const hasHeads = (name) => trace.arrays[name].shape.length === 3;
const headsOf = (name) => [...Array(trace.arrays[name].held.shape[0]).keys()];
const inKeyHeads = (name) => trace.arrays[name].axes[0] === "kv_heads";
const tuple = (items) => `(${items.join(", ")})`;

const view = {
  step: trace.steps.findIndex(({ name }) => name === "q"), // the first that computes something
  head: trace.layer.heads <= HEADS_AT_ONCE ? null : 0, // null shows them all
  zoom: 1,
  matrices: [],
};

/** Lines of terms. A term is a sign, a matrix, or a list of matrices that may wrap. */
function equations({ name, inputs, operation }) {
  const every = (of) => headsOf(of).map((head) => new Matrix(of, head));
  if (operation === "split") return [[new Matrix(inputs[0]), "→", every(name)]];
  if (operation === "merge") return [[every(inputs[0]), "→", new Matrix(name)]];

  const signs = {
    project: inputs.length === 3 ? ["@", "+", "="] : ["@", "="],
    scores: ["@", "="],
    mix: ["@", "="],
    biased: ["+", "="],
  }[operation] ?? ["→"];
  const line = (head) => [...inputs, name].flatMap((term, index) => {
    const own = head !== null && inKeyHeads(term) && !inKeyHeads(name) ? keyHead(head) : head;
    const matrix = new Matrix(term, own, operation === "scores" && index === 1);
    return index ? [signs[index - 1], matrix] : [matrix];
  });
  if (!hasHeads(name)) return [line(null)];
  if (view.head === null) return headsOf(name).map(line);
  return [line(inKeyHeads(name) ? keyHead(view.head) : view.head)];
}

/** Pixels for a token and for any other place. They are equal unless tokens would be too thin. */
function chooseUnits(line) {
  const matrices = line.flat().filter((term) => term instanceof Matrix && !term.isText);
  const across = (wanted) => matrices
    .filter(({ axes }) => isTokenAxis(axes[1]) === wanted)
    .reduce((sum, { size }) => sum + size[1], 0);
  const margins = 78 * Math.min(line.flat().filter((term) => term instanceof Matrix).length, 4);
  const room = Math.max(byId("stage").clientWidth - margins, 300);
  let place = Math.min(LARGEST_UNIT, room / (across(true) + across(false) || 1));
  let token = place;
  if (place < SMALLEST_TOKEN) {
    const tokens = Math.max(trace.queries.length, trace.keys.length);
    token = Math.max(SMALLEST_TOKEN, Math.min(across(true) ? 38 : 24, 320 / tokens));
    place = Math.min(token, Math.max(room - across(true) * token, room / 3) / (across(false) || 1));
  }
  const zoomed = (unit) => Math.min(unit * view.zoom, Math.max(unit, 60));
  return { place: zoomed(place), token: zoomed(token) };
}

function render() {
  const step = trace.steps[view.step], lines = equations(step), units = chooseUnits(lines[0]);
  byId("name").textContent = `${view.step + 1}. ${step.name}`;
  byId("shape").textContent = `${tuple(step.axes)} = ${tuple(step.shape)}`;
  byId("formula").textContent = step.formula;
  byId("sentence").textContent = step.sentence;
  byId("readout").textContent = INVITATION;
  byId("scale").textContent = units.place === units.token
    ? "Drawn to scale."
    : "Drawn to scale, except that tokens are enlarged to stay visible.";
  byId("previous").disabled = view.step === 0;
  byId("next").disabled = view.step === trace.steps.length - 1;
  byId("heads").hidden = !hasHeads(step.name) || step.operation === "split";
  for (const button of byId("heads").children) {
    button.setAttribute("aria-pressed", button.value === String(view.head));
  }
  byId("steps").querySelectorAll("button").forEach((button, index) => {
    if (index === view.step) button.setAttribute("aria-current", "step");
    else button.removeAttribute("aria-current");
  });

  const draw = (term) => {
    if (typeof term === "string") return element("span", { class: "sign" }, term);
    if (Array.isArray(term)) return element("div", { class: "group" }, ...term.map(draw));
    const figure = term.draw(units);
    listen(term);
    return figure;
  };
  view.matrices = lines.flat(2).filter((term) => term instanceof Matrix);
  byId("stage").replaceChildren(
    ...lines.map((line) => element("div", { class: "equation" }, ...line.map(draw))));
}

/** Frame one number, light what made it, and write out its arithmetic. */
function point(matrix, place) {
  matrix.cursor = place;
  for (const box of document.querySelectorAll(".lit, .pointed")) box.remove();
  const step = trace.steps[view.step], { name, head, array } = matrix;
  const [i, j] = matrix.turn(place), value = valueAt(name, head, i, j);
  const names = matrix.isText
    ? [i]
    : array.axes.slice(-2).map((axis, side) => placeName(axis, [i, j][side]));
  let text = `${name}[${[...(head === null ? [] : [`head ${head}`]), ...names].join(", ")}]`;
  text += ` = ${written(value)}`;
  if (name === step.name) {
    const sources = SOURCES[step.operation](step, head, i, j, value);
    for (const source of sources.regions) {
      for (const other of view.matrices) {
        if (other.name === source.name && other.head === source.head) other.frame("lit", source);
      }
    }
    if (sources.text) text += ` ← ${sources.text}`;
  } else if (stepOf(name) >= 0) {
    text += ` ← step ${stepOf(name) + 1}; click or press Enter to see how`;
  }
  byId("readout").textContent = text;
  return matrix.frame("pointed", cell(name, head, i, j));
}

function stepOf(name) {
  return trace.steps.findIndex((step) => step.name === name);
}

/** Go to the step that made an input, and point at the same number there. */
function trackBack(matrix) {
  const index = stepOf(matrix.name);
  if (index < 0 || index === view.step) return;
  if (view.head !== null && matrix.head !== null) {
    const shown = inKeyHeads(matrix.name) ? keyHead(view.head) : view.head;
    const firstReader = matrix.head * (inKeyHeads(matrix.name) ? trace.layer.group : 1);
    if (shown !== matrix.head) view.head = firstReader;
  }
  go(index);
  const made = view.matrices.find(({ name, head }) => name === matrix.name && head === matrix.head);
  made.cursor = matrix.turn(matrix.cursor);
  made.cells.focus();
}

function listen(matrix) {
  const { cells } = matrix;
  cells.addEventListener("pointermove", (event) => point(matrix, matrix.under(event)));
  cells.addEventListener("pointerdown", (event) => point(matrix, matrix.under(event)));
  cells.addEventListener("focus", () => point(matrix, matrix.cursor));
  cells.addEventListener("click", () => trackBack(matrix));
  cells.addEventListener("keydown", (event) => {
    if (event.key === "Enter") trackBack(matrix);
    const move = ARROWS[event.key];
    if (!move) return;
    event.preventDefault();
    const place = matrix.cursor.map((index, side) => index + move[side] * (event.shiftKey ? 10 : 1));
    point(matrix, matrix.within(place)).scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

function go(index) {
  view.step = clamp(index, 0, trace.steps.length - 1);
  view.zoom = 1;
  render();
}

function zoom(factor) {
  view.zoom = clamp(view.zoom * factor, 1 / 4, 256);
  render();
}

function button(onClick, attributes, ...children) {
  const made = element("button", { type: "button", ...attributes }, ...children);
  made.addEventListener("click", onClick);
  return made;
}

function start() {
  for (const id of ["title", "sizes"]) byId(id).textContent = trace[id];
  for (const id of ["notes", "checks"]) byId(id).textContent = trace[id].join(" ");
  for (const [what, ...cells] of trace.costs) {
    const figures = cells.map((text) => element("td", {}, text));
    byId("costs").append(element("tr", {}, element("th", { scope: "row" }, what), ...figures));
  }
  trace.steps.forEach(({ name, shape }, index) => {
    const label = [element("span", {}, `${index + 1}. ${name}`), element("code", {}, shape.join("×"))];
    byId("steps").append(element("li", {}, button(() => go(index), {}, ...label)));
  });
  for (const head of [null, ...headsOf("weights")]) {
    const choose = () => { view.head = head; render(); };
    const made = head === null
      ? button(choose, { value: head }, "All heads")
      : colourAsHead(button(choose, { value: head, "aria-label": `Head ${head}` }, `${head}`), head);
    byId("heads").append(made);
  }

  byId("previous").addEventListener("click", () => go(view.step - 1));
  byId("next").addEventListener("click", () => go(view.step + 1));
  byId("smaller").addEventListener("click", () => zoom(1 / 2));
  byId("larger").addEventListener("click", () => zoom(2));
  byId("theme").addEventListener("click", () => theme.toggle());
  document.addEventListener("themechange", render);
  addEventListener("resize", render);
  document.addEventListener("keydown", (event) => {
    const move = { n: 1, p: -1 }[event.key.toLowerCase()];
    if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
    const wasInMatrix = byId("stage").contains(document.activeElement);
    go(view.step + move);
    const { name } = trace.steps[view.step];
    if (wasInMatrix) view.matrices.find((matrix) => matrix.name === name).cells.focus();
  });
  render();
}

start();
