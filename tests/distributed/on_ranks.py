"""What the tests run inside the gloo processes. Each function takes the group first."""

import os
import pickle
import traceback
from datetime import timedelta
from unittest import mock

import cases
import numpy as np
import torch
import torch.distributed as dist

import headwise
from headwise import masks
from headwise.backends import cpu
from headwise.distributed import attention, shard, sharding, unshard


def serve(rank, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store, timeout = (folder / "store").as_uri(), timedelta(seconds=240)
    dist.init_process_group("gloo", store, timeout, world_size=4, rank=rank)
    groups = {size: dist.new_group(range(4 - size, 4), timeout) for size in (1, 2, 3)} | {4: None}
    while True:
        size, name, arguments = pickle.loads(pipe.recv_bytes())
        sharding._orders.clear()  # each command stands for a program of its own
        try:
            reply = globals()[name](groups[size], *arguments)
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = error
        pipe.send_bytes(pickle.dumps(reply))


def _held(n, group, zigzag, uneven):
    """The positions that this rank holds, worked out apart from the product's layout."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if uneven is None:
        return shard(torch.arange(n), 0, group=group, zigzag=zigzag)
    lengths = np.diff([0, *np.sort(np.random.default_rng(uneven).integers(0, n + 1, size - 1)), n])
    late = lengths // 2 * zigzag
    owners = np.r_[np.arange(size).repeat(lengths - late), np.arange(size).repeat(late)[::-1]]
    return torch.from_numpy(np.flatnonzero(owners == rank))


class _Replicated(torch.autograd.Function):
    """A tensor that every rank has, whose gradient is the sum of the ranks' shares."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, share):
        total = share.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        dist.all_reduce(total, group=ctx.group)
        return total.to(share.dtype), None


def _on_whole_sequence(group, zigzag, uneven):
    """The ring, behind `headwise.attention`'s signature."""

    def attend(q, k, v, *, return_lse, **options):
        if "sinks" in options:
            options["sinks"] = _Replicated.apply(options["sinks"], group)
        q, k, v = (
            _Replicated.apply(x, group)[..., _held(x.shape[-2], group, zigzag, uneven), :]
            for x in (q, k, v)
        )
        if q.ndim > 2:  # tokens first in memory, as models have them
            q, k, v = (x.transpose(-3, -2).contiguous().transpose(-3, -2) for x in (q, k, v))
        out, lse = attention(q, k, v, group=group, zigzag=zigzag, return_lse=True, **options)
        return tuple(
            unshard(x, dim, group=group, zigzag=zigzag) for x, dim in ((out, -2), (lse, -1))
        )

    return attend


def check_accuracy(group, case, zigzag, uneven):
    attend = _on_whole_sequence(group, zigzag, uneven)
    cases.check_forward(case, attend, cached=False)
    cases.check_backward(case, attend)


def results(group, case, zigzag=False):
    """The whole output, and the gradients of its sum."""
    leaves = [x.requires_grad_() for x in (case.q, case.k, case.v)]
    out, _ = _on_whole_sequence(group, zigzag, None)(*leaves, return_lse=True, **case.options)
    return out.detach(), *torch.autograd.grad(out.sum(), leaves)


def call(group, calls):
    """Each rank makes its own call: a dict of arguments."""
    return attention(**calls[dist.get_rank(group)], group=group)


def gather(group, slices):
    return unshard(slices[dist.get_rank(group)], group=group)


def round_trip(group, x, dim, zigzag):
    mine = shard(x, dim, group=group, zigzag=zigzag)
    return mine, unshard(mine, dim, group=group, zigzag=zigzag)


def trace(group, n, mask, zigzag):
    """The blocks that the kernels get, and the order of sending, computing and waiting."""
    events, forward, backward, start = [], cpu.forward, cpu.backward, dist.batch_isend_irecv

    def watched(name, kernel):
        def run(block, *arguments, **options):
            events.append((name, block.origin, (block.sizes.n_q, block.sizes.n_k)))
            return kernel(block, *arguments, **options)

        return run

    def send(transfers):
        sent = sum(x.tensor.nbytes for x in transfers if x.op is dist.isend)
        events.append(("send", sent))
        return [
            mock.Mock(wait=lambda work=work: (events.append(("wait",)), work.wait()))
            for work in start(transfers)
        ]

    x = shard(torch.ones(1, 2, n, 8), group=group, zigzag=zigzag).requires_grad_()
    with (
        mock.patch.object(cpu, "forward", watched("forward", forward)),
        mock.patch.object(cpu, "backward", watched("backward", backward)),
        mock.patch.object(dist, "batch_isend_irecv", send),
    ):
        attention(x, x, x, group=group, zigzag=zigzag, mask=mask).sum().backward()
    return events


def dropout_without_a_seed(group, x):
    torch.manual_seed(dist.get_rank(group))
    out, _ = _on_whole_sequence(group, True, None)(x, x, x, return_lse=True, dropout=0.5)
    torch.manual_seed(0)
    return out, headwise.attention(x, x, x, dropout=0.5)


def by_default(group, orders, given):
    """The ring's result and the expected one, after `shard` in each of these orders."""
    torch.manual_seed(0)
    whole = torch.randn(2, 20, 8)
    for zigzag in orders:
        x = shard(whole, group=group, zigzag=zigzag)
    out = attention(x, x, x, group=group, mask=masks.causal(), **given)
    expected = headwise.attention(whole, whole, whole, mask=masks.causal())
    return unshard(out, group=group, **given), expected


def inside_torch(group, how):
    torch.manual_seed(0)
    whole = torch.randn(2, 20, 8)
    x = shard(whole, group=group).requires_grad_()

    def attend(x):
        return attention(2 * x, x, x, group=group, mask=masks.causal())

    if how == "create_graph":
        return torch.autograd.grad(attend(x).sum(), x, create_graph=True)
    if how == "jvp":
        return torch.func.jvp(attend, (x,), (x,))
    if how == "compile":
        compiled_shard = torch.compile(shard, backend="eager", fullgraph=True)
        assert torch.equal(compiled_shard(whole, group=group), x)
        attend = torch.compile(attend, backend="eager")
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
        out = attend(x)
        expected = headwise.attention(2 * whole, whole, whole, mask=masks.causal())
    out.sum().backward()
    return out.detach(), shard(expected, group=group)


def lose_a_rank(group, how, seconds):
    """Rank 1 dies inside a kernel, or never makes the call."""
    x = torch.ones(1, 8, 4, requires_grad=True)
    attention(x, x, x).sum().backward()  # compiling must not count against the short timeout
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=seconds))
    if dist.get_rank() == 1:
        if how == "absent":
            lose_a_rank.kept_open = group
            return None
        setattr(cpu, how, lambda *arguments, **options: os._exit(1))
    attention(x, x, x, group=group).sum().backward()
    return None
