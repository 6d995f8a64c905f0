"""How often each node of a function's graph must be computed for a tile."""

from typing import NamedTuple

from headwise.core.expression.graph import Graph

FIXED = "fixed"  # once: it depends on neither the key nor the score
DIAGONAL = "diagonal"  # once for each value of q_idx - kv_idx
EACH_KEY = "each key"

_COMPARISONS = "lt", "le", "eq", "ne"


class _Facts(NamedTuple):
    inputs: frozenset[str]
    slope: int | None  # what it grows by when q_idx and kv_idx both grow by 1, if that is fixed


def frequencies(graph: Graph) -> list[str]:
    facts: list[_Facts] = []
    for node in graph:
        args = [facts[i] for i in node.args]
        if node.op in ("q_idx", "kv_idx"):
            facts.append(_Facts(frozenset([node.op]), 1))
        elif node.op in ("score", "seed"):
            facts.append(_Facts(frozenset(["score"]), None))
        else:
            inputs = frozenset().union(*(x.inputs for x in args))
            facts.append(_Facts(inputs, _slope(node.op, [x.slope for x in args])))
    return [
        FIXED if inputs <= {"q_idx"} else DIAGONAL if slope == 0 else EACH_KEY
        for inputs, slope in facts
    ]


def _slope(op: str, given: list[int | None]) -> int | None:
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
    if op in _COMPARISONS and slopes[0] == slopes[1]:
        return 0
    return None if any(slopes) else 0
