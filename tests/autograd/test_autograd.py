import contextlib
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from autograd_cases import (
    CAUSAL,
    HIGHER,
    assert_alike,
    doubles,
    inputs,
    loss,
    reference,
    waves,
    with_everything,
)
from torch import func
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from headwise import attention, masks


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["eager", "ops"])
def route(request):
    """Any dispatch mode sends a call through the custom ops."""
    return FlopCounterMode(display=False) if request.param == "ops" else contextlib.nullcontext()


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


@pytest.mark.parametrize("name", HIGHER)
def test_second_derivatives_and_forward_mode(name):
    x = doubles(3, 2)
    assert_close(*(HIGHER[name](partial(waves, run), x) for run in (attention, reference)))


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


def test_meta_tensors_and_subclasses():
    class Tagged(torch.Tensor):
        pass

    x = torch.empty(2, 5, 4, device="meta", requires_grad=True)
    assert torch.autograd.grad(attention(x, x, x, dropout=0.1).sum(), x)[0].shape == x.shape
    x = torch.randn(2, 5, 4)
    out = attention(x.as_subclass(Tagged), x, x)
    assert type(out) is Tagged
    assert_close(out.as_subclass(torch.Tensor), reference(x, x, x))
