"""`headwise.explain`: one layer of attention, with every step kept."""

from dataclasses import replace
from typing import Any

import numpy as np

from headwise.core.arrays import Array, as_floats, is_tensor, to_numpy
from headwise.core.errors import DENSE_LIMIT, ShapeError
from headwise.core.problem import Options
from headwise.layer import Projections
from headwise.tutorial.steps import untrained
from headwise.tutorial.steps.layer_inputs import Setting, Tokens, refuse_too_large
from headwise.tutorial.trace import Trace

__all__ = ["explain"]

_PARAMETERS = [f"{kind}_{part}" for kind in "wb" for part in "qkvo"]


def explain(
    x: Array | str,
    p: Projections,
    context: Array | str | None = None,
    *,
    max_bytes: int = DENSE_LIMIT,
    **options: Any,
) -> Trace:
    """The steps of `multi_head_attention(x, p, context, **options)`, in float64.

    Print the trace, or leave it as the last line of a notebook cell.

    >>> trace = explain("the cat chased a mouse", Projections.random(6, 2))
    >>> trace["weights"].axes, trace["weights"].shape
    (('heads', 'n_q', 'n_k'), (2, 5, 5))

    Args:
        x: (..., n_q, d_model), or a text, whose words get seeded random vectors.
        context: The same, for cross-attention.
        max_bytes: A trace that would take more is refused before it is computed.
    """
    if not isinstance(p, Projections):
        raise TypeError(f"p must be headwise.Projections, not {type(p).__name__}")
    if unknown := sorted(set(options) - {*Options._fields, "backend"}):
        raise TypeError(f"explain takes no {unknown[0]}; its options are {Options._fields}")
    given = {"x": x} if context is None else {"x": x, "context": context}
    texts = {name: untrained.words_of(name, v) for name, v in given.items() if isinstance(v, str)}
    arrays = {name: _vectors(name, v) for name, v in given.items() if name not in texts}
    lead = _common_lead(arrays)
    counts = [len(texts[name]) if name in texts else arrays[name].shape[-2] for name in given]
    widest = max(*p.w_q.shape, *p.w_o.shape, p.d_context)
    refuse_too_large(lead, p.n_heads, counts[0], counts[-1], widest, max_bytes)

    known, sides = untrained.vocabulary(*texts.values()), []
    for name, width in zip(given, (p.d_model, p.d_context), strict=False):
        if name in texts:
            side = untrained.embed([known[word] for word in texts[name]], width, 0, texts[name])
        else:
            side = Tokens(_float64(arrays[name]))
        shape = (*lead, *side.vectors.shape[-2:])
        sides.append(side._replace(vectors=np.broadcast_to(side.vectors, shape)))
    notes = ("The words' vectors are untrained: random, from a fixed seed.",) if texts else ()
    options = {name: to_numpy(v) if is_tensor(v) else v for name, v in options.items()}
    source = None if context is None else sides[1]
    return Trace(Setting(sides[0], _on_host(p), source, options, notes=notes))


def _vectors(name: str, given: Array) -> Array:
    x = as_floats(name, given)
    if x.ndim < 2 or 0 in x.shape:
        raise ShapeError(
            f"{name} has shape {tuple(x.shape)}; give (..., tokens, width), with a token or more"
        )
    return x


def _common_lead(arrays: dict[str, Array]) -> tuple[int, ...]:
    leads = {name: tuple(x.shape[:-2]) for name, x in arrays.items()}
    try:
        return np.broadcast_shapes(*leads.values())
    except ValueError:
        raise ShapeError(f"the batch axes must be equal, or 1, but they are {leads}") from None


def _float64(x: Array) -> np.ndarray:
    """A copy, so that the trace stays true when its inputs are trained on."""
    return np.array(to_numpy(x), np.float64)


def _on_host(p: Projections) -> Projections:
    given = {name: getattr(p, name) for name in _PARAMETERS}
    copies: dict[str, Any] = {name: _float64(w) for name, w in given.items() if w is not None}
    return replace(p, **copies)
