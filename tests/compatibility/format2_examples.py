"""What format2 holds, and a use of each. Commit 60bfacb saved it, and it is never saved again:

PYTHONPATH=tests python -m compatibility.format2_examples tests/compatibility/format2
"""

import pickle
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import headwise

X = torch.linspace(-2, 2, 2 * 6 * 8).reshape(2, 6, 8).mul(7).sin()
TEXT = {
    "input_ids": torch.arange(3, 15).reshape(2, 6),
    "attention_mask": (torch.arange(6) < torch.tensor([[6], [4]])).long(),
}
PROGRAM_INPUTS = headwise.split_heads(X, 2), torch.tensor([0.1, 0.3])
SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 10,
    "initializer_range": 0.5,
}


class CallsSdpa(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


class WithScoreMod(nn.Module):
    def forward(self, q, slopes):
        def score_mod(score, b, h, q_idx, kv_idx):
            return torch.tanh(score) - slopes[h] * (q_idx - kv_idx).abs()

        mask = headwise.masks.custom(lambda b, h, i, j: (j <= i) | (j % 3 == 0))
        return headwise.attention(q, q, q, score_mod=score_mod, mask=mask)


def language_model(name, **settings):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SIZES, **settings)).eval()


def make():
    import headwise.compat.transformers

    torch.manual_seed(0)
    return {
        "bert": headwise.accelerate(language_model("BertModel")),
        "llama": headwise.accelerate(language_model("LlamaModel", attn_implementation="eager")),
        "llama-by-name": language_model("LlamaModel", attn_implementation="headwise"),
        "mpnet": headwise.accelerate(language_model("MPNetModel")),
        "deberta": headwise.accelerate(language_model("DebertaModel")),
        "deberta-v2": headwise.accelerate(language_model("DebertaV2Model")),
        "sdpa": headwise.accelerate(CallsSdpa()),
        "survey": headwise.survey(CallsSdpa(), x=X),
    }


def use(name, saved):
    if name == "survey":
        (layer,) = saved.layers
        shown = "<iframe" in saved._repr_html_()
        return saved.output, layer.weights(1), layer.scores["entropy"], layer.heads, shown
    return saved(X) if name == "sdpa" else saved(**TEXT).last_hidden_state


def record(folder):
    folder.mkdir()
    made = make()
    for name, example in made.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(example))
    program = torch.export.export(WithScoreMod(), PROGRAM_INPUTS)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    torch.export.save(program, folder / "program.pt2")
    with torch.no_grad():
        results = {name: use(name, example) for name, example in made.items()}
        torch.save(results | {"program": program.module()(*PROGRAM_INPUTS)}, folder / "results.pt")


if __name__ == "__main__":
    from compatibility import format2_examples  # so that the pickles name this module

    format2_examples.record(Path(sys.argv[1]))
