"""A sequence's output has the same bits, whatever surrounds it."""

import numpy as np
import pytest
import torch
from backends.cpu.probe import BFLOAT16_MODES
from cases import FLOATS, laid_out
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise
from headwise import masks
from headwise.backends.cpu import abi, isa, threads
from headwise.compat import flash_attn as flash

# Both sides of the key blocks, of the scan's threshold and of the first splits.
KEYS = 1, 7, 31, 33, 64, 95, 97, 129, 500, 1152, 1153, 1700, 2400
QUERIES = 1, 1, 1, 2, 3, 5, 9, 16, 17, 40, 70
PADDINGS = "lengths", "padding", "array", "bias", "custom"

seeds = st.lists(st.booleans(), min_size=32, max_size=32).map(lambda bits: [*map(int, bits)])


@pytest.fixture(params=["off", BFLOAT16_MODES[-1]])
def dtypes(request, monkeypatch):
    monkeypatch.setenv("HEADWISE_BF16", request.param)
    isa.bfloat16_mode.cache_clear()
    yield FLOATS if request.param == "off" else [torch.bfloat16]
    isa.bfloat16_mode.cache_clear()


def chooser(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda choices: choices[rng.integers(len(choices))]


def assert_same_bits(x, y):
    assert torch.equal(*(z.contiguous().view(torch.uint8) for z in (x, y)))


def on_threads(count, call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "worth", lambda _: min(count, threads.available()))
        return call()


def check_padded_batch(seed, dtypes):
    rng, pick = chooser(seed)
    dtype, (heads, kv_heads) = pick(dtypes), pick([(1, 1), (4, 4), (4, 2), (3, 1), (8, 2)])
    n_q, n_k, d, batch = pick(QUERIES), pick(KEYS), pick([5, 16, 32, 40]), pick([1, 2, 5])
    longest, entry = n_k + pick([0, 1, 40, 200, 3300]), int(rng.integers(batch))
    layout = pick(["plain", "tokens first", "sliced"])
    q = laid_out(rng, (batch, heads, n_q, d), dtype, layout)
    k, v = (laid_out(rng, (batch, kv_heads, longest, d), dtype, layout) for _ in "kv")
    k[entry, :, n_k:], v[entry, :, n_k:] = (pick([1.0, torch.nan]) for _ in "kv")
    lengths = torch.from_numpy(rng.integers(0, longest + 1, batch))
    lengths[entry] = n_k
    options = {
        "softcap": pick([None, None, 5.0]),
        "alibi": pick([None, None, torch.full((heads,), 0.01)]),
        "sinks": pick([None, None, torch.ones(heads)]),
    }
    rule = pick([masks.window(None, None), masks.causal(), masks.window(pick([3, 20, 1300]), 0)])
    holes = torch.from_numpy(rng.random((1, 1, 1, longest)) < pick([0.7, 1, 1]))
    alone = on_threads(
        1,
        lambda: headwise.attention(
            q[entry].contiguous(),
            *(x[entry, :, :n_k].contiguous() for x in (k, v)),
            mask=rule if holes.all() else rule & holes[0, 0, :, :n_k],
            **options,
        ),
    )

    real, how = torch.arange(longest) < lengths[:, None], pick(PADDINGS)
    rule = rule if holes.all() else rule & holes
    if how == "bias":
        options["bias"] = torch.where(real, 0.0, -torch.inf)[:, None, None]
    else:
        rule &= {
            "lengths": masks.lengths(lengths),
            "padding": masks.padding(real),
            "array": real[:, None, None].expand(-1, 1, n_q, -1).contiguous(),
            "custom": masks.custom(lambda b, h, i, j: j < lengths[b]),
        }[how]
    together = on_threads(
        2, lambda: headwise.attention(q, k, v, mask=rule, offset=lengths - n_q, **options)
    )
    assert_same_bits(together[entry], alone)


@settings(max_examples=100)
@given(seed=seeds)
def test_in_a_padded_batch(dtypes, seed):
    check_padded_batch(seed, dtypes)


@settings(max_examples=25)
@given(seed=seeds)
def test_at_each_width(width, seed):
    check_padded_batch(seed, [torch.float32])


@settings(max_examples=50)
@given(seed=seeds)
def test_in_pages_and_packed(dtypes, seed):
    rng, pick = chooser(seed)
    dtype, (heads, kv_heads), d = pick(dtypes), pick([(2, 2), (8, 2), (4, 4)]), pick([5, 16, 32])
    batch, page = pick([1, 3, 6]), pick([1, 3, 16, 17, 256, 5000])
    q_lengths = [pick((0, *QUERIES)) for _ in range(batch)]
    if uniform := pick([False, True]):
        q_lengths = [pick(QUERIES)] * batch
    k_lengths = [pick((0, *KEYS)) for _ in range(batch)]
    cu_q, cu_k = (torch.tensor([0, *np.cumsum(n)]) for n in (q_lengths, k_lengths))
    q = laid_out(rng, (sum(q_lengths), heads, d), dtype, "plain")
    k, v = (laid_out(rng, (sum(k_lengths), kv_heads, d), dtype, "plain") for _ in "kv")
    slopes = pick([None, torch.from_numpy(rng.random((batch, heads), np.float32) / 50)])
    rules = {"causal": pick([False, True]), "window_size": pick([(-1, -1), (100, 2)])}

    sequences = zip(q.split(q_lengths), k.split(k_lengths), v.split(k_lengths), strict=True)
    alone = torch.cat(
        [
            flash.flash_attn_func(
                *(x[None] for x in qkv),
                alibi_slopes=slopes if slopes is None else slopes[i],
                **rules,
            )[0]
            for i, qkv in enumerate(sequences)
        ]
    )
    rules["alibi_slopes"] = slopes
    assert_same_bits(flash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 0, 0, **rules), alone)

    width = max(k_lengths) // page + 1
    table = torch.from_numpy(rng.permutation(batch * width))
    table = pick([table.view(batch, width), table.view(width, batch).T])
    caches = torch.full((2, batch * width, page, kv_heads, d), torch.nan, dtype=dtype)
    for i, n in enumerate(k_lengths):
        slots = slice(None), table[i, torch.arange(n) // page], torch.arange(n) % page
        caches[slots] = torch.stack([k, v])[:, cu_k[i] : cu_k[i + 1]]
        table[i, -(-n // page) :] = pick([-1, 2**40])
    paged = flash.flash_attn_varlen_func(q, *caches, cu_q, cu_k, 0, 0, block_table=table, **rules)
    assert_same_bits(paged, alone)
    if uniform:
        rules |= {"cache_seqlens": cu_k.diff(), "block_table": table}
        out = flash.flash_attn_with_kvcache(q.unflatten(0, (batch, -1)), *caches, **rules)
        assert_same_bits(out.flatten(0, 1), alone)


def test_a_large_batch_and_long_padding():
    rng = np.random.default_rng(0)
    q = laid_out(rng, (40, 4, 1, 32), torch.float32, "plain")
    k, v = (laid_out(rng, (1, 2, 80_000, 32), torch.float32, "plain") for _ in "kv")
    for n in 1700, 3000, 45_000:  # the last is where the splits have doubled in length
        alone = headwise.attention(q[:1], k[:, :, :n], v[:, :, :n])
        assert_same_bits(headwise.attention(q, k, v, mask=masks.lengths([n] * 40))[:1], alone)
        exact = headwise.attention(q[:1], k[:, :, :n], v[:, :, :n], backend="reference")
        torch.testing.assert_close(alone, exact)


@pytest.mark.parametrize("rule", [masks.causal(), masks.window(5000, 0) | masks.prefix(3)])
def test_long_rows_fold_their_sums_at_the_same_keys(width, rule):
    rng = np.random.default_rng(0)
    q = laid_out(rng, (3, 2, 70, 16), torch.float32, "plain")
    k, v = (laid_out(rng, (3, 2, 14_000, 16), torch.float32, "plain") for _ in "kv")
    lengths = torch.tensor([3000, 4130, 13_000])
    together = headwise.attention(q, k, v, mask=rule & masks.lengths(lengths), offset=lengths - 70)
    for entry, n in enumerate(lengths):
        alone = q[entry], k[entry, :, :n], v[entry, :, :n]
        assert_same_bits(together[entry], headwise.attention(*alone, mask=rule))
        exact = headwise.attention(*alone, mask=rule, backend="reference")
        torch.testing.assert_close(together[entry], exact)


def test_splits_start_at_whole_key_blocks_and_stay_few():
    starts = np.array([abi.split_start(split) for split in range(300)])
    assert starts[0] == 0 and (np.diff(starts) > 0).all() and starts[-1] > 2**31
    for block in isa.DECODE_KEY_BLOCK, *(width.key_block for width in isa.ISAS.values()):
        assert not (starts % block).any()
