"""What Python hands to a kernel: flat records of 64-bit words.

A kernel reads these fields by name. A record inside another lies in line, and Python gives it as
bytes. Shapes, strides and options are all data here, so none of them causes a recompile.
"""

import struct
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from headwise.core.arrays import Array, name_of, strides
from headwise.core.problem import MAX_LEADING_AXES

FLOAT32, FLOAT64, FLOAT16, BFLOAT16, BOOL, INTEGER = range(6)
_KINDS = {
    "float32": FLOAT32,
    "float64": FLOAT64,
    "float16": FLOAT16,
    "bfloat16": BFLOAT16,
    "bool": BOOL,
    "int32": INTEGER,
    "int64": INTEGER,
}

SPAN, ARRAY, IDS = range(3)


class Record:
    """A subclass's annotations are its fields."""

    rows: Any  # in a kernel: the row type, which sets its precision and SIMD width
    address: int

    @classmethod
    def pack(cls, *fields: int | float | bytes) -> bytes:
        """The last field is always a record, and may run on past its size."""
        return _head_format(cls).pack(*fields[:-1]) + fields[-1]  # type: ignore[arg-type, operator]

    if TYPE_CHECKING:

        def __add__(self, index: int) -> Self:
            """In a kernel: the record that many places on."""


class Axes(Record):
    """One number for each leading axis, the batch first and then outward."""

    if TYPE_CHECKING:

        def __getitem__(self, axis: int) -> int: ...


class Operand(Record):
    """An array seen as (..., heads, rows, columns). Steps are in bytes, and 0 broadcasts."""

    address: int  # 0 if there is no such array
    kind: int
    column_step: int
    row_step: int
    head_step: int
    lead_steps: Axes


class Test(Record):
    """A piece of the mask. Each term is a SPAN, followed by its ARRAY and IDS tests."""

    kind: int
    first: Operand  # the starts; the boolean array; the queries' ids
    second: Operand  # the stops; the array's extents, if it was scanned; the keys' ids


class Queue(Record):
    """Threads draw jobs from here. It comes first in every kernel's record."""

    next_job: int
    n_jobs: int


class Call(Record):
    """A Problem, and how its query rows are cut into tiles."""

    lead: Axes
    n_lead: int
    heads: int
    group: int  # query heads that share a tile: row r is query r // group of head r % group
    kv_group: int  # query heads that share a key head
    n_q: int
    n_k: int
    d_k: int
    d_v: int
    n_rows: int  # query rows of one batch entry and one group
    block_rows: int  # how many of them share each block of keys while it is in cache
    key_block: int
    offset: int
    scale: float
    softcap: float
    drop_threshold: int  # -1 without dropout
    drop_gain: float
    first_seed: int
    second_seed: int
    first_query: int
    first_key: int
    q: Operand
    k: Operand
    v: Operand
    offsets: Operand
    chosen: Operand  # the queries that the rows stand for, if not all
    bias: Operand
    bias_extents: Operand
    alibi: Operand
    sinks: Operand
    n_terms: int
    n_tests: int
    tests: Test  # n_tests of them


class Forward(Record):
    queue: Queue
    splits: int  # the keys are cut in this many parts, each with its own out and stats
    split_keys: int
    out: Operand  # the first part's
    stats: Operand
    out_split_step: int
    stats_split_step: int
    call: Call


class Merge(Record):
    queue: Queue
    lead: Axes
    n_lead: int
    heads: int
    n_q: int
    d_v: int
    splits: int
    parts: int  # the address of a contiguous (splits, rows, d_v)
    part_stats: int  # and of (splits, rows, 2)
    out: Operand
    stats: Operand


class Backward(Record):
    queue: Queue
    parts: int
    round: int
    team_size: int
    teams: int  # the address of (teams, team_size) numbers, each entry * kv_heads + kv_head
    out: Operand
    stats: Operand
    d_out: Operand
    d_lse: Operand
    dq: Operand
    dk: Operand
    dv: Operand
    d_bias: Operand
    delta: Operand
    call: Call


class Summarize(Record):
    queue: Queue
    parts: int  # jobs to a head; each has a row of `received` and a band of the grids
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
    call: Call


class Scan(Record):
    queue: Queue
    lead: Axes
    n_lead: int
    heads: int
    n_rows: int
    total_rows: int
    job_rows: int
    n_columns: int
    n_k: int
    array: Operand
    extents: Operand  # int32 rows of: first visible key, one past the last, whether all 0 between


@cache
def words(record: Any) -> int:
    """The size of a record type, or of a plain field's."""
    if record is Axes:
        return MAX_LEADING_AXES
    return sum(map(words, record.__annotations__.values())) if issubclass(record, Record) else 1


def word_of(record: Any, field: str) -> int:
    """Where a field starts."""
    declared = record.__annotations__
    return sum(map(words, list(declared.values())[: list(declared).index(field)]))


@cache
def _head_format(record: Any) -> struct.Struct:
    codes = {int: "q", float: "d"}
    fields = list(record.__annotations__.values())[:-1]
    return struct.Struct("".join(codes.get(field) or f"{8 * words(field)}s" for field in fields))


def queue(n_jobs: int) -> bytes:
    return _PAIR.pack(0, n_jobs)


@lru_cache(maxsize=64)
def axes(lead: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(lead)}q", *lead[::-1]).ljust(8 * MAX_LEADING_AXES, b"\0")


def address(x: Array) -> int:
    if isinstance(x, np.ndarray):
        return x.__array_interface__["data"][0]
    first = x.data_ptr()
    if not first and x.numel():
        raise TypeError(
            f"this {type(x).__name__} has no memory of its own; give a plain tensor, "
            "as .to_local() or .clone() makes"
        )
    return first


def operand(x: Array | None) -> bytes:
    """The caller keeps `x` alive while the kernel runs."""
    return ABSENT if x is None else _WORD.pack(address(x)) + _layout(x.shape, strides(x), x.dtype)


@lru_cache(maxsize=512)
def _layout(shape: tuple[int, ...], given: tuple[int, ...], dtype: Any) -> bytes:
    unit = 1 if isinstance(dtype, np.dtype) else dtype.itemsize  # torch counts in elements
    steps = [0 if size == 1 else unit * step for size, step in zip(shape, given, strict=True)]
    packed = struct.pack(f"{len(steps) + 1}q", _KINDS[name_of(dtype)], *steps[::-1])
    return packed.ljust(len(ABSENT) - 8, b"\0")


_WORD, _PAIR = struct.Struct("Q"), struct.Struct("qq")
ABSENT = bytes(8 * words(Operand))
