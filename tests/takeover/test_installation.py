"""`install`: torch's attention functions on the kernels, for the whole process."""

import importlib.util
import subprocess
import sys
import threading
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from takeover.programs import LIBRARIES, Decoder, launches, tokens, with_gradients
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import headwise
from headwise.core import torch_internals
from headwise.takeover import patching, routing

assert_near = partial(assert_close, rtol=1e-4, atol=1e-4)
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*nested tensors is in prototype", "ignore:.*torch.jit", "ignore:flex_attention called"
)
Q, K, V = tokens(3, 2, 4, 9, 8).detach()


def taken_over(run, calls=1, declined=None):
    """`run` gives torch's result under `install`, and torch's bits afterwards."""
    expected = run()
    with headwise.install() as usage, launches() as count:
        actual = run()
    assert_near(actual, expected, equal_nan=True)
    assert usage.declined == (declined or {})
    assert usage.calls > 0 if calls is None else usage.calls == calls
    assert_close(run(), expected, rtol=0, atol=0, equal_nan=True)
    return actual, expected, count()


@pytest.mark.parametrize(("build", "calls"), list(zip(LIBRARIES, [8, 1, 1, 1, 2], strict=True)))
def test_models_train_unedited(build, calls):
    torch.manual_seed(0)
    model, run = build()
    assert taken_over(lambda: with_gradients(model, run), calls)[2] == calls


def in_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(sdpa(Q, K, V)))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.parametrize(
    "run",
    [
        in_a_thread,
        torch.inference_mode()(lambda: sdpa(Q, K, V, is_causal=True, scale=0.3)),
        lambda: sdpa(Q[:, :, 5:], K, V, causal_lower_right(4, 9)),
        lambda: sdpa(Q, K[:, :2], V[:, :2], enable_gqa=True),
        lambda: sdpa(Q.transpose(1, 2), K.transpose(1, 2), V.transpose(1, 2)),
        lambda: sdpa(Q.transpose(1, 2), K.transpose(1, 2), V.transpose(1, 2)[..., :4]),
        lambda: sdpa(Q.transpose(0, 2), K.transpose(0, 2), V.transpose(0, 2)),
        lambda: sdpa(*(x[0].transpose(0, 1) for x in (Q, K, V))),
    ],
)
def test_results_and_strides_are_torchs(run):
    actual, expected, count = taken_over(run)
    assert (actual.stride(), count) == (expected.stride(), 1)


def test_autocast(monkeypatch):
    monkeypatch.setattr(torch_internals, "has_amx", lambda dtype: False)
    with headwise.install() as usage, torch.autocast("cpu"):
        out = sdpa(Q, K, V)
    assert (out.dtype, usage.calls) == (torch.bfloat16, 1)
    assert_close(out.float(), sdpa(Q, K, V), rtol=0, atol=0.03)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_program_may_overwrite_what_torch_does_not_save(dtype):
    def run():
        leaf, mask = Q.clone().requires_grad_(), torch.ones(9, 9, dtype=dtype).tril()
        q, k = leaf[0] * 1, K[0].clone()
        out = sdpa(q, k, V[0], mask).mul_(2)
        for x in q, k, mask:
            x.fill_(1)
        return torch.autograd.grad(out.square().sum(), leaf)

    taken_over(run)


def test_training_with_a_mask_that_was_cached_in_inference_mode():
    with torch.inference_mode():
        mask = torch.ones(9, 9).tril()
    q = Q[0].clone().requires_grad_()
    taken_over(lambda: torch.autograd.grad(sdpa(q, K[0], V[0], mask).square().sum(), q))


def test_flops_are_counted_as_without_headwise():
    def run():
        with FlopCounterMode(display=False) as counter:
            sdpa(Q[0], K[0], V[0])
        return counter.get_total_flops()

    flops, _, _ = taken_over(run)
    assert flops == 4 * Q[0].numel() * 9


@pytest.mark.parametrize(("forward", "backward"), [(False, True), (True, False), (True, True)])
def test_flops_may_be_counted_round_any_part_of_a_checkpoint(forward, backward):
    def counting(on):
        return FlopCounterMode(display=False) if on else nullcontext()

    def run():
        q = Q.clone().requires_grad_()
        with counting(forward):
            out = checkpoint(sdpa, q, K, V, ~FUTURE[:9, :9].expand(2, 4, 9, 9), use_reentrant=False)
        with counting(backward):
            out.square().sum().backward()
        return q.grad

    taken_over(run, None)


class Tagged(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def nested(*shapes):
    return torch.nested.nested_tensor([tokens(*shape).detach() for shape in shapes])


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (sdpa_kernel(SDPBackend.MATH)(lambda: sdpa(Q, K, V)), "sdpa_kernel chose the math backend"),
        (lambda: sdpa(*[tokens(1, 1, 2, 1025)] * 3), "a head size over 1024"),
        (lambda: sdpa(Q, K, V, scale=float("inf")), "a scale of inf"),
        (lambda: sdpa(Q.as_subclass(Tagged), K, V), "a tensor subclass, Tagged"),
        (lambda: sdpa(*[nested((2, 3, 8), (2, 5, 8))] * 3).unbind(), "nested tensors"),
        (lambda: torch.func.grad(lambda q: sdpa(q, K, V).sum())(Q), "a torch.func transform"),
    ],
)
def test_what_we_cannot_run_is_left_to_torch_and_counted(run, reason):
    actual, expected, _ = taken_over(run, 0, {reason: 1})
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_a_wrong_call_gets_torchs_error():
    with headwise.install() as usage, pytest.raises(RuntimeError, match="same dtype"):
        sdpa(Q, K.double(), V)
    assert (usage.calls, usage.declined) == (0, {})


PADDING = torch.arange(19) >= torch.tensor([[19], [12]])
FUTURE = torch.ones(19, 19, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"src_key_padding_mask": PADDING.flip(1)},
        {"mask": FUTURE},
        {"mask": FUTURE, "src_key_padding_mask": PADDING},
    ],
)
def test_torchs_encoder_on_each_of_its_paths(given, inference):
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    taken_over(torch.inference_mode(inference)(lambda: encoder(tokens(), **given)), 2)


@pytest.mark.parametrize("training", [True, False])
@torch.no_grad()
def test_multihead_attention(training):
    module, x = nn.MultiheadAttention(16, 2, batch_first=True).train(training), tokens()
    taken_over(lambda: module(x, x, x, PADDING, need_weights=False))
    taken_over(lambda: module(x, x, x), 0, {"need_weights=True asks for the n x n weights": 1})


def test_torchscript_still_compiles_multihead_attention():
    with headwise.install() as usage:
        x, module = tokens(), nn.MultiheadAttention(16, 2)
        out, _ = torch.jit.script(module)(x, x, x, need_weights=False)
    assert_near(out, module(x, x, x)[0])
    assert usage.calls == 1


def test_flex_attention_gets_gradients_and_compiles():
    causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, 9, 9, device="cpu")
    q, bias = Q.clone().requires_grad_(), torch.arange(9.0) / 9
    expected = sdpa(q, K, V, bias.masked_fill(FUTURE[:9, :9], -torch.inf))
    compiled = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    with headwise.install() as usage:
        for function in flex_attention, compiled:
            out = function(q, K, V, lambda s, b, h, i, j: s + j / 9, block_mask=causal)
            assert_near(out, expected)
            assert_near(
                *[torch.autograd.grad(x.sum(), q, retain_graph=True) for x in (out, expected)]
            )
    assert usage.calls == 2
    with launches() as count:
        flex_attention(Q, K, V)
    assert count() == 0


@pytest.mark.parametrize("compiled", [False, True])
def test_flex_attention_with_an_operation_that_we_lack_is_left(compiled):
    def bessel(score, b, h, q_idx, kv_idx):
        return torch.special.i0(score)

    with headwise.install() as usage:
        out = torch.compile(flex_attention, backend="eager", disable=not compiled)(Q, K, V, bessel)
    assert_near(out, torch.special.i0(Q @ K.mT / 8**0.5).softmax(-1) @ V)
    (reason,) = usage.declined
    assert (usage.calls, "i0" in reason or compiled) == (0, True)


def summed_deeply(score, b, h, i, j):
    for _ in range(330):
        score = score + 0.001 * j
    return score


def asserting(score, b, h, i, j):
    assert isinstance(score, torch.Tensor)
    return score + j


SMALL = torch.arange(9, dtype=torch.uint8)
LARGE = torch.full((9,), 2**31 - 4, dtype=torch.int32)


@pytest.mark.parametrize(
    "score_mod",
    [
        lambda s, b, h, i, j: s + (SMALL[i] - SMALL[j]) / 100,
        lambda s, b, h, i, j: s + (LARGE[i] + j.to(torch.int32)) / 2**30,
        lambda s, b, h, i, j: (100 * s).to(torch.bfloat16).float() / 20,
        lambda s, b, h, i, j: s * 2 if isinstance(s, torch.Tensor) else s,
        lambda s, b, h, i, j: s + torch.as_tensor(i - j),
        asserting,
        summed_deeply,
    ],
)
def test_a_function_means_what_it_does_to_torch(score_mod):
    expected = flex_attention(Q, K, V, score_mod)
    with headwise.install():
        assert_near(flex_attention(Q, K, V, score_mod), expected)


def test_uncompiled_flex_attention_ignores_the_block_lists_and_keeps_the_querys_strides():
    counts, columns = torch.ones(1, 1, 3).int(), torch.zeros(1, 1, 3, 3).int()
    first_block = BlockMask.from_kv_blocks(
        counts, columns, BLOCK_SIZE=3, mask_mod=lambda b, h, i, j: j <= i
    )
    q = Q.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    for v in V, V[..., :4]:
        actual, expected, _ = taken_over(partial(flex_attention, q, K, v, block_mask=first_block))
        assert actual.stride() == expected.stride()


def test_a_batch_size_that_depends_on_data_is_left():
    def run(x, chosen):
        x = x[chosen]
        torch._check(x.shape[0] > 0)
        return sdpa(x, x, x)

    chosen = torch.tensor([True, True])
    with headwise.install(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        out = torch.compile(run, backend="aot_eager", fullgraph=True)(Q, chosen)
    assert_near(out, sdpa(Q, Q, Q))


def test_without_numba_every_call_is_left(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(routing, "_import_error", routing._import_error.__wrapped__)
    with headwise.install() as usage:
        sdpa(Q, K, V)
        headwise.accelerate(Decoder())(tokens())
    assert [reason[:24] for reason in usage.declined] == ["numba cannot be imported"]


def test_small_calls_are_left(real_limit):
    taken_over(lambda: sdpa(Q[:, :, :1], K, V), 0, {"too small to gain": 1})
    taken_over(lambda: sdpa(*[tokens(2, 4, 100, 16)] * 3))


def test_16_bit_calls_are_left_to_a_matrix_unit(monkeypatch):
    monkeypatch.setattr(torch_internals, "has_amx", lambda dtype: dtype is torch.bfloat16)
    reason = "torch uses this CPU's 16-bit matrix unit"
    taken_over(lambda: sdpa(Q.bfloat16(), K.bfloat16(), V.bfloat16()), 0, {reason: 1})
    taken_over(lambda: sdpa(Q, K, V))


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx_records_torchs_operators(mode):
    with headwise.install():
        graph = make_fx(lambda q: sdpa(q, q, q), tracing_mode=mode)(Q)
    assert "headwise" not in graph.code


def test_a_cache_key_tag_stays_the_users():
    with headwise.install(), torch.compiler.config.patch(cache_key_tag="mine"):
        assert torch.compiler.config.cache_key_tag == "mine"


def test_a_function_that_someone_has_wrapped(monkeypatch):
    inner = F.multi_head_attention_forward

    def wrapper(*args, **kwargs):
        return inner(*args, **kwargs)

    monkeypatch.setattr(F, "multi_head_attention_forward", wrapper)
    module, x = nn.MultiheadAttention(16, 2), tokens()
    taken_over(lambda: module(x, x, x), 0, {routing.WEIGHTS: 1})
    assert F.multi_head_attention_forward is wrapper


def test_an_installation_that_fails_leaves_nothing(monkeypatch):
    code, finders = F.multi_head_attention_forward.__code__, list(sys.meta_path)
    monkeypatch.delattr("torch.nn.attention.flex_attention.flex_attention")
    with pytest.raises(AttributeError):
        headwise.install()
    with launches() as count:
        sdpa(Q, K, V)
    assert (count(), F.multi_head_attention_forward.__code__, sys.meta_path) == (0, code, finders)


def test_a_patch_that_fails_later_does_not_fail_the_programs_import(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with ExitStack() as undo, pytest.warns(UserWarning, match="leaves imported_later as it is"):
        patching.when_imported(undo, "imported_later", lambda module: module.missing)
        importlib.import_module("imported_later")


def test_an_accelerated_models_calls_are_counted_once():
    model, x = headwise.accelerate(nn.TransformerEncoderLayer(16, 2, 16)), tokens()
    with headwise.install() as usage:
        model(x)
        with sdpa_kernel(SDPBackend.MATH):
            model(x)
    assert (usage.calls, usage.declined) == (1, {"sdpa_kernel chose the math backend": 1})


def test_torchs_own_switch():
    if not hasattr(nn.attention, "restore_flash_attention_impl"):
        pytest.skip("this torch has none")
    with launches() as count:
        nn.attention.activate_flash_attention_impl("headwise")
        sdpa(Q, K, V)
        nn.attention.restore_flash_attention_impl()
        sdpa(Q, K, V)
    assert count() == 1


SWITCHING = """
import threading, headwise, torch
assert "headwise" in getattr(torch.nn.attention, "list_flash_attention_impls", lambda: "headwise")()
layer = torch.nn.TransformerEncoderLayer(32, 2, 16, batch_first=True).eval()
x, done, errors = torch.randn(4, 64, 32), threading.Event(), []
expected = layer(x)

def work(gradients):
    with torch.set_grad_enabled(gradients):
        while not done.is_set():
            errors.append((layer(x) - expected).abs().max().item())

threads = [threading.Thread(target=work, args=[i == 0], daemon=True) for i in range(3)]
for thread in threads:
    thread.start()
while len(errors) < 600 and all(thread.is_alive() for thread in threads):
    with headwise.install():
        done.wait(0.001)
done.set()
for thread in threads:
    thread.join()
print(len(errors) >= 600 and max(errors) < 1e-4)
"""


def test_installing_and_removing_while_other_threads_attend():
    done = subprocess.run([sys.executable, "-c", SWITCHING], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr


def test_varlen_attn():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    bounds, packed = torch.tensor([0, 9, 18]), [x.transpose(1, 2).flatten(0, 1) for x in (Q, K, V)]
    with headwise.install() as usage:
        out = varlen.varlen_attn(*packed, bounds, bounds, 9, 9)
    assert_near(out, sdpa(Q, K, V).transpose(1, 2).flatten(0, 1))
    assert usage.calls == 1


def test_compiled_code_follows_install_and_remove():
    model = Decoder()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert taken_over(lambda: with_gradients(model, lambda: compiled(tokens())), 2)[2] == 2


def test_installations_nest_and_end_in_any_order():
    finders = list(sys.meta_path)
    first, second = headwise.install(), headwise.install(flash_attn=True)
    sdpa(Q, K, V)
    first.remove()
    first.remove()
    sdpa(Q, K, V)
    second.remove()
    with launches() as count:
        sdpa(Q, K, V)
    assert (first.calls, second.calls, count(), sys.meta_path) == (1, 2, 0, finders)


def test_the_table_has_one_row_for_a_growing_cache():
    with headwise.install() as usage:
        for n in range(1, 10):
            sdpa(Q[:, :, :1], K[:, :, :n], V[:, :, :n])
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(Q, K, V, is_causal=True)
    lines = [line.split() for line in str(usage).splitlines()]
    assert lines[4][:-1] == ["SDPA", "2x4x1x8", "1-9", "float32", "none", "9"]
    assert lines[8][:-1] == ["SDPA", "2x4x9x8", "9", "float32", "causal", "1"]
    assert "Left to torch: sdpa_kernel chose" in str(usage)


def test_the_notebook_extension(tmp_path, monkeypatch):
    ipython = pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = ipython.InteractiveShell(user_ns={"run": lambda: sdpa(Q, K, V)})
    cells = "%load_ext headwise", "run()", "%unload_ext headwise", "run()"
    assert all(shell.run_cell(cell, silent=True).success for cell in cells)
    assert shell.user_ns["headwise_usage"].calls == 1


without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="flash_attn is left alone")


@without_cuda
def test_flash_attn_is_the_drop_in_until_it_is_removed():
    with headwise.install():
        assert importlib.util.find_spec("flash_attn") is None
    with headwise.install(flash_attn=True) as usage:
        import flash_attn
        from flash_attn.bert_padding import unpad_input
        from flash_attn.flash_attn_interface import flash_attn_unpadded_qkvpacked_func
        from flash_attn.layers.rotary import RotaryEmbedding  # noqa: F401

        qkv = torch.stack([Q, K, V]).permute(1, 3, 0, 2, 4)
        out = flash_attn.flash_attn_func(*qkv.unbind(2), causal=True)
        packed, _, bounds, longest, _ = unpad_input(qkv, torch.ones(2, 9))
        old = flash_attn_unpadded_qkvpacked_func(packed, bounds, longest, 0.0, None, True, False)
        assert flash_attn.__version__.startswith("2.")
        assert importlib.util.find_spec("flash_attn.cute") is None
        for statement in "import flash_attn.ops.triton", "from flash_attn import modules":
            with pytest.raises(ImportError, match="headwise, which stands in for it, has no"):
                exec(statement)
    assert usage.calls == 2
    assert_near(out.transpose(1, 2), sdpa(Q, K, V, is_causal=True))
    assert_near(old, out.flatten(0, 1))
    assert [name for name in sys.modules if name.startswith("flash_attn")] == []


def test_a_real_flash_attn_or_cuda_comes_first(tmp_path, monkeypatch):
    with headwise.install(flash_attn=True):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            assert importlib.util.find_spec("flash_attn") is None
        (tmp_path / "flash_attn.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        assert importlib.util.find_spec("flash_attn").origin == str(tmp_path / "flash_attn.py")
