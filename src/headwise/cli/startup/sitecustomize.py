"""`headwise run` puts this folder on PYTHONPATH, so every Python that the program starts runs it.

It loads nothing until torch or flash_attn is imported: a script may first set OMP_NUM_THREADS, or
need neither. An old Python must get through this file too.
"""

from __future__ import annotations

import os
import sys
from importlib import util
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_FOLDER = os.path.dirname(__file__)
_SETTINGS = dict(os.environ)  # the program may change them before it imports torch


class _InstallOnImport:
    done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.done or name not in ("torch", "flash_attn"):
            return None
        self.done = True
        try:
            from headwise.takeover.installation import workers
        except ImportError:  # the Python of another environment
            return None
        workers.install_from(_SETTINGS)
        return util.find_spec(name)


def _hint_at_flash_attn(kind: Any, error: BaseException, traceback: Any) -> None:
    _excepthook(kind, error, traceback)
    if isinstance(error, ImportError) and ("flash_attn" in str(error) or "FlashAtt" in str(error)):
        sys.stderr.write("headwise: `headwise run --flash-attn` can stand in for flash-attn\n")


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    is_supported = sys.version_info >= (3, 11)
    if is_supported:
        sys.meta_path.insert(0, _InstallOnImport())
    _run_the_one_that_this_hides()
    if is_supported and "HEADWISE_RUN_FLASH_ATTN" not in _SETTINGS:
        _excepthook, sys.excepthook = sys.excepthook, _hint_at_flash_attn
