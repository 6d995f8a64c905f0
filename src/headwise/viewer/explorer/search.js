// Finding text among the tokens, whatever their boundaries.

/** As an uncased model's tokenizer spells it. */
function withoutAccents(text) {
  return text.normalize("NFD").replace(/\p{Mn}/gu, "");
}

/** Each place of `search`, as its {first, last} token. Case, accents and spacing do not count. */
function findTokens(sequence, search) {
  const words = withoutAccents(search)
    .trim()
    .split(/\s+/)
    .map((word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  if (!words[0]) return [];
  const labels = sequence.labels.map(withoutAccents);
  const owners = labels.flatMap((label, index) => Array(label.length).fill(index)); // of each letter
  const found = [];
  for (const match of labels.join("").matchAll(new RegExp(words.join("\\s*"), "giu"))) {
    const [first, last] = [owners[match.index], owners[match.index + match[0].length - 1]];
    if (first !== found.at(-1)?.first) found.push({ first, last });
  }
  return found;
}

const findInPanels = memo((panels, search) =>
  panels.flatMap((panel) =>
    findTokens(panel.sequence, search).map((match) => ({ ...match, panel })),
  ),
);

/** The matches in the texts that are shown. */
function shownMatches({ head, search }) {
  return findInPanels(panelsOf(head.layer), search);
}

/** Choose the token of the match after or before the chosen one. */
function stepMatch(step) {
  const matches = shownMatches(state);
  const n = matches.length;
  if (!n) return;
  const match = ((state.match ?? (step > 0 ? -1 : 0)) + step + n) % n;
  const { panel, first } = matches[match];
  chooseToken(panel.roleFor({ shiftKey: false }), first, { match });
}

function drawSearch({ search, match }, { matches: { length } }) {
  if (byId("search").value !== search) byId("search").value = search;
  const place = match === null ? `${length} found` : `${match + 1} of ${length}`;
  setText("match-count", search.trim() && place);
  for (const id of ["match-before", "match-after"]) byId(id).hidden = !length;
}

byId("search").addEventListener("input", ({ target }) =>
  update({ search: target.value, match: null }),
);
byId("search").addEventListener("keydown", ({ key, shiftKey, isComposing }) => {
  if (key === "Enter" && !isComposing) stepMatch(shiftKey ? -1 : 1);
});
byId("match-before").addEventListener("click", () => stepMatch(-1));
byId("match-after").addEventListener("click", () => stepMatch(1));
