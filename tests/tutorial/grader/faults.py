"""Attention in NumPy with faults to order, written with none of the product's code."""

import math

import numpy as np


def softmax(s, axis=-1):
    e = np.exp(s - np.max(s, axis=axis, keepdims=True))
    return e / np.sum(e, axis=axis, keepdims=True)


def attention_with(*faults):
    def attention(q, k, v, mask=None):
        if "swap" in faults:
            k, v = v, k
        s = np.matmul(q, np.swapaxes(k, -1, -2))
        if "d_model" in faults:
            s = s / math.sqrt(q.shape[1] * q.shape[3])
        elif "d_k" in faults:
            s = s / q.shape[-1]
        elif "unscaled" not in faults:
            s = s / math.sqrt(q.shape[-1])
        if mask is not None and "after" not in faults and "ignored" not in faults:
            if "inverted" in faults:
                s = s + mask * -1e9
            elif "ahead" in faults:
                s = np.where(np.tril(np.ones(s.shape[-2:]), k=1), s, -1e9)
            elif "rolled" in faults:
                s = np.where(np.roll(mask, 1, axis=-1), s, -np.inf)
            elif "times" in faults:
                s = s * mask
            else:
                s = np.where(mask, s, -1e9)
        if "naive" in faults:
            w = np.exp(s) / np.exp(s).sum(-1, keepdims=True)
        else:
            w = softmax(s, -2 if "queries" in faults else 1 if "axis 1" in faults else -1)
        if mask is not None and "after" in faults:
            w = w * mask
        return w @ v

    return attention


def layer_with(*faults):
    def layer(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
        b, n, width = x.shape
        d = width // n_heads

        def heads(w):
            if "sliced" in faults:
                cuts = [slice(h * d, (h + 1) * d) for h in range(n_heads)]
                return np.stack([x[:, :, cut] @ w[cut, cut] for cut in cuts], axis=1)
            if "split" in faults:
                return (x @ w).reshape(b, n_heads, n, d)
            return (x @ w).reshape(b, n, n_heads, d).transpose(0, 2, 1, 3)

        z = attention_with(*faults)(heads(w_q), heads(w_k), heads(w_v), mask)
        z = (z if "merge" in faults else z.transpose(0, 2, 1, 3)).reshape(b, n, width)
        return z if "no w_o" in faults else z @ w_o

    return layer


def masked_by(change):
    def attention(q, k, v, mask):
        return softmax(change(q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5, mask)) @ v

    return attention


def text(report):
    return " ".join(str(report).split())
