"""Calling a learner's function, whatever it does: raise, warn, or change its inputs."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from headwise.core.arrays import to_numpy
from headwise.core.errors import needs_extra
from headwise.tutorial.grader.exercises import Exercise, agree

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
_LIBRARIES = "headwise", "numpy", "torch", "scipy", "einops", "runpy", "importlib"


class Attempt(NamedTuple):
    """What the learner's function gave for one exercise."""

    exercise: Exercise
    got: np.ndarray | None
    failure: str = ""  # why there is no result
    error: type[BaseException] | None = None

    @property
    def right(self) -> bool:
        return self.got is not None and agree(self.got, self.exercise.expected)

    @property
    def progress(self) -> int:
        """0 for no result, 1 for a result of the wrong shape, and 2 for the right shape."""
        return 0 if self.got is None else 1 + (self.got.shape == self.exercise.expected.shape)


class Learner:
    def __init__(self, fn: Callable[..., Any], library: str = "numpy") -> None:
        if not callable(fn) or isinstance(fn, type):
            raise TypeError(f"check takes a function, got {fn!r}")
        self.fn, self.library = fn, library
        self.name = getattr(fn, "__name__", type(fn).__name__)
        if library == "torch":
            with needs_extra("torch"):
                import torch  # noqa: F401
        try:
            signature = inspect.signature(getattr(fn, "forward", fn))
            self.parameters = list(signature.parameters.values())
        except ValueError:  # a built-in function may not tell
            self.parameters = []
        self.positional = [p for p in self.parameters if p.kind in _POSITIONAL]
        self.required = [p for p in self.positional if p.default is p.empty]

    def mentions_torch(self) -> bool:
        """Whether its annotations or the globals that it reads are torch's."""
        fn = inspect.unwrap(getattr(self.fn, "forward", self.fn))
        code: CodeType | None = getattr(fn, "__code__", None)
        used = [fn.__globals__.get(name) for name in code.co_names] if code else [fn]
        homes = [getattr(x, "__module__", None) or getattr(x, "__name__", "") for x in used]
        annotated = any("Tensor" in str(p.annotation) for p in self.parameters)
        return annotated or any(str(home).split(".")[0] == "torch" for home in homes)

    def attempt(self, exercise: Exercise, /, *arguments: Any, **keywords: Any) -> Attempt:
        copies = {name: self._copy(value) for name, value in keywords.items()}
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                returned = self.fn(*map(self._copy, arguments), **copies)
        except (Exception, SystemExit) as error:
            return Attempt(exercise, None, f"It raised {describe(error)}", type(error))
        if isinstance(returned, tuple) and returned:  # (output, weights)
            returned = returned[0]
        if returned is None:
            return Attempt(exercise, None, "It returned None; is a `return` missing?")
        try:
            return Attempt(exercise, np.array(to_numpy(returned), np.float64))
        except (ValueError, TypeError, RuntimeError):
            return Attempt(
                exercise, None, f"It returned a {type(returned).__name__}, not an array."
            )

    def _copy(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if self.library == "numpy":
            return value.copy()
        tensor = sys.modules["torch"].from_numpy(value.copy())
        return tensor.float() if tensor.is_floating_point() else tensor


def describe(error: BaseException) -> str:
    """An error in the learner's code, with the line of theirs that it came through."""
    said = f"{type(error).__name__}: {error}".strip().splitlines()[0]
    own = [
        f" (line {line}, in {frame.f_code.co_name})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").split(".")[0] not in _LIBRARIES
    ]
    return said + "".join(own[-1:])
