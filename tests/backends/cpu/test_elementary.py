import numpy as np
import pytest
from backends.cpu.probe import compiled

from headwise.backends.cpu.abi import Struct, struct
from headwise.backends.cpu.jit.elementary import exp, tanh
from headwise.backends.cpu.jit.structs import RowsField

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


@struct
class Values(Struct):
    x: RowsField
    n: int


def on_arrays(function, dtype):
    def kernel(args):
        for i in range(args.n // args.x.lanes):
            args.x[i] = function(args.x[i])

    run = compiled(kernel, Values, dtype)

    def apply(x):
        padded = np.pad(np.asarray(x, dtype), (0, 64))
        run(x=padded.ctypes.data, n=len(padded))
        return padded[:-64]

    return apply


def ulps(got, exact):
    return abs(got - exact) / abs(exact) / np.finfo(got.dtype).eps


@each_dtype
def test_exp(dtype):
    apply, flushed = on_arrays(exp, dtype), {"float32": 64, "float64": 512}[dtype] * np.log(2)
    x = -np.geomspace(1e-12, flushed - 0.01, 200_000).astype(dtype)
    # log2(e) is rounded to the dtype, so the error grows with |x|, as the result vanishes.
    assert (ulps(apply(x), np.exp(x.astype(np.longdouble))) <= 2 + abs(x) / 4).all()
    special = [0, -0.0, -flushed - 0.01, np.finfo(dtype).min, -np.inf, np.nan]
    np.testing.assert_array_equal(apply(special), [1, 1, 0, 0, 0, np.nan])


@each_dtype
def test_tanh(dtype):
    apply, x = on_arrays(tanh, dtype), np.geomspace(1e-30, 400, 200_000).astype(dtype)
    assert ulps(apply(x), np.tanh(x.astype(np.longdouble))).max() <= 3
    np.testing.assert_array_equal(apply(-x), -apply(x))
    np.testing.assert_array_equal(apply([0, np.inf, -np.inf, np.nan]), [0, 1, -1, np.nan])
