"""The kernel ABI: the C structs that Python fills and kernels read, both by field name.

Shapes, strides and options are all data here, so none of them causes a recompile.
"""

import ctypes
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, get_type_hints

from headwise.core.options import SCORE_OPTIONS
from headwise.core.sizes import MAX_LEADING_AXES

FLOAT32, FLOAT64, FLOAT16, BFLOAT16, BOOL, INTEGER = range(6)
SPAN, ARRAY, IDS, FUNCTION = range(4)

# A custom mask's table has two bits for each block of queries and keys, 16 blocks to an int32.
BLOCK_QUERIES, BLOCK_KEYS = 64, 32
SHOWS, HIDES = 1, 2

# What a scanned row holds between its first and last visible keys. See ScanArgs.
MIXED, ZEROS, GAPS = range(3)
RUN_KEYS = 32  # divides every key block

CANCELLED = 2**62  # a job counter from here on tells running jobs to stop

SPLIT_KEYS = 1152  # a multiple of every key block

HEADER_BYTES = 64  # the room of a DriverArgs or a StepHeader in a plan: a cache line

if TYPE_CHECKING:
    Axes: TypeAlias = Any
else:
    Axes = ctypes.c_int64 * MAX_LEADING_AXES  # one number per leading axis, the batch first


def split_start(split: int) -> int:
    """Split-K cuts at these keys in every call, so that a sequence's bits are its own.

    After the first 32 splits their length doubles every 16, which keeps them few.
    """
    doublings = max(split // 16 - 1, 0)
    return (split - 16 * doublings << doublings) * SPLIT_KEYS


class Struct(ctypes.Structure):
    """In a kernel it is a pointer, with an `address`, and `rows`: the kernel's row type."""

    if TYPE_CHECKING:

        def __add__(self, index: int) -> Self: ...


_C_TYPES: dict[type, Any] = {int: ctypes.c_int64, float: ctypes.c_double}
_Type = TypeVar("_Type", bound=type[Struct])


def struct(cls: _Type) -> _Type:
    """Make the class's own annotations its fields."""
    fields, inherited = get_type_hints(cls).items(), get_type_hints(cls.__mro__[1])
    cls._fields_ = [(name, _C_TYPES.get(x, x)) for name, x in fields if name not in inherited]
    return cls


@struct
class Operand(Struct):
    """An array seen as (..., heads, rows, columns). Steps are in bytes, and 0 broadcasts."""

    address: int  # 0 if there is no such array
    dtype: int
    column_step: int
    row_step: int
    head_step: int
    lead_steps: Axes
    extent: int  # see arrays.extent; only Python reads it


@struct
class Captured(Struct):
    """A number or a tensor that a user's function reads."""

    integer: int
    real: float
    address: int
    sizes: Axes
    steps: Axes
    gradient: int  # the address of a contiguous float64 array for each job
    gradient_step: int


@struct
class Closure(Struct):
    """A user's function at one call. expressions.py says how its routines are called."""

    value: int  # the address of a routine
    derivative: int  # and of the one that the backward or the jvp kernel needs
    captured: int  # the address of a Captured for each slot
    batch: int
    first_entry: int  # these three are not 0 in a slice of a call
    first_head: int
    first_key: int
    faults: int  # not 0 if an index was out of range, or a divisor 0, at a visible pair
    fault: Axes  # the (b, h, q_idx, kv_idx) of one such pair


@struct
class MaskTest(Struct):
    """A piece of the mask. Each term is a SPAN, followed by its other tests."""

    kind: int
    first: Operand  # the starts; the boolean array; the queries' ids; the table of blocks
    second: Operand  # the stops; the array's extents, if it was scanned; the keys' ids; the extents
    index: Operand  # for IDS: id * n_k + key for every key, sorted
    closure: int  # the address of a FUNCTION's


class ScoreOptions(Struct):
    """A field for each score option. One that is off is 0, or has an address of 0."""

    _fields_ = tuple(
        (name, Operand if option.is_array else ctypes.c_double)
        for name, option in SCORE_OPTIONS.items()
    )


@struct
class DropoutParams(Struct):
    threshold: int  # -1 without dropout
    keep_scale: float
    first_seed: int
    second_seed: int
    first_query: int
    first_key: int


@struct
class Params(Struct):
    """A Problem, and how its query rows are cut into tiles."""

    lead: Axes
    n_lead: int
    heads: int
    group: int  # query heads that share a tile: row r is query r // group of head r % group
    kv_group: int  # query heads that share a KV head
    n_q: int
    n_k: int
    d_k: int
    d_v: int
    n_rows: int  # query rows of one batch entry and one group
    block_rows: int  # how many of them share each block of keys while it is in cache
    job_heads: int  # how many KV heads do, if their rows lie side by side
    key_block: int
    offset: int
    q: Operand
    k: Operand
    v: Operand
    # With a page size, the first leading axis of k and v counts pages, and each entry has a row
    # of int64 page numbers.
    page_size: int
    pages: Operand
    # In a varlen call the entries share one axis of queries. This is the address of an int64 for
    # each: one past its last row.
    row_stops: int
    offsets: Operand
    chosen: Operand  # the query of each row, if not all are wanted
    bias_extents: Operand
    options: ScoreOptions
    dropout: DropoutParams
    n_terms: int
    n_tests: int
    tests: int  # the address of that many MaskTests
    score_mod: int  # the address of its Closure, or 0
    n_buffers: int  # the most that a function's routine needs


@struct
class KernelArgs(Struct):
    """What every kernel's arguments begin with: the counter from which threads draw jobs."""

    next_job: int
    n_jobs: int
    # Until job `batched_until`, a thread draws `batch` jobs at once. Neighbouring heads share cache
    # lines and pages, and a job can prefetch for the next.
    batch: int
    batched_until: int


@struct
class ForwardArgs(KernelArgs):
    out: Operand
    stats: Operand
    splits: int  # for split-K. With more than one, the results go to `partials`
    n_blocks: int  # of rows, in all the entries
    blocks: int  # in a varlen call, the address of each one's entry and first row, as int64s
    partials: Operand  # the first split's. Each row holds the output and then the stats
    split_step: int
    params: Params


@struct
class BackwardArgs(KernelArgs):
    parts: int
    round: int
    has_all_keys: int  # 0 for a block of a longer call
    group_size: int
    groups: int  # the address of (groups, group_size) numbers, each entry * kv_heads + kv_head
    out: Operand
    stats: Operand
    d_out: Operand
    d_lse: Operand
    dq: Operand
    dk: Operand
    dv: Operand
    d_bias: Operand
    delta: Operand
    params: Params


@struct
class JvpArgs(KernelArgs):
    stats: Operand
    dq: Operand  # these four are tangents, and any may be absent
    dk: Operand
    dv: Operand
    d_bias: Operand
    sums: Operand
    d_lse: Operand
    params: Params


@struct
class FunctionScanArgs(KernelArgs):
    closure: int
    extents: Operand  # as those of ScanArgs
    blocks: Operand
    params: Params


@struct
class SummarizeArgs(KernelArgs):
    parts: int  # jobs per head; each has a row of `received` and a band of the grids
    top_k: int
    n_targets: int
    grid_rows: int
    grid_columns: int
    dense: Operand  # if given, the weights themselves are the only result
    entropy: Operand
    distance: Operand
    received: Operand
    top_keys: Operand
    top_weights: Operand
    targets: Operand
    at_targets: Operand
    grid_sum: Operand
    grid_max: Operand
    params: Params


@struct
class ScanArgs(KernelArgs):
    lead: Axes
    n_lead: int
    heads: int
    n_rows: int
    total_rows: int
    job_rows: int
    n_columns: int
    n_k: int
    array: Operand
    # int32 rows of: the first visible key, one past the last, and MIXED, ZEROS or GAPS. With GAPS,
    # two numbers follow for every RUN_KEYS keys: the next key that is visible, and that is not 0.
    extents: Operand
    n_runs: int  # 0 unless one row serves every query


@struct
class DriverArgs(KernelArgs):
    """The steps of a plan follow, each a StepHeader and then its own kernel's arguments."""

    n_steps: int
    yield_thread: int  # the address of the C function that lets another thread run


@struct
class StepHeader(Struct):
    kernel: int  # its address
    running: int  # how many threads are inside it
    size: int  # bytes to the next step's header
