"""Rewriting a graph's loads, so that each part of an address is computed only when it changes.

In `table[b, h, q_idx, bucket[q_idx - kv_idx]]` no index takes work for each pair: three are fixed
for a tile and one for a diagonal. The result has these nodes, whose detail is "slot" or
"slot axis":

    offset, gradient_offset     (index)     in bytes along one axis; 0 if the index is out of range
    outside                     (index)     whether it is
    load                        (offsets)   at most one for each frequency
    place                       (offsets)   likewise, for the gradient that "accumulate" adds to
    fault                       (flag)      an index is out of range, or a divisor is 0
"""

from collections import defaultdict
from functools import reduce

from headwise.core.expression.graph import Graph, Node

from .dependence import frequencies


def lower(graph: Graph, may_wrap: bool, with_faults: bool) -> Graph:
    frequency, nodes = frequencies(graph, may_wrap), list[Node]()
    moved: list[int] = []
    flags: defaultdict[str, list[int]] = defaultdict(list)

    def add(op: str, dtype: str, *args: int, detail: str = "") -> int:
        nodes.append(Node(op, dtype, args, detail))
        return len(nodes) - 1

    def by_axis(op: str, dtype: str, load: Node) -> dict[str, list[int]]:
        found = defaultdict(list)
        for axis, index in enumerate(load.args):
            detail = f"{load.detail} {axis}"
            found[frequency[index]].append(add(op, dtype, moved[index], detail=detail))
        return found

    def offsets(op: str, load: Node) -> list[int]:
        groups = by_axis(op, "int64", load).values()
        return [reduce(lambda x, y: add("add", "int64", x, y), group) for group in groups]

    for node in graph:
        args = [moved[i] for i in node.args]
        if node.op == "load":
            args = offsets("offset", node)
            for often, outside in by_axis("outside", "bool", node).items() if with_faults else ():
                flags[often] += outside
        elif node.op == "accumulate":
            load = graph[node.args[1]]
            args[1] = add("place", "int64", *offsets("gradient_offset", load), detail=load.detail)
        elif node.op == "quotient" and with_faults:
            zero = add("constant", "int64", detail="0")
            flags[frequency[node.args[1]]].append(add("eq", "bool", args[1], zero))
        elif node.op == "result" and flags:
            for group in flags.values():
                add("fault", "bool", reduce(lambda x, y: add("or", "bool", x, y), group))
        moved.append(add(node.op, node.dtype, *args, detail=node.detail))
    return tuple(nodes)
