"""Functions and higher derivatives together with torch's transforms and the other entry points."""

import copy
import io
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import headwise
from headwise import attention, masks
from headwise.autograd.schema import flatten
from headwise.backends.cpu.user_functions import closures, function_cache
from headwise.core import problem
from headwise.core.arrays import Space
from headwise.core.expression import binding
from headwise.core.options import Options

reference = partial(attention, backend="reference")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def options(table, gain=0.5, period=3):
    mask = masks.custom(lambda b, h, i, j: (i - j) % period != b + 1) & masks.window(None, 2)
    return {"score_mod": lambda s, b, h, i, j: s * gain + table[h, i - j], "mask": mask}


def attend(x, table, gain=0.5, period=3, run=attention):
    return run(x, x, x, **options(table, gain, period))


def assert_alike(got, expected, leaves):
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), leaves) for x in (got, expected)))


def test_gradcheck_in_both_modes_and_twice():
    def run(q, k, v, bias, sinks, table):
        more = {"softcap": 3.0, "alibi": [0.1, 0.2], "dropout": 0.2, "seed": 1, "return_lse": True}
        return attention(q, k, v, bias=bias, sinks=sinks, **options(table), **more)

    shapes = (2, 2, 3, 2), (1, 1, 4, 2), (2, 1, 4, 1), (3, 4), (2,), (2, 5)
    inputs = [doubles(*shape) for shape in shapes]
    assert torch.autograd.gradcheck(run, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_new_values_and_shapes_compile_nothing_and_are_read_at_each_call():
    attend(doubles(2, 2, 40, 4), doubles(2, 50)).sum().backward()
    compiled = function_cache.load.cache_info().misses
    for n, gain, period in (1, 1.5, 2), (70, -0.25, 5):
        x, table = doubles(2, 3, n, 4), doubles(3, 2 * n)
        expected = attend(x, table, gain, period, reference)
        assert_alike(attend(x, table, gain, period), expected, (x, table))
    assert function_cache.load.cache_info().misses == compiled


def test_a_mask_follows_its_captured_values_past_every_cache():
    x, ids, reach = torch.randn(2, 9, 4), torch.zeros(9, dtype=torch.int64), [1]
    mask = masks.custom(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i + reach[0]))
    for _ in range(3):
        expected = attention(x, x, x, mask=masks.documents(ids) & masks.window(None, reach[0]))
        assert_close(attention(x, x, x, mask=mask), expected)
        ids.numpy()[: reach[0]] += 1  # which torch's version counter does not see
        reach[0] += 1


def test_backward_uses_the_values_of_forward():
    x, table, numbers = doubles(2, 2, 9, 4), doubles(2, 9), [0.5, 3]
    mask = masks.custom(lambda b, h, i, j: (i - j) % numbers[1] != b + 1) & masks.window(None, 2)
    out = attention(
        x, x, x, mask=mask, score_mod=lambda s, b, h, i, j: s * numbers[0] + table[h, i - j]
    )
    numbers[:] = 2.0, 2
    assert_alike(out, attend(x, table, run=reference), (x, table))
    out = attend(x, table)
    table.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_captured_gradients_are_the_same_at_every_run():
    x, table = torch.randn(3, 3, 300, 16), torch.randn(3, 300, requires_grad=True)
    first, *others = (torch.autograd.grad(attend(x, table).sum(), table)[0] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("lead", "kv_heads", "offset", "one_copy"),
    [((2,), 2, 0, True), ((1,), 1, 0, True), ((1,), 1, -150, False), ((2, 1), 1, 0, False)],
)
def test_a_table_for_each_query_or_key_has_one_gradient_for_all_jobs(
    lead, kv_heads, offset, one_copy, monkeypatch
):
    q, k = doubles(*lead, 2, 300, 8), doubles(*lead, kv_heads, 300, 8)
    by_query, by_key = doubles(lead[-1], 2, 300, 5), doubles(lead[-1], 2, 300, 5)
    collide, answers = closures._jobs_collide, []
    monkeypatch.setattr(
        closures, "_jobs_collide", lambda *x: answers.append(collide(*x)) or answers[-1]
    )

    def score_mod(score, b, h, i, j):
        column = (i - j).clamp(-2, 2)
        return score + by_query[b, h, i, column] + by_key[b, h, j, column]

    outs = (run(q, k, k, offset=offset, score_mod=score_mod) for run in (attention, reference))
    assert_alike(*outs, (q, k, by_query, by_key))
    assert any(answers) != one_copy


def test_hidden_padding_may_hold_nan():
    q, k, mask = doubles(2, 5, 4), doubles(2, 9, 4), masks.custom(lambda b, h, i, j: j % 2 == 0)
    spoilt = torch.where(torch.arange(9)[:, None] % 2 == 0, k, torch.nan)

    def derivatives(k):
        tangent = func.jvp(lambda q, k: attention(q, k, k, mask=mask), (q, k), (q, k))[1]
        return tangent, torch.autograd.grad(tangent.square().sum(), q)

    assert_close(derivatives(spoilt), derivatives(k))


@pytest.mark.parametrize(("batch", "n_q", "n_k"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_axes(batch, n_q, n_k):
    q, k, table = doubles(batch, 2, n_q, 4), doubles(batch, 2, n_k, 4), doubles(2, 9)
    out, tangent = func.jvp(lambda q: attention(q, k, k, **options(table)), (q,), (q,))
    grads = torch.autograd.grad((out + tangent).sum(), (q, k, table))
    assert not any(x.any() for x in (out, tangent, *grads))


def test_a_sparse_mask_skips_whole_words_of_its_table():
    q, k = torch.randn(2, 130, 4), torch.randn(2, 3000, 4)
    mask = masks.custom(lambda b, h, i, j: (j // 200 == i // 64 * 4) | (j == 1543) | (j > 2900 + h))
    visible = mask.to_array(130, 3000, 0, heads=2)[0]
    assert_close(attention(q, k, k, mask=mask, offset=0), attention(q, k, k, mask=visible))


def test_numpy_inputs():
    x, table = doubles(2, 2, 9, 4).detach(), doubles(2, 9)
    assert_close(torch.from_numpy(attend(x.numpy(), table.detach())), attend(x, table))
    assert_close(
        attend(x.numpy(), table.detach(), run=reference), attend(x, table).detach().numpy()
    )
    with pytest.raises(TypeError, match="requires grad"):
        attend(x.numpy(), table)


def test_weights_and_summaries():
    x, table, rows = doubles(2, 2, 70, 4), doubles(2, 70), [69, 3, 4, 40]
    expected = reference(x, x, torch.eye(70).double().expand(2, 70, 70), **options(table))
    assert_close(headwise.weights(x, x, **options(table)), expected)
    assert_close(headwise.weights(x, x, rows=rows, **options(table)), expected[:, :, rows])
    assert_close(headwise.summarize(x, x, **options(table)).received, expected.sum(-2))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = headwise.nn.MultiHeadAttention(8, 2, dtype=torch.float64)
        self.table = torch.nn.Parameter(doubles(2, 20))

    def forward(self, x, **more):
        return self.layer(x, **options(self.table), **more)


def test_a_layer_decodes_with_a_cache():
    model, x, cache = Model(), doubles(2, 9, 8), headwise.KVCache()
    with torch.no_grad():
        steps = torch.cat([model(x[:, :8], cache=cache), model(x[:, 8:], cache=cache)], 1)
        assert_close(steps[:, 8], model(x, backend="reference")[:, 8])


def test_a_frozen_layer_keeps_its_indices_and_the_gradient_of_its_table():
    model, x = Model(), doubles(5, 20, 8).detach()
    model.layer.requires_grad_(False)
    expected = model(x, backend="reference")
    assert_alike(model(x), expected, model.table)
    with torch.no_grad():
        assert_close(model(x), expected)


def test_survey_keeps_the_values_that_it_saw():
    model, x = Model(), doubles(2, 9, 8)
    q, k = (headwise.split_heads(f(x), 2) for f in (model.layer.q_proj, model.layer.k_proj))
    expected = headwise.weights(q, k, **options(model.table))
    found = headwise.survey(model, x=x)
    model.table.detach().zero_()
    layer = pickle.loads(pickle.dumps(found)).layers[0]
    assert_close(torch.as_tensor(layer.weights(1)), expected[:, 1])


def test_slices_of_a_call_keep_their_indices():
    x, table = doubles(2, 2, 70, 4).detach(), doubles(2, 70)
    whole = problem.build(x, x, x, Options(**options(table)))
    part = whole.entry(1).head(1).block(slice(20, 60), slice(10, 70))
    scores = headwise.reference.attention(whole).masked[1:, 1:, 20:60, 10:]
    assert_close(headwise.backends.weights(part, None, 2**20), scores.softmax(-1))


def test_a_custom_mask_is_saved_and_copied():
    ids = torch.tensor([0, 1, 0, 1])
    mask = masks.custom(lambda b, h, i, j: ids[i] == ids[j]) | masks.prefix(1)
    expected = (masks.documents(ids) | masks.prefix(1)).to_array(4, 4)
    for same in mask, pickle.loads(pickle.dumps(mask)), copy.deepcopy(mask):
        np.testing.assert_array_equal(same.to_array(4, 4), expected)
    assert repr(mask) == "custom(<lambda>) | prefix(1)"


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_and_per_sample_gradients(axes):
    x, table = (
        doubles(*([3] * (a == 0)), *s) for a, s in zip(axes, [(2, 2, 5, 4), (2, 5)], strict=True)
    )

    def both(run):
        total = func.grad_and_value(lambda *x: attend(*x, run=run).sin().sum(), (0, 1))
        if run is attention:
            return func.vmap(total, axes)(x, table)
        each = [
            total(*(z if a is None else z[i] for z, a in zip((x, table), axes, strict=True)))
            for i in range(3)
        ]
        return torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *each)

    assert_close(both(attention), both(reference))


def test_a_hessian_by_the_captured_tensor():
    x, table = doubles(2, 2, 4, 3), doubles(2, 4)
    got, expected = (
        func.hessian(lambda table, run=run: attend(x, table, run=run).sin().sum())(table)
        for run in (attention, reference)
    )
    assert_close(got, expected)


def test_checkpointing_with_a_gradient_penalty():
    x, table = doubles(2, 2, 9, 4), doubles(2, 9)
    outs = checkpoint(attend, x, table, use_reentrant=False), attend(x, table, run=reference)
    slopes = [torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0] for out in outs]
    assert_alike(*slopes, (x, table))


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_a_gradient_penalty_makes_no_square_tensor():
    x, table = doubles(1, 1, 2048, 4), doubles(1, 2048)
    with LargestTensor() as largest:
        (slope,) = torch.autograd.grad(attend(x, table).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert 0 < largest.size <= 2048**2 * 8 / 8


def test_compiles_once_for_dynamic_shapes():
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for n, period, stance in (9, 3, "default"), (13, 5, "fail_on_recompile"):
        x, table = doubles(2, 3, n, 4), doubles(3, n + 8)
        with torch.compiler.set_stance(stance):
            got = compiled(x, table, 0.5, period)
        assert_alike(got, attend(x, table, 0.5, period, reference), (x, table))


@pytest.mark.parametrize("distance", [torch.abs, abs])
def test_compiling_follows_every_operator_or_breaks_the_graph(distance):
    def run(x):
        n = x.shape[-2]
        mask = masks.custom(lambda b, h, i, j: ~(distance(i - j) > n // 2) | (j == n - 1))
        return attention(x, x, x, mask=mask)

    x = doubles(2, 9, 4)
    compiled = torch.compile(run, fullgraph=distance is not abs, dynamic=True, backend="eager")
    assert_close(compiled(x), run(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_jit_trace_reads_new_tensors():
    traced = torch.jit.trace(lambda *given: attend(*given), (doubles(2, 2, 5, 4), doubles(2, 5)))
    x, table = doubles(2, 2, 9, 4), doubles(2, 9)
    assert_close(traced(x, table), attend(x, table))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_is_saved_and_trains(strict):
    model, saved = Model(), io.BytesIO()
    shapes = [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (doubles(2, 5, 8),), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, saved)
    loaded, x = torch.export.load(saved).module(), doubles(2, 9, 8)
    outs = loaded(x), model(x)
    assert_close(*outs)
    assert_close(
        *(torch.autograd.grad(y.sum(), m.table) for y, m in zip(outs, (loaded, model), strict=True))
    )


def test_opcheck():
    x, given = doubles(2, 2, 5, 4), options(doubles(2, 5))
    given["score_mod"] = binding.score_mod(given["score_mod"], 8)
    call = flatten(x, x, x, Options(**given), "auto")
    torch.library.opcheck(torch.ops.headwise.attention, tuple(call))


@pytest.mark.parametrize(("option", "name"), [("score_mod", "score_mod"), ("mask", "masks.custom")])
def test_the_gpu_backend_refuses_functions(option, name):
    x, given = torch.randn(2, 2, 5, 4), {option: options(doubles(2, 5))[option]}
    with pytest.raises(NotImplementedError, match=f"{name} runs only on the CPU"):
        problem.build(x, x, x, Options(**given), Space(torch.device("cpu")))
