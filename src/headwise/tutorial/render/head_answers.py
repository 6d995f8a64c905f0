"""Answers about what a head reads, and what its size costs."""

from collections.abc import Callable

import numpy as np

from headwise.layer import merge_heads, project, split_heads
from headwise.tutorial.render.grid import short, vector
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.steps import costs
from headwise.tutorial.steps.computation import attend
from headwise.tutorial.steps.formulas import count, matrix_of
from headwise.tutorial.steps.record import TraceRecord, largest_difference
from headwise.viewer.text import plain_numbers

ROUNDING = 1e-9  # of the largest value


def _per_head(x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
    return np.stack([x @ own for own in np.split(w, heads, axis=1)], -3)


def _one_product(x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
    return split_heads(x @ w, heads)


def _copies(x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
    copies = np.broadcast_to(x[..., None, :], (*x.shape[:-1], heads, x.shape[-1]))
    return copies.swapaxes(-3, -2) @ split_heads(w, heads)


def _slices(x: np.ndarray, w: np.ndarray, heads: int) -> np.ndarray:
    pieces = zip(np.array_split(np.arange(len(w)), heads), np.split(w, heads, axis=1), strict=True)
    return np.stack([x[..., rows] @ own[rows] for rows, own in pieces], -3)


def split(screen: Screen, record: TraceRecord) -> None:
    screen.say(
        "Both: they are one computation. A head's own matrix is a block of W's columns, so "
        "cutting the product and cutting W give the same numbers."
    )
    _compare_ways(screen, record)


def sliced(screen: Screen, record: TraceRecord) -> None:
    screen.say(
        f"No. Every head reads all {count(record.setting.p.d_model, 'number')} of a token. What is "
        "sliced is the projected vector. Slicing the input is another computation."
    )
    _compare_ways(screen, record)


def copied(screen: Screen, record: TraceRecord) -> None:
    *lead, n, width = record.setting.x.vectors.shape
    shape = (*lead, n, record.setting.p.n_heads, width)
    screen.say(
        f"There is no need. Copying x to {shape} and projecting each copy gives the same numbers "
        "as one product and a reshape, and takes more memory."
    )
    _compare_ways(screen, record)


def _compare_ways(screen: Screen, record: TraceRecord) -> None:
    p, output = record.setting.p, record.steps["output"].values
    head = min(1, p.n_heads - 1)
    columns = f"{head * p.d_head}:{(head + 1) * p.d_head}"
    rows = np.array_split(np.arange(p.d_model), p.n_heads)[head]
    part = f"{rows[0]}:{rows[-1] + 1}" if len(rows) else "0:0"
    w_q = f"W_q[:, {columns}]"
    ways = {  # each way's description, function and formula
        "per_head": ("a projection for each head", _per_head, f"x @ {w_q}"),
        "one_product": ("one product, then a split", _one_product, f"(x @ W_q)[:, {columns}]"),
        "copies": ("a copy of x for each head", _copies, f"copies[:, {head}] @ {w_q}"),
        "slices": ("a slice of x for each head", _slices, f"x[:, {part}] @ W_q[{part}, {columns}]"),
    }
    queries, verdicts = [], [("", "", "largest difference")]
    for letter, (name, (description, way, formula)) in zip("ABCD", ways.items(), strict=True):
        q, result = _layer_by(way, record)
        difference = largest_difference(result, output)
        agrees = bool(difference <= ROUNDING * abs(output).max())
        screen.facts[name] = {"difference": plain_numbers(difference), "agrees": agrees}
        query = q[(0,) * (q.ndim - 3)][head, 0]
        queries.append((letter, formula, vector(query, 5)))
        verdict = "the same" if agrees else "DIFFERENT"
        verdicts.append((letter, description, f"{difference:<8.2g} {verdict}"))
    screen.gap()
    biased = "" if p.b_q is None else " (b_q is added in each)"
    token = short(record.setting.x.labels[0])
    screen.say(f'Head {head}\'s query for "{token}", four ways{biased}:')
    screen.table(queries, "<<<")
    screen.say("The whole layer's output, with q, k and v all made each way:")
    screen.table(verdicts, "<<<", ["dim"])
    if p.n_heads == 1:
        screen.say("With one head, the slice is the whole input. With two or more, D differs.")
    else:
        screen.say("In D, a head never reads the rest of the input, nor those rows of its W.")


def _layer_by(way: Callable[..., np.ndarray], record: TraceRecord) -> tuple[np.ndarray, np.ndarray]:
    """The split queries and the layer's output, with the heads' inputs made in this way."""
    setting, p = record.setting, record.setting.p

    def heads(part: str, x: np.ndarray, n_heads: int) -> np.ndarray:
        _, w, bias = matrix_of(part, p)
        return way(x, w, n_heads) + (0 if bias is None else split_heads(bias[None], n_heads))

    q = queries = heads("q", setting.x.vectors, p.n_heads)
    k, v = (heads(part, setting.source.vectors, p.n_kv_heads) for part in "kv")
    for change in setting.adjustments:
        q, k = change.q(q), change.k(k)
    z = attend(setting, record.done.call, q, k, v)
    return queries, project(merge_heads(z), p.w_o, p.b_o)


def head_size(screen: Screen, record: TraceRecord) -> None:
    p = record.setting.p
    screen.say(
        "It is a choice, not a rule. It keeps the parameters and the work the same however many "
        "heads there are. d_head = d_model works too, and costs n_heads times as much."
    )
    choices = [(heads, p.d_model // heads) for heads in _head_counts(record)]
    choices += [(p.n_heads, p.d_head), (max(p.n_heads, 2), p.d_model)]
    _compare_sizes(screen, record, list(dict.fromkeys(choices)))


def model_width(screen: Screen, record: TraceRecord) -> None:
    d_model, counts = record.setting.p.d_model, _head_counts(record)
    shares = ", or ".join(f"{count(heads, 'head')} of {d_model // heads}" for heads in counts)
    screen.say(f"No. It stays {d_model}, and it is divided among the heads: {shares}.")
    _compare_sizes(screen, record, [(heads, d_model // heads) for heads in counts])


def _head_counts(record: TraceRecord) -> list[int]:
    p = record.setting.p
    return [heads for heads in sorted({1, 2, 3, 4, 8, p.n_heads}) if p.d_model % heads == 0]


def _compare_sizes(screen: Screen, record: TraceRecord, choices: list[tuple[int, int]]) -> None:
    setting, p = record.setting, record.setting.p
    rows, layers = [["heads", "d_head", "d_model", "W_q", "parameters", "multiply-adds", ""]], []
    for heads, d_head in choices:
        inner = heads * d_head
        shapes = [(p.d_model, inner), (p.d_context, inner), (p.d_context, inner), (inner, p.d_out)]
        spent = costs.of_shapes(shapes, setting)
        layers.append({"heads": heads, "d_head": d_head, "d_model": p.d_model, **spent._asdict()})
        own = "<- here" if (heads, d_head) == (p.n_heads, p.d_head) else ""
        sizes = map(str, (heads, d_head, p.d_model, shapes[0]))
        rows.append([*sizes, f"{spent.parameters:,}", f"{spent.operations:,}", own])
    screen.facts["layers"] = layers
    screen.table(rows, ">>>>>><", ["dim"])
    if costs.of_setting(setting).parameters not in [layer["parameters"] for layer in layers]:
        screen.say("These count no biases, and give every head its own keys and values of d_head.")
