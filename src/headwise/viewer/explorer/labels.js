// What the page calls tokens, layers and weights.

const NO_NUMBER = "–";

function count(n, noun) {
  const plural = noun.endsWith("ch") ? "es" : "s";
  return `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : plural}`;
}

function scoreName(name) {
  return name.replace("_", " ");
}

function badge(role) {
  const { letter, colour } = SCORES[role];
  const style = `--role: var(--${colour})`;
  return element("span", { class: "badge", style, "data-role": role, "aria-hidden": true }, letter);
}

/** Text with nothing in it that is invisible or that reorders the text around it. */
function visible(label) {
  return label
    .replace(/\r?\n/g, "↵")
    .replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, (character) => {
      const code = character.charCodeAt(0).toString(16);
      return code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
    });
}

/** The tokens that share this one's character. An empty label continues the one before it. */
function piecesOf({ labels }, index) {
  let first = index;
  let end = index + 1;
  while (first > 0 && labels[first] === "") first--;
  while (labels[end] === "") end++;
  return { first, pieces: end - first };
}

/** A token's text, and which piece of it the token is, such as "2/3", if it is not the whole. */
function spelling(sequence, index) {
  const { first, pieces } = piecesOf(sequence, index);
  return {
    text: sequence.labels[first],
    piece: pieces > 1 ? `${index - first + 1}/${pieces}` : "",
  };
}

/** A token as it is named outside its text. Isolated, or Arabic would reorder the numbers near it. */
function tokenName(sequence, index, longest = Infinity) {
  const { text, piece } = spelling(sequence, index);
  const brief = sequence.image && text.length > longest ? text.replace("patch ", "") : text;
  const letters = [...(visible(brief).trim() || "␣")];
  const name =
    letters.length > longest ? `${letters.slice(0, longest - 1).join("")}…` : letters.join("");
  return `\u2066\u2068${name}\u2069${piece && ` ${piece}`}\u2069`;
}

function quotedToken(sequence, index) {
  return `“${tokenName(sequence, index)}” (${index})`;
}

function pairName({ queries, keys }, query, key) {
  return `${quotedToken(queries, query)} → ${quotedToken(keys, key)}`;
}

/** "source" or "target" in an encoder-decoder, and otherwise "". */
function sideName(layer, role) {
  if (!layer.stack) return "";
  return sequenceOf(layer, role).side === "decoder" ? "target" : "source";
}

function axisName(layer, role) {
  return `${sideName(layer, role)} ${role === "query" ? "queries" : "keys"}`.trim();
}

/** "encoder", "decoder" or "cross" where a model has more than one kind, and otherwise "". */
function partName(layer) {
  return layer.stack?.part ?? (data.layers.some(({ kind }) => kind === "cross") ? layer.kind : "");
}

function layerDescription(layer) {
  if (!layer.stack) return partName(layer) && `${layer.kind}-attention`;
  const { part, block } = layer.stack;
  const half = part === "encoder" ? "encoder" : "decoder";
  return `${layer.kind}-attention in ${block === null ? `the ${half}` : `${half} block ${block}`}`;
}

function headName({ layer, number }) {
  return `Layer ${layer.title}, head ${number}`;
}

/** A weight with no more digits than are known. `precision` is one of those in weights.js. */
function formatWeight({ value, precision }) {
  if (value === HIDDEN) return "hidden";
  if (Number.isNaN(value)) return "NaN";
  const marked = (sign, number) => `${sign}\u00a0${number}`;
  if (precision === "bound") return marked("<", value.toFixed(2));
  if (precision === "coarse") {
    return value < 0.005 ? marked("<", 0.01) : marked("≈", value.toFixed(2));
  }
  if (value >= 0.001) return value.toFixed(3);
  if (precision === "fine") return value < 0.0001 ? marked("<", 0.0001) : value.toFixed(4);
  return value ? value.toExponential(1) : "0";
}

function formatScore(value) {
  return value === null ? NO_NUMBER : value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
}
