"""Tile sizes. They were chosen from the compiler's shared-memory and spill reports, untimed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton

from headwise.core.problem import Problem

from .device import Chip

SMALLEST = 16  # tl.dot takes no shorter axis


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "QUERIES": self.queries,
            "KEYS": self.keys,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


# For each kernel, at head sizes up to 64, 128 and 256.
_AMPERE = {
    "forward": (Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 3), Tiles(64, 32, 8, 2)),
    "queries": (Tiles(64, 32, 4, 3), Tiles(128, 32, 8, 3), Tiles(32, 32, 8, 2)),
    "keys": (Tiles(32, 64, 4, 3), Tiles(32, 64, 8, 2), Tiles(32, 32, 8, 2)),
    "scores": (Tiles(64, 64, 8, 1), Tiles(64, 64, 8, 1), Tiles(32, 32, 8, 1)),
}
_HOPPER = {
    "forward": (Tiles(128, 128, 8, 3), Tiles(128, 64, 8, 3), Tiles(128, 32, 8, 2)),
    "queries": (Tiles(64, 64, 4, 3), Tiles(128, 64, 8, 3), Tiles(32, 32, 8, 2)),
    "keys": (Tiles(32, 64, 4, 3), Tiles(32, 128, 8, 3), Tiles(32, 32, 8, 2)),
    "scores": _AMPERE["scores"],
}
# For float32, whose exact products hold their operands in registers, and for a mask of many terms,
# which is unrolled for each score that a thread holds and would take minutes to compile.
_FEW_TERMS = 3
_SMALL = Tiles(32, 32, 8, 2), Tiles(32, 16, 8, 2), Tiles(16, 16, 8, 1)


def padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def choose(kernel: str, problem: Problem, chip: Chip) -> Tiles:
    head_size = max(problem.sizes.d_k, problem.sizes.d_v)
    column = (head_size > 64) + (head_size > 128)
    if problem.q.itemsize == 4 or len(problem.terms) > _FEW_TERMS:
        return _SMALL[column]
    tiles = (_HOPPER if chip.capability == 90 else _AMPERE)[kernel][column]
    unshifted = problem.options.bias is None and problem.options.alibi is None
    if unshifted and not (
        problem.options.softcap or problem.options.dropout or len(problem.terms) > 1
    ):
        return tiles
    # Each of those takes registers for every score, so the steps of the walk are shorter.
    if kernel == "keys":
        return tiles._replace(queries=_halved(tiles.queries))
    return tiles._replace(keys=_halved(tiles.keys))


def for_decoding(tiles: Tiles, rows: int) -> Tiles:
    return Tiles(min(tiles.queries, padded(rows), 32), min(tiles.keys, 64), 4, tiles.stages)


def _halved(size: int) -> int:
    return max(SMALLEST, size // 2)


def fit(run: Callable[[Tiles], None], tiles: Tiles) -> None:
    """Run with `tiles`, or with smaller ones if the card lacks the shared memory for them.

    How much they need depends on the mask and the options, and is known only once compiled.
    """
    for choice in tiles, Tiles(_halved(tiles.queries), _halved(tiles.keys), 4, 2):
        try:
            return run(choice)
        except triton.OutOfResources:
            continue
    return run(Tiles(SMALLEST, SMALLEST, 4, 1))
