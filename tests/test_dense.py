import pytest
import torch
from torch.testing import assert_close

import headwise
from headwise import dense

N = 9
SAME_DOCUMENT = torch.arange(N)[:, None] // 5 == torch.arange(N) // 5


def inputs():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(2, heads, N, 4, generator=generator).double() for heads in (4, 2, 2)]


def with_gradients(run, given):
    leaves = [x.clone().requires_grad_() for x in given]
    out = run(*leaves)
    return out, *torch.autograd.grad(out.sum(), leaves)


@pytest.mark.parametrize("sinks", [None, torch.tensor([0.5, -1.0, 2.0, -torch.inf]).double()])
def test_it_follows_the_reference_with_a_fully_masked_query(sinks):
    visible, bias = SAME_DOCUMENT & (torch.arange(N) != 3)[:, None], torch.arange(N) / 4
    options = {"softcap": 2.0, "bias": bias}

    def ours(q, k, v):
        per_head = None if sinks is None else sinks[:, None, None]
        result = dense.attention(q, k, v, 0.5, visible=visible, sinks=per_head, **options)
        return result.out + result.lse().clamp(min=-9)[..., None]

    def reference(q, k, v):
        given = {"mask": visible, "sinks": sinks, "backend": "reference", "return_lse": True}
        out, lse = headwise.attention(q, k, v, **given, **options)
        return out + lse.clamp(min=-9)[..., None]

    assert_close(with_gradients(ours, inputs()), with_gradients(reference, inputs()))


@pytest.mark.parametrize("spoilt", range(3), ids=list("qkv"))
def test_nan_stays_in_its_document(spoilt):
    def run(q, k, v):
        return dense.attention(q, k, v, 0.5, visible=SAME_DOCUMENT, softcap=3.0).out

    given = inputs()
    given[spoilt][..., 6, 1] = torch.nan
    dirty, clean = (torch.cat(with_gradients(run, x), 1) for x in (given, inputs()))
    assert_close(dirty[..., :5, :], clean[..., :5, :])
    assert dirty[:, :4, 6].isnan().all()


def test_nan_stays_in_its_document_in_second_derivatives():
    def penalty_gradient(v):
        q, k = (x.requires_grad_() for x in inputs()[:2])
        out = headwise.attention(q, k, v, mask=SAME_DOCUMENT)
        (slope,) = torch.autograd.grad(out[..., :5, :].sum(), q, create_graph=True)
        return torch.autograd.grad(slope[..., :5, :].square().sum(), k)[0][..., :5, :]

    v = inputs()[2]
    assert_close(penalty_gradient(v.index_fill(2, torch.tensor(6), torch.nan)), penalty_gradient(v))
