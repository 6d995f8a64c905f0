"""`headwise.explain`: one layer of attention, with every step kept."""

from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from headwise.core.arrays import Array, as_floats, is_tensor, to_numpy
from headwise.core.errors import DENSE_LIMIT, ShapeError
from headwise.core.options import Options
from headwise.functional import AttentionOptions
from headwise.layer import Projections
from headwise.tutorial.steps import untrained
from headwise.tutorial.steps.layer_inputs import Setting, Tokens, refuse_too_large, to_float64
from headwise.tutorial.trace import Trace

__all__ = ["explain"]

_PARAMETERS = [f"{kind}_{part}" for kind in "wb" for part in "qkvo"]


def explain(
    x: Array | str,
    p: Projections,
    context: Array | str | None = None,
    *,
    max_bytes: int = DENSE_LIMIT,
    **options: Unpack[AttentionOptions],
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
        raise TypeError(f"p must be a headwise.Projections, got {type(p).__name__}")
    if options.get("score_mod") is not None:
        raise NotImplementedError("explain has no step for score_mod; see it with headwise.weights")
    if unknown := sorted(set(options) - {*Options._fields, "backend"}):
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {Options._fields}")
    given = {"x": x} if context is None else {"x": x, "context": context}
    texts = {name: untrained.words_of(name, v) for name, v in given.items() if isinstance(v, str)}
    arrays = {name: _vectors(name, v) for name, v in given.items() if name not in texts}
    leads = {name: tuple(array.shape[:-2]) for name, array in arrays.items()}
    try:
        lead = np.broadcast_shapes(*leads.values())
    except ValueError:
        raise ShapeError(f"the batch axes of x and context must broadcast, got {leads}") from None
    counts = [len(texts[name]) if name in texts else arrays[name].shape[-2] for name in given]
    widest = max(*p.w_q.shape, *p.w_o.shape, p.d_context)
    refuse_too_large(lead, p.n_heads, counts[0], counts[-1], widest, max_bytes)

    known, sides = untrained.vocabulary(*texts.values()), []
    for name, width in zip(given, (p.d_model, p.d_context), strict=False):
        if name in texts:
            side = untrained.embed([known[word] for word in texts[name]], width, 0, texts[name])
        else:
            side = Tokens(to_float64(arrays[name]))
        sides.append(side.broadcast(lead))
    notes = ("The words' vectors are untrained: random, from a fixed seed.",) if texts else ()
    in_numpy = {name: to_numpy(v) if is_tensor(v) else v for name, v in options.items()}
    source = None if context is None else sides[1]
    present = [name for name in _PARAMETERS if getattr(p, name) is not None]
    weights: dict[str, Any] = {name: to_float64(getattr(p, name)) for name in present}
    return Trace(Setting(sides[0], replace(p, **weights), source, in_numpy, notes=notes))


def _vectors(name: str, given: Array) -> Array:
    x = as_floats(name, given)
    if x.ndim < 2 or 0 in x.shape:
        raise ShapeError(f"{name} must be a non-empty (..., tokens, width), got {tuple(x.shape)}")
    return x
