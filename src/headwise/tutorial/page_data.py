"""A trace as plain data for the page, which draws it and knows what made each number."""

from typing import Any

import numpy as np

from headwise.tutorial.render import query_path, questions
from headwise.tutorial.render.page_screen import PageScreen
from headwise.tutorial.steps import costs, formulas, hidden_keys, terms
from headwise.tutorial.steps.record import TraceRecord, metadata
from headwise.viewer import explain

# The page holds the start of each axis. These keep BERT's matrices whole, at about 13 MB.
MAX_TOKENS = 64
MAX_HEADS = 16
MAX_WIDTH = 768


def draw(
    record: TraceRecord, why: str | None = None, follow: str | None = None, head: int = 0
) -> str:
    """The page. It opens on the answer to `why`, or else on the query that it is to `follow`."""
    setting = record.setting
    arrays = _Arrays(record)
    defined = terms.by_step(record)
    steps = [_step(record, name, arrays) | {"terms": defined[name]} for name in record.steps]
    reasons = hidden_keys.reasons(record.steps["masked"].values, setting, record.done.call)
    arrays.hold("reason", reasons[(0,) * len(setting.lead)], record.steps["masked"].axes)
    arrays.hold("sum", record.first("weights").sum(-1, keepdims=True), ("heads", "n_q", "1"))

    answers = [_answer(record, topic) for topic in questions.QUESTIONS]
    followed = opening = None
    if follow is not None:
        followed = {"query": query_path.find_token(setting.x.labels, follow), "head": head}
        answers.append(_path(record, **followed))
        opening = "follow"
    if why is not None:
        opening = questions.choose(why)[0]

    notes = [*setting.notes]
    if setting.lead:
        notes.append("The first batch entry is drawn.")
    if any(np.shape(array["held"]) != array["shape"] for array in arrays.held.values()):
        notes.append(
            f"Abridged: the page holds the first {MAX_TOKENS} tokens, {MAX_HEADS} heads and "
            f"{MAX_WIDTH} columns. Every number was computed from the whole."
        )
    sides = {"queries": setting.x, "keys": setting.source}
    data = {
        "title": formulas.title(setting),
        "sizes": formulas.sizes(setting),
        "notes": notes,
        "checks": record.checks(),
        "costs": costs.describe(setting),
        "layer": _layer(record),
        **{
            role: {"labels": side.labels[:MAX_TOKENS], "unpadded": side.n - side.padding}
            for role, side in sides.items()
        },
        "arrays": arrays.held,
        "steps": steps,
        "answers": answers,
        "openingAnswer": opening,
        "followed": followed,
    }
    return explain.render(data)


class _Arrays:
    """The start of each array that the page draws."""

    def __init__(self, record: TraceRecord) -> None:
        self.record = record
        self.held: dict[str, dict[str, Any]] = {}

    def hold(self, name: str, values: np.ndarray, axes: tuple[str, ...]) -> str:
        axes = axes[-values.ndim :]
        corner = values[tuple(slice(self._limit(axis)) for axis in axes)]
        with np.errstate(over="ignore"):
            held = corner.astype(np.float32) if values.ndim > 1 else list(map(str, corner))
        self.held[name] = {"axes": axes, "shape": values.shape, "held": held}
        return name

    def _limit(self, axis: str) -> int:
        if axis in ("tokens", "n_q", "n_k"):
            return MAX_TOKENS
        if axis in ("heads", "kv_heads"):
            return MAX_HEADS
        size = self.record.head_size(axis)
        return MAX_WIDTH if size is None else min(MAX_WIDTH, MAX_HEADS * size)


def _step(record: TraceRecord, name: str, arrays: _Arrays) -> dict[str, Any]:
    """A step's words and inputs. Its values, and inputs that are no steps, go into `arrays`."""
    setting = record.setting
    _, axes, operation, inputs = record.done.steps[name]
    arrays.hold(name, record.first(name), axes)
    if operation == "project":
        part, w, bias = formulas.matrix_of(name, setting.p)
        inputs += (arrays.hold(f"W_{part}", w, (record.steps[inputs[0]].axes[-1], axes[-1])),)
        if bias is not None:
            inputs += (arrays.hold(f"b_{part}", bias[None], ("1", axes[-1])),)
    elif operation == "biased":
        with np.errstate(invalid="ignore"):
            inputs += (arrays.hold("bias", record.first(name) - record.first(inputs[0]), axes),)
    elif operation == "rotated" and setting.rope is not None:
        angles = np.unwrap(np.arctan2(setting.rope.sin, setting.rope.cos), axis=0)
        inputs += (arrays.hold("angle", angles, ("n_q", "pairs")),)
    elif name == "x" and setting.embeddings is not None:
        operation = "embed"
        parts = setting.embeddings.parts
        inputs = tuple(arrays.hold(part, rows, axes) for part, rows in parts.items())
    return metadata(record.steps[name]) | {"operation": operation, "inputs": inputs}


def _layer(record: TraceRecord) -> dict[str, Any]:
    setting, call = record.setting, record.done.call
    p, rope = setting.p, None
    if setting.rope is not None:
        first, second = (np.arange(p.d_head)[part].tolist() for part in setting.rope.pairs)
        # YaRN and LongRoPE multiply cos and sin by a constant.
        gain = np.hypot(setting.rope.cos[0, 0], setting.rope.sin[0, 0])
        rope = {"first": first, "second": second, "gain": gain}
    return {
        "heads": p.n_heads,
        "group": call.sizes.group,
        "d_k": p.d_head,
        "d_v": p.d_value,
        "scale": call.options.scale,
        "usualScale": formulas.is_usual_scale(call.options.scale, p.d_head),
        "softcap": call.options.softcap,
        "dropout": call.options.dropout,
        "sinks": call.options.sinks is not None,
        "rope": rope,
        "reasons": hidden_keys.REASONS,
        "pretrained": setting.origin is not None,
        "embeddingsNormed": setting.embeddings is not None and setting.embeddings.normed,
    }


@np.errstate(all="ignore")  # a NaN in the input belongs in the answer, not in a warning
def _answer(record: TraceRecord, topic: str) -> dict[str, Any]:
    question, screen = questions.QUESTIONS[topic], PageScreen()
    question.answer(screen, record)
    steps = [name for name in question.steps if name in record.steps] or ["x"]
    return {"topic": topic, "title": question.text, "steps": steps, "parts": screen.parts}


@np.errstate(all="ignore")
def _path(record: TraceRecord, query: int, head: int) -> dict[str, Any]:
    screen = PageScreen()
    query_path.show_path(screen, record, query, head)
    title, steps = query_path.title(record, query, head), list(record.steps)
    return {"topic": "follow", "title": title, "steps": steps, "parts": screen.parts}
