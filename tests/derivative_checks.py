"""The accuracy rule for each kind of derivative."""

import torch
from cases import assert_accurate
from random_functions import differentiable, noise
from torch.autograd import forward_ad


def values_and_gradients(run, leaves, dtype):
    results = run(*leaves)
    upstream = noise(results, 0, dtype)
    return *results, *torch.autograd.grad(results, leaves, upstream, materialize_grads=True)


def tangents(run, leaves, dtype):
    with forward_ad.dual_level():
        duals = map(forward_ad.make_dual, leaves, noise(leaves, 1, dtype))
        return [forward_ad.unpack_dual(x).tangent for x in run(*duals)]


def hessian_vector_product(run, leaves, dtype):
    results = run(*leaves)
    upstream = noise(results, 0, dtype)
    grads = torch.autograd.grad(results, leaves, upstream, create_graph=True)
    return torch.autograd.grad(grads, leaves, noise(grads, 1, dtype), materialize_grads=True)


def gradient_of_tangents(run, leaves, dtype):
    results = tangents(run, leaves, dtype)
    return torch.autograd.grad(results, leaves, noise(results, 0, dtype), materialize_grads=True)


def check(derive, case, make=None):
    tensors, (ours, exact, plain) = differentiable(case, make)
    dtype = case.q.dtype

    def results(run, widen=False):
        leaves = [(x.double() if widen else x).detach().requires_grad_() for x in tensors.values()]
        return derive(run, leaves, dtype)

    computed = results(ours), results(exact, widen=True), results(plain)
    for place, three in enumerate(zip(*computed, strict=True)):
        coarsest = max(dtype, three[0].dtype, key=lambda t: torch.finfo(t).eps)
        # In float64 the plain computation is the exact one, so it shows no error to go by.
        largest = max(float(three[1].detach().nan_to_num(0, 0, 0).abs().max()), 1.0)
        magnitude = 64 * largest if dtype == torch.float64 else 1.0
        factor = 2 if derive is values_and_gradients and place < 2 else 3
        assert_accurate(f"result {place}", *three, factor, coarsest, magnitude)
