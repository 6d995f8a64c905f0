"""The linear and rowwise kernels, beside guard pages."""

import sys

import numpy as np
import pytest
import torch
from cases import assert_accurate
from fuzz import guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from headwise.backends.cpu.blocks.steps import Product, linear_step, rowwise_step
from headwise.backends.cpu.operands import Buffer, address
from headwise.backends.cpu.plan import Plan
from headwise.core.blocks import Linear, Norm

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
DTYPES = torch.float32, torch.bfloat16, torch.float16


def run(make_step, *tensors):
    step = make_step(*[Buffer.like(x, slot) for slot, x in enumerate(tensors, 1)])
    Plan([step]).run(*map(address, tensors))


def normal(rng, *shape, dtype=torch.float32):
    x = torch.from_numpy(rng.standard_normal(shape)).to(dtype)
    return x if sys.platform == "win32" else guarded(x, rng.random() < 0.7)


def some_tokens(rng, count):
    if rng.random() < 0.6:
        return None
    return np.sort(rng.choice(count, rng.integers(1, count + 1), replace=False))


@settings(max_examples=80)
@given(st.integers(0, 2**32))
def test_a_product_meets_the_accuracy_rule(width, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    n = pick(1, 2, 3, 4, 10, 11, 14, 21, 30, 43, 65, 129, 400)
    depth = pick(1, 15, 16, 48, 400, 1040)
    features, dtype, name = pick(1, 5, 16, 49, 112, 544), pick(*DTYPES), pick(*ACTIVATIONS)
    transposed, role = pick(False, True), pick("residual", "gate", None)
    weight = normal(rng, *(features, depth)[:: -1 if transposed else 1], dtype=dtype)
    x, bias = normal(rng, 1, n, depth, dtype=pick(torch.float32, dtype)), normal(rng, features)
    other, out = normal(rng, 1, n, features), normal(rng, 1, n, features)
    listed, before = some_tokens(rng, n), out.clone()
    weight /= depth**0.5

    def step(x, weight, bias, other, out):
        linear = Linear(weight, bias, transposed=transposed)
        product = Product(linear, out, name, **({role: other} if role else {}))
        return linear_step(x, [product], listed, in_model=True)

    def textbook(dtype):
        w = weight.T if transposed else weight
        y = ACTIVATIONS[name](F.linear(x.to(dtype), w.to(dtype), bias.to(dtype)))
        y = y + other if role == "residual" else y * other if role else y
        chosen = torch.from_numpy(np.isin(np.arange(n), range(n) if listed is None else listed))
        return torch.where(chosen[:, None], y, before)

    run(step, x, weight, bias, other, out)
    magnitude = 4 * float(other.abs().max()) if role == "gate" else 4  # of the sums, which cancel
    assert_accurate(
        "out", out, textbook(torch.float64), textbook(torch.float32), magnitude=magnitude
    )


@pytest.mark.parametrize("name", list(ACTIVATIONS)[1:])
def test_an_activation_is_within_two_ulps_of_its_input(name):
    extremes = torch.tensor([0.0, 1e-30, 50, 1e4, 1e20, 3e38, torch.nan])
    x = torch.cat([torch.linspace(-12, 12, 20001), extremes, -extremes])[None, :, None]
    out = torch.empty_like(x)
    run(
        lambda x, w, out: linear_step(x, [Product(Linear(w), out, name)], None),
        x,
        torch.ones(1, 1),
        out,
    )
    exact = ACTIVATIONS[name](x.double())
    assert torch.equal(out.isnan(), x.isnan())
    assert ((out - exact).abs() <= 2 * 2.0**-23 * x.abs())[~x.isnan()].all()


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_norms_and_rope_meet_the_accuracy_rule(width, seed):
    rng = np.random.default_rng(seed)
    size, kind = rng.choice([2, 7, 16, 44, 130]), str(rng.choice(["layer", "rms", "none"]))
    dtype, half = DTYPES[rng.integers(3)], rng.integers(1, size // 2 + 1)
    x, residual, out = (normal(rng, 2, 5, 3, size, dtype=dtype).transpose(1, 2) for _ in range(3))
    weight, bias = normal(rng, size, dtype=dtype), normal(rng, size, dtype=dtype)
    cos, sin = (normal(rng, 2, 5, 2 * half) for _ in range(2))
    listed, before = some_tokens(rng, 10), out.clone()

    def step(x, out, weight, bias, cos, sin, residual):
        norm = Norm(kind, weight, bias, 0.01, 1.0)
        return rowwise_step(x, out, listed, norm, rope=(cos, sin), residual=residual, limit=6.0)

    def textbook(wide):
        y = x.to(wide)
        if kind != "none":
            y = (F.layer_norm if kind == "layer" else F.rms_norm)(y, [size], eps=0.01)
        y = y * (1 + weight.to(wide)) + bias
        turned = torch.cat([-y[..., half : 2 * half], y[..., :half]], -1)
        y[..., : 2 * half] = y[..., : 2 * half] * cos[:, None] + turned * sin[:, None]
        chosen = torch.from_numpy(np.isin(np.arange(10), range(10) if listed is None else listed))
        return torch.where(chosen.view(2, 1, 5, 1), (y + residual).clamp(-6, 6), before)

    run(step, x, out, weight, bias, cos, sin, residual)
    assert_accurate("out", out, textbook(torch.float64), textbook(torch.float32).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_16_bit_results_are_rounded_as_torch_rounds_them(dtype):
    every = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(dtype).float()
    ties = (every[:-1].double() + every[1:].double()).div(2).float()
    edges = torch.tensor([65519.9, 65520, 3.4e38, 1e-45, -1e-9])
    x = torch.cat([every, ties, ties.nextafter(every[1:]), ties.nextafter(every[:-1]), edges])
    x, out = x[None, None], torch.empty(1, 1, len(x), dtype=dtype)
    run(lambda x, out: rowwise_step(x, out, None), x, out)
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)
