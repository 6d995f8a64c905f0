"""`headwise explain`, as it is typed."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from rich.cells import cell_len
from typer.testing import CliRunner

from headwise.cli import app


def run(line, **env):
    return CliRunner().invoke(app, ["explain", *shlex.split(line)], env={"COLUMNS": "80", **env})


def as_json(line):
    result = run(f"{line} --json")
    assert result.exit_code == 0, result.output
    data = json.loads(result.stdout, parse_constant=pytest.fail)
    assert data["format"] == 1
    return data | {step["name"]: step for step in data["steps"]}


@pytest.mark.parametrize(
    ("line", "shapes"),
    [
        (
            "'word1 word2' --d-model 16 --heads 4",
            {"ids": [2], "x": [2, 16], "q_heads": [4, 2, 4], "weights": [4, 2, 2]},
        ),
        ("--ids '[2, 54]' --d-model 16 --heads 4", {"ids": [2], "output": [2, 16]}),
        ("--ids 2,54 --d-model 16 --heads 4 --pad-to 32", {"weights": [4, 32, 32]}),
        ("--batch 2 --tokens 10 --d-model 32 --heads 4", {"q_heads": [2, 4, 10, 8]}),
        ("--d-model 32 --heads 1", {"q_heads": [1, 5, 32]}),
        (
            "'a b c' --context 'd e f g h i j' --d-model 512 --heads 8",
            {"k_heads": [8, 7, 64], "weights": [8, 3, 7]},
        ),
        (
            "--d-model 7 --heads 4 --kv-heads 2 --d-head 3 --d-value 6 --d-out 9",
            {"k_heads": [2, 5, 3], "z_heads": [4, 5, 6], "output": [5, 9]},
        ),
        ("--heads 3", {"q_heads": [3, 5, 4]}),
        ("--batch 3 --context 'a b' --pad-to 6 --causal", {"weights": [3, 2, 6, 2]}),
        ("a --d-model 1 --heads 1", {"output": [1, 1]}),
        ("--tokens 70 --heads 20 --d-head 5 --d-model 3", {"weights": [20, 70, 70]}),
    ],
)
def test_sizes_run_as_typed_and_fit_the_screen(line, shapes):
    data = as_json(line)
    for name, shape in shapes.items():
        assert data[name]["shape"] == shape == list(np.shape(data[name]["values"]))
    for view in "", "--why all", "--follow @0":
        result = run(f"{line} {view}")
        assert result.exit_code == 0, result.output
        assert result.stdout.isascii()
        assert max(map(len, result.stdout.splitlines())) <= 80


def test_the_default_is_whole_and_gives_each_axis_its_own_size():
    text, data = run("").stdout, as_json("")
    assert "untrained" in text
    assert ".." not in text
    assert len({*data["x"]["shape"], *data["q_heads"]["shape"]}) == 4
    row = " +".join(f"{weight:.2f}" for weight in data["weights"]["values"][1][2])
    assert re.search(f"chased +{row}", text)
    assert re.search(r"parameters +144.*operations +1,020.*cache +60", text, re.DOTALL)


def test_padding_is_hidden_and_changes_nothing():
    line = "--ids 2,54 --d-model 16 --heads 4"
    short, padded = as_json(line), as_json(f"{line} --pad-to 32")
    assert not np.array(padded["weights"]["values"])[..., 2:].any()
    assert padded["masked"]["values"][0][0][2] is None
    np.testing.assert_allclose(padded["output"]["values"][:2], short["output"]["values"])


def test_causal():
    weights = np.array(as_json("--causal --pad-to 7")["weights"]["values"])
    np.testing.assert_array_equal(weights[0] > 0, np.tri(7, dtype=bool) & (np.arange(7) < 5))


def test_a_large_trace_says_that_it_is_abridged_and_who_owns_which_columns():
    text = run("--batch 2 --tokens 10 --d-model 32 --heads 4").stdout
    assert "Abridged" in text
    assert "W_q (32, 32)" in text
    assert "0:8, 8:16, 16:24, 24:32" in " ".join(text.split())


def test_a_head_keeps_its_colour():
    text = run("", FORCE_COLOR="1", TERM="xterm-256color", NO_COLOR=None).stdout
    colours = [set(re.findall(rf"38;5;(\d+)m[- ]*head {head}", text)) for head in (0, 1)]
    assert [len(found) for found in colours] == [1, 1]
    assert colours[0] != colours[1]


def test_the_answers_are_computed():
    why = as_json("--d-model 32 --heads 4 --causal --why all")["why"]
    assert len(why) == 14
    for topic in "split", "slice", "copy":
        ways = [
            why[topic][way]["agrees"] for way in ("per_head", "one_product", "copies", "slices")
        ]
        assert ways == [True, True, True, False]
    costs = {(x["heads"], x["d_head"]): x["parameters"] for x in why["d-head"]["layers"]}
    assert costs[1, 32] == costs[4, 8] == costs[4, 32] / 4 == 4 * 32 * 32
    np.testing.assert_allclose(why["softmax"]["row_sums"], 1)
    assert (
        why["padding"]["masked_difference"] < 1e-12 < 0.01 < why["padding"]["unmasked_difference"]
    )
    assert why["reshape"]["fold"] == {"shape": [4, 5, 8], "index": [3, 3, 4]}
    assert why["queries"]["decoding_weights"] == [4, 1, 5]
    assert run("--why 9").stdout == run("--why softmax").stdout
    assert all(topic in run("--why list").stdout for topic in why)


def test_why_scale_measures_random_vectors_and_the_layers_own_scores():
    data = as_json("--d-model 96 --heads 2 --pad-to 6 --why scale")
    answer = data["why"]["scale"]
    assert [row["d_k"] for row in answer["random"]] == [4, 48, 64, 1024]
    for row in answer["random"]:
        assert row["unscaled"]["std"] == pytest.approx(row["d_k"] ** 0.5, rel=0.05)
        assert row["scaled"]["largest_weight"] < 0.5 < row["unscaled"]["largest_weight"]
    scores = np.array(data["scores"]["values"])[:, :5, :5]
    for row, factor in zip(answer["layer"], [1, 48**-0.5, 1 / 48], strict=True):
        weights = np.exp(scores * factor) / np.exp(scores * factor).sum(-1, keepdims=True)
        assert row == pytest.approx(
            {
                "factor": factor,
                "std": scores.std() * factor,
                "largest_weight": weights.max(-1).mean(),
                "gradient": 1 - (weights**2).sum(-1).mean(),
            }
        )
    assert "no query sees two keys" in run("word --why scale").stdout


@pytest.mark.parametrize(
    ("line", "step", "ending"),
    [
        ("--pad-to 6", "tokens", "The last position holds padding."),
        ("--pad-to 7", "tokens", "The last 2 positions hold padding."),
        ("--pad-to 7 --causal", "masked", "hides every later token and the padding."),
        ("a --pad-to 3 --causal", "masked", "hides the padding."),
        ("'a b' --context 'c d e' --causal", "masked", "hides every later token."),
        ("--heads 6 --kv-heads 2", "scores", "query heads 0 to 2, KV head 1 the next 3."),
    ],
)
def test_the_sentences_fit_the_input(line, step, ending):
    assert as_json(line)[step]["sentence"].endswith(ending)


def test_follow_gives_the_numbers_of_that_query_and_head():
    line = "'a b a c' --heads 4 --kv-heads 2 --causal --follow C --head 3"
    data = as_json(line)
    followed, text = data["follow"], run(line).stdout
    assert followed["position"] == 3
    assert followed["weights"] == data["weights"]["values"][3][3]
    np.testing.assert_allclose(np.sum(followed["weighted_values"], 0), followed["z_heads"])
    np.testing.assert_allclose(
        np.dot(data["k_heads"]["values"][1], followed["q_heads"]), followed["scores"]
    )
    assert all(f"{weight:.3f}" in text for weight in followed["weights"])
    assert as_json("'1 0 a' --follow 0")["follow"]["position"] == 1
    assert as_json("'1 0 a' --follow @0")["follow"]["position"] == 0


@pytest.mark.parametrize("view", ["", "--follow @1", "--why all"])
def test_text_stays_text(view):
    text = run(f"'[red]x[/red] \x1b[31m :smile: \u202eab 猫猫猫猫猫猫猫猫' {view}").stdout
    assert "\x1b" not in text
    assert "\u202e" not in text
    assert "[red]x[/red]" in text
    assert ":smile:" in text
    assert max(map(cell_len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("''", "is empty"),
        ("caf\udce9", "use UTF-8"),
        ("--context ' '", "context is empty"),
        ("--d-model 10 --heads 4", "not divisible"),
        ("--heads 4 --kv-heads 3", "multiple of"),
        ("--heads 0", "--heads"),
        ("--d-model 4096", "limit of 1024"),
        ("--tokens 1000000", "over the limit"),
        ("--pad-to 99999999999999999999", "must be between 1 and"),
        ("--batch 999999999", "over the limit"),
        ("--d-model 1000000 --heads 1000", "over the limit"),
        (f"--tokens {'9' * 400}", "--tokens"),
        ("--pad-to 2", "at least the input length, 5"),
        ("--ids 2,x", "non-negative integers"),
        ("--ids=-1", "non-negative integers"),
        ("--ids 2 54", "--ids 2,54"),
        ("--head 2", "heads 0 to 1"),
        ("--follow cat --head -1", "heads 0 to 1"),
        ("--follow dog", "the cat chased a mouse"),
        ("--head 1 --html no/such/folder.html", "--head has no effect on --html"),
        ("--head 1 --json", "--head has no effect on --json"),
        ("--head 1 --why split", "--head has no effect on --why"),
        ("--why list --seed 0", "cannot be used with --seed"),
        ("--why list --html page.html", "cannot be used with --html"),
        ("word --why list", "cannot be used with a text"),
        ("--why not", "split, slice"),
        ("--layer 1", "requires --model"),
        ("--model x --heads 2", "--heads cannot be used with --model"),
        ("--html no/such/folder.html", "no/such/folder.html: No such file"),
    ],
)
def test_a_mistake_gets_a_short_message(line, message):
    result = run(line)
    assert isinstance(result.exception, SystemExit)
    assert result.exit_code != 0
    assert result.stdout == ""
    assert message in result.stderr


def test_runs_in_an_ascii_locale_without_torch(tmp_path):
    source = "def split(x, heads):\n    return x.reshape(len(x), heads, x.shape[1], -1)\n"
    (tmp_path / "mine.py").write_text(source)
    for absent in "torch", "transformers":
        (tmp_path / f"{absent}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    script = """
from headwise.cli import app
for line in ["explain", "caf\\xe9"], ["check", "mine.py:split"], ["explain", "--model", "x"]:
    print("status", app(line, standalone_mode=False))
"""
    env = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, env=env, cwd=tmp_path
    )
    text = done.stdout.decode("ascii")
    assert re.findall("status (.*)", text) == ["None", "1", "1"], done.stderr
    assert "caf\\xe9" in text
    assert "split is wrong" in text
    assert b"headwise[models]" in done.stderr
