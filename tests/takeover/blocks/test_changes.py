"""A change made after `accelerate` takes effect at once, and whatever could tell gets torch."""

import copy
import gc
import pickle
import weakref
from functools import wraps

import pytest
import torch
import transformers
from takeover.blocks.tiny_families import accelerated, blocks_ran, text, tiny
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import headwise
from headwise.takeover.blocks import reading


def doubled(module, inputs, output):
    return 2 * output


def add_lora(layer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, layer.self_attn).eval()


def switch_dropout_on(layer):
    layer.self_attn.train().attention_dropout = 1.0


def hook_a_new_table(layer):
    layer.mlp._forward_hooks = type(layer.mlp._forward_hooks)()
    layer.mlp.register_forward_hook(doubled)


def quantize(layer):
    torch.ao.quantization.quantize_dynamic(layer.mlp, {nn.Linear}, inplace=True)


# Each changes the first block. With a reason, that block then runs its own forward.
CHANGES = {
    "a hook": (lambda x: x.mlp.up_proj.register_forward_hook(doubled), "a hook on mlp.up_proj"),
    "a pre-hook": (lambda x: x.mlp.register_forward_pre_hook(lambda _, a: -a[0]), "a hook on mlp"),
    "a hook in a new table": (hook_a_new_table, "a hook on mlp"),
    "a hook on the block": (lambda x: x.register_forward_hook(doubled), None),
    "a Linear": (lambda x: setattr(x.mlp, "up_proj", nn.Linear(48, 80)), None),
    "a norm": (lambda x: setattr(x, "input_layernorm", nn.LayerNorm(48)), None),
    "an activation": (lambda x: setattr(x.mlp, "act_fn", nn.GELU()), None),
    "an unknown activation": (lambda x: setattr(x.mlp, "act_fn", nn.Tanh()), "activation"),
    "a feed-forward": (lambda x: setattr(x, "mlp", nn.Identity()), "no listed family"),
    "a forward": (lambda x: setattr(x.mlp, "forward", torch.neg), "has been replaced"),
    "the scale": (lambda x: setattr(x.self_attn, "scaling", 0.7), None),
    "an epsilon": (lambda x: setattr(x.input_layernorm, "variance_epsilon", 0.5), None),
    "a write through .data": (lambda x: x.mlp.down_proj.weight.data.mul_(3), None),
    "new .data": (lambda x: setattr(x.mlp.up_proj.weight, "data", torch.randn(48, 80).T), None),
    "a parameter": (lambda x: setattr(x.mlp.up_proj, "bias", nn.Parameter(torch.ones(80))), None),
    "no bias": (lambda x: setattr(x.self_attn.v_proj, "bias", None), None),
    "pruning": (lambda x: prune.l1_unstructured(x.mlp.up_proj, "weight", 0.5), "a hook"),
    "a parametrization": (lambda x: parametrizations.orthogonal(x.mlp.up_proj), "parametrization"),
    "a LoRA adapter": (add_lora, "self_attn.q_proj is a peft.Linear"),
    "dropout": (switch_dropout_on, "dropout is on"),
    "quantisation": (quantize, "mlp.up_proj is a torch.Linear with code of its own"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_at_once(name):
    (change, reason), plain = CHANGES[name], tiny("llama")
    model, given = accelerated(plain), text((9, 9))
    before = model(**given).logits
    for each in plain, model:
        torch.manual_seed(3)
        change(each.model.layers[0])
    with blocks_ran(1 if reason else 2, reason):
        after = model(**given).logits
    assert_close(after, plain(**given).logits, atol=1e-1 if change is quantize else 1e-4, rtol=0)
    assert not torch.allclose(after, before, atol=1e-4)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama.LlamaDecoderLayer, "forward"),
        (modeling_llama, "rotate_half"),
        (nn.Linear, "forward"),
        (nn.functional, "linear"),
        (nn.functional, "silu"),
    ],
)
def test_a_patch_of_the_library_takes_effect_at_once(owner, name, monkeypatch):
    plain, original = tiny("llama"), getattr(owner, name)
    model = accelerated(plain)
    model(**text())
    monkeypatch.setattr(owner, name, wraps(original)(lambda *a, **k: -original(*a, **k)))
    with blocks_ran(0, "code"):
        assert_close(model(**text()).logits, plain(**text()).logits, atol=1e-4, rtol=0)


def test_the_block_runs_whole_again_once_a_hook_is_gone():
    model = accelerated(tiny("bert"))
    with model.encoder.layer[0].output.register_forward_hook(doubled), blocks_ran(1, "a hook"):
        model(**text())
    with blocks_ran(2):
        model(**text())


def test_a_cast_is_followed():
    model = accelerated(plain := tiny("bert"))
    model(**text())
    for dtype, whole in (torch.bfloat16, 2), (torch.float64, 0), (torch.float32, 2):
        with blocks_ran(whole, "the dtype"):
            got = model.to(dtype)(**text())[0]
        assert_close(got, plain.to(dtype)(**text())[0], atol=100 * torch.finfo(dtype).eps, rtol=0)


def test_a_weight_whose_storage_is_freed_is_an_error():
    model = accelerated(tiny("bert"))
    model(**text())
    model.encoder.layer[0].output.dense.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        model(**text())


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (torch.enable_grad, "gradients are on"),
        (lambda: torch.autocast("cpu"), "autocast"),
        (lambda: sdpa_kernel(SDPBackend.MATH), "sdpa_kernel"),
        (lambda: torch.device("cpu"), "TorchFunctionMode"),
        (lambda: nn.modules.module.register_module_forward_hook(lambda *_: None), "every module"),
    ],
)
def test_a_mode_that_could_tell_gets_the_blocks_own_forward(context, reason):
    model = accelerated(tiny("bert"))
    model(**text())
    with context(), blocks_ran(0, reason):
        model(**text())


def test_only_the_last_block_learns():
    plain = tiny("bert").requires_grad_(False)
    plain.encoder.layer[1].output.requires_grad_(True)
    model = accelerated(plain)
    with torch.enable_grad(), blocks_ran(1, "gradients are on"):
        for each in plain, model:
            each(**text())[0].square().sum().backward()
    ours, theirs = (x.encoder.layer[1].output.dense.weight.grad for x in (model, plain))
    assert_close(ours, theirs, atol=1e-3, rtol=0)


def test_returned_weights_and_hidden_states():
    plain = tiny("bert", attn_implementation="eager")
    model = accelerated(plain)
    with blocks_ran(0, "output_attentions"):
        weights = model(**text(), output_attentions=True).attentions
    assert_close(weights, plain(**text(), output_attentions=True).attentions)
    with blocks_ran(2):  # although transformers has left its hooks in place
        states = model(**text(), output_hidden_states=True).hidden_states
    assert_close(
        states, plain(**text(), output_hidden_states=True).hidden_states, atol=1e-4, rtol=0
    )


def test_only_the_layers_that_are_watched_give_up_their_blocks():
    model, segments = accelerated(plain := tiny("llama")), torch.arange(11)
    with headwise.observe(model, segments, layers=[1]) as seen, blocks_ran(1, "a hook"):
        model(**text())
    expected = headwise.survey(plain, **text()).layers[1].weights()
    assert_close(seen[1][0], expected[0])
    with headwise.ablate(model, [(0, 1)]), headwise.ablate(plain, [(0, 1)]):
        assert_close(model(**text()).logits, plain(**text()).logits, atol=1e-4, rtol=0)
    with blocks_ran(2):
        model(**text())


def test_a_users_backend_is_not_bypassed_under_install():
    def silent(module, query, *_, **__):
        return torch.zeros_like(query).transpose(1, 2), None

    transformers.AttentionInterface.register("silent", silent)
    model = tiny("bert")
    with headwise.install():
        model(**text())
        model.set_attn_implementation("silent")
        with blocks_ran(0, "backend 'silent'"):
            got = model(**text())[0]
    assert torch.equal(got, model(**text())[0])


@pytest.mark.parametrize("unpad", [None, True])
def test_copies_pickles_and_restore(unpad):
    model = accelerated(plain := tiny("llama"), unpad=unpad)
    expected = model(**text()).logits
    saved = pickle.dumps(model)
    assert b"headwise." not in saved
    for twin in copy.deepcopy(model), pickle.loads(saved):
        with blocks_ran(2):
            assert torch.equal(twin(**text()).logits, expected)
        headwise.restore(twin)
        assert [type(x) for x in twin.modules()] == [type(x) for x in plain.modules()]
        assert torch.equal(twin(**text()).logits, plain(**text()).logits)


@pytest.mark.parametrize("unpad", [None, True])
def test_export_and_compile(unpad):
    model = accelerated(tiny("bert", num_hidden_layers=1), unpad=unpad)
    expected = model(**text())[0]
    assert_close(torch.export.export(model, (), text()).module()(**text())[0], expected)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(**text())[0], expected)


@pytest.mark.parametrize("hooked", ["encoder.layer.0", "encoder.layer.0.output"])
def test_a_model_that_has_run_is_freed(hooked):
    model = accelerated(tiny("bert"))
    model.get_submodule(hooked).register_forward_hook(lambda *_, owner=model: None)
    model(**text())
    weight = weakref.ref(model.encoder.layer[0].output.dense.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_refused_block_is_read_again_only_once_it_changes(monkeypatch):
    model, reads, read = accelerated(tiny("llama")), [], reading.read
    model(**text())
    monkeypatch.setattr(reading, "read", lambda module: reads.append(1) or read(module))
    for activation, whole in (nn.Tanh(), 1), (nn.SiLU(), 2):
        model.model.layers[0].mlp.act_fn = activation
        with blocks_ran(3 * whole, "activation"):
            for _ in range(3):
                model(**text())
    assert len(reads) == 2


@pytest.mark.parametrize("name", ["Cache", "DynamicLayer", "StaticLayer"])
def test_a_patched_cache_is_not_bypassed(name, monkeypatch):
    def logits(model):
        cache = transformers.StaticCache(model.config, 16) if name == "StaticLayer" else None
        return model(**text((9, 9)), past_key_values=cache).logits

    def rounding(self, keys, values, *args, **kwargs):
        return update(self, keys, values.sign(), *args, **kwargs)

    owner, plain = getattr(transformers.cache_utils, name), tiny("llama", num_hidden_layers=1)
    update = owner.update
    monkeypatch.setattr(owner, "update", rounding)
    assert_close(logits(accelerated(plain)), logits(plain), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_quantisation_still_finds_the_output_projection():
    model = torch.ao.quantization.quantize_dynamic(accelerated(tiny("llama")), {nn.Linear})
    assert isinstance(model.lm_head, torch.ao.nn.quantized.dynamic.Linear)


def test_parts_of_your_own_in_torchs_layer():
    class Attention(nn.Module):
        batch_first = False

        def forward(self, query, *_, **__):
            return query.cumsum(0), None

    class Unhashable:
        __hash__, __call__ = None, staticmethod(torch.tanh)

    x = torch.randn(5, 2, 32)
    for name, part in ("self_attn", Attention()), ("activation", Unhashable()):
        layer = nn.TransformerEncoderLayer(32, 4, 64).eval()
        setattr(layer, name, part)
        expected = layer.eval()(x)
        with headwise.install(), blocks_ran(0, "part"):
            assert_close(layer(x), expected)
