"""The instruction sets that the kernels are shaped for, and which one this machine has."""

import os
import platform
from functools import cache
from typing import NamedTuple


class Isa(NamedTuple):
    name: str
    register_bytes: int
    tile_registers: int  # across one row of a tile; six rows of sums and one operand must fit
    key_block: int  # keys per score tile, which with its queries should stay in the L1 cache
    few_rows: int  # up to this many query rows per KV head, the decode kernel is the faster

    @property
    def few_tokens(self) -> int:
        """Up to this many, a projection takes dot products instead of filling a tile's lanes."""
        return self.register_bytes // 8

    def lanes(self, itemsize: int) -> int:
        """Queries per tile."""
        return self.register_bytes * self.tile_registers // itemsize


ISAS = {
    isa.name: isa
    for isa in [
        Isa("avx512", register_bytes=64, tile_registers=4, key_block=96, few_rows=16),
        Isa("avx2", register_bytes=32, tile_registers=2, key_block=128, few_rows=12),
        Isa("neon", register_bytes=16, tile_registers=4, key_block=96, few_rows=8),
    ]
}


class KernelSpec(NamedTuple):
    """One compiled kernel."""

    name: str  # of its module in kernels/
    dtype: str  # of its products' operands. "bfloat16" accumulates in float32
    isa: Isa
    bfloat16: str = ""  # for that dtype, "native" or "emulate"


DECODE_LANES = 4
DECODE_KEY_BLOCK = 64


class Target(NamedTuple):
    """What LLVM generates code for."""

    triple: str
    cpu: str
    features: str


@cache
def target() -> Target:
    """This machine, or the one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    from llvmlite import binding

    cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), cpu or binding.get_host_cpu_name(), features)


@cache
def current() -> Isa:
    """The machine's widest, unless HEADWISE_ISA names another. Any width runs on any CPU."""
    if forced := os.environ.get("HEADWISE_ISA"):
        if forced not in ISAS:
            raise ValueError(f"HEADWISE_ISA is {forced!r}; choose one of {', '.join(ISAS)}")
        return ISAS[forced]
    if platform.machine().lower() in ("arm64", "aarch64"):
        return ISAS["neon"]
    return ISAS["avx512" if "+avx512f" in target().features.split(",") else "avx2"]


def host_features() -> set[str]:
    return {name[1:] for name in target().features.split(",") if name.startswith("+")}


@cache
def bfloat16_mode() -> str:
    """How bfloat16 inputs are multiplied: "native", "emulate", or "off", which widens them."""
    from llvmlite import binding

    has_instruction = "avx512bf16" in host_features()
    forced = os.environ.get("HEADWISE_BF16")
    if not forced:  # vdpbf16ps is known to pay only on AMD's Zen cores
        return "native" if has_instruction and "znver" in binding.get_host_cpu_name() else "off"
    if forced not in ("native", "emulate", "off"):
        raise ValueError(f"HEADWISE_BF16 is {forced!r}; choose one of native, emulate, off")
    if forced == "native" and not has_instruction:
        raise ValueError("HEADWISE_BF16 is 'native', but this CPU has no AVX512-BF16")
    return forced
