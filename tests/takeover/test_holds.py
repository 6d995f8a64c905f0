"""`install`, `accelerate`, `survey` and `edit` may overlap in any order, on any threads."""

import copy
import pickle
import pickletools
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import transformers
from takeover.adapters.test_adapters import tiny as adaptable
from takeover.programs import Decoder, launches, tokens
from takeover.transformers.pairs import assert_near, text, tiny
from torch import nn
from torch.nn import functional as F

import headwise
from headwise.takeover import holds, subclasses, usage
from headwise.takeover.acceleration import accelerated, attention_modules
from headwise.takeover.converters.base import Converter

TEXT, X = text(), tokens().detach()


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 2).eval()


# One for each converter, with its inputs.
MODELS = {
    "llama": (lambda: tiny("llama"), TEXT),
    "bert": (lambda: tiny("bert", "sdpa"), TEXT),
    "mpnet": (lambda: adaptable("MPNet"), TEXT),
    "deberta": (lambda: adaptable("DebertaV2"), TEXT),
    "encoder": (encoder, {"src": X}),
    "sdpa": (lambda: Decoder().eval(), {"x": X}),
}
each_model = pytest.mark.parametrize("name", MODELS)
COPIES = [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]


def build(name):
    make, inputs = MODELS[name]
    return make(), torch.no_grad()(lambda model: first(model(**inputs)))


def first(output):
    return output if torch.is_tensor(output) else output[0]


def state(model):
    def of(module):
        hooks = len(module._forward_pre_hooks), len(module._forward_hooks)
        config = vars(module).get("config")
        backend = getattr(config, "_attn_implementation", None)
        return type(module), set(vars(module)), module.training, hooks, id(type(config)), backend

    return [of(module) for module in model.modules()]


def process_state():
    classes = transformers.PreTrainedModel, transformers.PreTrainedConfig, nn.Module
    classes += transformers.GenerationMixin, nn.MultiheadAttention, nn.TransformerEncoderLayer
    function = F.multi_head_attention_forward
    return [
        [dict(vars(kind)) for kind in classes],
        (function.__code__, function.__defaults__, function.__kwdefaults__, dict(vars(function))),
        torch._C._dispatch_has_kernel_for_dispatch_key("aten::scaled_dot_product_attention", "CPU"),
        (list(sys.meta_path), list(usage.readers), dict(holds._holders)),
    ]


@each_model
def test_the_second_edit_applies_after_the_first_has_ended(name):
    model, run = build(name)
    before, plain = state(model), run(model)
    with headwise.ablate(model, [(1, 0)]):
        expected = run(model)
    with ExitStack() as earlier:
        earlier.enter_context(headwise.ablate(model, [(0, 1)]))
        run(model)
        with headwise.ablate(model, [(1, 0)]):
            earlier.close()
            assert_near(run(model), expected)
    assert state(model) == before
    assert torch.equal(run(model), plain)
    assert not torch.allclose(plain, expected, atol=1e-3)


@each_model
def test_accelerate_inside_an_edit_stays_and_restore_inside_one_waits(name):
    model, run = build(name)
    before, converted = state(model), headwise.accelerate(build(name)[0])
    run(converted)
    with headwise.ablate(model, [(1, 0)]):
        expected = run(headwise.accelerate(model))
    assert state(model) == state(converted)
    with headwise.ablate(model, [(1, 0)]):
        assert_near(run(headwise.restore(model)), expected)
    assert state(model) == before


@pytest.mark.parametrize("clone", COPIES)
@each_model
def test_a_copy_gets_only_what_accelerate_holds(name, clone):
    model, run = build(name)
    before, plain = state(model), run(model)
    with accelerated(model):
        clean = clone(model)
        lasting = clone(headwise.accelerate(model))
    assert state(clean) == before
    assert torch.equal(run(clean), plain)
    assert state(lasting) == state(model) != before
    assert state(headwise.restore(lasting)) == before


@each_model
def test_a_copy_made_inside_an_ablation_is_not_ablated(name):
    model, run = build(name)
    plain = run(model)
    with headwise.ablate(model, [(1, 0)]):
        run(model)
        twin = copy.deepcopy(model)
    assert torch.equal(run(twin), plain)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("name", ["llama", "mpnet", "deberta", "multihead"])
def test_an_edit_of_the_scores_applies_when_weights_are_returned_too(name, gradients):
    model = nn.MultiheadAttention(16, 2) if name == "multihead" else build(name)[0]
    slope = torch.tensor(0.5, requires_grad=gradients)

    @torch.set_grad_enabled(gradients)
    def run(with_weights):
        if name == "multihead":
            out, weights = model(X, X, X, need_weights=with_weights)
        else:
            result = model(**TEXT, output_attentions=with_weights)
            out, weights = result[0], with_weights and result.attentions[0][0]
        assert not with_weights or not weights.triu(1).any()
        return out, *(torch.autograd.grad(out.sin().sum(), slope) if gradients else ())

    edit = {"score_mod": lambda s, b, h, i, j: s + slope * j, "mask": headwise.masks.causal()}
    with headwise.edit(model, **edit):
        for got, wanted in zip(run(True), run(False), strict=True):
            assert_near(got, wanted)


def test_a_copy_of_a_parametrized_module_is_clean_too():
    module = nn.MultiheadAttention(8, 2)
    nn.utils.parametrizations.weight_norm(module, "in_proj_weight")
    with accelerated(module):
        twin = copy.deepcopy(module)
    assert not isinstance(twin, headwise.compat.MultiheadAttention)
    assert not twin._forward_pre_hooks


@each_model
def test_a_pickle_names_only_public_paths(name):
    saved = pickle.dumps(headwise.accelerate(build(name)[0]))
    strings = {x for _, x, _ in pickletools.genops(saved) if isinstance(x, str)}
    assert {x for x in strings if x.startswith("headwise")} <= {"headwise", "headwise.compat"}


@pytest.mark.parametrize("order", [1, -1])
def test_models_that_share_a_config(order):
    one = tiny("llama")
    models = [one, type(one)(one.config)]
    for model in models:
        headwise.accelerate(model)
    models.append(type(one)(one.config))
    for model in models[::order]:
        headwise.restore(model)
    assert type(one.config) is one.config_class
    assert one.config._attn_implementation == "eager"


class Doubling(Converter):
    name = "doubling"

    def find(self, model):
        return [x for x in model.modules() if isinstance(x, nn.MultiheadAttention)]

    def mixin(self, base):
        return {"forward": lambda *args: 2 * base.forward(*args)[0]}


@pytest.mark.parametrize("clone", COPIES)
def test_two_converters_take_one_module(clone, monkeypatch):
    monkeypatch.setattr(subclasses, "converters", dict(subclasses.converters))
    doubling, module = Doubling(), nn.MultiheadAttention(16, 2)
    expected = module(X, X, X)[0]
    with accelerated(module):
        holds.keep(doubling, module)
        assert isinstance(module, headwise.compat.MultiheadAttention)
        assert_near(module(X, X, X), 2 * expected)
        twin = clone(module)
    for same in module, twin:
        assert not isinstance(same, headwise.compat.MultiheadAttention)
        assert_near(same(X, X, X), 2 * expected)
        doubling.restore(same)
        assert type(same) is nn.MultiheadAttention


def random_steps(seed, models, expected):
    """Begin and end blocks in any order, and check every result on the way."""
    rng, open_blocks = random.Random(seed), []
    for _ in range(40):
        name = rng.choice(list(models))
        (model, run), step = models[name], rng.choice(["install", "edit", "end", "other", "other"])
        block = ExitStack()
        if step == "install":
            block.enter_context(headwise.install())
        elif step == "edit":
            seen = []
            block.enter_context(
                headwise.edit(model, lambda layer, z, seen=seen: seen.append(layer))
            )
            run(model)
            assert {layer.index for layer in seen} == {0, 1}
        elif step == "end" and open_blocks:
            open_blocks.pop(rng.randrange(len(open_blocks))).close()
        elif (action := rng.choice([headwise.accelerate, headwise.restore, None])) is not None:
            action(model)
        else:
            assert len(headwise.survey(model, **MODELS[name][1]).layers) == 2
        if step in ("install", "edit"):
            open_blocks.append(block)
        assert_near(run(model), expected[name])
    for block in open_blocks:
        block.close()


@pytest.mark.parametrize("seed", range(2))
def test_everything_in_random_order_on_several_threads(seed):
    models = {name: build(name) for name in MODELS}
    expected = {name: run(model) for name, (model, run) in models.items()}
    for model, run in models.values():  # what is loaded on first use stays
        with headwise.install(), accelerated(model):
            run(model)
    before = process_state(), [state(model) for model, _ in models.values()]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            runs = [pool.submit(random_steps, 3 * seed + i, models, expected) for i in range(3)]
    finally:
        sys.setswitchinterval(interval)
    for finished in runs:
        finished.result()

    headwise.install().remove()  # with the other threads gone, our kernels can be taken out
    for name, (model, run) in models.items():
        headwise.restore(model)
        with launches() as count:
            assert torch.equal(run(model), expected[name])
        assert (count(), len(attention_modules(model))) == (0, 2)
    assert (process_state(), [state(model) for model, _ in models.values()]) == before
