"""The explain page, which draws each step of a trace and knows what made each number."""

from typing import Any

from headwise.viewer import page

_SCRIPTS = (
    *("data", "state", "sources"),  # the numbers, and what the user has chosen
    *("layout", "axes", "matrix", "reshaped", "rotation", "readout", "stage"),
    "answers",
    "main",
)


def render(data: dict[str, Any]) -> str:
    return page.render(data["title"], "explain", _SCRIPTS, data)
