"""In dtypes narrower than the graph's, a function gives what torch's vmap over it gives."""

import pytest
import torch
from torch.testing import assert_close

import headwise

N = 24
BYTES = (torch.arange(N) * 37 % 256).to(torch.uint8)
SHORTS = (torch.arange(N) * 2711 - 30_000).to(torch.int16)
WORDS = (torch.arange(N) * 2**26 + 12345).to(torch.int32)
EDGES = torch.tensor([65519.0, 65520.0, 2**-25, 3 * 2**-25, 6e-5, -1e38, 257.0, 2051.0] * 3)
REALS = torch.linspace(-3, 3, N)
HALVES, BRAIN_HALVES = REALS.half(), REALS.bfloat16()


def in_place(s, i, j):
    byte = BYTES[i].clone()
    alias = byte
    byte += 200
    return [alias, byte]


FUNCTIONS = {
    "uint8": lambda s, i, j: [
        *(BYTES[i] - BYTES[j], BYTES[i] * 3, -BYTES[j], ~BYTES[j], BYTES[i] << 3, BYTES[i] - j),
        *(BYTES[i] / 200, BYTES[i] * 1.5, BYTES[i] > -100, BYTES[i] + SHORTS[j], BYTES[j].sign()),
        *((i * j).to(torch.uint8), (i * 9).char(), torch.where(i > j, BYTES[i], 7) + 250),
    ],
    "int32": lambda s, i, j: [
        *(WORDS[i] + WORDS[j] > 0, WORDS[i] * WORDS[j] % 97, (i << 28).int() // 2**20),
        *(SHORTS[i] * SHORTS[j], (i * 4000).type_as(SHORTS), i.masked_fill(i > j, 2.5)),
    ],
    "bfloat16": lambda s, i, j: [
        *((i * 37 + j).to(torch.bfloat16), (REALS[i] * 7).bfloat16(), BRAIN_HALVES[i] * 0.375),
        *(BRAIN_HALVES[i] + BRAIN_HALVES[j] / 7, BRAIN_HALVES[i] + j * 41, BRAIN_HALVES[i] + 0.3),
        *((i / 10).bfloat16() == 0.3, BRAIN_HALVES[i] * HALVES[j], REALS[3].to(BRAIN_HALVES[j])),
        *(EDGES[j].bfloat16().abs().log2().floor(), torch.full_like(BRAIN_HALVES[i], 0.7)),
    ],
    "float16": lambda s, i, j: [
        *(HALVES[i] * HALVES[j], (i * 301 + j).half(), HALVES[j].sigmoid(), HALVES[i] - 0.3),
        *(EDGES[j].half().isinf(), EDGES[j].half().float().clamp(-1e-4, 1e-4) * 2**24),
        EDGES[j].half().float().clamp(-7e4, 7e4),
    ],
    "types": lambda s, i, j: [
        s.new_full((), isinstance(s, torch.Tensor) + 2 * torch.is_tensor(i) + 4 * s.ndim),
        s.new_full((), BYTES[i].dtype.itemsize + len(i.shape)),
    ],
    "in place": in_place,
}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older vmap cannot index by a scalar")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_result_is_torchs(name):
    function, indices = FUNCTIONS[name], torch.arange(N)
    over_pairs = torch.vmap(torch.vmap(function, (0, None, 0)), (0, 0, None))
    expected = torch.stack([x.double() for x in over_pairs(torch.zeros(N, N), indices, indices)])

    def score_mod(score, b, h, i, key):
        """Head h shows result h for the key that the batch entry names."""
        parts = function(score.float(), i, b + key)
        return sum(torch.where(h == index, x.double(), 0) for index, x in enumerate(parts))

    q, k = (torch.zeros(N, len(expected), n, 1, dtype=torch.float64) for n in (N, 1))
    for backend in "cpu", "reference":
        options = {"score_mod": score_mod, "offset": 0, "backend": backend}
        _, lse = headwise.attention(q, k, k, return_lse=True, **options)
        assert_close(lse.permute(1, 2, 0), expected, rtol=0, atol=0)


def test_a_rounded_score_has_a_gradient_and_compiles():
    def run(x, backend="auto"):
        def score_mod(score, b, h, i, j):
            score += (BYTES[i] - BYTES[j]) / 200
            return score.bfloat16() * 2

        return headwise.attention(x, x, x, score_mod=score_mod, backend=backend)

    x = torch.randn(N, 4, generator=torch.Generator().manual_seed(0)).double().requires_grad_()
    outs = torch.compile(run, fullgraph=True, backend="eager")(x), run(x, "reference")
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sum(), x) for out in outs), rtol=0.02, atol=0.02)
