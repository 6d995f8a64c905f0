"""Loading the CPU kernels ahead of use, so that no later call waits for the compiler."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from headwise.backends.cpu import checks
from headwise.backends.cpu.jit import disk_cache
from headwise.core.arrays import dtype_name
from headwise.core.errors import Unsupported


def precompile() -> None:
    """Load every CPU kernel for float32, float16 and bfloat16, compiling those that are not cached.

    Call it before a server forks or takes requests. `headwise.accelerate` does the same for what
    its model needs. Each `score_mod` and custom mask still compiles on its own first use.
    """
    for dtype in "float32", "bfloat16":
        for name in checks.kernels(dtype):
            disk_cache.load_for(name, dtype)


def precompile_inference(parameters: Iterable[Any]) -> None:
    """Load what a model with these parameters may need for inference on the CPU."""
    dtypes = {dtype_name(x) for x in parameters if x.is_cpu and x.is_floating_point()}
    if "bfloat16" in dtypes:  # inside a whole block, attention is in float32
        dtypes.add("float32")
    for dtype in dtypes:
        for name in checks.kernels("float64" if dtype == "float64" else "float32"):
            if checks.CASES[name].in_inference:
                with suppress(Unsupported):  # calls that need it will be left to torch
                    disk_cache.load_for(name, dtype)
