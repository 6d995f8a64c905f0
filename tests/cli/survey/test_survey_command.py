"""`headwise survey`, on small models in folders."""

import csv
import json
import os
import socket
from pathlib import Path

import pytest
import torch
import transformers
from heads import tiny
from PIL import Image
from typer.testing import CliRunner

import headwise
from headwise.cli import app
from headwise.cli.survey import passages
from headwise.heads.models import pretrained

STORY = "Ships come in. Ships go out!\n\nThe tide waits"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind in "gpt2", "bert", "t5", "roberta", "whisper":
        tiny.build(kind).save_pretrained(root / kind)
        tiny.tokenizer(specials=kind != "gpt2").save_pretrained(root / kind)
    for kind in "bert", "bart":
        config = tiny.build(kind).config
        config.id2label = dict(enumerate(["Calm", "storm, gale", "Fog"]))
        classifier = transformers.AutoModelForSequenceClassification.from_config(config)
        classifier.save_pretrained(root / f"{kind}-classifier")
        tiny.tokenizer(specials=True).save_pretrained(root / f"{kind}-classifier")
    transformers.ViTForImageClassification(tiny.build("vit").config).save_pretrained(root / "vit")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    (root / "vit/preprocessor_config.json").write_text(json.dumps(processor))
    return root


@pytest.fixture
def run(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda kind, *rest: CliRunner().invoke(app, ["survey", str(saved / kind), *rest])


def report(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_table_json_and_csv_hold_the_same_scores(run):
    found = report(run("gpt2", STORY, "--json", "--csv", "heads.csv", "--html", "heads.html"))
    ids = tiny.tokenizer()(STORY, return_tensors="pt").input_ids
    expected = headwise.survey(tiny.build("gpt2"), input_ids=ids).layers[1].scores["induction"][2]
    assert found["format"] == 1
    assert found["heads"][6]["induction"] == pytest.approx(float(expected), abs=1e-6)
    rows = list(csv.DictReader(Path("heads.csv").read_text().splitlines()))
    assert float(rows[6]["induction"]) == found["heads"][6]["induction"]
    assert Path("heads.html").read_text().startswith("<!doctype html>")
    line = next(x for x in run("gpt2", STORY).stdout.splitlines() if x.startswith(" 1.2"))
    assert line.split()[5] == f"{expected:.3f}"


def test_a_narrow_terminal_neither_wraps_nor_truncates_the_table(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    wide = run("t5", STORY).stdout
    monkeypatch.setenv("COLUMNS", "20")
    assert run("t5", STORY).stdout == wide


def test_sorting_and_choosing(run):
    heads = report(run("t5", "--json", "--layers", "1-2", "--sort", "distance"))["heads"]
    distances = [head["distance"] for head in heads]
    assert distances == [*sorted(distances[:4], reverse=True), None, None, None, None]
    assert len(report(run("bert", "--json", "--top", "3"))["heads"]) == 3


@pytest.mark.parametrize(
    ("heading", "field"), [("prev", "previous_token"), ("loss", "loss_change")]
)
def test_sort_takes_the_tables_headings(run, heading, field):
    heads = report(run("gpt2", STORY, "--json", "--ablate", "--sort", heading))["heads"]
    assert heads == sorted(heads, key=lambda head: -head[field])


@pytest.mark.parametrize("mode", ["zero", "mean"])
@torch.no_grad()
def test_ablate_ranks_heads_by_the_change_in_loss(run, mode):
    result = run("gpt2", STORY, "--ablate", "--mode", mode, "--json")
    found, model = report(result), tiny.build("gpt2")
    changes = [head["loss_change"] for head in found["heads"]]
    assert changes == sorted(changes, reverse=True)
    assert "8/8" in result.stderr
    ids, first = tiny.tokenizer()(STORY, return_tensors="pt").input_ids, found["heads"][0]
    assert found["loss"] == pytest.approx(float(model(ids, labels=ids).loss), abs=1e-4)
    reference = {"input_ids": ids} if mode == "mean" else None
    with headwise.ablate(model, [(first["layer"], first["head"])], mode, reference):
        without = float(model(ids, labels=ids).loss)
    assert changes[0] == pytest.approx(without - found["loss"], abs=1e-4)


@pytest.mark.parametrize("arguments", [("bert", STORY), ("bert",), ("t5", STORY), ("t5",)])
def test_other_kinds_of_language_model_have_a_loss_too(run, arguments):
    found = report(run(*arguments, "--ablate", "--json"))
    assert found["loss"] > 0
    assert found["heads"][0]["loss_change"] > found["heads"][-1]["loss_change"]


def token(letter):
    return tiny.tokenizer().convert_tokens_to_ids(letter)


@pytest.mark.parametrize(
    ("kind", "texts", "words", "method", "logits", "pair"),
    [
        ("gpt2", ("a b a", "a c a"), "bc", "patch", lambda x: x[0, -1], map(token, "bc")),
        ("gpt2", ("a b a",), "b", "gradient", lambda x: x[0, -1], [token("b")]),
        ("bert", ("ab[MASK]a", "ac[MASK]a"), "b", "gradient", lambda x: x[0, 3], [token("b")]),
        ("t5", ("a b a", "a c a"), "b", "gradient", lambda x: x[0, -1], [token("b")]),
        ("bert-classifier", ("ab", "ac"), ("GALE", "2"), "patch", lambda x: x[0], [1, 2]),
        ("bart-classifier", ("ab", "ac"), ("calm",), "gradient", lambda x: x[0], [0]),
    ],
)
def test_heads_are_ranked_by_their_effect_on_a_target(
    run, saved, kind, texts, words, method, logits, pair
):
    flags = [*zip(["--contrast"], texts[1:], strict=False)]
    flags += zip(["--target", "--versus"], words, strict=False)
    found = report(run(kind, texts[0], *sum(flags, ()), "--method", method, "--json"))
    model, (first, *other) = pretrained.load_model(str(saved / kind)), pair

    def metric(output):
        x = logits(output.logits)
        return x[first] - x[other[0]] if other else x.double().softmax(0)[first].logit()

    start = {"decoder_input_ids": torch.tensor([[0]])} if kind == "t5" else {}
    encode = tiny.tokenizer(specials=kind != "gpt2")
    inputs = [{"input_ids": encode(x, return_tensors="pt").input_ids, **start} for x in texts]
    expected = headwise.attribute(model, metric, *inputs, method=method)
    effects = [head["effect"] for head in found["heads"]]
    assert effects == sorted(effects, key=abs, reverse=True) and effects[0]
    wanted = [expected[head["layer"]][head["head"]].item() for head in found["heads"]]
    assert effects == pytest.approx(wanted, abs=1e-5)
    assert found["metric"]["value"] == pytest.approx(metric(model(**inputs[0])).item(), abs=1e-5)


def test_without_a_contrast_the_effects_are_exact(run):
    assert report(run("gpt2", "a b a", "--target", "b", "--json"))["metric"]["method"] == "patch"


def test_effects_reach_the_table_the_csv_and_the_explorer(run):
    Path("text").write_text("a b a")
    Path("other").write_bytes("a c a".encode("utf-8-sig"))
    flags = "--file", "text", "--contrast", "other", "--target", "b", "--layers", "1"
    lines = run("gpt2", *flags, "--csv", "out.csv", "--html", "page.html").stdout.splitlines()
    first = next(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert lines[2].split()[:2] == ["head", "effect"]
    assert lines[3].split()[:2] == [f"1.{first['head']}", f"{float(first['effect']):+.3f}"]
    for shown in " ".join(lines), Path("page.html").read_text():
        assert "first-order change in the log-odds of" in shown


def test_an_image_has_another_image_as_its_contrast(run):
    for colour in "red", "blue":
        Image.new("RGB", (8, 8), colour).save(f"{colour}.png")
    found = report(
        run("vit", "--image", "red.png", "--contrast", "blue.png", "--target", "1", "--json")
    )
    assert found["metric"]["target"] == "LABEL_1"
    assert found["metric"]["value"] != found["metric"]["on_contrast"]


@torch.no_grad()
def test_an_answer_is_produced_by_the_rows_before_its_tokens(run):
    found = report(run("gpt2", STORY, "--answer", "no", "--json"))["passages"]
    assert sorted(STORY[x["start"] : x["end"]] for x in found) == sorted(x["text"] for x in found)
    assert {x["text"] for x in found} == {"Ships come in.", "Ships go out!", "The tide waits"}
    model, ids = tiny.build("gpt2"), tiny.tokenizer()(f"{STORY} no", return_tensors="pt").input_ids
    dense = torch.cat(model(ids, output_attentions=True).attentions, 1)[0]
    received = dense[:, len(STORY) - 1 : -1].mean(1)
    votes = torch.cat([layer.scores["induction"] for layer in headwise.survey(model).layers])
    for passage in found:
        weights = received[:, max(passage["start"], 1) : passage["end"]].sum(1)
        assert passage["weight"] == pytest.approx(float(weights @ votes / votes.sum()), abs=1e-5)
        layer, head = divmod(int((weights * votes).argmax()), 4)
        assert passage["heads"][0]["id"] == f"{layer}.{head}"


@torch.no_grad()
def test_an_encoder_decoder_answers_through_cross_attention(run):
    best = report(run("t5", STORY, "--answer", "no", "--json"))["passages"][0]
    ids, labels = (tiny.tokenizer(True)(x, return_tensors="pt").input_ids for x in (STORY, "no"))
    dense = tiny.build("t5")(ids, labels=labels, output_attentions=True).cross_attentions[0][0]
    expected = dense[:, 1:3, best["start"] + 1 : best["end"] + 1].sum(-1).mean()
    assert best["weight"] == pytest.approx(float(expected), abs=1e-5)


def test_a_real_model_finds_the_passage_that_it_copied_from():
    text = "It rains. The ferry is called Marigold Star. Dogs may come.\nWhat is it called?"
    arguments = ["survey", "distilbert/distilgpt2", text, "--answer", "Marigold Star", "--json"]
    best = report(CliRunner().invoke(app, arguments))["passages"][0]
    assert best["text"] == "The ferry is called Marigold Star."


def test_passages_end_at_sentences_and_lines():
    text = 'Pi is 3.14. "Is it?" Yes  \n\n 好。是'
    parts = [text[start:end] for start, end in passages.split(text)]
    assert parts == ["Pi is 3.14.", '"Is it?"', "Yes", "好。", "是"]


def test_text_stays_text(run):
    result = run("gpt2", "=1+1\n[red]x[/red]\n\x1b[31m", "--answer", "2", "--csv", "out.csv")
    assert "[red]x[/red]" in result.stdout
    assert "\\x1b[31m" in result.stdout and "\x1b" not in result.stdout
    assert "'=1+1" in [
        row["text"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())
    ]


def test_a_file_saved_on_windows_gives_the_same_result(run):
    Path("story.txt").write_bytes(STORY.replace("\n", "\r\n").encode("utf-8-sig"))
    assert report(run("gpt2", "--file", "story.txt", "--json")) == report(
        run("gpt2", STORY, "--json")
    )


def test_an_image_of_any_mode_and_size(run):
    Image.new("LA", (50, 20), (90, 255)).save("grey.png")
    heads = report(run("vit", "--image", "grey.png", "--json", "--html", "page.html"))["heads"]
    assert heads[0]["induction"] is None and heads[0]["entropy"] > 0
    assert "patch 3,3" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpt2", "x" * 601], "601 tokens, but the model has 600 positions"),
        (["gpt2", "x" * 599, "--answer", "y"], "601 tokens"),
        (["t5", "x" * 12_000], "Shorten the text"),
        (["gpt2", "--file", "missing.txt"], "missing.txt: No such file"),
        (["gpt2", "--file", "empty.txt"], "empty.txt is empty"),
        (["gpt2", "--file", "binary"], "binary is binary or in another encoding"),
        (["gpt2", "--file", "wide.txt"], "save it as UTF-8"),
        (["gpt2", " "], "the text is empty"),
        (["gpt2", "a\udcff"], "not valid UTF-8"),
        (["gpt2", "a", "--file", "empty.txt"], "only one of"),
        (["gpt2", "--answer", "a"], "requires a text"),
        (["gpt2", "--json", "out.json"], "--json > out.json"),
        (["gpt2", "--sort", "size"], "induction"),
        (["gpt2", "--layers", "7"], "no layer 7"),
        (["gpt2", "--html", "nowhere/page.html"], "nowhere does not exist"),
        (["gpt2", "--file", "story.txt", "--csv", "story.txt"], "given twice"),
        (["gpt2", "a", "--ablate"], "too short"),
        (["gpt2", "--mode", "mean"], "requires --ablate"),
        (["gpt2", "--image", "binary"], "give it a text"),
        (["vit", "--image", "binary"], "cannot be read as an image"),
        (["vit", "some text"], "give it an image"),
        (["whisper"], "input_features="),
        (["bert", "a", "--answer", "b"], "generates text"),
        (["roberta", "some text", "--ablate"], "no language-model head"),
        (["gpt2", "a", "--contrast", "b"], "--contrast requires --target"),
        (["gpt2", "--target", "b"], "--target requires a text"),
        (["gpt2", "a", "--target", ""], "--target is empty"),
        (["gpt2", "a", "--target", "b", "--ablate"], "cannot be combined"),
        (["gpt2", "a", "--target", "b", "--method", "exact"], "gradient or patch"),
        (["gpt2", "a", "--target", "bc"], "not one token for this model, but ' ', 'b', 'c'"),
        (["gpt2", "a", "--target", "b", "--versus", "b"], "both 'b'"),
        (["gpt2", "ab", "--target", "b", "--contrast", "abc"], "2 tokens and the contrast has 3"),
        (["gpt2", "ab", "--target", "b", "--contrast", "ab"], "the same tokens"),
        (["bert", "ab", "--target", "b"], "needs one [MASK]"),
        (["bert", "a[MASK]", "--target", "b", "--contrast", "[MASK]a"], "where the text does"),
        (["bert-classifier", "a", "--target", "rain"], "no label 'rain'; it has 'Calm'"),
        (["roberta", "a", "--target", "b"], "RobertaModel is neither"),
        ([".", "a"], "no config.json"),
    ],
)
def test_a_mistake_gets_one_short_line(run, arguments, message):
    files = {"empty.txt": b"\n", "binary": b"\0\1\2", "wide.txt": "a".encode("utf-16")}
    for name, content in (files | {"story.txt": b"A story."}).items():
        Path(name).write_bytes(content)
    result = run(*arguments)
    assert result.exit_code == 1 and isinstance(result.exception, SystemExit)
    assert message in result.stderr.splitlines()[-1]
    assert not result.stdout


def test_a_port_in_use_is_refused_before_the_model_is_loaded(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("gpt2", "--serve", "--port", str(taken.getsockname()[1]))
    assert "choose another --port" in result.stderr and "Loading" not in result.stderr


def test_an_interrupted_run_leaves_the_earlier_file(run, monkeypatch):
    Path("page.html").write_text("earlier")

    def half_and_stop(path, data):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_bytes", half_and_stop)
    assert run("gpt2", "a b", "--html", "page.html").exit_code != 0
    assert os.listdir() == ["page.html"] and Path("page.html").read_text() == "earlier"


def test_a_models_own_code_is_never_run(tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="never runs"):
        pretrained.load_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_a_tokenizer_or_with_broken_weights(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="tokenizer"):
        pretrained.load_tokenizer(str(tmp_path))
    (tmp_path / "model.safetensors").write_bytes(b"half")
    with pytest.raises(ValueError, match="cannot load a model"):
        pretrained.load_model(str(tmp_path))
