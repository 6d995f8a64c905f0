"""The graphs of a score_mod's derivatives, for the backward and the jvp kernel.

Each extends the function's graph with one more input, "seed": the gradient of the modified score,
or the tangent of the raw one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from headwise.core.expression.graph import Graph, Node, is_float
from headwise.core.expression.operations import where
from headwise.core.expression.symbols import Symbol, Tape


def _share(x: Any, y: Any) -> Any:
    """Of the gradient of maximum(x, y) that goes to x. torch halves it in a tie."""
    return where(x == y, 0.5, where(x < y, 0.0, 1.0))


# The partial derivatives of z = op(x, ...), one for each argument.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "result": lambda z, x: (1.0,),
    "cast": lambda z, x: (1.0,),
    "round_to_float16": lambda z, x: (1.0,),
    "round_to_bfloat16": lambda z, x: (1.0,),
    "add": lambda z, x, y: (1.0, 1.0),
    "sub": lambda z, x, y: (1.0, -1.0),
    "mul": lambda z, x, y: (y, x),
    "div": lambda z, x, y: (1 / y, -z / y),
    "fmod": lambda z, x, y: (1.0, -(x / y).trunc()),
    "pow": lambda z, x, y: (
        where(y == 0, 0, y * x ** (y - 1)),
        where((x == 0) & (y >= 0), 0, z * x.log()),
    ),
    "atan2": lambda z, x, y: (y / (x * x + y * y), -x / (x * x + y * y)),
    "minimum": lambda z, x, y: (_share(y, x), _share(x, y)),
    "maximum": lambda z, x, y: (_share(x, y), _share(y, x)),
    "where": lambda z, c, x, y: (None, c, ~c),
    "neg": lambda z, x: (-1.0,),
    "abs": lambda z, x: (x.sign(),),
    "exp": lambda z, x: (z,),
    "expm1": lambda z, x: (z + 1,),
    "log": lambda z, x: (1 / x,),
    "log1p": lambda z, x: (1 / (1 + x),),
    "log2": lambda z, x: (1 / (x * math.log(2)),),
    "log10": lambda z, x: (1 / (x * math.log(10)),),
    "sqrt": lambda z, x: (0.5 / z,),
    "erf": lambda z, x: (2 / math.sqrt(math.pi) * (-x * x).exp(),),
    "sin": lambda z, x: (x.cos(),),
    "cos": lambda z, x: (-x.sin(),),
    "tan": lambda z, x: (1 + z * z,),
    "asin": lambda z, x: ((1 - x * x).rsqrt(),),
    "acos": lambda z, x: (-(1 - x * x).rsqrt(),),
    "atan": lambda z, x: (1 / (1 + x * x),),
    "sinh": lambda z, x: (x.cosh(),),
    "cosh": lambda z, x: (x.sinh(),),
    "tanh": lambda z, x: ((1 - z) * (1 + z),),
    "sigmoid": lambda z, x: (z * (1 - z),),
}


def gradient(graph: Graph, slots: Sequence[int]) -> Graph:
    """Its result is the raw score's gradient. Each "accumulate" node adds to that of a load."""
    tape, varying = Tape("score_mod", graph, literal=True), _varying(graph, slots)
    sums: dict[int, Any] = {len(graph) - 1: tape.record("seed", graph[0].dtype)}
    for index in sorted(varying, reverse=True):
        if index not in sums:
            continue
        node, total = graph[index], tape.lift(sums[index], graph[index].dtype)
        if node.op == "load":
            tape.record("accumulate", node.dtype, [total, Symbol(tape, index, node.dtype)])
        for arg, partial in _partials(tape, index, varying):
            term = _chain(total, partial)
            sums[arg] = sums[arg] + term if arg in sums else term
    return _finish(tape, sums.get(0, 0.0))


def tangent(graph: Graph, tangent_slots: dict[int, int]) -> Graph:
    """Its result is the modified score's tangent. The slots map a tensor's to its tangent's."""
    tape, varying = Tape("score_mod", graph, literal=True), _varying(graph, list(tangent_slots))
    tangents: dict[int, Any] = {0: tape.record("seed", graph[0].dtype)}
    for index in sorted(varying - {0}):
        node = graph[index]
        if node.op == "load":
            indices = [Symbol(tape, i, "int64") for i in node.args]
            slot = str(tangent_slots[int(node.detail)])
            tangents[index] = tape.record("load", node.dtype, indices, slot)
        else:
            first, *rest = (_chain(tangents[i], x) for i, x in _partials(tape, index, varying))
            tangents[index] = tape.lift(sum(rest, first), node.dtype)
    return _finish(tape, tangents.get(len(graph) - 1, 0.0))


def _varying(graph: Graph, slots: Sequence[int]) -> set[int]:
    """The nodes that have a derivative by the score, which is node 0, or by these tensors."""
    found = {0}
    for index, node in enumerate(graph):
        reached = node.op in _PARTIALS and not found.isdisjoint(node.args)
        if is_float(node.dtype) and (reached or (node.op == "load" and int(node.detail) in slots)):
            found.add(index)
    return found


def _partials(tape: Tape, index: int, varying: set[int]) -> list[tuple[int, Any]]:
    node: Node = tape.nodes[index]
    if node.op not in _PARTIALS:
        return []
    symbols = [Symbol(tape, i, tape.nodes[i].dtype) for i in (index, *node.args)]
    pairs = zip(node.args, _PARTIALS[node.op](*symbols), strict=True)
    return [(arg, partial) for arg, partial in pairs if arg in varying]


def _chain(derivative: Any, partial: Any) -> Any:
    """Their product, in which 0 prevails over NaN: the branch not taken has no effect."""
    if isinstance(partial, float):
        return derivative if partial == 1 else derivative * partial
    if partial.kind == "bool":
        return where(partial, derivative, 0.0)
    return where((derivative == 0) | (partial == 0), 0.0, derivative * partial)


def _finish(tape: Tape, result: Any) -> Graph:
    dtype = tape.nodes[0].dtype
    tape.record("result", dtype, [tape.lift(result, dtype)])
    return tuple(tape.nodes)
