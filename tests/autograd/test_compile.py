"""torch.compile, torch.export and torch.jit.trace, and the custom ops behind them."""

from functools import partial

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

from headwise import attention, masks
from headwise.autograd.schema import flatten
from headwise.core.options import Options


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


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
