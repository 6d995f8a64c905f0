"""The kernels' own Numba contexts, which know scalars and tuples and leave the user's alone.

Numba's shared contexts import its support for arrays, strings and containers, and try all of that
on every operator. These load none of it, and look each call up once.
"""

import operator
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils, cpu, typing
from numba.core.registry import cpu_target
from numba.core.typing import mathdecl, templates
from numba.cpython import mathimpl
from numba.extending import models, register_model

Emit = Callable[..., Any]  # (context, builder, *values)

OVERRIDES: dict[Any, "Intrinsic"] = {}  # what a Python builtin means in a kernel


class Intrinsic(types.Callable, types.Dummy):
    """A function that only kernels can call. `define(*types)` gives its signature and `emit`."""

    def __init__(self, name: str, define: Callable[..., tuple[Any, Emit]]) -> None:
        self.define = cache(define)
        self.emitters: dict[tuple[Any, ...], Emit] = {}
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self.define

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        if kws:
            raise TypeError(f"{self.name} takes no keyword arguments")
        signature, self.emitters[signature.args] = self.define(*args)
        return signature

    def get_call_signatures(self) -> tuple[list[Any], bool]:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return self


register_model(Intrinsic)(models.OpaqueModel)


def is_member(owner: Any, index: Any) -> bool:
    """Whether these are the types of a tuple and a constant index."""
    return isinstance(owner, types.BaseTuple) and isinstance(index, types.IntegerLiteral)


class _Loader(templates.RegistryLoader):
    def new_registrations(self, name: str) -> Iterator[Any]:
        """Leaves out attributes written with njit, since each would load the shared contexts."""
        for item in super().new_registrations(name):
            if name != "attributes" or not issubclass(item, templates._OverloadAttributeTemplate):
                yield item


class _TypingContext(typing.BaseContext):
    def init(self) -> None:
        self._calls: dict[Any, Any] = {}
        self._registries[templates.builtin_registry] = _Loader(templates.builtin_registry)

    def load_additional_registries(self) -> None:
        self.install_registry(mathdecl.registry)

    def resolve_value_type(self, value: Any) -> Any:
        if isinstance(value, Intrinsic):
            return value
        if callable(value) and (known := OVERRIDES.get(value) or self._get_global_type(value)):
            return known
        return super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Any, kws: Any) -> Any:
        if getattr(function, "typing_key", function) is operator.getitem and is_member(*args):
            return args[0][args[1].literal_value](*args)  # Numba would njit a function for this
        key = function, tuple(args), tuple(dict(kws).items())
        if self._calls.get(key) is None:
            self._calls[key] = super().resolve_function_type(function, args, kws)
        return self._calls[key]


class _NoExceptions(callconv.CPUCallConv):
    """A kernel has nobody to raise to, so what Numba would raise is a trap."""

    def return_user_exc(self, builder: Any, *_: Any, **__: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.trap"), [])
        builder.unreachable()

    return_status_propagate = return_user_exc


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        self.install_registry(mathimpl.registry)

    def get_function(self, function: Any, signature: Any, _firstcall: bool = True) -> Any:
        try:
            return super().get_function(function, signature, _firstcall)
        except NotImplementedError:
            if not _firstcall or not isinstance(function, types.Function):
                raise
        # What Numba implements with njit, such as `int`, is compiled into its shared context.
        key = function.get_impl_key(signature)
        self._defns[key] = cpu_target.target_context._defns[key]
        return super().get_function(function, signature, False)

    @property
    def call_conv(self) -> Any:
        return _NoExceptions(self)


@cache
def contexts() -> tuple[Any, Any]:
    """The typing context and the target context."""
    for name in "builtins", "iterators", "numbers", "tupleobj":
        import_module(f"numba.cpython.{name}")  # which registers its implementations
    typing_context = _TypingContext()
    target = _TargetContext(typing_context, "cpu")
    target.error_model = callconv.create_error_model("numpy", target)
    target.enable_nrt = False
    return typing_context, target
