"""A Problem as kernel arguments, and how kernels address them.

Triton compiles a kernel for each structure of these tuples, so a None costs nothing at run time.
A `batch_head` is one head of one `entry`, which is an index into the leading axes, in C order.

Triton 3.6 sets two rules for these tuples:

- Only a Call may hold a None. A tuple with one inside cannot be tested or measured.
- A tuple that holds both tuples and single values must end in a constant. Otherwise the constants
  nested in it turn into None inside loops, which can change results without an error.
"""

from collections import namedtuple
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import triton
import triton.language as tl

from headwise.core import dropout
from headwise.core.arrays import checked_address
from headwise.core.options import SCORE_OPTIONS
from headwise.core.problem import Problem

from .tiles import padded


class View(NamedTuple):
    """An array that broadcasts against the scores, by its strides."""

    data: Any
    lead: tuple[int, ...]  # innermost first
    head: int
    row: int
    column: int
    has_heads: Any  # these three are constants: whether the array varies along that axis
    has_rows: Any
    has_columns: Any


class Vectors(NamedTuple):
    """An array of (..., heads, tokens, head size), by its strides."""

    data: Any
    lead: tuple[int, ...]
    head: int
    row: int
    column: int
    width: Any  # constants: the head size,
    lanes: Any  # and the power of two that holds it
    has_heads: Any = tl.constexpr(True)


class Dropout(NamedTuple):
    first_word: int  # each as `_unspecialised` packs it
    second_word: int
    first_query: int
    first_key: int
    threshold: int
    keep_scale: float


if TYPE_CHECKING:

    class Call(Any): ...
else:
    # q, k and v are Vectors, and `lead` has the innermost axis first. A score option is a float, a
    # View or None. `one_span` is a constant: whether the mask is one span of keys for each query.
    _FIELDS = "q k v lead heads group n_q n_k terms offset dropout"
    Call = namedtuple("Call", [*_FIELDS.split(), *SCORE_OPTIONS, "one_span"])


class Place(NamedTuple):
    """Where a tile of scores lies. The queries are a column and the keys a row, or the reverse."""

    entry: Any
    head: Any  # a number, or one for each query
    queries: Any
    keys: Any
    first_key: Any


def describe(problem: Problem) -> Call:
    sizes, options = problem.sizes, problem.options

    def view(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return broadcast(x.view(torch.uint8) if x.dtype == torch.bool else x, problem)

    offset = None if options.alibi is None else options.offset
    if isinstance(offset, int):
        offset = torch.full((1, 1), offset, device=problem.q.device)
    return Call(
        *(vectors(x, problem) for x in (problem.q, problem.k, problem.v)),
        lead=sizes.lead[::-1] or (1,),
        heads=sizes.heads,
        group=sizes.group,
        n_q=sizes.n_q,
        n_k=sizes.n_k,
        terms=tuple(term.map(view) for term in problem.terms) or None,
        offset=view(offset),
        dropout=_describe_dropout(problem) if options.dropout else None,
        one_span=tl.constexpr(options.bias is None and has_plain_mask(problem)),
        **{name: view(getattr(options, name)) for name in SCORE_OPTIONS},
    )


def has_plain_mask(problem: Problem) -> bool:
    """Whether the mask is at most one span of keys for each query."""
    return len(problem.terms) < 2 and not any(term.arrays or term.ids for term in problem.terms)


def broadcast(x: torch.Tensor, problem: Problem) -> View:
    x = x.resolve_neg()
    lead, (column, row, head) = _strides(x, problem)
    varies = tl.constexpr(head != 0), tl.constexpr(row != 0), tl.constexpr(column != 0)
    return View(x, lead, head, row, column, *varies)


def vectors(x: torch.Tensor, problem: Problem) -> Vectors:
    lead, (column, row, head) = _strides(x, problem)
    width = x.shape[-1]
    return Vectors(x, lead, head, row, column, tl.constexpr(width), tl.constexpr(padded(width)))


def _strides(x: torch.Tensor, problem: Problem) -> tuple[tuple[int, ...], list[int]]:
    """Those of the leading axes, and of the last three. Innermost first; 0 where broadcast."""
    if not x.is_meta:  # a dry run, which launches nothing
        checked_address(x)
    steps = [step if size > 1 else 0 for size, step in zip(x.shape, x.stride(), strict=True)]
    steps = steps[::-1] + [0] * (3 + max(1, len(problem.sizes.lead)) - len(steps))
    return tuple(steps[3:]), steps[:3]


def _describe_dropout(problem: Problem) -> Dropout:
    words = map(_unspecialised, (*dropout.seed_words(problem.options.seed), *problem.origin))
    first, second, query, key = words
    rate = problem.options.dropout
    return Dropout(first, second, query, key, dropout.threshold(rate), dropout.keep_scale(rate))


def _unspecialised(word: int) -> int:
    """A 32-bit word inside an odd 64-bit number.

    Triton compiles anew for an integer of another width, a multiple of 16, and 1. A new seed
    must not cause that.
    """
    return 1 << 40 | word << 1 | 1


@triton.jit
def unpack_word(number: tl.tensor) -> tl.tensor:
    return (number >> 1).to(tl.uint32)


@triton.jit
def find_program(tiles: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """(entry, head, tile). Neighbouring programs read the same head, which the cache likes."""
    batch_head = tl.program_id(0) // tiles
    return batch_head // heads, batch_head % heads, tl.program_id(0) % tiles


@triton.jit
def locate(view: "View | Vectors", call: Call, entry: tl.tensor, head: tl.tensor) -> tl.tensor:
    pointer = view.data
    for axis in tl.static_range(len(call.lead)):
        pointer += tl.cast(entry % call.lead[axis], tl.int64) * view.lead[axis]
        entry = entry // call.lead[axis]
    if view.has_heads:
        pointer = pointer + tl.cast(head, tl.int64) * view.head
    return pointer


@triton.jit
def read(view: View, call: Call, at: Place) -> tl.tensor:
    """A tile of an array that broadcasts against the scores, with no axis that the array lacks."""
    pointer = locate(view, call, at.entry, at.head)
    if view.has_rows:
        pointer = pointer + at.queries.to(tl.int64) * view.row
    if view.has_columns:
        pointer = pointer + at.keys.to(tl.int64) * view.column

    if view.has_rows and view.has_columns:
        values = tl.load(pointer, (at.queries < call.n_q) & (at.keys < call.n_k), 0)
    elif view.has_rows:
        values = tl.load(pointer, at.queries < call.n_q, 0)
    elif view.has_columns:
        values = tl.load(pointer, at.keys < call.n_k, 0)
    else:
        values = tl.load(pointer)
    return values


@triton.jit
def load_vectors(view: Vectors, start: tl.tensor, tokens: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """(tokens, lanes) for a column of tokens, with 0 from `stop` on and past the head size."""
    lanes = tl.arange(0, view.lanes)[None, :]
    pointer = start + tokens.to(tl.int64) * view.row + lanes.to(tl.int64) * view.column
    return tl.load(pointer, (tokens < stop) & (lanes < view.width), 0)


@triton.jit
def store_vectors(
    view: Vectors, start: tl.tensor, tokens: tl.tensor, stop: tl.tensor, values: tl.tensor
) -> None:
    lanes = tl.arange(0, view.lanes)[None, :]
    pointer = start + tokens.to(tl.int64) * view.row + lanes.to(tl.int64) * view.column
    tl.store(pointer, values, (tokens < stop) & (lanes < view.width))


@triton.jit
def row_index(call: Call, entry: tl.tensor, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Where queries lie in a contiguous (..., heads, n_q)."""
    return (tl.cast(entry, tl.int64) * call.heads + head) * call.n_q + queries
