"""Products of tiles, and running sums that stay accurate over thousands of tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LARGEST = tl.constexpr((2 - 2**-23) * 2**127)


class Sum(NamedTuple):
    """Kahan's compensated sum. A plain one breaks float32's accuracy rule at 32,768 keys."""

    rounded: Any
    lost: Any  # what rounding has dropped so far; it joins the next term


@triton.jit
def start_sum(zeros: tl.tensor) -> Sum:
    return Sum(zeros, zeros)


@triton.jit
def add(total: Sum, term: tl.tensor) -> Sum:
    term += total.lost
    value = total.rounded + term
    lost = term - (value - total.rounded)
    return Sum(value, tl.where(tl.abs(value) <= LARGEST, lost, 0.0))  # inf must not turn to NaN


@triton.jit
def scaled(total: Sum, factor: tl.tensor) -> Sum:
    return Sum(total.rounded * factor, total.lost * factor)


@triton.jit
def add_product(total: Sum, a: tl.tensor, b: tl.tensor) -> Sum:
    """total + a @ b. For 16 bits, `a` is rounded and the matrix unit's own sum is enough."""
    if b.dtype == tl.float32:
        total = add(total, tl.dot(a, b, input_precision="ieee"))
    else:
        total = Sum(tl.dot(a.to(b.dtype), b, total.rounded), total.lost)
    return total


@triton.jit
def pair_products(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b.T. Left to itself, tl.dot would round float32 operands to TF32."""
    return tl.dot(a, tl.trans(b), input_precision="ieee")
