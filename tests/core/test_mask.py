"""When a mask keeps its spans on a GPU. CUDA is mocked, and the lowering with it."""

from unittest.mock import Mock

import pytest
import torch

from headwise import masks
from headwise.core import spans
from headwise.core.arrays import Space


@pytest.fixture
def cuda(monkeypatch):
    state = Mock(capturing=False, stream="default")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.capturing)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: state.stream)
    monkeypatch.setattr("headwise.core.mask.lower", lambda *_: object())
    return state


def lower(mask):
    return mask._lower(spans.place((1, 4, 4), None, Space(torch.device("cuda", 0))), False)


def test_a_capture_neither_reads_nor_fills_the_cache(cuda):
    mask = masks.causal()
    before = lower(mask)
    cuda.capturing = True
    assert len({before, lower(mask), lower(mask)}) == 3
    cuda.capturing = False
    assert lower(mask) is before


def test_spans_are_not_shared_between_streams(cuda):
    mask = masks.causal()
    before = lower(mask)
    cuda.stream = "side"
    assert lower(mask) is not before
