"""Every kernel compiles for sm_80 and sm_90, within their shared memory. No GPU is needed.

HEADWISE_GPU_COMPILE_ALL=1 tries every type and tile size, which takes many minutes. With -s it
prints each kernel's shared memory, registers and spills.
"""

import itertools
import os

import pytest
import torch
from gpu import offline

import headwise
from headwise import masks
from headwise.backends import triton as backend
from headwise.backends.triton import device
from headwise.core import problem
from headwise.core.arrays import Space
from headwise.core.options import Options

pytestmark = pytest.mark.skipif(device.INTERPRETED, reason="the interpreter compiles nothing")

N = 1024
KERNELS = {
    "_write_plan",
    "_attend",
    "_combine_splits",
    "_query_gradients",
    "_key_gradients",
    "_bias_gradients",
    "_write_logits",
}


def heads(count, n, size, dtype):
    return torch.empty(2, n, count, size, dtype=dtype).transpose(1, 2)


def every_option(n_q, dtype):
    return {
        "mask": (masks.causal() & masks.documents(torch.arange(N) % 3)) | torch.ones(n_q, N).bool(),
        "bias": torch.zeros(8, n_q, N, dtype=dtype, requires_grad=n_q > 1),
        "softcap": 30.0,
        "alibi": torch.ones(8),
        "sinks": torch.ones(8),
    }


def train(size, dtype, **options):
    q, k = heads(8, N, size, dtype).requires_grad_(), heads(2, N, size, dtype)
    headwise.attention(q, k, k, backend="triton", **options).sum().backward()


def use_every_kernel(size, dtype):
    train(size, dtype, dropout=0.1, **every_option(N, dtype))
    q, k, options = heads(8, 1, size, dtype), heads(2, N, size, dtype), every_option(1, dtype)
    headwise.attention(q, k, k, backend="triton", **options)
    space = Space(q.device)
    backend.weights(problem.build(q, k, k, Options(**options), space), space.arange(1))


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.bfloat16)])
def test_every_kernel_compiles_with_every_option(monkeypatch, capability, dtype):
    launches = offline.pretend(monkeypatch, capability)
    use_every_kernel(64, dtype)
    assert {launch.name for launch in launches} == KERNELS
    assert all(launch.fits for launch in launches)


def test_a_causal_call_uses_hoppers_matrix_units_and_does_not_spill(monkeypatch):
    launches = offline.pretend(monkeypatch, 90)
    q = heads(16, N, 128, torch.bfloat16)
    headwise.attention(q, q, q, mask=masks.causal(), backend="triton")
    [launch] = launches
    assert launch.fits and launch.resources()[1] == 0
    assert "wgmma.mma_async" in launch.compiled.asm["ptx"]
    assert "cp.async" in launch.compiled.asm["ptx"]


def test_float32_is_never_rounded_to_tf32_and_a_new_seed_compiles_nothing(monkeypatch):
    launches = offline.pretend(monkeypatch, 80)
    q = heads(8, N, 16, torch.float32)
    for seed in range(64):
        headwise.attention(q, q, q, dropout=0.1, seed=seed, backend="triton")
    assert len({id(launch.compiled) for launch in launches}) == 1
    assert "mma" not in launches[0].compiled.asm["ptx"]


@pytest.mark.skipif(not os.environ.get("HEADWISE_GPU_COMPILE_ALL"), reason="it takes many minutes")
@pytest.mark.parametrize(
    ("capability", "dtype", "size"),
    [
        *itertools.product((80, 90), ("bfloat16", "float32"), (64, 128, 256)),
        *itertools.product((80, 90), ("float16",), (3, 80, 255)),
        *itertools.product((86,), ("bfloat16",), (128, 256)),
    ],
)
def test_every_type_and_tile_size_compiles(monkeypatch, capability, dtype, size):
    launches, dtype = offline.pretend(monkeypatch, capability), getattr(torch, dtype)
    train(size, dtype, mask=masks.causal())
    assert capability == 86 or all(launch.fits for launch in launches)
    use_every_kernel(size, dtype)  # this may fall back on smaller tiles
    for launch in launches:
        print(launch.name, launch.compiled.metadata.shared, launch.fits, *launch.resources())
    assert {launch.name for launch in launches if launch.fits} == KERNELS
