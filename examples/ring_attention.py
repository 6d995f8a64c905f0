"""Train one causal attention layer on a sequence that is sharded across several processes.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ring_attention.py

With --gpu, each rank takes a GPU and the ranks communicate over NCCL.
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import headwise
from headwise import masks
from headwise.distributed import shard

D_MODEL, HEADS, STEPS = 128, 4, 3


def main() -> None:
    parser = argparse.ArgumentParser(description="Ring attention; start it with torchrun.")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--gpu", action="store_true")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun --nproc-per-node 2 --master-addr 127.0.0.1")
    device = "cuda" if arguments.gpu else "cpu"
    if arguments.gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if arguments.gpu else "gloo", timeout=timedelta(minutes=5))

    torch.manual_seed(0)  # every rank starts from the same text and the same weights
    text = torch.randint(256, (1, arguments.tokens + 1))
    embed, qkv, predict = layers = torch.nn.ModuleList(
        [
            torch.nn.Embedding(256, D_MODEL),
            torch.nn.Linear(D_MODEL, 3 * D_MODEL),
            torch.nn.Linear(D_MODEL, 256),
        ]
    ).to(device)
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.01)
    slopes = 0.5 ** torch.arange(HEADS, device=device)

    # Only the token ids are replicated. Activations exist for this rank's shard alone.
    ids, targets = (shard(x, 1, zigzag=True).to(device) for x in (text[:, :-1], text[:, 1:]))
    for step in range(STEPS):
        q, k, v = (headwise.split_heads(x, HEADS) for x in qkv(embed(ids)).chunk(3, -1))
        z = headwise.distributed.attention(q, k, v, mask=masks.causal(), alibi=slopes)
        logits = predict(headwise.merge_heads(z))
        loss = torch.nn.functional.cross_entropy(logits[0], targets[0], reduction="sum")
        loss = loss / arguments.tokens

        optimizer.zero_grad()
        loss.backward()
        total = loss.detach()
        for tensor in total, *(weight.grad for weight in layers.parameters()):
            dist.all_reduce(tensor)  # each rank has only its own tokens' contribution
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
