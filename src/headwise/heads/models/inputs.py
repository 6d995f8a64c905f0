"""The inputs that a user gives for a model: checking them, and running the model on them."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from headwise.core.errors import ShapeError

_EDIT = "to change the scores or the mask, run this inside headwise.edit(model, score_mod=, mask=)"
_OBSERVE = "to watch another kind of decoding, call model.generate inside headwise.observe"
_MEANT = {
    **dict.fromkeys(["score_mod", "mask", "bias", "alibi"], _EDIT),
    "heads": "every head of the chosen layers is covered; to take heads out, use headwise.ablate",
}
# Every transformers model takes these, or loses nothing by ignoring them.
_GENERAL = "return_dict", "use_cache", "logits_to_keep"


def is_from_transformers(model: Any) -> bool:
    """Without importing transformers, which may not be installed."""
    return hasattr(model, "main_input_name")


def is_from_sentence_transformers(model: Any) -> bool:
    """A SentenceTransformer or a CrossEncoder, whose `forward` takes one dict of features."""
    sources = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    return isinstance(model, torch.nn.Sequential) and "sentence_transformers" in sources


def unwrapped(model: Any) -> Any:
    """The transformers model inside one from sentence-transformers, or else the model itself."""
    if is_from_sentence_transformers(model):
        return next(filter(is_from_transformers, model.modules()), model)
    return model


def checked(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, unless the model would ignore one, or fail on them with an obscure error."""
    inputs = dict(inputs)
    if is_from_sentence_transformers(model):
        inputs = {**inputs.pop("input", {}), **inputs}
    if not is_from_transformers(unwrapped(model)):
        return inputs
    from headwise.heads.models import pretrained

    _refuse_ignored(model, inputs)
    for name in "input_ids", "decoder_input_ids":
        ids = inputs.get(name)
        if ids is None:
            continue
        if not isinstance(ids, Tensor):
            raise TypeError(f"{name} must be a tensor; call the tokenizer with return_tensors='pt'")
        if ids.ndim < 2:
            raise ShapeError(f"{name} has shape {tuple(ids.shape)}; give (batch, tokens)")
        if not ids.numel():
            raise ValueError(f"{name} is empty; give at least one token")
        if inputs.get("position_ids") is None:  # packed sequences count their own positions
            pretrained.check_length(unwrapped(model), ids.shape[-1], decoder=name != "input_ids")
    return inputs


def run(model: torch.nn.Module, inputs: Mapping[str, Any]) -> Any:
    """One pass, which leaves its inputs as they were."""
    fresh = {name: _fresh(x) for name, x in inputs.items()}
    return model(fresh) if is_from_sentence_transformers(model) else model(**fresh)


def _refuse_ignored(model: Any, inputs: dict[str, Any]) -> None:
    """transformers' models take any keyword, and drop those that nothing in them reads."""
    import transformers

    named = inspect.signature(model.forward).parameters
    if not type(unwrapped(model)).forward.__module__.startswith("transformers."):
        return
    for name, value in inputs.items():
        if name in named or name in _GENERAL or value is None or _is_cache(value):
            continue
        fix = _MEANT.get(name)
        # A tokenizer adds tensors that a model has no use for, and sentence-transformers any value.
        if not (fix or isinstance(value, Tensor) or _is_read(model, name)):
            if hasattr(transformers.GenerationConfig(), name):
                fix = _OBSERVE
            elif not is_from_sentence_transformers(model):
                fix = "leave it out"
        if fix:
            raise TypeError(f"{type(model).__name__}.forward would ignore {name}=; {fix}")


def _is_read(model: torch.nn.Module, name: str) -> bool:
    from transformers.utils import TransformersKwargs

    forwards = {type(module).forward for module in model.modules()}
    named = any(name in inspect.signature(forward).parameters for forward in forwards)
    return named or name in TransformersKwargs.__annotations__


def _fresh(x: Any) -> Any:
    """An input for one pass, which may append to a KV cache, and save tensors for backward."""
    if type(x) in (list, tuple):
        return type(x)(map(_fresh, x))
    if isinstance(x, Tensor):
        return x.clone() if x.is_inference() and torch.is_grad_enabled() else x
    if _is_cache(x):
        with _CopyingValuesOnly():
            return copy.deepcopy(x)
    return x


def _is_cache(x: Any) -> bool:
    return any(kind.__name__.endswith("Cache") for kind in type(x).__mro__)


class _CopyingValuesOnly(TorchFunctionMode):
    """`deepcopy` refuses a tensor with a graph, as in a cache that was filled with gradients on."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
