"""Tests build their inputs on the CPU, beside the reference. This runs them where kernels run."""

import torch

import headwise


def moved(options, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}


def attention_on(device):
    def attention(q, k, v, **options):
        call = moved({"q": q, "k": k, "v": v, **options}, device)
        result = headwise.attention(**call, backend="triton")
        return tuple(x.cpu() for x in result) if isinstance(result, tuple) else result.cpu()

    return attention
