"""The explorer's page, and how the weights are made to fit into it."""

from typing import Any, NamedTuple

import numpy as np

from headwise.viewer import page

# Bytes. A notebook stores its outputs, so it gets less.
FILE_SIZE = 24_000_000
NOTEBOOK_SIZE = 8_500_000

_SCRIPTS = (
    *("redraw", "data", "labels", "weights", "server", "shown", "effects", "measures"),  # numbers
    *("view", "pooled", "state", "address"),  # what the user has chosen
    *("navigation", "overview", "head", "plot", "map", "picture", "tokens", "search", "reading"),
    *("csv", "figures"),  # what can be saved
    "main",
)
_GRIDS = 256, 128, 64, 32, 16, 8, 4, 2, 1
_SHARE_FOR_MAPS = 0.4  # the rest of a pooled layer's room goes to each query's strongest keys
_MOST_TOP_KEYS = 16
_TOP_STEPS = 200  # a strongest key's weight is a byte, in halves of a percent


class Plan(NamedTuple):
    """What the page keeps of a layer: every weight if `dense` names a dtype, or else a summary."""

    dense: str | None = None
    grid: tuple[int, int] = (1, 1)
    top_k: int = 0


def render(data: dict[str, Any], live: str = "") -> str:
    """`live` names the run of the server that sends the page. A saved page has none."""
    title = f"Heads of {data['model']}"
    data = {**data, "live": live, "topSteps": _TOP_STEPS}
    return page.render(title, "explorer", _SCRIPTS, data, live=bool(live))


def plan(shapes: list[tuple[int, ...]], size: int) -> list[Plan]:
    """Share `size` bytes of page among layers of (heads, n_q, n_k). Small ones pass on the rest."""
    room = max(size, 0) * 3 // 4  # base64
    plans = [Plan()] * len(shapes)
    order = sorted(range(len(shapes)), key=lambda i: np.prod(shapes[i], dtype=float))
    for done, i in enumerate(order):
        share = room // (len(shapes) - done)
        same = [plans[j] for j in order[:done] if shapes[j] == shapes[i]]  # one plan per shape
        plans[i] = same[0] if same else _fit(shapes[i], share)
        room -= _bytes(shapes[i], plans[i])
    return plans


def encode(weights: np.ndarray, hidden: np.ndarray, dtype: str) -> np.ndarray:
    """Square roots as integers, which keeps small weights. 0 is hidden; the largest, NaN."""
    largest = np.iinfo(dtype).max
    codes = 1 + np.rint(np.sqrt(weights.clip(0, 1)) * (largest - 2))
    return np.where(hidden, 0, np.nan_to_num(codes, nan=largest)).astype(dtype)


def encode_top(keys: np.ndarray, weights: np.ndarray, n_k: int) -> dict[str, np.ndarray]:
    """Keys count from 1 here, so that 0 is an unused slot."""
    steps = np.rint(np.nan_to_num(weights) * _TOP_STEPS)
    return {"keys": (keys + 1).astype(np.min_scalar_type(n_k)), "weights": steps.astype(np.uint8)}


def _fit(shape: tuple[int, ...], room: int) -> Plan:
    _, n_q, n_k = shape
    for dense in "uint16", "uint8":
        if _bytes(shape, Plan(dense)) <= room:
            return Plan(dense)
    for side in _GRIDS:
        maps = Plan(grid=(min(side, n_q), min(side, n_k)))
        if _bytes(shape, maps) <= room * _SHARE_FOR_MAPS:
            break
    per_key = _bytes(shape, maps._replace(top_k=1)) - _bytes(shape, maps)
    top_k = max(room - _bytes(shape, maps), 0) // per_key
    return maps._replace(top_k=min(top_k, _MOST_TOP_KEYS, n_k))


def _bytes(shape: tuple[int, ...], plan: Plan) -> int:
    heads, n_q, n_k = shape
    if plan.dense:
        return heads * n_q * n_k * np.dtype(plan.dense).itemsize
    top = n_q * plan.top_k * (np.min_scalar_type(n_k).itemsize + 1)
    return heads * (2 * plan.grid[0] * plan.grid[1] + top)
