"""The chart for the README: each kernel row's speed against SDPA's."""

import io
from typing import Any

from benchmarks.rows import ROWS

WIN, UNFUSED, LOSS, INK = "#2a6fb0", "#9db8d2", "#c4572f", "#24292f"
STYLE: Any = {"svg.hashsalt": "headwise", "font.size": 10, "text.color": INK}


def draw(section: dict[str, Any]) -> str:
    """An SVG, the same bytes for the same results."""
    import matplotlib
    from matplotlib.figure import Figure

    ratios = {record["row"]: record["ratio"] for record in section["records"]}
    rows = [row for row in ROWS.values() if row.name in ratios]
    values = [ratios[row.name] for row in rows]
    places = [i + 0.7 * row.leaves_fused_sdpa for i, row in enumerate(rows)]
    colours = [
        LOSS if value < 1 else UNFUSED if row.leaves_fused_sdpa else WIN
        for row, value in zip(rows, values, strict=True)
    ]
    setting, svg = section["setting"], io.StringIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7.5, 1.5 + 0.26 * len(rows)), layout="constrained")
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
        axes.set_title("Times as fast as PyTorch's SDPA on the CPU", loc="left", weight="bold")
        axes.set_xlabel(
            f"{setting['cpu']}, {setting['instruction_set']}, {setting['threads']} threads, "
            f"torch {setting['versions']['torch']}\n† SDPA leaves its fused kernel here",
            loc="left",
            fontsize=8,
        )
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
