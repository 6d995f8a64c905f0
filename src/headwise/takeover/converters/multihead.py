"""Gives each nn.MultiheadAttention the drop-in's forward."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from headwise import hooks
from headwise.compat.multihead import MultiheadAttention
from headwise.core import torch_internals
from headwise.takeover import routing, subclasses
from headwise.takeover.converters.base import Converter


def attends(module: nn.Module) -> bool:
    """Whether it is the drop-in, or becomes one."""
    if not isinstance(module, nn.MultiheadAttention):
        return False
    return isinstance(module, MultiheadAttention) or not _has_own_forward(module)


def _has_own_forward(module: nn.Module) -> bool:
    own = subclasses.original_class(module).forward
    return own is not nn.MultiheadAttention.forward or "forward" in vars(module)


def _nest_again(model: nn.Module, attention: nn.Module) -> None:
    """Older pickles have lost what the constructor of the module's encoder decided."""
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and attention in encoder.modules():
            layer: Any = encoder.layers[0]
            with warnings.catch_warnings(action="ignore"):
                new = nn.TransformerEncoder(layer, 0, None, encoder.enable_nested_tensor)
            encoder.use_nested_tensor = new.use_nested_tensor


class _Routed(MultiheadAttention):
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
        given = query, key, value, key_padding_mask, need_weights, attn_mask
        arguments = self, *given, average_attn_weights, is_causal
        ours = partial(MultiheadAttention.forward, *arguments)
        theirs = partial(nn.MultiheadAttention.forward, *arguments)
        hooked, reason = hooks.is_hooked(self), None
        if not (query.is_nested and query.is_cpu):  # which the drop-in pads
            settings: Any = {"head_size": self.head_dim, "versus_sdpa": True, "needed": hooked}
            reason = routing.why_torch(*given, **settings)
        if need_weights and not (reason or hooked):  # the drop-in's are torch's, without its NaN
            theirs, reason = ours, routing.WEIGHTS
        keys = routing.length(key, 1 if self.batch_first and key.ndim == 3 else 0)
        mask = "" if key_padding_mask is None and attn_mask is None else "given"
        call = "MultiheadAttention", query, keys, mask
        return routing.either(ours, theirs, reason, call, self if hooked else None)


class _Multihead(Converter):
    name = "multihead"

    def find(self, model: nn.Module) -> Iterator[nn.Module]:
        for name, module in model.named_modules():
            if not isinstance(module, nn.MultiheadAttention):
                continue
            if not attends(module):
                warnings.warn(
                    f"headwise leaves {name or 'the model'} ({type(module).__name__}) as it is, "
                    "because it has a forward of its own",
                    stacklevel=4,
                )
            elif not issubclass(subclasses.original_class(module), MultiheadAttention):
                yield module

    def mixin(self, base: Any, *details: Any) -> type:
        return _Routed

    def convert(self, target: nn.Module) -> None:
        super().convert(target)
        target.register_forward_pre_hook(MultiheadAttention._bar_fast_path)

    def revert(self, target: nn.Module) -> None:
        torch_internals.remove_forward_hook(target, MultiheadAttention._bar_fast_path)
        super().revert(target)

    def restore(self, model: nn.Module) -> None:
        super().restore(model)
        for module in model.modules():  # in older pickles, a converted module is the drop-in itself
            is_drop_in = subclasses.original_class(module) is MultiheadAttention
            if is_drop_in and "_built_as_drop_in" not in vars(module):
                subclasses.set_class(module, nn.MultiheadAttention)
                self.revert(module)
                _nest_again(model, module)


class _Encoders(Converter):
    """An encoder that nests a padded batch drops its mask, which a watcher needs."""

    name, unpad = "encoder", ()

    def find(self, model: nn.Module) -> list[nn.Module]:
        encoders = [x for x in model.modules() if isinstance(x, nn.TransformerEncoder)]
        return [x for x in encoders if any(map(attends, x.modules()))]

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        def remember(encoder: nn.Module, nests: bool) -> None:
            vars(encoder)["use_nested_tensor"] = nests

        return {"use_nested_tensor": property(lambda encoder: False, remember)}


CONVERTER, ENCODERS = _Multihead(), _Encoders()
