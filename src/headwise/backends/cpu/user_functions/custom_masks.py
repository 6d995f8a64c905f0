"""A custom mask as a `MaskTest`: each query's range of keys, and a table of its blocks.

Finding them evaluates the function at every pair, so the last few results are kept, for the other
layers and for backward. They are found by the captured values, which may change in place.
"""

import ctypes
import hashlib
import math
from typing import Any

import numpy as np

from headwise.backends.cpu import isa, threads
from headwise.backends.cpu.abi import (
    BLOCK_KEYS,
    BLOCK_QUERIES,
    FUNCTION,
    Closure,
    FunctionScanArgs,
    MaskTest,
    Params,
)
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import operand
from headwise.backends.cpu.user_functions import closures
from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.expression.graph import Traced

_MAX_SCANS = 16
_SCANNED_KEYS = 3 * BLOCK_KEYS  # at each call of the routine
_WORK_PER_PAIR = 16  # in multiply-adds
_SLOW_WORK = 2**33

_scans: dict[Any, tuple[np.ndarray, np.ndarray]] = {}


def pack(params: Params, function: Traced, q: Array, alive: list[Any]) -> MaskTest:
    """`params` has the call's sizes and offset."""
    closure = closures.pack(params, function, "mask", q, alive)
    key = function.text, *map(_digest, (*function.captured, *function.indices))
    if (found := _scans.get(key)) is None:
        found = _scan(params, function, closure, q)
        if len(_scans) >= _MAX_SCANS:
            _scans.clear()
        _scans[key] = found
    alive += found
    return MaskTest(FUNCTION, *map(operand, found), closure=ctypes.addressof(closure))


def _scan(
    call: Params, function: Traced, closure: Closure, q: Array
) -> tuple[np.ndarray, np.ndarray]:
    """(blocks, extents), for one batch entry or one head if the others are the same."""
    graph, positions = function.graph, function.indices[2]
    read = {graph[i].op for node in graph for i in node.args}
    batch = closure.batch if "b" in read or positions.ndim > 2 else 1
    heads, n_q, n_k = call.heads if "h" in read else 1, call.n_q, call.n_k
    table = math.ceil(n_q / BLOCK_QUERIES), n_k // (16 * BLOCK_KEYS) + 1
    blocks = np.zeros((batch, heads, *table), np.int32)
    extents = np.empty((batch, heads, n_q, 3), np.int32)
    args = FunctionScanArgs(blocks=operand(blocks), extents=operand(extents))
    args.n_jobs, args.closure = batch * heads * table[0], ctypes.addressof(closure)
    params = args.params
    params.lead, params.n_lead, params.heads, params.group = (batch,), 1, heads, 1
    params.n_q, params.n_rows, params.n_k = n_q, n_q, n_k
    params.offset, params.offsets, params.n_buffers = call.offset, call.offsets, call.n_buffers
    params.block_rows = isa.current().lanes(arrays.accumulation_bytes(q))
    params.key_block = _SCANNED_KEYS
    work = _WORK_PER_PAIR * batch * heads * n_q * n_k
    n_threads = threads.worth(work)
    threads.run(disk_cache.load("function_scan", q), args, n_threads, slow=work > _SLOW_WORK)
    if closure.faults:
        closures.raise_fault(closure, function)
    return blocks, extents


def _digest(x: Any) -> Any:
    if not hasattr(x, "shape"):
        return repr(x)
    stored = arrays.unexpanded(x.to_dense() if arrays.is_tensor(x) else x)
    steps = None
    if arrays.is_tensor(stored):
        spanned = arrays.extent(stored.shape, stored.stride())
        if spanned < stored.numel():  # its elements overlap, as those of `unfold` do
            stored, steps = stored.as_strided((spanned,), (1,)), stored.stride()
    data = np.ascontiguousarray(arrays.to_numpy(stored))
    return tuple(x.shape), data.shape, steps, data.dtype, hashlib.sha256(data.data).digest()
