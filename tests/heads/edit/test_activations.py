"""`edit` of queries, keys, values and outputs, against the same change by hand."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from heads import dense, tiny
from torch.testing import assert_close

import headwise

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.mark.parametrize("kind", tiny.FAMILIES)
def test_an_edit_and_its_gradients_match_hooks_on_the_eager_model(kind):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    gates = torch.linspace(-1, 2, 12).view(3, 4, 1, 1).requires_grad_()
    seen = []

    def gate(layer, z):
        seen.append((layer.index, layer.kind))
        assert model.get_submodule(layer.name)
        return z * gates[layer.index]

    def run(context):
        with context:
            out = model(**inputs)[0][tiny.real_rows(inputs)]
        return out, torch.autograd.grad(out.sin().mean(), [gates, next(model.parameters())])

    theirs = run(tiny.hooked(model, lambda index, z: z * gates[index]))
    assert_close(run(headwise.edit(model, gate)), theirs, **CLOSE)
    assert seen == [(0, "self"), (1, "self"), (2, "cross")][: 3 if kind == "t5" else 2]


def test_an_edit_in_place_keeps_backward_right_and_reaches_other_threads():
    model, ids = tiny.build("gpt2"), tiny.ids(2, 9)

    def halve(_, z):
        z[:, 1] /= 2

    def run():
        loss = model(ids, labels=ids).loss
        return loss, torch.autograd.grad(loss, model.transformer.wpe.weight)

    factors = torch.tensor([1, 0.5, 1, 1])[:, None, None]
    with tiny.hooked(model, lambda index, z: z * factors if index == 1 else None):
        expected = run()
    with headwise.edit(model, halve, layers=-1), ThreadPoolExecutor() as pool:
        assert_close(pool.submit(run).result(), expected, **CLOSE)


@pytest.mark.parametrize("lead", [(), (2,), (2, 3)])
def test_z_has_four_axes_whatever_the_layer_is_given(lead):
    layer, x = headwise.nn.MultiHeadAttention(8, 2), torch.randn(*lead, 5, 8)
    shapes = []

    def in_float64(_, z):
        shapes.append(z.shape)
        return z.double().contiguous()

    with headwise.edit(layer, in_float64):
        edited = layer(x)
    assert_close(edited, layer(x))
    assert shapes == [(x.numel() // 40, 2, 5, 4)]
    real = torch.ones(*lead[-1:] or [1], 1, 1, 5, dtype=torch.bool)
    assert headwise.survey(layer, x=x, mask=real).layers[0].weights().shape == (*shapes[0][:3], 5)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda _, z: z[:, 0], r"layer 0 returned shape \(1, 3, 8\), but z is \(1, 4, 3, 8\)"),
        (lambda _, z: z.mean(2, keepdim=True), "returned shape"),
        (lambda _, z: 0, "return a tensor, or None"),
        (None, "fn must be a function"),
    ],
)
def test_a_wrong_edit_is_refused_and_changes_nothing(fn, message):
    model = tiny.build("gpt2")
    with pytest.raises((ValueError, TypeError), match=message), headwise.edit(model, fn):
        model(tiny.ids(1, 3))
    assert model.config._attn_implementation == "eager"
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("on", ["q", "k", "v"])
@pytest.mark.parametrize("kind", dense.KINDS)
def test_queries_keys_and_values_and_their_gradients(kind, on):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    gates = torch.linspace(-1, 2, 4).view(4, 1, 1).requires_grad_()

    def gate(_, x):
        return x * gates[: x.shape[1]]

    def run(context):
        with context:
            out = model(**inputs).logits[tiny.real_rows(inputs)]
        return out, torch.autograd.grad(out.sin().mean(), gates)

    expected = run(dense.attention(model, **{on: gate}))
    assert_close(run(headwise.edit(model, gate, on=on)), expected, **CLOSE)


@pytest.mark.parametrize("on", ["k", "v"])
@torch.no_grad()
def test_a_change_in_place_does_not_reach_the_cache(on):
    model, inputs = tiny.build("llama"), tiny.inputs("llama")

    def halve(_, x):
        assert x.shape[1] == 2  # the KV heads
        x[:, 1] /= 2

    with headwise.edit(model, halve, on=on):
        logits, whole = dense.generate(model, inputs)
        assert_close(logits, model(**whole).logits[:, -dense.STEPS :], **CLOSE)


@pytest.mark.parametrize("on", ["q", "z"])
def test_the_outer_block_applies_first(on):
    model, seen = tiny.build("gpt2"), []
    with (
        headwise.edit(model, lambda _, x: torch.ones_like(x), 0, on=on),
        headwise.edit(model, lambda _, x: seen.append(x.unique().tolist()), 0, on=on),
    ):
        model(tiny.ids(1, 3))
    assert seen == [[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fn": print, "on": "weights"}, "on must be 'q', 'k', 'v' or 'z'"),
        ({"fn": lambda _, k: k[:, :1], "on": "k"}, r"k is \(1, 4, 3, 8\): \(batch, kv_heads"),
        ({"mask": headwise.masks.causal(), "on": "k"}, "give fn too"),
        ({"score_mod": 1}, "score_mod must be a function"),
        ({"mask": print}, "masks.custom"),
    ],
)
def test_wrong_options_are_refused(options, message):
    model = tiny.build("gpt2")
    before = tiny.state(model)
    with pytest.raises((ValueError, TypeError), match=message), headwise.edit(model, **options):
        model(tiny.ids(1, 3))
    assert tiny.state(model) == before
