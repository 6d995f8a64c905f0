"""Acting on a module once the program imports it, so that we import nothing that it would not."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def add_finder(undo: ExitStack, finder: Any, *, first: bool) -> None:
    def remove() -> None:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]

    sys.meta_path.insert(0 if first else len(sys.meta_path), finder)
    undo.callback(remove)


def when_imported(undo: ExitStack, name: str, act: Callable[[ModuleType], Any]) -> None:
    """Call `act` on the module now if it is loaded, or else when it is, until `undo` closes."""
    if (module := sys.modules.get(name)) is not None:
        act(module)
    else:
        add_finder(undo, _Watcher(name, act), first=True)


class _Watcher:
    def __init__(self, name: str, act: Callable[[ModuleType], Any]) -> None:
        self.name, self.act = name, act

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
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
            self._watcher.act(module)
