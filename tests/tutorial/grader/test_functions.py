"""Functions, in the forms that learners write."""

import math

import numpy as np
import pytest
import torch
from tutorial.grader.faults import attention_with, layer_with, softmax
from tutorial.grader.styles import torch_functions

import headwise


def looped(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
    d, out = x.shape[1] // n_heads, []
    for h in range(n_heads):
        q, k, v = (np.dot(x, w[:, h * d : (h + 1) * d]) for w in (w_q, w_k, w_v))
        s = np.dot(q, k.T) / np.sqrt(d)
        if mask is not None:
            s[~mask] = -np.inf
        out.append(softmax(s, axis=1) @ v)
    return np.hstack(out) @ w_o


def by_einsum(x, wq, wk, wv, wo, h):
    q, k, v = (np.einsum("bnm,mhd->bnhd", x, w.reshape(len(w), h, -1)) for w in (wq, wk, wv))
    w = softmax(np.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5)
    return np.einsum("bhij,bjhd,hdm->bim", w, v, wo.reshape(h, -1, len(wo)))


def folded(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
    b, n, _ = x.size()
    q, k, v = (
        (x @ w).view(b, n, n_heads, -1).permute(0, 2, 1, 3).reshape(b * n_heads, n, -1)
        for w in (w_q, w_k, w_v)
    )
    s = torch.bmm(q, k.transpose(1, 2)) / math.sqrt(q.size(-1))
    if mask is not None:
        s = s.masked_fill(mask == 0, float("-inf"))
    z = torch.bmm(s.softmax(2), v).view(b, n_heads, n, -1)
    return z.transpose(1, 2).flatten(2) @ w_o


def with_weights(query, key, value, mask):
    s = query @ key.transpose(-2, -1) / query.size(-1) ** 0.5 + (1 - mask) * -1e9
    return s.softmax(-1) @ value, s.softmax(-1)


def in_place(q, k, v, dropout=None, *, attn_mask=None):
    assert dropout is None
    q /= math.sqrt(q.shape[-1])
    s = (q @ k.swapaxes(-1, -2)).astype(np.float32)
    return softmax(s if attn_mask is None else np.where(attn_mask, s, -np.inf)) @ v


def self_masked(diagonal):
    def attention(q, k, v):
        n = q.shape[-2]
        return attention_with()(q, k, v, np.tril(np.ones((n, n), bool), diagonal))

    return attention


def flagged(q, k, v, causal=False):
    return self_masked(0)(q, k, v) if causal else attention_with()(q, k, v)


@pytest.mark.parametrize(
    "fn",
    [
        attention_with(),
        layer_with(),
        looped,
        by_einsum,
        folded,
        with_weights,
        in_place,
        flagged,
        lambda q, k, v, mask: attention_with()(q, k, v, mask[:, None, :, :]),
        lambda q, k, v: softmax(q @ k.T / len(k[0]) ** 0.5) @ v,
        lambda q, k, v, mask=None: torch.nn.functional.scaled_dot_product_attention(q, k, v, mask),
    ],
)
def test_passes_right_functions_in_any_style(fn):
    report = headwise.check(fn)
    assert report.ok, report
    assert report.mistake is None


def test_a_function_may_be_causal_by_itself():
    assert "causal" in str(report := headwise.check(self_masked(0)))
    assert report.ok
    assert headwise.check(self_masked(1)).mistakes == ("mask_off_by_one",)
    assert headwise.check(self_masked(-1)).mistakes == ("mask_off_by_one",)


def test_a_head_size_of_its_own_is_a_condition():
    assert "d_k is 64" in headwise.check(torch_functions.WithTemperature(8.0)).conditions
