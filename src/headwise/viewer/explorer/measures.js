// The numbers by which all heads can be ranked and shaded: a score, an effect, or one pair's weight.

const MEASURES = [...Object.keys(SCORES), "pair", ...(data.effect === null ? [] : ["effect"])];

function measureApplies(name) {
  return !(name in SCORES) || heads.some((head) => head.scores[name] !== null);
}

/**
 * The heads in order, each with its number as `text` and as a `share` of the largest, from -1 to 1.
 * `read(head)` gives {value, text}, where a value of null is unknown and ranks last.
 * Values of the sign `blue` get a positive share. `ends` name the scale's least and most.
 */
function rankHeads(about, read, format, blue = 1) {
  const numbers = heads.map((head) => ({ head, ...read(head) }));
  const size = ({ value }) => (value === null ? -1 : Math.abs(value));
  const peak = largest(numbers.map(size));
  const entries = numbers
    .sort((a, b) => size(b) - size(a) || (a.text === NO_NUMBER) - (b.text === NO_NUMBER))
    .map(({ head, ...number }) => [
      head,
      { ...number, share: number.value === null ? null : (blue * number.value) / (peak || 1) },
    ]);
  const signed = numbers.some(({ value }) => blue * value < 0);
  return {
    about,
    entries: new Map(entries),
    signed,
    ends: [signed ? format(-blue * peak) : "0", format(blue * peak)],
  };
}

const rankByScore = memo((name) => {
  const least = data.thresholds[name];
  const about = `Mean ${SCORES[name].about}.${least ? ` From ${least} a head gets the label.` : ""}`;
  return rankHeads(
    about,
    ({ scores }) => ({ value: scores[name], text: formatScore(scores[name]) }),
    formatScore,
  );
});

const rankByEffect = memo(() =>
  rankHeads(
    describeEffects(),
    ({ effect }) => ({ value: effect, text: formatEffect(effect), meaning: effectMeaning(effect) }),
    (value) => `${formatEffect(value)} ${effectMeaning(value)}`.trim(),
    data.effect.helpingSign,
  ),
);

const rankByPair = memo((weights, name, advice) => {
  const has = (precision) => [...weights.values()].some((weight) => weight.precision === precision);
  const rounded = has("coarse") || has("bound");
  const about = [
    `The weight of ${name}.`,
    weights.size < heads.length && "Heads over other tokens have none.",
    has("bound") && "Where this key is not among a head's strongest, the page holds only a bound.",
    rounded && advice,
  ]
    .filter(Boolean)
    .join(" ");
  const read = (head) => {
    const weight = weights.get(head);
    const known = weight?.value >= 0 && weight.precision !== "bound";
    return { value: known ? weight.value : null, text: weight ? formatWeight(weight) : NO_NUMBER };
  };
  const precision = rounded ? "coarse" : has("fine") ? "fine" : "exact";
  return rankHeads(about, read, (value) => formatWeight({ value, precision }));
});

/** null with no measure, or while a pair lacks its key. */
function shownRanking(state) {
  const { measure, head, query, key } = state;
  if (measure === "effect") return rankByEffect();
  if (measure !== "pair") return measure && rankByScore(measure);
  return key === null
    ? null
    : rankByPair(shownPair(state), pairName(head.layer, query, key), remedy(state));
}
