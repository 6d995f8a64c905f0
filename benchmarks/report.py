"""Results as Markdown: the marked blocks of docs/performance.md, and a table for each section."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

from benchmarks import sweep
from benchmarks.jobs import FULL_PAIRS, Record
from benchmarks.kernels import PEERS
from benchmarks.layer import RUNTIMES
from benchmarks.processes import ROOT
from benchmarks.results import Sections, machine
from benchmarks.rows import DENSE_ROWS, ROWS

PAGE, README = ROOT / "docs/performance.md", ROOT / "README.md"
SHAPE = "Batch, heads, n_q, n_k, head size"
_HEADLINES = {  # the README's rows: their sections and names
    "MiniLM, one query": ("encoders", "minilm-query"),
    "MiniLM, a padded batch, with `unpad=True`": ("encoders", "minilm-sorted"),
    "BERT-base, one document of 400 tokens": ("encoders", "bert-document"),
    "`SentenceTransformer.encode`": ("other-encoders", "encode"),
    "SmolLM2-135M, `generate` in float32": ("decoders", "smollm2-float32"),
    "MiniLM, a training step with dropout": ("models", "minilm-training"),
    "Attention alone, causal, 4,096 tokens": ("kernels", "long"),
    "Attention alone, with a sliding window": ("kernels", "window"),
}
_PEER_NAMES = {  # the others are operators of ONNX Runtime
    "openvino": "OpenVINO",
    "llama.cpp": "llama.cpp",
    "flex": "FlexAttention",
    "zentorch": "zentorch",
    "folded-sdpa": "folded SDPA",
}

Records = list[Record]


def page(sections: Sections) -> str:
    """The page with its blocks rewritten. Each block names the machines of its own figures."""

    def block(write: Callable[..., str], labels: dict[str, str]) -> str:
        """`write` gets each section's records. The labels name the sections in the caption."""
        records = [_records(sections, name) for name in labels]
        if not any(records):
            return "Not measured."
        return f"{write(*records)}\n\n{_caption(sections, labels)}"

    blocks = {
        "kernels": block(
            _kernels, {"kernels": "vs SDPA", "avx2": "Both at AVX2", "peers": "vs other peers"}
        ),
        "layer": block(_layer, {"layer": ""}),
        "sweep": block(_sweep_losses, {"sweep": ""}),
        "models": block(_models, {"long-prefill": "Time to first token", "models": "The rest"}),
        "encoders": block(_encoders, {"encoders": ""}),
        "other_encoders": block(_against_peers, {"other-encoders": ""}),
        "decoders": block(_decoders, {"decoders": ""}),
        "generate": block(_against_peers, {"generate": ""}),
        "paged": block(_paged, {"paged": ""}),
        "costs": block(_costs, {"startup": "Start-up", "memory": "Peak memory"}),
        "seeing": block(_seeing, {"summarize": "Times against attention", "seeing": "The rest"}),
        "variants": block(_variants, {"variants": ""}),
        "ring": block(_ring, {"ring": ""}),
        "bandwidth": block(_bandwidth, {"limits": ""}),
        "versions": _versions(sections),
    }
    return _rewritten(PAGE, blocks)


def readme(sections: Sections) -> str:
    def line(work: str, name: str, row: str) -> list[str]:
        found = _records(sections, name) + (_records(sections, "peers") * (name == "kernels"))
        found = [r for r in found if r["row"] == row and "ratio" in r and "share" not in r]
        own = [r for r in found if r["variant"] in ("", "torch")]
        best = min((r for r in found if r not in own), key=lambda r: r["ratio"], default=None)
        other = best and f"{_ratio(best)} ({_PEER_NAMES.get(best['variant'], 'ONNX Runtime')})"
        return [work, _ratio(own[0]), other or ""] if own else []

    lines = filter(None, [line(work, *place) for work, place in _HEADLINES.items()])
    table = _table(["Work", "Against PyTorch", "Against the best other runtime"], lines)
    labels = {name: f"`{name}`" for name, _ in [*_HEADLINES.values(), ("peers", "")]}
    return _rewritten(README, {"headline": f"{table}\n\n{_caption(sections, labels)}"})


def _rewritten(path: Path, blocks: dict[str, str]) -> str:
    return re.sub(
        r"<!-- (\w+) -->.*?<!-- /\1 -->",
        lambda m: f"<!-- {m[1]} -->\n{blocks[m[1]]}\n<!-- /{m[1]} -->",
        path.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def section(sections: Sections, name: str) -> str:
    """One section in full, for the terminal."""
    writers: dict[str, Callable[[Records], str]] = {
        "peers": _peers,
        "layer": _layer,
        "limits": _limits,
        "neighbours": _neighbours,
        "threads": partial(_speedups, sides=("Two threads", "One thread")),
        "summarize": partial(_speedups, sides=("attention", "summarize")),
        "ring": _ring,
        "variants": _variants,
        "encoders": _encoders,
        "decoders": _decoders,
        **dict.fromkeys(("other-encoders", "generate"), _against_peers),
        **dict.fromkeys(("models", "long-prefill"), _models),
        "paged": _paged,
        **dict.fromkeys(("startup", "memory", "seeing"), _costs),
    }
    if not (records := _records(sections, name)):
        return "Not measured."
    return f"{writers.get(name, _speedups)(records)}\n\n{_caption(sections, {name: ''})}"


def headline(record: Record) -> str:
    """A record's main figure, for the line that is printed as it is measured."""
    for key in "share", "value", "ratio":
        if key in record:
            return f"{record[key]:.2f} {record.get('unit', key)}"
    return str(record["reason"])


def _records(sections: Sections, name: str) -> Records:
    order = {row: place for place, row in enumerate(ROWS)}
    records = sections.get(name, {}).get("records", [])
    return sorted(records, key=lambda r: order.get(r["row"], len(order)))


def _caption(sections: Sections, labels: dict[str, str]) -> str:
    measured: dict[str, list[str]] = {}
    for name, label in labels.items():
        if records := _records(sections, name):
            setting = sections[name]["setting"]
            text = machine(setting)
            if setting["shrink"] != 1:
                text += f", lengths divided by {setting['shrink']}"
            if (fewest := min(r.get("pairs", FULL_PAIRS) for r in records)) < FULL_PAIRS:
                text += f", pairs: only {fewest}"
            measured.setdefault(text, []).append(label)
    if len(measured) == 1:
        return f"*{next(iter(measured))}.*"
    parts = (f"{', '.join(names)}: {text}." for text, names in measured.items())
    return f"*{' '.join(parts)}*"


def _versions(sections: Sections) -> str:
    measured: dict[str, list[str]] = {}
    for name, found in sections.items():
        versions = ", ".join(map(" ".join, found["setting"]["versions"].items()))
        measured.setdefault(versions, []).append(f"`{name}`")
    if len(measured) == 1:
        return f"Versions: {next(iter(measured))}."
    return "\n".join(f"- {', '.join(names)}: {text}." for text, names in measured.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _time(seconds: float) -> str:
    unit, size = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def _times(record: Record) -> tuple[str, str]:
    return _time(record["our_seconds"]), _time(record["their_seconds"])


def _ratio(record: Record) -> str:
    """A loss is bold."""
    return f"**{record['ratio']:.2f}**" if record["ratio"] < 1 else f"{record['ratio']:.2f}"


def _range(record: Record) -> str:
    return f"{record['lowest']:.2f} to {record['highest']:.2f}"


def _speedups(records: Records, sides: tuple[str, str] = ("headwise", "SDPA")) -> str:
    lines = [[r["row"], r["inputs"], *_times(r), _ratio(r), _range(r)] for r in records]
    return _table(["Row", SHAPE, *sides, "Ratio", "Range"], lines)


def _paged(records: Records) -> str:
    lines = [[r["inputs"], *_times(r), _ratio(r)] for r in records]
    return _table(["Work", "Paged", "Contiguous", "Ratio"], lines)


def _kernels(kernels: Records, avx2: Records, peers: Records) -> str:
    def line(row: str, inputs: str) -> list[str]:
        own, narrow, others = (
            [r for r in records if r["row"] == row and "ratio" in r]
            for records in (kernels, avx2, peers)
        )
        best = min(others, key=lambda r: r["ratio"], default=None)
        return [
            row + " †" * ROWS[row].leaves_fused_sdpa,
            inputs,
            *([_time(own[0]["our_seconds"]), _ratio(own[0])] if own else ["", ""]),
            *[_ratio(narrow[0]) if narrow else ""] * bool(avx2),
            f"{_ratio(best)} `{best['variant']}`" if best else "",
        ]

    def dense_mean(records: Records) -> str:
        dense = [r["ratio"] for r in records if r["row"] in DENSE_ROWS]
        return f"{statistics.geometric_mean(dense):.2f}" if len(dense) == len(DENSE_ROWS) else ""

    shapes = {r["row"]: r["inputs"] for r in peers + avx2 + kernels}
    lines = [line(row, shapes[row]) for row in ROWS if row in shapes]
    if any(means := [dense_mean(kernels), *[dense_mean(avx2)] * bool(avx2)]):
        lines.append(["Geometric mean", f"{DENSE_ROWS[0]} to {DENSE_ROWS[-1]}", "", *means, ""])
    against = "vs SDPA", *["vs SDPA, both at AVX2"] * bool(avx2), "vs the best other peer"
    return _table(["Row", SHAPE, "headwise", *against], lines)


def _layer(records: Records) -> str:
    found = {(r["row"], r["variant"]): r for r in records if "ratio" in r}
    shapes = {r["row"]: r["inputs"] for r in records}

    def line(row: str) -> list[str]:
        own, peak = found.get((row, "torch")), found.get((row, "peak"))
        ratios = (_ratio(found[row, x]) if (row, x) in found else "" for x in ("torch", *RUNTIMES))
        time, share = own and _time(own["our_seconds"]), peak and f"{peak['share']:.0%}"
        return [row, shapes[row], time or "", *ratios, share or ""]

    against = "vs torch", "vs ONNX Runtime", "vs OpenVINO"
    header = ["Row", "Batch, tokens, d_model, heads", "headwise", *against, "Share of the peak"]
    return _table(header, map(line, shapes)) + _means(found, shapes)


def _means(found: dict[tuple[str, str], Record], rows: Iterable[str]) -> str:
    """Over the rows that both runtimes ran."""
    both = [row for row in rows if all((row, peer) in found for peer in ("torch", *RUNTIMES))]
    if not both:
        return ""
    over_torch = statistics.geometric_mean(found[row, "torch"]["ratio"] for row in both)
    mean = statistics.geometric_mean(min(found[row, x]["ratio"] for x in RUNTIMES) for row in both)
    return (
        f"\n\nThe geometric mean is {mean:.2f} against the faster runtime on each row, and "
        f"{over_torch:.2f} against torch on those rows."
    )


def _encoders(records: Records) -> str:
    found = {(r["row"], r["variant"]): r for r in records if "ratio" in r}
    works = {r["row"]: r["inputs"] for r in records}

    def line(row: str) -> list[str]:
        ratios = (_ratio(found[row, x]) if (row, x) in found else "" for x in ("torch", *RUNTIMES))
        own = found.get((row, "torch"))
        return [works[row], _time(own["our_seconds"]) if own else "", *ratios]

    header = ["Work", "headwise", "vs torch", "vs ONNX Runtime", "vs OpenVINO"]
    return _table(header, map(line, works)) + _means(found, works)


def _decoders(records: Records) -> str:
    found = {(r["row"], r["variant"]): r for r in records if "ratio" in r}
    works = {r["row"]: r["inputs"] for r in records}

    def line(row: str) -> list[str]:
        own, read, peer = (found.get((row, x)) for x in ("torch", "read", "llama.cpp"))
        share = read and f"{read['share']:.0%} of {read['limit_rate'] / 1e9:.0f} GB/s"
        peers = [x and f"{_rates(x)[1]} ({_ratio(x)})" for x in (own, peer)]
        return [works[row], *[cell or "" for cell in (own and _rates(own)[0], share, *peers)]]

    header = ["Work", "headwise", "Share of a plain read", "torch (ratio)", "llama.cpp (ratio)"]
    return _table(header, map(line, works))


def _against_peers(records: Records) -> str:
    measured = [r for r in records if "ratio" in r]
    lines = [[r["inputs"], r["peer"], *_rates(r), _ratio(r)] for r in measured]
    return _table(["Work", "Peer", "headwise", "The peer", "Ratio"], lines)


def _rates(record: Record) -> Sequence[str]:
    """Ours and theirs: tokens a second if the record counts tokens, or else the times."""
    if "tokens" not in record:
        return _times(record)
    rates = (record["tokens"] / record[side] for side in ("our_seconds", "their_seconds"))
    return [f"{float(f'{rate:.3g}'):,g} tokens/s" for rate in rates]


def _sweep_losses(records: Records) -> str:
    def span(points: Records) -> str:
        return " to ".join(dict.fromkeys(f"{r['at']:,}" for r in (points[0], points[-1])))

    losses = []
    for name, (axis, label) in sweep.SERIES.items():
        points = sorted((r for r in records if r["row"] == name), key=lambda r: r["at"])
        runs = groupby(points, lambda r: r["ratio"] < 1)
        if spans := [span(list(run)) for lost, run in runs if lost]:
            losses.append(f"{axis.lower()}s {', '.join(spans)} ({label})")
    if not losses:
        return "SDPA is faster at no point."
    worst = min(records, key=lambda r: r["ratio"])
    ours, theirs = _times(worst)
    return (
        f"SDPA is faster at {' and at '.join(losses)}. "
        f"The worst ratio is {_ratio(worst)}: {ours} against {theirs}."
    )


def _models(*sections: Records) -> str:
    lines = [[r["row"], r["inputs"], *_rates(r), _ratio(r)] for part in sections for r in part]
    return _table(["Row", "Work", "headwise", "Without headwise", "Ratio"], lines)


def _costs(*sections: Records) -> str:
    def line(r: Record) -> list[str]:
        file = f", for a file of {r['megabytes']:.3g} MB" if "megabytes" in r else ""
        return [r["inputs"], f"{r['value']:.3g} {r['unit']}{file}"]

    return _table(["What", "Measured"], [line(r) for records in sections for r in records])


def _variants(records: Records) -> str:
    paired = [r for r in records if "peer" in r]
    others = [r for r in records if "peer" not in r]
    tables = [_against_peers(paired)] if paired else []
    return "\n\n".join(tables + ([_costs(others)] if others else []))


def _seeing(summarize: Records, seeing: Records) -> str:
    unit = {"unit": "times attention's time"}
    times = [
        unit | {"inputs": f"summarize on `{r['row']}`", "value": r["ratio"]} for r in summarize
    ]
    return _costs(times, seeing)


def _ring(records: Records) -> str:
    def line(r: Record) -> list[str]:
        if "ranks" in r:
            what = f"Peak memory per rank, world size {r['ranks']}"
            return [what, r["inputs"], f"{r['value']:.1f} MiB"]
        ours, theirs = _times(r)
        speed = f"{_ratio(r)} times as fast: {ours} against {theirs}"
        return ["Two ranks against one, a thread each", r["inputs"], speed]

    ordered = sorted(records, key=lambda r: r.get("ranks", 0))
    return _table(["What", SHAPE, "Measured"], map(line, ordered))


def _bandwidth(limits: Records) -> str:
    shares = [f"{r['share']:.0%} on `{r['row']}`" for r in limits if r["limit"] == "read"]
    return (
        "Decoding is memory-bound. Of the bandwidth of a plain read of the KV cache, it reaches "
        f"{' and '.join(shares) or 'not measured'}."
    )


def _peers(records: Records) -> str:
    reasons = dict.fromkeys(r["reason"] for r in records if "reason" in r)
    marks = {reason: f"({number})" for number, reason in enumerate(reasons, 1)}
    cells = {(r["row"], r["variant"]): marks.get(r.get("reason")) or _ratio(r) for r in records}
    rows = dict.fromkeys(row for row, _ in cells)
    lines = [[row, *(cells.get((row, peer), "") for peer in PEERS)] for row in rows]
    notes = "; ".join(f"{mark} {reason}" for reason, mark in marks.items())
    return _table(["Row", *PEERS], lines) + (f"\n\nNot run: {notes}." if notes else "")


def _limits(records: Records) -> str:
    def line(r: Record) -> list[str]:
        unit = "GB/s" if r["limit"] == "read" else "GFLOP/s"
        rates = [f"{r[key] / 1e9:.1f} {unit}" for key in ("our_rate", "limit_rate")]
        return [r["row"], r["limit"], *rates, f"{r['share']:.0%}"]

    return _table(["Row", "Limit", "headwise", "Its rate", "Share"], map(line, records))


def _neighbours(records: Records) -> str:
    def line(r: Record) -> list[str]:
        change = r["ratio"] / r["own_ratio"] - 1
        return [r["row"], r["inputs"], _ratio(r), f"{r['own_ratio']:.2f}", f"{change:+.0%}"]

    return _table(["Row", SHAPE, "Ratio", "At the row's own size", "Change"], map(line, records))
