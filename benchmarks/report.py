"""Results as Markdown tables, set between the markers of docs/performance.md."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from benchmarks import sweep
from benchmarks.jobs import FULL_PAIRS, Record
from benchmarks.kernels import PEERS
from benchmarks.processes import ROOT
from benchmarks.results import Sections
from benchmarks.rows import DENSE_ROWS, ROWS

PAGE = ROOT / "docs/performance.md"
SHAPE = "Batch, heads, n_q, n_k, size"
NEIGHBOUR_TOLERANCE = 0.1
UNFUSED_NOTE = "† Here SDPA leaves its fused kernel and builds the n x n matrix."

Records = list[Record]


def tables(sections: Sections) -> dict[str, str]:
    """The text for each marker. All but `machine` are named after their section."""
    writers: dict[str, Callable[[Records], str]] = {
        "kernels": _kernels,
        "avx2": lambda records: _kernels([r | {"target": 1.0} for r in records], "AVX2"),
        "peers": lambda records: _peers(records, _kernels_beside_peers(sections)),
        "limits": _limits,
        "neighbours": _neighbours,
        "16-bit": _speedups,
        "drop-in": _speedups,
        "models": lambda records: _speedups(records, "Work"),
        "long-prefill": lambda records: _speedups(records, "Work"),
        "summarize": _summarize,
        "threads": _threads,
        "schedule": _schedule,
        "sweep": _sweep,
        "startup": _costs,
        "memory": _costs,
        "seeing": _costs,
        "ring": _ring,
    }
    written = {"machine": _machines(sections) or "Not measured."}
    for name, write in writers.items():
        records = sections.get(name, {}).get("records")
        written[name] = write(sorted(records, key=_row_order)) if records else "Not measured."
    return written


def page(written: dict[str, str]) -> str:
    return re.sub(
        r"<!-- ([\w-]+) -->.*?<!-- /\1 -->",
        lambda m: (
            f"<!-- {m[1]} -->\n{written[m[1]]}\n<!-- /{m[1]} -->" if m[1] in written else m[0]
        ),
        PAGE.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def headline(record: Record) -> str:
    """A record's main figure, for the line that is printed as it is measured."""
    for key in "share", "value", "ratio", "balance":
        if key in record:
            return f"{record[key]:.2f} {record.get('unit', key)}"
    return str(record.get("reason", "done"))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _row_order(record: Record) -> int:
    return list(ROWS).index(record["row"]) if record["row"] in ROWS else len(ROWS)


def _by_row(records: Records) -> dict[str, Record]:
    return {record["row"]: record for record in records}


def _is_unfused(row: str) -> bool:
    return row in ROWS and ROWS[row].leaves_fused_sdpa


def _name(row: str) -> str:
    return f"{row} †" if _is_unfused(row) else row


def _time(seconds: float) -> str:
    unit, size = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    )
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def _ratio(record: Record) -> str:
    """A loss is bold."""
    return f"**{record['ratio']:.2f}**" if record["ratio"] < 1 else f"{record['ratio']:.2f}"


def _range(record: Record) -> str:
    return f"{record['lowest']:.2f} to {record['highest']:.2f}"


def _times(record: Record) -> tuple[str, str]:
    return _time(record["our_seconds"]), _time(record["their_seconds"])


def _verdict(target: str, met: bool) -> str:
    return f"{target}, {'met' if met else 'missed'}"


def _against_target(record: Record) -> str:
    target = record["target"]
    return _verdict(f"{target:g}", record["ratio"] >= target) if target else ""


def _kernels_beside_peers(sections: Sections) -> dict[str, Record]:
    """The kernel rows, if they were measured in the same setting as the peers."""
    comparable = sections.get("kernels", {}).get("setting") == sections["peers"]["setting"]
    return _by_row(sections["kernels"]["records"] if comparable else [])


def _machines(sections: Sections) -> str:
    measured: dict[str, list[str]] = {}
    for name, section in sections.items():
        s = section["setting"]
        versions = ", ".join(f"{package} {number}" for package, number in s["versions"].items())
        text = f"{s['cpu']}, {s['instruction_set']} kernels, threads: {s['threads']}; {versions}."
        if s["shrink"] != 1:
            text += f" **Lengths were divided by {s['shrink']}, so the targets do not apply.**"
        fewest = min((r.get("pairs", FULL_PAIRS) for r in section["records"]), default=FULL_PAIRS)
        if fewest < FULL_PAIRS:
            text += f" Pairs: only {fewest}."
        measured.setdefault(text, []).append(name)
    if len(measured) == 1:
        return next(iter(measured))
    return "\n".join(f"- {', '.join(names)}: {text}" for text, names in measured.items())


def _speedups(records: Records, inputs: str = SHAPE, target: str = "Target") -> str:
    return _table(
        ["Row", inputs, "headwise", "SDPA", "Ratio", "Range", target],
        [
            [_name(r["row"]), r["inputs"], *_times(r), _ratio(r), _range(r), _against_target(r)]
            for r in records
        ],
    )


def _kernels(records: Records, targets_for: str = "AVX-512") -> str:
    fused, unfused = ([r for r in records if _is_unfused(r["row"]) == side] for side in (0, 1))
    target = f"Target with {targets_for}"
    parts = [_speedups(fused, target=target)] if fused else []
    dense = [r["ratio"] for r in records if r["row"] in DENSE_ROWS]
    if len(dense) == len(DENSE_ROWS):
        parts.append(
            f"The geometric mean of the five dense rows, `{DENSE_ROWS[0]}` to `{DENSE_ROWS[-1]}`, "
            f"is {statistics.geometric_mean(dense):.2f}."
            + (" Its target is 1.15." if targets_for == "AVX2" else "")
        )
    if unfused:
        parts += [UNFUSED_NOTE, _speedups(unfused, target=target)]
    return "\n\n".join(parts)


def _peers(records: Records, kernels: dict[str, Record]) -> str:
    found = {(r["row"], r["variant"]): r for r in records}
    found |= {(row, "sdpa"): record for row, record in kernels.items()}
    reasons = list(dict.fromkeys(r["reason"] for r in records if "reason" in r))

    def cell(record: Record | None) -> str:
        if record is None:
            return "not measured"
        return f"({reasons.index(record['reason']) + 1})" if "reason" in record else _ratio(record)

    columns = ["sdpa", *PEERS]
    lines = [
        [_name(row), *(cell(found.get((row, x))) for x in columns)] for row in _by_row(records)
    ]
    notes = "; ".join(f"({number}) {reason}" for number, reason in enumerate(reasons, 1))
    return _table(["Row", *columns], lines) + (f"\n\nNot run: {notes}." if notes else "")


def _limits(records: Records) -> str:
    def line(r: Record) -> list[str]:
        unit = "GB/s" if r["limit"] == "read" else "GFLOP/s"
        rates = [f"{r[key] / 1e9:.1f} {unit}" for key in ("our_rate", "limit_rate")]
        target = _verdict(f"{r['target']:.0%}", r["share"] >= r["target"]) if r["target"] else ""
        return [r["row"], r["limit"], *rates, f"{r['share']:.0%}", target]

    return _table(["Row", "Limit", "headwise", "The limit", "Share", "Target"], map(line, records))


def _neighbours(records: Records) -> str:
    def line(r: Record) -> list[str]:
        change = r["ratio"] / r["own_ratio"] - 1
        verdict = _verdict(f"{change:+.0%}", abs(change) <= NEIGHBOUR_TOLERANCE)
        return [_name(r["row"]), r["inputs"], _ratio(r), _ratio({"ratio": r["own_ratio"]}), verdict]

    change = f"Change (target: within {NEIGHBOUR_TOLERANCE:.0%})"
    return _table(["Row", SHAPE, "Ratio", "At the row's own size", change], map(line, records))


def _summarize(records: Records) -> str:
    def line(r: Record) -> list[str]:
        verdict = _verdict(f"at most {r['target']:g}", r["ratio"] <= r["target"])
        return [r["row"], r["inputs"], *_times(r), f"{r['ratio']:.2f}", verdict]

    return _table(["Row", SHAPE, "attention", "summarize", "Cost", "Target"], map(line, records))


def _threads(records: Records) -> str:
    lines = [[r["row"], *_times(r), _ratio(r), _range(r)] for r in records]
    return _table(["Row", "Two threads", "One thread", "Ratio", "Range"], lines)


def _schedule(records: Records) -> str:
    lines = [[r["row"], r["cores"], r["jobs"], f"{r['balance']:.0%}"] for r in records]
    return _table(["Row", "Cores (simulated)", "Jobs", "Balance (simulated)"], lines)


def _costs(records: Records) -> str:
    def line(r: Record) -> list[str]:
        most, measured = r.get("at_most"), f"{r['value']:.3g} {r['unit']}"
        verdict = "" if most is None else _verdict(f"at most {most:g}", r["value"] <= most)
        return [r["inputs"], measured, verdict]

    files = [
        {"inputs": "The explorer's file", "value": r["megabytes"], "unit": "MB"}
        | {"at_most": r["megabytes_at_most"]}
        for r in records
        if "megabytes" in r
    ]
    return _table(["What", "Measured", "Target"], map(line, records + files))


def _ring(records: Records) -> str:
    speeds = [
        [r["inputs"], *_times(r), _ratio(r), _range(r), _against_target(r)]
        for r in records
        if "ratio" in r
    ]
    peaks = [[r["ranks"], r["inputs"], f"{r['value']:.1f} MiB"] for r in records if "ranks" in r]
    both = (
        ([SHAPE, "Two ranks of one thread", "One of one", "Ratio", "Range", "Target"], speeds),
        (["Ranks", SHAPE, "Peak memory of a rank, inputs included"], sorted(peaks)),
    )
    return "\n\n".join(_table(header, lines) for header, lines in both if lines)


def _sweep(records: Records) -> str:
    parts, losses = [], []
    for name, title in sweep.TITLES.items():
        points = sorted((r for r in records if r["row"] == name), key=lambda r: r["at"])
        if points:
            lines = [[f"{r['at']:,}", *_times(r), _ratio(r)] for r in points]
            table = _table([title, "headwise", "SDPA", "Ratio"], lines)
            parts.append(f"<details><summary>{title}</summary>\n\n{table}\n\n</details>")
        runs = groupby(points, lambda r: r["ratio"] < 1)
        losses += [f"- {title}: {_region(list(run))}." for lost, run in runs if lost]
    if not losses:
        return "\n\n".join(["SDPA was faster at no point of the sweep.", *parts])
    return "\n\n".join(["SDPA was faster in these regions:", "\n".join(losses), *parts])


def _region(points: Records) -> str:
    ends = " to ".join(dict.fromkeys(f"{r['at']:,}" for r in (points[0], points[-1])))
    worst = min(points, key=lambda r: r["ratio"])
    ours, theirs = _times(worst)
    return f"{ends} (at worst {worst['ratio']:.2f}: {ours} against {theirs})"
