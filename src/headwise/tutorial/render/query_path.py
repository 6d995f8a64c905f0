"""One query followed through one head, by its numbers."""

import numpy as np
from rich.cells import cell_len

from headwise.tutorial.render.grid import (
    SKIPPED,
    Axis,
    Grid,
    head_style,
    number_format,
    short,
    vector,
)
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.render.walkthrough import introduce, say_checks
from headwise.tutorial.steps import formulas
from headwise.tutorial.steps.record import TraceRecord
from headwise.viewer.text import plain_numbers

MAX_KEYS = 16


def follow(record: TraceRecord, token: str, head: int, width: int = 80) -> Screen:
    record.check_head(head)
    labels, screen = record.setting.x.labels, Screen(width)
    query = find_token(labels, token)
    introduce(screen, record)
    screen.heading(title(record, query, head))
    repeats = [i for i, label in enumerate(labels) if label == labels[query] and i != query]
    if repeats and not token.startswith("@"):
        screen.say(f"This token occurs more than once; @{repeats[0]} chooses the next.")
    screen.facts = {"token": labels[query], "position": query, "head": head}
    show_path(screen, record, query, head)
    say_checks(screen, record)
    return screen


def title(record: TraceRecord, query: int, head: int) -> str:
    word = short(record.setting.x.labels[query], 40)
    return f'Following "{word}", at position {query}, through head {head}'


def show_path(screen: Screen, record: TraceRecord, query: int, head: int) -> None:
    path = _Path(record, screen, query, head)
    for stage in path.query, path.scores, path.weights, path.values, path.output:
        stage()


def find_token(labels: list[str], token: str) -> int:
    """A token as it is written, in any case; failing that, a position. @3 is always a position."""
    number = token.removeprefix("@")
    is_position = number.isdecimal() and len(number) < 19 and int(number) < len(labels)
    if not (is_position and token.startswith("@")):
        for spelling in str, str.casefold:
            spelt = list(map(spelling, labels))
            if spelling(token.strip()) in spelt:
                return spelt.index(spelling(token.strip()))
    if is_position:
        return int(number)
    listed = " ".join(short(label, 20) for label in labels[:20]) + " .." * (len(labels) > 20)
    expected = f"a position, @0 to @{len(labels) - 1}, or one of: {listed}"
    raise ValueError(f"token {token!r} is not in the input; expected {expected}")


class _Path:
    def __init__(self, record: TraceRecord, screen: Screen, query: int, head: int) -> None:
        self.record, self.screen, self.i, self.head = record, screen, query, head
        self.p, self.steps = record.setting.p, record.done.steps
        self.kv_head = head // record.done.call.sizes.group
        self.final_weights = self.steps["z_heads"].inputs[0]  # the weights, after any dropout
        weights = self.row(self.final_weights)
        self.keys = sorted(np.argsort(-weights, kind="stable")[:MAX_KEYS].tolist())
        self.rest = np.setdiff1d(np.arange(len(weights)), self.keys)
        self.names = [short(record.setting.source.labels[j]) for j in self.keys]

    def row(self, step: str) -> np.ndarray:
        values = self.record.first(step)[self.head, self.i]
        self.screen.facts[step] = plain_numbers(values)
        return values

    def query(self) -> None:
        start, stop = self.head * self.p.d_head, (self.head + 1) * self.p.d_head
        bias = "" if self.p.b_q is None else " + b_q"
        self.screen.heading("1. Its query")
        self.screen.say("The token's whole row of x is multiplied by this head's columns of W_q.")
        rows = [
            ("x", vector(self.record.first("x")[self.i], 7)),
            (f"q = x @ W_q[:, {start}:{stop}]{bias}", vector(self.row("q_heads"), 7)),
        ]
        for change in self.record.setting.adjustments:
            rows.append((f"q, {change.name}", vector(self.row(f"q_{change.name}"), 7)))
        self.screen.table(rows, "<<", ["", *[head_style(self.head)] * len(rows)])

    def scores(self) -> None:
        screen, (queries, keys) = self.screen, self.steps["scores"].inputs
        q, k, scores = self.row(queries), self.record.first(keys)[self.kv_head], self.row("scores")
        screen.heading("2. The dot product with each key")
        shared = f" This head reads KV head {self.kv_head}." * (self.p.n_kv_heads < self.p.n_heads)
        screen.say(f"q and k are multiplied elementwise, and added up.{shared}")
        if len(self.rest):
            screen.say(f"Abridged to the {MAX_KEYS} keys, of {len(k)}, with the largest weights.")
        show_q, show_k, show = map(number_format, (q, k, scores))
        pairs = [[(show_q(a), show_k(b)) for a, b in zip(q, k[j], strict=True)] for j in self.keys]
        digits = max(len(b) for row in pairs for _, b in row)
        terms = [[f"{a} * {b:>{digits}}" for a, b in row] for row in pairs]
        spare = screen.room - max(map(cell_len, self.names)) - 20
        fit = max(1, spare // (max(map(len, terms[0])) + 3))
        more = f" + {SKIPPED}" * (len(q) > fit)
        rows = [
            (name, " + ".join(row[:fit]) + more, "=", show(scores[j]))
            for name, row, j in zip(self.names, terms, self.keys, strict=True)
        ]
        screen.table([("key", "q . k", "", "score"), *rows], "<<<>", ["dim"])

    def weights(self) -> None:
        screen, call = self.screen, self.record.done.call
        order = list(self.steps)
        stages = order[order.index("scores") : order.index("z_heads")]
        columns = {name: self.row(name) for name in stages if name not in ("weights", "dropped")}
        masked, weights = columns["masked"], self.row("weights")
        row_max = masked.max() if masked.max() > -np.inf else 0.0
        exps = columns["exp"] = np.exp(masked - row_max)
        columns |= {name: self.row(name) for name in stages[stages.index("weights") :]}

        screen.heading("3. Scale, mask and softmax")
        for name in stages[1 : stages.index("weights")]:
            screen.say(self.record.steps[name].formula, "italic")
        if exps.any():
            screen.say(f"exp = e^(masked - largest), where largest = {row_max:.2f}", "italic")
            sink = "" if call.options.sinks is None else ", with the sink's term,"
            row_sum = exps.max() / weights.max() if weights.max() else np.inf
            screen.say(f"weights = exp / sum, where the sum{sink} is {row_sum:.3f}", "italic")
        else:
            screen.say("This query sees no key, so all its weights are 0.")
        if call.options.dropout:
            screen.say(self.record.steps["dropped"].formula, "italic")
        formats = [
            "{:.3f}".format if name in ("exp", "weights", "dropped") else number_format(values)
            for name, values in columns.items()
        ]
        bar = max(screen.room - 14 - 9 * len(columns), 0)
        rows = [("key", *columns, "")]
        for name, j in zip(self.names, self.keys, strict=True):
            cells = [show(v[j]) for show, v in zip(formats, columns.values(), strict=True)]
            rows.append((name, *cells, "#" * round(np.nan_to_num(weights[j]) * min(bar, 20))))
        screen.table(rows, f"<{'>' * len(columns)}<", ["dim"])

    def values(self) -> None:
        weights, v = self.row(self.final_weights), self.record.first("v_heads")[self.kv_head]
        parts = np.where(weights[:, None] == 0, 0, weights[:, None] * v)
        self.screen.facts["weighted_values"] = plain_numbers(parts)
        self.screen.heading("4. The weighted values")
        self.screen.say("Each key's value is multiplied by its weight. Their sum is the head's z.")
        show, most = number_format(v), max(3, (self.screen.room - 34) // 12)

        def listed(values: np.ndarray) -> str:
            cut = len(values) > most
            numbers = [f"{show(value):>5}" for value in values[: most - cut]]
            return f"[{' '.join(numbers + [SKIPPED] * cut)}]"

        rows = [("key", "weight", "", "value", "", "")]
        rows += [
            (name, f"{weights[j]:.3f}", "*", listed(v[j]), "=", listed(parts[j]))
            for name, j in zip(self.names, self.keys, strict=True)
        ]
        if len(self.rest):
            others = f"{len(self.rest)} more", f"{weights[self.rest].sum():.3f}"
            rows.append((*others, "", "", "", listed(parts[self.rest].sum(0))))
        rows.append(("sum", f"{weights.sum():.3f}", "", "z", "=", listed(self.row("z_heads"))))
        styles = ["dim", *[""] * (len(rows) - 2), f"bold {head_style(self.head)}"]
        self.screen.table(rows, "<><><>", styles)

    def output(self) -> None:
        p, screen = self.p, self.screen
        z = self.record.first("z_heads")[:, self.i]
        shares = np.einsum("hd,hdo->ho", z, p.w_o.reshape(p.n_heads, p.d_value, p.d_out))
        output, own = self.record.first("output")[self.i], shares[self.head]
        screen.facts |= {"contribution": plain_numbers(own), "output": plain_numbers(output)}
        start, stop = self.head * p.d_value, (self.head + 1) * p.d_value
        screen.heading("5. Through W_o")
        screen.say(
            f"z is multiplied by this head's rows of W_o, z @ W_o[{start}:{stop}]. The token's "
            "output is the sum over the heads."
        )
        rows = {f"head {self.head}": own}
        if p.n_heads > 1:
            rows[f"+ {formulas.count(p.n_heads - 1, 'other')}"] = shares.sum(0) - own
        if p.b_o is not None:
            rows["+ b_o"] = p.b_o
        rows["= output"] = output
        screen.grids(Grid(np.stack(list(rows.values())), Axis(list(rows), width=14), Axis()))
