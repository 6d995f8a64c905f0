"""The expression graph of a user's function. It is plain data, so a custom op can carry it."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from headwise.core.arrays import Array
from headwise.core.errors import needs_extra

DTYPES = "bool", "int64", "float32", "float64"  # in the order of promotion
INDICES = "b", "h", "q_idx", "kv_idx"
MAX_AXES = 8  # of a captured tensor
MAX_NODES = 4096  # of a user's function; the time to compile one grows faster than its size

# Primitives on floats that torch and the C library both have under these names.
ELEMENTARY = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
ROUNDINGS = "floor", "ceil", "round", "trunc"


class Node(NamedTuple):
    """One primitive. Its arguments have one dtype, but for indices and `where`'s condition."""

    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier nodes
    detail: str = ""  # the slot that a "number" or a "load" reads, or a "constant"'s value


Graph = tuple[Node, ...]  # the last node is the result


class Traced(NamedTuple):
    """A function at one call."""

    text: str  # the graph, which no captured value or shape is part of
    captured: tuple[Any, ...]  # tensors and Python numbers, by slot
    differentiated: tuple[int, ...] = ()  # the slots whose gradients backward computes
    indices: tuple[Array, ...] = ()  # once validated: INDICES, broadcast against the scores

    @property
    def graph(self) -> Graph:
        return parse(self.text)

    def map(self, change: Callable[[Array], Array]) -> "Traced":
        return self._replace(indices=tuple(map(change, self.indices)))


def to_text(nodes: list[Node]) -> str:
    """As in "score,float32,;number,float32,0;add,float32,,0,1"."""
    return ";".join([",".join([n.op, n.dtype, n.detail, *map(str, n.args)]) for n in nodes])


@lru_cache(maxsize=256)
def parse(text: str) -> Graph:
    fields = (node.split(",") for node in text.split(";"))
    return tuple(Node(op, dtype, tuple(map(int, args)), note) for op, dtype, note, *args in fields)


def n_slots(text: str) -> int:
    """Without `parse`, whose cache torch.compile warns about."""
    fields = [node.split(",") for node in text.split(";")]
    return len({detail for op, _, detail, *_ in fields if op in ("number", "load")})


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def require_torch() -> None:
    if "torch" not in sys.modules:
        with needs_extra("torch"):
            import torch  # noqa: F401
