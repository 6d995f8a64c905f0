"""Keys and values go round the ring while the local kernel computes. Queries stay at home.

A rank's keys travel as `LAPS` parcels, one lap each. Were they one parcel, a rank in a ring of two
or three would hold every key at once: its own, those in use and those arriving.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from headwise.autograd.gradients import sink_gradient
from headwise.backends import Backend
from headwise.core import arrays
from headwise.core.problem import Problem
from headwise.distributed import agreement, blocks, layout
from headwise.distributed.agreement import Group
from headwise.distributed.layout import Run

LAPS = 2
_PARCEL_TAG, _GRADIENT_TAG = 0, 2  # each is followed by the tag for the values

Pair = Sequence[Tensor]  # keys and values, or their gradients


class Ring:
    """One rank's part in one call. `whole` is the whole sequence's problem, without its data."""

    def __init__(
        self,
        whole: Problem,
        kernels: Backend,
        query_runs: list[list[Run]],
        key_runs: list[list[Run]],
        group: Group,
    ) -> None:
        self.whole, self.kernels, self.group = whole, kernels, group
        self.rank, self.size = agreement.place_in(group)
        self.queries = query_runs[self.rank]
        # parcels[lap][step] is what this rank holds then; step 0 is its own.
        self.parcels = [
            [layout.portion(key_runs[self.rank - step], lap, LAPS) for step in range(self.size)]
            for lap in range(LAPS)
        ]
        # Settled now, since on a GPU each answer would wait for the kernel before it.
        self.visible = [[self._visible_blocks(runs) for runs in lap] for lap in self.parcels]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """(out, stats) of this rank's queries, both in the accumulation type."""
        sizes, wide = self.whole.sizes._replace(n_q=q.shape[-2]), arrays.accumulation_type(q)
        out = arrays.empty_heads(q, sizes.out, wide).zero_()
        stats = q.new_zeros((*sizes.rows, 2), dtype=torch.float64)
        # Each row starts as one that has seen its sink and no key.
        stats[..., :1] = -torch.inf if self.whole.sinks is None else self.whole.sinks
        for lap in range(LAPS):
            for step, parcel in enumerate(self._circulate(lap, k, v)):
                for queries, keys in self.visible[lap][step]:
                    block = blocks.cut(self.whole, queries, keys, q, *parcel)
                    part = self.kernels.forward(block, wide=True)
                    _merge_into(queries.of(out), queries.of(stats), *part)
        return out, stats.to(wide)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, *results: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """(dq, dk, dv, d_sinks) from (out, stats, d_out, d_lse).

        A parcel's gradients follow it one step behind, so that they too travel during a kernel.
        """
        out, stats, d_out, d_lse = results
        wide = arrays.accumulation_type(q)
        dq = torch.zeros_like(q, dtype=wide)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        delta = -d_lse  # as it stays for the rows that see no key

        def add_block(queries: Run, keys: Run, parcel: Pair, sums: Pair) -> None:
            *grads, _, block_delta = self.kernels.backward(
                blocks.cut(self.whole, queries, keys, q, *parcel),
                queries.of(out),
                queries.of(stats).contiguous(),
                queries.of(d_out),
                queries.of(d_lse, -1).contiguous(),
            )
            _add_into([queries.of(dq), *map(keys.of, sums)], grads)
            queries.of(delta, -1).copy_(block_delta)

        for lap in range(LAPS):
            earlier: Callable[[], Pair] | None = None
            for step, parcel in enumerate(self._circulate(lap, k, v)):
                sums = [x.new_zeros(x.shape, dtype=wide) for x in parcel]
                for queries, keys in self.visible[lap][step]:
                    add_block(queries, keys, parcel, sums)
                if earlier:
                    _add_into(sums, earlier())
                earlier = self._pass_on(sums, lap, step, _GRADIENT_TAG)
            assert earlier
            _unpack(earlier(), self.parcels[lap][0], (dk, dv))
        sinks = self.whole.sinks
        return dq, dk, dv, None if sinks is None else sink_gradient(sinks, stats, delta)

    def _visible_blocks(self, parcel: list[Run]) -> list[tuple[Run, Run]]:
        pairs = ((queries, keys) for queries in self.queries for keys in layout.end_to_end(parcel))
        return [pair for pair in pairs if not blocks.is_hidden(self.whole, *pair)]

    def _circulate(self, lap: int, k: Tensor, v: Tensor) -> Iterator[Pair]:
        """Each rank's parcel in turn. The next is on its way while the caller works on one."""
        parcel = _pack((k, v), self.parcels[lap][0])
        for step in range(self.size - 1):
            arrival = self._pass_on(parcel, lap, step, _PARCEL_TAG)
            yield parcel
            parcel = arrival()
        yield parcel

    def _pass_on(self, leaving: Pair, lap: int, step: int, tag: int) -> Callable[[], Pair]:
        """Start sending onward and receiving from behind. Calling the result waits for both."""
        tokens = sum(run.length for run in self.parcels[lap][(step + 1) % self.size])
        arriving = [x.new_empty((*x.shape[:-2], tokens, x.shape[-1])) for x in leaving]
        transfers = [
            dist.P2POp(op, x, group=self.group, tag=tag + i, group_peer=peer % self.size)
            for op, pair, peer in (
                (dist.isend, leaving, self.rank + 1),
                (dist.irecv, arriving, self.rank - 1),
            )
            for i, x in enumerate(pair)
            if x.numel()
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers else []

        def arrival() -> Pair:
            while pending:
                pending.pop().wait()
            return arriving

        return arrival


def _pack(tensors: Pair, runs: list[Run]) -> Pair:
    return [torch.cat([run.of(x) for run in runs], -2).contiguous() for x in tensors]


def _unpack(parcel: Pair, runs: list[Run], tensors: Pair) -> None:
    for packed, x in zip(parcel, tensors, strict=True):
        for source, target in zip(layout.end_to_end(runs), runs, strict=True):
            target.of(x).copy_(source.of(packed))


def _add_into(totals: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    for total, grad in zip(totals, grads, strict=True):
        total += grad.sum_to_size(total.shape)  # an input may broadcast along the batch


def _merge_into(out: Tensor, stats: Tensor, part_out: Tensor, part_stats: Tensor | None) -> None:
    """Add more keys' result. Maxima and sums stay apart, so a huge logit cannot swallow a sum."""
    assert part_stats is not None
    tops, log_sums = torch.stack([stats, part_stats.double()], -1).unbind(-2)  # (..., n_q, 2) each
    top = tops.amax(-1, keepdim=True)
    empty = top == -torch.inf
    sums = torch.exp(tops - top.masked_fill(empty, 0) + log_sums)
    total = sums.sum(-1, keepdim=True).masked_fill(empty, 1)
    old_share, new_share = (sums / total).to(out.dtype).split(1, -1)
    out.mul_(old_share).addcmul_(part_out, new_share)
    stats.copy_(torch.cat([top, total.log()], -1))
