"""The attention function, called as models call it."""

import pytest
import torch
from takeover.transformers.pairs import assert_near
from torch import nn
from transformers import masking_utils
from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention
from transformers.models.phi4_multimodal.modeling_phi4_multimodal import (
    Phi4MultimodalVisionAttention,
)

import headwise
from headwise import masks
from headwise.takeover.transformers.forward import attention_forward
from headwise.takeover.transformers.lazy_mask import make_mask

Q, K, V = torch.randn(3, 1, 2, 6, 4, generator=torch.Generator().manual_seed(0))


def attend(mask=None, module=None, **keywords):
    out, weights = attention_forward(module or nn.Module(), Q, K, V, mask, **keywords)
    assert out.is_contiguous()
    assert weights is None
    return out.transpose(1, 2)


def expected(**options):
    return headwise.attention(Q, K, V, **options, backend="reference")


@pytest.mark.parametrize(
    ("keywords", "mask"),
    [
        ({}, None),
        ({"use_cache": True, "num_items_in_batch": 3, "head_mask": None}, None),
        ({"is_causal": True}, masks.causal()),
        ({"is_causal": True, "sliding_window": 3}, masks.window(2, 0)),
        ({"sliding_window": 3}, masks.window(2, 2)),
        ({"sliding_window": (1, 2)}, masks.window(1, 2)),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 6])}, masks.packed([0, 2, 6])),
        ({"indices": torch.tensor([[[i, i - 1] for i in range(6)]])}, masks.window(1, 0)),
    ],
)
def test_keywords_without_a_mask(keywords, mask):
    assert_near(attend(**keywords), expected(mask=mask))


@pytest.mark.parametrize("kind", [BridgeTowerSelfAttention, Phi4MultimodalVisionAttention])
def test_a_bidirectional_module_that_calls_itself_causal(kind):
    module = kind.__new__(kind)
    nn.Module.__init__(module)
    module.is_causal = True
    assert_near(attend(module=module), expected())
    assert_near(attend(module=module, is_causal=False, sliding_window=2), expected())


@pytest.mark.parametrize("keyword", ["sinks", "block_indices", "block_table", "indices"])
def test_what_is_not_implemented_is_refused(keyword):
    with pytest.raises(NotImplementedError, match=f"Module passes {keyword}=.*'eager'"):
        attend(**{keyword: torch.zeros(2)})


def test_head_mask_points_to_ablate_since_eager_ignores_it():
    with pytest.raises(NotImplementedError, match=r"head_mask=.*headwise\.ablate"):
        attend(head_mask=torch.zeros(2))


def test_sequences_that_do_not_fill_the_row_are_refused():
    with pytest.raises(headwise.ShapeError, match="cu_seq_lens_q ends at 5"):
        attend(cu_seq_lens_q=torch.tensor([0, 2, 5]))


def test_a_mask_that_the_model_wrote_to():
    lazy = make_mask(1, 6, 6)
    lazy[..., :2] = 0
    assert_near(attend(lazy), expected(mask=masks.causal() | masks.prefix(2)))


def test_a_mask_made_for_one_query_is_broadcast():
    padding = torch.tensor([[1, 1, 1, 1, 0, 0]]).bool()
    lazy = make_mask(1, 1, 6, 0, 0, masking_utils.bidirectional_mask_function, padding)
    assert_near(attend(lazy), expected(mask=masks.lengths([4])))
    assert lazy.structure.dense is None
    assert_near(attend(make_mask(1, 1, 6, q_offset=2)), expected(mask=masks.lengths([3])))


def test_the_weights_show_what_dropout_dropped():
    out, weights = attention_forward(nn.Module(), Q, K, V, dropout=0.5, output_attentions=True)
    assert (weights == 0).any()
    assert_near(out.transpose(1, 2), weights @ V)


def test_queries_and_keys_wider_than_the_values():
    out, _ = attention_forward(nn.Module(), Q, K, V.half())
    assert_near(out.transpose(1, 2), expected().half(), 2e-3)
