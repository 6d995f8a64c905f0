import numpy as np
import pytest
import torch
from torch.testing import assert_close

from headwise import ShapeError
from headwise.backends.cpu import threads
from headwise.compat import flash_attn as flash
from headwise.compat.flash_attn import bert_padding
from headwise.compat.flash_attn.flash_attn_interface import flash_attn_with_kvcache

HEADS, SIZE = 4, 8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def cumulative(lengths):
    return torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32)


def by_the_book(q, k, v, entry, softmax_scale, causal, window_size, softcap, alibi_slopes):
    """One sequence's (out, lse) under flash-attn's documented rules, independent of headwise."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or SIZE**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        slopes = alibi_slopes[entry] if alibi_slopes.ndim == 2 else alibi_slopes
        scores = scores - slopes.double()[:, None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = ((left < 0) | (-ahead <= left)) & ((right < 0) | (ahead <= right))
    powers = scores.exp() * visible
    total = powers.sum(-1)
    weights = powers / torch.where(total > 0, total, 1)[..., None]
    return torch.einsum("hij,jhd->ihd", weights, v), torch.where(total > 0, total.log(), torch.inf)


def chooser(seed):
    rng = np.random.default_rng(seed)
    return rng, lambda *choices: choices[rng.integers(len(choices))]


def random_settings(pick, batch):
    return {
        "softmax_scale": pick(None, 0.2),
        "causal": pick(False, True),
        "window_size": pick((-1, -1), (-1, -1), (3, -1), (-1, 2), (2, 1), (0, 0), (-1, 0)),
        "softcap": pick(0.0, 0.0, 2.0),
        "alibi_slopes": pick(None, None, torch.rand(HEADS), torch.rand(batch, HEADS)),
    }


def assert_same_gradients(got, expected, leaves):
    assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (got, expected)))


@pytest.mark.parametrize("seed", range(30))
def test_batched(seed):
    _, pick = chooser(seed)
    n_q, n_k, kv_heads = pick(1, 6, 40), pick(1, 6, 70), pick(1, 2, 4)
    q, kv = doubles(2, n_q, HEADS, SIZE), doubles(2, n_k, 2, kv_heads, SIZE)
    k, v, settings = *kv.unbind(2), random_settings(pick, 2)
    parts = [by_the_book(q[i], k[i], v[i], i, **settings) for i in range(2)]
    expected, expected_lse = map(torch.stack, zip(*parts, strict=True))
    out, lse, weights = flash.flash_attn_func(q, k, v, return_attn_probs=True, **settings)
    assert out.is_contiguous() and weights.numel() == 0
    assert_close((out, lse), (expected, expected_lse))
    assert_same_gradients(flash.flash_attn_kvpacked_func(q, kv, **settings), expected, (q, kv))


@pytest.mark.parametrize("seed", range(60))
def test_varlen(seed):
    rng, pick = chooser(seed)
    q_lengths = rng.choice([0, 1, 5, 40], 3)
    k_lengths = pick(q_lengths, rng.choice([0, 1, 7, 70], 3))
    cu_q, cu_k, spare = cumulative(q_lengths), cumulative(k_lengths), pick(0, 2)
    q, kv = doubles(cu_q[-1] + spare, HEADS, SIZE), doubles(cu_k[-1] + pick(0, 3), 2, 2, SIZE)
    settings = random_settings(pick, 3)
    parts = [
        by_the_book(q[cu_q[i] : cu_q[i + 1]], *kv[cu_k[i] : cu_k[i + 1]].unbind(1), i, **settings)
        for i in range(3)
    ]
    expected = torch.cat([*(out for out, _ in parts), q.new_zeros(spare, HEADS, SIZE)])
    out, lse, _ = flash.flash_attn_varlen_kvpacked_func(
        q, kv, cu_q, cu_k, 40, 70, return_attn_probs=True, **settings
    )
    assert_close(out, expected)
    assert_close(lse[:, : cu_q[-1]], torch.cat([lse for _, lse in parts], 1))
    assert_same_gradients(out, expected, (q, kv))

    table = torch.randperm(3 * 9).view(3, 9)
    paged = torch.full((3 * 9, 8, 2, 2, SIZE), torch.nan, dtype=torch.float64)
    for i, n in enumerate(k_lengths):
        paged[table[i, torch.arange(n) // 8], torch.arange(n) % 8] = kv[cu_k[i] : cu_k[i + 1]]
    call = q, *paged.unbind(2), cu_q, cu_k, 40, 70
    assert_close(flash.flash_attn_varlen_func(*call, block_table=table, **settings), expected)
    with torch.no_grad():  # which reads the keys in place
        settings["return_attn_probs"] = True
        from_pages = flash.flash_attn_varlen_func(*call, block_table=table, **settings)
        packed = flash.flash_attn_varlen_kvpacked_func(q, kv, cu_q, cu_k, 40, 70, **settings)
    assert_close((from_pages[:2], packed[:2]), ((out, lse), (out, lse)))


def test_varlen_ignores_the_default_device():
    q, bounds = torch.randn(9, HEADS, SIZE), cumulative([1, 8])
    call = q, q, q, bounds, bounds, 8, 8
    expected = flash.flash_attn_varlen_func(*call, return_attn_probs=True)
    with torch.device("meta"):
        actual = flash.flash_attn_varlen_func(*call, return_attn_probs=True)
    assert_close(actual[:2], expected[:2], rtol=0, atol=0)


@pytest.mark.parametrize("n_q", [1, 80])
def test_pages_are_read_in_place_and_in_one_launch(n_q, monkeypatch):
    launches, run = [], threads.run
    monkeypatch.setattr(threads, "run", lambda *args: launches.append(run(*args)))
    q, (k, v) = torch.randn(5, n_q, HEADS, SIZE), torch.randn(2, 2000, 2, HEADS, SIZE)
    call = {"block_table": torch.randperm(2000).view(5, 400), "cache_seqlens": 799, "causal": True}
    with torch.profiler.profile(profile_memory=True) as profile:
        flash_attn_with_kvcache(q, k, v, **call)
    assert len(launches) == 1
    assert max(event.cpu_memory_usage for event in profile.events()) < k[:400].nbytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": torch.tensor([[0, 1], [2, 4]])}, "contains 4 for sequence 1"),
        ({"block_table": torch.tensor([[0], [1]])}, "full: sequence 1 needs 3"),
        ({"block_table": torch.tensor([[0, 1]])}, "2, pages"),
        ({"v": torch.ones(4, 1, HEADS, SIZE)}, "pages of 2 tokens, but v of 1"),
        ({"v": torch.ones(3, 2, HEADS, SIZE)}, "contains 3"),
        ({"v": torch.ones(4, 2, 2, SIZE)}, "v has 2"),
        ({"k": torch.ones(4, 2, HEADS, 3)}, "head size"),
        ({"cu_seqlens_q": cumulative([1, 2])}, "ends at 3"),
        ({"cu_seqlens_k": torch.tensor([0, 2, 1])}, "never decrease"),
        ({"alibi_slopes": torch.ones(3, HEADS)}, r"\(2, heads\)"),
    ],
)
def test_a_bad_paged_varlen_call_is_refused(change, message):
    cache, table = torch.ones(4, 2, HEADS, SIZE), torch.tensor([[0, 1], [2, 3]])
    call = {"q": torch.ones(2, HEADS, SIZE), "k": cache, "v": cache, "block_table": table}
    call |= {"cu_seqlens_q": cumulative([1, 1]), "cu_seqlens_k": cumulative([2, 3])}
    with pytest.raises(ValueError, match=message):
        flash.flash_attn_varlen_func(**call | change, max_seqlen_q=1, max_seqlen_k=3)


def test_a_repeated_call_follows_its_tables_and_not_their_memory():
    q, (k, v) = torch.randn(2, HEADS, SIZE), torch.randn(2, 6, HEADS, SIZE)
    cu_q, cu_k = torch.tensor([0, 1, 2]), torch.tensor([0, 2, 6])
    first = flash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 1, 4)
    same = cu_k.clone()
    cu_k[1] = 5
    assert not torch.equal(flash.flash_attn_varlen_func(q, k, v, cu_q, cu_k, 1, 5), first)
    assert_close(flash.flash_attn_varlen_func(q, k, 2 * v, cu_q, same, 1, 4), 2 * first)


def test_no_sequences_and_no_keys():
    q, none, table = torch.ones(3, HEADS, SIZE), cumulative([]), torch.zeros(0, 1).int()
    assert not flash.flash_attn_varlen_func(q, q, q, none, none, 0, 0).any()
    assert not flash.flash_attn_varlen_func(
        q, q[None], q[None], none, none, 0, 0, block_table=table
    ).any()
    empty = torch.ones(0, 4, HEADS, SIZE)
    out = flash_attn_with_kvcache(q[None], empty, empty, cache_seqlens=0, block_table=[[7]])
    assert out.shape == (1, 3, HEADS, SIZE) and not out.any()


def test_packed_forms_take_their_arguments_in_flash_attns_order():
    qkv, rest = doubles(2, 6, 3, HEADS, SIZE), (0.0, 0.2, True, (2, -1), 2.0, torch.rand(HEADS))
    expected = torch.stack([by_the_book(*x.unbind(1), 0, *rest[1:])[0] for x in qkv])
    assert_close(flash.flash_attn_qkvpacked_func(qkv, *rest, True, True)[0], expected)
    packed = flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), cumulative([6, 6]), 6, *rest)
    assert_close(packed, expected.flatten(0, 1))


def test_causal_is_bottom_right():
    q, k, v = (torch.tensor(x).view(1, -1, 1, 1) for x in ([0.0], [0.0, 0.0], [1.0, 3.0]))
    assert flash.flash_attn_func(q, k, v, causal=True).item() == 2


def test_returned_weights_show_the_dropout_that_was_applied():
    qkv = doubles(2, 20, 3, HEADS, SIZE)
    batched = flash.flash_attn_qkvpacked_func(qkv, 0.3, return_attn_probs=True)
    varlen = flash.flash_attn_varlen_qkvpacked_func(
        qkv.flatten(0, 1)[:35], cumulative([20, 15]), 20, 0.3, return_attn_probs=True
    )
    for out, _, weights in batched, varlen:
        rebuilt = torch.einsum("bhij,bjhd->bihd", weights.clamp(min=0) / 0.7, qkv[:, :, 2])
        assert_close(out.reshape(-1, HEADS, SIZE)[:35], rebuilt.flatten(0, 1)[:35])
        assert 0.25 < (weights[0] < 0).double().mean() < 0.35


def test_compiles_whole():
    def run(qkv, cu):
        batched = flash.flash_attn_qkvpacked_func(qkv[None], causal=True)[0]
        return batched + flash.flash_attn_varlen_qkvpacked_func(qkv, cu, 5, window_size=(2, 0))

    call = doubles(8, 3, HEADS, SIZE), cumulative([3, 5])
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(*call), run(*call))


def rotated(x, angles, interleaved):
    """Rotary embedding as a product of complex numbers."""
    half = angles.shape[-1]
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    axis = -1 if interleaved else -2
    turned = torch.complex(*pairs.unbind(axis)) * (1j * angles[:, None]).exp()
    turned = torch.stack([turned.real, turned.imag], axis).flatten(-2)
    return torch.cat([turned, x[..., 2 * half :]], -1)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(80))
def test_with_kvcache(seed):
    rng, pick = chooser(seed)
    n_q, kind = pick(1, 1, 5), pick("plain", "plain", "indexed", "paged")
    n_new, lengths = pick(0, n_q, n_q, 2), pick(rng.integers(0, 28, 3), np.full(3, 9))
    leftpad = pick(0 * lengths, rng.integers(0, lengths + 1))
    call = {"cache_seqlens": torch.tensor(lengths, dtype=torch.int32)}
    if leftpad.any():
        call["cache_leftpad"] = torch.tensor(leftpad, dtype=torch.int32)
    table, page = torch.arange(3)[:, None], 32
    if kind == "indexed":
        call["cache_batch_idx"] = torch.randperm(13)[:3].int()
        table = call["cache_batch_idx"][:, None]
    elif kind == "paged":
        table, page = pick(torch.randperm(12), torch.arange(12)).view(3, 4), 8
        needed = torch.arange(4) * 8 < torch.tensor(lengths + n_new)[:, None]
        call["block_table"] = table.masked_fill(~needed, -1).int()

    def slots(entry, start, stop):
        tokens = torch.arange(start, stop)
        return slice(None), table[entry, tokens // page], tokens % page

    caches = torch.full((2, 13, page, 2, SIZE), torch.nan, dtype=torch.float64)
    for i in range(3):
        caches[slots(i, leftpad[i], lengths[i])] = doubles(2, lengths[i] - leftpad[i], 2, SIZE)
    q, new = doubles(3, n_q, HEADS, SIZE), doubles(2, 3, n_new, 2, SIZE)
    settings, angles = random_settings(pick, 3), doubles(32, pick(2, 4))
    if n_new:
        call |= {"k": new[0], "v": new[1]}
    if rotary := n_new and pick(False, True):
        call |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        call["rotary_interleaved"] = pick(False, True)

    expected_caches, parts = caches.clone(), []
    for i, n in enumerate(lengths):
        query, (k, v) = q[i], new[:, i]
        if rotary:
            placed = settings["causal"] or settings["window_size"] != (-1, -1)
            query = rotated(
                query, angles[n : n + (n_q if placed else 1)], call["rotary_interleaved"]
            )
            k = rotated(k, angles[n : n + n_new], call["rotary_interleaved"])
        expected_caches[slots(i, n, n + n_new)] = torch.stack([k, v])
        seen = expected_caches[slots(i, leftpad[i], n + n_new)]
        parts.append(by_the_book(query, *seen, i, **settings))
    got = flash_attn_with_kvcache(q, *caches, return_softmax_lse=True, **call, **settings)
    assert_close(got, tuple(map(torch.stack, zip(*parts, strict=True))))
    assert_close(caches, expected_caches, equal_nan=True)
    assert call["cache_seqlens"].tolist() == lengths.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decoding_token_by_token_equals_one_causal_pass(dtype):
    q, k, v = torch.randn(3, 2, 9, HEADS, SIZE).to(dtype)
    caches = torch.zeros(2, 2, 9, HEADS, SIZE, dtype=dtype)
    steps = [
        flash_attn_with_kvcache(q[:, [i]], *caches, k[:, [i]], v[:, [i]], cache_seqlens=i)
        for i in range(9)
    ]
    assert_close(torch.cat(steps, 1), flash.flash_attn_func(q, k, v, causal=True))
    assert_close(flash_attn_with_kvcache(q, *caches), flash.flash_attn_func(q, k, v))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": torch.tensor([1, 7])}, "full: sequence 1 needs 9 tokens"),
        ({"cache_seqlens": -1}, "got -1"),
        ({"cache_seqlens": 2**63 - 1}, "must be in 0 to"),
        ({"cache_seqlens": torch.tensor([1, 2, 3])}, r"shape \(2,\)"),
        ({"cache_seqlens": torch.tensor([1.0, 2.0])}, "integer"),
        ({"cache_seqlens": None}, "cache_seqlens is required"),
        ({"block_table": torch.tensor([[0], [4]])}, "contains 4 for sequence 1"),
        ({"block_table": torch.tensor([[0, -1], [1, 2]]), "cache_seqlens": 7}, "contains -1"),
        ({"block_table": torch.tensor([[0, 0], [1, 2]]), "cache_seqlens": 8}, "more than once"),
        ({"block_table": torch.tensor([[0], [0]])}, "more than once"),
        ({"block_table": torch.tensor([0, 1])}, "2, pages"),
        ({"block_table": torch.tensor([[0], [1]]), "cache_seqlens": 8}, "full"),
        ({"cache_batch_idx": torch.tensor([0, 4])}, "contains 4"),
        ({"cache_leftpad": torch.tensor([0, 4])}, "includes the padding"),
        ({"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2)}, "at least 5 rows"),
        ({"rotary_cos": torch.ones(8, 2)}, "passed together"),
        ({"v": None}, "both k and v"),
        ({"v": torch.ones(2, 2, 1, SIZE)}, "v must have shape"),
        ({"v": torch.ones(2, 2, 2, SIZE).half()}, "float16"),
        ({"q": torch.ones(2, 2, 3, SIZE)}, "not a multiple"),
        ({"alibi_slopes": torch.ones(3)}, "heads"),
        ({"window_size": 4}, "left, right"),
    ],
)
def test_a_refused_call_leaves_the_cache_unchanged(change, message):
    caches, x = torch.randn(2, 4, 8, 2, SIZE), torch.ones(2, 2, 2, SIZE)
    before = caches.clone()
    call = {"q": x, "k_cache": caches[0], "v_cache": caches[1], "k": x, "v": x, "cache_seqlens": 3}
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(**call | change)
    assert torch.equal(caches, before)


def test_sequences_may_share_the_pages_of_a_prefix():
    caches, x = torch.randn(2, 3, 4, 2, SIZE), torch.randn(1, 1, 2, SIZE).expand(2, -1, -1, -1)
    table = torch.tensor([[0, 1], [0, 2]])
    out = flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=4, block_table=table)
    assert_close(out[0], out[1])


def test_bad_layouts_and_boundaries_are_refused():
    x = torch.ones(6, HEADS, SIZE)
    with pytest.raises(ShapeError, match="batch, tokens, heads"):
        flash.flash_attn_func(x, x, x)
    with pytest.raises(ShapeError, match="total tokens, 3, heads"):
        flash.flash_attn_varlen_qkvpacked_func(x[:, None], cumulative([6]), 6)
    for window in (-1, -1), (1, 1):
        call = x, x, x, cumulative([2, 4]), cumulative([3, 4]), 4, 4
        with pytest.raises(ShapeError, match="ends at 7"):
            flash.flash_attn_varlen_func(*call, window_size=window)


def test_unpadding_and_padding_again():
    x, mask = doubles(2, 4, 3, 5), torch.tensor([[0, 1, 1, 0], [1, 1, 0, 1]])
    tokens, indices, cu, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), longest) == ([1, 2, 4, 5, 7], 3)
    assert_close((tokens, cu, used), (x[mask == 1], cumulative([2, 3]), cu.diff()))
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert_close(padded, x * mask[..., None, None])
    assert_same_gradients(padded, x * mask[..., None, None], x)
    *_, cu, longest, used = bert_padding.unpad_input(x, mask.bool(), 1 - mask)
    assert (cu.tolist(), longest, used.tolist()) == ([0, 4, 8], 4, [2, 3])
    assert_close(bert_padding.index_first_axis_residual(x, torch.tensor([1])), (x[1:], x))
    with pytest.raises(ShapeError, match="batch, tokens"):
        bert_padding.unpad_input(x, mask[:, :3])
    with pytest.raises(ValueError, match="0 for padding"):
        bert_padding.unpad_input(x, mask.log())


def test_unpadding_rows_of_several_sequences():
    x, lengths = torch.arange(10).view(2, 5), torch.tensor([[1, 2, 0, 0, 0], [4, 1, 0, 0, 0]])
    tokens, indices, cu, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert tokens.tolist() == indices.tolist() == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (cu.tolist(), longest) == ([0, 1, 3, 7, 8], 4)
    with pytest.raises(ValueError, match="at most 5"):
        bert_padding.unpad_input_for_concatenated_sequences(x, 2 * lengths)


def test_heads_before_tokens_is_told_flash_attns_layout():
    q, k = torch.ones(2, 4, 5, 8), torch.ones(2, 4, 7, 8)
    with pytest.raises(ValueError, match="batch, tokens, heads, head size"):
        flash.flash_attn_func(q, k, k)


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_a_window_and_slopes_of_any_kind(kind):
    x, slopes = doubles(2, 6, HEADS, SIZE).detach(), np.linspace(0, 1, 2 * HEADS).reshape(2, -1)
    cu, flat = torch.tensor([0, 6, 12]), x.flatten(0, 1)
    given = {"window_size": kind([2, -1]), "alibi_slopes": kind(slopes.tolist())}
    expected = flash.flash_attn_func(
        x, x, x, window_size=(2, -1), alibi_slopes=torch.tensor(slopes)
    )
    assert_close(flash.flash_attn_func(x, x, x, **given), expected)
    assert_close(flash_attn_with_kvcache(x, x, x, **given), expected)
    packed = flash.flash_attn_varlen_func(flat, flat, flat, cu, cu, 6, 6, **given)
    assert_close(packed, expected.flatten(0, 1))


@pytest.mark.parametrize("table", [None, torch.tensor([[0]])])
def test_a_full_cache_raises_flash_attns_error_too(table):
    cache, x = torch.zeros(1, 4, HEADS, SIZE), torch.ones(1, 1, HEADS, SIZE)
    with pytest.raises(RuntimeError, match="the cache is full") as raised:
        flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=4, block_table=table)
    assert isinstance(raised.value, ShapeError)
