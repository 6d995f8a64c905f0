"""A function's graph as a routine that a kernel calls for each tile. By its role, it makes

    mask        rows[j] -inf where the function is False
    score       rows[j] the modified score, raw[j] the old one, and additive[j] -inf where it hides
    gradient    rows[j] the raw score's gradient, from the modified score's
    tangent     rows[j] the modified score's tangent, from the raw score's

for j < n. A pair is visible if its lane is in use and additive[j] is not -inf.

What depends on neither the key nor the score is computed before the loop over the keys. So is what
depends on them only through q_idx - kv_idx: it goes to a buffer with one entry for each diagonal,
from which a key's row is one unaligned load. Gradients go back through such a buffer too.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from headwise.core.expression import derivatives
from headwise.core.expression.graph import INDICES, Graph, Node, is_float, parse

from ..abi import Closure
from ..isa import DECODE_LANES
from ..jit.linker import ENTRY
from ..jit.simd import I32, I64
from . import addressing, primitives
from .captured import Slot, pointer, read, write
from .dependence import DIAGONAL, EACH_KEY, FIXED, frequencies
from .primitives import ELEMENTS, I1, aligned, any_lane, convert, like, single, widened

PARAMETERS = (
    *("closure", "lanes", "group", "entry", "offset", "size", "heads", "queries"),
    *("key", "n", "rows", "additive", "raw", "buffers", "job"),
)


def emit(spec: Any) -> tuple[str, int]:
    """The LLVM IR for a `RoutineSpec`, and how many buffers it needs."""
    source, module = _graph(spec), ir.Module()
    graph = addressing.lower(source, spec.may_wrap, with_faults=spec.role in ("mask", "score"))
    ranks = {x.detail: len(x.args) for x in source if x.op in ("number", "load")}
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * len(PARAMETERS)), ENTRY)
    b, given = (
        ir.IRBuilder(entry.append_basic_block()),
        dict(zip(PARAMETERS, entry.args, strict=True)),
    )
    widths = {spec.isa.lanes(8 if spec.dtype == "float64" else 4)}
    if spec.role in ("mask", "score"):
        widths.add(DECODE_LANES)
    for lanes in sorted(widths):
        with b.if_then(b.icmp_signed("==", given["lanes"], I64(lanes))):
            tile = _TileRoutine(b, given, graph, ranks, spec, lanes)
            tile.emit()
    b.ret_void()
    return str(module), len(tile.buffers)


def _graph(spec: Any) -> Graph:
    graph = parse(spec.text)
    if spec.role == "gradient":
        return derivatives.gradient(graph, spec.slots)
    if spec.role == "tangent":
        first = len(spec.stored) - len(spec.slots)
        return derivatives.tangent(graph, {slot: first + i for i, slot in enumerate(spec.slots)})
    return graph


def _offset(field: str) -> int:
    return getattr(Closure, field).offset


class _Values(dict[int, Any]):
    """The nodes' values at one place in the routine. Each is emitted when it is first asked for."""

    def __init__(self, tile: "_TileRoutine", inputs: dict[str, Any], known: Callable[[int], Any]):
        self.tile, self.inputs, self.known = tile, inputs, known

    def __missing__(self, wanted: int) -> Any:
        pending = [wanted]  # not by recursion, which a long chain of operations would exhaust
        while pending:
            index = pending.pop()
            if index in self:
                continue
            node, value = self.tile.graph[index], self.known(index)
            missing = [i for i in node.args if i not in self] if value is None else []
            if missing:
                pending += [index, *reversed(missing)]
            else:
                self[index] = self._compute(node) if value is None else value
        return self[wanted]

    def _compute(self, node: Node) -> Any:
        b, args = self.tile.b, [self[i] for i in node.args]
        if node.op in self.inputs:
            return convert(b, self.inputs[node.op], node.dtype)
        if node.op == "constant":
            number = float(node.detail)
            element = ELEMENTS[node.dtype]
            return ir.VectorType(element, 1)([number if is_float(node.dtype) else int(number)])
        if node.op in ("fault", "place"):  # a place's offsets are read where it is added to
            return args[0] if args else single(b, I64(0))
        if node.op in ("offset", "gradient_offset", "outside"):
            slot, axis = node.detail.split()
            return getattr(self.tile.slots[slot], node.op)(int(axis), args[0])
        if node.op == "number":
            return self.tile.slots[node.detail].number(node.dtype)
        if node.op == "load":
            return self.tile.slots[node.detail].load(args, node.dtype)
        return primitives.emit(b, node.op, node.dtype, args)


class _TileRoutine:
    def __init__(
        self, b: Any, given: dict[str, Any], graph: Graph, ranks: Any, spec: Any, lanes: int
    ) -> None:
        self.b, self.given, self.graph, self.spec, self.lanes = b, given, graph, spec, lanes
        self.frequency = frequencies(graph, spec.may_wrap)
        self.row = ir.VectorType(ELEMENTS[spec.dtype], lanes)
        self.faults = [i for i, node in enumerate(graph) if node.op == "fault"]
        self.sums = [i for i, node in enumerate(graph) if node.op == "accumulate"]
        first = self._closure("captured")
        self.slots = {
            slot: Slot(b, first, int(slot), spec.stored[int(slot)], rank, given["job"])
            for slot, rank in ranks.items()
        }
        self.buffers: dict[int, Any] = {}  # by node: its values, or for an "accumulate" its sums
        self._place_lanes()
        inputs = {"b": self.batch_entry, "h": self.heads, "q_idx": self.positions}
        self.fixed = _Values(self, inputs, lambda _: None)

    def emit(self) -> None:
        b, graph = self.b, self.graph
        needed = self._needed_by_each_key()
        # Here they come before every use. LLVM drops those that have none.
        for index in range(len(graph)):
            if self.frequency[index] == FIXED and graph[index].op != "accumulate":
                self.fixed[index]
        diagonal_sums = [i for i in self.sums if self._target_frequency(i) == DIAGONAL]
        diagonals = [i for i in needed if self.frequency[i] == DIAGONAL]
        buffer_bytes = b.mul(b.add(self.given["n"], I64(1)), I64(8 * self.lanes))
        for place, index in enumerate(diagonals + diagonal_sums):
            self.buffers[index] = b.add(self.given["buffers"], b.mul(buffer_bytes, I64(place)))
        with self._each_diagonal_row() as (values, entry):
            for index in diagonals:
                self._store(index, entry, values[index])
            for index in diagonal_sums:
                self._store(index, entry, self._stored_type(index)(None))
        self._loop_over_keys()
        with self._each_diagonal_row() as (values, entry):
            for index in diagonal_sums:
                self._add_to_gradient(index, values, self._fetch(index, entry))

    def _needed_by_each_key(self) -> list[int]:
        """The nodes that the loop over the keys computes or reads."""
        found, pending = set[int](), [len(self.graph) - 1, *self.faults]
        for index in self.sums:
            term, place = self.graph[index].args
            pending += [term, place] if self.frequency[place] == EACH_KEY else [term]
        while pending:
            if (index := pending.pop()) not in found:
                found.add(index)
                pending += self.graph[index].args if self.frequency[index] == EACH_KEY else ()
        return sorted(found)

    def _place_lanes(self) -> None:
        b, given, words = self.b, self.given, ir.VectorType(I32, self.lanes)
        first_key, first_head = self._closure("first_key"), self._closure("first_head")
        self.first_key = b.add(given["key"], first_key)
        entry = b.add(self._closure("first_entry"), b.urem(given["entry"], self._closure("batch")))
        self.batch_entry = single(b, entry)
        self.numbers = ir.VectorType(I64, self.lanes)(list(range(self.lanes)))
        self.used = b.icmp_signed("<", self.numbers, self._spread(given["size"]))
        heads, queries = (
            convert(b, read(b, given[x], words), "int64") for x in ("heads", "queries")
        )
        self.heads = b.add(heads, self._spread(first_head))
        self.positions = b.add(queries, self._spread(b.add(given["offset"], first_key)))
        # Lanes usually run through a GQA group's heads, query after query. The row of the key
        # before is then the same sequence, `group` places on. Otherwise each key has its own.
        self.first_member = b.urem(b.extract_element(heads, I32(0)), given["group"])
        usual = zip(self._usual_lanes(I64(0)), (self.heads, self.positions), strict=True)
        differs = b.or_(*(b.icmp_signed("!=", *pair) for pair in usual))
        small = b.icmp_signed("<", given["group"], I64(self.lanes))
        self.is_usual = b.and_(small, b.not_(any_lane(b, b.and_(differs, self.used))))
        self.key_step = b.select(self.is_usual, given["group"], I64(self.lanes))

    def _usual_lanes(self, entry: Any) -> tuple[Any, Any]:
        """The heads and positions that the usual sequence has from this entry on."""
        b, group = self.b, self._spread(self.given["group"])
        places = b.add(self.numbers, self._spread(b.add(entry, self.first_member)))
        words, floats = (ir.VectorType(x, self.lanes) for x in (I32, ELEMENTS["float32"]))
        ratio = b.fdiv(*(b.sitofp(b.trunc(x, words), floats) for x in (places, group)))
        queries = b.sext(b.fptosi(ratio, words), places.type)  # exact for numbers this small
        members = b.sub(places, b.mul(queries, group))
        head, position = (b.extract_element(x, I32(0)) for x in (self.heads, self.positions))
        heads = b.add(members, self._spread(b.sub(head, self.first_member)))
        return heads, b.add(queries, self._spread(position))

    @contextmanager
    def _each_diagonal_row(self) -> Iterator[tuple[_Values, Any]]:
        """The buffers start with the row of the last key. Gives the values, and their entry."""
        b, last = self.b, self.b.sub(self.given["n"], I64(1))
        entries = b.add(b.mul(last, self.key_step), I64(2 * self.lanes - 1))
        with cgutils.for_range(b, b.udiv(entries, I64(self.lanes))) as loop:
            entry = b.mul(loop.index, I64(self.lanes))
            heads, positions = self._usual_lanes(entry)
            own = b.add(self.positions, self._spread(loop.index))
            inputs = {
                "b": self.batch_entry,
                "h": b.select(self.is_usual, heads, self.heads),
                "q_idx": b.select(self.is_usual, positions, own),
                "kv_idx": single(b, b.add(self.first_key, last)),
            }

            def known(index: int) -> Any:
                value = self.fixed.get(index)
                return value if value is not None and value.type.count == 1 else None

            yield _Values(self, inputs, known), entry

    def _loop_over_keys(self) -> None:
        b, given, role = self.b, self.given, self.spec.role
        fixed_sums = {
            i: cgutils.alloca_once(b, ir.VectorType(ELEMENTS["float64"], self.lanes), zfill=True)
            for i in self.sums
            if self._target_frequency(i) == FIXED
        }
        faulty_key = cgutils.alloca_once(b, ir.VectorType(I32, self.lanes), zfill=True)  # 1 + j
        hidden = self.row([-math.inf] * self.lanes)
        with cgutils.for_range(b, given["n"]) as loop:
            skip = b.mul(loop.index, I64(self.lanes * (8 if self.spec.dtype == "float64" else 4)))
            rows, additive, raw = (b.add(given[x], skip) for x in ("rows", "additive", "raw"))
            entry = b.mul(b.sub(b.sub(given["n"], I64(1)), loop.index), self.key_step)
            old, visible = read(b, rows, self.row), self.used
            inputs = {"kv_idx": single(b, b.add(self.first_key, loop.index)), "seed": old}
            if role != "mask":
                bias = read(b, additive, self.row)
                visible = b.and_(visible, b.fcmp_unordered("!=", bias, hidden))
                inputs["score"] = old if role == "score" else read(b, raw, self.row)
            values = _Values(self, inputs, lambda index: self._computed_earlier(index, entry))
            result = widened(b, values[len(self.graph) - 1], self.lanes)
            if role == "mask":
                write(b, rows, b.select(result, old, hidden))
            else:
                result = convert(b, result, self.spec.dtype)
                write(b, rows, b.select(visible, result, self.row(None)))
            if role == "score":
                stays = b.and_(visible, b.fcmp_unordered("!=", result, hidden))
                write(b, additive, b.select(stays, bias, hidden))
                write(b, raw, old)
            for index in self.faults:
                faulty = b.and_(visible, widened(b, values[index], self.lanes))
                mark = self._spread(b.trunc(b.add(loop.index, I64(1)), I32))
                b.store(b.select(faulty, mark, b.load(faulty_key)), faulty_key)
            for index in self.sums:
                term = widened(b, values[self.graph[index].args[0]], self.lanes)
                term = b.select(visible, term, term.type(None))
                if index in fixed_sums:
                    total = b.load(fixed_sums[index])
                    b.store(b.fadd(total, convert(b, term, "float64")), fixed_sums[index])
                elif index in self.buffers:
                    self._store(index, entry, b.fadd(self._fetch(index, entry), term))
                else:
                    self._add_to_gradient(index, values, term)
        for index, total in fixed_sums.items():
            self._add_to_gradient(index, self.fixed, b.load(total))
        self._report_fault(b.load(faulty_key))

    def _computed_earlier(self, index: int, entry: Any) -> Any:
        if self.frequency[index] == FIXED:
            return self.fixed[index]
        return self._fetch(index, entry) if self.frequency[index] == DIAGONAL else None

    def _report_fault(self, faulty_key: Any) -> None:
        """The first thread to find one writes its pair to the closure."""
        b, closure = self.b, self.given["closure"]
        faulty = b.icmp_signed("!=", faulty_key, like(faulty_key, 0))
        with b.if_then(any_lane(b, faulty), likely=False):
            counter = pointer(b, b.add(closure, I64(_offset("faults"))), I64)
            earlier = b.atomic_rmw("or", counter, I64(1), "monotonic")
            with b.if_then(b.icmp_signed("==", earlier, I64(0))):
                lane = b.cttz(b.bitcast(faulty, ir.IntType(self.lanes)), I1(1))
                keys = b.add(
                    convert(b, faulty_key, "int64"), self._spread(b.sub(self.first_key, I64(1)))
                )
                pair = aligned(b, [self.batch_entry, self.heads, self.positions, keys])
                for place in range(len(INDICES)):
                    address = b.add(closure, I64(_offset("fault") + 8 * place))
                    write(b, address, b.extract_element(pair[place], lane))

    def _target_frequency(self, accumulate: int) -> str:
        return self.frequency[self.graph[accumulate].args[1]]

    def _add_to_gradient(self, accumulate: int, values: _Values, term: Any) -> None:
        place = self.graph[self.graph[accumulate].args[1]]
        self.slots[place.detail].add_to_gradient([values[i] for i in place.args], term)

    def _stored_type(self, index: int) -> Any:
        dtype = self.graph[index].dtype
        return ir.VectorType(I32 if dtype == "bool" else ELEMENTS[dtype], self.lanes)

    def _address(self, index: int, entry: Any) -> Any:
        size = 8 if self.graph[index].dtype.endswith("64") else 4
        return self.b.add(self.buffers[index], self.b.mul(entry, I64(size)))

    def _store(self, index: int, entry: Any, value: Any) -> None:
        value = widened(self.b, value, self.lanes)
        if self.graph[index].dtype == "bool":
            value = self.b.sext(value, self._stored_type(index))
        write(self.b, self._address(index, entry), value)

    def _fetch(self, index: int, entry: Any) -> Any:
        value = read(self.b, self._address(index, entry), self._stored_type(index))
        if self.graph[index].dtype == "bool":
            return self.b.icmp_signed("<", value, like(value, 0))
        return value

    def _closure(self, name: str) -> Any:
        return read(self.b, self.given["closure"], skip=_offset(name))

    def _spread(self, scalar: Any) -> Any:
        return widened(self.b, single(self.b, scalar), self.lanes)
