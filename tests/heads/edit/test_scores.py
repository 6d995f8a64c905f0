"""`edit(score_mod=, mask=)` against dense scores and masks."""

import pytest
import torch
import transformers
from heads import dense, tiny
from torch.nn import functional as F
from torch.testing import assert_close

import headwise
from headwise import masks

CLOSE = {"atol": 2e-4, "rtol": 1e-3}
TABLE = torch.randn(2, 4, 20, 20, generator=torch.Generator().manual_seed(0))
SHOWN = (TABLE > -0.5) | torch.eye(20, dtype=torch.bool)
generating = pytest.mark.parametrize("kind", ["llama", "mistral", "t5", "whisper"])
each_cache = pytest.mark.parametrize("cache", ["dynamic", "static"])


def steer(score, b, h, q_idx, kv_idx):
    return score / 2 + TABLE[b, h, q_idx, kv_idx]


def corner(table, scores):
    return table[..., : scores.shape[-2], : scores.shape[-1]]


def hiding(shown):
    return lambda _, scores: scores.masked_fill(~corner(shown, scores), -1e9)


def steer_and_hide(_, scores):
    return hiding(SHOWN)(_, scores / 2 + corner(TABLE, scores))


@pytest.mark.parametrize("kind", dense.KINDS)
def test_a_pass_and_the_gradient_of_a_captured_tensor(kind):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    shown = SHOWN | (torch.arange(20) == 4)  # a key that is no padding
    per_key = torch.linspace(-1, 1, 20).requires_grad_()

    def run(context):
        with context:
            out = model(**inputs).logits[tiny.real_rows(inputs)]
        return out, torch.autograd.grad(out.sin().mean(), per_key)

    def by_hand(_, scores):
        return hiding(shown)(_, scores + per_key[: scores.shape[-1]])

    edit = headwise.edit(model, score_mod=lambda s, b, h, i, j: s + per_key[j], mask=shown)
    assert_close(run(edit), run(dense.attention(model, scores=by_hand)), **CLOSE)


@generating
@each_cache
@torch.no_grad()
def test_indices_are_positions_in_the_whole_sequence_during_generate(kind, cache):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    mask = masks.custom(lambda b, h, q_idx, kv_idx: SHOWN[b, h, q_idx, kv_idx])
    layers = None if kind in ("llama", "mistral") else ["decoder", "cross"]
    with headwise.edit(model, layers=layers, score_mod=steer, mask=mask):
        logits, whole = dense.generate(model, inputs, cache_implementation=cache)
    with dense.attention(model, scores=lambda i, x: steer_and_hide(i, x) if i or not layers else x):
        assert_close(logits, model(**whole).logits[:, -dense.STEPS :], **CLOSE)


KEYS = torch.arange(16)
KEPT = (KEYS != 9) & (KEYS != 5)


@pytest.mark.parametrize(
    ("mask", "shown"),
    [
        (masks.window(1, 0), None),
        (masks.window(0, 0) | masks.prefix(10), None),
        (masks.window(0, 0) | masks.lengths([10, 12]), None),
        (masks.documents(KEYS // 3), None),
        (masks.padding(KEPT[None, :11]), KEPT[None]),
        (masks.custom(lambda b, h, i, j: KEPT[j]), KEPT[None]),
        (SHOWN, SHOWN),
        (KEPT, KEPT[None]),
    ],
    ids=["window", "prefix", "lengths", "documents", "padding", "custom", "array", "keys"],
)
@pytest.mark.parametrize(("kind", "cache"), [("mistral", "dynamic"), ("llama", "static")])
@torch.no_grad()
def test_every_kind_of_mask_follows_a_cache(kind, cache, mask, shown):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    shown = torch.from_numpy(mask.to_array(16, 16)) if shown is None else shown
    cache = transformers.StaticCache(model.config, 40) if cache == "static" else None
    with headwise.edit(model, mask=mask):
        logits, whole = dense.generate(model, inputs, past_key_values=cache)
    with dense.attention(model, scores=hiding(shown)):
        assert_close(logits, model(**whole).logits[:, -dense.STEPS :], **CLOSE)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (SHOWN[..., :11, :11], "covers 11 queries, but the sequence has reached 12"),
        (masks.documents(KEYS[:11]), "covers 11 keys, but the sequence has reached 12"),
        (masks.packed([0, 5, 11]), "cannot continue masks.packed"),
        (masks.padding(KEYS[None]), "of 0 and 1"),
    ],
)
def test_a_mask_that_does_not_reach_is_refused(mask, message):
    model, refusal = tiny.build("llama"), (ValueError, NotImplementedError)
    with pytest.raises(refusal, match=message), headwise.edit(model, mask=mask):
        dense.generate(model, tiny.inputs("llama"))


@torch.no_grad()
def test_it_goes_on_top_of_a_layers_own_function_and_mask():
    layer, x = headwise.nn.MultiHeadAttention(8, 4), torch.randn(2, 9, 8)

    def own(score, b, h, q_idx, kv_idx):
        return score - (q_idx - kv_idx) * h

    both = {"score_mod": lambda s, *at: steer(own(s, *at), *at), "mask": masks.window(2, 0)}
    expected, cache = layer(x, **both), headwise.KVCache()
    with headwise.edit(layer, score_mod=steer, mask=masks.window(2, None)):
        parts = [layer(y, cache=cache, score_mod=own, mask=masks.causal()) for y in x.split(4, 1)]
    assert_close(torch.cat(parts, 1), expected)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_returned_weights_show_the_change_and_pass_gradients_on(kind):
    model, inputs = tiny.build(kind).requires_grad_(False), {"input_ids": tiny.ids(2, 11)}
    inputs |= {"decoder_input_ids": tiny.ids(2, 7)} if kind == "t5" else {}
    factor = torch.tensor(0.5, requires_grad=True)

    def run(context):
        with context:
            weights = dense.weights(model, inputs)
        return weights, torch.autograd.grad(weights[-1].square().sum(), factor)

    edit = headwise.edit(model, score_mod=lambda score, *_: score * factor, mask=SHOWN)
    by_hand = dense.attention(model, scores=lambda _, x: hiding(SHOWN)(_, x * factor))
    assert_close(run(edit), run(by_hand), **CLOSE)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("n_k", [7, 9])
def test_torchs_own_attention(n_k, need_weights):
    module, x = torch.nn.MultiheadAttention(8, 4, batch_first=True), torch.randn(2, 7, 8)
    keys = x if n_k == 7 else torch.randn(2, n_k, 8)
    padding = torch.zeros(2, n_k).index_fill(1, torch.tensor(2), -torch.inf)
    given = {"key_padding_mask": padding, "need_weights": need_weights}
    shown = SHOWN | (torch.arange(20) == 0)
    bias = TABLE.masked_fill(~shown, -torch.inf)[..., :7, :n_k].flatten(0, 1)
    with headwise.edit(module, score_mod=lambda s, *at: s + TABLE[at], mask=shown):
        edited = module(x, keys, keys, **given)
    assert_close(edited, module(x, keys, keys, attn_mask=bias, **given))


@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("name", ["mpnet", "deberta-v2"])
@torch.no_grad()
def test_a_model_with_a_position_term_of_its_own(name, with_weights):
    torch.manual_seed(0)
    relative = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
    config = transformers.AutoConfig.for_model(name, **tiny.TEXT, **relative)
    model, ids = transformers.AutoModel.from_config(config).eval(), tiny.ids(2, 11)
    real = tiny.inputs("bert")["attention_mask"]
    expected = model(ids, real * KEPT[:11], output_attentions=True)

    def hide_9(score, b, h, q_idx, kv_idx):
        return score.masked_fill(kv_idx == 9, -torch.inf)

    with headwise.edit(model, score_mod=hide_9, mask=KEYS != 5):
        edited = model(ids, real, output_attentions=with_weights)
    rows = (real * KEPT[:11]).bool()
    assert_close(edited[0][rows], expected[0][rows], **CLOSE)
    if with_weights:
        ours, theirs = (x.attentions[1].transpose(1, 2)[rows] for x in (edited, expected))
        assert_close(ours, theirs, **CLOSE)


class StaticDecoder(torch.nn.Module):
    """A cache with empty slots, of which only the mask tells, and then cross-attention."""

    class Attend(torch.nn.Module):
        def forward(self, q, k, shown=None):
            return F.scaled_dot_product_attention(q, k, k, shown)

    def __init__(self):
        super().__init__()
        self.own, self.cross_attention = self.Attend(), self.Attend()

    def forward(self, x, memory, rows):
        shown = torch.ones(9, 9, dtype=torch.bool).tril()[rows]
        return self.cross_attention(self.own(x[:, :, rows], x, shown), memory)


@torch.no_grad()
def test_a_hand_written_decoder_has_positions_too():
    model, x, memory = StaticDecoder(), torch.randn(2, 4, 9, 8), torch.randn(2, 4, 5, 8)
    with headwise.edit(model, score_mod=steer):
        parts = [model(x, memory, slice(*rows)) for rows in [(0, 3), (3, 4), (4, 6)]]
    own = headwise.attention(x, x, x, mask=masks.causal(), score_mod=steer)
    expected = headwise.attention(own, memory, memory, offset=0, score_mod=steer)
    assert_close(torch.cat(parts, 2), expected[:, :, :6])


@pytest.mark.parametrize("kind", ["llama", "t5"])
@torch.no_grad()
def test_a_survey_and_an_observation_see_the_change(kind):
    model, inputs = tiny.build(kind), {"input_ids": tiny.ids(2, 11)}
    inputs |= {"decoder_input_ids": tiny.ids(2, 7)} if kind == "t5" else {}
    with dense.attention(model, scores=steer_and_hide):
        expected = list(dense.weights(model, inputs))
    with (
        headwise.observe(model, torch.arange(11)) as seen,
        headwise.edit(model, score_mod=steer, mask=SHOWN),
    ):
        found = headwise.survey(model, **inputs)
    assert_close([layer.weights() for layer in found.layers], expected, **CLOSE)
    assert_close([seen[i][..., : x.shape[-1]] for i, x in enumerate(expected)], expected, **CLOSE)


def test_a_key_that_an_edit_hides_is_no_padding_to_a_survey():
    model = tiny.build("bert")
    with headwise.edit(model, mask=masks.padding(KEPT[None])):
        weights = headwise.survey(model, input_ids=tiny.ids(2, 11)).layers[0].weights()
    assert_close(weights.sum(-1), torch.ones(2, 4, 11))
    assert not weights[..., 5].any()
