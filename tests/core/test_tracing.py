"""A trace gives a new input's result, or raises. It never keeps what held for its example."""

import io

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import headwise
from headwise import attention, masks
from headwise.compat import flash_attn as flash
from headwise.nn import MultiHeadAttention

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
FAILED_GUARD = torch.jit.Error, RuntimeError, AssertionError


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def jit(function, *example):
    return torch.jit.trace(function, example, check_trace=False)


def fx(function, *example):
    return make_fx(function)(*example)


def pre_dispatch(function, *example):
    return make_fx(function, pre_dispatch=True)(*example)


def symbolic(function, *example):
    return make_fx(function, tracing_mode="symbolic")(*example)


def export(function, x):
    shapes = [{0: Dim.AUTO, 2: Dim.AUTO}]
    return torch.export.export(
        Calling(function), (x,), dynamic_shapes=shapes, strict=False
    ).module()


def tokens(n, batch=2):
    return torch.randn(batch, 3, n, 4)


def bounds(*ends):
    return torch.tensor([0, *ends], dtype=torch.int32)


FROM_SIZES = {
    "prefix": lambda n: {"mask": masks.causal() | masks.prefix(n // 2)},
    "lengths": lambda n: {"mask": masks.lengths([n // 2, n])},
    "packed": lambda n: {"mask": masks.packed([0, 3, n])},
    "offsets": lambda n: {"mask": masks.causal(), "offset": [1, n // 2]},
}


@pytest.mark.parametrize("trace", [jit, symbolic, export])
@pytest.mark.parametrize("name", FROM_SIZES)
def test_a_mask_or_offset_follows_the_sizes_that_it_was_made_from(name, trace):
    def run(x):
        return attention(x, x, x, **FROM_SIZES[name](x.shape[2]))

    x = tokens(30)
    assert_close(trace(run, tokens(8))(x), run(x))


def cropping(x):
    cache = headwise.KVCache()
    cache.append(x, x)
    cache.crop(x.shape[2] - 1)
    return cache.append(x, x)[0]


FIXED = {
    "scale": lambda x: attention(x, x, x, scale=1 / x.shape[2]),
    "softcap": lambda x: attention(x, x, x, softcap=x.shape[2] / 8),
    "window's left": lambda x: attention(x, x, x, mask=masks.window(x.shape[2] // 2, 0)),
    "window_size": lambda x: flash.flash_attn_func(x, x, x, window_size=(x.shape[2] // 8, 0)),
    "crop's length": cropping,
}


@pytest.mark.parametrize("trace", [jit, symbolic])
@pytest.mark.parametrize("name", FIXED)
def test_a_number_that_the_graph_fixes_is_guarded(name, trace):
    traced, x = trace(FIXED[name], tokens(8)), tokens(8, batch=5)
    assert_close(traced(x), FIXED[name](x))
    with pytest.raises(FAILED_GUARD, match=f"{name} was .* when this graph was traced"):
        traced(tokens(30))


def test_a_guard_survives_saving_and_freezing():
    file = io.BytesIO()
    torch.jit.save(torch.jit.freeze(jit(Calling(FIXED["scale"]).eval(), tokens(8))), file)
    with pytest.raises(FAILED_GUARD, match="scale was"):
        torch.jit.load(io.BytesIO(file.getvalue()))(tokens(30))


UNTRACEABLE = {
    "weights": lambda x: headwise.weights(x, x),
    "summarize": lambda x: headwise.summarize(x, x).entropy,
    "reference": lambda x: attention(x, x, x, mask=x[0, 0, :, 0] > 0, backend="reference"),
    "with_kvcache": lambda x: flash.flash_attn_with_kvcache(x, x, x),
    "return_attn_probs": lambda x: flash.flash_attn_func(x, x, x, 0.5, return_attn_probs=True),
}


@pytest.mark.parametrize("trace", [jit, fx, pre_dispatch, export])
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_would_become_a_constant_is_refused(name, trace):
    with pytest.raises(NotImplementedError, match=f"{name}.* cannot be traced"):
        trace(UNTRACEABLE[name], tokens(8))


def test_weights_still_run_where_nothing_is_replayed():
    x, run = tokens(8), UNTRACEABLE["weights"]
    with FlopCounterMode(display=False):
        counted = run(x)
    compiled = torch.compile(run, backend="eager")
    compiled(tokens(8))
    assert_close((counted, compiled(x)), (run(x), run(x)))


def test_a_trace_before_dispatch_records_the_call():
    def run(x):
        return attention(x, x, x, mask=masks.causal())

    x = tokens(8)
    assert_close(pre_dispatch(run, tokens(8))(x), run(x))


def test_folded_heads_follow_the_batch():
    x = torch.randn(6, 5, 4)
    traced = jit(lambda x: headwise.merge_heads(x, 2), x[:4])
    assert_close(traced(x), headwise.merge_heads(x, 2))


@pytest.mark.parametrize("trace", [jit, fx])
def test_a_varlen_window_follows_new_boundaries(trace):
    def run(x, cu_q, cu_k):
        return flash.flash_attn_varlen_func(x, x, x, cu_q, cu_k, 8, 8, window_size=(1, 0))

    x = torch.randn(8, 2, 4)
    traced = trace(run, x, bounds(3, 8), bounds(3, 8))
    assert_close(traced(x, bounds(3, 8), bounds(5, 8)), run(x, bounds(3, 8), bounds(5, 8)))


@pytest.mark.parametrize("trace", [jit, fx])
def test_varlen_checks_that_the_sequences_still_line_up(trace):
    def run(x, cu_q, cu_k):
        return flash.flash_attn_varlen_func(x, x, x, cu_q, cu_k, 8, 8, alibi_slopes=[0.5, 0.25])

    x = torch.randn(8, 2, 4)
    traced = trace(run, x, bounds(3, 8), bounds(3, 8))
    assert_close(traced(x, bounds(5, 8), bounds(5, 8)), run(x, bounds(5, 8), bounds(5, 8)))
    with pytest.raises(FAILED_GUARD, match="must equal cu_seqlens_k"):
        traced(x, bounds(3, 8), bounds(5, 8))


def test_unpadding_follows_the_longest_sequence():
    x, real = torch.randn(2, 5, 4), torch.arange(5) < torch.tensor([[2], [4]])
    traced = jit(lambda x, real: x[:, : flash.bert_padding.unpad_input(x, real)[3]], x, real | True)
    assert_close(traced(x, real), x[:, :4])


@pytest.mark.parametrize("trace", [jit, fx])
def test_a_cache_follows_new_beams(trace):
    def run(x, beams):
        cache = headwise.KVCache()
        cache.append(x, x)
        cache.reorder(beams)
        return cache.append(x, x)[0]

    x, beams = tokens(3), torch.tensor([1, 0])
    traced = trace(run, x, torch.tensor([0, 1]))
    assert_close(traced(x, beams), run(x, beams))
    with pytest.raises(FAILED_GUARD, match="must be batch entries"):
        traced(x, -beams)


def compiled(function, *_example):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def mapped(function, *_example):
    return torch.func.vmap(function)


@pytest.mark.parametrize("trace", [jit, fx, compiled, mapped])
def test_a_cached_context_is_compared_at_every_run(trace):
    layer = MultiHeadAttention(4, 2).requires_grad_(False)

    def run(x, first, second):
        cache = headwise.KVCache()
        layer(x, first, cache=cache)
        return layer(x, second, cache=cache)

    x, example, context = torch.randn(3, 2, 5, 4).unbind()
    traced = trace(run, x, example, example.clone())
    assert_close(traced(x, context, context.clone()), layer(x, context))
    with pytest.raises((*FAILED_GUARD, ValueError), match="another context"):
        traced(x, context, example)
