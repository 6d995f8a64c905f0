"""A trace as plain data for the page, which draws it and knows what made each number."""

from typing import Any

import numpy as np

from headwise.tutorial.steps import costs, formulas, hidden_keys
from headwise.tutorial.steps.record import TraceRecord, metadata
from headwise.viewer import explain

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
        elif operation == "rotated":
            inputs += ("angle",)
        steps.append(metadata(step) | {"operation": operation, "inputs": inputs})

    call, rope = record.done.call, None
    if setting.rope is not None:
        cos, sin = setting.rope.cos, setting.rope.sin
        hold("angle", np.unwrap(np.arctan2(sin, cos), axis=0), ("n_q", "pairs"))
        pairs = [np.arange(p.d_head)[part].tolist() for part in setting.rope.pairs]
        # YaRN and LongRoPE multiply cos and sin by a constant.
        rope = {"first": pairs[0], "second": pairs[1], "gain": np.hypot(cos[0, 0], sin[0, 0])}
    reasons = hidden_keys.reasons(record.steps["masked"].values, setting, call)
    hold("reason", reasons[(0,) * len(setting.lead)], record.steps["masked"].axes)

    notes = [*setting.notes, *["The first batch entry is drawn."] * bool(setting.lead)]
    if any(np.shape(array["held"]) != array["shape"] for array in arrays.values()):
        notes.append(
            f"Abridged: the page holds the first {MAX_TOKENS} tokens, {MAX_HEADS} heads and "
            f"{MAX_WIDTH} columns. Every number was computed from the whole."
        )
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
            "rope": rope,
            "reasons": hidden_keys.REASONS,
            "pretrained": setting.origin is not None,
        },
        "queries": setting.x.labels[:MAX_TOKENS],
        "keys": setting.source.labels[:MAX_TOKENS],
        "arrays": arrays,
        "steps": steps,
    }
    return explain.render(data)


def _limit(record: TraceRecord, axis: str) -> int:
    if axis in ("tokens", "n_q", "n_k"):
        return MAX_TOKENS
    if axis in ("heads", "kv_heads"):
        return MAX_HEADS
    size = record.head_size(axis)
    return MAX_WIDTH if size is None else min(MAX_WIDTH, MAX_HEADS * size)
