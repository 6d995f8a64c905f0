"""What the adapters share: one attention call with a position term, giving the model's results."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headwise import dense, functional, hooks, masks
from headwise.autograd import onnx
from headwise.autograd import weights as autograd_weights
from headwise.core import tracing
from headwise.takeover import holds, routing, subclasses


class PositionTerm(Protocol):
    """What a model adds to its scaled scores."""

    def score_mod(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any: ...

    def dense(self, n_q: int, n_k: int) -> Tensor: ...


class Padding(NamedTuple):
    """Travels from an encoder to its layers in place of the model's n x n mask."""

    real: Tensor  # (batch, tokens), boolean
    hides_queries: bool  # whether a padded query sees no key. If not, no text may be empty


def attention_modules(encoder: Any) -> list[Any]:
    blocks = [getattr(layer, "attention", None) for layer in encoder.layer]
    return [getattr(block, "self", None) or getattr(block, "attn", None) for block in blocks]


def holding_adapters(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For an encoder. Only adapters can read what it passes on, so they stay for the pass."""

    @wraps(forward)
    def holding(encoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if tracing.is_dynamo_tracing():
            return forward(encoder, *args, **kwargs)
        converter = subclasses.converters["adapter"]
        with ExitStack() as undo:
            with holds.lock:
                for module in filter(
                    converter.is_converted, [encoder, *attention_modules(encoder)]
                ):
                    holds.hold(undo, converter, module)
            return forward(encoder, *args, **kwargs)

    return holding


def distances(n_q: int, n_k: int, device: torch.device) -> Tensor:
    """0 to n_q - 1, then -n_k to -1, so that `q_idx - kv_idx` as an index finds itself."""
    return torch.cat([torch.arange(n_q, device=device), torch.arange(-n_k, 0, device=device)])


def pair_distances(n_q: int, n_k: int, device: torch.device) -> Tensor:
    """`q_idx - kv_idx` as (n_q, n_k)."""
    return torch.arange(n_q, device=device)[:, None] - torch.arange(n_k, device=device)


def attend(
    module: nn.Module,
    qkv: tuple[Tensor, ...],
    scale: float,
    term: PositionTerm | None,
    visible: Padding | Tensor | None,
    with_weights: bool,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """(batch, heads, tokens, size) in; (batch, n_q, heads * size) and perhaps the weights out."""
    hooked = hooks.is_hooked(module)
    reason = routing.why_torch(*qkv, needed=hooked)
    run = partial(_attend, module, qkv, scale, term, visible, bias)
    if with_weights and not (reason or hooked):
        reason = "output_attentions=True asks for the n x n weights"
    ours = partial(run, with_weights or onnx.is_exporting())
    call = type(module).__name__, qkv[0], qkv[1].shape[2], "" if visible is None else "given"
    z, weights = routing.either(ours, partial(run, True), reason, call, module if hooked else None)
    return z.transpose(1, 2).flatten(2), weights if with_weights else None


def _attend(
    module: nn.Module,
    qkv: tuple[Tensor, ...],
    scale: float,
    term: PositionTerm | None,
    visible: Padding | Tensor | None,
    bias: Tensor | None,
    densely: bool,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = qkv
    dropout: Any = module.dropout
    rate = getattr(dropout, "p", 0.0) if dropout.training else 0.0
    mask, blind = _lower(visible, len(q))
    options: dict[str, Any] = {"mask": mask, "offset": 0, "scale": scale, "dropout": rate}
    if term is not None and runs_score_mod(q) and not densely:
        options["score_mod"] = term.score_mod
    elif term is not None:
        by_position = term.dense(q.shape[2], k.shape[2])
        bias = by_position if bias is None else by_position + bias
    weights = []

    def by_kernel(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        z = functional.attention(q, k, v, **options)
        # These models hide keys with a finite number, so a query that sees none averages them all.
        # That matters: the question-answering heads have padded positions in their loss.
        return z if blind is None else torch.where(blind, v.mean(2, keepdim=True).to(z.dtype), z)

    def by_weights(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Tensor:
        if hooks.changed_scores(given, options):
            weights.append(autograd_weights.with_weights(q, k, v, **given).weights)
            if blind is not None:
                weights[-1] = weights[-1].masked_fill(blind, 1 / k.shape[2])
            return weights[-1] @ v
        result = dense.attention(
            q,
            k,
            v,
            scale,
            visible=None if visible is None else _pairs(visible),
            finite_mask=True,
            bias=bias,
            dropout=partial(F.dropout, p=rate),
        )
        weights.append(result.weights)
        return result.out

    z = hooks.wrap(module, by_weights if densely else by_kernel)(q, k, v, bias=bias, **options)
    return z, weights[-1] if densely else None


def runs_score_mod(x: Tensor) -> bool:
    """Triton's kernels take the term as a dense bias instead."""
    return x.is_cpu


def _lower(visible: Padding | Tensor | None, batch: int) -> tuple[Any, Tensor | None]:
    """The kernel's mask, and which queries see no key, unless it is known that all see one."""
    if visible is None:
        return None, None
    mask: Any
    if isinstance(visible, Padding):
        real = visible.real.expand(batch, -1)
        if tracing.can_read(real) and real.all():
            return None, None
        if not visible.hides_queries:
            return masks.padding(real), None
        mask, blind = masks.padding(real) & masks.documents(real.long()), ~real[:, None, :, None]
    else:
        mask = visible[(None,) * (4 - visible.ndim)]
        blind = ~mask.any(-1, keepdim=True)
    return mask, None if tracing.can_read(blind) and not blind.any() else blind


def _pairs(visible: Padding | Tensor) -> Tensor:
    if not isinstance(visible, Padding):
        return visible
    keys = visible.real[:, None, None]
    return keys & keys.transpose(2, 3) if visible.hides_queries else keys
