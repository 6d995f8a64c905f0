// The chosen query and key, the query's strongest keys, and the texts that they are chosen in.

const STRONGEST_SHOWN = 5;
const ROLES = ["query", "key"];

const tokenPanels = new Map();

const panelsFor = memo((queries, keys, kind) => {
  const panel = (sequence, copy = 0) => {
    const name = `${data.sequences.indexOf(sequence)} ${copy}`;
    if (!tokenPanels.has(name)) tokenPanels.set(name, new TokenPanel(sequence));
    return tokenPanels.get(name);
  };
  if (queries !== keys) return [panel(queries), panel(keys)];
  return kind === "cross" ? [panel(queries), panel(keys, 1)] : [panel(queries)];
});

/** The queries' panel and the keys', or one for both where they are the same tokens. */
function panelsOf({ queries, keys, kind }) {
  return panelsFor(queries, keys, kind);
}

function panelCaption(layer, roles) {
  const side = {
    source: "Source, which the encoder reads",
    target: "Target, which the decoder reads",
  };
  const holds = roles.length === 1 && (roles[0] === "query" ? "queries" : "keys");
  return [side[sideName(layer, roles[0])], holds].filter(Boolean).join(": ");
}

const placePanels = memo((panels) => {
  const hadFocus = byId("texts").contains(document.activeElement);
  byId("texts").replaceChildren(...panels.map(({ figure }) => figure));
  for (const panel of panels) {
    reveal(panel.box, panel.box.querySelector(".query") ?? panel.elements[0]);
  }
  if (hadFocus) panels[0].box.focus();
});

const assignRoles = memo((layer, panels) =>
  panels.forEach((panel, i) => {
    const roles = panels.length === 1 ? ROLES : [ROLES[i]];
    panel.serveAs(roles, panelCaption(layer, roles));
  }),
);

const listStrongest = memo((row) => {
  const { queries, keys } = row.head.layer;
  const strongest = row.strongest(STRONGEST_SHOWN);
  setText(
    "row-title",
    queries.padding.values[row.query] ? "It is padding." : strongest.length ? "Looks at" : "",
  );
  const focused = byId("strongest").querySelector(":focus")?.value;
  byId("strongest").replaceChildren(
    ...strongest.map((key) => {
      const button = element(
        "button",
        { type: "button", value: key, title: "Choose this key" },
        tokenName(keys, key, 20),
        element("span", { class: "muted" }, ` (${key}) `),
        formatWeight(row.at(key)),
      );
      button.addEventListener("click", () => chooseToken("key", key));
      return button;
    }),
  );
  byId("strongest").querySelector(`[value="${focused}"]`)?.focus();
});

function shadingNote(state, { kept, values, precision, head: { layer } }) {
  if (kept?.length === 0) return `The page holds only the pooled map here. ${remedy(state)}`;
  if (kept) {
    const share = Math.min(Math.round(100 * kept.reduce((sum, key) => sum + values[key], 0)), 100);
    const keys = count(kept.length, "key");
    return `Shaded: only its strongest ${keys}, with about ${share}% of its weight. ${remedy(state)}`;
  }
  if (precision === "coarse") return `These weights are rounded. ${remedy(state)}`;
  return isPooled(layer) ? "Shaded: every key, by its exact weight." : "";
}

/** A decoder's row computes the token after it, which surprises in a translation. */
function nextTokenNote({ head: { layer }, query }) {
  if (layer.stack?.part !== "cross") return "";
  const next = query + 1 < layer.whole.q1 ? `, here ${quotedToken(layer.queries, query + 1)}` : "";
  return `A target token's row predicts the next token${next}, so it tends to look at that one's source.`;
}

function keysNote(layer) {
  if (layer.keys.image) {
    return "Yellow follows the square root of a patch's weight, up to the strongest patch's.";
  }
  const split = panelsOf(layer).some(({ hasPieces }) => hasPieces);
  return split
    ? "A dotted character is cut into several tokens, named 1/3, 2/3… and shaded by their sum."
    : "";
}

const fillPositions = memo((layer, query, key) => {
  for (const [role, token] of Object.entries({ query, key })) {
    const sequence = sequenceOf(layer, role);
    Object.assign(byId(`${role}-position`), {
      value: token ?? "",
      max: sequence.labels.length - 1,
    });
    setText(`${role}-name`, token === null ? "" : tokenName(sequence, token, 14));
  }
});

function drawReading(state, { row, matches }) {
  const { layer } = state.head;
  const { query, key } = state;
  const panels = panelsOf(layer);
  assignRoles(layer, panels);
  placePanels(panels);
  fillPositions(layer, query, key);
  for (const role of ROLES) {
    Object.assign(byId(`picks-${role}`), {
      checked: state.picks === role,
      hidden: panels.length > 1,
    });
  }
  setText("pair-weight", key === null ? "" : formatWeight(row.at(key)));
  byId("clear-key").hidden = key === null;
  listStrongest(row);
  for (const button of byId("strongest").children) {
    button.ariaPressed = Number(button.value) === key;
  }
  byId("enlarge").ariaPressed = state.text === "large";
  setText(
    "row-note",
    [measuredNote(layer), shadingNote(state, row), nextTokenNote(state), keysNote(layer)]
      .filter(Boolean)
      .join(" "),
  );
  for (const panel of panels) panel.draw(state, row, matches);
}

for (const role of ROLES) {
  byId(`picks-${role}`).addEventListener("change", () => update({ picks: role }));
  byId(`${role}-position`).addEventListener("change", ({ target }) => {
    if (target.value !== "") chooseToken(role, Math.round(target.valueAsNumber));
    else if (role === "key") clearKey();
    target.value = state[role] ?? ""; // it may have been out of range
  });
}
byId("clear-key").addEventListener("click", clearKey);
byId("enlarge").addEventListener("click", () =>
  update({ text: state.text === "large" ? "small" : "large" }),
);
