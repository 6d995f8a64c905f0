"""The benchmark command at tiny sizes. No time is asserted."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

ROOT = Path(__file__).parent.parent
TINY = "--shrink", "64", "--pairs", "1"


@pytest.fixture(autouse=True)
def importable_and_quick(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr("headwise.core.timing.SAMPLE_SECONDS", 1e-9)
    monkeypatch.setattr("benchmarks.timing.use_threads", lambda count: None)  # it would outlast us
    monkeypatch.setattr("benchmarks.chart.draw", lambda sections: {})  # has its own test


def run(folder, *arguments):
    from benchmarks.__main__ import app

    return CliRunner().invoke(app, [*TINY, "--out", str(folder), *arguments])


def saved(folder, section):
    results = json.loads((folder / "performance.json").read_text())
    assert results["format"] == 1
    return {(r["row"], r["variant"]): r for r in results["sections"][section]["records"]}


def page(folder):
    return (folder / "performance.md").read_text(encoding="utf-8")


def between_markers(text, name):
    return re.search(f"<!-- {name} -->(.*)<!-- /{name} -->", text, re.DOTALL)[1]


def timed(row, ratio, **more):
    times = {"lowest": ratio, "highest": ratio, "our_seconds": 1e-3, "their_seconds": ratio * 1e-3}
    return {"row": row, "variant": "", "inputs": "", "ratio": ratio, **times, **more}


def section(*records, **setting):
    from benchmarks import jobs, results

    return {"setting": results.setting(jobs.Plan()) | setting, "records": list(records)}


def test_every_kernel_row_agrees_with_sdpa_and_reaches_the_page(tmp_path):
    before = (ROOT / "docs/performance.md").read_bytes()
    result = run(tmp_path, "--only", "kernels,drop-in")
    assert result.exit_code == 0, result.output
    assert len(saved(tmp_path, "kernels")) == 14
    table = between_markers(page(tmp_path), "kernels")
    assert "| window |" in table
    assert re.findall(r"(\S+) †", table) == ["narrow-values", "train-dropout"]
    assert (ROOT / "docs/performance.md").read_bytes() == before


def test_a_neighbouring_size_is_compared_within_its_own_run(tmp_path):
    result = run(tmp_path, "--only", "neighbours", "--rows", "bert")
    assert result.exit_code == 0, result.output
    record = saved(tmp_path, "neighbours")["bert", ""]
    assert record["inputs"] == "8, 12, 7, 7, 64"
    change = record["ratio"] / record["own_ratio"] - 1
    assert f"{change:+.0%}" in result.stdout


def test_runs_are_merged_unless_their_settings_differ(tmp_path):
    run(tmp_path, "--only", "limits", "--rows", "long")
    run(tmp_path, "--only", "limits", "--only", "summarize", "--rows", "decode,gpt2")
    limits = {row: r["limit"] for (row, _), r in saved(tmp_path, "limits").items()}
    assert limits == {"long": "peak", "gpt2": "peak", "decode": "read"}
    run(tmp_path, "--only", "limits", "--rows", "bert", "--shrink", "128")
    assert list(saved(tmp_path, "limits")) == [("bert", "")]
    assert list(saved(tmp_path, "summarize")) == [("gpt2", "")]


@pytest.mark.parametrize(
    ("peer", "package"),
    [("ort", "onnxruntime"), ("ort-gqa", "onnxruntime"), ("openvino", "openvino")],
)
def test_a_peer_agrees_or_gives_its_reason(tmp_path, peer, package):
    from benchmarks import report

    result = run(tmp_path, "--only", "peers", "--peers", peer, "--rows", "window,decode,train")
    assert result.exit_code == 0, result.output
    records = saved(tmp_path, "peers")
    assert ("ratio" in records["window", peer]) == bool(find_spec(package))
    assert records["train", peer]["reason"] in report.section(
        {"peers": section(*records.values())}, "peers"
    )


def test_zentorch_gets_both_dtypes_or_gives_its_reason(tmp_path):
    result = run(tmp_path, "--only", "peers", "--peers", "zentorch", "--rows", "gpt2,gpt2-bf16")
    assert result.exit_code == 0, result.output
    records = saved(tmp_path, "peers")
    assert "bfloat16" in records["gpt2-bf16", "zentorch"]["inputs"]
    assert [("ratio" in r) != ("reason" in r) for r in records.values()] == [True, True]


def test_the_peaks_loop_does_the_operations_that_it_counts():
    from benchmarks import jobs, peak

    call, operations = peak.loop(jobs.Plan(shrink=64))
    results = call()
    assert results == pytest.approx(peak.SUMS * (1 + 2**-20) ** peak.STEPS, rel=1e-3)
    assert operations == 2 * results.size * peak.SUMS * peak.STEPS


def test_a_wrong_result_is_never_timed_and_loses_no_other_row(tmp_path, monkeypatch):
    run(tmp_path, "--only", "kernels", "--rows", "gpt2")
    monkeypatch.setattr("benchmarks.rows.Workload.mask", lambda self: None)
    result = run(tmp_path, "--only", "kernels", "--rows", "gpt2,audio")
    assert result.exit_code == 1 and "results differ" in result.output
    assert list(saved(tmp_path, "kernels")) == [("audio", "")]


@pytest.mark.parametrize("option", ["--only", "--rows", "--peers"])
def test_an_unknown_name_is_refused_before_anything_is_written(tmp_path, option):
    result = run(tmp_path, "--quick", option, "nonsense")
    assert result.exit_code == 2 and "nonsense" in result.output
    assert not list(tmp_path.iterdir())


def test_the_ratio_is_the_median_of_the_pairs():
    from benchmarks import timing

    record = timing.summarize_pairs([(1, 2), (10, 30), (4, 2)])
    assert (record["ratio"], record["lowest"], record["highest"]) == (2, 0.5, 3)
    with pytest.raises(timing.Disagreement):
        timing.check_agreement(torch.tensor([torch.nan]), torch.ones(1))


def test_only_visible_scores_count_as_operations():
    from benchmarks.rows import Row, Workload

    causal = Workload(Row("", 2, 3, 4, 4, 8, pattern="causal"))
    assert causal.operations() == 2 * 3 * (1 + 2 + 3 + 4) * 4 * 8


def test_losses_are_shown():
    from benchmarks import report

    ratios = {1: 0.5, 2: 0.9, 4: 1.2, 8: 0.8}
    sweep = section(*(timed("lengths", ratio, at=at) for at, ratio in ratios.items()))
    peers = section(timed("bert", 3, variant="flex"), timed("bert", 0.9, variant="ort"))
    text = report.page({"kernels": section(timed("bert", 0.75)), "peers": peers, "sweep": sweep})
    assert "| **0.75** | **0.90** `ort` |" in between_markers(text, "kernels")
    assert "lengths 1 to 2, 8 (no mask). The worst ratio is **0.50**" in between_markers(
        text, "sweep"
    )


def test_each_figure_is_attributed_to_its_own_cpu():
    from benchmarks import report

    text = report.page(
        {
            "kernels": section(timed("bert", 2), cpu="First"),
            "peers": section(timed("bert", 3, variant="flex"), cpu="Second"),
            "models": section(timed("minilm", 2, tokens=4), cpu="Third"),
        }
    )
    kernels, models = between_markers(text, "kernels"), between_markers(text, "models")
    assert "vs SDPA: First" in kernels and "vs other peers: Second" in kernels
    assert "| 4,000 tokens/s | 2,000 tokens/s |" in models
    assert "Third" in models and "First" not in models and "Third" not in kernels


def test_the_page_matches_the_saved_figures_and_every_section_prints(tmp_path):
    from benchmarks.sections import SECTIONS

    shutil.copy(ROOT / "docs/performance.json", tmp_path)
    result = run(tmp_path, "--redraw")
    assert result.exit_code == 0, result.output
    assert page(tmp_path) == page(ROOT / "docs")
    assert (tmp_path / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
    assert set(SECTIONS) <= {line.strip() for line in result.stdout.splitlines()}


def test_the_charts_name_their_rows(monkeypatch):
    pytest.importorskip("matplotlib")
    kernels = section(timed("bert", 0.75), timed("narrow-values", 4.0))
    sweep = section(timed("causal-lengths", 0.5, at=1), timed("causal-lengths", 2, at=64))
    from benchmarks import chart

    monkeypatch.undo()
    charts = chart.draw({"kernels": kernels, "sweep": sweep})
    assert all(text in charts["speed.svg"] for text in ("bert", "0.75", "narrow-values †", "4.00"))
    assert "causal" in charts["sweep.svg"]


def test_every_layer_row_agrees_with_its_peers(tmp_path):
    result = run(tmp_path, "--only", "layer")
    assert result.exit_code == 0, result.output
    records = saved(tmp_path, "layer")
    assert len([r for (_, peer), r in records.items() if peer == "torch" and "ratio" in r]) == 7
    assert ("ratio" in records["layer-small", "ort"]) == bool(find_spec("onnxruntime"))
    assert "| layer-decode |" in between_markers(page(tmp_path), "layer")
