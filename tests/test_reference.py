"""The reference, and the kernels with it, against sources that share no code with them."""

import math

import numpy as np
import onnx
import onnx.backend.test.case.node.attention  # importing it generates the cases
import pytest
import torch
from onnx.backend.test.case.node import _NodeTestCases
from torch.nn.attention import SDPBackend, sdpa_kernel

import headwise
from headwise import masks

BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])
ONNX_CASES = [
    case for case in _NodeTestCases if [n.op_type for n in case.model.graph.node] == ["Attention"]
]


@BACKENDS
@pytest.mark.parametrize(
    ("options", "logits"),
    [
        ({}, [0.5, 1.0]),
        ({"scale": 3}, [3.0, 6.0]),
        ({"softcap": 0.5, "bias": [1, 0]}, [0.5 * math.tanh(1) + 1, 0.5 * math.tanh(2)]),
        ({"alibi": [0.25]}, [0.25, 1.0]),
        ({"alibi": [0.25], "offset": -2}, [0.0, 0.25]),
        ({"sinks": [2.0]}, [0.5, 1.0, 2.0]),
    ],
)
def test_two_keys_worked_by_hand(backend, options, logits):
    q, k, v = [[1, 0, 0, 0]], [[1, 0, 0, 0], [2, 0, 0, 0]], [[1, 0], [0, 1]]
    out, lse = headwise.attention(q, k, v, return_lse=True, backend=backend, **options)
    powers = np.exp(logits)
    np.testing.assert_allclose(out, [powers[:2] / powers.sum()], rtol=1e-14)
    np.testing.assert_allclose(lse, [np.log(powers.sum())], rtol=1e-14)


def test_against_torchs_math_path_in_float64():
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 4, 9, 5), (2, 2, 11, 5), (2, 2, 11, 3), (4, 9, 11)
    inputs = [torch.randn(s, generator=generator).double().requires_grad_() for s in shapes]
    *qkv, bias = inputs
    ours = headwise.attention(*qkv, bias=bias, mask=masks.causal(), backend="reference")
    hidden = bias.masked_fill(torch.ones(9, 11).tril(2) == 0, -torch.inf)
    with sdpa_kernel(SDPBackend.MATH):
        theirs = torch.nn.functional.scaled_dot_product_attention(*qkv, hidden, enable_gqa=True)
    results = [(x, *torch.autograd.grad(x.square().sum(), inputs)) for x in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-13)


def test_onnx_generates_every_case():
    assert len(ONNX_CASES) == 93


@BACKENDS
@pytest.mark.parametrize("case", ONNX_CASES, ids=lambda case: case.name)
def test_onnx_case(backend, case):
    node = case.model.graph.node[0]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    inputs, (expected, *_) = case.data_sets[0]
    slots = dict(zip([i for i, name in enumerate(node.input) if name], inputs, strict=True))
    got = onnx_attention(*map(slots.get, range(7)), backend=backend, **attributes)
    assert got.dtype == expected.dtype
    # The expected values were computed in their own type, and carry its rounding.
    rtol = {"bfloat16": 2**-6}.get(expected.dtype.name, case.rtol)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, case.atol)


def onnx_attention(q, k, v, given, past_k, past_v, lengths, *, backend, **attributes):
    joined = q.ndim == 3
    if joined:
        q = headwise.split_heads(q, attributes["q_num_heads"])
        k, v = (headwise.split_heads(x, attributes["kv_num_heads"]) for x in (k, v))
    left, right = (attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    mask = masks.window(None if left < 0 else left, None if right < 0 else right)
    if attributes.get("is_causal"):
        mask &= masks.causal()
    offset, bias = 0, None
    if past_k is not None:
        offset = past_k.shape[-2]
        k, v = np.concatenate([past_k, k], -2), np.concatenate([past_v, v], -2)
    if lengths is not None:
        offset, mask = lengths - q.shape[-2], mask & masks.lengths(lengths)
    if given is not None:
        boolean = given.dtype == bool
        whole = np.full((*given.shape[:-1], k.shape[-2]), 0 if boolean else -np.inf, given.dtype)
        whole[..., : given.shape[-1]] = given
        if boolean:
            mask &= whole[None] if whole.ndim == 3 else whole
        else:
            bias = whole
    options = {"scale": attributes.get("scale"), "softcap": attributes.get("softcap") or None}
    out = headwise.attention(
        q, k, v, mask=mask, offset=offset, bias=bias, backend=backend, **options
    )
    return headwise.merge_heads(out) if joined else out
