// What the heads' effects mean, in words. Whatever its sign, a head that helps is blue.

const largestEffect = heads.reduce((most, { effect }) => Math.max(most, Math.abs(effect)), 0);

/** With a sign, and with three digits of the largest effect. */
function formatEffect(value) {
  if (value === null) return NO_NUMBER;
  const digits = clamp(2 - Math.floor(Math.log10(largestEffect || 1)), 0, 8);
  const size = Math.abs(value).toFixed(digits);
  return `${Number(size) ? (value < 0 ? "−" : "+") : ""}${size}`;
}

/** Such as `helps ' Mary'`. It is "" for an effect that reads as 0. */
function effectMeaning(value) {
  if (!/^[−+]/.test(formatEffect(value))) return "";
  const { subject, helpingSign } = data.effect;
  if (subject === null) return value > 0 ? "raises the metric" : "lowers the metric";
  return `${value * helpingSign > 0 ? "helps" : "hurts"} \u2068${visible(subject)}\u2069`;
}

function describeEffects() {
  const { description, baselines, estimated } = data.effect;
  const caveat = estimated && "These are estimates, and may even have the wrong sign.";
  return visible([description, baselines, caveat].filter(Boolean).join(" "));
}

function measuredNote({ queries }) {
  if (queries.measured === null) return "";
  return `The effects are measured at ${quotedToken(queries, queries.measured)}, marked ▾.`;
}
