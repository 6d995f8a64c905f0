"""`headwise run` puts this folder on PYTHONPATH, so every Python that the program starts runs it.

It loads nothing until torch or flash_attn is imported: a script may first set OMP_NUM_THREADS, or
need neither.
"""

import os
import sys
from importlib import util
from importlib.machinery import ModuleSpec, PathFinder

_FOLDER = os.path.dirname(__file__)
_SETTINGS = dict(os.environ)  # the program may change them before it imports torch


class _InstallOnImport:
    done = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if self.done or name not in ("torch", "flash_attn"):
            return None
        self.done = True
        try:
            from headwise.compat.installation import workers
        except ImportError:  # the Python of another environment
            return None
        workers.install_from(_SETTINGS)
        return util.find_spec(name)


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    sys.meta_path.insert(0, _InstallOnImport())
    _run_the_one_that_this_hides()
