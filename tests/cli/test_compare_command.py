import json

import pytest
from takeover.blocks.tiny_families import tiny
from transformers import AutoTokenizer
from typer.testing import CliRunner

from headwise.cli import app


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("headwise.core.timing.SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr("headwise.takeover.comparison._PAIRS", 1)

    def save(name):
        tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        tiny(name, **({} if name == "vit" else {"vocab_size": len(tokenizer)})).save_pretrained(
            tmp_path
        )
        tokenizer.save_pretrained(tmp_path)
        return str(tmp_path)

    return save


def test_an_encoder_gets_a_text_and_a_batch(folder):
    result = CliRunner().invoke(app, ["compare", folder("bert"), "[bold]three words"])
    assert result.exit_code == 0, result.output
    assert "8 texts of up to" in result.stdout and "2 blocks ran whole" in result.stdout


def test_a_language_model_generates_too(folder):
    result = CliRunner().invoke(app, ["compare", folder("llama"), "--json"])
    printed = json.loads(result.stdout)
    assert printed["format"] == 1 and printed["rows"][2]["work"] == "generating 16 tokens"
    assert [row["whole_blocks"] for row in printed["rows"]][::2] == [2, 32]
    assert all(row["difference"] < 1e-4 for row in printed["rows"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("vit", "a", "takes pixel_values"),
        ("bert", " ", "empty"),
        ("bert", "a " * 600, "602 tokens"),
    ],
    ids=["images", "empty", "long"],
)
def test_a_mistake_gets_a_short_message(folder, name, text, message):
    result = CliRunner().invoke(app, ["compare", folder(name), text])
    assert result.exit_code == 1 and message in result.stderr and not result.stdout
