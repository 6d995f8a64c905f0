"""`headwise explain --model`, against the weights that each model's own code reports."""

import json

import numpy as np
import pytest
import torch
import transformers
from heads import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from headwise.cli import app

WORDS = ["<pad>", "</s>", "<unk>", "the", "cat", "chased", "a", "mouse", "dog"]
SMALL = {
    "vocab_size": len(WORDS),
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
GROUPED = {**SMALL, "num_key_value_heads": 2, "head_dim": 8}
DISENTANGLED = {**SMALL, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
T5 = {"vocab_size": 9, "d_model": 12, "d_kv": 5, "d_ff": 8, "num_layers": 2, "num_heads": 3}


def saved(folder, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    maker = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModel
    model = maker.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    return model


def run(folder, *flags):
    return CliRunner().invoke(app, ["explain", "--model", str(folder), *flags])


def steps(folder, *flags):
    result = run(folder, "--json", *flags)
    assert result.exit_code == 0, result.output
    data = json.loads(result.stdout)
    assert data["model"]["error"] < 1e-3
    return {step["name"]: step["values"] for step in data["steps"]} | data


@pytest.mark.parametrize(
    ("kind", "settings", "extra"),
    [
        ("bert", SMALL, []),
        ("gpt2", SMALL, []),
        ("llama", GROUPED, ["q_rotated"]),
        ("qwen3", GROUPED, ["q_normed", "q_rotated"]),
        ("gemma2", {**GROUPED, "attn_logit_softcapping": 0.5}, ["q_rotated", "capped"]),
        ("gpt_neox", {**SMALL, "hidden_size": 64}, ["q_rotated"]),
        ("opt", {**SMALL, "ffn_dim": 8, "word_embed_proj_dim": 24, "init_std": 0.3}, []),
        ("mpnet", SMALL, ["biased"]),
        ("deberta-v2", {**DISENTANGLED, "share_att_key": True}, ["biased"]),
        ("falcon", {**SMALL, "alibi": True, "multi_query": False}, ["biased"]),
    ],
)
def test_follows_a_models_layer(tmp_path, kind, settings, extra):
    model = saved(tmp_path, kind, settings)
    if kind == "falcon" and not model._can_set_attn_implementation():
        pytest.skip("in this release Falcon's eager attention adds ALiBi twice, unlike its SDPA")
    data = steps(tmp_path, "--layer", "1", "--pad-to", "7", "--why", "all", "--follow", "cat")
    assert data["tokens"] == [*WORDS[3:8], "<pad>", "<pad>"]
    assert [n for n in ("q_normed", "q_rotated", "capped", "biased") if n in data] == extra
    assert data["masked"][0][0][5:] == [None, None]
    own = model(torch.tensor([[3, 4, 5, 6, 7]]), output_attentions=True).attentions[1][0]
    np.testing.assert_allclose(np.array(data["weights"])[:, :5, :5], own.detach(), atol=1e-4)
    assert data["why"]["split"]["per_head"]["agrees"]
    assert not data["why"]["split"]["slices"]["agrees"]


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "parts"),
    [
        ("bert", SMALL, [], ["token", "token_type", "position"]),
        ("gpt2", SMALL, [], ["token", "position"]),
        ("gpt2", SMALL, ["--layer", "1"], []),
        ("llama", GROUPED, [], ["token"]),
        (
            "t5",
            {**T5, "decoder_start_token_id": 0},
            ["--context", "a dog", "--layer", "2"],
            ["token"],
        ),
    ],
)
def test_a_first_layers_input_names_its_embeddings(tmp_path, kind, settings, flags, parts):
    saved(tmp_path, kind, settings)
    x = next(step for step in steps(tmp_path, *flags)["steps"] if step["name"] == "x")
    total = " + ".join(f"{part}_embedding" for part in parts)
    assert x["formula"] == (f"x = norm({total})" if parts else "x = the layer's input")
    assert "cannot tell word order" in x["sentence"]


def test_the_pieces_of_a_character_are_named_by_it(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert steps(tmp_path, "a我é")["tokens"] == [
        "a",
        "我 1/3",
        "我 2/3",
        "我 3/3",
        "é 1/2",
        "é 2/2",
    ]


def test_follows_each_kind_of_layer_in_t5(tmp_path):
    model = saved(tmp_path, "t5", {**T5, "decoder_start_token_id": 0})
    own = model(
        input_ids=torch.tensor([[3, 4, 5, 6, 7]]),
        decoder_input_ids=torch.tensor([[0, 6, 8]]),
        output_attentions=True,
    )
    texts = "a dog chased", "--context", "the cat chased a mouse"
    cross = steps(tmp_path, *texts)
    assert (cross["tokens"], cross["context_tokens"]) == (["<pad>", "a", "dog"], WORDS[3:8])
    for data, wanted in [
        (cross, own.cross_attentions[0]),
        (steps(tmp_path, *texts, "--layer", "1"), own.encoder_attentions[1]),
        (steps(tmp_path, *texts, "--layer", "4"), own.decoder_attentions[1]),
    ]:
        np.testing.assert_allclose(data["weights"], wanted[0].detach(), atol=1e-5)
        assert ("biased" in data) == (data is not cross)


def test_a_pretrained_model_with_its_own_tokenizer():
    data = steps("sentence-transformers/all-MiniLM-L6-v2", "unaffable cats", "--layer", "-1")
    assert data["tokens"] == ["[CLS]", "una", "##ffa", "##ble", "cats", "[SEP]"]
    assert data["model"]["layer"] == 5
    assert np.shape(data["weights"]) == (12, 6, 6)


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "message"),
    [
        ("bert", SMALL, ["--layer", "2"], "0 to 1"),
        ("bert", SMALL, ["--follow", "cat", "--head", "4"], "heads 0 to 3"),
        ("bert", SMALL, ["--ids", "9"], "ids 0 to 8"),
        ("bert", SMALL, ["a " * 17], "16 positions"),
        ("bert", SMALL, ["--pad-to", "17"], "16 positions"),
        ("bert", SMALL, ["--context", "a dog"], "no cross-attention"),
        ("t5", T5, ["a " * 5000], "over the limit"),
        ("bloom", SMALL, [], "computes its attention itself"),
        ("deberta", DISENTANGLED, [], "one linear projection"),
        ("olmo2", GROUPED, [], "changes its queries or keys"),
    ],
)
def test_refuses_with_the_reason(tmp_path, kind, settings, flags, message):
    saved(tmp_path, kind, settings)
    result = run(tmp_path, *flags)
    assert isinstance(result.exception, SystemExit), result.exception
    assert message in result.stderr


def test_a_folder_without_a_model(tmp_path):
    assert "no config.json" in run(tmp_path).stderr
