"""Checks across ranks. A rank that raised alone would leave the others waiting for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from headwise.core import tracing
from headwise.core.errors import ShapeError

Group: TypeAlias = "dist.ProcessGroup | None"
Facts: TypeAlias = dict[str, Any]

_ERRORS = ShapeError, NotImplementedError, TypeError, ValueError, IndexError


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


def rank_and_size(group: Group) -> tuple[int, int]:
    """(this process's rank, the number of ranks)."""
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "headwise.distributed needs a process group: start the script with torchrun, "
            "and call torch.distributed.init_process_group first"
        )
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not in `group`; only its members may make the call")
    return rank, dist.get_world_size(group)


@contextmanager
def raising_on_all_ranks(group: Group, x: Any) -> Iterator[list[Facts]]:
    """Run checks on every rank. If they raise on any, raise on all.

    The block appends this rank's facts to the list. Afterwards it holds every rank's, in order.
    `x` is the call's first argument, which the block has yet to check.
    """
    tracing.refuse_example_tracing("a call across ranks")
    _, size = rank_and_size(group)
    facts: list[Any] = []
    cause = None
    try:
        yield facts
    except Exception as error:
        kind = next((kind for kind in _ERRORS if isinstance(error, kind)), RuntimeError)
        facts[:], cause = [_Failure(kind, str(error))], error
    (mine,), facts[:] = facts, [None] * size
    # NCCL sends objects from the current device, which is cuda:0 on every rank unless it was set.
    with torch.cuda.device(x.device) if getattr(x, "is_cuda", False) else nullcontext():
        dist.all_gather_object(facts, mine, group)
    failures = [x for x in facts if isinstance(x, _Failure)]
    if failures:
        where = _ranks_with(facts, failures[0])
        raise failures[0].kind(f"on {where}: {failures[0].message}") from cause


def require_same(facts: Sequence[Facts], name: str, fix: str) -> None:
    values = [rank_facts.get(name) for rank_facts in facts]
    distinct = list(dict.fromkeys(values))
    if len(distinct) > 1:
        sides = "; ".join(f"{value} on {_ranks_with(values, value)}" for value in distinct)
        kind = ShapeError if "shape" in name else ValueError
        raise kind(f"the ranks disagree on {name}: {sides}. {fix}")


def shape_without_tokens(x: Tensor, dim: int) -> str:
    sizes = [str(size) for size in x.shape]
    sizes[dim] = "tokens"
    return f"({', '.join(sizes)})"


def check_transport(x: Tensor, group: Group) -> None:
    backend = str(dist.get_backend(group))
    if x.is_meta or backend == ("nccl" if x.is_cpu else "gloo"):
        raise ValueError(
            f"a {backend} group cannot send tensors that are on {x.device}; "
            "use gloo for the CPU and nccl for GPUs"
        )
    if x.is_cuda and x.device.index != (current := torch.cuda.current_device()):
        raise ValueError(
            f"the tensors are on {x.device} but the current device is cuda:{current}, so NCCL may "
            f"hang; call torch.cuda.set_device({x.device.index}) first"
        )


def join_first_collective(x: Tensor, group: Group) -> None:
    """Every rank must be in a group's first NCCL call, and one with no keys skips the ring's.

    The checks do not count: a group that also has gloo sends their objects through that.
    """
    if x.is_cuda:
        dist.all_reduce(x.new_zeros(1), group=group)


def _ranks_with(values: Sequence[Any], value: Any) -> str:
    ranks = [str(rank) for rank, other in enumerate(values) if other == value]
    if len(ranks) == len(values):
        return "every rank"
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {', '.join(ranks)}"
