"""From a kernel's Python source to an object file that needs only the C library."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest import mock

from llvmlite import binding
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock

from ..isa import DECODE_LANES, KernelSpec, Target
from . import routines
from .contexts import contexts
from .linker import ENTRY, target_machine
from .pointers import Machine, PointerType
from .structs import StructType

_ENTRY = """
declare ptr @"{kernel}"(ptr)
define void @{entry}(ptr %args) {{
  call ptr @"{kernel}"(ptr %args)
  ret void
}}
"""


def build(spec: KernelSpec, target: Target, source: Any = None) -> Any:
    """The optimised LLVM module. A `source`, with `kernel` and `ARGS`, replaces the named one."""
    source = source or import_module(f"headwise.backends.cpu.kernels.{spec.name}")
    real = types.float64 if spec.dtype == "float64" else types.float32
    lanes = DECODE_LANES if spec.name == "decode" else spec.isa.lanes(real.bitwidth // 8)
    converts = "+f16c" in target.features or target.triple.startswith(("aarch64", "arm64"))
    rows = PointerType(real, lanes, Machine(spec.isa.register_bytes, converts, spec.bfloat16))
    # Numba compiles some operations with njit, which NUMBA_DISABLE_JIT turns off.
    with global_compiler_lock, mock.patch.object(config, "DISABLE_JIT", False), _without_gc():
        for context in contexts():
            context.refresh()  # the import may have registered types
        kernel = routines.instantiate(source.kernel, (StructType(source.ARGS, rows),), "")
        module = binding.parse_assembly(_ENTRY.format(kernel=kernel.symbol, entry=ENTRY))
        _link_with_callees(module, kernel, target, set())
        machine = target_machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != ENTRY:
                value.linkage = "internal"
        optimise(module, machine)
    return module


def optimise(module: Any, machine: Any) -> None:
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)


def _link_with_callees(module: Any, library: Any, target: Target, linked: set[Any]) -> None:
    if library in linked:
        return
    linked.add(library)
    if not isinstance(library, routines.Instance):
        module.link_in(library._get_module_for_linking(), preserve=True)
        return
    # llvmlite has no way to give a function this attribute but in the text.
    tuning = f' "tune-cpu"="{target.tuning}"' if target.tuning else ""
    module.link_in(binding.parse_assembly(library.source.replace("\n{\n", tuning + "\n{\n")))
    for callee in library.callees:
        _link_with_callees(module, callee, target, linked)


@contextmanager
def _without_gc() -> Iterator[None]:
    """Compiling makes many objects that stay alive, which the collector would scan in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def compile_object(spec: KernelSpec, target: Target, source: Any = None) -> bytes:
    return target_machine(target).emit_object(build(spec, target, source))
