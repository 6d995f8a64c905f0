"""Gives whole blocks their plans, and the modules round them what keeps up with those."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from headwise import block
from headwise.backends import host
from headwise.core import torch_internals
from headwise.core.blocks import Linear
from headwise.core.errors import Unsupported
from headwise.takeover import routing, subclasses
from headwise.takeover.blocks import code, forward, padding, reading
from headwise.takeover.blocks.families import FAMILIES
from headwise.takeover.converters import backend
from headwise.takeover.converters.base import Converter

_CACHE_NAMES = "cache", "past_key_values", "layer_past"
# Outside their blocks, these models treat each position on its own.
_LISTED_MODELS = {file for family in FAMILIES for file, _ in family.blocks()}
# A decoder's classifier finds its token by the ids, and may well choose a padded one.
_ENCODERS = {
    file
    for family in FAMILIES
    if family.model in ("bert", "distilbert", "mpnet", "modernbert")
    for file, _ in family.blocks()
}
_AFTER_POOLING = "Normalize", "Dense"


class _Blocks(Converter):
    name, needed_by_hooks = "block", False

    def find(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if reading.family_of(module)]

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        return _overriding(base, "forward", forward.run)

    def revert(self, target: nn.Module) -> None:
        forward.forget(target)
        super().revert(target)


class _ZeroPadding(_Blocks):
    """unpad=True."""

    name, unpad = "unpad", (True,)

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        return {padding.ALWAYS_ZERO: True}


class _PaddingDroppers(Converter):
    """unpad=None. While these run, their blocks skip the padding."""

    name, needed_by_hooks, unpad = "drops_padding", False, (None,)

    def find(self, model: nn.Module) -> Iterator[nn.Module]:
        for module in model.modules():
            kind = subclasses.original_class(module)
            is_classifier = kind.__name__.endswith("ForSequenceClassification")
            if (is_classifier and kind.__module__ in _ENCODERS) or _pools_under_mask(module):
                yield module

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        if hasattr(base, "encode"):
            return _overriding(base, "encode", _encode)
        return _overriding(base, "forward", _classify)


class _OutputProjections(Converter):
    """A small model has a fifth of its weights there."""

    name, needed_by_hooks = "output_projection", False

    def find(self, model: nn.Module) -> Iterator[nn.Module]:
        for module in model.modules():
            for name in "lm_head", "proj_out":
                child = dict(module.named_children()).get(name)
                if child is None or subclasses.original_class(child) is not nn.Linear:
                    continue
                if any(map(reading.family_of, module.modules())):
                    yield child

    def mixin(self, base: Any, *details: Any) -> type:
        return subclasses.equal_to_original(base, (), _overriding(base, "forward", _project))


class _Caches(Converter):
    """An attention module that runs outside a whole block also appends to its cache in place."""

    name, needed_by_hooks = "cache", False

    def find(self, model: nn.Module) -> Iterator[nn.Module]:
        for module in model.modules():
            if backend.calls_interface(module) and type(vars(module).get("layer_idx")) is int:
                decodes = getattr(module, "is_causal", False) or getattr(
                    module, "is_decoder", False
                )
                if decodes and _cache_parameter(subclasses.original_class(module)):
                    yield module

    def mixin(self, base: Any, *details: Any) -> dict[str, Any]:
        from headwise.takeover.transformers import caches

        def attend(own: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch_internals.is_intercepting():
                name, place = _cache_parameter(base)
                cache = args[place] if place < len(args) else kwargs.get(name)
                if cache is not None and _is_on_cpu(args, kwargs):
                    caches.convert(cache, module.layer_idx)
            return own(module, *args, **kwargs)

        return _overriding(base, "forward", attend)


def _overriding(base: Any, name: str, run: Callable[..., Any]) -> dict[str, Any]:
    """The method is looked up at each call, so a later patch of the class takes effect."""

    @wraps(getattr(base, name))
    def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return run(getattr(base, name), module, *args, **kwargs)

    return {name: method}


def _project(own: Callable[..., Tensor], module: Any, /, input: Tensor) -> Tensor:
    if torch_internals.is_intercepting() or torch_internals.is_parametrized(module):
        return own(module, input)
    is_plain = code.is_unpatched(own) and code.is_unpatched(nn.functional.linear)
    linears = (Linear(module.weight, module.bias),)
    if is_plain and block.may_use_kernels(input, linears) and not routing.why_unwanted():
        with suppress(Unsupported):
            return block.project_on_kernels(host.read_weights(linears), input)[0]
    return own(module, input)


def _classify(own: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    names = "output_hidden_states", "output_attentions"
    if torch_internals.is_intercepting() or len(args) > 2 or not _pools_as_built(model):
        return own(model, *args, **kwargs)
    if any(kwargs.get(name) or getattr(model.config, name, False) for name in names):
        return own(model, *args, **kwargs)
    with padding.dropped_by(model):
        return own(model, *args, **kwargs)


def _pools_as_built(model: Any) -> bool:
    """The first token is picked by a head or a pooler of the model's own file, or by `forward`."""
    kind = subclasses.original_class(model)
    head = kind.__name__.replace("ForSequenceClassification", "ClassificationHead")
    if hasattr(sys.modules[kind.__module__], head):
        pooler, ending = model.classifier, head
    elif (pooler := getattr(model.base_model, "pooler", None)) is None:
        return True
    else:
        ending = "Pooler"
    return type(pooler).__module__ == kind.__module__ and type(pooler).__name__.endswith(ending)


def _encode(own: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    wanted = kwargs.get("output_value", "sentence_embedding")
    if wanted != "sentence_embedding" or len(args) > 1 or not _pools_under_mask(model):
        return own(model, *args, **kwargs)
    with padding.dropped_by(model):
        return own(model, *args, **kwargs)


def _pools_under_mask(module: nn.Module) -> bool:
    if _name_in_sentence_transformers(module) != "SentenceTransformer":
        return False
    names = [_name_in_sentence_transformers(child) for child in module.children()]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= set(_AFTER_POOLING):
        return False
    encoder = getattr(next(module.children()), "auto_model", None)
    return encoder is not None and subclasses.original_class(encoder).__module__ in _LISTED_MODELS


def _name_in_sentence_transformers(module: nn.Module) -> str | None:
    kind = subclasses.original_class(module)
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else None


@cache
def _cache_parameter(kind: Any) -> Any:
    """Its name, and its place after `self`; or None."""
    names = list(inspect.signature(kind.forward).parameters)[1:]
    return next(((name, names.index(name)) for name in _CACHE_NAMES if name in names), None)


def _is_on_cpu(args: Any, kwargs: dict[str, Any]) -> bool:
    return getattr(args[0] if args else kwargs.get("hidden_states"), "is_cpu", False)


BLOCKS, OUTPUT_PROJECTIONS, CACHES = _Blocks(), _OutputProjections(), _Caches()
ZERO_PADDING, PADDING_DROPPERS = _ZeroPadding(), _PaddingDroppers()
