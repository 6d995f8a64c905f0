"""`@routine`: a Python function that Numba types, and that only kernels can call.

`numba.njit` would optimise and assemble every function again inside each of its callers. A routine
stops at LLVM IR, which `compiler.py` links and optimises once.
"""

import itertools
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import bytecode, cgutils, interpreter, ir_utils, ssa
from numba.core.typed_passes import type_inference_stage

from . import builtins
from .contexts import Intrinsic, contexts
from .lowering import Lowering, Typed, function_type

builtins.install()
_serial = itertools.count()


class Instance:
    """A routine for one tuple of argument types. It is lowered only if a kernel links it."""

    def __init__(self, function: Callable[..., Any], given: tuple[Any, ...], inlining: str) -> None:
        code = _ssa_form(function)
        if len(given) != code.arg_count:
            raise TypeError(f"{function.__name__} takes {code.arg_count} arguments")
        variables, result, calls, _ = type_inference_stage(*contexts(), code, given, None)
        self.typed = Typed(code.blocks, result(*given), variables, calls)
        self.symbol, self.inlining = f"{function.__name__}.{next(_serial)}", inlining
        self.callees: list[Any] = []  # other instances, and Numba's own libraries

    def declare(self, module: Any) -> Any:
        kind = function_type(contexts()[1], self.typed.signature)
        return cgutils.get_or_insert_function(module, kind, self.symbol)

    @cached_property
    def source(self) -> str:
        """Its LLVM IR. Lowering also fills `callees`."""
        context, module = contexts()[1], ir.Module(self.symbol)
        function = self.declare(module)
        if self.inlining:
            function.attributes.add(self.inlining)
        with context.push_code_library(self):
            Lowering(context, self.typed, function).run()
        return str(module)

    def add_linking_library(self, callee: Any) -> None:
        self.callees.append(callee)

    def emit_call(self, context: Any, builder: Any, *values: Any) -> Any:
        context.add_linking_libs([self])
        return builder.call(self.declare(builder.module), values)


instantiate = cache(Instance)


@cache
def _ssa_form(function: Callable[..., Any]) -> Any:
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    code = ssa.reconstruct_ssa(code)
    code._definitions = ir_utils.build_definitions(code.blocks)
    return code


def routine(function: Callable[..., Any], inlining: str = "") -> Any:
    def define(*given: Any) -> Any:
        instance = instantiate(function, tuple(map(types.unliteral, given)), inlining)
        return instance.typed.signature, instance.emit_call

    return Intrinsic(function.__name__, define)


def inlined(function: Callable[..., Any]) -> Any:
    return routine(function, "alwaysinline")


def separate(function: Callable[..., Any]) -> Any:
    """For a hot loop, which should not share the registers with its callers' variables."""
    return routine(function, "noinline")


def if_type(test: Callable[[Any], Any], first: Any, otherwise: Any = None) -> Any:
    """The routine `first` if `test` holds of the first argument's type; else `otherwise`, if any.

    Only the chosen routine is compiled.
    """

    def define(*given: Any) -> Any:
        chosen = first if test(given[0]) else otherwise
        if chosen is None:
            return types.none(*given), lambda context, *_: context.get_dummy_value()
        return chosen.define(*given)

    return Intrinsic(first.name, define)
