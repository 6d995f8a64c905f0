// What is shown, kept in the address and the history. Every change is followed by render().

const MAX_ZOOM = 12;

/** {step: a name, head: a query head or "all", pin: a cell of the step or null, zoom, allTerms} */
let state;

function stateFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const index = (text, count) => (/^\d+$/.test(text) && +text < count ? +text : null);
  const step = stepNamed(given.get("step"))?.name ?? "q"; // the first that computes something

  const counts = [...(hasHeads(step) ? [headsOf(step).length] : []), ...heldSize(step)];
  const texts = given.get("pin")?.split(",") ?? [];
  const place = counts.map((count, axis) => index(texts[axis], count));
  const pin = place.includes(null) ? null : cell(step, place.at(-3) ?? null, ...place.slice(-2));

  const allFit = trace.layer.heads <= 2 && innerWidth > 700;
  const head =
    given.get("head") === "all"
      ? "all"
      : (index(given.get("head"), headsOf("weights").length) ?? (allFit ? "all" : 0));
  const zoom = index(given.get("zoom"), MAX_ZOOM + 1) ?? 0;
  return consistent({ step, head, pin, zoom, allTerms: given.get("terms") === "all" });
}

function addressOf({ step, head, pin, zoom, allTerms }) {
  const place = pin && [pin.head, pin.i, pin.j].filter((index) => index !== null).join();
  const parts = { step, head: `${head}`, pin: place, zoom, terms: allTerms && "all" };
  return `#${Object.keys(parts)
    .filter((key) => parts[key])
    .map((key) => `${key}=${parts[key]}`)
    .join("&")}`;
}

/** The head of a step's array that goes with a query head. */
const ownHead = (name, head) => (inKeyHeads(name) ? keyHead(head) : head);

/** The head shown is the pinned number's, and only a pinned sum is written out whole. */
function consistent(wanted) {
  const { pin } = wanted;
  let { head } = wanted;
  if (head !== "all" && pin && pin.head !== null && ownHead(pin.name, head) !== pin.head) {
    head = pin.head * (inKeyHeads(pin.name) ? trace.layer.group : 1);
  }
  return { ...wanted, head, allTerms: wanted.allTerms && pin !== null };
}

const browserHistory = {
  depth: () => history.state?.depth ?? 0,
  replace(next) {
    history.replaceState({ depth: this.depth() }, "", addressOf(next));
  },
  push(next) {
    history.pushState({ depth: this.depth() + 1 }, "", addressOf(next));
  },
  back: () => history.back(),
};

/** A notebook's frame has no address of its own, and must leave the notebook's history alone. */
const frameHistory = {
  earlier: [],
  depth() {
    return this.earlier.length;
  },
  replace() {},
  push() {
    this.earlier.push(state);
  },
  back() {
    show(this.earlier.pop());
  },
};

const visited = window.top === window ? browserHistory : frameHistory;

function show(next) {
  state = next;
  render();
}

/** A change within the step, which Back does not stop at. */
function update(changes) {
  const next = consistent({ ...state, ...changes });
  if (addressOf(next) !== addressOf(state)) visited.replace(next);
  show(next);
}

function goToStep(step, pin = null) {
  if (step === undefined || step === state.step) return;
  const next = consistent({ ...state, step, pin, zoom: 0, allTerms: false });
  visited.push(next);
  show(next);
}

function goBack() {
  if (visited.depth()) visited.back();
}

function chooseHead(head) {
  const { pin } = state,
    moves = pin && pin.head !== null && head !== "all";
  update({ head, pin: moves ? { ...pin, head: ownHead(pin.name, head) } : pin });
}
