"""The instructions on pairs of bfloat16s: their results, and the code that they compile to."""

import platform
import re

import numpy as np
import pytest
import torch
from backends.cpu.probe import BFLOAT16_MODES, compiled

from headwise.backends.cpu import isa
from headwise.backends.cpu.abi import Struct, struct
from headwise.backends.cpu.jit import compiler, linker
from headwise.backends.cpu.jit.bfloat16 import as_pairs, round_lanes, round_rows
from headwise.backends.cpu.jit.simd import add_outer
from headwise.backends.cpu.jit.structs import RowsField

N, TINY = 4096, 2.0**-126
SPECIAL = [0.0, -0.0, 1.0, -1.0, TINY, -TINY, TINY / 2, 2.0**-24, 2.0**127, np.inf, np.nan]


@struct
class Operands(Struct):
    n: int
    total: RowsField
    x: RowsField
    y: RowsField


def dot(p):
    for i in range(p.n // p.x.lanes):
        p.total[i] = add_outer((p.total[i],), (as_pairs(p.x)[i],), (as_pairs(p.y)[i],))[0]


def round_both_ways(p):
    for i in range(p.n // p.x.lanes):
        as_pairs(p.total)[i] = round_rows(p.x, p.x[i], p.y[i])
        as_pairs(p.x).halves[i] = round_lanes(p.x, p.x[i])


def run(kernel, mode, **arrays):
    addresses = {name: x.data_ptr() for name, x in arrays.items()}
    compiled(kernel, Operands, "bfloat16", mode)(n=N, **addresses)


def flush(x):
    return torch.where(x.abs() < TINY, x * 0, x)


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert (got.signbit() == wanted.signbit())[~got.isnan()].all()


@pytest.mark.parametrize("mode", BFLOAT16_MODES)
def test_the_dot_product_adds_the_high_halves_first_and_flushes_denormals(width, mode):
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((N, 5)) * 2.0 ** rng.integers(-6, 6, (N, 5))
    numbers[: N // 2] = rng.choice(SPECIAL, (N // 2, 5))
    numbers[-1] = 1, 2.0**-24, -1, 1, 1  # 2**-24 in this order, and 0 in the other
    numbers = torch.from_numpy(numbers)
    total, x, y = numbers[:, 0].float(), numbers[:, 1:3].bfloat16(), numbers[:, 3:].bfloat16()
    wanted = flush(total)
    for half in 1, 0:  # float64 holds the product exactly
        exact = wanted + flush(x[:, half].double()) * flush(y[:, half].double())
        if mode == "native":  # x86 detects underflow after rounding with an unbounded exponent
            exact = torch.where((exact * 2.0**64).float().abs() < TINY * 2.0**64, exact * 0, exact)
        wanted = flush(exact.float())
    run(dot, mode, total=total, x=x, y=y)
    assert_same(total, wanted)
    assert total[-1] == 2.0**-24


@pytest.mark.parametrize("mode", BFLOAT16_MODES)
def test_rounding_is_to_nearest_even_and_keeps_nan(width, mode):
    bits = np.random.default_rng(0).integers(0, 2**32, (2, N), np.uint32)
    bits[:, ::3] = bits[:, ::3] & 0xFFFF0000 | 0x8000  # ties
    bits[:, :6] = 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0xFF800000, 0x807FFFFF, 0x00800000
    x, y = torch.from_numpy(bits.view(np.float32))
    wanted, pairs = flush(torch.stack([x, y], 1)).bfloat16(), torch.empty(N, 2).bfloat16()
    run(round_both_ways, mode, total=pairs, x=x, y=y)
    assert_same(pairs, wanted)
    assert_same(x.view(torch.bfloat16)[:N], wanted[:, 0])


def inner_loops(assembly):
    """The instructions of each block that jumps back to its own start."""
    parts = re.split(r"^(\.LBB\w+):", assembly, flags=re.MULTILINE)[1:]
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        if jump := re.search(rf"\tj\w+\t{label}$", block, re.MULTILINE):
            yield block[: jump.end()]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM for x86")
def test_the_gemm_for_zen_4_uses_the_instruction_and_does_not_spill():
    features = ",".join(f"+{name}" for name in [*isa._x86_levels()["x86-64-v4"], "avx512bf16"])
    target = isa.choose_target(isa.Host(isa.host().triple, "znver4", features), None, None)
    module = compiler.build(
        isa.KernelSpec("prefill", "bfloat16", isa.ISAS["avx512"], "native"), target
    )
    assembly = linker.target_machine(target).emit_assembly(module)
    loops = [loop for loop in inner_loops(assembly) if "vdpbf16ps" in loop]
    assert sum(loop.count("vdpbf16ps") % 24 == 0 for loop in loops) >= 2  # Q Kᵀ and P V
    for loop in loops:
        assert not re.search(r"%zmm\d+, .*\(|\(%rsp\).*%zmm|vfmadd", loop), loop
    assert "vcvtne2ps2bf16" in assembly
