"""Reads a block's modules into a `Block`, or raises Unsupported with what stands in the way."""

import sys
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from headwise.compat.multihead import MultiheadAttention, layer_of
from headwise.core import torch_internals
from headwise.core.blocks import Activation, Attention, Block, FeedForward, Linear, Norm, Sublayer
from headwise.core.errors import Unsupported
from headwise.takeover.blocks import code
from headwise.takeover.blocks.families import FAMILIES, AttentionPaths, Family, Norms
from headwise.takeover.subclasses import original_class

_FUNCTIONS: dict[Any, Activation] = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu"}
_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": "relu",
    "GELU": "gelu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "QuickGELUActivation": "quick_gelu",
}
_ACTIVATION_FILES = "torch.nn.modules.activation", "transformers.activations"
_FLOAT16_LIMIT = torch.finfo(torch.float16).max - 1000


class AttentionSettings(NamedTuple):
    """What an attention module adds to a call."""

    module: nn.Module
    layer: Attention
    head_size: int
    scale: float
    rotates: bool


class Reading(NamedTuple):
    family: Family
    block: Block
    attentions: list[AttentionSettings]
    classes: list[tuple[type, type]]  # of each module, and the listed one whose code it has


def family_of(module: nn.Module) -> Family | None:
    """Decided by the block's own code and the names of its parts. `read` checks the rest."""
    kind = original_class(module)
    fitting = [family for family in FAMILIES if _has_parts(module, family)]
    fitting.sort(key=lambda family: family.blocks()[0][0] != kind.__module__)  # its own first
    for family in fitting:
        block, *holders = _listed_classes(family)
        if block is not None and code.is_same(kind, block):
            attention = original_class(module.get_submodule(family.attention.module))
            if not holders or any(x and code.is_same(attention, x) for x in holders):
                return family
    return None


def read(module: nn.Module) -> Reading:
    parts = dict(module.named_modules(remove_duplicate=False))
    _check_runs_as_written(module, parts)
    if (family := family_of(module)) is None:
        raise Unsupported(f"{type(module).__name__} has code or parts that no listed family has")
    for name in code.FUNCTIONALS:
        if not code.is_unpatched(getattr(F, name)):
            raise Unsupported(f"the code of F.{name} has been replaced")
    reader = _Reader(parts, family)
    try:
        sublayers = [reader.attention(x) for x in (family.attention, family.cross_attention) if x]
        sublayers.append(reader.feed_forward())
    except (AttributeError, KeyError, TypeError) as error:
        raise Unsupported(f"a part or a setting unlike its family's ({error})") from error
    reader.check_the_rest()
    is_float16 = reader.attentions[0].layer.out.weight.dtype is torch.float16
    limit = _FLOAT16_LIMIT if family.clamps_float16 and is_float16 else 0.0
    return Reading(family, Block(tuple(sublayers), limit), reader.attentions, reader.classes)


def _has_parts(module: Any, family: Family) -> bool:
    if family.model == "torch":
        is_layer = isinstance(module, nn.TransformerEncoderLayer)
        return is_layer and isinstance(getattr(module, "self_attn", None), nn.MultiheadAttention)
    if not torch_internals.has_child(module, family.attention.module.partition(".")[0]):
        return False
    attention, feed_forward = family.attention, family.feed_forward
    inner = *attention.qkv, *(attention.qk_norms or ())
    paths: list[str | None] = [f"{attention.module}.{name}" for name in inner]
    paths += attention.out, *attention.norms
    paths += feed_forward.up, feed_forward.gate, feed_forward.down, *feed_forward.norms
    if cross := family.cross_attention:
        paths += cross.out, *cross.norms, *[f"{cross.module}.{name}" for name in cross.qkv]
    try:
        for path in filter(None, paths):
            module.get_submodule(path)
    except AttributeError:
        return False
    return "transformers" in sys.modules


@cache
def _listed_classes(family: Family) -> list[Any]:
    """None for one that this version of transformers lacks."""
    try:
        file = import_module(family.blocks()[0][0])
    except ImportError:
        return [None]
    return [getattr(file, name, None) for name in family.classes]


def _check_runs_as_written(block: nn.Module, parts: dict[str, nn.Module]) -> None:
    is_training = False
    for path, part in parts.items():
        is_training |= part.training
        # The block's own hooks, and a wrapper of its forward, still run round ours.
        if part is not block and not all(map(_is_idle, torch_internals.forward_hooks(part))):
            raise Unsupported(f"a hook on {path}")
        if part is not block and ("forward" in vars(part) or torch_internals.is_compiled(part)):
            raise Unsupported(f"the forward of {path} has been replaced")
        if torch_internals.is_parametrized(part):
            raise Unsupported(f"a parametrization of {path}")
    for part in parts.values() if is_training else ():
        rates = [x for name, x in vars(part).items() if name == "p" or "drop" in name]
        if any(isinstance(rate, int | float) and rate > 0 for rate in rates):
            raise Unsupported("dropout is on; call model.eval()")


def _is_idle(hook: Any) -> bool:
    """transformers leaves the hooks that collect weights in place. Each call checks for those."""
    if hook is MultiheadAttention._bar_fast_path:
        return True
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    cells = [cell.cell_contents for cell in hook.__closure__ or ()]
    return any(isinstance(key, str) and "attentions" in key for key in cells)


class _Reader:
    def __init__(self, parts: dict[str, Any], family: Family) -> None:
        self._parts, self._family, self._read = parts, family, set[str]()
        self.attentions: list[AttentionSettings] = []
        self.classes: list[tuple[type, type]] = []

    def attention(self, paths: AttentionPaths) -> Sublayer:
        module = self._parts[paths.module]
        size, out = getattr(module, paths.head_size), self._linear(paths.out)
        if not paths.qkv:
            layer = self._multihead(paths.module)
        else:
            linears = [self._linear(f"{paths.module}.{name}") for name in paths.qkv]
            if len(linears) == 1:
                q_width = _shape(out)[1]
                kv_width = (_shape(linears[0])[0] - q_width) // 2
                linears = linears[0].split(q_width, kv_width, kv_width)
            q, k, v = linears
            norms = [self._norm(f"{paths.module}.{name}") for name in paths.qk_norms or ()]
            layer = Attention(q, k, v, out, _shape(q)[0] // size, _shape(k)[0] // size, *norms)
        scale = size**-0.5 if paths.scale is None else getattr(module, paths.scale)
        if not isinstance(scale, int | float) or _shape(layer.q)[0] != layer.heads * size:
            raise Unsupported(f"{paths.module} has a scale or a head size that does not fit")
        rotates = bool(getattr(module, paths.rope) if isinstance(paths.rope, str) else paths.rope)
        self.attentions.append(AttentionSettings(module, layer, size, float(scale), rotates))
        return self._sublayer(layer, paths.norms)

    def feed_forward(self) -> Sublayer:
        paths = self._family.feed_forward
        up, gate = self._linear(paths.up), None
        if paths.gate == paths.up:
            gate, up = up.split(_shape(up)[0] // 2, _shape(up)[0] - _shape(up)[0] // 2)
        elif paths.gate:
            gate = self._linear(paths.gate)
        branch = FeedForward(up, self._linear(paths.down), self._activation(paths.activation), gate)
        return self._sublayer(branch, paths.norms)

    def check_the_rest(self) -> None:
        """A module that was not read must hold one that was, with a listed code, or do nothing."""
        for path, module in self._parts.items():
            if path in self._read:
                continue
            if not path or any(read.startswith(f"{path}.") for read in self._read):
                listed = _listed_classes(self._family)
                self._require(path, *(listed[1:] if path else listed[:1]))
            elif not (_is_named(module, "DropPath") and self._is_like(path, type(module))):
                self._require(path, nn.Dropout, nn.Identity)

    def _sublayer(self, branch: Attention | FeedForward, norms: Norms) -> Sublayer:
        if getattr(self._parts[""], "norm_first", False) and self._family.model == "torch":
            norms = Norms(pre=norms.post)
        return Sublayer(branch, *[self._norm(path) if path else None for path in norms])

    def _linear(self, path: str) -> Linear:
        module = self._parts[path]
        conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
        listed = self._require(path, nn.Linear, conv1d)
        if not (isinstance(module.weight, nn.Parameter) and module.weight.ndim == 2):
            raise Unsupported(f"the weight of {path} is not a parameter, or not a matrix")
        return Linear(module.weight, module.bias, transposed=listed is conv1d)

    def _multihead(self, path: str) -> Attention:
        module = self._parts[path]
        self._require(path, nn.MultiheadAttention, MultiheadAttention)
        if module.bias_k is not None or module.add_zero_attn or module.in_proj_weight is None:
            raise Unsupported(f"{path} adds keys of its own, or has separate weights")
        return layer_of(module)

    def _norm(self, path: str) -> Norm | None:
        module = self._parts[path]
        if self._is_like(path, nn.Identity):
            return None
        if self._is_like(path, nn.LayerNorm) and len(module.normalized_shape) == 1:
            return Norm("layer", module.weight, module.bias, float(module.eps))
        if hasattr(module, "variance_epsilon"):
            self._require(path, _from_transformers("llama", "LlamaRMSNorm"))
            return Norm("rms", module.weight, None, float(module.variance_epsilon))
        if hasattr(module, "lambda1"):
            self._require(path, _from_transformers("dinov2", "Dinov2LayerScale"))
            return Norm("none", module.lambda1)
        self._require(
            path, hasattr(module, "_norm") and _from_transformers("gemma3", "Gemma3RMSNorm")
        )
        return Norm("rms", module.weight, None, float(module.eps), weight_offset=1.0)

    def _activation(self, path: str) -> Activation:
        owner, _, name = path.rpartition(".")
        given = getattr(self._parts[owner], name, None)
        if not isinstance(given, nn.Module) and (found := _FUNCTIONS.get(given)):
            return found
        kind = type(given)
        if kind.__module__ in _ACTIVATION_FILES and kind.__name__ in _ACTIVATIONS:
            inner = vars(given).get("act", F.gelu)  # what some of transformers' modules call
            inner = inner.func if isinstance(inner, partial) else inner
            if inner is F.gelu or getattr(inner, "__self__", None) is given:
                self._require(path, kind)
                by_tanh = getattr(given, "approximate", "none") == "tanh"
                if by_tanh and self._family.model == "torch":
                    raise Unsupported(
                        "an activation that torch's fast path computes in another way"
                    )
                return "gelu_tanh" if by_tanh else _ACTIVATIONS[kind.__name__]
        raise Unsupported(f"{path} is an activation that the kernels lack")

    def _is_like(self, path: str, listed: Any) -> bool:
        module = self._parts[path]
        if not listed or not code.is_same(original_class(module), listed):
            return False
        if any(name in vars(module) for name in code.methods(listed) if path or name != "forward"):
            return False
        self._read.add(path)
        self.classes.append((original_class(module), listed))
        return True

    def _require(self, path: str, *choices: Any) -> Any:
        for listed in choices:
            if self._is_like(path, listed):
                return listed
        kind = original_class(self._parts[path])
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        raise Unsupported(f"{path or 'the block'} is a {name} with code of its own")


def _shape(linear: Linear) -> tuple[int, int]:
    """(out, in)."""
    rows, columns = linear.weight.shape[:: -1 if linear.transposed else 1]
    return (rows if linear.stop is None else linear.stop) - linear.first, columns


def _is_named(module: nn.Module, ending: str) -> bool:
    kind = type(module)
    return kind.__module__.startswith("transformers.") and kind.__name__.endswith(ending)


def _from_transformers(model: str, name: str) -> Any:
    if "transformers" not in sys.modules:
        return None
    return getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name, None)
