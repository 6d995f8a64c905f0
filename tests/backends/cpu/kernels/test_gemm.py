import itertools

import numpy as np
import pytest
from backends.cpu.probe import compiled

from headwise.backends.cpu.abi import Struct, struct
from headwise.backends.cpu.jit.structs import RowsField
from headwise.backends.cpu.kernels.gemm import gemm, gemm_transposed
from headwise.backends.cpu.kernels.prefetch import PrefetchQueue


@struct
class Product(Struct):
    transposed: int
    out: RowsField
    rescale: RowsField
    a: RowsField
    pitch: int
    m: int
    depth: int
    b: RowsField
    width: int
    prefetches: PrefetchQueue


def multiply(p):
    if p.transposed:
        gemm_transposed(
            p.out, p.rescale, p.a.scalars, p.pitch, p.m, p.depth, p.b, p.width, p.prefetches
        )
    else:
        gemm(p.out, p.rescale, p.a.scalars, p.pitch, p.m, p.depth, p.b, p.width, p.prefetches)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_register_tile_is_exact_on_integers_and_writes_only_its_rows(width, dtype):
    run, rng = compiled(multiply, Product, dtype), np.random.default_rng(0)
    lanes = width.lanes(np.dtype(dtype).itemsize)
    widths = 1, lanes // 2, lanes // 2 + 1, lanes
    for m, depth, used, transposed, adding in itertools.product(
        range(20), (0, 1, 7, 33), widths, (0, 1), (0, 1)
    ):
        shapes = (40, 40), (depth, lanes), (m + 1, lanes), (lanes,)
        a, b, out, rescale = (rng.integers(-9, 9, shape).astype(dtype) for shape in shapes)
        expected = out.copy()
        expected[:m] = adding * rescale * out[:m] + (a.T if transposed else a)[:m, :depth] @ b
        run(
            transposed=transposed,
            out=out.ctypes.data,
            rescale=rescale.ctypes.data if adding else None,
            a=a.ctypes.data,
            pitch=40,
            m=m,
            depth=depth,
            b=b.ctypes.data,
            width=used,
        )
        np.testing.assert_array_equal(out[:, :used], expected[:, :used])
