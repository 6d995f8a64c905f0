import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from headwise import ShapeError, accelerate, hooks, restore
from headwise.compat import MultiheadAttention

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|mismatched).*")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def twins(*sizes, **settings):
    theirs = nn.MultiheadAttention(*sizes, dtype=torch.float64, **settings)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.4)
    ours = MultiheadAttention(*sizes, dtype=torch.float64, **settings)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def watching(model, calls):
    def record(proceed, module, q, k, v, **options):
        calls.append((q.shape, options))
        return proceed(q, k, v, **options)

    return hooks.register(model.modules(), record)


def encoder(attention=None):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    if attention is not None:
        layer.self_attn = attention
    return nn.TransformerEncoder(layer, 2).eval()


def test_signatures_initial_values_and_state_dict_are_torchs():
    for method in "__init__", "forward":
        ours, theirs = (
            [(p.name, p.default) for p in inspect.signature(getattr(c, method)).parameters.values()]
            for c in (MultiheadAttention, nn.MultiheadAttention)
        )
        assert ours == theirs
    for settings in {}, {"kdim": 3, "add_bias_kv": True}, {"bias": False}:
        made = []
        for kind in MultiheadAttention, nn.MultiheadAttention:
            torch.manual_seed(0)
            made.append(kind(8, 2, **settings))
        assert_close(made[0].state_dict(), made[1].state_dict())
        made[1].load_state_dict(made[0].state_dict())


@pytest.mark.parametrize("seed", range(150))
def test_outputs_and_gradients_equal_torchs(seed):
    rng = np.random.default_rng(seed)

    def coin(share=0.5):
        return bool(rng.random() < share)

    def mask(*shape):
        blocked = torch.rand(shape) < 0.3
        blocked[..., 0] = False
        if coin():
            return blocked
        values = torch.randn(shape) * coin()
        return values.double().masked_fill(blocked, -torch.inf).requires_grad_(coin())

    settings = {name: coin(0.3) for name in ("add_bias_kv", "add_zero_attn")}
    settings |= {"bias": coin(0.7), "batch_first": coin()}
    kdim, vdim, heads = 5 if coin(0.2) else 12, 7 if coin(0.2) else 12, int(rng.integers(1, 4))
    modules = twins(12, heads, kdim=kdim, vdim=vdim, **settings)
    batch = (3,) if coin(0.8) else ()

    def tokens(n, width):
        return doubles(*batch, n, width) if settings["batch_first"] else doubles(n, *batch, width)

    n_q, n_k = map(int, rng.choice([1, 4, 19], 2))
    query, key, value = tokens(n_q, 12), tokens(n_k, kdim), tokens(n_k, vdim)
    if kdim == vdim == 12 and coin():
        query, value, n_q = key, key, n_k
    call = {"need_weights": coin(), "average_attn_weights": coin()}
    if coin():
        call["key_padding_mask"] = mask(*batch, n_k)
    if coin(0.2):
        call.update(is_causal=True, attn_mask=torch.ones(n_q, n_k).triu(1).bool())
    elif coin(0.7):
        call["attn_mask"] = (
            mask(n_q, n_k) if coin() else mask(sum(batch, not batch) * heads, n_q, n_k)
        )

    def results(module):
        outputs = module(query, key, value, **call)
        leaves = [query, key, value, *module.parameters()]
        leaves += [x for x in call.values() if getattr(x, "requires_grad", False)]
        loss = sum(x.sin().sum() for x in outputs if x is not None)
        return outputs, torch.autograd.grad(loss, leaves)

    assert_close(*map(results, modules))


@pytest.mark.parametrize("need_weights", [True, False])
def test_empty_rows_and_rubbish_behind_the_mask_give_no_nan(need_weights):
    ours, _ = twins(8, 2, batch_first=True)
    query, memory = doubles(2, 3, 8), doubles(2, 4, 8).detach()
    padding = torch.tensor([[False, False, True, True], [True] * 4])
    expected = ours(query[0], memory[0, :2], memory[0, :2])[0]
    memory[padding] = torch.nan
    out, weights = ours(query, memory, memory, padding, need_weights)
    assert_close(out[0], expected)
    assert_close(out[1], ours.out_proj.bias.expand(3, 8))
    assert not need_weights or not weights[1].any()
    assert torch.autograd.grad(out.sum(), query)[0].isfinite().all()


@pytest.mark.parametrize("watched", [True, False])
def test_weights_are_those_that_dropout_left(watched):
    ours, _ = twins(8, 2, dropout=0.5, batch_first=True, bias=False)
    x, calls = doubles(2, 20, 8), []
    with watching(ours if watched else nn.Identity(), calls):
        out, weights = ours(x, x, x, average_attn_weights=False)
    v = (x @ ours.in_proj_weight[16:].T).unflatten(2, (2, 4)).transpose(1, 2)
    rebuilt = ours.out_proj((weights @ v).transpose(1, 2).flatten(2))
    assert len(calls) == watched
    assert 0.45 < (weights == 0).double().mean() < 0.55
    assert_close(out, rebuilt)
    assert_close(
        *(torch.autograd.grad(y.sin().sum(), x, retain_graph=True) for y in (out, rebuilt))
    )
    assert ours.eval()(x, x, x)[1].all()


def test_fused_path_drops_only_in_training():
    ours, theirs = twins(8, 2, dropout=0.5)
    x = doubles(6, 2, 8)
    expected = theirs.eval()(x, x, x)[0]
    assert not torch.allclose(ours(x, x, x, need_weights=False)[0], expected)
    assert_close(ours.eval()(x, x, x, need_weights=False)[0], expected)


@pytest.mark.parametrize("need_weights", [True, False])
def test_autocast_gives_torchs_types(need_weights):
    ours, theirs = (module.float() for module in twins(8, 2, add_bias_kv=True))
    x, bias = torch.randn(5, 2, 8), torch.randn(5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (m(x, x, x, None, need_weights, bias) for m in (ours, theirs))
    assert_close(got, expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize("need_weights", [True, False])
def test_compiles_whole(need_weights):
    ours, theirs = twins(8, 2)
    x, padding = doubles(5, 2, 8), torch.arange(5) >= torch.tensor([[3], [5]])
    call = x, x, x, padding, need_weights, torch.randn(5, 5).double()
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(*call), theirs(*call))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("padding", [None, torch.arange(6) >= torch.tensor([[4], [6]])])
@pytest.mark.parametrize("add_zero_attn", [True, False])
def test_is_causal_needs_no_mask(add_zero_attn, padding, need_weights):
    ours, theirs = twins(8, 2, add_zero_attn=add_zero_attn)
    query, memory, future = doubles(5, 2, 8), doubles(6, 2, 8), torch.ones(5, 6).triu(1).bool()
    call = query, memory, memory, padding, need_weights
    assert_close(ours(*call, is_causal=True), theirs(*call, future))


def test_its_two_products_count_as_flops():
    def flops(need_weights):
        module, x = MultiheadAttention(8, 2), torch.randn(5, 3, 8)
        with FlopCounterMode(display=False) as counter:
            out, _ = module(x, x, x, need_weights=need_weights)
            forward = counter.get_total_flops()
            out.sum().backward()
        return forward, counter.get_total_flops()

    scores_again = 2 * 3 * 5 * 5 * 8
    forward, total = flops(True)
    assert flops(False) == (forward, total + scores_again)


@torch.no_grad()
def test_nested_input_equals_torchs():
    ours, theirs = (module.eval() for module in twins(8, 2, batch_first=True))
    x = torch.nested.nested_tensor([doubles(3, 8), doubles(5, 8)])
    (got, got_weights), (expected, weights) = ours(x, x, x), theirs(x, x, x)
    assert_close((got.unbind(), got_weights), (expected.unbind(), weights))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": torch.ones(5, 1, 8), "value": torch.ones(5, 1, 8)}, ShapeError, "n_k, batch, 8"),
        ({"query": torch.ones(5, 2, 7)}, ShapeError, "n_q, batch, 8"),
        ({"key_padding_mask": torch.ones(5, 2)}, ShapeError, r"need \(2, 5\)"),
        ({"attn_mask": torch.ones(2, 5, 5)}, ShapeError, r"\(5, 5\) or \(4, 5, 5\)"),
        ({"attn_mask": torch.ones(5, 5).long()}, TypeError, "True = blocked"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    call = dict.fromkeys(["query", "key", "value"], torch.ones(5, 2, 8))
    with pytest.raises(error, match=message):
        MultiheadAttention(8, 2)(**call | change)


@torch.no_grad()
@pytest.mark.parametrize("by_hand", [True, False])
def test_the_encoders_fast_path_does_not_bypass_it(by_hand):
    original = encoder()
    model = encoder(MultiheadAttention(8, 2, batch_first=True) if by_hand else None)
    model.load_state_dict(original.state_dict())
    if not by_hand:
        accelerate(model)
    x, padding, calls = torch.randn(2, 6, 8), torch.arange(6) >= torch.tensor([[3], [5]]), []
    with watching(model, calls):
        assert_close(model(x), original(x))
        got, expected = (m(x, src_key_padding_mask=padding) for m in (model, original))
    assert_close(got[~padding], expected[~padding])
    assert [shape[2] for shape, _ in calls] == [6, 6, 5, 5]  # the padded batch is nested


def test_a_whole_transformer_trains_alike_and_its_masks_stay_apart():
    original = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True).double()
    model = copy.deepcopy(original)
    accelerate(model)
    x, padding, calls = doubles(2, 6, 8), torch.arange(6) >= torch.tensor([[3], [5]]), []
    call = {f"{part}_key_padding_mask": padding for part in ("src", "tgt", "memory")}
    call["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(6, dtype=torch.float64)
    with watching(model, calls):
        outs = [m(x, x, **call) for m in (model, original)]
    assert_close(*outs)
    assert_close(*(torch.autograd.grad(out.sin().sum(), x) for out in outs))
    assert [options["bias"].shape for _, options in calls if "bias" in options] == [(6, 6)]


def test_swapping_keeps_objects_and_hooks_and_can_be_undone():
    model, fired = encoder(), []
    shared = model.layers[1].self_attn = model.layers[0].self_attn
    shared.register_forward_hook(lambda *_: fired.append(1))
    parameters = list(map(id, model.parameters()))
    accelerate(model)
    assert isinstance(shared, MultiheadAttention)
    assert list(map(id, model.parameters())) == parameters
    model(torch.ones(1, 2, 8))
    assert len(fired) == 2
    restore(model)
    assert type(shared) is nn.MultiheadAttention
    assert model.use_nested_tensor and not shared._forward_pre_hooks


class WithAMethod(nn.MultiheadAttention):
    def width(self):
        return self.embed_dim


class Doubling(nn.MultiheadAttention):
    def forward(self, x):
        return 2 * super().forward(x, x, x)[0]


@pytest.mark.parametrize("kind", [nn.MultiheadAttention, WithAMethod])
def test_a_swapped_module_can_be_copied_and_pickled(kind):
    module, x = kind(8, 2), torch.randn(3, 8)
    expected = module(x, x, x)
    accelerate(module)
    for same in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert isinstance(same, kind) and isinstance(same, MultiheadAttention)
        assert_close(same(x, x, x), expected)


def test_a_parametrization_survives_and_can_still_be_removed():
    module, x = nn.MultiheadAttention(8, 2), torch.randn(3, 8)
    nn.utils.parametrizations.weight_norm(module, "in_proj_weight")
    expected = module(x, x, x)
    accelerate(module)
    assert_close(module(x, x, x), expected)
    nn.utils.parametrize.remove_parametrizations(module, "in_proj_weight")
    assert isinstance(module, MultiheadAttention)
    assert_close(module(x, x, x), expected)


def test_a_forward_of_its_own_is_left_alone_with_a_warning():
    model = nn.Sequential(Doubling(8, 2), nn.MultiheadAttention(8, 2))
    with pytest.warns(UserWarning, match=r"0 \(Doubling\)"):
        accelerate(model)
    assert type(model[0]) is Doubling
