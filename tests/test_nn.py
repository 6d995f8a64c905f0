import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import headwise
from headwise import KVCache, Projections, ShapeError, hooks, masks
from headwise.nn import MultiHeadAttention

CAUSAL = masks.causal()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rotary(q, k, positions):
    angles = positions[..., None, :, None] * 0.5 ** torch.arange(q.shape[-1] // 2)

    def turn(x):
        a, b = x.chunk(2, -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        )

    return turn(q), turn(k)


@pytest.mark.parametrize("lead", [(), (2,), (3, 2)])
@pytest.mark.parametrize(
    "sizes",
    [{}, {"d_head": 12}, {"d_head": 5, "d_value": 7, "n_kv_heads": 2, "d_context": 6, "d_out": 9}],
)
def test_it_equals_the_function_at_every_size(sizes, lead):
    layer = MultiHeadAttention(12, 4, **sizes, dtype=torch.float64)
    p = Projections.from_linear(layer.q_proj, layer.k_proj, layer.v_proj, layer.o_proj, 4)
    assert repr(p) == repr(Projections.random(12, 4, **sizes))
    x = torch.randn(*lead, 5, 12).double()
    context = torch.randn(*lead, 7, 6).double() if "d_context" in sizes else None
    options = {"mask": CAUSAL, "softcap": 3.0, "return_lse": True}
    both = layer(x, context, **options), headwise.multi_head_attention(x, p, context, **options)
    assert_close(*both)
    leaves = list(layer.parameters())
    assert_close(*(torch.autograd.grad(out.sin().sum(), leaves) for out, _ in both))


def test_its_heads_can_be_intercepted():
    def silence(proceed, module, q, k, v, **options):
        assert q.shape == (1, 2, 3, 4)
        return 0 * proceed(q, k, v, **options)

    layer = MultiHeadAttention(8, 2)
    with hooks.register([layer], silence):
        assert_close(layer(torch.randn(3, 8)), layer.o_proj.bias.expand(3, 8))


def test_state_dict_keys():
    weights = [f"{part}_proj.weight" for part in "qkvo"]
    biases = [f"{part}_proj.bias" for part in "qkvo"]
    assert list(MultiHeadAttention(8, 2, bias=False).state_dict()) == weights
    assert set(MultiHeadAttention(8, 2).state_dict()) == {*weights, *biases}


def test_it_drops_only_in_training():
    layer, x = MultiHeadAttention(8, 2, dropout=0.5), torch.randn(2, 6, 8)
    whole = layer(x, dropout=0.0)
    assert not torch.allclose(layer(x), whole)
    assert_close(layer.eval()(x), whole)
    assert_close(layer(x, dropout=0.5), whole)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_decoding_token_by_token_equals_one_causal_pass(mode):
    layer, x = MultiHeadAttention(16, 4, n_kv_heads=2, rotary=rotary), torch.randn(2, 30, 16)
    options, cache = {"mask": masks.window(9, 0), "alibi": torch.rand(4)}, KVCache()
    with mode():
        steps = [layer(part, cache=cache, **options) for part in x.split([4, 2] + [1] * 24, 1)]
    outs = torch.cat(steps, 1), layer(x, **options)
    assert_close(*outs)
    if mode is torch.enable_grad:
        assert_close(*(torch.autograd.grad(out.mean(), layer.k_proj.weight) for out in outs))


def test_positions_reach_the_hook_and_its_type_is_brought_back():
    layer, x = MultiHeadAttention(8, 2, rotary=rotary), torch.randn(2, 5, 8)
    assert_close(layer(x, positions=torch.arange(5) + torch.tensor([[3], [7]])), layer(x))
    assert not torch.allclose(layer(x, positions=2 * torch.arange(5)), layer(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x, cache=KVCache()).dtype == torch.bfloat16


@torch.no_grad()
def test_a_context_is_projected_once_and_follows_reorder():
    layer, cache, calls = MultiHeadAttention(8, 2, d_context=6), KVCache(), []
    x, context = torch.randn(2, 1, 8), torch.randn(2, 5, 6)
    expected = layer(x, context)
    layer.k_proj.register_forward_hook(lambda *_: calls.append(1))
    for given in context, context, context.clone(), None:
        assert_close(layer(x, given, cache=cache), expected)
    cache.reorder(beams := [1, 1, 0])
    assert_close(layer(x[beams], context[beams], cache=cache), expected[beams])
    assert (cache.length, len(calls)) == (5, 1)
    with pytest.raises(ValueError, match="another context"):
        layer(x[beams], context[beams] + 1, cache=cache)
    with pytest.raises(ValueError, match="stays whole"):
        cache.crop(2)
    cache.crop(0)
    assert_close(layer(x, -context, cache=cache), layer(x, -context))


@torch.no_grad()
def test_a_refused_call_leaves_the_cache_unchanged():
    layer, cache, x = MultiHeadAttention(8, 2), KVCache(), torch.randn(2, 4, 8)
    layer(x[:, :3], cache=cache)
    for message, mistake in {
        "another layer": lambda: MultiHeadAttention(8, 2)(x, cache=cache),
        "its own KVCache": lambda: MultiHeadAttention(8, 2)(x, cache=copy.deepcopy(cache)),
        "alone appends": lambda: cache.append(x, x),
        "x's own keys": lambda: layer(x, x, cache=cache),
        "reorder": lambda: layer(x[:1], cache=cache),
        "cached keys included": lambda: layer(x, cache=cache, mask=masks.padding(torch.ones(2, 4))),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    assert_close(layer(x[:, 3:], cache=cache), layer(x)[:, 3:])


def test_bad_sizes_and_inputs_are_refused():
    with pytest.raises(ShapeError, match="or give d_head"):
        MultiHeadAttention(10, 4)
    with pytest.raises(ValueError, match="probability"):
        MultiHeadAttention(8, 2, dropout=2)
    with pytest.raises(ShapeError, match="with no context"):
        MultiHeadAttention(8, 2, d_context=6)(torch.ones(2, 3, 8))
    with pytest.raises(TypeError, match="multi_head_attention"):
        MultiHeadAttention(8, 2)(torch.ones(3, 8).numpy())
    with pytest.raises(ValueError, match="without it"):
        MultiHeadAttention(8, 2, rotary=rotary)(torch.ones(3, 8), torch.ones(3, 8))


@torch.no_grad()
def test_decoding_compiles_whole():
    layer, cache = MultiHeadAttention(8, 2, rotary=rotary), KVCache()
    compiled, x = torch.compile(layer, fullgraph=True, backend="eager"), torch.randn(2, 14, 8)
    steps = [compiled(token, cache=cache, mask=CAUSAL) for token in x.split(1, 1)]
    assert_close(torch.cat(steps, 1), layer(x, mask=CAUSAL))


def test_the_example_learns_its_task(capsys):
    runpy.run_path(Path(__file__).parent.parent / "examples/train_encoder.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip("%")) > 95


def test_calls_in_torchs_style_are_told_the_fix():
    layer, x = MultiHeadAttention(8, 2), torch.ones(2, 3, 8)
    with pytest.raises(TypeError, match="mask by keyword"):
        layer(x, masks.causal())
    with pytest.raises(TypeError, match=r"no is_causal; use mask=masks\.causal"):
        layer(x, is_causal=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.data], ids=["itself", "data"])
def test_a_context_that_changed_in_place_is_another_context(mode, alias):
    layer, cache = MultiHeadAttention(8, 2), KVCache()
    with mode():
        x, context = torch.randn(2, 1, 8), torch.randn(2, 5, 8)
        first, original = layer(x, context, cache=cache), context.clone()
        alias(context).copy_(torch.randn(2, 5, 8))
        with pytest.raises(ValueError, match="another context"):
            layer(x, context, cache=cache)
        assert_close(layer(x, original, cache=cache), first)


def test_nan_in_a_contexts_padding_does_not_make_it_another():
    layer, cache, x = MultiHeadAttention(8, 2), KVCache(), torch.randn(1, 1, 8)
    context = torch.randn(1, 5, 8).index_fill(1, torch.tensor(4), torch.nan)
    assert_close(*(layer(x, context, cache=cache, mask=masks.lengths([4])) for _ in range(2)))
