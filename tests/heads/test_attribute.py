"""`attribute` against patching and differentiating the eager model by hand."""

import pytest
import torch
import transformers
from heads import dense, tiny
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import headwise
from headwise.heads.attribute import progress
from headwise.heads.models import pretrained

CLOSE = {"atol": 2e-5, "rtol": 1e-3}
GPT2 = "openai-community/gpt2"
both_methods = pytest.mark.parametrize("method", ["gradient", "patch"])
PAIR = {"input_ids": tiny.ids(2, 6)}, {"input_ids": tiny.ids(2, 6, seed=1)}


def last_logit(output):
    return output.logits[:, -1, 7].mean()


def by_hand(model, metric, inputs, source, method):
    own, stored = {}, {}
    with tiny.hooked(model, own.__setitem__):
        value = metric(model(**inputs))
    with tiny.hooked(model, lambda index, z: stored.update({index: z if source else 0 * z})):
        model(**source or inputs)
    if method == "gradient":
        gradients = torch.autograd.grad(value, list(own.values()))
        return [(g * (stored[i] - own[i])).sum((0, 2, 3)) for i, g in enumerate(gradients)]

    @torch.no_grad()
    def patched(layer, head):
        chosen = (torch.arange(4) == head)[:, None, None]
        with tiny.hooked(model, lambda i, z: stored[i].where(chosen, z) if i == layer else None):
            return metric(model(**inputs)) - value

    return [torch.stack([patched(layer, head) for head in range(4)]) for layer in own]


@both_methods
@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_effects_match_hooks_on_the_eager_model(kind, with_source, method):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    other = {name: x if "mask" in name else x.flip(-1) for name, x in inputs.items()}
    source = other if with_source else None

    def metric(output):
        return output[0][tiny.real_rows(inputs)][..., :8].sin().mean()

    expected = by_hand(model, metric, inputs, source, method)
    assert min(row.abs().max() for row in expected) > 10 * CLOSE["atol"]
    assert_close(headwise.attribute(model, metric, inputs, source, method), expected, **CLOSE)


@pytest.mark.parametrize("on", ["q", "k", "v"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_effects_of_queries_keys_and_values_match_dense_attention(kind, on):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    source = {name: x if "mask" in name else x.flip(-1) for name, x in inputs.items()}

    def metric(output):
        return output.logits[tiny.real_rows(inputs)][..., :8].sin().mean()

    stored = {}
    with dense.attention(model, **{on: stored.setdefault}):
        model(**source)

    def mixed(shares):
        with dense.attention(model, **{on: lambda i, x: x.lerp(stored[i].detach(), shares[i])}):
            return metric(model(**inputs))

    heads = 2 if kind == "llama" and on != "q" else 4
    none = torch.zeros(len(stored), heads, 1, 1, requires_grad=True)
    (slopes,) = torch.autograd.grad(mixed(none), none)
    exact = torch.stack([mixed(one.view_as(none)) - mixed(none) for one in torch.eye(none.numel())])
    for method, expected in ("gradient", slopes), ("patch", exact):
        found = headwise.attribute(model, metric, inputs, source, method, on=on)
        assert_close(torch.stack(found), expected.view(-1, heads), **CLOSE)


@pytest.mark.parametrize(("given", "method"), [(PAIR[:1], "patch"), (PAIR, "gradient")])
def test_only_with_a_source_is_the_default_an_estimate(given, method):
    model = tiny.build("gpt2")
    expected = headwise.attribute(model, last_logit, *given, method=method)
    assert_close(headwise.attribute(model, last_logit, *given), expected, atol=0, rtol=0)


@both_methods
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_frozen_classifier_in_any_grad_mode(context, method):
    model = transformers.BertForSequenceClassification(tiny.build("bert").config).eval()

    def loss(output):
        return output.loss

    def inputs():
        return {**tiny.inputs("bert"), "labels": torch.tensor([0, 1])}

    expected = by_hand(model, loss, inputs(), None, method)
    with context():
        found = headwise.attribute(model.requires_grad_(False), loss, inputs(), method=method)
    assert_close(found, expected, **CLOSE)


@both_methods
def test_layers_come_in_the_order_given_and_an_unused_one_is_empty(method):
    model = tiny.build("gpt2")
    model.spare = tiny.build("gpt2").transformer.h[0]
    whole = headwise.attribute(model, last_logit, *PAIR, method)
    some = headwise.attribute(model, last_logit, *PAIR, method, [1, "transformer.h.0.attn"])
    assert_close(some, [whole[1], whole[0]])
    assert whole[2].shape == (0,)
    with pytest.raises(ValueError, match="layer 2 makes no attention call"):
        headwise.attribute(model, last_logit, *PAIR, method, [1, 2])


@both_methods
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cache_is_not_extended_by_the_passes(method):
    model, ids = tiny.build("llama"), tiny.ids(1, 6)
    with torch.no_grad():
        cache = model(ids[:, :4]).past_key_values
    later = {"input_ids": ids[:, 4:], "past_key_values": cache}
    found = headwise.attribute(model, last_logit, later, method=method, layers=1)
    whole = headwise.attribute(model, last_logit, {"input_ids": ids}, method=method, layers=1)
    assert_close(found, whole, **CLOSE)
    assert cache.get_seq_length() == 4


class Twice(torch.nn.Module):
    """One layer, run twice on a noisy input."""

    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.run = headwise.nn.MultiHeadAttention(8, 2).double(), run

    def forward(self, x):
        x = x + torch.randn_like(x) / 10
        return self.run(self.layer, x) * self.run(self.layer, x.cos())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_gradient_is_the_limit_of_patching_for_a_shared_and_noisy_module(checkpointed):
    model = Twice(lambda *x: checkpoint(*x, use_reentrant=False)) if checkpointed else Twice()
    x = torch.randn(2, 5, 8, dtype=torch.float64)
    pair = {"x": x}, {"x": x + 1e-6 * torch.randn_like(x)}
    exact = headwise.attribute(model, lambda y: y.sin().sum().item(), *pair, "patch")
    assert exact[0].abs().min() > 1e-9
    assert_close(
        headwise.attribute(model, lambda y: y.sin().sum(), *pair), exact, atol=1e-11, rtol=0
    )


def test_a_layer_that_runs_without_gradients_is_refused_not_given_zeros():
    model = Twice(torch.no_grad()(lambda layer, x: layer(x)))
    with pytest.raises(ValueError, match="runs layer 0 without gradients"):
        headwise.attribute(model, torch.sum, {"x": torch.ones(1, 2, 8).double()}, None, "gradient")


def state(model):
    modules = [(m.training, dict(m._forward_pre_hooks)) for m in model.modules()]
    parameters = [
        (x.requires_grad, x.grad if x.grad is None else x.grad.tolist()) for x in model.parameters()
    ]
    return model.config._attn_implementation, modules, parameters, torch.get_rng_state().tolist()


@both_methods
@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({}, None),
        ({"source": {"input_ids": tiny.ids(2, 5)}}, r"\(2, 4, 5, 8\) on source and \(2, 4, 6, 8\)"),
        ({"source": {"input_ids": tiny.ids(1, 6)}}, "source must have the shape of inputs"),
        ({"source": tiny.ids(2, 6)}, "source must be a dict"),
        ({"metric": lambda out: out.logits[:, -1, 7]}, r"a scalar, but returned shape \(2,\)"),
        ({"metric": lambda out: out}, "must return a scalar"),
        ({"inputs": {"input_ids": [[1]]}}, "return_tensors"),
        ({"layers": [2]}, "no layer 2"),
        ({"on": "weights"}, "on must be"),
        ({"inputs": PAIR[0] | {"mask": headwise.masks.causal()}}, "would ignore mask="),
        ({"method": "exact"}, "'gradient' or 'patch'"),
    ],
)
def test_the_model_is_left_as_it_was_also_after_a_mistake(changed, message, method):
    model = tiny.build("gpt2")
    given = {"metric": last_logit, "inputs": PAIR[0], "method": method} | changed
    expected = None if message else headwise.attribute(model, **given)
    model.train().transformer.drop.eval()
    model.transformer.wpe.requires_grad_(False)
    model.transformer.ln_f.bias.grad = torch.ones(32)
    before = state(model)
    if message:
        with pytest.raises((ValueError, TypeError), match=message):
            headwise.attribute(model, **given)
    else:
        assert_close(headwise.attribute(model, **given), expected)
    assert state(model) == before


@pytest.mark.parametrize("cut", [torch.Tensor.item, torch.Tensor.detach, torch.Tensor.argmax])
def test_a_metric_without_a_gradient_is_refused(cut):
    with pytest.raises(ValueError, match=r"no gradient.*method='patch'"):
        headwise.attribute(tiny.build("gpt2"), lambda out: cut(last_logit(out)), *PAIR)


@pytest.mark.parametrize("seconds", [0, float("inf")])
def test_only_a_long_run_shows_progress(seconds, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LONG_SECONDS", seconds)
    headwise.attribute(tiny.build("gpt2"), last_logit, *PAIR, "patch")
    out, err = capsys.readouterr()
    assert not out and (not err if seconds else "1/8" in err and "8/8" in err)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@torch.no_grad()
def test_gpt2_has_the_published_heads_of_the_indirect_object_task():
    """The prompts and figures are those of TransformerLens's activation patching demo."""
    model, tokenizer = pretrained.load_model(GPT2), pretrained.load_tokenizer(GPT2)
    stories = [
        ("When John and Mary went to the shops,", "the bag"),
        ("When Tom and James went to the park,", "the ball"),
        ("When Dan and Sid went to the shops,", "an apple"),
        ("After Martin and Amy went to the park,", "a drink"),
    ]
    texts = [f"<|endoftext|>{a} {a.split()[i]} gave {b} to" for a, b in stories for i in (1, 3)]
    ids = tokenizer(texts, return_tensors="pt").input_ids
    swapped = ids[torch.arange(8) ^ 1]
    # Both begin with the same ten tokens, which patching cannot change.
    shared = {
        "past_key_values": model.transformer(ids[:, :10]).past_key_values,
        "logits_to_keep": 1,
    }
    clean, corrupted = ({"input_ids": x[:, 10:], **shared} for x in (ids, swapped))

    def difference(output):
        logits = output.logits[:, -1]
        return (logits[range(8), swapped[:, 10]] - logits[range(8), ids[:, 10]]).mean()

    gap = 2 * 3.5519  # swapping the names negates the published metric
    published = {(5, 5): 0.3435, (8, 6): 0.3186, (8, 10): 0.2779, (10, 7): -0.4799}
    exact = headwise.attribute(model, difference, corrupted, clean, "patch", layers=[5, 8, 10])
    found = {
        (i, h): x.item() / gap
        for i, row in zip([5, 8, 10], exact, strict=True)
        for h, x in enumerate(row)
    }
    leading = sorted(found, key=lambda head: -abs(found[head]))[:4]
    assert {head: found[head] for head in leading} == pytest.approx(published, abs=1e-4)
