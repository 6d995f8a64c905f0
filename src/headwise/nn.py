"""The multi-head layer as a torch module, with a cache and a hook for RoPE."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from headwise import block, hooks
from headwise.cache import Contents, KVCache
from headwise.core import torch_internals, tracing
from headwise.core.arrays import in_storage
from headwise.core.blocks import Attention, Linear
from headwise.core.errors import ShapeError, needs_extra
from headwise.core.options import dropout_rate
from headwise.functional import attention
from headwise.layer import projection_shapes
from headwise.masks import Mask

with needs_extra("torch"):
    import torch
    from torch import Tensor

__all__ = ["MultiHeadAttention"]

# Arguments of torch's own module, and what takes their place here.
_TORCH_ARGUMENTS = {
    "attn_mask": "mask=, where True means visible, or bias= for floats",
    "key_padding_mask": "mask=masks.padding(~key_padding_mask)",
    "is_causal": "mask=masks.causal()",
    "need_weights": "headwise.survey to see the weights",
}


class MultiHeadAttention(torch.nn.Module):
    """Self-attention or cross-attention over (batch, tokens, width).

    Its parameters are those of four Linear modules: `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    >>> MultiHeadAttention(32, 4, d_out=16)(torch.ones(2, 10, 32)).shape
    torch.Size([2, 10, 16])

    Args:
        d_model: The width of x.
        n_heads: The number of query heads.
        d_head: The size of a query or key; d_model // n_heads by default.
        d_value: The size of a value; d_head by default.
        n_kv_heads: Fewer than n_heads gives grouped-query attention (GQA).
        d_context: The width of the context; d_model by default.
        d_out: The width of the output; d_model by default.
        bias: Whether the four projections add a bias.
        dropout: The probability of dropping a weight, in training.
        rotary: `rotary(q, k, positions) -> (q, k)`, run on the split heads before they are cached.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        d_head: int | None = None,
        d_value: int | None = None,
        n_kv_heads: int | None = None,
        d_context: int | None = None,
        d_out: int | None = None,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        rotary: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shapes = projection_shapes(d_model, n_heads, d_head, d_value, n_kv_heads, d_context, d_out)
        if rotary is not None and not callable(rotary):
            raise TypeError(f"rotary must be a function of (q, k, positions), not {rotary!r}")
        self.n_heads, self.n_kv_heads = int(n_heads), int(n_kv_heads or n_heads)
        (self.d_model, q_width), (self.d_context, _), _, (z_width, self.d_out) = shapes
        self.d_head, self.d_value = q_width // self.n_heads, z_width // self.n_heads
        self.dropout = dropout_rate(dropout)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            torch.nn.Linear(*shape, bias=bias, device=device, dtype=dtype) for shape in shapes
        )
        self.rotary = rotary

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        cache: KVCache | None = None,
        positions: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """(..., n_q, d_model) -> (..., n_q, d_out). `options` are those of `headwise.attention`.

        Args:
            context: (..., n_k, d_context), which gives the keys and values in place of x.
            cache: Takes x's keys and values at each call, or a context's at the first.
            positions: What `rotary` gets. By default (n_q,), counting on from the cache.
        """
        _refuse_other_conventions(context, options)
        held = Contents() if cache is None else self._open(cache)
        unbatched = all(t is None or _rank(t) == 2 for t in (x, context, *held.contexts[-1:]))
        options["dropout"] = options.get("dropout", self.dropout) if self.training else 0.0
        x, source = self._inputs(x, context, held)

        def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
            """Each is (batch, heads, tokens, size)."""
            nonlocal held
            if not held.contexts:
                q, k, v = self._rotated(q, k, v, held.length, positions)
            if cache is not None and not held.contexts:
                # A copy: a write through .data, or to an inference tensor, bumps no version.
                contexts = () if context is None else (context.detach().clone(),)
                held = held.extended(k, v, weakref.ref(self), contexts)
            if cache is not None:
                k, v = held.filled()
            return _unbatch(hooks.wrap(self, attention)(q, k, v, **options), unbatched)

        layer = Attention(*self._projections(x, source, options), self.n_heads, self.n_kv_heads)
        if cache is None and self.rotary is None and not (unbatched or hooks.is_hooked(self)):
            return block.attention_layer(layer, x, source, source, options)
        result = block.attention_layer(layer, x, source, source, options, attend)
        if cache is not None:
            cache._contents = held
        return result

    def extra_repr(self) -> str:
        names = "n_heads", "n_kv_heads", "d_head", "d_value", "dropout"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _open(self, cache: KVCache) -> Contents:
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must be a headwise.KVCache, not {type(cache).__name__}")
        held = cache._contents
        if held.layer is not None and held.layer() is not self:
            raise ValueError(
                "this cache belongs to another layer; each layer needs its own KVCache()"
            )
        return held

    def _projections(
        self, x: Tensor, source: Any, options: dict[str, Any]
    ) -> tuple[Any, Any, Any, Any]:
        """Their weights, unless calling one does more than a product: it is wrapped, or hooked."""
        modules = self.q_proj, self.k_proj, self.v_proj, self.o_proj
        if tracing.is_intercepting() or not _are_plain_linears(modules):
            return modules
        q, k, v, o = [Linear(module.weight, module.bias) for module in modules]
        if tracing.needs_grad(x, source, *q[:2], *k[:2], *v[:2], *o[:2], *options.values()):
            return modules  # which may have backward hooks
        return q, k, v, o

    def _inputs(
        self, x: Tensor, context: Tensor | None, held: Contents
    ) -> tuple[Tensor, Tensor | None]:
        """The batched input of q, and that of k and v unless they are cached."""
        batched = _batched("x", x, self.d_model)
        if held.contexts:
            _check_same_context(context, held.contexts)
            return batched, None
        if context is not None and held.length:
            raise ValueError("this cache holds x's own keys; the context needs a new KVCache()")
        if context is not None and self.rotary is not None:
            raise ValueError(
                "rotary gives queries and keys the same positions, which a context does not "
                "share; make the cross-attention layer without it"
            )
        if context is not None:
            source = _batched("context", context, self.d_context)
        else:
            source = _batched("x, with no context,", batched, self.d_context)
        return batched, source

    def _rotated(
        self, q: Tensor, k: Tensor, v: Tensor, n_cached: int, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.rotary is not None:
            if positions is None:
                positions = torch.arange(n_cached, n_cached + q.shape[-2], device=q.device)
            q, k = self.rotary(q, k, positions)
            q, k = q.to(v.dtype), k.to(v.dtype)  # float32 angles promote 16-bit heads
        return q, k, v


def _refuse_other_conventions(context: Any, options: dict[str, Any]) -> None:
    if isinstance(context, Mask):
        raise TypeError("the second argument is the context; pass a mask by keyword, as mask=")
    for name in options:
        if name in _TORCH_ARGUMENTS:
            raise TypeError(
                f"this layer takes no {name}; use {_TORCH_ARGUMENTS[name]}. "
                "headwise.compat.MultiheadAttention has torch's signature"
            )


def _rank(x: Any) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(
            f"this layer takes tensors, not {type(x).__name__}; "
            "for NumPy arrays use headwise.multi_head_attention"
        )
    return x.ndim


def _are_plain_linears(modules: Sequence[Any]) -> bool:
    if torch_internals.has_global_forward_hooks():
        return False
    if getattr(torch.nn.Linear.forward, "__globals__", None) is not vars(torch.nn.modules.linear):
        return False  # patched for the whole class
    for module in modules:
        if type(module) is not torch.nn.Linear or "forward" in vars(module):
            return False
        if torch_internals.has_forward_hooks(module):
            return False
    return True


def _unbatch(result: Any, unbatched: bool) -> Any:
    if not unbatched:
        return result
    return tuple(x[0] for x in result) if isinstance(result, tuple) else result[0]


def _batched(name: str, x: Tensor, width: int) -> Tensor:
    if _rank(x) < 2 or x.shape[-1] != width:
        raise ShapeError(
            f"{name} has shape {tuple(x.shape)}, but this layer takes (batch, tokens, {width}) "
            "there; d_model sets x's width, and d_context the context's"
        )
    return x if x.ndim > 2 else x[None]


def _check_same_context(context: Tensor | None, cached: tuple[Tensor, ...]) -> None:
    if context is None:
        return
    same = in_storage(context).new_zeros((), dtype=torch.bool)
    for known in cached:
        if (context.shape, context.dtype, context.device) != (
            known.shape,
            known.dtype,
            known.device,
        ):
            continue
        if tracing.can_read(context) and torch.equal(context, known):  # no temporaries
            return
        same = same | ((context == known) | (context.isnan() & known.isnan())).all()
    tracing.require(
        same,
        "this cache holds another context; a new context needs a new KVCache(), "
        "or leave context out to use the cached one",
    )


def __dir__() -> list[str]:
    return __all__
