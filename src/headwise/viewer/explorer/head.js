// The chosen head's name and scores.

function scoreLine(head, name) {
  const { colour, unit, about } = SCORES[name];
  const value = head.scores[name];
  const term = element("dt", { title: `Mean ${about}` }, scoreName(name));
  if (unit) {
    return [
      term,
      element("dd", { class: "wide" }, formatScore(value), value === null ? "" : ` ${unit}`),
    ];
  }
  const style = `--role: var(--${colour}); --share: ${100 * value}%`;
  return [term, element("dd", { class: "bar", style }), element("dd", {}, formatScore(value))];
}

function effectLine({ effect }) {
  if (data.effect === null) return [];
  const colour = effect * data.effect.helpingSign > 0 ? "positive" : "negative";
  const meaning = element("b", { style: `color: var(--${colour})` }, effectMeaning(effect));
  return [
    element(
      "dt",
      { title: describeEffects() },
      data.effect.estimated ? "estimated effect" : "effect",
    ),
    element("dd", { id: "effect", class: "wide" }, meaning, " ", formatEffect(effect)),
  ];
}

const drawHead = memo((head) => {
  const { layer, labels } = head;
  setText("head-title", headName(head));
  setText("head-kind", layerDescription(layer));
  setText("head-module", layer.name);
  byId("head-module").title = layer.name;
  byId("head-labels").replaceChildren(
    ...labels.map((role) => element("span", { class: "label" }, badge(role), scoreName(role))),
  );
  const names = Object.keys(SCORES).filter((name) => head.scores[name] !== null);
  byId("scores").replaceChildren(
    ...effectLine(head),
    ...names.flatMap((name) => scoreLine(head, name)),
  );
});
