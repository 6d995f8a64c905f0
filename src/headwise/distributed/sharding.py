"""From a whole sequence to a rank's slice, and back."""

import math
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from headwise.core.arrays import as_int
from headwise.core.errors import ShapeError
from headwise.core.torch_internals import runs_while_compiling
from headwise.distributed import agreement, layout
from headwise.distributed.agreement import Group

# Each `zigzag` that `shard` has been given, by a group's ranks, for as long as the world lasts.
_orders: WeakKeyDictionary[Any, dict[tuple[int, ...], set[bool]]] = WeakKeyDictionary()


def shard(x: Tensor, dim: int = -2, *, group: Group = None, zigzag: bool = False) -> Tensor:
    """A copy of this rank's share of the tokens, which lie along `dim`. Nothing is sent.

    `shard(torch.arange(n), 0)` gives their positions in the sequence.
    """
    rank, size = agreement.rank_and_size(group)
    each, spare = divmod(_count_tokens(x, dim), size)
    _note_order(group, bool(zigzag))
    lengths = [each + (other < spare) for other in range(size)]
    segments = layout.segments_by_rank(lengths, zigzag)[rank]
    return torch.cat([x.narrow(dim, segment.start, segment.length) for segment in segments], dim)


def unshard(x: Tensor, dim: int = -2, *, group: Group = None, zigzag: bool | None = None) -> Tensor:
    """The whole sequence, on every rank, from each rank's slice.

    A gradient flows back to this rank's slice alone, which is right when every rank computes the
    same loss from the result. By default, `zigzag` is what this group's `shard` was given.
    """
    with agreement.raising_on_all_ranks(group, x) as facts:
        tokens = _count_tokens(x, dim)
        agreement.check_transport(x, group)
        zigzag = is_zigzag(group, zigzag)
        shared = {
            "the shape": agreement.shape_without_tokens(x, dim),
            "the dtype": str(x.dtype),
            "zigzag": zigzag,
        }
        facts.append({**shared, "tokens": tokens})
    for name in shared:
        agreement.require_same(facts, name, "Only the number of tokens may differ")

    rank, _ = agreement.rank_and_size(group)
    lengths = [rank_facts["tokens"] for rank_facts in facts]
    pieces = []  # empty ones too: a rank without tokens must still join the backward pass
    for owner, segments in enumerate(layout.segments_by_rank(lengths, zigzag)):
        shape = list(x.shape)
        shape[dim] = lengths[owner]
        flat = x.new_empty(math.prod(shape))
        if owner == rank:
            flat.view(shape).copy_(x.detach())
        dist.broadcast(
            flat.view(torch.uint8), group=group, group_src=owner
        )  # bytes: any dtype works
        held = x if owner == rank else flat.view(shape)
        pieces += [(segment.start, segment.of(held, dim)) for segment in segments]
    return torch.cat([piece for _, piece in sorted(pieces, key=itemgetter(0))], dim)


def is_zigzag(group: Group, given: bool | None) -> bool:
    """The order of a call's shards. Nothing in a tensor shows it, so it follows `shard`."""
    used = _orders_of(group)
    if not used or dist.get_world_size(group) == 1:
        return bool(given)
    if given is None and len(used) > 1:
        raise ValueError(
            "this group's shard has been called both with and without zigzag=True; "
            "pass zigzag=True or zigzag=False, to say which order these shards have"
        )
    if given is not None and bool(given) not in used:
        raise ValueError(
            f"zigzag is {bool(given)}, but this group's shard was called with zigzag={not given}; "
            "give shard the order that you want, and leave it out here"
        )
    return True in used if given is None else bool(given)


@runs_while_compiling
def _note_order(group: Group, zigzag: bool) -> None:
    _orders_of(group).add(zigzag)


def _orders_of(group: Group) -> set[bool]:
    world: Any = dist.group.WORLD
    ranks = tuple(dist.get_process_group_ranks(group or world))
    return _orders.setdefault(world, {}).setdefault(ranks, set())


def _count_tokens(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch tensor, not {type(x).__name__}")
    if not -x.ndim <= as_int("dim", dim) < x.ndim:
        raise ShapeError(f"x {tuple(x.shape)} has no axis {dim}; pass the token axis as dim")
    return x.shape[dim]
