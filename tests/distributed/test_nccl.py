"""What NCCL asks of its callers, on mocks of CUDA and of the process group."""

from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import headwise.distributed
from headwise.distributed import agreement, entry


@pytest.fixture
def events(monkeypatch):
    """What rank 0 of two does, in order. Its peer has the same facts."""
    events, current = [], [0]

    @contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    def all_gather_object(facts, mine, group):
        events.append(f"objects from cuda:{current[-1]}")
        facts[:] = mine, mine

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(agreement, "rank_and_size", lambda group: (0, 2))
    monkeypatch.setattr("headwise.distributed.sharding._orders_of", lambda group: set())
    monkeypatch.setattr(dist, "get_backend", lambda group: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "all_reduce", lambda x, group: events.append("all_reduce"))
    return events


def test_a_wrong_current_device_is_reported_through_the_right_one(events):
    x = Mock(torch.Tensor, device=torch.device("cuda", 1), is_cuda=True, is_meta=False, ndim=2)
    x.shape = 4, 4
    with pytest.raises(ValueError, match=r"torch\.cuda\.set_device\(1\)"):
        headwise.distributed.unshard(x)
    assert events == ["objects from cuda:1"]


def test_a_rank_without_tokens_joins_a_collective_before_the_ring(events, monkeypatch):
    def ring(q, *_):
        events.append("ring")
        return q, None

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(agreement, "check_transport", lambda x, group: None)
    monkeypatch.setattr(entry._RingAttention, "apply", ring)
    headwise.distributed.attention(*torch.ones(3, 2, 0, 4))
    assert events[-2:] == ["all_reduce", "ring"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_call_across_ranks_is_not_traced(events):
    with pytest.raises(NotImplementedError, match="across ranks cannot be traced"):
        torch.jit.trace(lambda x: headwise.distributed.attention(x, x, x), torch.ones(2, 3, 4))
    assert not events
