// The state as the part of the address after "#", so that a view survives a reload and can be sent.

const ADDRESS_DELAY = 100; // milliseconds; browsers ignore a page that rewrites its address too often

function toAddress({ head, query, key, view, pooling, measure, order, search, text }) {
  const opening = openingState(head);
  const zoomed = !sameView(view, opening.view);
  const fields = {
    head: head.title,
    query,
    key,
    queries: zoomed ? `${view.q0}-${view.q1 - 1}` : null,
    keys: zoomed ? `${view.k0}-${view.k1 - 1}` : null,
    pooling: pooling === opening.pooling ? null : pooling,
    measure: measure === opening.measure ? null : (measure ?? "none"),
    order: order === opening.order ? null : order,
    search: search || null,
    text: text === opening.text ? null : text,
  };
  return String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null)));
}

/** A field that is missing, or that this survey has no use for, takes its opening value. */
function fromAddress(hash) {
  const fields = new URLSearchParams(hash.slice(1));
  const opening = openingState(heads.find(({ title }) => title === fields.get("head")));
  const { q1: queries, k1: keys } = opening.view;
  const oneOf = (name, values) =>
    values.includes(fields.get(name)) ? fields.get(name) : opening[name];
  const position = (text, n) => (/^\d+$/.test(text) && Number(text) < n ? Number(text) : null);
  const range = (name, n) => {
    const [first = null, last = null] = (fields.get(name) ?? "")
      .split("-")
      .map((text) => position(text, n));
    return first !== null && last !== null && first <= last ? [first, last + 1] : [0, n];
  };
  const [[q0, q1], [k0, k1]] = [range("queries", queries), range("keys", keys)];
  const measure = oneOf("measure", [...MEASURES.filter(measureApplies), "none"]);
  return {
    ...opening,
    query: position(fields.get("query"), queries) ?? opening.query,
    key: position(fields.get("key"), keys),
    view: { q0, q1, k0, k1 },
    pooling: oneOf("pooling", ["max", "sum"]),
    measure: measure === "none" ? null : measure,
    order: oneOf("order", ["rank", "layer"]),
    search: fields.get("search") ?? "",
    text: oneOf("text", ["small", "large"]),
  };
}

let addressTimer = null;

const writeAddress = memo((address) => {
  // Written in full: in a notebook's frame, a bare "#…" would be relative to the notebook.
  const url = `${location.href.split("#")[0]}#${address}`;
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", url), ADDRESS_DELAY);
});
