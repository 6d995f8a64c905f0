"""transformers' mask predicates, read back as `headwise.masks`.

A predicate is a tree of closures over absolute positions. Each is known by its code object, and
its parameters are read from its cells. One that is not known here is materialized instead.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from headwise import masks
from headwise.core import tracing
from headwise.masks import Mask

Predicate = Callable[..., Tensor]


class UnknownPattern(Exception):
    """The predicate has no known equal among `headwise.masks`."""


class Layout(NamedTuple):
    """Where a call's queries and keys lie."""

    batch: int
    n_q: int
    n_k: int
    offset: int | Tensor  # the first query's position, counted from the first key
    first_key: int  # its absolute position; above 0 once a sliding cache has dropped keys
    packed: bool = False  # whether the result will be confined to packed sequences
    positions: Tensor | None = None  # (batch, n_k), if they restart with each packed sequence

    def at_keys(self, per_token: Tensor) -> Tensor:
        """(batch, n_k) out of (batch, all tokens so far)."""
        chosen = per_token[:, self.first_key : self.first_key + self.n_k]
        if self.positions is not None or chosen.shape != (self.batch, self.n_k):
            raise UnknownPattern
        return chosen


def translate(predicate: Predicate, layout: Layout) -> Mask | None:
    """The mask that equals `predicate`, or None if that hides nothing."""
    if predicate is masking_utils.causal_mask_function:
        return _window(None, 0, layout)
    if predicate is masking_utils.bidirectional_mask_function:
        return None
    # Dynamo cannot look into a closure that it has traced.
    reader = None if tracing.is_dynamo_tracing() else _reader(predicate)
    if reader is None:
        raise UnknownPattern
    cells = zip(predicate.__code__.co_freevars, predicate.__closure__ or (), strict=True)
    return reader(layout, **{name: cell.cell_contents for name, cell in cells})


def both(first: Mask | None, second: Mask | None) -> Mask | None:
    return second if first is None else first if second is None else first & second


def real_keys(padding: Tensor, layout: Layout) -> Mask | None:
    real = layout.at_keys(padding)
    return None if tracing.can_read(real) and real.all() else masks.padding(real)


def _window(left: int | None, right: int | None, layout: Layout) -> Mask | None:
    if layout.positions is not None and not layout.packed:
        raise UnknownPattern  # only within one sequence do positions and indices differ alike
    # A window that hides nothing from a trace's example may hide keys from a later input.
    if isinstance(layout.offset, int) and not tracing.is_intercepting():
        reaches_first = left is None or layout.offset + layout.n_q - 1 - left <= 0
        reaches_last = right is None or layout.offset + right >= layout.n_k - 1
        if reaches_first and reaches_last:
            return None
    return masks.window(left, right)


def _documents(ids: Tensor, layout: Layout) -> Mask:
    """A query takes its id from the key at its position, so there must be one."""
    if isinstance(layout.offset, int) and not 0 <= layout.offset <= layout.n_k - layout.n_q:
        raise UnknownPattern
    return masks.documents(ids)


def _all_of(layout: Layout, mask_functions: tuple[Predicate, ...]) -> Mask | None:
    if any(_reader(part) is _packed for part in mask_functions):
        layout = layout._replace(packed=True)
    return reduce(both, [translate(part, layout) for part in mask_functions], None)


def _any_of(layout: Layout, mask_functions: tuple[Predicate, ...]) -> Mask | None:
    parts = [translate(part, layout) for part in mask_functions]
    return None if any(part is None for part in parts) else reduce(operator.or_, parts)


def _recent(layout: Layout, sliding_window: int) -> Mask | None:
    if sliding_window < 1:
        raise UnknownPattern
    return _window(sliding_window - 1, None, layout)  # this width counts the token itself


def _nearby(layout: Layout, sliding_window: int) -> Mask | None:
    if sliding_window < 0:
        raise UnknownPattern
    return _window(sliding_window, sliding_window, layout)


def _chunks(layout: Layout, chunk_size: int, left_padding: Tensor) -> Mask:
    positions = layout.positions
    if positions is None:
        positions = torch.arange(layout.n_k, device=left_padding.device) + layout.first_key
    return _documents((positions - left_padding[:, None]) // chunk_size, layout)


def _blocks(layout: Layout, block_sequence_ids: Tensor) -> Mask:
    ids = layout.at_keys(block_sequence_ids)
    return _documents(ids, layout) & masks.padding(ids >= 0)  # -1 is in no block


def _packed(layout: Layout, packed_sequence_mask: Tensor) -> Mask:
    return _documents(layout.at_keys(packed_sequence_mask), layout)


def _padding(layout: Layout, padding_mask: Tensor) -> Mask | None:
    return real_keys(padding_mask.bool(), layout)


def _renumbered(layout: Layout, mask_function: Predicate, position_ids: Tensor) -> Mask | None:
    return translate(mask_function, layout._replace(positions=layout.at_keys(position_ids)))


def _reader(predicate: Predicate) -> Callable[..., Mask | None] | None:
    return _READERS.get(id(getattr(predicate, "__code__", None)))


def _find_readers(by_factory: dict[str, Any]) -> dict[int, Callable[..., Mask | None]]:
    """Pair the code of each factory's closure with its reader, if their parameters agree."""
    readers = {}
    for name, reader in by_factory.items():
        factory = getattr(masking_utils, name, None)
        parameters = set(reader.__code__.co_varnames[1 : reader.__code__.co_argcount])
        for code in factory.__code__.co_consts if factory else ():
            if set(getattr(code, "co_freevars", ())) == parameters:
                readers[id(code)] = reader
    return readers


_READERS = _find_readers(
    {
        "and_masks": _all_of,
        "or_masks": _any_of,
        "sliding_window_overlay": _recent,
        "sliding_window_bidirectional_overlay": _nearby,
        "chunked_overlay": _chunks,
        "blockwise_overlay": _blocks,
        "packed_sequence_mask_function": _packed,
        "padding_mask_function": _padding,
        "remap_positions_for_packed_sequence": _renumbered,
    }
)
