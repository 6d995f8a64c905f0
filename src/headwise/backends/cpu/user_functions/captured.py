"""LLVM instructions that read a function's captured values, and add to their gradients.

An index that is out of range is replaced by 0, so nothing is touched outside a tensor. One with no
elements must have sizes of 0 on every axis.
"""

from ctypes import sizeof
from functools import reduce
from itertools import cycle
from typing import Any

from llvmlite import ir

from headwise.core.expression.graph import is_float

from ..abi import Captured
from ..jit.pointers import widen_float16
from ..jit.simd import I32, I64
from .primitives import ELEMENTS, I8, aligned, convert, like, single, vector, widened

_I16 = ir.IntType(16)
_EIGHT = ir.VectorType(I64, 1)([8])
_STORED = {
    "bool": I8,
    "uint8": I8,
    "int8": I8,
    "int16": _I16,
    "int32": I32,
    "int64": I64,
    "float16": _I16,
    "bfloat16": _I16,
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


def pointer(b: Any, address: Any, kind: Any) -> Any:
    return b.inttoptr(address, kind.as_pointer())


def read(b: Any, address: Any, kind: Any = I64, skip: int = 0) -> Any:
    return b.load(pointer(b, b.add(address, I64(skip)), kind), align=1)


def write(b: Any, address: Any, value: Any) -> None:
    b.store(value, pointer(b, address, value.type), align=1)


class Slot:
    """The fields of one `Captured`, read once for a tile."""

    def __init__(self, b: Any, first: Any, slot: int, stored: str, rank: int, job: Any) -> None:
        def field(name: str, axis: int = 0, kind: Any = I64) -> Any:
            skip = slot * sizeof(Captured) + getattr(Captured, name).offset + 8 * axis
            return read(b, first, kind, skip)

        self.b, self.stored, self.address = b, stored, field("address")
        self.integer, self.real = field("integer"), field("real", kind=ELEMENTS["float64"])
        self.sizes = [single(b, field("sizes", axis)) for axis in range(rank)]
        self.steps = [single(b, field("steps", axis)) for axis in range(rank)]
        self.gradient = b.add(field("gradient"), b.mul(job, field("gradient_step")))

    def number(self, dtype: str) -> Any:
        return convert(
            self.b, single(self.b, self.real if is_float(dtype) else self.integer), dtype
        )

    def outside(self, axis: int, index: Any) -> Any:
        return self._wrapped(axis, index)[1]

    def offset(self, axis: int, index: Any) -> Any:
        return self._scaled(axis, index, self.steps[axis])

    def gradient_offset(self, axis: int, index: Any) -> Any:
        """A gradient is contiguous float64."""
        return self._scaled(axis, index, reduce(self.b.mul, self.sizes[axis + 1 :], _EIGHT))

    def load(self, offsets: list[Any], dtype: str) -> Any:
        b, element = self.b, _STORED[self.stored]
        addresses = self._addresses(self.address, offsets)
        x = ir.VectorType(element, len(addresses))(None)
        for lane, address in enumerate(addresses):
            x = b.insert_element(x, read(b, address, element), I32(lane))
        if self.stored in ("float16", "bfloat16"):
            words, floats = vector(I32, x), vector(ELEMENTS["float32"], x)
            bits = b.shl(b.zext(x, words), words([16] * words.count))
            if self.stored == "float16":
                bits = widen_float16(b, bits, floats, lambda t, n: vector(t, x)([n] * words.count))
            x = b.bitcast(bits, floats)
        return convert(b, x, dtype, signed=self.stored != "uint8")

    def add_to_gradient(self, offsets: list[Any], values: Any) -> None:
        """Lane after lane, since two may share an element."""
        b, double = self.b, ELEMENTS["float64"]
        addresses, values = self._addresses(self.gradient, offsets), convert(b, values, "float64")
        terms = [b.extract_element(values, I32(lane)) for lane in range(values.type.count)]
        while len(terms) > len(addresses):
            terms = [b.fadd(*terms[i : i + 2]) for i in range(0, len(terms), 2)]
        for address, term in zip(addresses, terms, strict=True):
            write(b, address, b.fadd(read(b, address, double), term))

    def _wrapped(self, axis: int, index: Any) -> tuple[Any, Any]:
        """The index counted from the front, and whether it is out of range."""
        b, size = self.b, widened(self.b, self.sizes[axis], index.type.count)
        index = b.select(b.icmp_signed("<", index, like(index, 0)), b.add(index, size), index)
        return index, b.icmp_unsigned(">=", index, size)

    def _scaled(self, axis: int, index: Any, step: Any) -> Any:
        b, (index, outside) = self.b, self._wrapped(axis, index)
        return b.mul(*aligned(b, [b.select(outside, like(index, 0), index), step]))

    def _addresses(self, base: Any, offsets: list[Any]) -> list[Any]:
        """One for each lane. They are summed as scalars, which is cheaper than leaving a vector."""
        b, addresses = self.b, [base]
        for offset in sorted(offsets, key=lambda x: x.type.count):
            lanes = [b.extract_element(offset, I32(i)) for i in range(offset.type.count)]
            addresses = [b.add(*pair) for pair in zip(cycle(addresses), lanes)]
        return addresses
