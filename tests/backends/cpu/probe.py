"""Compiles a test's own kernel, so that a routine can be run on its own."""

import ctypes
from types import SimpleNamespace

from headwise.backends.cpu import isa
from headwise.backends.cpu.jit import compiler, linker

BFLOAT16_MODES = ["emulate", *["native"] * ("avx512bf16" in isa.host_features())]


def compiled(kernel, args_type, dtype, bfloat16=""):
    """A function that runs `kernel` on the fields that it is given."""
    source = SimpleNamespace(kernel=kernel, ARGS=args_type)
    code = compiler.compile_object(
        isa.KernelSpec("probe", dtype, isa.current(), bfloat16), isa.target(), source
    )
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(linker.link(code, isa.target()))
    return lambda **fields: entry(ctypes.byref(args_type(**fields)))
