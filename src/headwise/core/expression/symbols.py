"""Stand-ins for the score and the indices, which record what a function does with them.

What a function computes from its captured tensors alone runs as usual, with autograd, and the
result is captured in turn.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from headwise.core.errors import TooLarge, Unsupported, Untraceable
from headwise.core.expression.graph import DTYPES, MAX_AXES, MAX_NODES, Node
from headwise.core.tracing import is_dynamo_tracing

OPERATIONS: dict[str, Callable[..., Any]] = {}  # by torch's names; operations.py fills it

_TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES}
_NUMBERS = {int: "int64", float: "float32"}
# promotion.py gives the narrower dtypes their own results.
COMPUTED_AS = {
    torch.bool: "bool",
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), "int64"),
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), "float32"),
    torch.float64: "float64",
}


class Tape:
    """The nodes recorded so far. Python numbers are captured, unless they are `literal`."""

    def __init__(self, name: str, nodes: tuple[Node, ...] = (), literal: bool = False) -> None:
        self.name, self.nodes, self.literal = name, list(nodes), literal
        self.captured: list[Any] = []

    def record(self, op: str, dtype: str, args: Any = (), detail: str = "") -> "Symbol":
        if len(self.nodes) >= MAX_NODES and not self.literal:
            raise TooLarge(
                f"{self.name} exceeds the limit of {MAX_NODES:,} steps; look its result up in a "
                "tensor instead"
            )
        self.nodes.append(Node(op, dtype, tuple([x.node for x in args]), detail))
        return Symbol(self, len(self.nodes) - 1, dtype)

    def dtype_of(self, x: Any) -> str:
        if isinstance(x, Symbol):
            return x.kind
        if type(x) in _NUMBERS:
            return _NUMBERS[type(x)]
        if isinstance(x, Tensor):
            if x.dtype not in COMPUTED_AS:
                raise Untraceable(
                    f"{self.name} captures a tensor of {x.dtype}, which it cannot read"
                )
            return COMPUTED_AS[x.dtype]
        if isinstance(x, (bool, np.bool_)):
            return "bool"
        if isinstance(x, (int, torch.SymInt, Integral)):
            return "int64"
        if isinstance(x, (float, torch.SymFloat, Real)):
            return "float32"
        if isinstance(x, Subtensor):
            self.refuse_array(x.tensor, len(x.indices))
        raise Untraceable(f"{self.name} works on tensors and numbers, not on {type(x).__name__}")

    def lift(self, x: Any, dtype: str) -> "Symbol":
        """`x` as a symbol of this dtype."""
        if type(x) is Symbol and x.kind == dtype and x.tape is self:
            return x
        own = self.dtype_of(x)
        if isinstance(x, Tensor):
            if x.numel() != 1:
                self.refuse_array(x, 0)
            x = self.load(x.reshape(()) if x.ndim else x, [])
        if isinstance(x, Symbol):
            if x.tape is not self:
                raise Untraceable(f"{self.name} uses a value that was kept from another call")
            return x if own == dtype else self.record("cast", dtype, [x])
        if self.literal:
            return self.record("constant", dtype, detail=repr(float(x)))
        if DTYPES.index(dtype) < DTYPES.index(own):
            return self.lift(self.lift(x, own), dtype)
        self.captured.append(x.item() if isinstance(x, np.generic) else x)
        return self.record("number", dtype, detail=str(len(self.captured) - 1))

    def load(self, tensor: Tensor, indices: list[Any]) -> "Symbol":
        if tensor.ndim > MAX_AXES:
            raise TooLarge(f"{self.name} captures a tensor of over {MAX_AXES} axes")
        for index in indices:
            if self.dtype_of(index) != "int64":
                raise Untraceable(
                    f"{self.name} must index with integers, not {self.dtype_of(index)}"
                )
        args = [self.lift(index, "int64") for index in indices]
        slots = [slot for slot, known in enumerate(self.captured) if known is tensor]
        if not slots:
            slots = [len(self.captured)]
            self.captured.append(tensor)
        return self.record("load", self.dtype_of(tensor), args, str(slots[0]))

    def refuse_array(self, tensor: Tensor, n_indices: int) -> NoReturn:
        if is_dynamo_tracing() and tuple(tensor.shape) == (0,):
            raise Unsupported(
                f"torch.compile hides a call in {self.name} from its tracer: Python's abs, F.tanh, "
                "F.sigmoid or F.hardswish. Write x.abs(), torch.tanh(x) and so on"
            )
        raise Untraceable(
            f"{self.name} uses a tensor of shape {tuple(tensor.shape)} with {n_indices} indices. "
            "It computes one score at a time, so index every axis, as in table[h, q_idx - kv_idx]"
        )


class _Recorded:
    """Sends operators and methods to OPERATIONS, so that each can be written in the others."""

    tape: Tape
    __array_ufunc__ = None  # so that `np.float32(2) * symbol` comes to __rmul__

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return apply(name_of(function), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name not in OPERATIONS:
            raise AttributeError(f"a score or an index has no attribute {name!r}")
        return lambda *args, **kwargs: apply(name, self, *args, **kwargs)


class Symbol(_Recorded):
    """One number for each pair of a query and a key."""

    def __init__(self, tape: Tape, node: int, kind: str) -> None:
        self.tape, self.node, self.kind = tape, node, kind

    @property
    def dtype(self) -> torch.dtype:
        return _TORCH_DTYPES[self.kind]


class Subtensor(_Recorded):
    """A captured tensor with its first axes indexed, as `table[h]` is in `table[h][kv_idx]`."""

    def __init__(self, tape: Tape, tensor: Tensor, indices: list[Any]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices


def name_of(function: Any) -> str:
    if function is Tensor.where:  # unlike torch.where, it takes the condition second
        return "Tensor.where"
    name = function.__name__
    return name[2:-2] if name[:2] == "__" else name


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    """Record the operation that torch has under this name."""
    if name not in OPERATIONS:
        tape = tape_of([*args, *kwargs.values()])
        raise Unsupported(
            f"{tape.name} calls {name}, which is not supported. It may use elementwise "
            "operations, out of place, and index the tensors that it captures"
        )
    if "input" in kwargs and name != "where":
        args = (kwargs.pop("input"), *args)
    return OPERATIONS[name](*args, **kwargs)


def tape_of(values: Any) -> Any:
    for x in values:
        if isinstance(x, _Recorded):
            return x.tape
        if isinstance(x, (tuple, list)) and (tape := tape_of(x)) is not None:
            return tape
    return None


def _operator(name: str) -> Callable[..., Any]:
    return lambda *args: apply(name, *args)


ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"
for _name in *ARITHMETIC, *[f"r{name}" for name in ARITHMETIC], *_OTHERS:
    setattr(_Recorded, f"__{_name}__", _operator(_name))
