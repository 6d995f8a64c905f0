"""Train a small stack of encoder blocks to reverse padded sequences of digits.

    python examples/train_encoder.py

Every output has to be fetched from another position, so only attention can learn the task.
"""

import torch
from torch import Tensor, nn

from headwise import masks
from headwise.nn import MultiHeadAttention

DIGITS, MAX_LENGTH = 10, 12
D_EMBEDDING, D_MODEL, N_HEADS, N_BLOCKS = 24, 48, 4, 2
PADDING = -100  # the target that cross_entropy ignores


class EncoderBlock(nn.Module):
    """Attention, then a feed-forward network, each around a residual connection."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(d_in)
        self.attention = MultiHeadAttention(
            d_in, N_HEADS, d_head=d_out // N_HEADS, d_out=d_out, dropout=0.05
        )
        self.residual = nn.Identity() if d_in == d_out else nn.Linear(d_in, d_out)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(d_out), nn.Linear(d_out, 2 * d_out), nn.GELU(), nn.Linear(2 * d_out, d_out)
        )

    def forward(self, x: Tensor, mask: masks.Mask) -> Tensor:  # (batch, tokens, d_in)
        x = self.residual(x) + self.attention(self.norm(x), mask=mask)  # (batch, tokens, d_out)
        return x + self.feed_forward(x)


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digit = nn.Embedding(DIGITS, D_EMBEDDING)
        self.from_start = nn.Embedding(MAX_LENGTH, D_EMBEDDING)
        self.from_end = nn.Embedding(MAX_LENGTH, D_EMBEDDING)
        widths = [D_EMBEDDING] + [D_MODEL] * (N_BLOCKS - 1)  # the first block takes the embeddings
        self.blocks = nn.ModuleList(EncoderBlock(width, D_MODEL) for width in widths)
        self.read_out = nn.Sequential(nn.LayerNorm(D_MODEL), nn.Linear(D_MODEL, DIGITS))

    def forward(self, digits: Tensor, lengths: Tensor) -> Tensor:
        x = self.digit(digits) + self.from_start.weight + self.from_end(mirrored(lengths))
        mask = masks.lengths(lengths)
        for block in self.blocks:
            x = block(x, mask)
        return self.read_out(x)  # (batch, tokens, DIGITS)


def mirrored(lengths: Tensor) -> Tensor:
    """Each position counted from its sequence's end: (batch, MAX_LENGTH)."""
    return (lengths[:, None] - 1 - torch.arange(MAX_LENGTH)).clamp(min=0)


def random_batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    digits = torch.randint(DIGITS, (size, MAX_LENGTH))
    lengths = torch.randint(2, MAX_LENGTH + 1, (size,))
    padded = torch.arange(MAX_LENGTH) >= lengths[:, None]
    return digits, lengths, digits.gather(1, mirrored(lengths)).masked_fill(padded, PADDING)


def train(steps: int = 300) -> Reverser:
    model = Reverser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(1, steps + 1):
        digits, lengths, targets = random_batch(32)
        loss = nn.functional.cross_entropy(model(digits, lengths).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
    return model.eval()


@torch.no_grad()
def evaluate(model: Reverser) -> float:
    digits, lengths, targets = random_batch(500)
    guesses = model(digits, lengths).argmax(-1)
    print(f"{digits[0, : lengths[0]].tolist()} -> {guesses[0, : lengths[0]].tolist()}")
    return (guesses == targets)[targets != PADDING].float().mean().item()


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"accuracy on new sequences: {evaluate(train()):.1%}")
