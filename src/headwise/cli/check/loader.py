"""Loading one name from a script, a package or a notebook, by running only what it needs.

The learner's other files are loaded in the same way, a name at a time. They never enter
`sys.modules`, so none of them can hide an installed package from a library.
"""

import __future__

import ast
import builtins
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir
from functools import cached_property, partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from headwise.cli.check.slicing import (
    DEFINITIONS,
    IMPORTS,
    Slice,
    names_in,
    with_main_block_inlined,
)
from headwise.cli.check.sources import Statement, read_statements
from headwise.tutorial.grader.submission import contained, describe

MODULE_NAME = "checked_file"  # the __name__ of all the learner's code
_NEVER_LOCAL = "torch", "numpy"  # a file of that name holds the version for that library


class Failure(NamedTuple):
    """A needed statement that raised, or that is a loop."""

    note: str
    # Otherwise it only left a name undefined, and code that needs that name raises.
    may_change_results: bool
    missing_package: str | None = None


class Loader:
    def __init__(self, path: Path) -> None:
        self.failures: list[Failure] = []
        self._path = path.resolve()
        self._modules: dict[Path, ModuleType] = {}
        # The folder of a script, or the one that holds its outermost package.
        self._root = next(folder for folder in self._path.parents if not _is_package(folder))
        sys.path.append(str(self._root))  # for a compiled extension, or importlib.import_module
        self._original_sys_path = list(sys.path)
        self._main = _File(self, self._path, read_statements(path))
        self._files = {self._path: self._main}

    def definitions(self) -> list[str]:
        nodes = (statement.node for statement in self._main.statements)
        return list(dict.fromkeys(x.name for x in nodes if isinstance(x, DEFINITIONS) and x.name))

    def notes(self, problem: str) -> list[str]:
        """The failures that may lie behind a problem, or that may have changed the results."""
        notes = [x.note for x in self.failures if x.may_change_results or problem]
        if "NameError" in problem + "".join(notes):
            errors = (statement.error for statement in self._main.statements)
            notes += [_note_on(error) for error in errors if error]
        return list(dict.fromkeys(notes))

    def load(self, name: str) -> Any:
        """Raises AttributeError if nothing binds the name, and ImportError if that fails."""
        with ExitStack() as stack:
            stack.enter_context(contained())
            stack.callback(setattr, sys, "argv", sys.argv)
            sys.argv = [str(self._path)]  # so that argparse gives its defaults
            if self._path.suffix.lower() == ".ipynb":
                stack.enter_context(chdir(self._path.parent))
            return self._main.load(name)

    def import_for(
        self,
        importer: Path,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        """`__import__`, as the learner's file `importer` sees it."""
        parts = name.split(".") if name else []
        folder = importer.parents[level - 1] if level else self._folder_with(parts[0], importer)
        if folder is None:
            return builtins.__import__(name, globals, locals, fromlist)
        if not _exists(folder.joinpath(*parts)):
            raise ModuleNotFoundError(f"No module named {'.' * level + name!r}")
        return self._module(folder.joinpath(*(parts if fromlist else parts[:1])))

    def _folder_with(self, package: str, importer: Path) -> Path | None:
        """Where a top-level module of the learner's is. None for one that is installed."""
        if package in _NEVER_LOCAL:
            return None
        added = [entry for entry in sys.path if entry not in self._original_sys_path]
        nearby = [self._root]
        nearby += [(base / x).resolve() for x in added for base in (Path(), self._path.parent)]
        for folder in nearby:
            file = folder / f"{package}.py"
            if _is_package(folder / package) or (file.is_file() and file != importer):
                return folder
        if package in sys.modules or getattr(find_spec(package), "origin", None):
            return None
        # It may have been run from any folder above, and a package needs no __init__.py.
        further = [*nearby, importer.parent, *_own_folders_above(self._path), Path.cwd()]
        return next((folder for folder in further if _exists(folder / package)), None)

    def _module(self, stem: Path) -> ModuleType:
        """A module whose attributes are loaded when they are first asked for."""
        if stem not in self._modules:
            module = self._modules[stem] = ModuleType(stem.name)
            vars(module)["__getattr__"] = partial(self._attribute, stem)
        return self._modules[stem]

    def _attribute(self, stem: Path, name: str) -> Any:
        path = Path(f"{stem}.py")
        if _is_package(stem) or not path.is_file():
            path = stem / "__init__.py"
        if path not in self._files:
            self._files[path] = _File(self, path, read_statements(path) if path.is_file() else [])
        try:
            value = self._files[path].load(name)
        except AttributeError:
            if not _exists(stem / name):
                raise
            value = self._module(stem / name)
        setattr(self._modules[stem], name, value)
        return value


class _File:
    def __init__(self, loader: Loader, path: Path, statements: list[Statement]) -> None:
        self._loader, self._path = loader, path
        self.statements = with_main_block_inlined(statements)
        self._loading: set[str] = set()
        # What each statement bound, so that none runs twice. A name that failed is absent.
        self._results: dict[str, dict[str, Any]] = {}
        self._raised: set[str] = set()

    @cached_property
    def _builtins(self) -> dict[str, Any]:
        return vars(builtins) | {"__import__": partial(self._loader.import_for, self._path)}

    def load(self, name: str) -> Any:
        """Each name gets a namespace of its own, so the order of the requests does not matter."""
        if name in self._loading or name.startswith("__"):  # as by `from . import name`
            raise AttributeError(f"{self._path.name} has no {name}")
        needed = Slice(self.statements, name)
        module = ModuleType(MODULE_NAME)
        vars(module).update(__file__=str(self._path), __builtins__=self._builtins)
        self._loading.add(name)
        for statement in needed.statements:
            self._apply(statement, module)
        self._loading.remove(name)
        for file, node, _ in needed.skipped_loops:
            place = f"{Path(file).name}, line {node.lineno}"
            self._fail(
                Failure(f"A loop that sets a name that it uses was not run ({place}).", True)
            )
        if name in vars(module):
            return vars(module)[name]
        failed = (s.node for s in needed.statements if _key(s) in self._raised)
        if any(name in names_in(node).bound for node in failed):
            raise ImportError(f"{name} could not be loaded", name=MODULE_NAME)
        raise AttributeError(f"{self._path.name} has no {name}")

    def _apply(self, statement: Statement, module: ModuleType) -> None:
        key = _key(statement)
        if key not in self._results:
            self._results[key] = self._run(statement, module)
        for name in names_in(statement.node).bound:
            vars(module).pop(name, None)
        vars(module).update(self._results[key])

    def _run(self, statement: Statement, module: ModuleType) -> dict[str, Any]:
        names, namespace = names_in(statement.node), vars(module)

        def bound() -> dict[str, Any]:
            return {name: namespace[name] for name in names.bound if name in namespace}

        # A definition outlasts an assignment that fails, or that gives its name to a result.
        lasting = {}
        if not isinstance(statement.node, (*DEFINITIONS, *IMPORTS)):
            lasting = {n: x for n, x in bound().items() if isinstance(x, FunctionType | type)}
        sys.modules[MODULE_NAME] = module  # where dataclasses look it up
        try:
            if statement.error:
                raise statement.error
            # Annotations are not evaluated, so a package that only they use need not be installed.
            tree, flags = ast.Module([statement.node], []), __future__.annotations.compiler_flag
            exec(compile(tree, statement.file, "exec", flags), namespace)
        except (Exception, SystemExit) as error:
            self._raised.add(_key(statement))
            missing = error.name if isinstance(error, ImportError) else None
            if missing != MODULE_NAME:  # or else its cause is already among the failures
                self._fail(Failure(_note_on(error), bool(names.changed or lasting), missing))
            return lasting
        return lasting | {n: x for n, x in bound().items() if callable(x) or n not in lasting}

    def _fail(self, failure: Failure) -> None:
        if failure not in self._loader.failures:
            self._loader.failures.append(failure)


def _note_on(error: BaseException) -> str:
    return f"Loading it raised {describe(error)}"


def _key(statement: Statement) -> str:
    """The same for each slice that keeps the same part of it."""
    return f"{statement.file}:{statement.node.lineno}:{ast.dump(statement.node)}"


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _exists(stem: Path) -> bool:
    return stem.is_dir() or Path(f"{stem}.py").is_file()


def _own_folders_above(path: Path) -> Iterator[Path]:
    """Up to the first that is another user's, or is shared as /tmp is. Their code is not run."""
    owner = path.stat().st_uid

    def is_own(folder: Path) -> bool:
        status = folder.stat()
        return status.st_uid == owner and not status.st_mode & stat.S_ISVTX

    return takewhile(is_own, path.parents)
