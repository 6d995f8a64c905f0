"""Tiny models that call torch's attention functions, as their users write them."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from headwise import backends


class SelfAttention(nn.Module):
    def __init__(self, fused=True):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.fused = fused and hasattr(F, "scaled_dot_product_attention")

    def forward(self, x):
        batch, n, _ = x.shape
        q, k, v = (part.view(batch, n, 2, 8).transpose(1, 2) for part in self.qkv(x).split(16, 2))
        if self.fused:
            z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            z = (q @ k.mT).softmax(-1) @ v
        return self.out(z.transpose(1, 2).view(batch, n, 16) if self.fused else z.mT.reshape_as(x))


class Decoder(nn.Module):
    def __init__(self, fused=True, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([SelfAttention(fused) for _ in range(2)])
        self.reentrant = reentrant  # None turns checkpointing off

    def forward(self, x):
        for block in self.blocks:
            if self.reentrant is None:
                x = x + block(x)
            else:
                x = x + checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def tokens(*shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(shape or (2, 19, 16), generator=generator).requires_grad_()


def unet():
    diffusers = pytest.importorskip("diffusers")
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
        "block_out_channels": [8],
    }
    sizes = {"layers_per_block": 1, "norm_num_groups": 2, "attention_head_dim": 2}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes, cross_attention_dim=8)
    return model, lambda: model(tokens(1, 4, 4, 4), 3, tokens(1, 5, 8)).sample


def dit():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, norm_num_groups=2, sample_size=8)
    return model.eval(), lambda: model(tokens(1, 4, 8, 8), *torch.tensor([[3], [1]])).sample


def vae():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2)
    return model, lambda: model.decode(tokens(1, 4, 4, 4)).sample


def x_transformer():
    x_transformers = pytest.importorskip("x_transformers")
    model = x_transformers.Decoder(dim=16, depth=1, heads=2, attn_dim_head=8, attn_flash=True)
    return model, lambda: model(tokens())


def decoder():
    model = Decoder()
    return model, lambda: model(tokens())


LIBRARIES = [unet, dit, vae, x_transformer, decoder]


def with_gradients(model, run):
    model.zero_grad()
    out = run()
    out.backward(tokens(*out.shape).detach())
    return out, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@contextmanager
def launches():
    """Gives a function that counts the forward passes which reached the CPU kernels."""
    cpu = backends.cpu
    with (
        mock.patch.object(cpu, "forward", wraps=cpu.forward) as tracked,
        mock.patch.object(cpu, "attention", wraps=cpu.attention) as direct,
    ):
        yield lambda: tracked.call_count + direct.call_count
