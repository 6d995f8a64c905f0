"""Changes to the process. Each pushes its undo onto the stack that it is given."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any


def assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute. One that was missing, or that a class inherited, is deleted again."""
    if name in vars(owner) if isinstance(owner, type) else hasattr(owner, name):
        before = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        undo.callback(setattr, owner, name, before)
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def wrap(undo: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Calls of a function or method become `replacement(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    assign(undo, owner, name, wrapper)


def divert(undo: ExitStack, module: Any, name: str, replacement: Callable[..., Any]) -> None:
    """As `wrap`, but the function keeps its identity and gets another body.

    References taken earlier then follow, and TorchScript and Dynamo still know it.
    """
    function = getattr(module, name)
    if not isinstance(function, FunctionType) or function.__closure__:  # someone has wrapped it
        return wrap(undo, module, name, replacement)
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    # In this order, another thread can call it between any two steps.
    bound = {"_replacement": replacement, "_original": original}
    assign(undo, function, "__kwdefaults__", (function.__kwdefaults__ or {}) | bound)
    assign(undo, function, "__code__", _diversion.__code__)
    assign(undo, function, "__defaults__", None)
    assign(undo, function, "__wrapped__", original)  # for its signature and source


def _diversion(*args: Any, _replacement: Any, _original: Any, **kwargs: Any) -> Any:
    return _replacement(_original, *args, **kwargs)


def add_finder(undo: ExitStack, finder: Any, *, first: bool) -> None:
    sys.meta_path.insert(0 if first else len(sys.meta_path), finder)
    undo.callback(_remove_finder, finder)


def _remove_finder(finder: Any) -> None:
    """With a new list, since an import on another thread would skip a finder of a shortened one."""
    sys.meta_path = [other for other in sys.meta_path if other is not finder]


def when_imported(undo: ExitStack, name: str, act: Callable[[ModuleType], Any]) -> None:
    """Call `act` on the module now if it is loaded, or else when it is, until `undo` closes.

    So we import nothing that the program would not.
    """
    if sys.modules.get(name) is not None:
        act(import_module(name))  # which waits, if another thread is still importing it
    else:
        add_finder(undo, _Watcher(name, act), first=True)


class _Watcher:
    def __init__(self, name: str, act: Callable[[ModuleType], Any]) -> None:
        self.name, self.act = name, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if name != self.name or self not in finders:
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, watcher: _Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._watcher in sys.meta_path:
            _remove_finder(self._watcher)
            try:
                self._watcher.act(module)
            except Exception as error:  # the import is the program's, and works without us
                warnings.warn(f"headwise leaves {module.__name__} as it is: {error}", stacklevel=1)
