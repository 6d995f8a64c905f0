"""The routines of users' functions. On disk, each is found by a digest of its LLVM IR."""

import hashlib
from functools import cache
from typing import NamedTuple

from .. import isa
from ..isa import Isa
from ..jit import disk_cache, linker


class RoutineSpec(NamedTuple):
    text: str  # the function's graph
    stored: tuple[str, ...]  # the dtype of each slot's tensor, or "" for a number
    role: str  # "mask", "score", or the score's "gradient" or "tangent"
    slots: tuple[int, ...]  # the tensors that a derivative is taken by
    dtype: str  # that the kernel accumulates in
    isa: Isa
    may_wrap: bool  # see dependence.may_wrap


class Routine(NamedTuple):
    address: int
    n_buffers: int


@cache
def load(spec: RoutineSpec) -> Routine:
    with disk_cache.lock:
        from numba.core.compiler_lock import global_compiler_lock

        from . import expressions

        source, n_buffers = expressions.emit(spec)
        label = f"function-{hashlib.sha256(source.encode()).hexdigest()[:32]}"
        with global_compiler_lock:  # LLVM's context is shared with Numba's compiler
            code = disk_cache.cached(label, lambda: _compile(source))
            return Routine(linker.link(code, isa.target()), n_buffers)


def _compile(source: str) -> bytes:
    from llvmlite import binding

    from ..jit.compiler import optimise

    module, machine = binding.parse_assembly(source), linker.target_machine(isa.target())
    module.triple, module.data_layout = isa.target().triple, str(machine.target_data)
    module.verify()
    optimise(module, machine)
    return machine.emit_object(module)
