"""`accelerate` for modules that call F.scaled_dot_product_attention."""

import copy
import pickle
import threading
import warnings
from functools import partial

import pytest
import torch
from takeover.programs import LIBRARIES, Decoder, SelfAttention, launches, tokens, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import headwise
from headwise.takeover import usage
from headwise.takeover.acceleration import attention_modules

assert_near = partial(assert_close, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", LIBRARIES)
def test_outputs_and_gradients_match_and_restore_gives_torchs_bits(build):
    torch.manual_seed(0)
    model, run = build()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    expected = with_gradients(model, run)
    headwise.accelerate(model)
    assert {type(x).__name__ for x in attention_modules(model).values()} in [
        {"Attention"},
        {"Attend"},
        {"SelfAttention"},
    ]
    with launches() as count, warnings.catch_warnings(action="error", category=UserWarning):
        assert_near(with_gradients(model, run), expected)
    assert count() == (1 if build.__name__ == "vae" else len(attention_modules(model)))
    assert headwise.restore(model) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert_close(with_gradients(model, run), expected, rtol=0, atol=0)


def test_other_models_and_threads_keep_torchs_kernel():
    model, other = headwise.accelerate(Decoder()), Decoder()

    def meanwhile(*_):
        thread = threading.Thread(target=other, args=[tokens()])
        thread.start()
        thread.join()

    model.blocks[0].qkv.register_forward_hook(meanwhile)
    with launches() as count:
        with pytest.raises(RuntimeError):
            model(tokens(2, 3, 5))
        other(tokens())
        assert count() == 0
        model(tokens())
        assert count() == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_accelerated_and_is_restored_alone(clone):
    model = headwise.accelerate(Decoder())
    copied = clone(model)
    with launches() as count:
        assert torch.equal(copied(tokens()), model(tokens()))
        assert count() == 4
        assert torch.equal(headwise.restore(copied)(tokens()), Decoder()(tokens()))
        model(tokens())
        assert count() == 6
    assert b"headwise" not in pickle.dumps(copied)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_reruns_a_block_on_the_same_kernel(reentrant):
    plain, model = Decoder(), headwise.accelerate(Decoder(reentrant=reentrant))
    with launches() as count:
        actual = with_gradients(model, lambda: model(tokens()))
    assert count() == 4
    assert_near(actual, with_gradients(plain, lambda: plain(tokens())))


class Inner(nn.Module):
    def forward(self, x, wrap):
        return wrap(lambda y: imported_earlier(y, y, helper(y), dropout_p=0.5), x)


def checkpointing(reentrant):
    if reentrant is None:
        return lambda function, x: function(x)
    return partial(checkpoint, use_reentrant=reentrant)


@pytest.mark.parametrize("outer", [None, False, True])
@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoints_inside_and_round_the_calling_method_drop_the_same_weights(inner, outer):
    model, x = headwise.accelerate(Inner()), tokens(1, 2, 5, 8).detach().double()

    def loss(x):
        torch.manual_seed(0)
        return checkpointing(outer)(partial(model, wrap=checkpointing(inner)), x).square().sum()

    loss(x.requires_grad_()).backward()
    step = 1e-6 * x.detach().cos()
    slope = (loss(x + step) - loss(x - step)) / 2
    assert_close(slope, (x.grad * step).sum(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_an_edit_that_backward_could_not_replay_is_refused(reentrant):
    model = Inner()
    refused = pytest.raises(NotImplementedError, match="a checkpoint begins inside")
    with refused, headwise.ablate(model, [(0, 0)]):
        model(tokens(1, 2, 5, 8), checkpointing(reentrant))


@pytest.mark.parametrize("reentrant", [None, False])
def test_compiled_whole_even_if_it_was_compiled_before(reentrant):
    model = Decoder(reentrant=reentrant)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = with_gradients(model, lambda: compiled(tokens()))
    headwise.accelerate(model)
    with launches() as count:
        assert_near(with_gradients(model, lambda: compiled(tokens())), expected)
        assert count() == (2 if reentrant is None else 4)
    headwise.restore(model)
    assert torch.equal(compiled(tokens()), expected[0])


def test_a_graph_break_inside_the_module():
    class Breaking(nn.Module):
        def forward(self, x):
            x = x.sin()
            torch._dynamo.graph_break()
            return F.scaled_dot_product_attention(x, x, x)

    x = tokens(1, 2, 5, 8)
    with launches() as count:
        compiled = torch.compile(headwise.accelerate(Breaking()), backend="eager")
        assert_near(compiled(x), Breaking()(x))
    assert count() == 1


def helper(x):
    return imported_earlier(x, x, x)


REGISTRY = {"sdpa": helper}


class ThroughRegistry(nn.Module):
    def forward(self, x):
        return REGISTRY["sdpa"](x)


class ThroughAttribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = partial(F.scaled_dot_product_attention, is_causal=False)

    @torch.no_grad()
    def forward(self, x):
        return self.attend(x, x, x)


class ThroughAnotherMethod(nn.Module):
    def prefill(self, x):
        return torch.ops.aten.scaled_dot_product_attention(x, x, x)


class ThroughArgument(nn.Module):
    def forward(self, x, function):
        return function(x)


@pytest.mark.parametrize("shape", [(5, 8), (3, 5, 8), (3, 2, 5, 8), (2, 3, 2, 5, 8)])
@pytest.mark.parametrize("kind", [ThroughRegistry, ThroughAttribute, ThroughAnotherMethod])
def test_callers_follow_the_other_layers_and_hooks_see_four_axes(kind, shape):
    model = headwise.accelerate(nn.ModuleList([kind(), nn.MultiheadAttention(8, 2)]))
    assert list(attention_modules(model)) == ["1", "0"]
    seen, x = [], tokens(*shape)

    def note(attention, module, q, k, v, **options):
        seen.append((module, q.shape[1:]))
        return attention(q, k, v, **options)

    with headwise.hooks.register(model.modules(), note):
        assert_near(getattr(model[0], "prefill", model[0])(x), helper(x))
    assert seen == [(model[0], (2 if len(shape) > 3 else 1, 5, 8))]


def test_a_call_that_the_code_does_not_show():
    x = tokens(1, 2, 5, 8)
    with launches() as count:
        assert_near(headwise.accelerate(ThroughArgument())(x, helper), helper(x))
    assert count() == 1


def test_a_replaced_forward_and_a_parametrized_module():
    model = Decoder()
    model.blocks[0].forward = partial(SelfAttention.forward, model.blocks[0])
    model.blocks[1].gain = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(model.blocks[1], "gain", nn.Tanh())
    with launches() as count:
        headwise.accelerate(model)(tokens())
        nn.utils.parametrize.remove_parametrizations(model.blocks[1], "gain")
        headwise.restore(model)(tokens())
    assert count() == 2


def test_a_causal_bias_runs_here_and_nested_tensors_are_left():
    model, x = headwise.accelerate(ThroughArgument()), tokens(1, 2, 5, 8)

    def biased(x):
        return imported_earlier(x[:, :, 3:], x, x, causal_lower_right(2, 5))

    with launches() as count:
        assert_near(model(x, biased), biased(x))
    assert count() == 1
    nested = torch.nested.nested_tensor([torch.ones(2, 3, 8), torch.ones(2, 4, 8)])
    with usage.count() as counts:
        assert model(nested, helper).is_nested
    assert counts.declined == {"nested tensors": 1}


class Idle(nn.Module):
    def forward(self, x):
        return x + 1


@pytest.mark.parametrize("build", [Idle, lambda: nn.Sequential(SelfAttention(fused=False))])
def test_a_model_that_never_attends(build, monkeypatch):
    monkeypatch.setattr("headwise.takeover.converters.sdpa_callers._compiled_classes", set())
    model = headwise.accelerate(headwise.accelerate(build()))
    with pytest.warns(UserWarning, match="ran no attention") as caught:
        model(tokens()), model(tokens())
    assert [warning.filename for warning in caught] == [__file__]
    name = "x" if build is Idle else "input"
    with pytest.raises(ValueError, match="ran no attention"):
        headwise.survey(build(), **{name: tokens()})
    with (
        pytest.raises(ValueError, match=r"no attention|without an attention"),
        headwise.ablate(model, [(0, 0)]),
    ):
        model(tokens())


def test_survey_and_ablate_name_the_calling_module():
    model = Decoder()
    layers = headwise.survey(model, x=tokens()).layers
    assert [(x.name, x.heads) for x in layers] == [("blocks.0", 2), ("blocks.1", 2)]
    assert layers[0].weights(0)[0, 0, 0] == 1
    with headwise.ablate(model, [("blocks.1", 1)]):
        ablated = model(tokens())
    assert type(model.blocks[0]) is SelfAttention
    model.blocks[1].out.weight.data[:, 8:] = 0
    assert_near(ablated, model(tokens()))
