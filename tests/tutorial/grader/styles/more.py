"""Less common styles: other shapes of weights, other signatures, other habits."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from tutorial.grader.styles.registry import style


@style(("axis=0", "axis=1", "softmax_wrong_axis"))
def tokens_in_columns(Q, K, V):
    scores = K.T @ Q / np.sqrt(Q.shape[0])
    exps = np.exp(scores - scores.max(axis=0, keepdims=True))
    return V @ (exps / exps.sum(axis=0, keepdims=True))


@style((" / math.sqrt(len(q))", "", "no_scale"))
def plain_lists(Q, K, V):
    out = []
    for q in Q:
        scores = [sum(a * b for a, b in zip(q, k, strict=True)) / math.sqrt(len(q)) for k in K]
        exps = [math.exp(s - max(scores)) for s in scores]
        total = sum(exps)
        out.append(
            [sum(e * v[j] for e, v in zip(exps, V, strict=True)) / total for j in range(len(V[0]))]
        )
    return out


@style(("-1)\n", "-2)\n", "softmax_wrong_axis"))
def weights_first(q, k, v, mask=None):
    scores = torch.einsum("...id,...jd->...ij", q, k) / math.sqrt(k.size(-1))
    if mask is not None:
        scores[..., mask == 0] = -math.inf
    attention = F.softmax(scores, -1)
    return [attention, attention @ v]


@style(("* scale", "/ scale", "wrong_scale"))
def returns_merged_heads(q, k, v, mask=None, scale=None):
    scale = scale or q.shape[-1] ** -0.5
    scores = q @ k.transpose(-1, -2) * scale
    if mask is not None:
        scores = scores + mask
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


@style(("np.hstack(heads) @ w_out", "np.hstack(heads)", "no_output_projection"))
def fused_matrix(x, w_qkv, w_out, n_head):
    future = (1 - np.tri(len(x))) * -1e10
    heads = []
    for q, k, v in zip(*(np.split(t, n_head, -1) for t in np.split(x @ w_qkv, 3, -1)), strict=True):
        s = q @ k.T / np.sqrt(q.shape[-1]) + future
        e = np.exp(s - s.max(-1, keepdims=True))
        heads.append(e / e.sum(-1, keepdims=True) @ v)
    return np.hstack(heads) @ w_out


@style(("w_v), axis", "w_k), axis", "projection_reused"))
def cross_layer(query, key, value, w_q, w_k, w_v, w_o, num_heads):
    Q = np.stack(np.split(np.dot(query, w_q), axis=-1, indices_or_sections=num_heads), 1)
    K = np.stack(np.split(np.dot(key, w_k), axis=-1, indices_or_sections=num_heads), 1)
    V = np.stack(np.split(np.dot(value, w_v), axis=-1, indices_or_sections=num_heads), 1)
    s = Q @ K.swapaxes(-1, -2) / np.sqrt(Q.shape[-1])
    p = np.exp(s - s.max(-1, keepdims=True))
    z = p / p.sum(-1, keepdims=True) @ V
    return np.concatenate(list(z.swapaxes(0, 1)), -1) @ w_o


class Conv1D(nn.Module):
    def __init__(self, nf, nx):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(nx, nf) * 0.02), nn.Parameter(torch.zeros(nf))

    def forward(self, x):
        return torch.addmm(self.b, x.reshape(-1, x.size(-1)), self.w).view(*x.shape[:-1], -1)


@style((" - 1e4 * (1 - b)", "", "mask_not_minus_infinity"))
class EarlyDecoder(nn.Module):
    def __init__(self, nx, n_ctx, n_head, scale=True):
        super().__init__()
        self.n_head, self.scale = n_head, scale
        self.register_buffer("b", torch.ones(n_ctx, n_ctx).tril().view(1, 1, n_ctx, n_ctx))
        self.c_attn, self.c_proj = Conv1D(3 * nx, nx), Conv1D(nx, nx)

    def forward(self, x, layer_past=None):
        q, k, v = (
            t.unflatten(2, (self.n_head, -1)).transpose(1, 2) for t in self.c_attn(x).chunk(3, 2)
        )
        w = q @ k.mT / (math.sqrt(v.size(-1)) if self.scale else 1)
        b = self.b[:, :, : w.size(-2), : w.size(-1)]
        w = w * b - 1e4 * (1 - b)
        return self.c_proj((w.softmax(-1) @ v).transpose(1, 2).flatten(2)), torch.stack((k, v))


@style(("(e // h) ** 0.25", "(e // h) ** 0.5", "wrong_scale"))
class ScalesBothSides(nn.Module):
    def __init__(self, emb, heads=8, mask=False):
        super().__init__()
        self.heads, self.mask = heads, mask
        self.tokeys, self.toqueries, self.tovalues = (nn.Linear(emb, emb, False) for _ in range(3))
        self.unifyheads = nn.Linear(emb, emb)

    def forward(self, x):
        (b, t, e), h = x.size(), self.heads
        keys, queries, values = (
            f(x).view(b, t, h, -1).transpose(1, 2).reshape(b * h, t, -1)
            for f in (self.tokeys, self.toqueries, self.tovalues)
        )
        root = (e // h) ** 0.25
        dot = torch.bmm(queries / root, (keys / root).transpose(1, 2))
        out = torch.bmm(dot.softmax(2), values).view(b, h, t, -1)
        return self.unifyheads(out.transpose(1, 2).reshape(b, t, e))


@style(("mask.repeat(self.n, 1, 1)", "mask.repeat_interleave(self.n, 0)", "heads_before_batch"))
class HeadsAlongTheBatch(nn.Module):
    def __init__(self, query_dim, key_dim, num_units, num_heads):
        super().__init__()
        self.n = num_heads
        self.Q = nn.Linear(query_dim, num_units)
        self.K, self.V = nn.Linear(key_dim, num_units), nn.Linear(key_dim, num_units)

    def forward(self, query, key, mask=None):
        q, k, v = (torch.cat(x.chunk(self.n, 2)) for x in (self.Q(query), self.K(key), self.V(key)))
        scores = q @ k.mT / k.size(-1) ** 0.5
        if mask is not None:
            scores = scores.masked_fill(mask.repeat(self.n, 1, 1), -np.inf)
        return torch.cat((scores.softmax(-1) @ v).chunk(self.n), 2)


@style(("self.d_head)\n", "y.size(-1))\n", None), arguments=(4, 24, 10))
class NarrowContext(nn.Module):
    def __init__(self, n_heads, d_embed, d_cross):
        super().__init__()
        self.q_proj, self.out_proj = nn.Linear(d_embed, d_embed), nn.Linear(d_embed, d_embed)
        self.k_proj, self.v_proj = nn.Linear(d_cross, d_embed), nn.Linear(d_cross, d_embed)
        self.d_head = d_embed // n_heads

    def forward(self, x, y):
        q, k, v = (
            t.unflatten(-1, (-1, self.d_head)).transpose(1, 2)
            for t in (self.q_proj(x), self.k_proj(y), self.v_proj(y))
        )
        weight = q @ k.transpose(-1, -2) / math.sqrt(self.d_head)
        return self.out_proj((weight.softmax(-1) @ v).transpose(1, 2).flatten(2))


@style(("softmax(-1)", "softmax(-2)", "softmax_wrong_axis"))
class ChannelsFirst(nn.Module):
    def __init__(self, channels, num_heads):
        super().__init__()
        self.num_heads = num_heads
        self.qkv, self.proj = nn.Conv1d(channels, 3 * channels, 1), nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        b, c, n = x.shape
        q, k, v = self.qkv(x).reshape(b * self.num_heads, -1, n).chunk(3, 1)
        weights = (torch.einsum("bct,bcs->bts", q, k) / math.sqrt(q.shape[1])).softmax(-1)
        return self.proj(torch.einsum("bts,bcs->bct", weights, v).reshape(b, c, n))


@style(("self.Wv[h](x)", "self.Wk[h](x)", None))
class SumOfHeads(nn.Module):
    def __init__(self, model_dim, n_heads):
        super().__init__()
        size = model_dim // n_heads
        self.Wq, self.Wk, self.Wv = (
            nn.ModuleList(nn.Linear(model_dim, size) for _ in range(n_heads)) for _ in range(3)
        )
        self.Wo = nn.ModuleList(nn.Linear(size, model_dim) for _ in range(n_heads))

    def forward(self, x):
        out = 0
        for h, w_o in enumerate(self.Wo):
            q, k, v = self.Wq[h](x), self.Wk[h](x), self.Wv[h](x)
            out = out + w_o(torch.softmax(q @ k.mT / k.size(-1) ** 0.5, -1) @ v)
        return out


@style(("/ self.scale", "* self.scale", "wrong_scale"))
class WithDevice(nn.Module):
    def __init__(self, hid_dim, n_heads, dropout, device):
        super().__init__()
        self.n_heads, self.dropout = n_heads, nn.Dropout(dropout)
        self.fc_q, self.fc_k, self.fc_v, self.fc_o = (nn.Linear(hid_dim, hid_dim) for _ in range(4))
        self.scale = torch.sqrt(torch.FloatTensor([hid_dim // n_heads])).to(device)

    def forward(self, query, key, value, mask=None):
        Q, K, V = (
            t.view(len(t), t.shape[1], self.n_heads, -1).permute(0, 2, 1, 3)
            for t in (self.fc_q(query), self.fc_k(key), self.fc_v(value))
        )
        energy = Q @ K.permute(0, 1, 3, 2) / self.scale
        if mask is not None:
            energy = energy.masked_fill(mask == 0, -1e10)
        attention = torch.softmax(energy, dim=-1)
        return self.fc_o((self.dropout(attention) @ V).permute(0, 2, 1, 3).flatten(2)), attention


@style(("scores += (1 - pad)", "scores += pad", "mask_inverted", "visible"), mask="padding")
class CausalAndPadded(nn.Module):
    def __init__(self, d_model, n_heads, max_seq_len):
        super().__init__()
        self.n_heads = n_heads
        self.q, self.kv = nn.Linear(d_model, d_model), nn.Linear(d_model, 2 * d_model // n_heads)
        self.o = nn.Linear(d_model, d_model)
        self.future = torch.full((max_seq_len, max_seq_len), -math.inf).triu(1)

    def forward(self, x, attention_mask=None):
        n = x.size(1)
        q = self.q(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
        k, v = self.kv(x).unsqueeze(1).chunk(2, -1)
        scores = q @ k.mT / k.size(-1) ** 0.5 + self.future[:n, :n]
        if attention_mask is not None:
            pad = attention_mask[:, None, None, :].float()
            scores += (1 - pad) * torch.finfo(scores.dtype).min
        return {"output": self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))}


@style(
    (
        "axis=-1, keepdims=True)\n        self",
        "axis=0, keepdims=True)\n        self",
        "softmax_wrong_axis",
    )
)
class ForBackpropByHand:
    def __init__(self, embedding_dim, num_heads, seed=0):
        rng, size = np.random.default_rng(seed), embedding_dim // num_heads
        self.params = {name: rng.normal(size=(num_heads, embedding_dim, size)) for name in "QKV"}
        self.params["O"] = rng.normal(size=(embedding_dim, embedding_dim))
        self.grads = {name: np.zeros_like(w) for name, w in self.params.items()}

    def __call__(self, X):
        Q, K, V = (X @ self.params[name] for name in "QKV")
        S = Q @ K.transpose(0, 2, 1) / np.sqrt(K.shape[-1])
        E = np.exp(S - S.max(axis=-1, keepdims=True))
        A = E / E.sum(axis=-1, keepdims=True)
        self.cache = X, Q, K, V, A
        return np.concatenate(A @ V, axis=-1) @ self.params["O"]


@style(("self.W_query(x)", "self.W_key(x)", "projection_reused"))
class SingleHeadNamedOddly(nn.Module):
    def __init__(self, d_model=2, row_dim=0, col_dim=1):
        super().__init__()
        self.W_query, self.W_key, self.W_value = (
            nn.Linear(d_model, d_model, False) for _ in range(3)
        )
        self.row_dim, self.col_dim = row_dim, col_dim

    def forward(self, token_encodings, mask=None):
        x = token_encodings
        q, k, v = self.W_query(x), self.W_key(x), self.W_value(x)
        sims = (
            q @ k.transpose(self.row_dim, self.col_dim) / torch.tensor(k.size(self.col_dim) ** 0.5)
        )
        if mask is not None:
            sims = sims.masked_fill(mask=mask, value=-1e9)
        return F.softmax(sims, dim=self.col_dim) @ v


@style(("total = total * shrink +", "total = total +", None))
def block_by_block(q, k, v, block_size=32):
    top, total, out = np.full((len(q), 1), -np.inf), 0, 0
    for start in range(0, len(k), block_size):
        s = q @ k[start : start + block_size].T / math.sqrt(q.shape[1])
        new_top = np.maximum(top, s.max(1, keepdims=True))
        exps, shrink = np.exp(s - new_top), np.exp(top - new_top)
        total = total * shrink + exps.sum(1, keepdims=True)
        top, out = new_top, out * shrink + exps @ v[start : start + block_size]
    return out / total
