"""A user's function as the `Closure` that kernels call: its routines and its captured values."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from headwise.backends.cpu import isa
from headwise.backends.cpu.abi import Captured, Closure, Params
from headwise.backends.cpu.operands import address
from headwise.backends.cpu.user_functions import dependence, function_cache
from headwise.backends.cpu.user_functions.function_cache import Routine, RoutineSpec
from headwise.core import arrays
from headwise.core.arrays import Array, is_tensor
from headwise.core.expression.graph import INDICES, Traced
from headwise.core.problem import Problem

_EMPTY = np.zeros(8, np.int64)  # read in place of a tensor with no elements
_GRADIENT_BYTES = 2**30  # for all the jobs' copies, unless one alone is larger


def pack(params: Params, function: Traced, role: str, q: Array, alive: list[Any]) -> Closure:
    b, h, _, keys = (x.reshape(-1) for x in function.indices)
    closure = Closure(batch=len(b), first_entry=b[0], first_head=h[0])
    closure.first_key = keys[0] if len(keys) else 0
    closure.value = _load(params, function, function.captured, role, (), q).address
    closure.captured = ctypes.addressof(_pack_values(function.captured, alive))
    alive.append(closure)
    return closure


def pack_score_mod(params: Params, function: Traced, q: Array, alive: list[Any]) -> None:
    params.score_mod = ctypes.addressof(pack(params, function, "score", q, alive))


def pack_tangents(
    params: Params, problem: Problem, tangents: dict[int, Array], alive: list[Any]
) -> None:
    """The tangents of captured tensors take the slots after the function's own."""
    function, closure = problem.options.score_mod, Closure.from_address(params.score_mod)
    values = *function.captured, *tangents.values()
    routine = _load(params, function, values, "tangent", tuple(tangents), problem.q)
    closure.derivative = routine.address
    closure.captured = ctypes.addressof(_pack_values(values, alive))


def check_score_mod(params: Params, problem: Problem) -> None:
    if params.score_mod and (closure := Closure.from_address(params.score_mod)).faults:
        raise_fault(closure, problem.options.score_mod)


def raise_fault(closure: Closure, function: Traced) -> NoReturn:
    """A routine records only the pair. Evaluating that pair again names the cause."""
    from headwise.core.expression import evaluator

    pair = function._replace(indices=tuple(np.array([x]) for x in closure.fault[:4]))
    if function.graph[0].op == "score":
        evaluator.modified_scores(pair, np.zeros(1, function.graph[0].dtype), np.ones(1, bool))
    else:
        evaluator.shown(pair, np.zeros(1))
    raise IndexError(
        "the function computes an index that is out of range, or an integer divisor of 0, at "
        f"(b, h, q_idx, kv_idx) = {tuple(closure.fault[:4])}"
    )


def with_few_jobs(problem: Problem, groups: np.ndarray, threads: int) -> tuple[np.ndarray, int]:
    """Where each job of backward needs a copy of a captured gradient, plan one job a thread."""
    tensors = [x for slot, x in _differentiated(problem).items() if _jobs_collide(problem, slot)]
    if not tensors:
        return groups, threads
    copy_bytes = 8 * sum(x.numel() for x in tensors)
    threads = max(1, min(threads, _GRADIENT_BYTES // max(copy_bytes, 1)))
    return groups.reshape(math.gcd(len(groups), threads), -1), threads


class Gradients:
    """Of a score_mod's tensors. No two jobs add to the same place, so the order is fixed."""

    def __init__(self, problem: Problem, n_jobs: int) -> None:
        self.problem, self.tensors = problem, _differentiated(problem)
        # Eight more numbers keep the jobs off each other's cache lines.
        self.copies = {
            slot: np.zeros(
                (n_jobs if n_jobs and _jobs_collide(problem, slot) else 1, x.numel() + 8)
            )
            for slot, x in self.tensors.items()
        }

    def pack(self, params: Params, alive: list[Any]) -> None:
        if (function := self.problem.options.score_mod) is None:
            return
        closure, values = Closure.from_address(params.score_mod), function.captured
        routine = _load(params, function, values, "gradient", tuple(self.copies), self.problem.q)
        packed = _pack_values(values, alive)
        for slot, copies in self.copies.items():
            packed[slot].gradient = address(copies)
            packed[slot].gradient_step = copies.strides[0] if len(copies) > 1 else 0
        closure.derivative, closure.captured = routine.address, ctypes.addressof(packed)

    def totals(self) -> list[Array]:
        totals = []
        for slot, x in self.tensors.items():
            total, *others = self.copies[slot][:, :-8]
            for copy in others:
                total += copy
            totals.append(arrays.like(total.reshape(tuple(x.shape)), x))
        return totals


def _jobs_collide(problem: Problem, slot: int) -> bool:
    """Whether two jobs of a round may read one element of this tensor.

    They never share a query or a key of one head. So they cannot, if it is always read as
    `x[b, h, q_idx, ...]` or always as `x[b, h, kv_idx, ...]`, and none of those indices wraps.
    """
    function = problem.options.score_mod
    graph, shape = function.graph, function.captured[slot].shape
    loads = (node for node in graph if node.op == "load" and int(node.detail) == slot)
    ways = {tuple(graph[i].op for i in node.args[:3]) for node in loads}
    if ways not in ({("b", "h", "q_idx")}, {("b", "h", "kv_idx")}) or len(problem.sizes.lead) > 1:
        return True
    indices = dict(zip(INDICES, function.indices, strict=True))
    pairs = zip(ways.pop(), shape, strict=False)
    return not all(((indices[name] >= 0) & (indices[name] < size)).all() for name, size in pairs)


def _differentiated(problem: Problem) -> dict[int, Array]:
    if (function := problem.options.score_mod) is None:
        return {}
    return {slot: function.captured[slot] for slot in function.differentiated}


def _load(
    params: Params,
    function: Traced,
    values: Sequence[Any],
    role: str,
    slots: tuple[int, ...],
    q: Array,
) -> Routine:
    for node in function.graph:  # a saved program may be given other tensors than it traced
        if node.op == "load" and (x := values[int(node.detail)]).ndim != len(node.args):
            raise IndexError(f"{len(node.args)} indices are given to a tensor of {tuple(x.shape)}")
    numbers = {int(node.detail) for node in function.graph if node.op == "number"}
    stored = tuple("" if i in numbers else arrays.dtype_name(x) for i, x in enumerate(values))
    real = f"float{8 * arrays.accumulation_bytes(q)}"
    may_wrap = dependence.may_wrap(function)
    spec = RoutineSpec(function.text, stored, role, slots, real, isa.current(), may_wrap)
    routine = function_cache.load(spec)
    params.n_buffers = max(params.n_buffers, routine.n_buffers)
    return routine


def _pack_values(values: Sequence[Any], alive: list[Any]) -> Any:
    packed = (Captured * len(values))()
    for slot, x in zip(packed, values, strict=True):
        if is_tensor(x):
            x = x.to_dense().resolve_neg()
            alive.append(x)
            slot.address = address(x) if x.numel() else address(_EMPTY)
            if x.numel():
                slot.sizes, slot.steps = tuple(x.shape), tuple(x.itemsize * n for n in x.stride())
            if x.ndim:
                continue
            x = x.item()  # a number crosses a custom op as a tensor
        if isinstance(x, int) and not -(2**63) <= x < 2**63:
            raise OverflowError(f"the function captures {x}, which does not fit in int64")
        slot.integer, slot.real = x if isinstance(x, int) else 0, x
    alive.append(packed)
    return packed
