import inspect

import pytest
import torch
from torch.nn.attention import flex_attention as original
from torch.testing import assert_close

import headwise
from headwise import masks
from headwise.compat import flex_attention as ours
from headwise.compat import varlen_attn

pytestmark = pytest.mark.filterwarnings("ignore:.*(without torch.compile|return_lse is deprecated)")
IDS = torch.arange(300) // 70


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx + 3 * h


def same_document(b, h, q_idx, kv_idx):
    return IDS[q_idx + b] == IDS[kv_idx]


def inputs(n_q=150, n_k=200):
    return torch.randn(2, 4, n_q, 16), torch.randn(2, 2, n_k, 16), torch.randn(2, 2, n_k, 16)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="ours are those of torch 2.13")
@pytest.mark.parametrize(
    ("function", "module"),
    [
        (ours.flex_attention, "flex_attention"),
        (ours.create_block_mask, "flex_attention"),
        (varlen_attn, "varlen"),
    ],
)
def test_signatures_are_the_originals(function, module):
    pair = function, getattr(pytest.importorskip(f"torch.nn.attention.{module}"), function.__name__)
    mine, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in pair
    )
    assert mine == theirs


@pytest.mark.parametrize("size", [128, (16, 32)])
def test_block_masks_equal_the_originals(size, monkeypatch):
    monkeypatch.setattr(ours, "_PAIRS_AT_ONCE", 1)
    mask_mod = ours.and_masks(causal, same_document)
    mine, theirs = (
        m.create_block_mask(mask_mod, 2, 4, 150, 200, "cpu", size) for m in (ours, original)
    )
    for mine_part, their_part in zip(mine.as_tuple(), theirs.as_tuple(), strict=True):
        assert (
            torch.equal(mine_part, their_part)
            if torch.is_tensor(mine_part)
            else mine_part == their_part
        )


def test_results_equal_the_originals():
    q, k, v = inputs()
    slopes = torch.rand(4)
    block_mask = original.create_block_mask(
        ours.or_masks(causal, same_document), 2, 4, 150, 200, "cpu", 32
    )
    given = {"block_mask": block_mask, "enable_gqa": True, "scale": 0.2}
    given["score_mod"] = lambda score, b, h, i, j: score - slopes[h] * (i - j).abs() / 20
    aux = original.AuxRequest(lse=True, max_scores=True)
    got, (lse, largest) = ours.flex_attention(q, k, v, **given, return_aux=aux)
    assert_close(got, original.flex_attention(q, k, v, **given))
    distances = (torch.arange(150)[:, None] - torch.arange(200)).abs()
    scores = q @ k.repeat_interleave(2, 1).mT * 0.2 - slopes[:, None, None] * distances / 20
    scores[~original.create_mask(block_mask.mask_mod, 2, 4, 150, 200, "cpu")] = -torch.inf
    assert_close((lse, largest), (scores.logsumexp(-1), scores.amax(-1)))


def test_block_lists_count_as_well_as_the_function():
    q, k, v = inputs(64, 64)
    counts, columns = torch.tensor([[[1, 1]]]), torch.tensor([[[[0, 1], [1, 0]]]])
    full = torch.tensor([[[1, 0]]]), torch.tensor([[[[1, 0], [0, 1]]]])
    block_mask = original.BlockMask.from_kv_blocks(
        counts, columns, *full, 32, lambda b, h, i, j: j <= i
    )
    visible = torch.ones(64, 64, dtype=torch.bool).tril()
    visible[:32, 32:], visible[32:, :32] = True, False
    got = ours.flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
    assert_close(got, headwise.attention(q, k, v, mask=visible))


def test_it_trains_when_compiled():
    q, table = torch.randn(1, 2, 40, 8, requires_grad=True), torch.randn(2, 40, requires_grad=True)
    block_mask = ours.create_block_mask(causal, None, 2, 40, 40, "cpu", 16)

    def run(q):
        return ours.flex_attention(q, q, q, lambda s, b, h, i, j: s + table[h, i - j], block_mask)

    torch.compiler.reset()
    outs = torch.compile(run, fullgraph=True, backend="aot_eager")(q), run(q)
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(x.sin().sum(), (q, table)) for x in outs))


def test_mismatches_are_named():
    q, k, v = inputs()
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours.flex_attention(q, k, v)
    for sizes, message in (
        ((None, None, 150, 150), "make a new one"),
        ((3, None, 150, 200), "batch of 3"),
    ):
        block_mask = ours.create_block_mask(causal, *sizes, "cpu")
        with pytest.raises(ValueError, match=message):
            ours.flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 1)])
@pytest.mark.parametrize("layout", ["packed", "partly used", "paged"])
def test_varlen_attn(window, layout):
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    q, k, v = torch.randn(7, 4, 8), torch.randn(16, 2, 8), torch.randn(16, 2, 8)
    cu_q, cu_k = torch.tensor([0, 3, 7]), torch.tensor([0, 8, 16])
    used = torch.tensor([8, 8] if layout == "packed" else [5, 6])
    given = {"window_size": window, "enable_gqa": True, "return_aux": varlen.AuxRequest(lse=True)}
    given["seqused_k"] = None if layout == "packed" else used
    if layout == "paged":
        pages = (x.view(4, 4, 2, 8).flip(0) for x in (k, v))
        table = torch.tensor([[3, 2], [1, 0]])
        out, lse = varlen_attn(q, *pages, cu_q, None, 4, 8, block_table=table, **given)
    else:
        out, lse = varlen_attn(q, k, v, cu_q, cu_k, 4, 8, **given)
    mask = masks.window(*(None if bound < 0 else bound for bound in window))
    for i in range(2):
        queries, keys = slice(cu_q[i], cu_q[i + 1]), slice(cu_k[i], cu_k[i] + used[i])
        own = (x.transpose(0, 1) for x in (q[queries], k[keys], v[keys]))
        expected = headwise.attention(*own, mask=mask, return_lse=True, backend="reference")
        assert_close((out[queries].transpose(0, 1), lse[:, queries]), expected)
