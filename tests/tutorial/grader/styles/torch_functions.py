"""Functions in torch, and modules that have no weights."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from tutorial.grader.styles.registry import style

d_k = 64


@style(
    ("scores = scores.masked_fill", "scores.masked_fill", "mask_ignored"),
    ("dim=-1", "dim=1", "softmax_wrong_axis"),
    mask="visible",
)
def zero_is_hidden(query, key, value, mask=None, dropout=None):
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.size(-1))
    if mask is not None:
        scores = scores.masked_fill(mask == 0, -1e9)
    weights = scores.softmax(dim=-1)
    if dropout is not None:
        weights = dropout(weights)
    return weights @ value, weights


@style(
    (" / q.size(-1) ** 0.5", "", "no_scale"),
    ('float("-inf")', 'float("1e9")', "mask_wrong_sign"),
    mask="hidden",
)
def fills_where_true(q, k, v, mask):
    scores = torch.matmul(q, k.mT) / q.size(-1) ** 0.5
    return F.softmax(scores.masked_fill(mask, float("-inf")), -1) @ v


@style(("-1e9", "1e9", "mask_wrong_sign"), mask="hidden")
def adds_a_penalty(q, k, v, mask=None):
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    if mask is not None:
        scores += mask * -1e9
    return torch.softmax(scores, -1) @ v


@style(("query.size(-1)", "query.size(1)", "wrong_scale"))
def batched_products(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor):
    products = query.bmm(key.transpose(1, 2))
    return F.softmax(products / query.size(-1) ** 0.5, dim=2).bmm(value)


@style(("(q, k, v, attn", "(q, v, k, attn", "keys_values_swapped"), mask="visible")
def calls_torch(q, k, v, mask=None, dropout_p=0.1):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout_p)


@style(("softmax(s, -1) @ v", "softmax(s.softmax(-1), -1) @ v", "softmax_twice"), layout="bnhd")
def like_flash(q, k, v, causal=False):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    s = q @ k.transpose(2, 3) / math.sqrt(q.shape[3])
    if causal:
        s = s.masked_fill(torch.ones_like(s).triu(1).bool(), -torch.inf)
    return (torch.softmax(s, -1) @ v).transpose(1, 2)


@style(("math.sqrt(d_k)", "d_k", "wrong_scale"), mask="hidden")
class ReadsAGlobal(nn.Module):
    def forward(self, Q, K, V, attn_mask):
        scores = torch.matmul(Q, K.transpose(-1, -2)) / math.sqrt(d_k)
        scores.masked_fill_(attn_mask, -1e9)
        attn = nn.Softmax(dim=-1)(scores)
        return torch.matmul(attn, V), attn


@style((">= valid_lens", "< valid_lens", "mask_inverted"), mask="lengths")
class DotProduct(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = nn.Dropout(dropout)

    def forward(self, queries, keys, values, valid_lens=None):
        scores = torch.bmm(queries, keys.transpose(1, 2)) / math.sqrt(queries.shape[-1])
        if valid_lens is not None:
            beyond = torch.arange(keys.shape[1]) >= valid_lens.reshape(-1, 1, 1)
            scores = scores.masked_fill(beyond, -1e6)
        self.attention_weights = F.softmax(scores, dim=-1)
        return torch.bmm(self.dropout(self.attention_weights), values)


@style(("dim=-1", "dim=-2", "softmax_wrong_axis"), arguments=(8.0,), mask="visible")
class WithTemperature(nn.Module):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature

    def forward(self, q, k, v, mask=None):
        attn = torch.matmul(q / self.temperature, k.transpose(2, 3))
        if mask is not None:
            attn = attn.masked_fill(mask == 0, -1e9)
        return F.softmax(attn, dim=-1) @ v


@style(("-1).transpose(1, 2)", "-1).permute(0, 3, 1, 2)", None))
def split_into_heads(x, num_heads):
    return x.view(x.size(0), x.size(1), num_heads, -1).transpose(1, 2)


@style(("x.permute(0, 2, 1, 3)", "x.permute(0, 2, 3, 1)", "heads_interleaved"))
def combine_heads(x):
    return x.permute(0, 2, 1, 3).contiguous().flatten(2)


@style(("F.linear(z, o_weight)", "z @ o_weight", "weights_transposed"), weights="out_in")
def with_linear(x, q_weight, k_weight, v_weight, o_weight, num_heads):
    q, k, v = (
        F.linear(x, w).unflatten(-1, (num_heads, -1)).transpose(-3, -2)
        for w in (q_weight, k_weight, v_weight)
    )
    z = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(-3, -2).flatten(-2)
    return F.linear(z, o_weight)
