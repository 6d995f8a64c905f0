"""Each operation gives what torch gives when the function is called on dense tensors."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from headwise import attention, masks, weights
from headwise.core.errors import Unsupported

N = 21
ORDER = torch.arange(N).flip(0)
SMALL = {
    dtype: (torch.arange(N) * 11 % 7 - (3 if dtype.is_signed else -200)).to(dtype)
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.half, torch.bfloat16)
}
FLAGS = torch.arange(N) % 3 == 0

INTEGERS = {
    "division": lambda i, j: [
        *(i // j.clamp(min=1), (i - j) // -3, (i * j - 50) % -7, 100 % (j + 1), (i - j).fmod(4)),
        torch.div(i - 2 * j, 3, rounding_mode="trunc"),
        (i * 2**40 - j * 2**41) // (2**38 + j),
    ],
    "bits": lambda i, j: [i & j, i | 5, 9 ^ j, ~i, i << (j % 4), -i >> 1, 1 << (j % 5), i >> 70],
    "powers": lambda i, j: [
        (i - j) ** 2,
        2 ** (j % 5),
        (i % 3 - 1) ** j,
        (i - j).sign(),
        +i,
        (i - 9) ** (j * 9) % 11,
        (i % 5 - 2) ** (j - 9),
    ],
    "order": lambda i, j: [
        *(torch.minimum(i, j), torch.max(i, j), i.clamp(3, 9), abs(i - j), i.where(j > 4, -j)),
        *(i < j, i <= j, i > 2 * j, i >= j, i == j, i != j, ((i > 3) + (j > 3)) * (i < 9)),
    ],
    "logic": lambda i, j: [
        *(~(i > j), (i > 3) ^ (j > 3), torch.logical_and(i, j), torch.logical_not(i - j)),
        i.new_ones((), dtype=torch.bool) & FLAGS[j],
    ],
    "casts": lambda i, j: [
        *(((i - j) / 4).long(), ((i - j) / 2).round(), (i / 3).floor(), (j / -3).ceil(), i.bool()),
        *((i - j) * 0.5 // 1.5, (i - j) * 0.5 % -1.5, (i + 1).log2().floor(), (i / 4).frac()),
        (((i - j).abs().float() / 2).log() / math.log(8) * 6).clamp(min=0).long(),
    ],
    "tensors": lambda i, j: [*(x[j - i].float() for x in SMALL.values()), ORDER[ORDER[i] - j]],
}
FLOATS = {
    "smooth": lambda x: [
        *(x.exp(), (x * 30).exp().clamp(max=2), x.expm1(), x.erf(), x.sin(), x.cos(), x.atan()),
        *(x.sinh(), x.cosh(), (x / 9).tan(), (x / 9).asin(), (x / 9).acos(), x.exp2(), 2 - x),
    ],
    "positive": lambda x: [
        *(f(x * x + 1) for f in (torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt)),
        *(
            (x * x + 1).rsqrt(),
            3 / (x * x + 1),
            (x * x + 1) ** x.tanh(),
            x**3,
            torch.atan2(x, x * x + 1),
        ),
    ],
    "activations": lambda x: [
        *(f(x) for f in (F.relu, F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.logsigmoid)),
        *(f(x) for f in (F.mish, F.hardtanh, F.hardswish, F.softsign, F.tanh, F.sigmoid)),
        F.gelu(x, approximate="tanh"),
    ],
    "pieces": lambda x: [
        *(x.abs(), x.clamp(-0.5, 0.5), torch.maximum(x, -x / 2), x % 0.7, x.detach() * x),
        *(x.masked_fill(x > 0, 2.0), torch.full_like(x, 0.25), x.square(), np.float32(2) * x),
    ],
}


def mixed(parts):
    return sum(x.double() * math.sin(place + 1) for place, x in enumerate(parts))


def dense(score_mod, q, k, v):
    indices = torch.broadcast_tensors(torch.arange(N)[:, None], torch.arange(N))
    return score_mod(q @ k.T * 0.5, 0, 0, *indices).softmax(-1) @ v


@pytest.mark.parametrize("name", [*INTEGERS, *FLOATS])
def test_operations_and_their_gradients(name):
    def score_mod(score, b, h, i, j):
        if name in FLOATS:
            return mixed(FLOATS[name](score)) / 4
        return score + mixed(INTEGERS[name](i, j)).sin()

    torch.manual_seed(0)
    inputs = [torch.randn(N, 4, dtype=torch.float64, requires_grad=True) for _ in "qkv"]
    expected = dense(score_mod, *inputs)
    slopes = torch.autograd.grad(expected.sin().sum(), inputs)
    for backend in "cpu", "reference":
        out = attention(*inputs, score_mod=score_mod, backend=backend)
        assert_close(out, expected, atol=1e-11, rtol=0)
        assert_close(torch.autograd.grad(out.sin().sum(), inputs), slopes, atol=1e-10, rtol=0)


def test_an_embedding_and_indexing_in_steps():
    q, embedding = torch.randn(2, N, 4), torch.nn.Embedding(N, 2)
    distances = (torch.arange(N)[:, None] - torch.arange(N)).abs()
    out = attention(q, q, q, score_mod=lambda s, b, h, i, j: s + embedding(abs(i - j))[h])
    expected = attention(q, q, q, bias=embedding(distances).permute(2, 0, 1))
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x.sum(), embedding.weight) for x in (out, expected)))


def test_float64_values_keep_their_precision_in_a_float32_call():
    q, seconds = torch.zeros(N, 4), 1.7e9 + torch.arange(N, dtype=torch.float64)
    got = weights(q, q, score_mod=lambda s, b, h, i, j: s - (seconds[i] - seconds[j]).abs())
    assert_close(got, weights(q, q, alibi=[1.0]))


def asserting(s, b, h, i, j):
    assert i.dtype == torch.int32
    return s


def forgiving(s, b, h, i, j):
    try:
        return s if i > j else -s
    except TypeError:
        return s


TABLE = torch.zeros(2, N)
REFUSED = [
    (lambda s, b, h, i, j: s.cumsum(0), NotImplementedError, "calls cumsum"),
    (lambda s, b, h, i, j: torch.lgamma(s), NotImplementedError, "calls lgamma"),
    (lambda s, b, h, i, j: s.clamp_(1), NotImplementedError, "calls clamp_"),
    (lambda s, b, h, i, j: torch.zeros(()).add_(s), NotImplementedError, "tensor in place"),
    (lambda s, b, h, i, j: s + torch.as_tensor(i - j), NotImplementedError, "calls as_tensor"),
    (lambda s, b, h, i, j: s.round(decimals=2), NotImplementedError, "calls round in a way"),
    (lambda s, b, h, i, j: s[None], NotImplementedError, "one number"),
    (lambda s, b, h, i, j: s + TABLE[0, i:].sum(), NotImplementedError, "slice"),
    (lambda s, b, h, i, j: sum([s] * 5000), NotImplementedError, "limit of 4,096"),
    (asserting, AssertionError, "fails an assertion"),
    (forgiving, TypeError, "Python's `if`"),
    (lambda s, b, h, i, j: F.relu(s, inplace=True), NotImplementedError, "relu in place"),
    (lambda s, b, h, i, j: s + TABLE[:, j], NotImplementedError, "slice"),
    (lambda s, b, h, i, j: s + i.to(torch.cfloat), NotImplementedError, "casts to torch.complex"),
    (lambda s, b, h, i, j: s if i > j else -s, TypeError, "Python's `if`"),
    (lambda s, b, h, i, j: s + max(i, j), TypeError, "Python's `if`"),
    (lambda s, b, h, i, j: s + math.exp(i), TypeError, "as a Python number"),
    (lambda s, b, h, i, j: s + [1, 2][h], TypeError, "not lists"),
    (lambda s, b, h, i, j: s + np.zeros(N)[j], TypeError, "NumPy arrays"),
    (lambda s, b, h, i, j: s + TABLE[h], TypeError, r"shape \(2, 21\) with 1 indices"),
    (lambda s, b, h, i, j: s + TABLE, TypeError, "with 0 indices"),
    (lambda s, b, h, i, j: s + TABLE[h, s], TypeError, "index with integers"),
    (lambda s, b, h, i, j: i > j, TypeError, "not a boolean"),
    (lambda s, b, h, i, j: None, TypeError, "returned None"),
    (lambda b, h, i, j: i, TypeError, r"function of \(score, b, h, q_idx, kv_idx\), but its"),
    (TABLE, TypeError, "must be a function"),
    (lambda s, b, h, i, j: s + TABLE[h, i + j], IndexError, r"on axis 1 of .* \(2, 21\)"),
    (lambda s, b, h, i, j: s + TABLE[h, j - i - 2], IndexError, "index -22 .*q_idx=20, kv_idx=0"),
    (lambda s, b, h, i, j: s + TABLE[h, j * 2**59], IndexError, "out of range"),
    (lambda s, b, h, i, j: s + TABLE[:, :0][h, j], IndexError, r"\(2, 0\)"),
    (lambda s, b, h, i, j: s + i // j, ZeroDivisionError, "by 0.*kv_idx=0"),
]


@pytest.mark.parametrize(("score_mod", "error", "message"), REFUSED)
def test_a_score_mod_is_refused_by_name(score_mod, error, message):
    q = torch.randn(2, N, 4)
    for backend in "cpu", "reference":
        with pytest.raises(error, match=message) as raised:
            attention(q, q, q, score_mod=score_mod, backend=backend)
        assert isinstance(raised.value, Unsupported) == (
            error not in (IndexError, ZeroDivisionError)
        )


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda b, h, i, j: i - j, TypeError, "must return a boolean"),
        (lambda b, h, i, j: i > 2 and j > 2, TypeError, "`and`"),
        (lambda s, b, h, i, j: i > j, TypeError, r"function of \(b, h, q_idx, kv_idx\)"),
        (lambda b, h, i, j: FLAGS[j + 1], IndexError, "custom mask reads index 21"),
        (FLAGS, TypeError, "takes a function"),
    ],
)
def test_a_mask_is_refused_by_name(function, error, message):
    q = torch.randn(2, N, 4)
    with pytest.raises(error, match=message):
        attention(q, q, q, mask=masks.custom(function))


@pytest.mark.parametrize("n_q", [1, N])
def test_an_index_matters_only_at_a_visible_pair(n_q):
    q, k, near = torch.randn(2, n_q, 4), torch.randn(2, N, 4), torch.rand(4).requires_grad_()

    def score_mod(s, b, h, i, j):
        return s + near[i - j] * (3 - i + j + 0.5).log()  # NaN at most hidden pairs

    outs = [
        attention(q, k, k, score_mod=score_mod, mask=masks.window(3, 0), backend=backend)
        for backend in ("cpu", "reference")
    ]
    assert_close(*outs)
    grads = [torch.autograd.grad(x.square().sum(), near, create_graph=True)[0] for x in outs]
    assert_close(*grads)
    assert_close(*(torch.autograd.grad(x.square().sum(), near) for x in grads))
    for run in lambda **o: attention(q, k, k, **o), lambda **o: weights(q, k, **o):
        with torch.no_grad(), pytest.raises(IndexError, match="index 4 "):
            run(score_mod=score_mod, mask=masks.window(4, 0))
