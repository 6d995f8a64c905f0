"""The charts, as SVG. The same results give the same bytes."""

import io
from typing import Any

import numpy as np

from benchmarks.jobs import Record
from benchmarks.results import Sections, machine
from benchmarks.rows import ROWS
from benchmarks.sweep import PANELS, SERIES

WIN, SECOND, UNFUSED, LOSS, INK = "#2a6fb0", "#3d9970", "#9db8d2", "#c4572f", "#24292f"
STYLE: Any = {"svg.hashsalt": "headwise", "font.size": 10, "text.color": INK}
TITLE = "Speedup over PyTorch's SDPA on the CPU"


def draw(sections: Sections) -> dict[str, str]:
    """By file name, each chart whose section has been measured."""
    charts = ("speed.svg", "kernels", _kernels), ("sweep.svg", "sweep", _sweep)
    return {
        file: _svg(plot, sections[name])
        for file, name, plot in charts
        if sections.get(name, {}).get("records")
    }


def _svg(plot: Any, section: dict[str, Any]) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    setting, svg = section["setting"], io.StringIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(layout="constrained")
        note = plot(figure, section["records"])
        figure.suptitle(TITLE, weight="bold")
        source = f"{machine(setting)}, torch {setting['versions']['torch']}"
        figure.supxlabel(f"{source}. {note}", fontsize=8)
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _kernels(figure: Any, records: list[Record]) -> str:
    """A bar for each row. Returns the footnote."""
    ratios = {record["row"]: record["ratio"] for record in records}
    rows = [row for row in ROWS.values() if row.name in ratios]
    values = [ratios[row.name] for row in rows]
    places = [i + 0.7 * row.leaves_fused_sdpa for i, row in enumerate(rows)]
    colours = [
        LOSS if value < 1 else UNFUSED if row.leaves_fused_sdpa else WIN
        for row, value in zip(rows, values, strict=True)
    ]
    figure.set_size_inches(7.5, 1.5 + 0.26 * len(rows))
    axes = figure.subplots()
    bars = axes.barh(places, values, color=colours, height=0.72)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.6}
    axes.bar_label(bars, fmt="%.2f", padding=4, bbox=backing)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle="--")
    axes.set_yticks(places, [row.name + " †" * row.leaves_fused_sdpa for row in rows])
    axes.set_xticks([1], ["SDPA"])
    axes.set_xlim(0, 1.1 * max([1, *values]))
    axes.margins(y=0.02)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return "† SDPA uses its math backend."


def _sweep(figure: Any, records: list[Record]) -> str:
    """A panel for each swept size. Returns the footnote."""
    figure.set_size_inches(9.5, 3.6)
    panels = figure.subplots(1, len(PANELS), sharey=True, width_ratios=(3, 2, 2))
    for axes, (axis, fixed) in zip(panels, PANELS.items(), strict=True):
        axes.set_xscale("log", base=2)
        series = [(name, label) for name, (along, label) in SERIES.items() if along == axis]
        for (name, label), colour in zip(series, (WIN, SECOND), strict=False):
            points = sorted((r["at"], r["ratio"]) for r in records if r["row"] == name)
            x, y = np.reshape(points, (-1, 2)).T
            axes.plot(x, y, ".-", color=colour, label=label)
            axes.plot(x[y < 1], y[y < 1], "o", color=LOSS, markersize=4)
        axes.axhline(1, color=INK, linewidth=0.8, linestyle="--")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.tick_params(labelsize=8)
        axes.set_xlabel(axis)
        axes.set_title(fixed, fontsize=9)
        axes.legend(frameon=False, fontsize=8, loc="upper right")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylim(0, 1.25 * max(r["ratio"] for r in records))
    panels[0].set_ylabel("SDPA's time / headwise's")
    return "Below the dashed line, SDPA is faster."
