"""What the GPU path refuses, and what it must never do."""

from types import SimpleNamespace

import pytest
import torch
import triton

import headwise
from headwise import masks
from headwise.backends import triton as backend
from headwise.backends.triton import device, first_use, tiles
from headwise.core import problem, summary
from headwise.core.arrays import Space
from headwise.core.errors import Unsupported
from headwise.core.options import Options


def attend(x):
    return headwise.attention(x, x, x, backend="triton")


def test_float64_is_refused():
    with pytest.raises(TypeError, match=r"no float64.*\.float\(\)") as refusal:
        attend(torch.ones(2, 4, dtype=torch.float64))
    assert refusal.errisinstance(Unsupported)  # so that a takeover leaves the call to torch


def test_dropout_is_refused_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setattr(first_use, "is_capturing", lambda q: True)
    with pytest.raises(Unsupported, match="one dropout pattern"):
        headwise.attention(*[torch.ones(2, 4)] * 3, dropout=0.1, backend="triton")


def test_a_head_size_over_256_is_refused():
    with pytest.raises(headwise.ShapeError, match=r"head size 257 .* 256"):
        attend(torch.ones(2, 257))


def test_a_union_of_more_than_16_terms_is_refused():
    mask, x = masks.prefix(1), torch.ones(2, 4)
    for reach in range(16):
        mask |= masks.window(reach, 0)
    with pytest.raises(ValueError, match=r"17 terms.*limit of 16"):
        headwise.attention(x, x, x, mask=mask, backend="triton")


@pytest.mark.skipif(device.INTERPRETED, reason="the interpreter takes them")
def test_cpu_tensors_are_refused():
    with pytest.raises(ValueError, match=r"needs CUDA tensors.*TRITON_INTERPRET=1"):
        attend(torch.ones(2, 4))


@pytest.mark.skipif(not device.INTERPRETED, reason="a GPU takes it")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(TypeError, match="bfloat16"):
        attend(torch.ones(2, 4, dtype=torch.bfloat16))


@pytest.mark.skipif(device.INTERPRETED, reason="the interpreter needs no card")
def test_an_old_card_is_refused_by_name(monkeypatch):
    card = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(NotImplementedError, match=r"8\.0 or later, which Tesla T4"):
        device.chip_of(torch.device("cuda", 99))


def test_tiles_shrink_until_they_fit():
    tried = []

    def run(size):
        tried.append(size.queries)
        if size.queries > 16:
            raise triton.OutOfResources(2, 1, "shared memory")

    tiles.fit(run, tiles.Tiles(128, 64, 8, 3))
    assert tried == [128, 64, 16]


def test_no_call_reads_a_value_from_the_device(monkeypatch):
    """Meta tensors have no values, so any step that would wait for one raises."""
    launched = set()
    monkeypatch.setattr(device, "chip_of", lambda _: device.Chip(90, 132))
    monkeypatch.setattr(device, "launch", lambda kernel, *_, **__: launched.add(kernel.__name__))
    q, space = torch.empty(2, 1, 600, 8, device="meta"), Space(torch.device("meta"))
    numbers = space.arange(600).expand(2, -1)
    mask = masks.causal() & masks.padding(numbers) & masks.documents(numbers)
    options = Options(
        mask | masks.packed(numbers[0, :3]) | masks.lengths(numbers[:, 0]),
        numbers[:, 0],
        q.new_empty(600, 600),
        alibi=[0.5],
        sinks=[1.0],
        dropout=0.1,
    )
    call = problem.build(q, q, q, options, space)
    out, stats = backend.forward(call)
    backend.backward(call, out, stats, out, stats[..., 0], with_bias=True)
    backend.summarize(call, summary.request(call.sizes, space, [1], 2, (3, 3), numbers.T, 2**30))
    assert len(launched) == 7
