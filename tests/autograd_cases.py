"""Calls and derivatives that the eager and the compiled autograd tests share."""

from functools import partial

import torch
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from headwise import attention, masks

reference = partial(attention, backend="reference")


CAUSAL = masks.causal()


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
