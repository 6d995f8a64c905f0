"""A model's attention layer decomposed: its input, its four matrices, and the steps between.

Names only suggest which module is which. Each part is accepted because it gives the numbers that
the layer really passed to attention, and a layer that cannot be rebuilt so is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from headwise import reference
from headwise.core import problem
from headwise.core.arrays import is_tensor
from headwise.core.options import Options
from headwise.core.rope import Rope
from headwise.heads.models.modes import evaluating
from headwise.hooks import register
from headwise.layer import Projections, merge_heads, project, split_heads
from headwise.tutorial.steps.layer_inputs import Adjustment, Setting, Tokens, to_float64
from headwise.tutorial.steps.record import MODEL_TOLERANCE

_HIDING_BIAS = -1e30  # some models add their mask to a bias, as the lowest float32
_SEPARATE = {
    "q": ("q", "q_proj", "query", "q_lin", "q_attn", "wq", "query_proj"),
    "k": ("k", "k_proj", "key", "k_lin", "wk", "key_proj"),
    "v": ("v", "v_proj", "value", "v_lin", "wv", "value_proj"),
}


class _Linear(NamedTuple):
    """A linear module, or some of its columns, and what it was applied to."""

    x: np.ndarray
    w: np.ndarray
    b: np.ndarray | None

    def columns(self, which: np.ndarray) -> "_Linear":
        return _Linear(self.x, self.w[:, which], None if self.b is None else self.b[which])

    def heads(self, n_heads: int) -> np.ndarray:
        return split_heads(project(self.x, self.w, self.b), n_heads)

    def gives(self, heads: np.ndarray) -> bool:
        return self.w.shape[1] % len(heads) == 0 and is_close(self.heads(len(heads)), heads)


class _UnsupportedLayer(Exception):
    """The reason why a layer cannot be rebuilt."""


def extract(model: Any, inputs: dict[str, Any], name: str, module: Any) -> tuple[Setting, Any]:
    """The layer's setting, and the output that the model's own attention code gives."""
    try:
        seen = _Observer(model, module)
        seen.run(inputs)
        return _rebuild(seen), _own_output(model, inputs, seen.output_module)
    except _UnsupportedLayer as reason:
        raise ValueError(
            f"cannot trace {name} of {type(model).__name__}: {reason}. "
            "`headwise survey` can still show its weights"
        ) from None


class _Observer:
    """Records the first call of one attention module, and the linear modules around it."""

    def __init__(self, model: Any, module: Any) -> None:
        self.model, self.module = model, module
        self.names = {child: name.rpartition(".")[2] for name, child in module.named_modules()}
        self.linears: dict[str, _Linear] = {}  # those before attention, by name
        self.angles: Any = None
        self.heads: list[np.ndarray] = []  # q, k and v as attention got them
        self.options: dict[str, Any] = {}
        self.merged: Any = None
        self.output_module: Any = None

    def run(self, inputs: dict[str, Any]) -> None:
        with evaluating(self.model), register([self.module], self._attend), ExitStack() as hooks:
            on_entry = self.module.register_forward_pre_hook(self._enter, with_kwargs=True)
            hooks.enter_context(on_entry)
            for linear in self.model.modules():
                if isinstance(linear, torch.nn.Linear | Conv1D):
                    hooks.enter_context(linear.register_forward_pre_hook(self._project))
            self.model(**inputs)
        if not self.heads:
            raise _UnsupportedLayer("it is not called on a text input")
        if self.output_module is None:
            raise _UnsupportedLayer("its merged heads do not go directly into a linear projection")

    def _enter(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for given in *args, kwargs.get("position_embeddings"):
            if isinstance(given, tuple) and len(given) == 2 and all(map(is_tensor, given)):
                self.angles = self.angles or [to_float64(x).reshape(x.shape[-2:]) for x in given]

    def _project(self, linear: Any, args: tuple[Any, ...]) -> None:
        if not self.heads and linear in self.names:
            # Its first call is on the tokens. DeBERTa's second is on the position embeddings.
            self.linears.setdefault(self.names[linear], _linear_of(linear, args[0][0]))
        elif self.heads and self.output_module is None and torch.equal(args[0], self.merged):
            self.output_module = linear

    def _attend(self, proceed: Any, _: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
        out = proceed(q, k, v, **options)
        if not self.heads:
            self.heads, self.merged = [to_float64(x[0]) for x in (q, k, v)], merge_heads(out)
            floats = {n: x for n, x in options.items() if is_tensor(x) and x.is_floating_point()}
            self.options = options | {name: to_float64(x) for name, x in floats.items()}
        return out


def _own_output(model: Any, inputs: dict[str, Any], output_module: Any) -> np.ndarray:
    """A second pass, on the model's own attention code, with none of headwise in it."""
    outputs: list[np.ndarray] = []
    model.set_attn_implementation("eager")
    hook = output_module.register_forward_hook(lambda _, __, y: outputs.append(to_float64(y[0])))
    with torch.no_grad(), hook:
        model(**inputs)
    return outputs[0]


def _rebuild(seen: _Observer) -> Setting:
    given_q, given_k, given_v = seen.heads
    fitting = [(q, k, v) for q, k, v in _qkv_candidates(seen) if v.gives(given_v)]
    if not fitting:
        raise _UnsupportedLayer("its values do not come from one linear projection of its input")

    (q, k, v), options = fitting[0], dict(seen.options)
    own_q, own_k = q.heads(len(given_q)), k.heads(len(given_k))
    if own_q.shape != given_q.shape or own_k.shape != given_k.shape:
        raise _UnsupportedLayer("its queries or keys are not one linear projection of its input")
    for adjustments in _adjustments(seen, own_q.shape):
        new_q, new_k = own_q, own_k
        for change in adjustments:
            new_q, new_k = change.q(new_q), change.k(new_k)
        # Some models scale the queries, not the scores, which is equivalent.
        factor = np.vdot(given_q, new_q) / (np.vdot(new_q, new_q) or 1)
        factor = 1.0 if is_close(new_q, given_q) else factor
        if is_close(new_q * factor, given_q) and is_close(new_k, given_k):
            break
    else:
        raise _UnsupportedLayer("it changes its queries or keys beyond a per-head norm and RoPE")
    if factor != 1:
        options["scale"] = float(factor * (options.get("scale") or given_q.shape[-1] ** -0.5))
    bias = options.pop("bias", None)
    if (score_mod := options.pop("score_mod", None)) is not None:
        bias = _as_bias(score_mod, seen.heads, options.get("offset")) + (
            0 if bias is None else bias
        )
    if bias is not None and bias.any():  # T5's cross-attention has one of zeros
        options["bias"] = np.where(bias < _HIDING_BIAS, -np.inf, bias)

    o = _linear_of(seen.output_module, seen.merged[0])
    p = Projections(q.w, k.w, v.w, o.w, len(given_q), b_q=q.b, b_k=k.b, b_v=v.b, b_o=o.b)
    context = None if np.array_equal(q.x, k.x) else Tokens(k.x)
    return Setting(Tokens(q.x), p, context, options, adjustments)


def _as_bias(score_mod: Any, heads: list[np.ndarray], offset: Any) -> np.ndarray:
    """A position term, as MPNet's and DeBERTa's: what `score_mod` makes of scores of 0.

    One that does more than add fails the comparison with the layer's own output.
    """
    q, k, v = (np.zeros_like(x)[None] for x in heads)
    call = problem.build(q, k, v, Options(offset=offset, score_mod=score_mod))
    return reference.attention(call).masked[0]


def _qkv_candidates(seen: _Observer) -> Iterator[list[_Linear]]:
    """The ways in which the module's linear modules could be q, k and v."""
    separate = [
        next((seen.linears[name] for name in names if name in seen.linears), None)
        for names in _SEPARATE.values()
    ]
    if found := all(separate):
        yield [linear for linear in separate if linear]
    widths = [len(heads) * heads.shape[-1] for heads in seen.heads]
    for fused in [] if found else seen.linears.values():
        columns = np.arange(fused.w.shape[1])
        if len(columns) == sum(widths):
            yield [fused.columns(part) for part in np.split(columns, np.cumsum(widths)[:2])]
        if len(columns) == 3 * widths[0]:  # q, k and v of head 0, then those of head 1...
            by_head = columns.reshape(len(seen.heads[0]), 3, -1)
            yield [fused.columns(by_head[:, part].ravel()) for part in range(3)]


def _adjustments(seen: _Observer, shape: tuple[int, ...]) -> Iterator[tuple[Adjustment, ...]]:
    """What the module might do to its split queries and keys."""
    norms = [getattr(seen.module, name, None) for name in ("q_norm", "k_norm")]
    normed: tuple[Adjustment, ...] = ()
    if all(getattr(getattr(norm, "weight", None), "shape", None) == shape[-1:] for norm in norms):
        normed = (Adjustment("normed", *map(_applying, norms)),)
    # RoPE is tried first: it leaves a single token unchanged, yet should be shown for it too.
    for rope in _rope_variants(shape, *seen.angles) if seen.angles else ():
        yield (*normed, Adjustment("rotated", rope, rope))
    yield normed


def _rope_variants(shape: tuple[int, ...], cos: np.ndarray, sin: np.ndarray) -> Iterator[Rope]:
    """A model's tables hold each angle twice (by halves, or interleaved) or once."""
    (n, d), width = shape[-2:], cos.shape[1]
    halves, alternate, once = slice(width // 2), slice(0, width - 1, 2), slice(width)
    layouts = (halves, False), (halves, True), (alternate, True), (once, False), (once, True)
    for angles, interleaved in layouts:
        if len(cos) == n and 0 < 2 * cos[:, angles].shape[1] <= d:
            yield Rope(cos[:, angles], sin[:, angles], interleaved)


def _applying(norm: Any) -> Callable[[np.ndarray], np.ndarray]:
    return lambda heads: to_float64(norm(torch.tensor(heads, dtype=torch.float32)))


def _linear_of(linear: Any, x: Any) -> _Linear:
    w = linear.weight if isinstance(linear, Conv1D) else linear.weight.T
    bias = None if linear.bias is None else to_float64(linear.bias)
    return _Linear(to_float64(x), to_float64(w), bias)


def is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
    if ours.shape != theirs.shape:
        return False
    return bool(abs(ours - theirs).max() <= MODEL_TOLERANCE / 10 * abs(theirs).max())
