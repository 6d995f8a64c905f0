"""Functions and classes in NumPy."""

import math

import numpy as np
from tutorial.grader.styles.registry import style


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


@style((" / np.sqrt(K.shape[1])", "", "no_scale"), ("axis=1", "axis=0", "softmax_wrong_axis"))
def one_sentence(Q, K, V):
    scores = Q @ K.T / np.sqrt(K.shape[1])
    return softmax(scores, axis=1) @ V


@style(("s - max(row)", "s", "softmax_overflow"))
def with_loops(queries, keys, values):
    outputs = []
    for query in queries:
        row = [np.dot(query, key) / math.sqrt(len(key)) for key in keys]
        exps = [math.exp(s - max(row)) for s in row]
        outputs.append(sum(e / sum(exps) * value for e, value in zip(exps, values, strict=True)))
    return np.array(outputs)


@style(("mask * -1e9", "mask * 1e9", "mask_wrong_sign"), mask="hidden")
def ones_are_hidden(q, k, v, mask):
    logits = np.matmul(q, np.swapaxes(k, -1, -2)) / np.sqrt(k.shape[-1])
    if mask is not None:
        logits += mask * -1e9
    weights = softmax(logits)
    return np.matmul(weights, v), weights


@style(("(1.0 - mask) * -1e9", "(1.0 - mask) * -np.inf", None), mask="visible")
def ones_are_kept(q, k, v, mask=None):
    logits = q @ k.swapaxes(-1, -2) / k.shape[-1] ** 0.5
    if mask is not None:
        logits = logits + (1.0 - mask) * -1e9
    return softmax(logits) @ v


@style(("** 0.5 + mask", "** 0.5", "mask_ignored"), mask="additive")
def added_mask(q, k, v, mask):
    return softmax(q @ k.T / q.shape[-1] ** 0.5 + mask) @ v


@style(("-1e9", "1e-9", "mask_not_minus_infinity"), mask="visible")
def one_depth(query, key, value, mask, scale=True):
    assert query.shape[-1] == key.shape[-1] == value.shape[-1], "depths differ"
    depth = query.shape[-1] if scale else 1
    dots = np.matmul(query, np.swapaxes(key, -1, -2)) / np.sqrt(depth)
    if mask is not None:
        dots = np.where(mask, dots, np.full_like(dots, -1e9))
    log_total = np.logaddexp.reduce(dots, axis=-1, keepdims=True)
    return np.matmul(np.exp(dots - log_total), value)


@style(("k=0", "k=1", "mask_off_by_one"), ("np.tril", "np.triu", "mask_inverted"))
def own_causal_mask(q, k, v):
    size = q.shape[-2]
    return one_depth(q, k, v, np.tril(np.ones((1, size, size), dtype=np.bool_), k=0))


@style(("x.transpose(0, 2, 1, 3)", "x", "split_without_transpose"))
def compute_attention_heads_closure(n_heads, d_head):
    def heads(x):
        batch_size, length = x.shape[:2]
        x = np.reshape(x, (batch_size, length, n_heads, d_head))
        return np.reshape(x.transpose(0, 2, 1, 3), (-1, length, d_head))

    return heads


@style(
    ("x.transpose(0, 2, 1, 3)", "x", "merge_without_transpose"),
    ("(0, 2, 1, 3)", "(0, 2, 3, 1)", "heads_interleaved"),
)
def compute_attention_output_closure(n_heads, d_head):
    def output(x):
        length = x.shape[1]
        x = np.reshape(x, (-1, n_heads, length, d_head))
        return np.reshape(x.transpose(0, 2, 1, 3), (-1, length, n_heads * d_head))

    return output


@style(("bhqk,bkhd->bqhd", "bhqk,bvhd->bqhd", "values_not_weighted"), layout="bnhd")
def tokens_before_heads(query, key, value, mask=None):
    logits = np.einsum("bqhd,bkhd->bhqk", query / np.sqrt(query.shape[-1]), key)
    if mask is not None:
        logits = np.where(mask, logits, np.finfo(logits.dtype).min)
    return np.einsum("bhqk,bkhd->bqhd", softmax(logits), value)


@style(("[:, None, None, :]", "[:, None, :, None]", "mask_wrong_axis"), mask="padding")
def padded(q, k, v, mask):
    scores = q @ k.transpose(0, 1, 3, 2) / np.sqrt(q.shape[3])
    return softmax(np.where(mask[:, None, None, :], scores, -np.inf)) @ v


@style(("lengths[i] :", "lengths[i] + 1 :", "mask_off_by_one"), mask="lengths")
def by_length(q, k, v, lengths):
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[2])
    for i in range(len(scores)):
        scores[i, :, lengths[i] :] = -np.inf
    return softmax(scores, 2) @ v


@style(("** 0.5", "** 1 / 2", "wrong_scale"), ("k=1", "k=0", "mask_off_by_one"))
def causal_on_request(q, k, v, causal=False):
    scores = q @ k.swapaxes(-2, -1) / (q.shape[-1] ** 0.5)
    if causal:
        scores = scores + np.triu(np.full(scores.shape[-2:], -1e10), k=1)
    return softmax(scores) @ v


@style(("np.sqrt(d_head)", "np.sqrt(d_model)", "scale_by_d_model"), weights="in_out")
def head_by_head(X, W_Q, W_K, W_V, W_O, num_heads):
    d_model = X.shape[1]
    d_head = d_model // num_heads
    Q, K, V = (np.split(X @ W, num_heads, axis=1) for W in (W_Q, W_K, W_V))
    heads = [softmax(q @ k.T / np.sqrt(d_head)) @ v for q, k, v in zip(Q, K, V, strict=True)]
    return np.concatenate(heads, axis=1) @ W_O


@style(
    ("z.swapaxes(1, 2)", "z", "merge_without_transpose"),
    ("z.swapaxes(1, 2)", "z.transpose(0, 2, 3, 1)", "heads_interleaved"),
    weights="out_in",
    mask="hidden",
)
def stored_like_linear(x, wq, wk, wv, wo, n_heads, mask=None):
    b, n, d = x.shape
    q, k, v = ((x @ w.T).reshape(b, n, n_heads, -1).swapaxes(1, 2) for w in (wq, wk, wv))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(d / n_heads)
    if mask is not None:
        scores = np.where(mask, -np.inf, scores)
    z = softmax(scores) @ v
    return z.swapaxes(1, 2).reshape(b, n, d) @ wo.T


@style(("x @ w_k", "x @ w_q", "projection_reused"), weights="in_out")
def single_head(x, w_q, w_k, w_v):
    q, k, v = x @ w_q, x @ w_k, x @ w_v
    return softmax(q @ k.T / np.sqrt(k.shape[-1])) @ v


@style(("(b, -1, n_heads, d)).swapaxes(1, 2)", "(b, n_heads, -1, d))", "split_without_transpose"))
def already_projected(Q, K, V, n_heads):
    b, n, width = Q.shape
    d = width // n_heads
    q, k, v = (np.reshape(x, (b, -1, n_heads, d)).swapaxes(1, 2) for x in (Q, K, V))
    z = softmax(q @ k.swapaxes(-1, -2) / np.sqrt(d)) @ v
    return z.swapaxes(1, 2).reshape(b, n, width)


@style(("k.swapaxes(-1, -2)", "k.reshape(*k.shape[:-2], d_k, -1)", "keys_reshaped"))
def told_the_size(q, k, v, d_k):
    return softmax(np.matmul(q, k.swapaxes(-1, -2)) / math.sqrt(d_k)) @ v


@style(("merged @ self.W_o", "merged", "no_output_projection"))
class WithoutTorch:
    def __init__(self, d_model, num_heads):
        self.num_heads, self.d_k = num_heads, d_model // num_heads
        self.W_q, self.W_k, self.W_v, self.W_o = (
            np.random.randn(d_model, d_model) * 0.01 for _ in range(4)
        )

    def split_heads(self, x):
        return x.reshape(len(x), -1, self.num_heads, self.d_k).transpose(0, 2, 1, 3)

    def forward(self, Q, K, V, mask=None):
        q, k, v = map(self.split_heads, (Q @ self.W_q, K @ self.W_k, V @ self.W_v))
        z, _ = ones_are_hidden(q, k, v, mask)
        merged = z.transpose(0, 2, 1, 3).reshape(Q.shape)
        return merged @ self.W_o
