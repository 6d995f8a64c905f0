"""What ran on headwise, what was left to torch, and why. Nothing is counted without a reader."""

import io
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any, NamedTuple, Self

from headwise.takeover import holds, patching

BLOCK = "whole block"  # its function. One that runs its own forward leaves no call to torch by that
_ROWS_SHOWN = 20


class CallKind(NamedTuple):
    """The calls of one row. Their number of keys may differ, as it does while decoding."""

    function: str
    query: tuple[int, ...]
    dtype: Any
    mask: str
    reason: str = ""  # why torch ran them


class Tally(NamedTuple):
    calls: int
    seconds: float
    fewest_keys: int
    most_keys: int


class Usage:
    """What `install` returns. Printed, it is a table of the calls by shape and mask."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._tallies: dict[tuple[Any, ...], list[Any]] = {}  # plain, since that is faster

    @property
    def calls(self) -> int:
        """How many calls ran on headwise."""
        return sum(tally.calls for kind, tally in self._rows() if not kind.reason)

    @property
    def declined(self) -> dict[str, int]:
        """How many calls were left to torch, by reason."""
        counts: Counter[str] = Counter()
        for kind, tally in self._rows():
            if kind.reason and kind.function != BLOCK:
                counts[kind.reason] += tally.calls
        return dict(counts)

    def remove(self) -> None:
        """Stop counting, and give attention back to torch unless another `install` is active."""
        with holds.lock:
            self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<Usage: {self._headline()}>"

    def __str__(self) -> str:
        rows, lines = self._rows(), [f"headwise: {self._headline()}"]
        if not rows:
            return f"{lines[0]}\nThe program called none of torch's attention functions on the CPU."
        if ours := [row for row in rows if not row[0].reason]:
            lines += ["", "On headwise", *_table(ours)]
        for reason in self.declined:
            theirs = [x for x in rows if x[0].reason == reason and x[0].function != BLOCK]
            lines += ["", f"Left to torch: {reason}", *_table(theirs)]
        if own := self._own_forwards():
            lines += ["", "Blocks that ran their own forward"]
            lines += [f"  {calls:,}: {reason}" for reason, calls in own.items()]
        return "\n".join(lines)

    def _add(
        self, kind: tuple[Any, ...], calls: int, seconds: float, fewest: int, most: int
    ) -> None:
        if (tally := self._tallies.get(kind)) is None:
            self._tallies[kind] = [calls, seconds, fewest, most]
            return
        tally[0] += calls
        tally[1] += seconds
        if fewest < tally[2] or most > tally[3]:
            tally[2:] = min(fewest, tally[2]), max(most, tally[3])

    def _rows(self) -> list[tuple[CallKind, Tally]]:
        with _lock:
            rows = [(CallKind(*kind), Tally(*tally)) for kind, tally in self._tallies.items()]
        return sorted(rows, key=lambda row: -row[1].seconds)

    def _whole_blocks(self) -> int:
        ours = [tally for kind, tally in self._rows() if kind.function == BLOCK and not kind.reason]
        return sum(tally.calls for tally in ours)

    def _own_forwards(self) -> dict[str, int]:
        """How many calls of blocks did not run whole, by reason."""
        counts: Counter[str] = Counter()
        for kind, tally in self._rows():
            if kind.reason and kind.function == BLOCK:
                counts[kind.reason] += tally.calls
        return dict(counts)

    def _headline(self) -> str:
        calls, left = self.calls, sum(self.declined.values())
        return f"{calls:,} attention call{'s' * (calls != 1)} on headwise, {left:,} left to torch"


class _Latest(threading.local):
    kind: Any = None
    is_counted = True


readers: list[Usage] = []
latest = _Latest()  # what this thread recorded last
_lock = threading.RLock()
holds.hold_across_forks(_lock)


def count(usage: Usage | None = None, undo: ExitStack | None = None) -> Usage:
    """Count the calls of every thread and accelerated model, until `.remove()` closes `undo`."""
    usage = Usage() if usage is None else usage
    usage._undo = ExitStack() if undo is None else undo
    holds.hold(usage._undo, _COMPILED_GRAPHS)
    with _lock:
        readers.append(usage)
    usage._undo.callback(_stop, usage)
    return usage


def record(kind: tuple[Any, ...], keys: int, seconds: float) -> None:
    """`kind` has the fields of a CallKind."""
    latest.kind = kind
    with _lock:
        for usage in readers if latest.is_counted else ():
            usage._add(kind, 1, seconds, keys, keys)


@contextmanager
def uncounted() -> Iterator[None]:
    """For calls that the program did not make."""
    latest.is_counted = False
    try:
        yield
    finally:
        latest.is_counted = True


def _stop(usage: Usage) -> None:
    with _lock:
        readers.remove(usage)


def _observe_compiled_graphs(undo: ExitStack) -> None:
    def observe(ops: Any) -> None:
        patching.assign(undo, ops, "observers", [*ops.observers, _record_op])

    patching.when_imported(undo, "headwise.autograd.ops", observe)


def _record_op(start: float, call: Any) -> None:
    keys = call.k.shape[-2]
    kinds = [rule.split(":")[0].split("=")[0] for rule in call.outline.replace("|", "&").split("&")]
    if call.outline == "window:2:0" and call.numbers[1] == 0 and call.numbers[0] >= keys:
        kinds = ["causal"]
    if call.bias is not None:
        kinds.append("additive")
    if call.score_mod is not None:
        kinds.append("score_mod")
    mask = "+".join(filter(None, kinds)).replace("array", "boolean")
    record(
        CallKind("compiled graph", call.q.shape, call.q.dtype, mask), keys, perf_counter() - start
    )


_COMPILED_GRAPHS = holds.Patches(_observe_compiled_graphs)


def _table(rows: list[tuple[CallKind, Tally]]) -> list[str]:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = [Column(name, justify="right") for name in ("calls", "forward ms")]
    table = Table("function", "query", "keys", "dtype", "mask", *numbers, box=None)
    for kind, (calls, seconds, fewest, most) in rows[:_ROWS_SHOWN]:
        keys = str(most) if fewest == most else f"{fewest}-{most}"
        shape, dtype = "x".join(map(str, kind.query)), str(kind.dtype).removeprefix("torch.")
        figures = f"{calls:,}", f"{seconds * 1e3:,.1f}"
        table.add_row(kind.function, shape, keys, dtype, kind.mask or "none", *figures)
    if rest := [tally for _, tally in rows[_ROWS_SHOWN:]]:
        calls, seconds = sum(x.calls for x in rest), sum(x.seconds for x in rest)
        table.add_row(f"{len(rest):,} more", "", "", "", "", f"{calls:,}", f"{seconds * 1e3:,.1f}")
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, markup=False, force_jupyter=False).print(
        table
    )
    return [f" {line.rstrip()}" for line in text.getvalue().splitlines()]
