"""Small calls, where checking and planning would take longer than the kernel.

A call with the shapes, strides and options of an earlier one is valid if that one was, and its
record differs in four addresses. So the record is kept, and run again with those filled in.
"""

from array import array
from typing import Any, NamedTuple

from headwise import arrays, problem
from headwise.arrays import Array
from headwise.cpu import attending, isa, records, schedule, store, threads
from headwise.masks import Mask
from headwise.problem import Options

_MOST_KEPT = 64
_MOST_WORK = 2**28  # multiply-adds; past this, planning is a small share of the time
_MOST_QUERIES = 2**12  # a mask's spans are kept too
_PLAIN_NUMBERS = int, float, type(None)


class _Launch(NamedTuple):
    kernel: store.Kernel
    record: array
    work: int
    threads: int
    shape: tuple[int, ...]
    out_is_like_q: bool
    alive: Any  # what the record points to, and the mask whose id may be in the key


_launches: dict[Any, _Launch] = {}
_OUT = records.word_of(records.Forward, "out")
_Q, _K, _V = (
    records.word_of(records.Forward, "call") + records.word_of(records.Call, name) for name in "qkv"
)


def attention(q: Array, k: Array, v: Array, options: Options) -> Array:
    """The output alone, for inputs on the CPU that have passed `problem.take_inputs`."""
    key = _key(q, k, v, options)
    launch = _launches.get(key)
    if launch is None or launch.threads != threads.worth(launch.work):
        return _run_and_keep(key, q, k, v, options)
    if launch.out_is_like_q:
        out = arrays.library(q).empty_like(q)
    else:
        out = arrays.empty_heads(q, launch.shape, arrays.accumulation_type(q))
    record, address = launch.record[:], records.address
    record[_OUT], record[_Q], record[_K], record[_V] = (
        address(out),
        address(q),
        address(k),
        address(v),
    )
    threads.run(launch.kernel, record, launch.threads)
    return out if launch.out_is_like_q else arrays.cast(out, q.dtype)


def _key(q: Array, k: Array, v: Array, options: Options) -> Any:
    """All that the record depends on, or None if that includes the values of an array."""
    mask, offset, bias, scale, softcap, alibi, sinks, dropout, _ = options
    if not (
        bias is alibi is sinks is softcap is None
        and type(dropout) is float
        and not dropout
        and type(scale) in _PLAIN_NUMBERS
        and (offset is None or type(offset) is int)
    ):
        return None
    if mask is not None:
        mask = mask._identity() if isinstance(mask, Mask) else None
        if mask is None:
            return None
    steps = arrays.strides
    layout = q.shape, k.shape, v.shape, steps(q), steps(k), steps(v)
    return type(q), q.dtype, layout, mask, offset, scale, isa.current().name


def _run_and_keep(key: Any, q: Array, k: Array, v: Array, options: Options) -> Array:
    call = problem.build(q, k, v, options)
    sizes, alive = call.sizes, [options.mask, call.terms]
    work = schedule.work(sizes)
    if key is None or not 0 < work <= _MOST_WORK or not 0 < sizes.n_q <= _MOST_QUERIES:
        return attending.forward(call, with_stats=False)[0]
    out, n_threads = (
        arrays.empty_heads(q, sizes.out, arrays.accumulation_type(q)),
        threads.worth(work),
    )
    plan = schedule.plan_forward(sizes, isa.current(), out.itemsize, n_threads)
    if plan.splits > 1:
        return attending.forward(call, with_stats=False)[0]
    kernel = store.kernel(plan.kernel, out.itemsize == 8)
    record = attending.forward_record(call, plan, alive, out, None)
    threads.run(kernel, record, n_threads)
    like_q = (out.dtype, out.shape, arrays.strides(out)) == (q.dtype, q.shape, arrays.strides(q))
    if len(_launches) >= _MOST_KEPT:
        _launches.clear()
    _launches[key] = _Launch(kernel, array("q", record), work, n_threads, sizes.out, like_q, alive)
    return arrays.cast(out, q.dtype)
