"""Calling a learner's code, whatever it does: raise, print, ask, or change its inputs."""

import inspect
import io
import linecache
import os
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from headwise.core.arrays import to_numpy
from headwise.core.errors import needs_extra

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_LIBRARIES = "headwise", "numpy", "torch", "scipy", "einops", "importlib", "copy"


class Attempt(NamedTuple):
    """What the learner's code gave for one input."""

    inputs: dict[str, Any]
    got: np.ndarray | None
    failure: str = ""  # why there is no result
    error: type[BaseException] | None = None
    lines: tuple[int, ...] = ()  # where it raised, which tells how far it came

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.got is None else self.got.shape

    @property
    def is_finite(self) -> bool:
        return self.got is not None and bool(np.isfinite(self.got).all())


class _NoInput(io.TextIOBase):
    def read(self, size: int | None = -1) -> NoReturn:
        raise EOFError("it asks for input, and check has none to give")

    readline = read


@contextmanager
def contained() -> Iterator[None]:
    """Drop the output and warnings of many calls, and put the global random states back."""
    with ExitStack() as stack:
        nowhere = stack.enter_context(open(os.devnull, "w", encoding="utf-8"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.callback(setattr, sys, "stdin", sys.stdin)
        sys.stdin = _NoInput()
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(np.errstate(all="ignore"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


class Submission:
    """A learner's function or object, and the library whose arrays it is given."""

    def __init__(self, fn: Callable[..., Any], library: str = "numpy") -> None:
        self.fn, self.library = fn, library
        self.name = getattr(fn, "__name__", type(fn).__name__)
        if library == "torch":
            with needs_extra("torch"):
                import torch  # noqa: F401
        self._body = inspect.unwrap(getattr(fn, "forward", fn))
        try:
            self.parameters = list(inspect.signature(self._body).parameters.values())
        except ValueError:  # a built-in function may not tell
            self.parameters = []
        self.positional = [p for p in self.parameters if p.kind in _POSITIONAL]
        self.required = [p for p in self.positional if p.default is p.empty]

    def surroundings(self) -> dict[str, Any]:
        """The globals and enclosing variables that it reads, and its object's attributes."""
        found = {}
        with suppress(TypeError, ValueError):  # it is not a Python function
            variables = inspect.getclosurevars(self._body)
            found = {**variables.globals, **variables.nonlocals}
        return found | getattr(getattr(self.fn, "__self__", self.fn), "__dict__", {})

    def mentions_torch(self) -> bool:
        """Whether it, its annotations or the names that it reads are torch's."""
        used = [self.fn, *self.surroundings().values()]
        homes = [getattr(x, "__module__", None) or getattr(x, "__name__", "") for x in used]
        annotated = any("Tensor" in str(p.annotation) for p in self.parameters)
        return annotated or any(str(home).split(".")[0] == "torch" for home in homes)

    def definition(self) -> str:
        """Where it starts, with that line's text."""
        code: CodeType | None = getattr(self._body, "__code__", None)
        if code is None:
            return ""
        number = code.co_firstlineno
        while linecache.getline(code.co_filename, number).lstrip().startswith("@"):
            number += 1
        return place(code.co_filename, number, code.co_name)

    def attempt(self, inputs: dict[str, Any], /, *arguments: Any, **keywords: Any) -> Attempt:
        """`inputs` are for the report."""
        copies = {name: self._copy(value) for name, value in keywords.items()}
        call = self.fn if callable(self.fn) else self._body
        try:
            returned = call(*map(self._copy, arguments), **copies)
        except (Exception, SystemExit) as error:
            lines = tuple(line for _, line in _own_frames(error))
            return Attempt(inputs, None, f"It raised {describe(error)}", type(error), lines)
        returned = _output_among(returned, inputs)
        if returned is None:
            return Attempt(inputs, None, "It returned None; is a `return` missing?")
        try:
            return Attempt(inputs, np.array(to_numpy(returned), np.float64))
        except (ValueError, TypeError, RuntimeError):
            return Attempt(inputs, None, f"It returned a {type(returned).__name__}, not an array.")

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if self.library == "numpy":
            return value.copy()
        tensor = sys.modules["torch"].from_numpy(value.copy())
        return tensor.float() if tensor.is_floating_point() else tensor


def _output_among(returned: Any, inputs: dict[str, Any]) -> Any:
    """Of several results, such as (output, weights), the first that is as wide as the values."""
    items = list(returned.values()) if isinstance(returned, dict) else returned
    if not isinstance(items, tuple | list) or not items:
        return returned
    shapes = [tuple(getattr(item, "shape", ())) for item in items]
    if not isinstance(returned, tuple) and not shapes[0]:
        return returned
    if isinstance(returned, list) and len(set(shapes)) == 1:  # the rows of one result
        return [to_numpy(item) for item in items]
    width = inputs.get("v", next(iter(inputs.values()))).shape[-1:]
    return next(
        (x for x, shape in zip(items, shapes, strict=True) if shape[-1:] == width), items[0]
    )


def describe(error: BaseException) -> str:
    """An error in the learner's code, with the line of theirs that it came through."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return f"{type(error).__name__}: {error.msg} {place(error.filename, error.lineno)}"
    said = f"{type(error).__name__}: {error}".strip().removesuffix(":").splitlines()[0]
    frames = _own_frames(error)
    if not frames:
        return said
    code, number = frames[-1]
    return f"{said} {place(code.co_filename, number, code.co_name)}"


def _own_frames(error: BaseException) -> list[tuple[CodeType, int]]:
    return [
        (frame.f_code, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES
    ]


def place(file: str, number: int, function: str = "<module>") -> str:
    """Such as "(mine.py, line 3, in forward)", and below that the line itself."""
    parts = [f"line {number}"]
    if not file.startswith("<") and "ipykernel" not in file:
        parts.insert(0, os.path.basename(file))
    if function != "<module>":
        parts.append(f"in {function}")
    linecache.checkcache(file)
    source = linecache.getline(file, number).strip()
    return f"({', '.join(parts)})\n{source}".rstrip()
