"""How often each node of a function's graph must be computed for a tile."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from headwise.core.arrays import unexpanded
from headwise.core.expression.graph import INDICES, Graph, Traced, parse

FIXED = "fixed"  # once: it depends on neither the key nor the score
DIAGONAL = "diagonal"  # once for each value of q_idx - kv_idx
EACH_KEY = "each key"

_ORDERINGS = "lt", "le"
_LARGEST_INDEX = 2**33  # a position is an index plus an offset
_MAX_SEARCHED = 2**12  # elements of a captured tensor, for its largest


class _Facts(NamedTuple):
    inputs: frozenset[str]
    slope: int | None  # what it grows by when q_idx and kv_idx both grow by 1, if that is fixed


def frequencies(graph: Graph, may_wrap: bool) -> list[str]:
    return [
        FIXED if inputs <= {"q_idx"} else DIAGONAL if slope == 0 else EACH_KEY
        for inputs, slope in _facts(graph, may_wrap)
    ]


def may_wrap(function: Traced) -> bool:
    """Whether a side of a comparison such as `kv_idx <= q_idx + reach` might pass int64's range.

    Unless it does, the comparison has one result along each diagonal.
    """
    sides = _sloping_sides(function.text)
    if not sides:
        return False
    bounds: list[float] = []
    for node in function.graph[: max(sides) + 1]:
        args = [bounds[i] for i in node.args]
        if node.dtype != "int64":
            bounds.append(1 if node.dtype == "bool" else math.inf)
        elif node.op in ("number", "load"):
            bounds.append(_largest(function.captured[int(node.detail)]))
        elif node.op in ("add", "sub"):
            bounds.append(sum(args))
        elif node.op == "mul":
            bounds.append(max(args[0], 1.0) * max(args[1], 1.0))
        elif node.op in ("cast", "neg", "abs", "minimum", "maximum", "where", "quotient"):
            bounds.append(max(args))
        else:
            bounds.append(_LARGEST_INDEX if node.op in INDICES else math.inf)
    return any(bounds[side] > 2**62 for side in sides)


@lru_cache(maxsize=256)
def _sloping_sides(text: str) -> list[int]:
    graph = parse(text)
    facts = _facts(graph, may_wrap=False)
    orderings = [
        node for i, node in enumerate(graph) if node.op in _ORDERINGS and facts[i].slope == 0
    ]
    return [side for node in orderings for side in node.args if facts[side].slope]


def _largest(x: Any) -> float:
    """A bound on the size of a captured number, or of a tensor's elements."""
    if not hasattr(x, "shape"):
        return abs(x)
    if x.itemsize < 8:
        return 2**32
    x = unexpanded(x.to_dense())
    if x.numel() > _MAX_SEARCHED:
        return math.inf
    return x.double().abs().max().item() if x.numel() else 0


def _facts(graph: Graph, may_wrap: bool) -> list[_Facts]:
    facts: list[_Facts] = []
    for node in graph:
        args = [facts[i] for i in node.args]
        if node.op in ("q_idx", "kv_idx"):
            facts.append(_Facts(frozenset([node.op]), 1))
        elif node.op in ("score", "seed"):
            facts.append(_Facts(frozenset(["score"]), None))
        else:
            inputs = frozenset().union(*(x.inputs for x in args))
            facts.append(_Facts(inputs, _slope(node.op, [x.slope for x in args], may_wrap)))
    return facts


def _slope(op: str, given: list[int | None], may_wrap: bool) -> int | None:
    """Only integers have a slope other than 0, since a cast of one has none."""
    slopes = [slope for slope in given if slope is not None]
    if len(slopes) < len(given):
        return None
    if op == "add":
        return slopes[0] + slopes[1]
    if op == "neg":
        return -slopes[0]
    if op == "sub":
        return slopes[0] - slopes[1]
    is_comparison = op in ("eq", "ne") or (op in _ORDERINGS and not may_wrap)
    if is_comparison and slopes[0] == slopes[1]:
        return 0
    return None if any(slopes) else 0
