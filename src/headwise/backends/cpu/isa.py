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
    tuning: str = ""  # the CPU to schedule and unroll for, if not `cpu`; it adds no instructions


# A level's own tuning leaves the GEMM's loops rolled up, and prefers 256-bit vectors. These are the
# CPUs that the kernels were tuned on.
_TUNING = {"x86-64-v4": "znver4", "x86-64-v3": "znver3"}


def _x86_levels() -> dict[str, list[str]]:
    """The features of each level of the x86-64 psABI, highest level first."""
    v1 = "cmov cx8 fxsr mmx sse sse2"
    v2 = f"{v1} cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
    v3 = f"{v2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"
    v4 = f"{v3} avx512bw avx512cd avx512dq avx512f avx512vl"
    levels = {"x86-64-v4": v4, "x86-64-v3": v3, "x86-64-v2": v2, "x86-64": v1}
    return {name: features.split() for name, features in levels.items()}


class Host(NamedTuple):
    """The CPU that this process runs on, in LLVM's names."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def vendor(self) -> str:
        """On x86-64 "amd" or "intel", since only AMD's designs have SSE4a. Elsewhere empty."""
        if not self.triple.startswith("x86_64"):
            return ""
        return "amd" if self.has("sse4a") else "intel"


@cache
def host() -> Host:
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return Host(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@cache
def target() -> Target:
    """The host's ISA level, or the CPU that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES describe."""
    return choose_target(
        host(), os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    )


def choose_target(host: Host, cpu: str | None, features: str | None) -> Target:
    """Every CPU of one level gets the same target, and so the same cached kernels."""
    if features is None and cpu == "generic":
        features = ""
    if features is not None:
        return Target(host.triple, cpu or host.cpu, features)
    if host.triple.startswith(("aarch64", "arm64")) and not cpu:
        return Target(host.triple, "generic", "+neon")
    for level, needed in _x86_levels().items() if host.triple.startswith("x86_64") else ():
        if (not cpu or cpu == level) and all(map(host.has, needed)):
            flags = [f"+{feature}" for feature in needed]
            if level == "x86-64-v4":
                flags.append("-prefer-256-bit")  # for code that is built without `tuning`
                if not cpu and host.has("avx512bf16"):
                    flags.append("+avx512bf16")
            return Target(host.triple, level, ",".join(flags), _TUNING.get(level, ""))
    return Target(host.triple, cpu or host.cpu, host.features)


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
    """All of the host's, even those in no level, such as AMX; or what Numba's variables give."""
    own_level = target() == choose_target(host(), None, None)
    features = host().features if own_level else target().features
    return {name[1:] for name in features.split(",") if name.startswith("+")}


@cache
def bfloat16_mode() -> str:
    """How bfloat16 inputs are multiplied: "native", "emulate", or "off", which widens them."""
    has_instruction = "+avx512bf16" in target().features.split(",")
    forced = os.environ.get("HEADWISE_BF16")
    if not forced:  # vdpbf16ps is known to pay only on AMD's Zen cores
        return "native" if has_instruction and host().cpu.startswith("znver") else "off"
    if forced not in ("native", "emulate", "off"):
        raise ValueError(f"HEADWISE_BF16 is {forced!r}; choose one of native, emulate, off")
    if forced == "native" and not has_instruction:
        raise ValueError("HEADWISE_BF16 is 'native', but this CPU has no AVX512-BF16")
    return forced
