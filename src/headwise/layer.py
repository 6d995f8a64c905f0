"""The multi-head layer: project, split into heads, attend, merge the heads, project again."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from headwise import block
from headwise.core import torch_internals
from headwise.core.arrays import Array, ArrayT, as_floats, as_int, is_tensor
from headwise.core.blocks import Attention, Linear
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense
from headwise.core.sizes import MAX_HEAD_SIZE
from headwise.functional import AttentionOptions


def split_heads(x: ArrayT, n_heads: int, fold_batch: bool = False) -> ArrayT:
    """(..., n, h*d) -> (..., h, n, d). With `fold_batch`, (b, n, h*d) -> (b*h, n, d).

    >>> split_heads(np.zeros((2, 10, 32)), 4).shape
    (2, 4, 10, 8)
    """
    x = _with_axes("x", x, 2, "(..., tokens, width)")
    *lead, n, width = x.shape
    d = _divide("x's last axis", width, n_heads)
    heads = block.split_heads(x, n_heads)  # (..., h, n, d)
    if fold_batch and len(lead) > 1:
        raise ShapeError(f"x has shape {tuple(x.shape)}; fold_batch takes (batch, tokens, width)")
    return heads.reshape(lead[0] * n_heads, n, d) if fold_batch and lead else heads


def merge_heads(x: ArrayT, n_heads: int | None = None) -> ArrayT:
    """(..., h, n, d) -> (..., n, h*d). Pass `n_heads` for a folded (b*h, n, d)."""
    x = _with_axes("x", x, 3, "(..., heads, tokens, head size)")
    if n_heads is not None and x.ndim == 3:
        x = x.reshape(_divide("x's first axis", x.shape[0], n_heads), n_heads, *x.shape[1:])
    h = x.shape[-3]
    if n_heads is not None and h != n_heads:
        raise ShapeError(f"x {tuple(x.shape)} has {h} heads on axis -3, but n_heads is {n_heads}")
    return block.merge_heads(x)


def projection_shapes(
    d_model: int,
    n_heads: int,
    d_head: int | None = None,
    d_value: int | None = None,
    n_kv_heads: int | None = None,
    d_context: int | None = None,
    d_out: int | None = None,
) -> list[tuple[int, int]]:
    """The (in, out) shapes of w_q, w_k, w_v and w_o, with the defaults filled in."""

    def size(name: str, value: int | None, default: int) -> int:
        return default if value is None else as_int(name, value, 1)

    d_model, n_heads = as_int("d_model", d_model, 1), as_int("n_heads", n_heads, 1)
    if d_head is None:
        d_head = _divide("d_model", d_model, n_heads, ", or give d_head")
    d_head = as_int("d_head", d_head, 1)
    d_value, n_kv_heads = size("d_value", d_value, d_head), size("n_kv_heads", n_kv_heads, n_heads)
    d_context, d_out = size("d_context", d_context, d_model), size("d_out", d_out, d_model)
    if n_heads % n_kv_heads:
        raise ShapeError(f"n_heads ({n_heads}) must be a multiple of n_kv_heads ({n_kv_heads})")
    if max(d_head, d_value) > MAX_HEAD_SIZE:
        raise ShapeError(
            f"a head size of {max(d_head, d_value)} exceeds the limit of {MAX_HEAD_SIZE}; "
            "use more heads, or a smaller d_head or d_value"
        )
    return [
        (d_model, n_heads * d_head),
        (d_context, n_kv_heads * d_head),
        (d_context, n_kv_heads * d_value),
        (n_heads * d_value, d_out),
    ]


@dataclass(frozen=True, eq=False, repr=False)
class Projections:
    """The weights of one layer. Matrices are (in, out), so a projection is `x @ w + b`."""

    w_q: Array  # (d_model, n_heads * d_head)
    w_k: Array  # (d_context, n_kv_heads * d_head)
    w_v: Array  # (d_context, n_kv_heads * d_value)
    w_o: Array  # (n_heads * d_value, d_out)
    n_heads: int
    _: KW_ONLY
    b_q: Array | None = None
    b_k: Array | None = None
    b_v: Array | None = None
    b_o: Array | None = None

    def __post_init__(self) -> None:
        for part in "qkvo":
            self._take(part)
        _divide("w_q's second axis", self.w_q.shape[1], self.n_heads)
        hint = "Matrices are (in, out); for torch's Linear modules use Projections.from_linear"
        if self.w_k.shape[1] % self.d_head or self.n_heads % self.n_kv_heads:
            raise ShapeError(
                f"w_k has {self.w_k.shape[1]} columns, which do not make KV heads of size "
                f"{self.d_head} that {self.n_heads} query heads can share equally. {hint}"
            )
        _divide("w_v's second axis", self.w_v.shape[1], self.n_kv_heads)
        for name, rows, reason in [
            ("w_v", self.d_context, "as w_k has"),
            ("w_o", self.n_heads * self.d_value, "n_heads * d_value"),
        ]:
            if (found := len(getattr(self, name))) != rows:
                raise ShapeError(f"{name} has {found} rows but needs {rows}, {reason}. {hint}")

    def _take(self, part: str) -> None:
        w = as_floats(f"w_{part}", getattr(self, f"w_{part}"))
        if w.ndim != 2 or 0 in w.shape:
            raise ShapeError(f"w_{part} must be a matrix, (in, out); got shape {tuple(w.shape)}")
        object.__setattr__(self, f"w_{part}", w)
        if (b := getattr(self, f"b_{part}")) is not None:
            b = as_floats(f"b_{part}", b)
            if b.shape != w.shape[1:]:
                raise ShapeError(
                    f"b_{part} has shape {tuple(b.shape)} but w_{part} has {w.shape[1]} columns; "
                    "it needs one number per column"
                )
            object.__setattr__(self, f"b_{part}", b)

    @classmethod
    def random(
        cls,
        d_model: int,
        n_heads: int,
        d_head: int | None = None,
        d_value: int | None = None,
        n_kv_heads: int | None = None,
        d_context: int | None = None,
        d_out: int | None = None,
        seed: int = 0,
    ) -> Self:
        """Untrained float64 weights, scaled so that each projection keeps its input's variance."""
        shapes = projection_shapes(d_model, n_heads, d_head, d_value, n_kv_heads, d_context, d_out)
        for part, shape in zip("qkvo", shapes, strict=True):
            check_dense(f"w_{part}", shape, 8, DENSE_LIMIT, "Choose smaller sizes.")
        rng = np.random.default_rng(seed)
        w_q, w_k, w_v, w_o = (rng.normal(0, shape[0] ** -0.5, shape) for shape in shapes)
        return cls(w_q, w_k, w_v, w_o, n_heads)

    @classmethod
    def from_linear(cls, q: Any, k: Any, v: Any, o: Any, n_heads: int) -> Self:
        """Views of four torch Linear modules, which store (out, in). Gradients reach them.

        Moving or casting a module replaces its weights, after which these views are refused.
        """
        matrices = q.weight.T, k.weight.T, v.weight.T, o.weight.T
        return cls(*matrices, n_heads, b_q=q.bias, b_k=k.bias, b_v=v.bias, b_o=o.bias)

    @property
    def d_model(self) -> int:
        return self.w_q.shape[0]

    @property
    def d_head(self) -> int:
        return self.w_q.shape[1] // self.n_heads

    @property
    def n_kv_heads(self) -> int:
        return self.w_k.shape[1] // self.d_head

    @property
    def d_value(self) -> int:
        return self.w_v.shape[1] // self.n_kv_heads

    @property
    def d_context(self) -> int:
        return self.w_k.shape[0]

    @property
    def d_out(self) -> int:
        return self.w_o.shape[1]

    def __repr__(self) -> str:
        names = "d_model", "n_heads", "d_head", "d_value", "n_kv_heads", "d_context", "d_out"
        return f"Projections({', '.join(f'{name}={getattr(self, name)}' for name in names)})"


@overload
def multi_head_attention(
    x: ArrayT,
    p: Projections,
    context: ArrayT | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionOptions],
) -> ArrayT: ...
@overload
def multi_head_attention(
    x: ArrayT,
    p: Projections,
    context: ArrayT | None = None,
    *,
    return_lse: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[ArrayT, ArrayT]: ...
@overload
def multi_head_attention(
    x: ArrayLike,
    p: Projections,
    context: ArrayLike | None = None,
    *,
    return_lse: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any: ...
def multi_head_attention(
    x: Array, p: Projections, context: Array | None = None, **options: Any
) -> Any:
    """Self-attention over x, (..., n, d_model), or cross-attention from x to `context`.

    The weights are used in x's library and dtype. `options` are those of `attention`.

    >>> multi_head_attention(np.ones((2, 10, 32)), Projections.random(32, 4)).shape
    (2, 10, 32)
    """
    x, source = _checked_inputs(x, p, context)
    pairs = (p.w_q, p.b_q), (p.w_k, p.b_k), (p.w_v, p.b_v), (p.w_o, p.b_o)
    q, k, v, o = [Linear(w, b, transposed=True) for w, b in pairs]
    layer = Attention(q, k, v, o, p.n_heads, p.n_kv_heads)
    return block.attention_layer(layer, x, source, source, options)


def project_inputs(x: Array, p: Projections, context: Array | None) -> tuple[Array, Array, Array]:
    """q, k and v before they are split into heads."""
    x, source = _checked_inputs(x, p, context)
    return project(x, p.w_q, p.b_q), project(source, p.w_k, p.b_k), project(source, p.w_v, p.b_v)


def _checked_inputs(x: Array, p: Projections, context: Array | None) -> tuple[Array, Array]:
    """x, and what the keys and values are projected from."""
    if not isinstance(p, Projections):
        raise TypeError(f"p must be headwise.Projections, not {type(p).__name__}")
    if any(is_tensor(w) and torch_internals.is_stale_view(w) for w in (p.w_q, p.w_k, p.w_v, p.w_o)):
        raise ValueError(
            "p holds views of weights that have since been replaced, as when a module is moved "
            "or cast; make the Projections again"
        )
    x = _tokens("x", x, p.d_model, "w_q")
    if context is None:
        return x, _tokens("x", x, p.d_context, "w_k")
    return x, _tokens("context", context, p.d_context, "w_k")


def project(x: Array, w: Array, b: Array | None) -> Array:
    return block.project_in_library(x, Linear(w, b, transposed=True))


def _tokens(name: str, x: Array, width: int, matrix: str) -> Array:
    x = _with_axes(name, as_floats(name, x), 2, "(..., tokens, width)")
    if x.shape[-1] != width:
        raise ShapeError(
            f"{name} {tuple(x.shape)} has width {x.shape[-1]} on its last axis, but {matrix} takes "
            f"{width}; make the projections for this width"
        )
    return x


def _with_axes(name: str, x: Array, least: int, layout: str) -> Array:
    x = x if is_tensor(x) else np.asarray(x)
    if x.ndim < least:
        raise ShapeError(f"{name} must be {layout}, got shape {tuple(x.shape)}")
    return x


def _divide(what: str, size: int, n_heads: int, other_fix: str = "") -> int:
    if size % as_int("n_heads", n_heads, 1):
        raise ShapeError(
            f"{what} ({size}) is not divisible by the number of heads ({n_heads}); "
            f"choose a number of heads that divides it{other_fix}"
        )
    return size // n_heads
