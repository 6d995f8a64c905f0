// The explorer's state, a head and a query, and what follows from changing either.

const STRONGEST_SHOWN = 5;

const overview = new Overview(chooseHead);
const headMap = new HeadMap(chooseQuery);
const rowChannel = new LiveChannel();
const panels = new Map();
let head = null, query = 0;

/** Queries and keys share one panel where they are the same tokens. */
function panelsOf({ queries, keys, kind }) {
  const panel = (sequence, use) => {
    const key = `${data.sequences.indexOf(sequence)} ${use}`;
    if (!panels.has(key)) panels.set(key, new TokenPanel(sequence, chooseQuery));
    return panels.get(key);
  };
  const twice = queries === keys && kind === "cross";
  return [panel(queries, "first"), panel(keys, twice ? "second" : "first")];
}

/** An image's class token, or a text's last real token, which can see the most. */
function firstChoice(sequence) {
  return sequence.image ? 0 : Math.max(sequence.padding.values.lastIndexOf(0), 0);
}

function chooseHead(next) {
  const old = head ? panelsOf(head.layer) : [];
  const [queryPanel, keyPanel] = panelsOf(next.layer);
  head = next;
  overview.mark(head);
  describeHead();
  if (old[0] !== queryPanel || old[1] !== keyPanel) {
    const hadFocus = byId("texts").contains(document.activeElement);
    keyPanel.serveAs(false, "The keys, shaded by their weights");
    queryPanel.serveAs(true, "Tokens. Arrow keys choose one.");
    byId("texts").replaceChildren(...new Set([queryPanel.panel, keyPanel.panel]));
    if (hadFocus) queryPanel.panel.focus();
  }
  headMap.show(head);
  chooseQuery(queryPanel.chosen ?? firstChoice(head.layer.queries));
}

function chooseQuery(next) {
  const { layer } = head;
  query = clamp(next, 0, layer.whole.q1 - 1);
  const row = savedRow(head, query);
  showRow(row);
  panelsOf(layer)[0].mark(query);
  rowChannel.cancel();
  if (!data.live || !row.rough) return;
  rowChannel.ask(head, { ...layer.whole, q0: query, q1: query + 1 }, (cells) => {
    if (cells) showRow({ values: cells.max.values, rough: false });
  });
}

function showRow(row) {
  const { queries, keys } = head.layer, [, keyPanel] = panelsOf(head.layer);
  keyPanel.shade(row);
  const strongest = [...row.values.keys()]
    .filter((key) => row.values[key] > 0)
    .sort((a, b) => row.values[b] - row.values[a])
    .slice(0, STRONGEST_SHOWN)
    .filter((key, rank) => rank === 0 || row.values[key] >= 0.0005);
  headMap.point(query, strongest[0] ?? query);

  const outcome = queries.padding.values[query] ? "is padding" : strongest.length ? "looks at" : "";
  const name = element("b", {}, tokenName(queries, query));
  byId("row-title").replaceChildren(name, ` (${query}) ${outcome}`);
  byId("strongest").replaceChildren(...strongest.map((key) => {
    const button = element(
      "button",
      { type: "button", title: `Scroll to ${keys.unit} ${key}` },
      element("code", {}, tokenName(keys, key)),
      element("span", { class: "muted" }, ` (${key}) `),
      formatWeight(row.values[key], row.rough),
    );
    button.addEventListener("click", () => keyPanel.reveal(key));
    return button;
  }));
  byId("row-note").textContent = rowNote(row);
}

function rowNote({ kept, values }) {
  if (kept === undefined) return head.layer.sum ? "Shaded: every key, by its exact weight." : "";
  const more = data.live ? "" : " The option --serve shades every key.";
  if (kept === 0) return `At this length the page holds only the pooled map.${more}`;
  const share = Math.min(Math.round(100 * values.reduce((sum, x) => sum + x, 0)), 100);
  return `Shaded: only its strongest ${count(kept, "key")}, with about ${share}% of its weight.${more}`;
}

function describeHead() {
  const { layer, number, labels } = head;
  byId("head-title").textContent = `Layer ${layer.title}, head ${number}`;
  byId("head-module").textContent = layer.name;
  byId("head-module").title = `${layer.name}: ${layer.kind}-attention`;
  byId("head-labels").replaceChildren(
    ...labels.map((role) => element("span", { class: "label" }, badge(role), scoreName(role))),
  );
  byId("scores").replaceChildren(...Object.entries(SCORES).flatMap(([name, { colour, unit, about }]) => {
    const value = scoreOf(head, name), term = element("dt", { title: `Mean ${about}` }, scoreName(name));
    if (unit) {
      return [term, element("dd", { class: "wide" }, formatScore(value), value === null ? "" : ` ${unit}`)];
    }
    const style = `--role: var(--${colour}); --share: ${100 * value}%`;
    return [term, element("dd", { class: "bar", style }), element("dd", {}, formatScore(value))];
  }));
}

/** The clearest head of the most telling role that this input brings out. */
function openingHead() {
  if (data.sequences[0].image) return heads.at(-1);
  for (const role of ["induction", "duplicate_token", "previous_token", "next_token"]) {
    const found = heads.filter((one) => one.labels.includes(role));
    if (found.length) return found.reduce((a, b) => (scoreOf(b, role) > scoreOf(a, role) ? b : a));
  }
  return heads[0];
}

const SHORTCUTS = {
  "[": () => chooseHead(overview.beside(-1)),
  "]": () => chooseHead(overview.beside(1)),
  ",": () => chooseQuery(query - 1),
  ".": () => chooseQuery(query + 1),
  "+": () => headMap.zoom(2),
  "=": () => headMap.zoom(2),
  "-": () => headMap.zoom(0.5),
  0: () => headMap.look(head.layer.whole),
};

document.addEventListener("keydown", (event) => {
  const browserShortcut = event.metaKey || (event.ctrlKey && !event.altKey);
  if (browserShortcut || !(event.key in SHORTCUTS)) return;
  event.preventDefault();
  SHORTCUTS[event.key]();
});
byId("zoom-in").addEventListener("click", SHORTCUTS["+"]);
byId("zoom-out").addEventListener("click", SHORTCUTS["-"]);
byId("zoom-reset").addEventListener("click", SHORTCUTS[0]);
byId("theme").addEventListener("click", () => theme.toggle());
document.addEventListener("themechange", () => {
  overview.paint();
  headMap.look(headMap.view);
  for (const panel of panels.values()) panel.shade(panel.row, true);
});

byId("model").textContent = data.model;
byId("facts").textContent = [
  count(data.layers.length, "layer"),
  count(heads.length, "head"),
  ...data.sequences.slice(0, 2).map(({ labels, unit, image, side }) => (
    count(labels.length - (image?.first ?? 0), unit) + (side === "decoder" ? " in the decoder" : "")
  )),
  ...(data.batch > 1 ? [`entry ${data.entry} of a batch of ${data.batch}, scored as a whole`] : []),
].join(" · ");
chooseHead(openingHead());
document.body.dataset.ready = true;
