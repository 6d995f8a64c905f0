"""The launch cache, for calls with few queries, whose time goes to validating and planning.

A call with the same queries' layout and options as an earlier one reuses its launch. The keys'
count and strides, the offset and the mask are launch arguments, so a growing KV cache still hits.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import forward_pass, isa, packing, threads
from headwise.backends.cpu.abi import ForwardArgs
from headwise.backends.cpu.forward_pass import Launch
from headwise.backends.cpu.operands import layout
from headwise.core import arrays, problem
from headwise.core.arrays import Array, strides
from headwise.core.mask import Mask
from headwise.core.options import Options

_MAX_ENTRIES = 64
_MAX_QUERIES = 256
_MAX_MASK_BYTES = 2**16  # the cache keeps no larger mask alive


class _Entry(NamedTuple):
    launch: Launch
    arguments: Any  # those that the launch was last given
    out_is_like_q: bool


_entries: dict[Any, _Entry] = {}


def attention(q: Array, k: Array, v: Array, options: Options) -> Array:
    if (plain := options_key(options)) is None:
        return forward_pass.forward(problem.build(q, k, v, options), with_stats=False)[0]
    mask, offset, others = plain
    in_numpy = isinstance(q, np.ndarray)
    steps = strides if in_numpy else type(q).stride
    key = q.dtype, q.shape, steps(q), isa.current().name, isa.bfloat16_mode(), others
    arguments = k.shape, v.shape, steps(k), steps(v), mask, offset
    entry = _entries.get(key)
    if entry and (
        entry.arguments != arguments or entry.launch.threads != threads.worth(entry.launch.work)
    ):
        launch = _with_arguments(entry.launch, q, k, v, options)
        entry = launch and _keep(key, _Entry(launch, arguments, entry.out_is_like_q))
    if not entry:
        return _miss(key, arguments, problem.build(q, k, v, options))
    if entry.out_is_like_q:
        out = (np if in_numpy else sys.modules["torch"]).empty_like(q)
        entry.launch.run(q, k, v, out)
        return out
    out = arrays.empty_heads(q, entry.launch.sizes.out, arrays.accumulation_dtype(q))
    entry.launch.run(q, k, v, out)
    return arrays.cast(out, q.dtype)


def options_key(options: Options) -> tuple[Any, int | None, Any] | None:
    """The mask's identity, the offset and the rest; or None if such a launch is not cached."""
    mask, offset, others = options.mask, options.offset, options[2:]
    for x in others:
        if x is not None and type(x) is not float:
            return None
    mask = () if mask is None else mask._identity() if isinstance(mask, Mask) else None
    if mask is None or options.dropout or not (offset is None or type(offset) is int):
        return None
    return mask, offset, others


def _miss(key: Any, arguments: Any, call: problem.Problem) -> Array:
    q, sizes = call.q, call.sizes
    has_arrays = any(hasattr(x, "shape") for x in call.options)  # as a bias of one float becomes
    if sizes.n_q > _MAX_QUERIES or 0 in sizes.rows or has_arrays:
        return forward_pass.forward(call, with_stats=False)[0]
    out = arrays.empty_heads(q, sizes.out, arrays.accumulation_dtype(q))
    launch = forward_pass.plan(call, out, None)
    launch.run(q, call.k, call.v, out)
    _keep(key, _Entry(launch, arguments, (out.dtype, out.shape, strides(out)) == key[:3]))
    return arrays.cast(out, q.dtype)


def _with_arguments(old: Launch, q: Array, k: Array, v: Array, options: Options) -> Launch | None:
    """None if k and v differ from the old ones in more than their token count and strides."""
    sizes, frame, terms = problem.lower_mask(q, k, v, options)
    if sizes != old.sizes._replace(n_k=sizes.n_k):
        return None
    args, alive = ForwardArgs.from_buffer_copy(old.args), list[Any]()
    params = args.params
    params.n_k, params.offset = sizes.n_k, frame.offset
    params.k, params.v = layout(k.shape, strides(k), k.dtype), layout(v.shape, strides(v), v.dtype)
    packing.pack_mask(params, terms, q, alive)
    return forward_pass.plan_jobs(args, sizes, terms, q, alive)


def _keep(key: Any, entry: _Entry) -> _Entry:
    if len(_entries) >= _MAX_ENTRIES:
        _entries.clear()
    if sum(getattr(x, "nbytes", 0) for x in entry.launch.alive) <= _MAX_MASK_BYTES:
        _entries[key] = entry
    else:  # the next call packs its mask again
        _entries[key] = entry._replace(launch=entry.launch._replace(alive=[]), arguments=None)
    return entry
