"""Makes `import flash_attn` give the drop-in, where there is neither flash-attn nor CUDA.

It has no distribution metadata, so transformers and diffusers go on taking flash-attn as absent.
A transformers model that names flash-attn gets our backend.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from importlib import import_module, util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from headwise.core import tracing
from headwise.takeover import patching

_PACKAGES = "flash_attn", "flash_attn.layers"
_MODULES = "flash_attn.bert_padding", "flash_attn.flash_attn_interface", "flash_attn.layers.rotary"
_CHOICE = "_check_and_adjust_attn_implementation"


def provide(undo: ExitStack) -> None:
    finder = _Finder()

    def unload() -> None:
        for name in filter(finder.provides, (*_PACKAGES, *_MODULES)):
            del sys.modules[name]

    def choose_backend(check: Callable[..., str], model: Any, *args: Any, **kwargs: Any) -> str:
        name = args[0] if args else kwargs.get("attn_implementation")
        spec = util.find_spec("flash_attn") if name == "flash_attention_2" else None
        if spec is None or spec.loader is not finder:
            return check(model, *args, **kwargs)
        from headwise.takeover import named_backend

        return named_backend.select_in_place_of_flash(model)

    def patch_transformers(module: Any) -> None:
        if hasattr(module.PreTrainedModel, _CHOICE):
            patching.wrap(undo, module.PreTrainedModel, _CHOICE, choose_backend)

    patching.add_finder(undo, finder, first=False)  # so a real flash-attn is found before it
    undo.callback(unload)
    patching.when_imported(undo, "transformers.modeling_utils", patch_transformers)


class _Finder:
    def provides(self, name: str) -> bool:
        return getattr(sys.modules.get(name), "__loader__", None) is self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "flash_attn":
            if util.find_spec("torch") is None or import_module("torch").cuda.is_available():
                return None
        elif not (name.startswith("flash_attn.") and self.provides("flash_attn")):
            return None
        if name in (*_PACKAGES, *_MODULES):
            return util.spec_from_loader(name, self, is_package=name in _PACKAGES)  # type: ignore[arg-type]
        if sys._getframe(2).f_code is util.find_spec.__code__:  # a probe, which must not raise
            return None
        raise ModuleNotFoundError(
            f"flash-attn is not installed, and headwise, which stands in for it, has no {name}. "
            f"It has the attention functions, {', '.join(_MODULES)}. To make `import flash_attn` "
            "fail as before, leave out --flash-attn or flash_attn=True",
            name="flash_attn",  # under its own name, `from flash_attn import x` drops the message
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The interface has the package's names, since old code imports the unpadded ones from it.
        own = module.__name__.removesuffix(".flash_attn_interface")
        source = import_module(f"headwise.compat.{own}")
        for name in *source.__all__, "__all__", "__doc__", "__file__":
            member = getattr(source, name)
            setattr(module, name, _counting(member) if name.startswith("flash_attn_") else member)
        if module.__name__ == "flash_attn":
            vars(module)["__version__"] = source.__version__
            import_module("flash_attn.flash_attn_interface")


def _counting(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    from headwise.takeover import routing

    parameters = list(inspect.signature(function).parameters)
    keys = next(x for x in parameters if x in ("qkv", "kv", "k", "k_cache"))

    @wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        if tracing.is_intercepting():
            return function(*args, **kwargs)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        q, k = given.get(parameters[0]), given.get(keys)
        if not (isinstance(q, torch.Tensor) and isinstance(k, torch.Tensor) and k.ndim > 2):
            return function(*args, **kwargs)  # which says what is wrong
        n_k = k.shape[0 if "max_seqlen" in "".join(parameters) else 1]
        described = function.__name__, q, n_k, "causal" if given.get("causal") else ""
        return routing.counted(partial(function, *args, **kwargs), described)

    return counted
