"""A trace as plain data for the page, which draws it and knows what made each number."""

from typing import Any

import numpy as np

from headwise.core.rope import Rope
from headwise.tutorial.steps import costs, formulas
from headwise.tutorial.steps.record import TraceRecord, metadata
from headwise.viewer import page

PARTS = "explain.html", "explain.css", "explain_sources.js", "explain_matrix.js", "explain.js"
# The page holds the start of each axis. These keep BERT's matrices whole, at about 13 MB.
MAX_TOKENS = 64
MAX_HEADS = 16
MAX_WIDTH = 768


def draw(record: TraceRecord) -> str:
    setting, p = record.setting, record.setting.p
    arrays: dict[str, dict[str, Any]] = {}
    steps = []

    def hold(name: str, values: np.ndarray, axes: tuple[str, ...]) -> None:
        axes = axes[-values.ndim :]
        corner = values[tuple(slice(_limit(record, axis)) for axis in axes)]
        with np.errstate(over="ignore"):
            held = corner.astype(np.float32) if values.ndim > 1 else list(map(str, corner))
        arrays[name] = {"axes": axes, "shape": values.shape, "held": held}

    for name, step in record.steps.items():
        _, axes, operation, inputs = record.done.steps[name]
        hold(name, record.first(name), axes)
        if operation == "project":
            part, w, bias = formulas.matrix_of(name, p)
            hold(f"W_{part}", w, (record.steps[inputs[0]].axes[-1], axes[-1]))
            inputs += (f"W_{part}",)
            if bias is not None:
                hold(f"b_{part}", bias[None], ("1", axes[-1]))
                inputs += (f"b_{part}",)
        elif operation == "biased":
            with np.errstate(invalid="ignore"):
                hold("bias", record.first(name) - record.first(inputs[0]), axes)
            inputs += ("bias",)
        steps.append(metadata(step) | {"operation": operation, "inputs": inputs})

    partner = np.arange(p.d_head)
    for rope in (change.q for change in setting.adjustments if isinstance(change.q, Rope)):
        # The page writes RoPE per feature: x * cos + x[partner] * sin.
        first, second = rope.pairs
        cos, sin = np.ones((setting.x.n, p.d_head)), np.zeros((setting.x.n, p.d_head))
        cos[:, first] = cos[:, second] = rope.cos
        sin[:, first], sin[:, second] = -rope.sin, rope.sin
        partner[first], partner[second] = partner[second].copy(), partner[first].copy()
        hold("cos", cos, ("n_q", "d_k"))
        hold("sin", sin, ("n_q", "d_k"))

    notes = [*setting.notes, *["The first batch entry is drawn."] * bool(setting.lead)]
    if any(np.shape(array["held"]) != array["shape"] for array in arrays.values()):
        notes.append(
            f"Abridged: the page holds the first {MAX_TOKENS} tokens, {MAX_HEADS} heads and "
            f"{MAX_WIDTH} columns. Every number was computed from the whole."
        )
    call = record.done.call
    data = {
        "title": formulas.title(setting),
        "sizes": formulas.sizes(setting),
        "notes": notes,
        "checks": record.checks(),
        "costs": costs.describe(setting),
        "layer": {
            "heads": p.n_heads,
            "group": call.sizes.group,
            "d_k": p.d_head,
            "d_v": p.d_value,
            "scale": call.options.scale,
            "softcap": call.options.softcap,
            "dropout": call.options.dropout,
            "sinks": call.options.sinks is not None,
            "partner": partner.tolist(),
        },
        "queries": setting.x.labels[:MAX_TOKENS],
        "keys": setting.source.labels[:MAX_TOKENS],
        "arrays": arrays,
        "steps": steps,
    }
    return page.render(formulas.title(setting), PARTS, data)


def _limit(record: TraceRecord, axis: str) -> int:
    if axis in ("tokens", "n_q", "n_k"):
        return MAX_TOKENS
    if axis in ("heads", "kv_heads"):
        return MAX_HEADS
    size = record.head_size(axis)
    return MAX_WIDTH if size is None else min(MAX_WIDTH, MAX_HEADS * size)
