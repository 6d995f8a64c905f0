"""Three adjustments to Triton's interpreter: one makes it like a GPU, and two make it quicker."""

import dataclasses

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def adjust(patch):
    builder = interpreter.interpreter_builder
    patch.setattr(builder, "create_dot", _dot)
    # It works out overflow assertions for every integer operation, and then ignores them.
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    # It patches all of triton.language at each inner call. Once is enough.
    interpreter._patch_lang(tl.sum.fn)
    patch.setattr(interpreter.InterpretedFunction, "__call__", _call)


def _call(function, *arguments, **keywords):
    return function.rewrite()(*arguments, **keywords)


def _dot(a, b, start, *_precision):
    """One chain of fused multiply-adds for each element, as a GPU does in float32.

    NumPy's matmul sums in an order that depends on the shapes and on the CPU, so forward and
    backward would disagree on a logit's last bits, differently from machine to machine.
    """
    total = start.data.astype(np.float32)
    for column, row in zip(a.data.T.astype(np.float64), b.data.astype(np.float64), strict=True):
        total = (column[:, None] * row + total).astype(np.float32)
    return interpreter.TensorHandle(total, start.dtype.scalar)
