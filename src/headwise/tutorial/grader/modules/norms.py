"""A LayerNorm or RMSNorm before or after the attention: found, verified, and then bypassed."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headwise.core.arrays import is_tensor, to_numpy
from headwise.tutorial.grader.exercises import agree
from headwise.tutorial.grader.modules.arrays import contents, is_torch_module
from headwise.tutorial.grader.modules.probe import Probe, Unmodelled

_NORM_NAME = re.compile(r"norm|(\b|_)ln", re.IGNORECASE)
_TOLERANCE = 2e-3  # leaves room for any usual epsilon

# Called in place of a norm, with its name, the norm itself and its arguments.
_Handler = Callable[..., Any]


class _NormCall(NamedTuple):
    name: str
    input: np.ndarray
    output: np.ndarray


class Norms:
    """The norms that one call of the module runs."""

    def __init__(self, probe: Probe) -> None:
        self._module, self._probe = probe.caller.submission.fn, probe
        calls = []

        def record(name: str, norm: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
            x = _floats(args[0]) if args else None
            result = norm(*args, **keywords)
            if x is not None and (y := _floats(result)) is not None:
                calls.append(_NormCall(name, x, y))
            return result

        with _intercepted(self._module, record):
            self._result = probe.run(probe.exercise)
        self._calls = [call for call in calls if _normalises(call.input, call.output)]

    def __bool__(self) -> bool:
        return bool(self._calls)

    def bypassed(self) -> AbstractContextManager[Any]:
        found = {call.name for call in self._calls}

        def bypass(name: str, norm: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
            return args[0] + 0 if name in found else norm(*args, **keywords)

        return _intercepted(self._module, bypass) if found else nullcontext()

    def places(self, residual: bool) -> Iterator[str]:
        """Where they are, in words. Call it while they are bypassed.

        The module without its norms must give the whole module's result, if they are put there.
        """
        exercise, before_norm = self._probe.exercise, self._result
        normalised: dict[str, Any] = {}
        after = False
        for call in self._calls:
            x, y = map(self._probe.convention.restore, (call.input, call.output))
            inputs = [name for name in "qkv" if agree(x, getattr(exercise, name))]
            if inputs:
                normalised |= dict.fromkeys(inputs, y)
            elif agree(y, self._result):
                before_norm, after = x, True
            else:
                raise Unmodelled("it normalises something other than its input or its output")
        given = replace(exercise, **normalised)
        result = self._probe.run(given)
        if agree(before_norm, result - given.q + exercise.q if residual else result):
            if normalised:
                yield "a norm before it"
        elif residual and agree(before_norm, result):
            yield "a norm before both"
        else:
            raise Unmodelled("the result of its norm does not reach Q, K and V alike")
        if after:
            yield "a norm after it"


def _floats(x: Any) -> np.ndarray | None:
    is_array = is_tensor(x) or isinstance(x, np.ndarray)
    return np.array(to_numpy(x), np.float64) if is_array else None


def _normalises(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether y is each token of x at unit size, centred or not, times a gain plus a bias."""
    if x.shape != y.shape or x.ndim < 2 or x.size < 4 * x.shape[-1]:
        return False
    x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1, x.shape[-1])
    y = y - y.mean(0)
    for tokens in x - x.mean(-1, keepdims=True), x:
        unit = tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)
        unit -= unit.mean(0)
        gain = (unit * y).sum(0) / (unit * unit).sum(0)
        if agree(unit * gain, y, _TOLERANCE):
            return True
    return False


@contextmanager
def _intercepted(module: Any, handler: _Handler) -> Iterator[None]:
    """Send to `handler` the calls of every part, method and function that is named like a norm."""
    body = inspect.unwrap(module.forward if hasattr(module, "forward") else module.__call__)
    functions = getattr(body, "__globals__", {})
    with ExitStack() as stack:
        for path, part in contents(module):
            cls = type(part)
            entry = "forward" if hasattr(cls, "forward") else "__call__"
            named = path and _NORM_NAME.search(f"{path} {cls.__name__}")
            if named and inspect.isfunction(getattr(cls, entry, None)) and cls is not type:
                stack.callback(setattr, part, "__class__", cls)
                method = partial(handler, path, getattr(part, entry))
                part.__class__ = type(cls.__name__, (cls,), {entry: staticmethod(method)})
        for name in filter(_NORM_NAME.search, dir(type(module))):
            if inspect.isfunction(getattr(type(module), name)):
                stack.callback(vars(module).pop, name)
                vars(module)[name] = partial(handler, name, getattr(module, name))
        for name in filter(_NORM_NAME.search, body.__code__.co_names if functions else ()):
            if inspect.isfunction(functions.get(name)):
                stack.callback(functions.update, {name: functions[name]})
                functions[name] = partial(handler, name, functions[name])
        if is_torch_module(module):
            stack.enter_context(_torch_norms_sent_to(handler))
        yield


def _torch_norms_sent_to(handler: _Handler) -> Any:
    """For F.layer_norm, and for an nn.LayerNorm that is made inside `forward`."""
    torch = sys.modules["torch"]
    norms = torch.nn.functional.layer_norm, torch.nn.functional.rms_norm

    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            call = partial(handler, func.__name__, func) if func in norms else func
            return call(*args, **(kwargs or {}))

    return Mode()
