"""flash_attn.layers.rotary, against multiplication by complex numbers."""

import pytest
import torch
from takeover.programs import tokens
from torch.testing import assert_close

from headwise.compat.flash_attn import flash_attn_unpadded_kvpacked_func
from headwise.compat.flash_attn.layers import rotary

ANGLES = torch.arange(12.0)[:, None] / 10000 ** (torch.arange(0, 6, 2) / 6)
TABLES = ANGLES.cos(), ANGLES.sin()


def rotated(x, positions, interleaved=False):
    """The first 6 features of (..., tokens, heads, 8)."""
    pairs = x[..., :6].unflatten(-1, (3, 2)) if interleaved else x[..., :6].unflatten(-1, (2, 3)).mT
    turns = torch.exp(1j * ANGLES[positions])[..., None, :]
    pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * turns)
    return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., 6:]], -1)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_offsets_gradients_and_writing_in_place(interleaved, inplace):
    x, original, offsets = tokens(2, 5, 3, 8), tokens(2, 5, 3, 8), torch.tensor([0, 7])
    expected = rotated(original, torch.arange(5) + offsets[:, None], interleaved)
    out = rotary.apply_rotary_emb(x, *TABLES, interleaved, inplace, offsets)
    assert_close((out, x), (expected, expected if inplace else original))
    assert_close(
        *[torch.autograd.grad(y.sin().sum(), z) for y, z in [(out, x), (expected, original)]]
    )
    halves = rotary.rotate_half(x[..., :6], interleaved)
    quarter = rotary.apply_rotary_emb_torch(x, torch.zeros(5, 3), torch.ones(5, 3), interleaved)
    assert_close(halves, quarter[..., :6])


def test_packed_sequences_restart_and_positions_are_checked():
    x, bounds = tokens(5, 3, 8), torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    out = rotary.apply_rotary_emb(x, *TABLES, seqlen_offsets=1, cu_seqlens=bounds, max_seqlen=3)
    assert_close(out, rotated(x, [1, 2, 1, 2, 3]))
    with pytest.raises(ValueError, match="outside the rows of cos"):
        rotary.apply_rotary_emb(x[None], *TABLES, seqlen_offsets=8)


def test_the_module_takes_each_packing():
    module, qkv = rotary.RotaryEmbedding(6), tokens(2, 5, 3, 2, 8).detach()
    q, k, v = qkv.unbind(2)
    expected = torch.stack([rotated(q, range(2, 7)), rotated(k, range(2, 7)), v], 2)
    assert_close(module(qkv.clone(), seqlen_offset=2), expected)
    assert_close(
        module(q.clone(), qkv[:, :, 1:].clone(), 2), (expected[:, :, 0], expected[:, :, 1:])
    )
    flat = module(qkv.flatten(2, 3).clone(), seqlen_offset=2, num_heads_q=2)
    assert_close(flat, expected.flatten(2, 3))


def test_xpos_scores_depend_on_the_distance_alone():
    q, k, _ = rotary.RotaryEmbedding(8, scale_base=4)(torch.ones(1, 6, 3, 1, 8))[0, :, :, 0].unbind(
        1
    )
    scores = q @ k.T
    assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert scores[5, 0] != pytest.approx(scores[0, 5])


def test_flash_attention_1s_causal_alignment_is_refused_where_it_differs():
    lengths = torch.tensor([0, 2]), torch.tensor([0, 3]), 2, 3
    q, kv = tokens(2, 1, 8), tokens(3, 2, 1, 8)
    expected = (q[:, 0] @ kv[:, 0, 0].T / 8**0.5).softmax(-1) @ kv[:, 1, 0]
    assert_close(flash_attn_unpadded_kvpacked_func(q, kv, *lengths, 0.0)[:, 0], expected)
    with pytest.raises(NotImplementedError, match="top-left"):
        flash_attn_unpadded_kvpacked_func(q, kv, *lengths, 0.0, None, True)
