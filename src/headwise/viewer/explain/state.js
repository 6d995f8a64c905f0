// What is shown, kept in the address and the history. Every change is followed by render().

const MAX_ZOOM = 12;

/**
 * {step: a name, head: a query head or "all", pin: a cell of the step or null, zoom, allTerms,
 *  answer: the topic that is open, or null}
 */
let state;

/** What the command asked for with --why or --follow. Otherwise it is empty, which means step 1. */
function openingAddress() {
  const { openingAnswer: why, followed } = trace;
  if (why === null) return "";
  const [step] =
    why === "follow" ? ["weights"] : trace.answers.find(({ topic }) => topic === why).steps;
  return `step=${step}&why=${why}${followed ? `&head=${followed.head}` : ""}`;
}

function stateFromAddress() {
  const given = new URLSearchParams(location.hash.slice(1) || openingAddress());
  const index = (text, count) => (/^\d+$/.test(text) && +text < count ? +text : null);
  const step = (stepNamed(given.get("step")) ?? trace.steps[0]).name;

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
  const allTerms = given.get("terms") === "all";
  return consistent({ step, head, pin, zoom, allTerms, answer: given.get("why") });
}

function addressOf({ step, head, pin, zoom, allTerms, answer }) {
  const place = pin && [pin.head, pin.i, pin.j].filter((index) => index !== null).join();
  const parts = { step, head: `${head}`, pin: place, zoom, terms: allTerms && "all", why: answer };
  return `#${Object.keys(parts)
    .filter((key) => parts[key])
    .map((key) => `${key}=${parts[key]}`)
    .join("&")}`;
}

/** The head of a step's array that goes with a query head. */
const ownHead = (name, head) => (inKeyHeads(name) ? keyHead(head) : head);

/** The head shown is the pinned number's, only a pinned sum is whole, and an answer is the step's. */
function consistent(wanted) {
  const { pin } = wanted;
  let { head } = wanted;
  if (head !== "all" && pin && pin.head !== null && ownHead(pin.name, head) !== pin.head) {
    head = pin.head * (inKeyHeads(pin.name) ? trace.layer.group : 1);
  }
  const isOffered = panelsAt(wanted.step).some(({ topic }) => topic === wanted.answer);
  const answer = isOffered ? wanted.answer : null;
  return { ...wanted, head, allTerms: wanted.allTerms && pin !== null, answer };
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
  const answer = state.answer === "follow" ? "follow" : null;
  const next = consistent({ ...state, step, pin, zoom: 0, allTerms: false, answer });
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
