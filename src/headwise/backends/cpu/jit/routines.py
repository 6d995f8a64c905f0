"""`@routine`: a Python function that Numba types and lowers, and that only kernels can call.

`numba.njit` would optimise and assemble every function again inside each of its callers. Here
Numba stops at LLVM IR, which `compiler.py` links and optimises once.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class Unlinked:
    """Stands in for the code library that Numba lowers a function into, and only keeps the IR."""

    def __init__(self, name: str, inlining: str) -> None:
        self.name, self.inlining = name, inlining
        self.codegen = cpu_target.target_context.codegen()
        self.sources: list[str] = []
        self.callees: list[Any] = []  # other routines, and Numba's own libraries
        self._reload_init: set[Any] = set()

    def create_ir_module(self, name: str) -> Any:
        return self.codegen.create_library(self.name).create_ir_module(name)

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if self.inlining and not function.is_declaration:
                function.attributes.add(self.inlining)
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.codegen.create_library(self.name), name)


@cache
def lower(function: Callable[..., Any], given: tuple[Any, ...], inlining: str = "") -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
    flags.nrt, flags.error_model = False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    library = Unlinked(function.__qualname__, inlining)
    return compiler.compile_extra(*contexts, function, given, None, flags, {}, library=library)


def routine(function: Callable[..., Any], inlining: str = "") -> Any:
    def typer(_: Any, *given: Any) -> Any:
        lowered = lower(function, tuple(map(types.unliteral, given)), inlining)

        def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal_no_propagate(builder, lowered.fndesc, signature, values)[1]

        return lowered.signature, call

    # An intrinsic's first parameter is the typing context, and the rest must match the call.
    parameters = inspect.signature(function).parameters.values()
    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    typer.__signature__ = inspect.Signature([context, *parameters])  # type: ignore[attr-defined]
    typer.__name__, typer.__doc__ = function.__name__, function.__doc__
    return intrinsic(typer)


def inlined(function: Callable[..., Any]) -> Any:
    return routine(function, "alwaysinline")


def separate(function: Callable[..., Any]) -> Any:
    """For a hot loop, which should not share the registers with its callers' variables."""
    return routine(function, "noinline")
