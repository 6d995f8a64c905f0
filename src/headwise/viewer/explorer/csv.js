// The chosen head's numbers, as files for a spreadsheet.

const CSV_PRECISIONS = {
  exact: { name: "exact", format: (value) => Number(value.toPrecision(7)) },
  fine: { name: "to 0.0001", format: (value) => value.toFixed(4) },
  coarse: { name: "to 0.01", format: (value) => value.toFixed(2) },
};
// What a spreadsheet would run as a formula, or turn into a number, a date, a truth value or an error.
const NOT_KEPT_AS_TEXT = /^\s*[=+\-@#'＝＋－＠]|^[\t\r\n]|\p{Nd}|^\s*(true|false)\s*$/iu;

function tokenCells(sequence, index) {
  const { text, piece } = spelling(sequence, index);
  const cell = `${NOT_KEPT_AS_TEXT.test(text) ? "'" : ""}${text}${piece && ` ${piece}`}`;
  return [index, `"${cell.replaceAll('"', '""')}"`];
}

/** `cells` are [fields, weight]. Hidden pairs have no weight, so they get no line. */
function weightsCsv({ layer, number }, columns, cells, precision) {
  const { name, format } = CSV_PRECISIONS[precision];
  const lines = cells
    .filter(([, weight]) => weight !== HIDDEN)
    .map(([fields, weight]) => [layer.title, number, ...fields, format(weight), name]);
  const text = [["layer", "head", ...columns, "precision"], ...lines]
    .map((line) => `${line}\r\n`)
    .join("");
  return new Blob(["\ufeff", text], { type: "text/csv" }); // without the mark, Excel misreads UTF-8
}

const PAIR_COLUMNS = ["query", "query_token", "key", "key_token", "weight"];

function pairFields({ queries, keys }, query, key) {
  return [...tokenCells(queries, query), ...tokenCells(keys, key)];
}

/** The cells that are in view. */
function mapCsv({ head, pooling }, map) {
  const { queries, keys, pooled } = map;
  const cells = [];
  map.forEachInView((weight, row, column) => {
    const [query, key] = [queries.firstOf(row), keys.firstOf(column)];
    const fields = pooled
      ? [query, queries.lastOf(row), key, keys.lastOf(column)]
      : pairFields(head.layer, query, key);
    cells.push([fields, weight]);
  });
  const holds = pooling === "max" ? "largest_weight" : "sum_per_query";
  const columns = pooled
    ? ["first_query", "last_query", "first_key", "last_key", holds]
    : PAIR_COLUMNS;
  return weightsCsv(head, columns, cells, map.precision);
}

/** The chosen query's weight on each key that is known. */
function rowCsv({ head, query, values, precision, kept }) {
  const cells = (kept ?? [...values.keys()]).map((key) => [
    pairFields(head.layer, query, key),
    values[key],
  ]);
  return weightsCsv(head, PAIR_COLUMNS, cells, precision);
}
