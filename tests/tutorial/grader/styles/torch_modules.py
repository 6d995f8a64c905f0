"""Modules with weights of their own."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from tutorial.grader.styles.registry import style
from tutorial.grader.styles.torch_functions import DotProduct, zero_is_hidden

n_embd, block_size = 48, 8


@style(
    ("z.transpose(1, 2)", "z", "merge_without_transpose"),
    ("self.W_k(key)", "self.W_k(query)", "wrong_input"),
    ("self.W_k(key)", "self.W_q(key)", "projection_reused"),
    mask="visible",
)
class FourLinears(nn.Module):
    def __init__(self, d_model, num_heads):
        super().__init__()
        self.num_heads, self.d_k = num_heads, d_model // num_heads
        self.W_q, self.W_k, self.W_v, self.W_o = (nn.Linear(d_model, d_model) for _ in range(4))

    def split(self, x):
        return x.view(x.size(0), -1, self.num_heads, self.d_k).transpose(1, 2)

    def forward(self, query, key, value, mask=None):
        q, k, v = map(self.split, (self.W_q(query), self.W_k(key), self.W_v(value)))
        z, _ = zero_is_hidden(q, k, v, mask)
        return self.W_o(z.transpose(1, 2).reshape(query.shape))


@style(
    ("-1, self.h, self.d_k).transpose(1, 2)", "self.h, -1, self.d_k)", "split_without_transpose")
)
class ListOfLinears(nn.Module):
    def __init__(self, h, d_model, dropout=0.1):
        super().__init__()
        self.h, self.d_k = h, d_model // h
        self.linears = nn.ModuleList(nn.Linear(d_model, d_model) for _ in range(4))
        self.dropout, self.attn = nn.Dropout(dropout), None

    def forward(self, query, key, value, mask=None):
        n = len(query)
        heads = [
            linear(x).view(n, -1, self.h, self.d_k).transpose(1, 2)
            for linear, x in zip(self.linears, (query, key, value), strict=False)
        ]
        mask = None if mask is None else mask.unsqueeze(1)
        z, self.attn = zero_is_hidden(*heads, mask, self.dropout)
        return self.linears[3](z.transpose(1, 2).reshape(n, -1, self.h * self.d_k))


@style(
    ("k.size(-1)", "C", "scale_by_d_model"),
    ("att = att.masked_fill", "att.masked_fill", "mask_ignored"),
    ("== 0", "== 1", "mask_inverted"),
)
class CausalFromConfig(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.n_head = config.n_head
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd, bias=config.bias)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd, bias=config.bias)
        self.drop = nn.Dropout(config.dropout)
        self.register_buffer("bias", torch.ones(1, 1, config.block_size, config.block_size).tril())

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = (
            t.view(B, T, self.n_head, -1).transpose(1, 2) for t in self.c_attn(x).split(C, 2)
        )
        att = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        att = att.masked_fill(self.bias[:, :, :T, :T] == 0, -math.inf)
        y = self.drop(att.softmax(-1)) @ v
        return self.drop(self.c_proj(y.transpose(1, 2).reshape(B, T, C)))


@style(
    ("k.shape[-1]", "x.shape[-1]", "scale_by_d_model"), ("dim=-1", "dim=1", "softmax_wrong_axis")
)
class Head(nn.Module):
    def __init__(self, head_size):
        super().__init__()
        self.key, self.query, self.value = (nn.Linear(n_embd, head_size, False) for _ in range(3))
        self.register_buffer("tril", torch.ones(block_size, block_size).tril())

    def forward(self, x):
        _, T, _ = x.shape
        k, q = self.key(x), self.query(x)
        affinity = q @ k.transpose(-2, -1) * k.shape[-1] ** -0.5
        affinity = affinity.masked_fill(self.tril[:T, :T] == 0, -math.inf)
        return F.softmax(affinity, dim=-1) @ self.value(x)


@style(
    (
        "[Head(head_size) for _ in range(num_heads)]",
        "[Head(head_size)] * num_heads",
        "projection_reused",
    ),
    (" * k.shape[-1] ** -0.5", "", "no_scale"),
    parts=[Head],
)
class ModuleForEachHead(nn.Module):
    def __init__(self, num_heads, head_size):
        super().__init__()
        self.heads = nn.ModuleList([Head(head_size) for _ in range(num_heads)])
        self.proj = nn.Linear(n_embd, n_embd)

    def forward(self, x):
        return self.proj(torch.cat([head(x) for head in self.heads], -1))


@style(("keys.shape[-1] ** 0.5", "keys.shape[0] ** 0.5", "wrong_scale"), arguments=(3, 2))
class BareParameters(nn.Module):
    def __init__(self, d_in, d_out):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.rand(d_in, d_out)) for _ in range(3))

    def forward(self, x):
        keys, values, queries = x @ self.a, x @ self.b, x @ self.c
        return torch.softmax(queries @ keys.T / keys.shape[-1] ** 0.5, dim=-1) @ values


@style(
    ("diagonal=1", "diagonal=2", "mask_off_by_one"), ("self.out(z)", "z", "no_output_projection")
)
class WithContextLength(nn.Module):
    def __init__(self, d_in, d_out, context_length, dropout, num_heads, qkv_bias=False):
        super().__init__()
        self.num_heads, self.head_dim = num_heads, d_out // num_heads
        self.wq, self.wk, self.wv = (nn.Linear(d_in, d_out, bias=qkv_bias) for _ in range(3))
        self.out, self.dropout = nn.Linear(d_out, d_out), nn.Dropout(dropout)
        self.register_buffer("future", torch.ones(context_length, context_length).triu(diagonal=1))

    def forward(self, x):
        b, n, _ = x.shape
        shape = b, n, self.num_heads, self.head_dim
        q, k, v = (w(x).view(shape).transpose(1, 2) for w in (self.wq, self.wk, self.wv))
        scores = (q @ k.transpose(2, 3)).masked_fill_(self.future.bool()[:n, :n], -torch.inf)
        weights = self.dropout(torch.softmax(scores / self.head_dim**0.5, dim=-1))
        z = (weights @ v).transpose(1, 2).reshape(b, n, -1)
        return self.out(z)


@style(("values.permute(0, 2, 1, 3)", "values", "merge_without_transpose"), mask="visible")
class FusedHeadByHead(nn.Module):
    def __init__(self, input_dim, embed_dim, num_heads):
        super().__init__()
        self.num_heads = num_heads
        self.qkv, self.o = nn.Linear(input_dim, 3 * embed_dim), nn.Linear(embed_dim, embed_dim)

    def forward(self, x, mask=None, return_attention=False):
        b, n, _ = x.size()
        q, k, v = self.qkv(x).reshape(b, n, self.num_heads, -1).permute(0, 2, 1, 3).chunk(3, -1)
        values, attention = zero_is_hidden(q, k, v, mask)
        out = self.o(values.permute(0, 2, 1, 3).reshape(b, n, -1))
        return (out, attention) if return_attention else out


@style(("** -0.5", "** 0.5", "wrong_scale"), ("dim=-1", "dim=1", "softmax_wrong_axis"))
class ForImages(nn.Module):
    def __init__(self, dim, heads=8, dim_head=64, attn_drop=0.0):
        super().__init__()
        self.heads, self.scale = heads, dim_head ** -0.5  # fmt: skip
        self.to_qkv = nn.Linear(dim, 3 * heads * dim_head, bias=False)
        self.to_out = nn.Sequential(nn.Linear(heads * dim_head, dim), nn.Dropout(attn_drop))

    def forward(self, x):
        B, N, _ = x.shape
        q, k, v = self.to_qkv(x).reshape(B, N, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attn = (q @ k.transpose(-2, -1) * self.scale).softmax(dim=-1)
        return self.to_out((attn @ v).transpose(1, 2).reshape(B, N, -1))


@style(
    ("repeat_interleave(self.num_heads)", "repeat(self.num_heads)", "heads_before_batch"),
    mask="lengths",
)
class FoldedAndLazy(nn.Module):
    def __init__(self, num_hiddens, num_heads, dropout, bias=False):
        super().__init__()
        self.num_heads, self.attention = num_heads, DotProduct(dropout)
        self.W_q, self.W_k, self.W_v, self.W_o = (
            nn.LazyLinear(num_hiddens, bias) for _ in range(4)
        )

    def fold(self, X):
        return X.unflatten(2, (self.num_heads, -1)).transpose(1, 2).flatten(0, 1)

    def forward(self, queries, keys, values, valid_lens):
        if valid_lens is not None:
            valid_lens = valid_lens.repeat_interleave(self.num_heads)
        q, k, v = map(self.fold, (self.W_q(queries), self.W_k(keys), self.W_v(values)))
        z = self.attention(q, k, v, valid_lens).unflatten(0, (-1, self.num_heads))
        return self.W_o(z.transpose(1, 2).flatten(2))


@style(("hqk,bkhd->bqhd", "hqk,bvhd->bqhd", "values_not_weighted"), arguments=(20, 3, 6))
class AxisForTheHeads(nn.Module):
    def __init__(self, d_model, n_heads, d_head):
        super().__init__()
        self.W = nn.ParameterList(torch.randn(n_heads, d_model, d_head) for _ in range(3))
        self.W_O = nn.Parameter(torch.randn(n_heads, d_head, d_model))
        self.b = nn.ParameterList(torch.zeros(n_heads, d_head) for _ in range(3))
        self.b_O = nn.Parameter(torch.zeros(d_model))

    def forward(self, residual):
        q, k, v = (torch.einsum("bnm,hmd->bnhd", residual, self.W[i]) + self.b[i] for i in range(3))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -1e5)
        z = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        return torch.einsum("bqhd,hdm->bqm", z, self.W_O) + self.b_O


@style(("scores + attention_mask", "scores", "mask_ignored"), mask="additive")
class EncoderStyle(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_attention_heads = config.num_attention_heads
        self.query, self.key, self.value = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(3)
        )
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(self, hidden_states, attention_mask=None, head_mask=None):
        q, k, v = (
            layer(hidden_states).unflatten(-1, (self.num_attention_heads, -1)).permute(0, 2, 1, 3)
            for layer in (self.query, self.key, self.value)
        )
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        if attention_mask is not None:
            scores = scores + attention_mask
        return ((self.dropout(scores.softmax(-1)) @ v).permute(0, 2, 1, 3).flatten(2),)


@style((" if self.training else 0.0", "", "random_in_eval"))
class FusedKernel(nn.Module):
    def __init__(self, embed_dim, n_heads, dropout=0.0):
        super().__init__()
        self.n_heads, self.p = n_heads, dropout
        self.proj, self.qkv = nn.Linear(embed_dim, embed_dim), nn.Linear(embed_dim, 3 * embed_dim)

    def forward(self, x):
        v, k, q = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        p = self.p if self.training else 0.0
        z = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        return self.proj(z.transpose(1, 2).flatten(2))


@style(("softmax(dim=1)", "softmax(dim=0)", "softmax_wrong_axis"))
class SequenceFirst(nn.Module):
    def __init__(self, heads, d_model):
        super().__init__()
        self.heads = heads
        self.maps = nn.ModuleDict({name: nn.Linear(d_model, d_model) for name in "oqvk"})

    def forward(self, *, query, key, value):
        q, k, v = (
            self.maps[name](x).unflatten(-1, (self.heads, -1))
            for name, x in zip("qkv", (query, key, value), strict=True)
        )
        weights = (torch.einsum("ibhd,jbhd->ijbh", q, k) / q.shape[-1] ** 0.5).softmax(dim=1)
        return self.maps["o"](torch.einsum("ijbh,jbhd->ibhd", weights, v).flatten(2))


@style(("z.transpose(1, 2)", "z.permute(0, 2, 3, 1)", "heads_interleaved"))
class Grouped(nn.Module):
    def __init__(self, dim, n_heads, n_kv_heads):
        super().__init__()
        self.head_dim, self.n_rep = dim // n_heads, n_heads // n_kv_heads
        self.wq, self.wo = nn.Linear(dim, dim, False), nn.Linear(dim, dim, False)
        self.wk, self.wv = (nn.Linear(dim, n_kv_heads * self.head_dim, False) for _ in range(2))

    def forward(self, x):
        q, k, v = (
            w(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for w in (self.wq, self.wk, self.wv)
        )
        k, v = k.repeat_interleave(self.n_rep, 1), v.repeat_interleave(self.n_rep, 1)
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.wo(z.transpose(1, 2).flatten(2))


@style(
    (
        "weights = scores.masked_fill(hidden, -1e9).softmax(-1)",
        "weights = scores.softmax(-1).masked_fill(hidden, 0)",
        "mask_after_softmax",
    ),
    mask="padding",
)
class SelfOrCross(nn.Module):
    def __init__(self, dim, num_heads):
        super().__init__()
        self.num_heads = num_heads
        self.to_q, self.to_kv, self.out = (nn.Linear(dim, n * dim) for n in (1, 2, 1))

    def forward(self, x, context=None, key_padding_mask=None):
        parts = self.to_q(x), *self.to_kv(x if context is None else context).chunk(2, -1)
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in parts)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        hidden = (
            torch.tensor(False) if key_padding_mask is None else key_padding_mask[:, None, None]
        )
        weights = scores.masked_fill(hidden, -1e9).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


@style(("self.d_k**0.5", "self.d_v**0.5", "wrong_scale"), arguments=(4, 20, 6, 10))
class UnequalSizes(nn.Module):
    def __init__(self, n_head, d_model, d_k, d_v):
        super().__init__()
        self.n_head, self.d_k, self.d_v = n_head, d_k, d_v
        self.w_vs, self.w_qs, self.w_ks = (nn.Linear(d_model, n_head * d) for d in (d_v, d_k, d_k))
        self.fc = nn.Linear(n_head * d_v, d_model)

    def forward(self, q, k, v):
        q, k, v = (
            x.unflatten(-1, (self.n_head, -1)).transpose(1, 2)
            for x in (self.w_qs(q), self.w_ks(k), self.w_vs(v))
        )
        z = torch.softmax(q @ k.mT / self.d_k**0.5, -1) @ v
        return self.fc(z.transpose(1, 2).flatten(2))


@style(("nn.Linear(embed_size, embed_size) for", "Sliced(embed_size // heads) for", "input_sliced"))
class ValuesFirst(nn.Module):
    def __init__(self, embed_size, heads):
        super().__init__()
        self.heads = heads
        self.values, self.keys, self.queries = (nn.Linear(embed_size, embed_size) for _ in range(3))
        self.fc_out = nn.Linear(embed_size, embed_size)

    def forward(self, values, keys, query, mask):
        v, k, q = (
            x.unflatten(-1, (self.heads, -1))
            for x in (self.values(values), self.keys(keys), self.queries(query))
        )
        energy = torch.einsum("nqhd,nkhd->nhqk", q, k)
        if mask is not None:
            energy = energy.masked_fill(mask == 0, -1e20)
        attention = torch.softmax(energy / q.shape[-1] ** 0.5, dim=3)
        return self.fc_out(torch.einsum("nhql,nlhd->nqhd", attention, v).flatten(2))


class Sliced(nn.Linear):
    """One small matrix for every head's slice of the input."""

    def __init__(self, size):
        super().__init__(size, size)

    def forward(self, x):
        return super().forward(x.unflatten(-1, (-1, self.in_features))).flatten(-2)


@style((", attn_mask=mask", "", "mask_ignored"), mask="hidden")
class WrapsTorch(nn.Module):
    def __init__(self, d_model, nhead):
        super().__init__()
        self.inner = nn.MultiheadAttention(d_model, nhead, dropout=0.1, batch_first=True)

    def forward(self, x, mask=None):
        return self.inner(x, x, x, attn_mask=mask)[0]
