"""Randomly composed functions, and calls that have them."""

import numpy as np
import torch
import torch.nn.functional as F
from cases import textbook

import headwise

SPAN = 600  # tables are this long, so any difference of two positions wraps into them

INTEGERS = [
    lambda b, h, i, j: i - j,
    lambda b, h, i, j: (j - i + h) // 3,
    lambda b, h, i, j: (i - j).abs().clamp(max=20),
    lambda b, h, i, j: (i + j) % 7 - b,
    lambda b, h, i, j: (i ^ j) >> 2,
    lambda b, h, i, j: j,
    lambda b, h, i, j: i,
    lambda b, h, i, j: h - b,
]
UNARY = [torch.tanh, torch.sin, torch.sigmoid, F.softplus, F.gelu, F.silu, torch.neg]
BINARY = [
    torch.add,
    torch.sub,
    lambda x, y: x * y.tanh(),
    lambda x, y: x / (1 + y**2),
    lambda x, y: x + (-y.abs()).exp(),
]


def random_score_mod(seed):
    """Gives a function that takes the tensors of `tables`, and returns a score_mod."""

    def make(by_head, flat, gain):
        def score_mod(score, b, h, i, j):
            rng = np.random.default_rng(seed)

            def pick(choices):
                return choices[rng.integers(len(choices))]

            def index():
                return pick(INTEGERS)(b, h, i, j)

            def term(depth):
                if depth and rng.random() < 0.4:
                    return pick(UNARY)(term(depth - 1))
                if depth:
                    return pick(BINARY)(term(depth - 1), term(depth - 1))
                leaves = [lambda: by_head[h, index()], lambda: flat[index()], lambda: gain]
                return pick([*leaves, lambda: score])()

            result = pick(BINARY)(score + by_head[h, i - j], term(2))
            result = torch.where(index() % 5 == 0, result * gain, result + flat[index()])
            return torch.where(index() % 4 == 1, -torch.inf, result) if seed % 2 else result

        return score_mod

    return make


def tables(heads, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = {"by_head": (SPAN, heads), "flat": (SPAN,), "gain": ()}
    made = {name: torch.randn(x, generator=generator).to(dtype) for name, x in shapes.items()}
    return made | {"by_head": made["by_head"].T}


def differentiable(case, make=None):
    """The case's tensors that have gradients, and a function of them for each way to compute it."""
    tensors = {"q": case.q, "k": case.k, "v": case.v}
    tensors |= {name: case.options[name] for name in ("bias", "sinks") if name in case.options}
    captured = tables(case.q.shape[-3], case.q.dtype) if make else {}
    names = [*tensors, *captured]

    def by(run, **settings):
        def call(*values):
            given = dict(zip(names, values, strict=True))
            if make:
                given["score_mod"] = make(*(given.pop(name) for name in captured))
            return tuple(run(**{**case.options, **given, **settings})[-2:])

        return call

    runs = by(headwise.attention, return_lse=True), by(textbook), by(textbook, dtype=case.q.dtype)
    return tensors | captured, runs


def noise(tensors, seed, dtype):
    """Like these tensors, with values that `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(x.shape, generator=generator).to(dtype).to(x.dtype) for x in tensors)
