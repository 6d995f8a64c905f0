import contextlib
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from headwise import attention, masks
from headwise.autograd.schema import flatten
from headwise.core.options import Options

reference = partial(attention, backend="reference")
CAUSAL = masks.causal()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "ops"])
def route(request):
    """Any dispatch mode sends a call through the custom ops."""
    return FlopCounterMode(display=False) if request.param == "ops" else contextlib.nullcontext()


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def inputs(batch=2, n_q=5, n_k=7):
    """q, k, v, bias and sinks."""
    q = doubles(batch, n_q, 4, 3).transpose(1, 2).detach().requires_grad_()
    return q, doubles(batch, 2, n_k, 3), doubles(1, 2, n_k, 6), doubles(4, 1, n_k), doubles(4)


def loss(result):
    return sum(x.sin().sum() for x in (result if isinstance(result, tuple) else [result]))


def assert_alike(got, expected, leaves):
    assert_close(got, expected)
    assert_close(*(torch.autograd.grad(loss(result), leaves) for result in (got, expected)))


def with_everything(q, k, v, bias, sinks, run=attention):
    lengths = torch.full((q.shape[0],), k.shape[-2] - 1)
    mask = (masks.window(3, 0) | masks.prefix(1)) & masks.lengths(lengths)
    options = {"mask": mask, "offset": k.shape[-2] - q.shape[-2] - 1, "softcap": 4}
    options |= {"scale": q.shape[-1] ** -0.25, "alibi": [0.1, 0.2, 0.3, 0.4]}
    return run(q, k, v, bias=bias, sinks=sinks, dropout=0.2, seed=5, return_lse=True, **options)


def test_gradcheck(route):
    with route:
        assert torch.autograd.gradcheck(with_everything, inputs(), fast_mode=True)


@pytest.mark.parametrize("learned", range(5))
def test_one_input_alone_may_need_a_gradient(route, learned):
    call = [x if i == learned else x.detach() for i, x in enumerate(inputs())]
    with route:
        assert_alike(with_everything(*call), with_everything(*call, reference), call[learned])


@pytest.mark.parametrize(
    ("q", "k", "bias"),
    [((5, 3), (7, 3), ()), ((5, 3), (2, 1, 7, 3), (1, 1, 1, 1, 7)), ((2, 0, 3), (7, 3), (7,))],
)
def test_gradients_take_their_inputs_shapes(route, q, k, bias):
    leaves = q, k, bias = doubles(*q), doubles(*k), doubles(*bias)
    with route:
        assert_alike(attention(q, k, k, bias=bias), reference(q, k, k, bias=bias), leaves)


def test_options_may_be_numpy_arrays_and_only_the_lse_may_be_used(route):
    q, k, v, *_ = inputs()
    options = {"mask": np.tri(5, 7, dtype=bool)[::-1], "bias": np.arange(7), "offset": np.int64(1)}
    options |= {"sinks": np.ones(4, ">f4"), "scale": np.float32(0.5), "return_lse": True}
    with route:
        assert_alike(attention(q, k, v, **options)[1], reference(q, k, v, **options)[1], (q, k))


@pytest.mark.parametrize("name", ["mask", "combined", "bias", "alibi", "offset"])
def test_changing_an_option_before_backward_raises(route, name):
    q, k, v, *_ = inputs()
    values = {"bias": torch.ones(5, 7), "alibi": torch.ones(4), "offset": torch.tensor(1)}
    given = values.get(name, torch.ones(5, 7, dtype=torch.bool))
    with route:
        out = attention(
            q, k, v, **{"mask": CAUSAL & given} if name == "combined" else {name: given}
        )
    given.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize(
    "option",
    [
        {"scale": "0.5"},
        {"scale": float("nan")},
        {"scale": torch.ones(2)},
        {"softcap": 0},
        {"dropout": None},
        {"dropout": 1.5},
        {"dropout": 0.5, "seed": 1.5},
        {"offset": 1.5},
        {"offset": True},
        {"offset": "1"},
        {"offset": 2**70},
        {"offset": [1, 2, 3]},
        {"mask": "causal"},
        {"mask": torch.ones(5, 7)},
        {"mask": torch.ones(2, 5, 7, dtype=torch.bool)},
        {"mask": masks.lengths([1, 9])},
        {"mask": masks.lengths([1.5, 2])},
        {"bias": [[1.0], [1.0, 2.0]]},
        {"bias": torch.ones(5, 7, dtype=torch.bool)},
        {"bias": torch.ones(6)},
        {"alibi": "slopes"},
        {"sinks": torch.ones(3)},
        {"backend": None},
        {"backend": "gpu"},
    ],
    ids=lambda option: next(reversed(option)),
)
def test_a_bad_option_gets_the_direct_calls_error(route, option):
    q, k, v, *_ = inputs()
    with torch.no_grad(), pytest.raises((TypeError, ValueError)) as direct:
        attention(q, k, v, **option)
    with route, pytest.raises(direct.type) as tracked:
        attention(q, k, v, **option)
    assert str(tracked.value) == str(direct.value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(route, dtype):
    x = torch.randn(2, 5, 4, requires_grad=True)
    with route, torch.autocast("cpu", dtype):
        out, lse = attention(x, x.to(dtype), x, return_lse=True)
        assert attention(*[x.double()] * 3).dtype == torch.float64
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    assert_alike(out, attention(*(x.to(dtype) for _ in "qkv")), x)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_the_dropout(reentrant):
    # Too many queries for the decode kernel, which rounds otherwise and runs only without grad.
    x, run, results = doubles(2, 19, 4), lambda x: attention(x, x, x, dropout=0.5), []
    for wrapped in run, partial(checkpoint, run, use_reentrant=reentrant):
        torch.manual_seed(1)
        out, x.grad = wrapped(x), None
        loss(out).backward()
        results.append((out, x.grad))
    assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(run(x), run(x))


def test_checkpointing_frees_the_inputs(route):
    made = []

    def run(x):
        q, bias = 2 * x, x @ x.mT
        made.extend(weakref.ref(t.untyped_storage()) for t in (q, bias))
        return attention(q, q, q, bias=bias)

    with route:
        out = checkpoint(run, doubles(2, 9, 4), use_reentrant=False)
    assert out.requires_grad and [ref() for ref in made] == [None, None]


@pytest.mark.parametrize("seed", range(40))
def test_vmap_and_per_sample_gradients(seed):
    rng = np.random.default_rng(seed)
    lead = [(), (2,), (3, 2), (3, 2)][rng.integers(4)]  # 2 heads, a batch of 3
    batch, heads = (1, 1, *lead)[-2:]
    makers = {
        "q": lambda: doubles(*lead, 5, 3),
        "k": lambda: doubles(*lead[1:], 7, 3),
        "v": lambda: doubles(*lead[1:], 7, 4),
        "bias": lambda: doubles(5, 7),
        "sinks": lambda: doubles(heads),
        "offset": lambda: torch.randint(4, (batch,)),
        "visible": lambda: torch.rand(*lead, 5, 7) < 0.8,
    }
    names = [name for name in makers if name in "qkv" or rng.random() < 0.4]
    axes = {name: [None, None, 0, -1][rng.integers(4)] for name in names}
    axes[names[rng.integers(len(names))]] = 0
    entries = {
        n: [makers[n]()] * 2 if axes[n] is None else [makers[n](), makers[n]()] for n in names
    }
    stacked = {n: x[0] if axes[n] is None else torch.stack(x, axes[n]) for n, x in entries.items()}
    learned = [name for name in names if entries[name][0].requires_grad]

    def run(call, kernel=attention):
        options = {name: x for name, x in call.items() if name != "visible"}
        return kernel(mask=CAUSAL & call.get("visible", CAUSAL), **options)

    def gradients(call, kernel=attention):
        return func.grad(lambda own: loss(run(call | own, kernel)))({n: call[n] for n in learned})

    singles = [{name: x[i] for name, x in entries.items()} for i in range(2)]
    expected = torch.stack([run(call, reference) for call in singles])
    assert_alike(func.vmap(run, (axes,))(stacked), expected, [entries[n][0] for n in learned])
    got = func.vmap(gradients, (axes,))(stacked)
    for i, call in enumerate(singles):
        exact = torch.autograd.grad(loss(run(call, reference)), [call[n] for n in learned])
        assert_close([got[name][i] for name in learned], list(exact))


def test_vmap_nested_empty_and_over_a_masks_data():
    x, lengths = doubles(2, 3, 1, 2, 5, 4), torch.tensor([[2], [5]])
    assert_close(func.vmap(func.vmap(attention))(x, x, x), reference(x, x, x))
    assert func.vmap(attention)(x[:0], x[:0], x[:0]).shape == x[:0].shape

    def run(x, lengths):
        return attention(x, x, x, mask=masks.lengths(lengths))

    assert_close(func.vmap(run)(x, lengths), torch.stack(list(map(run, x, lengths))))
    assert func.vmap(run)(x[:0], lengths[:0]).shape == x[:0].shape


def test_vmap_obeys_its_randomness_setting():
    x, run = torch.randn(9, 4).expand(2, 9, 4), lambda x: attention(x, x, x, dropout=0.5)
    assert torch.equal(*func.vmap(run, randomness="same")(x))
    assert not torch.equal(*func.vmap(run, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(run)(x)


def test_jacobians():
    x = doubles(2, 3, 2)
    expected = torch.autograd.functional.jacobian(lambda x: reference(x, x, x, mask=CAUSAL), x)

    def run(x):
        return attention(x, x, x, mask=CAUSAL)

    assert_close(func.jacrev(run)(x), expected)
    assert_close(torch.autograd.functional.jacobian(run, x, vectorize=True), expected)
    out, rows = run(x), torch.eye(12).double().view(12, *x.shape)
    mapped = func.vmap(lambda row: torch.autograd.grad(out, x, row, retain_graph=True)[0])(rows)
    assert_close(mapped.view_as(expected), expected)


def backward_twice(f, x):
    (first,) = torch.autograd.grad(f(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


HIGHER = {
    "backward twice": backward_twice,
    "dual": dual,
    "dual, detached": lambda f, x: dual(f, x.detach()),
    "grad of grad": lambda f, x: func.grad(lambda x: func.grad(f)(x).square().sum())(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(f)(x),
    "jacfwd twice": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "jacrev of jacfwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "jvp of vmap": lambda f, x: func.jvp(func.vmap(f), (x[:, None],), (x[:, None],)),
    "third": lambda f, x: func.jvp(func.grad(lambda x: func.jvp(f, (x,), (x,))[1]), (x,), (x,)),
    "vectorized hessian": lambda f, x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "vectorized forward": lambda f, x: torch.autograd.functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "hvp": lambda f, x: torch.autograd.functional.hvp(f, x, x),
    "jvp by two vjps": lambda f, x: torch.autograd.functional.jvp(f, x, x),
}


def waves(run, x):
    return run(x, x, x).sin().sum() + x.sin().sum()


@pytest.mark.parametrize("name", HIGHER)
def test_second_derivatives_and_forward_mode(name):
    x = doubles(3, 2)
    assert_close(*(HIGHER[name](partial(waves, run), x) for run in (attention, reference)))


@pytest.mark.parametrize("name", ["jvp", "dual, detached"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_compiles(name, backend):
    torch.compiler.reset()
    compiled = torch.compile(HIGHER[name], fullgraph=True, backend=backend)
    x = doubles(3, 2).detach()
    assert_close(compiled(partial(waves, attention), x), HIGHER[name](partial(waves, reference), x))


def test_a_compiled_second_derivative_is_refused():
    torch.compiler.reset()
    compiled = torch.compile(HIGHER["grad of grad"], fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="cannot be compiled"):
        compiled(partial(waves, attention), doubles(3, 2).detach())


def test_the_reference_has_both():
    x, run = doubles(3, 2), lambda x: reference(x, x, x, mask=CAUSAL)
    assert torch.autograd.gradcheck(run, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(run, x)


@pytest.mark.parametrize("name", ["scale", "softcap", "alibi"])
@pytest.mark.parametrize("run", [attention, reference])
def test_an_option_without_a_derivative_says_so(name, run):
    x, one = torch.randn(3, 2), torch.tensor(1.0)
    for transform in func.grad, func.jacfwd:
        with pytest.raises(NotImplementedError, match=f"{name} requires grad"):
            transform(lambda value: run(x, x, x, **{name: value}).sum())(one)


def test_forward_mode_passes_a_call_that_it_does_not_reach():
    x, one = torch.randn(3, 2), torch.tensor(1.0)
    assert_close(func.jvp(lambda t: t * attention(x, x, x), (one,), (one,))[1], reference(x, x, x))


def test_compiles_once_for_dynamic_shapes():
    compiled = torch.compile(with_everything, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in ((5, 8, 9), "default"), ((7, 11, 20), "fail_on_recompile"):
        call = inputs(*sizes)
        with torch.compiler.set_stance(stance):
            got = compiled(*call)
        assert_alike(got, with_everything(*call, reference), call)


MASKS = {
    "padding": lambda ids: masks.padding(ids),
    "documents": lambda ids: masks.documents(ids) & masks.causal(),
    "packed": lambda ids: masks.packed([0, 2, 5], causal=True) | masks.lengths([1, 2]),
    "array": lambda ids: (ids[0] == ids[1, :, None]) & masks.window(1, None) | (ids[0] > 0),
}


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("kind", MASKS)
def test_compiles_with_a_mask_built_inside_or_outside(kind, inside):
    def run(x, given):
        return attention(x, x, x, mask=MASKS[kind](given) if inside else given)

    torch.compiler.reset()
    compiled, x = torch.compile(run, fullgraph=True, backend="eager"), doubles(2, 2, 5, 4)
    for ids in torch.randint(2, (2, 2, 5)):
        mask = MASKS[kind](ids)
        assert_alike(compiled(x, ids if inside else mask), reference(x, x, x, mask=mask), x)


def test_a_window_offset_and_seed_may_vary_without_recompiling():
    def run(x, left, offset, seed):
        return attention(x, x, x, mask=masks.window(left, 0), offset=offset, dropout=0.1, seed=seed)

    compiled, x = torch.compile(run, fullgraph=True, dynamic=True, backend="eager"), doubles(9, 7)
    for numbers, stance in ((2, 3, 4), "default"), ((5, 2, 11), "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            assert_close(compiled(x, *numbers), run(x, *numbers))


def test_a_compiled_call_checks_values():
    def run(x, lengths):
        return attention(x, x, x, mask=masks.lengths(lengths))

    with pytest.raises(ValueError, match="holds 9, outside 0 to 5"):
        torch.compile(run, fullgraph=True, backend="eager")(doubles(5, 4), torch.tensor([9]))


def test_compiles_per_sample_gradients():
    x, run = doubles(3, 2, 5, 4).detach(), lambda x: loss(attention(x, x, x, mask=CAUSAL))
    compiled = torch.compile(func.vmap(func.grad(run)), fullgraph=True, backend="aot_eager")
    assert_close(compiled(x), func.grad(run)(x))


def test_inductor_with_checkpointed_dropout():
    mask = CAUSAL & masks.lengths(torch.tensor([7]))

    def run(q, v):
        return attention(q, q, v, mask=mask, dropout=0.5)

    compiled = torch.compile(lambda *x: checkpoint(run, *x, use_reentrant=False), fullgraph=True)
    q, v = doubles(2, 9, 4), torch.eye(9).double().repeat(2, 1, 1).requires_grad_()
    dropped, upstream = compiled(q, v), torch.randn_like(v)
    assert_close(dropped, 2 * reference(q, q, v, mask=mask) * (dropped != 0))
    assert_close(torch.autograd.grad(dropped, v, upstream)[0], dropped.mT @ upstream)
    assert not torch.equal(dropped, compiled(q, v))


def test_compiled_autograd_takes_over_a_plain_forward():
    x = doubles(2, 5, 4)
    total = loss(attention(x, x, x, mask=CAUSAL))
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: total.backward(), backend="eager")()
    assert_close(x.grad, torch.autograd.grad(loss(reference(x, x, x, mask=CAUSAL)), x)[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_records_the_call_and_not_its_result():
    traced, x = (
        torch.jit.trace(lambda x: attention(x, x, x, mask=CAUSAL), doubles(5, 4)),
        doubles(9, 4),
    )
    assert_close(traced(x), reference(x, x, x, mask=CAUSAL))


class Attending(torch.nn.Module):
    def forward(self, x):
        return attention(x, x, x, mask=masks.window(2, 0), scale=x.shape[-1] ** -0.5, offset=0)


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_program_runs_and_trains(strict):
    shapes = [{1: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(
        Attending(), (doubles(2, 5, 4),), dynamic_shapes=shapes, strict=strict
    )
    x = doubles(2, 9, 4)
    assert_alike(program.module()(x), Attending()(x), x)
    with pytest.raises(NotImplementedError, match="has no forward mode"):
        func.jvp(program.module(), (x.detach(),), (x.detach(),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_opcheck(dtype):
    q, k, v, bias, sinks = (x.detach().to(dtype).requires_grad_() for x in inputs())
    options = Options(CAUSAL & masks.lengths([3, 7]), 1, bias, sinks=sinks, dropout=0.1, seed=1)
    call = flatten(q, k, v, options, "auto")
    torch.library.opcheck(torch.ops.headwise.attention, tuple(call))
    plain = [x.detach() if torch.is_tensor(x) else x for x in call]
    out, lse, stats = torch.ops.headwise.attention(*plain)
    upstream = out, stats, torch.randn_like(out), torch.randn_like(lse), True
    torch.library.opcheck(torch.ops.headwise.attention_backward, (*upstream, *plain))


def test_meta_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    x = torch.empty(2, 5, 4, device="meta", requires_grad=True)
    assert torch.autograd.grad(attention(x, x, x, dropout=0.1).sum(), x)[0].shape == x.shape
    x = torch.randn(2, 5, 4)
    out = attention(x.as_subclass(Tagged), x, x)
    assert type(out) is Tagged
    assert_close(out.as_subclass(torch.Tensor), reference(x, x, x))
