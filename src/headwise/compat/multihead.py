"""torch.nn.MultiheadAttention on headwise's kernels."""

import sys
from functools import partial
from typing import Any

from headwise import block, hooks, masks
from headwise.autograd.weights import with_weights
from headwise.core import tracing
from headwise.core.arrays import in_storage
from headwise.core.blocks import Attention, Linear
from headwise.core.errors import ShapeError, needs_extra
from headwise.core.mask import as_mask
from headwise.functional import attention
from headwise.layer import split_heads

with needs_extra("torch"):
    import torch
    from torch import Tensor, nn
    from torch.nn import functional as F

    from headwise import dense

__all__ = ["MultiheadAttention"]


class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with the same arguments, parameters and `state_dict`.

    In both masks, True means blocked. A query that sees no key gets weights of 0, never NaN.
    `need_weights=True`, the default, asks for the n x n matrix and costs what it does in torch;
    give `need_weights=False` for the fused kernel.
    """

    __module__ = "headwise.compat"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        sizes = embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn, kdim, vdim
        super().__init__(*sizes, batch_first, device, dtype)
        self.register_forward_pre_hook(self._bar_fast_path)
        self._built_as_drop_in = True  # so `restore` leaves it

    @staticmethod
    def _bar_fast_path(module: nn.Module, inputs: Any) -> None:
        """TransformerEncoderLayer bypasses its attention module in eval, unless that has a hook."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        lengths = None
        if query.is_nested or key.is_nested or value.is_nested:
            masked = key_padding_mask is not None or attn_mask is not None
            if masked or not (self.batch_first and query is key is value):
                raise ValueError("a nested tensor needs self-attention, batch_first and no mask")
            layout, lengths = query.layout, [len(tokens) for tokens in query.unbind()]
            query = key = value = torch.nested.to_padded_tensor(query, 0.0)
            ends = torch.tensor(lengths, device=query.device)[:, None]
            key_padding_mask = torch.arange(query.shape[1], device=query.device) >= ends

        _check_inputs(self, query, key, value)
        batched, batch_axis = query.ndim == 3, 0 if self.batch_first else 1
        n_q, n_k = (x.shape[1 - batch_axis if batched else 0] for x in (query, key))
        scores = query.shape[batch_axis] if batched else 1, self.num_heads, n_q, n_k
        padding, pairs = shape_masks(key_padding_mask, attn_mask, scores, batched)
        if is_causal and pairs is None and (need_weights or padding is not None or _appends(self)):
            pairs = torch.ones(n_q, n_k, dtype=torch.bool, device=query.device).triu(1)
            is_causal = False
        rate, weights = self.dropout if self.training else 0.0, None

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            """Each is (batch, heads, tokens, head size)."""
            nonlocal weights
            k, v, *extended = _append_keys(self, k, v, padding, pairs)
            if need_weights:
                z, weights = _attend_densely(self, q, k, v, extended[0], extended[1], rate)
                return z
            options = attention_options(extended[0], extended[1], is_causal, rate)
            return hooks.wrap(self, attention)(q, k, v, **options)

        if not (batched and self.batch_first):
            query, key, value = _with_batch_first(query, key, value)
        if need_weights or _appends(self) or hooks.is_hooked(self):
            out = block.attention_layer(layer_of(self), query, key, value, {}, attend)
        else:
            options = attention_options(padding, pairs, is_causal, rate)
            out = block.attention_layer(layer_of(self), query, key, value, options)
        if batched and batch_axis:
            out = out.transpose(0, 1).contiguous()
        if lengths is not None:
            rows = [tokens[:n] for tokens, n in zip(out, lengths, strict=True)]
            out = torch.nested.as_nested_tensor(rows, layout=layout)
            if weights is not None and key_padding_mask is not None:
                weights = weights.masked_fill(key_padding_mask[:, None, :, None], 0)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return out if batched else out[0], weights


MultiheadAttention._bar_fast_path.__module__ = "headwise.compat"  # as pickles name it
_bar_fast_path = MultiheadAttention._bar_fast_path  # as older ones do


def _blank(original: type) -> Any:
    """Older pickles of a converted subclass name this."""
    return sys.modules["headwise"]._rebuild_converted(original, (("multihead",),))


def _appends(module: MultiheadAttention) -> bool:
    return module.bias_k is not None or module.add_zero_attn


def layer_of(module: nn.MultiheadAttention) -> Attention:
    """Each weight is read once, since reading one may run a parametrization."""
    packed, bias, out = module.in_proj_weight, module.in_proj_bias, module.out_proj
    width, heads = module.embed_dim, module.num_heads
    if packed is not None:
        q, k, v = Linear(packed, bias).split(width, width, width)
    else:
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        apart = module.q_proj_weight, module.k_proj_weight, module.v_proj_weight
        q, k, v = [Linear(apart[i], biases[i]) for i in range(3)]
    return Attention(q, k, v, Linear(out.weight, out.bias), heads, heads)


def _with_batch_first(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Inputs that were one tensor still are."""

    def moved(x: Tensor) -> Tensor:
        return x[None] if x.ndim == 2 else x.transpose(0, 1)

    new_query = moved(query)
    new_key = new_query if key is query else moved(key)
    return new_query, new_key, new_key if value is key else moved(value)


def _check_inputs(module: MultiheadAttention, query: Tensor, key: Tensor, value: Tensor) -> None:
    batch_axis = 0 if module.batch_first else 1
    widths = module.embed_dim, module.kdim, module.vdim
    if not (
        query.ndim in (2, 3)
        and query.ndim == key.ndim
        and key.shape[:-1] == value.shape[:-1]
        and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
        and (query.shape[-1], key.shape[-1], value.shape[-1]) == widths
    ):
        axes = "batch, {}" if module.batch_first else "{}, batch"
        raise ShapeError(
            f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)} "
            f"do not fit. With batch_first={module.batch_first}, they must be "
            f"({axes.format('n_q')}, {widths[0]}), ({axes.format('n_k')}, {widths[1]}) and "
            f"({axes.format('n_k')}, {widths[2]}), or all three without the batch axis"
        )


def shape_masks(
    padding: Tensor | None, pairs: Tensor | None, scores: tuple[int, ...], batched: bool
) -> tuple[Tensor | None, Tensor | None]:
    """key_padding_mask as (batch, 1, 1, n_k); attn_mask as ([batch, heads,] n_q, n_k)."""
    batch, heads, n_q, n_k = scores
    if padding is not None:
        _check_mask("key_padding_mask", padding, [(batch, n_k) if batched else (n_k,)])
        padding = padding.reshape(batch, 1, 1, n_k)
    if pairs is not None:
        _check_mask("attn_mask", pairs, [(n_q, n_k), (batch * heads, n_q, n_k)])
        pairs = pairs if pairs.ndim == 2 else pairs.unflatten(0, (batch, heads))
    return padding, pairs


def _check_mask(name: str, mask: Tensor, shapes: list[tuple[int, ...]]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool (True = blocked) or an additive float mask, not {mask.dtype}"
        )
    in_storage(mask)
    if not any(tuple(mask.shape) == shape for shape in shapes):
        wanted = " or ".join(map(str, shapes))
        raise ShapeError(f"{name} has shape {tuple(mask.shape)}; these inputs need {wanted}")


def _append_keys(
    module: MultiheadAttention, k: Tensor, v: Tensor, *given: Tensor | None
) -> tuple[Any, ...]:
    """add_bias_kv, then add_zero_attn, each add a key that no mask blocks."""
    n_k = k.shape[2]
    if module.bias_k is not None and module.bias_v is not None:
        k, v = (
            torch.cat([x, split_heads(extra.to(x), x.shape[1]).expand(x.shape[0], -1, -1, -1)], 2)
            for x, extra in ((k, module.bias_k), (v, module.bias_v))
        )
    if module.add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    added = k.shape[2] - n_k
    padded = [F.pad(mask, (0, added)) if added and mask is not None else mask for mask in given]
    return k, v, *padded


def attention_options(
    padding: Tensor | None, pairs: Tensor | None, is_causal: bool, rate: float
) -> dict[str, Any]:
    if is_causal and padding is None:  # torch, too, trusts the hint in just this case
        return {"mask": masks.causal(), "offset": 0, "dropout": rate}
    return {"dropout": rate, **_as_options(padding, pairs)}


def _as_options(padding: Tensor | None, pairs: Tensor | None) -> dict[str, Any]:
    """torch's two masks as `mask` and `bias`. Only two of floats have to be added up."""
    options: dict[str, Any] = {}
    if padding is not None:
        if padding.dtype != torch.bool and only_blocks(padding):
            padding = padding != 0
        if padding.dtype == torch.bool:
            options["mask"] = masks.padding(~padding[:, 0, 0])
        else:
            options["bias"] = padding
    if pairs is not None and pairs.dtype == torch.bool:
        options["mask"] = options["mask"] & as_mask(~pairs) if "mask" in options else ~pairs
    elif pairs is not None:
        options["bias"] = options["bias"] + pairs if "bias" in options else pairs
    return options


def only_blocks(mask: Tensor) -> bool:
    """Whether it is known to hold only 0 and -inf, as torch's layers make of a boolean mask."""
    readable = tracing.can_read(mask) and not mask.requires_grad
    return readable and bool(((mask == 0) | mask.isneginf()).all())


def _attend_densely(
    module: MultiheadAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    pairs: Tensor | None,
    rate: float,
) -> tuple[Tensor, Tensor]:
    """(out, weights). With dense weights, one product gives the output."""
    visible = bias = None
    for mask in padding, pairs:
        if mask is not None and mask.dtype == torch.bool:
            visible = ~mask if visible is None else visible & ~mask
        elif mask is not None:
            bias = mask if bias is None else bias + mask
    found, own = [], _as_options(padding, pairs)

    def run(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if hooks.changed_scores(options, own):
            result = with_weights(q, k, v, **options)
        else:
            scale, dropout = q.shape[-1] ** -0.5, partial(F.dropout, p=rate)
            result = dense.attention(q, k, v, scale, visible=visible, bias=bias, dropout=dropout)
        found.append(result.weights)
        return result.out

    out = hooks.wrap(module, run)(q, k, v, dropout=rate, **own)
    return out, found[-1]
