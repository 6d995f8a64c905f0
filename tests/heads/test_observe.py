"""`observe` against sums of the eager model's weights."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from heads import dense, tiny
from torch.testing import assert_close

import headwise

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
SEGMENTS = torch.randint(-1, 3, (2, 14), generator=torch.Generator().manual_seed(0))


def by_segment(weights):
    marks = SEGMENTS[:, None, : weights.shape[-1], None] == torch.arange(3)
    return weights[..., :14] @ marks.float()


@pytest.mark.parametrize("kind", dense.KINDS)
def test_a_padded_batch_matches_the_eager_weights(kind):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    before = tiny.state(model)
    with headwise.observe(model, SEGMENTS) as seen:
        model(**inputs)
    assert tiny.state(model) == before
    expected = [by_segment(x.detach()) for x in dense.weights(model, inputs)]
    if kind in ("llama", "mistral"):  # a query in left padding sees no key
        expected = [x * inputs["attention_mask"][:, None, :, None] for x in expected]
    assert_close(list(seen.values()), expected, **CLOSE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "t5", "whisper"])
@torch.no_grad()
def test_sampling_on_another_thread_with_any_cache(kind, cache):
    model, inputs = tiny.build(kind), tiny.inputs(kind)
    two_sided = model.config.is_encoder_decoder
    start, layers = (2, ["decoder", "cross"]) if two_sided else (8, None)
    options = {"do_sample": True, "cache_implementation": cache}
    with (
        headwise.observe(model, SEGMENTS, layers=layers, start=start) as seen,
        ThreadPoolExecutor(1) as pool,
    ):
        _, whole = pool.submit(dense.generate, model, inputs, **options).result()
    expected = [by_segment(x[:, :, start:]) for x in dense.weights(model, whole)]
    assert_close(list(seen.values()), expected[two_sided:], **CLOSE)


@torch.no_grad()
def test_a_reused_prefix_keeps_its_positions_and_many_segments_give_the_weights():
    model, ids = tiny.build("mistral"), tiny.ids(2, 11)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    prefix = model(ids[:, :7]).past_key_values
    with headwise.observe(model, torch.arange(200), layers=-1) as seen:
        _, whole = dense.generate(model, inputs, past_key_values=prefix)
    assert_close(seen[1][..., :16], dense.weights(model, whole)[1][:, :, 7:], **CLOSE)
    assert not seen[1][..., 16:].any()


def test_layers_are_looked_up_by_index_or_name_also_while_it_runs():
    model, ids = tiny.build("t5"), tiny.ids(1, 5)
    with headwise.observe(model, [0, 1], layers=[2, "encoder"]) as seen:
        for calls in 1, 2:
            model.encoder(ids)
            assert seen[0].shape == (1, 4, 5 * calls, 2)
    assert seen["encoder.block.0.layer.0.SelfAttention"] is seen[0] is seen[-3]
    assert list(seen) == [0] and len(seen) == 1 and 0 in seen and seen.get(2) is None
    assert_close(pickle.loads(pickle.dumps(seen)), {0: seen[0]})
    for layer, message in (1, "left out by layers="), (2, "never ran"), (3, "no layer 3"):
        with pytest.raises(ValueError, match=message):
            seen[layer]


def test_batches_of_different_sizes_cannot_be_joined():
    model = tiny.build("gpt2")
    with headwise.observe(model, [0]) as seen:
        model(tiny.ids(1, 3)), model(tiny.ids(2, 3))
    with pytest.raises(headwise.ShapeError, match=r"\(1, 4\) and \(2, 4\)"):
        seen[0]


def test_a_checkpoint_is_observed_once_and_gradients_are_unchanged():
    model, ids = tiny.build("llama").train(), tiny.ids(1, 5)
    model.gradient_checkpointing_enable()

    def gradient():
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        found, model.lm_head.weight.grad = model.lm_head.weight.grad, None
        return found

    with headwise.observe(model, [0]) as seen:
        observed = gradient()
    assert_close(observed, gradient(), **CLOSE)
    assert seen[0].shape == (1, 4, 5, 1) and not seen[0].requires_grad


@torch.no_grad()
def test_sixteen_bit_models_give_float32_weights_that_add_up():
    model = tiny.build("llama").bfloat16()
    with headwise.observe(model, torch.arange(40) % 3) as seen:
        model(tiny.ids(1, 40))
    assert_close(seen[1].sum(-1), torch.ones(1, 4, 40))


@torch.no_grad()
def test_it_works_round_a_compiled_model():
    model = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x = torch.randn(1, 4, 8)
    with headwise.observe(model, [0, 1]) as seen:
        torch.compile(model, backend="eager")(x), model(x)
    assert_close(*seen[0].chunk(2, 2))


@torch.no_grad()
def test_a_long_sequence_takes_linear_memory():
    n, layer = 6000, headwise.nn.MultiHeadAttention(4, 1)
    x, segments = torch.randn(1, n, 4), torch.arange(n) * 4 // n
    with headwise.observe(layer, segments) as seen:
        layer(x[:, :64])  # loads the kernel
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            layer(x)
            in_numpy = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    in_torch = max(event.cpu_memory_usage for event in profile.events())
    assert in_numpy + in_torch < n * n / 4
    assert_close(seen[0].sum(-1), torch.ones(1, 1, n + 64))


@pytest.mark.parametrize(
    ("segments", "options", "message"),
    [
        (torch.zeros(2, 1, 5, dtype=torch.long), {}, r"\(n_k,\) or \(batch, n_k\)"),
        (torch.zeros(3, 5, dtype=torch.long), {}, "3 rows, but attention has a batch of 2"),
        (torch.zeros(5), {}, "must hold integers"),
        ([10**7], {}, r"shape \(2, 2, 4, 5, 10000001\) .* over the limit"),
        ([0], {"start": -1}, "at least 0"),
        ([0], {"layers": "cross"}, "no layer that is known as 'cross'"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(segments, options, message):
    model = tiny.build("gpt2")
    before = tiny.state(model)
    with (
        pytest.raises((ValueError, TypeError), match=message),
        headwise.observe(model, segments, **options),
    ):
        model(tiny.ids(2, 5))
    assert tiny.state(model) == before


def test_a_stream_can_be_read_token_by_token():
    model, rows = tiny.build("gpt2"), []

    class Watch(transformers.LogitsProcessor):
        def __call__(self, ids, scores):
            rows.append(seen[1][:, :, -1])
            return scores

    with headwise.observe(model, [0, 0, 1], start=2) as seen:
        model.generate(tiny.ids(1, 3), max_new_tokens=3, logits_processor=[Watch()])
    assert_close(torch.stack(rows, 2), seen[1])
