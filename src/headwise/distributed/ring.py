"""Ring attention: K/V chunks are sent to the next rank while the local kernel computes.

A rank's keys are cut into `CHUNKS` chunks, which go round the ring one after the other. With one
chunk, a rank in a ring of two or three would hold every key at once: its own, those in use and
those arriving.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from headwise.autograd.gradients import sink_gradient
from headwise.backends import Backend
from headwise.core import arrays
from headwise.core.problem import Problem
from headwise.core.spans import Term
from headwise.distributed import agreement, layout
from headwise.distributed.agreement import Group
from headwise.distributed.layout import Segment

CHUNKS = 2
_KV_TAG, _GRADIENT_TAG = 0, 2  # each is followed by the tag for the values

Pair = Sequence[Tensor]  # keys and values, or their gradients


class Ring:
    """One rank's part in one call. `whole` is the whole sequence's problem, without its data."""

    def __init__(
        self,
        whole: Problem,
        kernels: Backend,
        query_segments: list[list[Segment]],
        key_segments: list[list[Segment]],
        group: Group,
    ) -> None:
        self.whole, self.kernels, self.group = whole, kernels, group
        self.rank, self.size = agreement.rank_and_size(group)
        self.queries = query_segments[self.rank]
        # chunks[index][step] is what this rank holds then; step 0 is its own.
        self.chunks = [
            [
                layout.portion(key_segments[self.rank - step], index, CHUNKS)
                for step in range(self.size)
            ]
            for index in range(CHUNKS)
        ]
        # Decided now, since on a GPU each answer would wait for the kernel before it.
        self.visible = [
            [self._visible_blocks(segments) for segments in index] for index in self.chunks
        ]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """(out, stats) of this rank's queries, both in the accumulation dtype."""
        sizes, wide = self.whole.sizes._replace(n_q=q.shape[-2]), arrays.accumulation_dtype(q)
        out = arrays.empty_heads(q, sizes.out, wide).zero_()
        stats = q.new_zeros((*sizes.rows, 2), dtype=torch.float64)
        sinks = self.whole.options.sinks
        # Each row starts as one that has seen its sink and no key.
        stats[..., :1] = -torch.inf if sinks is None else sinks
        for index in range(CHUNKS):
            for step, chunk in enumerate(self._rotate(index, k, v)):
                for queries, keys in self.visible[index][step]:
                    block = self._block(queries, keys, q, *chunk)
                    part = self.kernels.forward(block, wide=True)
                    _merge_into(queries.of(out), queries.of(stats), *part)
        return out, stats.to(wide)

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, *results: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """(dq, dk, dv, d_sinks) from (out, stats, d_out, d_lse).

        A chunk's gradients follow it one step behind, so that they too travel during a kernel.
        """
        out, stats, d_out, d_lse = results
        wide = arrays.accumulation_dtype(q)
        dq = torch.zeros_like(q, dtype=wide)
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        delta = -d_lse  # as it stays for the rows that see no key

        def add_block(queries: Segment, keys: Segment, chunk: Pair, sums: Pair) -> None:
            *grads, _, block_delta = self.kernels.backward(
                self._block(queries, keys, q, *chunk),
                queries.of(out),
                queries.of(stats).contiguous(),
                queries.of(d_out),
                queries.of(d_lse, -1).contiguous(),
            )
            _add_into([queries.of(dq), *map(keys.of, sums)], grads)
            queries.of(delta, -1).copy_(block_delta)

        for index in range(CHUNKS):
            earlier: Callable[[], Pair] | None = None
            for step, chunk in enumerate(self._rotate(index, k, v)):
                sums = [x.new_zeros(x.shape, dtype=wide) for x in chunk]
                for queries, keys in self.visible[index][step]:
                    add_block(queries, keys, chunk, sums)
                if earlier:
                    _add_into(sums, earlier())
                earlier = self._send_to_next(sums, index, step, _GRADIENT_TAG)
            assert earlier
            _unpack(earlier(), self.chunks[index][0], (dk, dv))
        sinks = self.whole.options.sinks
        return dq, dk, dv, None if sinks is None else sink_gradient(sinks, stats, delta)

    def _block(self, queries: Segment, keys: Segment, q: Tensor, k: Tensor, v: Tensor) -> Problem:
        """Without the sinks, which must join each row's sum only once."""
        block = self.whole.block(queries.in_sequence, keys.in_sequence).with_options(sinks=None)
        return block._replace(q=queries.of(q), k=keys.of(k), v=keys.of(v))

    def _visible_blocks(self, chunk: list[Segment]) -> list[tuple[Segment, Segment]]:
        pairs = ((queries, keys) for queries in self.queries for keys in layout.packed(chunk))
        return [pair for pair in pairs if not _is_hidden(self.whole, *pair)]

    def _rotate(self, index: int, k: Tensor, v: Tensor) -> Iterator[Pair]:
        """Each rank's chunk in turn. The next is on its way while the caller works on one."""
        chunk = _pack((k, v), self.chunks[index][0])
        for step in range(self.size - 1):
            arrival = self._send_to_next(chunk, index, step, _KV_TAG)
            yield chunk
            chunk = arrival()
        yield chunk

    def _send_to_next(self, leaving: Pair, index: int, step: int, tag: int) -> Callable[[], Pair]:
        """Start to send, and to receive from the previous rank. The result waits for both."""
        tokens = sum(segment.length for segment in self.chunks[index][(step + 1) % self.size])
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


def _is_hidden(whole: Problem, queries: Segment, keys: Segment) -> bool:
    """Whether it is certain that none of these queries sees any of these keys."""

    def is_empty(term: Term) -> bool:
        shared_ids = (arrays.library(term.start).isin(*pair) for pair in term.ids)
        return not all(x.any() for x in (term.start < term.stop, *term.arrays, *shared_ids))

    terms = whole.block(queries.in_sequence, keys.in_sequence).terms
    return not (queries.length and keys.length) or (bool(terms) and all(map(is_empty, terms)))


def _pack(tensors: Pair, segments: list[Segment]) -> Pair:
    return [torch.cat([segment.of(x) for segment in segments], -2).contiguous() for x in tensors]


def _unpack(chunk: Pair, segments: list[Segment], tensors: Pair) -> None:
    for packed, x in zip(chunk, tensors, strict=True):
        for source, target in zip(layout.packed(segments), segments, strict=True):
            target.of(x).copy_(source.of(packed))


def _add_into(totals: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    for total, grad in zip(totals, grads, strict=True):
        total += grad.sum_to_size(total.shape)  # an input may broadcast along the batch


def _merge_into(out: Tensor, stats: Tensor, part_out: Tensor, part_stats: Tensor) -> None:
    """Add more keys' result. Maxima and sums stay apart, so a huge logit cannot swallow a sum."""
    maxima, log_sums = torch.stack([stats, part_stats.double()], -1).unbind(
        -2
    )  # (..., n_q, 2) each
    row_max = maxima.amax(-1, keepdim=True)
    empty = row_max == -torch.inf
    sums = torch.exp(maxima - row_max.masked_fill(empty, 0) + log_sums)
    total = sums.sum(-1, keepdim=True).masked_fill(empty, 1)
    old_share, new_share = (sums / total).to(out.dtype).split(1, -1)
    out.mul_(old_share).addcmul_(part_out, new_share)
    stats.copy_(torch.cat([row_max, total.log()], -1))
