"""A survey's layers as the plain data that the explorer draws."""

from typing import Any

import numpy as np

from headwise import backends
from headwise.core.arrays import to_numpy
from headwise.heads.recording import scores
from headwise.heads.recording.capture import Capture
from headwise.heads.recording.layers import Effects, Layer, Layers, title
from headwise.heads.recording.sources import Sources
from headwise.viewer import explorer
from headwise.viewer.text import plain_numbers

_ZOOM_CELLS = 256  # along each side of a zoomed map
_ZOOM_BATCH = 2**22  # how many weights are held at a time


def gather(
    layers: Layers, sources: Sources, entry: int, size: int, effects: Effects | None
) -> dict[str, Any]:
    """The data of a page of at most about `size` bytes, for one batch entry."""
    if not len(layers):
        raise ValueError("this survey has no layers to show; leave layers= out")
    calls = [layer._kept.entry(entry) for layer in layers]
    sequences: dict[Any, dict[str, Any]] = {}
    spans: dict[Any, dict[str, np.ndarray]] = {}  # most layers share theirs

    def sequence(layer: Layer, side: str, real: np.ndarray) -> int:
        key = side, real[entry].tobytes(), sources.ids(layer.name, side, real.shape) is None
        if key not in sequences:
            tokens = sources.describe(layer.name, side, real, entry)
            sequences[key] = {"side": side, "measured": _measured(effects, side, tokens), **tokens}
        return list(sequences).index(key)

    def span(call: Capture) -> int:
        start, stop = _key_spans(call)
        key = start.tobytes(), stop.tobytes()
        spans.setdefault(key, {"start": start, "stop": stop})
        return list(spans).index(key)

    described = []
    for layer, call in zip(layers, calls, strict=True):
        query_side, key_side = sources.sides(layer.name, layer.kind)
        described.append(
            {
                "title": title(layer),
                "name": layer.name,
                "kind": layer.kind,
                "stack": sources.stack(layer.name, layer.kind),
                "heads": layer.heads,
                "scores": {name: plain_numbers(x.numpy()) for name, x in layer.scores.items()},
                "labels": layer.labels,
                "effects": plain_numbers(effects.values[layer.index]) if effects else None,
                "queries": sequence(layer, query_side, layer._real_queries),
                "keys": sequence(layer, key_side, layer._real_keys),
                "spans": span(call),
            }
        )
    data = {
        "model": sources.model_name,
        "entry": entry,
        "batch": min(layer._kept.shape[0] for layer in layers),
        "effect": _describe(effects) if effects else None,
        "thresholds": scores.THRESHOLDS,
        "sequences": list(sequences.values()),
        "spans": list(spans.values()),
        "layers": described,
    }
    room = size - len(explorer.render(data).encode())
    plans = explorer.plan([call.shape[1:] for call in calls], room)
    for layer, call, plan, fields in zip(layers, calls, plans, described, strict=True):
        fields.update(_dense(call, plan.dense) if plan.dense else _pooled(layer, call, entry, plan))
    return data


def zoom(layer: Layer, head: int, entry: int, queries: range, keys: range) -> dict[str, Any]:
    """Part of a head's map, computed afresh: every weight, or pooled if there are too many.

    Gives each cell's largest weight and its mean over queries of the sum over keys; -1 is hidden.
    """
    call = layer._kept.entry(entry).head(head)
    _, _, n_q, n_k = call.shape
    for what, span, n in ("queries", queries, n_q), ("keys", keys, n_k):
        if not 0 <= span.start < span.stop <= n:
            raise ValueError(f"{what} {span.start} to {span.stop} are not a part of 0 to {n}")
    rows = _edges(len(queries), _ZOOM_CELLS) + queries.start
    columns = _edges(len(keys), len(keys) if len(queries) == 1 else _ZOOM_CELLS) + keys.start
    largest, total = np.zeros((2, len(rows) - 1, len(columns) - 1), np.float32)
    step = max(_ZOOM_BATCH // n_k, 1)
    for start in range(queries.start, queries.stop, step):
        chosen = np.arange(start, min(start + step, queries.stop))
        weights = to_numpy(call.weights(chosen))[0, 0, :, : keys.stop]
        cells = np.searchsorted(rows, chosen, side="right") - 1
        np.maximum.at(largest, cells, np.maximum.reduceat(weights, columns[:-1], axis=1))
        np.add.at(total, cells, np.add.reduceat(weights, columns[:-1], axis=1))
    hidden = _hidden(call, largest[None], rows, columns)[0]
    mean = total / np.diff(rows)[:, None]
    return {"max": np.where(hidden, -1, largest), "sum": np.where(hidden, -1, mean).astype("f4")}


def pair(layer: Layer, entry: int, query: int, key: int) -> np.ndarray:
    """Every head's weight from one query to one key; -1 is hidden."""
    call = layer._kept.entry(entry)
    _, _, n_q, n_k = call.shape
    for what, at, n in ("query", query, n_q), ("key", key, n_k):
        if not 0 <= at < n:
            raise ValueError(f"there is no {what} {at}; give 0 to {n - 1}")
    weights = to_numpy(call.weights([query]))[0, :, 0, key].astype(np.float32)
    seen = call.sees(np.array([query]), np.array([key]))[0, :, 0]
    return np.where((weights == 0) & ~seen, -1, weights)


def _describe(effects: Effects) -> dict[str, Any]:
    return {
        "description": effects.description,
        "subject": effects.subject,
        "helpingSign": effects.helping_sign,
        "baselines": effects.baselines,
        "estimated": effects.estimated,
    }


def _measured(effects: Effects | None, side: str, tokens: dict[str, Any]) -> int | None:
    """The one of these tokens at which the effects' metric is read, if any."""
    if effects is None or effects.position is None or tokens["unit"] != "token":
        return None
    measured_side, position = effects.position
    return position if side == measured_side else None


def _key_spans(call: Capture) -> tuple[np.ndarray, np.ndarray]:
    """For each query, a start and a stop outside which the mask hides every key."""
    _, _, n_q, n_k = call.shape
    terms = call.problem.terms
    starts = [np.broadcast_to(to_numpy(term.start).ravel(), n_q) for term in terms]
    stops = [np.broadcast_to(to_numpy(term.stop).ravel(), n_q) for term in terms]
    dtype = np.min_scalar_type(n_k)
    start = np.min(starts or [np.zeros(n_q)], axis=0)
    stop = np.max(stops or [np.full(n_q, n_k)], axis=0)
    return start.astype(dtype), stop.astype(dtype)


def _dense(call: Capture, dtype: str) -> dict[str, Any]:
    weights = to_numpy(call.weights())[0]
    rows, columns = (np.arange(n + 1) for n in call.shape[2:])
    return {"max": explorer.encode(weights, _hidden(call, weights, rows, columns), dtype)}


def _pooled(layer: Layer, call: Capture, entry: int, plan: explorer.Plan) -> dict[str, Any]:
    _, _, n_q, n_k = call.shape
    summary: Any = layer.summary
    kept_top = 0 if summary.top_keys is None else summary.top_keys.shape[-1]
    kept_grid = None if summary.grid_max is None else summary.grid_max.shape[-2:]
    if not (layer._has_every_row and kept_grid == plan.grid and kept_top >= plan.top_k):
        summary, entry = backends.summarize(call.problem, top_k=plan.top_k, grid=plan.grid), 0
    largest, total = to_numpy(summary.grid_max[entry]), to_numpy(summary.grid_sum[entry])
    rows, columns = _edges(n_q, plan.grid[0]), _edges(n_k, plan.grid[1])
    hidden = _hidden(call, largest, rows, columns)
    fields: dict[str, Any] = {
        "max": explorer.encode(largest, hidden, "uint8"),
        "sum": explorer.encode(total / np.diff(rows)[:, None], hidden, "uint8"),
    }
    if plan.top_k:
        top = (
            to_numpy(x[entry, ..., : plan.top_k]) for x in (summary.top_keys, summary.top_weights)
        )
        fields["top"] = explorer.encode_top(next(top), next(top), n_k)
    return fields


def _edges(n: int, cells: int) -> np.ndarray:
    """The first token of each cell, then n, where token i lies in cell i * cells // n."""
    cells = min(cells, n)
    return -(-np.arange(cells + 1) * n // cells)


def _hidden(
    call: Capture, largest: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """The cells whose zero is the mask's doing, as far as their lower left corner tells."""
    queries, keys = np.meshgrid(rows[1:] - 1, columns[:-1], indexing="ij")
    return (largest == 0) & ~call.sees(queries.ravel(), keys.ravel()).reshape(largest.shape)
