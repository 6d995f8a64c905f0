"""A routine computes what Python computes."""

import itertools

import numpy as np
import pytest
from backends.cpu.probe import compiled
from numba.core.errors import UnsupportedError

from headwise.backends.cpu.abi import Struct, struct
from headwise.backends.cpu.jit.routines import routine
from headwise.backends.cpu.jit.structs import RowsField


@struct
class Numbers(Struct):
    a: int
    b: int
    c: int
    out: RowsField


def ranges(a, b, c):
    total = 0
    for i in range(a, b, c):
        for j in range(i):
            if j == 3:
                break
            total += i * j
        else:
            total -= 100
    twice = range(a, b)
    for i in twice:
        for j in twice:
            total += i * j + 1
    return total


def swaps(a, b, c):
    pair = a, (b, 0.5)
    while c > 0:
        a, b, c = b, a + b, c - 1
        pair = b, (pair[0], pair[-1][1] * 2)
    for x in a, b:
        c += x
    return c + pair[1][0] + pair[1][1]


def arithmetic(a, b, c):
    if a > 0:
        sometimes = a / 2
    quotient, remainder = divmod(a, c)
    extremes = min(a, b, c) + 10 * max(a, 0.5) + abs(b) + int(b / 2)
    return extremes + b // c * 7 + b % c + quotient * remainder + (sometimes if a > 0 else -b)


@pytest.mark.parametrize("function", [ranges, swaps, arithmetic])
def test_against_python(function):
    lowered = routine(function)

    def kernel(args):
        args.out.scalars[0] = lowered(args.a, args.b, args.c)

    run, out = compiled(kernel, Numbers, "float64"), np.zeros(1)
    for a, b, c in itertools.product((-7, 0, 1, 6), (-4, 0, 6, 7), (-3, -1, 1, 2, 5)):
        run(a=a, b=b, c=c, out=out.ctypes.data)
        assert out[0] == function(a, b, c), (a, b, c)


def test_what_a_kernel_cannot_contain_is_refused():
    def kernel(args):
        if args.a:
            raise ValueError

    with pytest.raises(UnsupportedError, match="raise"):
        compiled(kernel, Numbers, "float64")
