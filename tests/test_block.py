"""The layer on the kernels: its accuracy, and that nothing can tell it from torch's products."""

import copy
import itertools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cases import MASKS, assert_accurate, random_mask
from fuzz import guarded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import headwise
from headwise import KVCache, Projections, block, masks
from headwise.backends import cpu
from headwise.backends.cpu import threads
from headwise.backends.cpu.blocks import outline
from headwise.compat import MultiheadAttention
from headwise.nn import MultiHeadAttention

TOKENS = 1, 2, 3, 4, 5, 8, 9, 16, 17, 21, 33, 64, 65, 130
seeds = st.integers(0, 2**32)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Counts the plans that ran projections. They take any dtype, whatever this CPU has."""
    seen = []
    for name in "project", "run_block":
        run = getattr(cpu, name)
        monkeypatch.setattr(cpu, name, lambda *call, run=run: (run(*call), seen.append(1))[0])
    monkeypatch.setattr(cpu, "multiplies_faster", lambda *_: True)
    torch.manual_seed(0)
    with torch.no_grad():
        yield seen


def in_library(run, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block, "may_use_kernels", lambda *_: False)
        return run(*arguments)


def assert_within_the_rule(run, module, *inputs):
    if sys.platform != "win32":  # a read past the end of any of them then crashes
        inputs = [guarded(x, True) for x in inputs]
        for parameter in module.parameters():
            parameter.data = guarded(parameter.data, True)
    wide = [x.double() for x in inputs]
    exact = run(copy.deepcopy(module).double(), *wide)
    got, plain = run(module, *inputs), in_library(run, module, *inputs)
    assert got.dtype == plain.dtype and got.is_contiguous()
    assert_accurate("out", got, exact, plain)


@settings(max_examples=60)
@given(seeds)
def test_the_layer_meets_the_accuracy_rule(width, launches, monkeypatch, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    monkeypatch.setattr(block, "_MIN_SKIPPING_WORK", 0)
    dtype = pick(torch.float32, torch.float32, torch.bfloat16, torch.float16)
    (heads, kv_heads), d_model = pick((1, 1), (3, 3), (4, 2)), pick(1, 7, 16, 50, 96, 400, 800)
    sizes = pick(3, 16, 25), pick(5, 16), kv_heads, pick(d_model, 48), pick(d_model, 1, 49)
    layer = MultiHeadAttention(d_model, heads, *sizes, bias=pick(True, False), dtype=dtype).eval()
    batch, n_q = pick(1, 1, 2, 5), pick(*TOKENS)
    inputs = [torch.randn(batch, n_q, d_model).to(dtype)]
    if layer.d_context != d_model or pick(True, False, False):
        inputs.append(torch.randn(pick(*TOKENS), batch, layer.d_context).to(dtype).transpose(0, 1))
    options = pick({}, {}, {"softcap": 3.0}, {"alibi": torch.rand(heads)})
    if kind := pick(None, None, None, *MASKS):
        mask = random_mask(rng, kind, (batch,), heads, n_q, inputs[-1].shape[1])
        options = {**options, "mask": mask}
    launches.clear()
    assert_within_the_rule(lambda module, *given: module(*given, **options), layer, *inputs)
    assert launches


@settings(max_examples=40)
@given(seeds)
def test_the_drop_in_meets_the_accuracy_rule(launches, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    first, bias, extra, apart, cross, padded, causal, weights, batched = (
        rng.random(9) < 0.5
    ).tolist()
    kdim = 20 if apart else 48
    module = MultiheadAttention(48, 4, 0, bias, extra and causal, False, kdim, kdim, first).eval()
    for parameter in module.parameters():
        parameter.normal_(0, 0.2)
    n_q, n_k = rng.choice(TOKENS, 2)
    n_k = n_k if cross or apart else n_q

    def tokens(n, width):
        return torch.randn(((3, n, width) if first else (n, 3, width)) if batched else (n, width))

    inputs = [tokens(n_q, 48), *([tokens(n_k, kdim), tokens(n_k, kdim)] * (cross or apart))]
    options = {"need_weights": weights}
    if padded:
        options["key_padding_mask"] = torch.rand((3, n_k) if batched else (n_k,)) < 0.5
    if causal:
        options["attn_mask"] = torch.ones(n_q, n_k, dtype=torch.bool).triu(1)
    launches.clear()
    assert_within_the_rule(lambda m, *given: m(*(given * 3)[:3], **options)[0], module, *inputs)
    assert launches


@pytest.mark.parametrize("n", [9, 40, 700])
@pytest.mark.parametrize("layout", ["in_out", "out_in", "strided"])
def test_projections_in_numpy(launches, n, layout):
    wide, rng = Projections.random(96, 4, n_kv_heads=2), np.random.default_rng(0)
    store = {
        "in_out": np.array,
        "out_in": np.asfortranarray,
        "strided": lambda w: w.repeat(2, 1)[:, ::2],
    }
    matrices = [
        store[layout](w.astype(np.float32)) for w in (wide.w_q, wide.w_k, wide.w_v, wide.w_o)
    ]
    p, x = (
        Projections(*matrices, 4, b_k=np.ones(48, np.float32)),
        rng.standard_normal((2, n, 96), np.float32),
    )
    got = headwise.multi_head_attention(x, p, mask=masks.causal())
    assert launches and got.dtype == np.float32
    assert_close(
        got,
        headwise.multi_head_attention(x.astype(float), p, mask=masks.causal()),
        atol=1e-5,
        rtol=0,
        check_dtype=False,
    )


@pytest.mark.parametrize("cross", [False, True])
def test_decoding_with_a_cache_and_rope(launches, cross):
    def rotary(q, k, positions):
        return q * positions[:, None].cos(), (k * positions[:, None].sin()).contiguous()

    layer = MultiHeadAttention(64, 4, n_kv_heads=2, rotary=None if cross else rotary).eval()

    def decode(layer, x):
        cache, options = KVCache(), {"context": x} if cross else {"mask": masks.causal()}
        return torch.cat(
            [layer(part, cache=cache, **options) for part in x.split([20, 1, 2], 1)], 1
        )

    assert_within_the_rule(decode, layer, torch.randn(2, 23, 64))
    assert launches


def test_keys_that_no_query_sees_are_not_projected(monkeypatch):
    layer, context = MultiHeadAttention(256, 4, bias=False).eval(), torch.randn(2, 256, 256)
    context[0, 64:] = torch.nan
    steps, make = [], outline.linear_step
    monkeypatch.setattr(outline, "linear_step", lambda *x: steps.append(make(*x)) or steps[-1])
    assert layer(torch.randn(2, 3, 256), context, mask=masks.lengths([64, 256])).isfinite().all()
    assert [step.args.tokens for step in steps] == [6, 64 + 256, 6]


def test_the_layer_is_one_launch(monkeypatch):
    layer, x, launched, run = MultiHeadAttention(64, 4), torch.randn(2, 30, 64), [], threads.run
    layer(x, mask=masks.causal())
    monkeypatch.setattr(threads, "run", lambda *launch: launched.append(run(*launch)))
    layer(x, mask=masks.causal())
    assert len(launched) == 1


@pytest.mark.parametrize("n", [1, 40])
def test_weights_are_never_stale(n):
    layer, x = MultiHeadAttention(32, 4).eval(), torch.randn(1, n, 32)
    changes = [
        lambda: layer.q_proj.weight.data.mul_(3),
        lambda: setattr(layer.v_proj.weight, "data", torch.randn(32, 32).T),
        lambda: layer.o_proj.bias.data.numpy().fill(2),
        lambda: setattr(layer.o_proj, "bias", None),
        lambda: setattr(layer, "k_proj", torch.nn.Linear(32, 32)),
    ]
    for change in changes:
        layer(x)
        change()
        assert_close(layer(x), in_library(layer, x))
    layer.o_proj.weight.untyped_storage().resize_(64)
    with pytest.raises(RuntimeError, match="storage was freed or resized"):
        layer(x)


@pytest.mark.parametrize("shape", [(32, 31), (30, 32)])
@pytest.mark.parametrize("name", ["q_proj", "v_proj", "o_proj"])
def test_a_weight_of_the_wrong_shape_is_an_error(name, shape):
    layer = MultiHeadAttention(32, 4).eval()
    getattr(layer, name).weight.data = torch.ones(shape)
    with pytest.raises((RuntimeError, ValueError)):
        layer(torch.ones(1, 9, 32))


class Wrapped(torch.nn.Linear):
    pass


class Subclass(torch.Tensor):
    pass


def within(context, run):
    with context:
        return run()


NOTICING = {
    "gradients": lambda m, x: within(torch.enable_grad(), lambda: m(x)),
    "autocast": lambda m, x: within(torch.autocast("cpu"), lambda: m(x)),
    "dual tensors": lambda m, x: within(forward_ad.dual_level(), lambda: m(x)),
    "a subclass": lambda m, x: m(x.as_subclass(Subclass)),
    "a hook": lambda m, x: within(m.k_proj.register_forward_hook(lambda *_: None), lambda: m(x)),
    "a global hook": lambda m, x: within(
        torch.nn.modules.module.register_module_forward_hook(lambda *_: None), lambda: m(x)
    ),
    "a function mode": lambda m, x: within(torch.device("cpu"), lambda: m(x)),
    "a wrapped Linear": lambda m, x: m.set_submodule("o_proj", Wrapped(32, 32)) or m(x),
    "a parametrization": lambda m, x: parametrizations.weight_norm(m.q_proj) and m(x),
    "pruning": lambda m, x: prune.identity(m.v_proj, "weight") and m(x),
    "tracing": lambda m, x: torch.jit.trace(m, x, check_trace=False),
    "vmap": lambda m, x: torch.vmap(m)(x),
}


@pytest.mark.parametrize("name", NOTICING)
def test_whatever_would_notice_takes_the_ordinary_path(launches, name):
    NOTICING[name](MultiHeadAttention(32, 4).eval(), torch.randn(2, 9, 32))
    assert not launches


def test_a_patch_of_linears_class_counts(monkeypatch):
    layer, forward = MultiHeadAttention(32, 4), torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda module, x: 0 * forward(module, x))
    assert not layer(torch.randn(2, 5, 32)).any()


@pytest.mark.parametrize("gradients", [False, True])
def test_a_parametrization_runs_once_a_call(gradients):
    module, identity, runs = MultiheadAttention(16, 2), torch.nn.Identity(), []
    parametrize.register_parametrization(module, "in_proj_weight", identity)
    identity.register_forward_hook(lambda *_: runs.append(1))
    with torch.set_grad_enabled(gradients):
        module(*[torch.randn(5, 2, 16)] * 3)
    assert len(runs) == 1


def test_a_plan_takes_and_refuses_what_torchs_products_do():
    layer, x = MultiHeadAttention(32, 4), torch.randn(3, 9, 32)
    assert_close(layer(x, mask=True), layer(x))
    layer.o_proj = torch.nn.Linear(16, 32)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(x)


def test_inputs_and_weights_that_are_not_dense_arrays():
    x, w = torch.randn(9, 8), torch.randn(8, 8)
    dense, sparse = (Projections(*[matrix] * 4, 2) for matrix in (w, w.to_sparse_csr()))
    expected = headwise.multi_head_attention(x, dense)
    for given_x, p in (memoryview(x.numpy()), dense), (x, sparse):
        assert_close(
            torch.as_tensor(headwise.multi_head_attention(given_x, p)), expected, atol=1e-3, rtol=0
        )


def test_a_frozen_layer_passes_gradients_to_a_learned_bias():
    layer, x = MultiHeadAttention(32, 4).requires_grad_(False), torch.randn(2, 9, 32)
    bias = torch.zeros(9, 9, requires_grad=True)

    def gradient():
        with torch.enable_grad():
            return torch.autograd.grad(layer(x, bias=bias).square().sum(), bias)

    assert_close(gradient(), in_library(gradient))


def test_dropout_and_the_lse():
    layer, x = MultiHeadAttention(32, 4, dropout=0.3), torch.randn(3, 9, 32)
    for given_x, lse in itertools.product([x, x[0]], [False, True]):

        def run(x=given_x, lse=lse):
            torch.manual_seed(1)
            return layer(x, return_lse=lse)

        assert_close(run(), in_library(run))


def test_several_threads_share_no_workspace():
    layer, inputs = (
        MultiHeadAttention(64, 4).eval().requires_grad_(False),
        torch.randn(64, 1, 30, 64),
    )
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(layer, inputs)), list(map(layer, inputs)), rtol=0, atol=0)


def test_extra_memory_is_linear_in_the_tokens():
    w, x = np.eye(16, dtype=np.float32), np.ones((1, 30_000, 16), np.float32)
    headwise.multi_head_attention(x[:, :99], Projections(w, w, w, w, 2))
    tracemalloc.start()
    try:
        headwise.multi_head_attention(x, Projections(w, w, w, w, 2), mask=masks.window(9, 0))
        assert tracemalloc.get_traced_memory()[1] < 10 * x.nbytes
    finally:
        tracemalloc.stop()
