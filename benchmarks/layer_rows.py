"""The whole-layer rows: four projections and attention, in float32, without gradients."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

import headwise
from benchmarks.jobs import Plan
from benchmarks.rows import spread_lengths
from benchmarks.timing import Call
from headwise import masks


@dataclass(frozen=True)
class LayerRow:
    name: str
    batch: int
    tokens: int
    d_model: int
    heads: int
    kv_heads: int | None = None
    pattern: str | None = None  # "causal", "padded", or "decode": one token after `tokens`

    def within(self, plan: Plan) -> "LayerRow":
        return replace(self, tokens=plan.tokens(self.tokens))

    def describe(self) -> str:
        notes = [
            f"{self.batch}, {self.tokens}, {self.d_model}, {self.heads}",
            "one more token, with a KV cache" if self.pattern == "decode" else self.pattern,
            self.kv_heads and f"GQA, {self.kv_heads} KV heads",
        ]
        return "; ".join(str(note) for note in notes if note)


LAYER_ROWS = {
    row.name: row
    for row in (
        LayerRow("layer-large", 8, 512, 768, 12),
        LayerRow("layer-batch", 32, 128, 384, 12),
        LayerRow("layer-single", 1, 128, 768, 12),
        LayerRow("layer-small", 1, 32, 384, 12),
        LayerRow("layer-causal", 1, 1024, 1024, 16, 4, "causal"),
        LayerRow("layer-padded", 16, 256, 384, 12, None, "padded"),
        LayerRow("layer-decode", 1, 1024, 1024, 16, 4, "decode"),
    )
}


class LayerWorkload:
    """A row with a pattern runs `nn.MultiHeadAttention`, and the others the drop-in."""

    def __init__(self, row: LayerRow) -> None:
        torch.manual_seed(0)
        self.row, self.x = row, torch.randn(row.batch, row.tokens, row.d_model)
        if row.pattern:
            layer = headwise.nn.MultiHeadAttention(row.d_model, row.heads, n_kv_heads=row.kv_heads)
        else:
            layer = torch.nn.MultiheadAttention(row.d_model, row.heads, batch_first=True)
            torch.nn.init.normal_(layer.in_proj_bias, std=0.1)
            torch.nn.init.normal_(layer.out_proj.bias, std=0.1)
        self.layer = layer.eval().requires_grad_(False)
        self.lengths = torch.from_numpy(spread_lengths(row.batch, row.tokens))

    def ours(self) -> Call:
        row, x, layer = self.row, self.x, self.layer
        if row.pattern == "causal":
            return lambda: layer(x, mask=masks.causal())
        if row.pattern == "padded":
            return lambda: layer(x, mask=masks.lengths(self.lengths))
        if row.pattern == "decode":
            cache, token = headwise.KVCache(), x[:, -1:]
            layer(x, cache=cache, mask=masks.causal())

            def step() -> Tensor:
                cache.crop(row.tokens)
                return layer(token, cache=cache, mask=masks.causal())

            return step
        drop_in = headwise.compat.MultiheadAttention(row.d_model, row.heads, batch_first=True)
        drop_in.eval().requires_grad_(False).load_state_dict(layer.state_dict())
        return lambda: drop_in(x, x, x, need_weights=False)[0]

    def in_torch(self) -> Call:
        """torch's own module, or four Linears around SDPA with a preallocated KV cache."""
        row, x, layer = self.row, self.x, self.layer
        if not row.pattern:
            return lambda: layer(x, x, x, need_weights=False)[0]

        def heads(x: Tensor) -> list[Tensor]:
            linears = layer.q_proj, layer.k_proj, layer.v_proj
            return [f(x).unflatten(-1, (-1, layer.d_head)).transpose(1, 2) for f in linears]

        def attend(q: Tensor, k: Tensor, v: Tensor, **options: object) -> Tensor:
            z = F.scaled_dot_product_attention(q, k, v, enable_gqa=bool(row.kv_heads), **options)
            return layer.o_proj(z.transpose(1, 2).flatten(2))

        if row.pattern == "causal":
            return lambda: attend(*heads(x), is_causal=True)
        if row.pattern == "padded":
            real = torch.arange(row.tokens) < self.lengths[:, None, None, None]
            return lambda: attend(*heads(x), attn_mask=real)
        keys, values = (F.pad(past, (0, 0, 0, 1)).contiguous() for past in heads(x)[1:])
        token = x[:, -1:]

        def step() -> Tensor:
            q, keys[:, :, -1:], values[:, :, -1:] = heads(token)
            return attend(q, keys, values)

        return step

    def operations(self) -> float:
        """Of a plain row's products."""
        row = self.row
        return row.batch * row.tokens * row.d_model * (8.0 * row.d_model + 4 * row.tokens)
