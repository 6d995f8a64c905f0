"""AMD's zentorch, whose attention multiplies bfloat16 without widening it."""

import torch

from benchmarks.peers import CannotRun
from benchmarks.rows import Workload
from benchmarks.timing import Call
from headwise.backends.cpu import isa


def attention(work: Workload) -> Call:
    """For the dense rows."""
    import zentorch  # noqa: F401  (it registers the operator)

    if work.row.dtype == "bfloat16" and not isa.host().has("avx512bf16"):
        raise CannotRun("its bfloat16 kernel needs a CPU with AVX512-BF16")
    sdpa, causal = torch.ops.zentorch.zentorch_sdpa, work.row.pattern == "causal"
    call = work.call(lambda q, k, v: sdpa(q, k, v, 0.0, causal)[0])
    try:
        call()
    except RuntimeError as refusal:
        raise CannotRun(str(refusal).partition("\n")[0]) from refusal
    return call
