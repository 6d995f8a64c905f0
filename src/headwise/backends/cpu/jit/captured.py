"""LLVM instructions that read a function's captured values, and add to their gradients.

An index that is out of range is replaced by 0, so nothing is touched outside a tensor.
"""

from ctypes import sizeof
from typing import Any

from llvmlite import ir

from headwise.core.expression.graph import is_float

from ..abi import Captured
from .pointers import widen_float16
from .primitives import ELEMENTS, I1, I8, aligned, convert, like, single, vector, widened
from .simd import I32, I64

_I16 = ir.IntType(16)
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

    def outside(self, indices: list[Any]) -> Any:
        b, found = self.b, ir.VectorType(I1, 1)([0])
        for _, outside in self._wrapped(indices):
            found = b.or_(*aligned(b, [found, outside]))
        return found

    def load(self, indices: list[Any], dtype: str) -> Any:
        b, element = self.b, _STORED[self.stored]
        offsets = self._offsets(indices, self.steps)
        x = vector(element, offsets)(None)
        for lane in map(I32, range(offsets.type.count)):
            address = b.add(self.address, b.extract_element(offsets, lane))
            x = b.insert_element(x, read(b, address, element), lane)
        if self.stored in ("float16", "bfloat16"):
            words, floats = vector(I32, x), vector(ELEMENTS["float32"], x)
            bits = b.shl(b.zext(x, words), words([16] * words.count))
            if self.stored == "float16":
                bits = widen_float16(b, bits, floats, lambda t, n: vector(t, x)([n] * words.count))
            x = b.bitcast(bits, floats)
        return convert(b, x, dtype, signed=self.stored != "uint8")

    def add_to_gradient(self, indices: list[Any], values: Any) -> None:
        """Lane after lane, since two may share an element."""
        b, double = self.b, ELEMENTS["float64"]
        steps = [ir.VectorType(I64, 1)([8])]
        for size in self.sizes[:0:-1]:
            steps.insert(0, b.mul(steps[0], size))
        offsets, values = self._offsets(indices, steps), convert(b, values, "float64")
        terms = [b.extract_element(values, I32(lane)) for lane in range(values.type.count)]
        while len(terms) > offsets.type.count:
            terms = [b.fadd(*terms[i : i + 2]) for i in range(0, len(terms), 2)]
        for lane, term in enumerate(terms):
            address = b.add(self.gradient, b.extract_element(offsets, I32(lane)))
            write(b, address, b.fadd(read(b, address, double), term))

    def _wrapped(self, indices: list[Any]) -> list[tuple[Any, Any]]:
        """Each index counted from the front, and whether it is out of range."""
        b, pairs = self.b, []
        for index, size in zip(indices, self.sizes, strict=True):
            size = widened(b, size, index.type.count)
            index = b.select(b.icmp_signed("<", index, like(index, 0)), b.add(index, size), index)
            pairs.append((index, b.icmp_unsigned(">=", index, size)))
        return pairs

    def _offsets(self, indices: list[Any], steps: list[Any]) -> Any:
        b, total = self.b, ir.VectorType(I64, 1)([0])
        for (index, _), step in zip(self._wrapped(indices), steps, strict=False):
            total = b.add(*aligned(b, [total, b.mul(*aligned(b, [index, step]))]))
        outside, total = aligned(b, [self.outside(indices), total])
        return b.select(outside, like(total, 0), total)
