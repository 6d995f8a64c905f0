"""Which of a module's arrays are W_q, W_k, W_v, W_o and their biases, found by experiment.

Each experiment changes some numbers in a way that has a known effect on attention, and has it even
on attention with a mistake. No name is read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import permutations, product
from math import gcd
from typing import Any

import numpy as np

from headwise.tutorial.grader.exercises import Weights, agree
from headwise.tutorial.grader.modules.probe import Change, Probe, Unmodelled

_Columns = Sequence[np.ndarray]  # those of W_q, W_k and W_v, among all that read the input


@dataclass(eq=False)
class _Matrix:
    name: str
    view: np.ndarray  # with the input's axis first; for W_o, the output's
    biases: list[np.ndarray] = field(default_factory=list)

    @property
    def columns(self) -> int:
        return self.view[0].size

    @property
    def with_bias(self) -> np.ndarray:
        """(in + 1, out): the bias is the last row."""
        bias = sum((b.ravel() for b in self.biases), np.zeros(self.columns))
        return np.vstack([self.view.reshape(len(self.view), -1), bias])


class Wiring:
    """Sorts a module's arrays by what they do."""

    def __init__(self, probe: Probe, residual: bool, has_norms: bool) -> None:
        self._probe, self._residual, self._noise = probe, residual, probe.noise
        self._width, self._context_width = probe.exercise.q.shape[-1], probe.exercise.k.shape[-1]
        self._unchanged = cache(self._run)
        self._result = self._run()
        self.inputs: list[_Matrix] = []
        self.outputs: list[_Matrix] = []
        self.output_biases: list[np.ndarray] = []
        self.unused: dict[str, np.ndarray] = {}

        arrays = probe.arrays
        used = {name: not self._ignores((x, x + self._noise(x))) for name, x in arrays.items()}
        rest = [name for name, x in arrays.items() if not (used[name] and self._is_matrix(name, x))]
        place = {name: i for i, name in enumerate(arrays)}
        for name in rest:
            nearest = sorted(self.inputs, key=lambda m: abs(place[name] - place[m.name] - 0.5))
            if self._is_bias(arrays[name], nearest):
                continue
            if used[name]:
                raise Unmodelled(f"{name} changes the result, but not as a projection or a bias")
            of_a_bypassed_norm = has_norms and arrays[name].size <= self._width
            if not of_a_bypassed_norm:
                self.unused[name] = arrays[name]
        if not self.inputs:
            raise Unmodelled("none of its matrices projects the input")

    def _run(self, *changes: Change, first: float | None = None, every: int = 1) -> np.ndarray:
        """Attention's result with these changes. `first` replaces the first of `every` features."""
        exercise = self._probe.exercise
        if first is not None:
            inputs = {name: getattr(exercise, name).copy() for name in "qkv"}
            for x in inputs.values():
                x[..., ::every] = first
            exercise = replace(exercise, **inputs)
        result = self._probe.run(exercise, *changes)
        return result - exercise.q if self._residual else result

    def _ignores(self, *changes: Change, **inputs: Any) -> bool:
        return agree(self._run(*changes, **inputs), self._unchanged(**inputs))

    def _is_matrix(self, name: str, array: np.ndarray) -> bool:
        views = [np.moveaxis(array, axis, 0) for axis in range(array.ndim) if array.ndim > 1]
        width = self._result.shape[-1]
        for view in sorted(views, key=len, reverse=True):
            change, rows = (view[0], view[0] + self._noise(view[0])), len(view)
            # A row that meets a feature of 0 has no effect.
            could_read = rows > 1 and (self._width % rows == 0 or rows == self._context_width)
            if could_read and self._ignores(change, first=0, every=rows):
                self.inputs.append(_Matrix(name, view))
                return True
        for view in views:
            # A column of W_o reaches one feature of the output.
            if len(view) == width < array.size:
                result = self._run((view[0], view[0] + self._noise(view[0])))
                if agree(result[..., 1:], self._result[..., 1:]):
                    self.outputs.append(_Matrix(name, view))
                    return True
        return False

    def _is_bias(self, array: np.ndarray, matrices: list[_Matrix]) -> bool:
        shift = self._noise(array)
        for matrix in matrices:
            # A row that meets a feature of 1 is a second bias, and can cancel the first.
            row = matrix.view[0]
            if array.size == row.size:
                changes = (array, array + shift), (row, row - shift.reshape(row.shape))
                if self._ignores(*changes, first=1, every=len(matrix.view)):
                    matrix.biases.append(array)
                    return True
        shifts_output = array.size == self._result.shape[-1] and agree(
            self._run((array, array + shift)), self._result + shift.ravel()
        )
        if shifts_output:
            self.output_biases.append(array)
        return shifts_output

    def _divisions(self) -> Iterator[list[np.ndarray]]:
        """Ways to divide the columns in three: by matrix or in thirds, whole or head by head."""
        widths = [matrix.columns for matrix in self.inputs]
        total = sum(widths)
        thirds_of_the_matrices = [int(part.sum()) for part in np.array_split(widths, 3)]
        shares = [widths[:3], [total // 3] * 3, thirds_of_the_matrices]
        shares += [[q, (total - q) // 2, (total - q) // 2] for q in (widths[0], self._width)]
        shares += [[total // 3 // groups] * 3 for groups in range(2, total // 3 + 1)]
        for share in dict.fromkeys(map(tuple, shares)):
            if len(share) == 3 and min(share) > 0 and total % sum(share) == 0:
                groups = np.arange(total).reshape(-1, sum(share))
                yield [part.ravel() for part in np.split(groups, np.cumsum(share[:2]), axis=1)]

    def _acts_as(self, columns: _Columns) -> bool:
        """Doubling Q and halving K changes nothing, and the result is linear in V."""
        factors = np.ones(sum(map(len, columns)))
        for part, factor in zip(columns, (2, 0.5, 3), strict=True):
            factors[part] = factor
        changes: list[Change] = []
        for matrix in self.inputs:
            own, factors = np.split(factors, [matrix.columns])
            changes += [(x, x * own.reshape(x.shape)) for x in matrix.biases]
            changes += [(matrix.view, matrix.view * own.reshape(matrix.view.shape[1:]))]
        bias = sum(x.ravel() for x in self.output_biases)
        return agree(self._run(*changes) - bias, 3 * (self._result - bias))

    def candidates(self, heads: int | None) -> list[Weights]:
        """What is left for the search to decide: which is Q and which K, and the head count."""
        mistakes: tuple[str, ...] = ()
        fitting: list[_Columns] = []
        for parts in self._divisions():
            if fitting := [order for order in permutations(parts) if self._acts_as(order)]:
                break
        spare = [x for x in self.unused.values() if x.ndim > 1]
        if not fitting and len(self.inputs) < 3 and spare:
            ends = np.cumsum([matrix.columns for matrix in self.inputs])
            fitting = list(product(np.split(np.arange(ends[-1]), ends[:-1]), repeat=3))
            mistakes = ("projection_reused",)
        elif not self.outputs and any(self._result.shape[-1] in x.shape for x in spare):
            mistakes = ("no_output_projection",)
        found = [w for columns in fitting for w in self._weights(columns, heads, mistakes)]
        if not found:
            raise Unmodelled("its matrices do not act as W_q, W_k and W_v do")
        return found

    def _weights(
        self, columns: _Columns, declared: int | None, mistakes: tuple[str, ...]
    ) -> Iterator[Weights]:
        pieces = [list(self._pieces(part)) for part in columns]
        if any(len({len(matrix.view) for matrix, _ in part}) > 1 for part in pieces):
            return
        q, k, v = (np.hstack([m.with_bias[:, own] for m, own in part]) for part in pieces)
        parts = [m.view.reshape(len(m.view), -1).T for m in self.outputs]
        o = np.vstack(parts).astype(np.float64) if parts else None
        merged = self._result.shape[-1] if o is None else len(o)
        group, slices = q.shape[1] // k.shape[1], self._width // (len(q) - 1)
        if q.shape[1] % k.shape[1] or merged % (v.shape[1] * group):
            return
        if (copies := merged // (v.shape[1] * group)) > 1:  # every head has the same matrices
            q, k, v = (np.tile(w, copies) for w in (q, k, v))
        if slices > 1 and not any(w.shape[1] % slices for w in (q, k, v)):
            q, k, v = (_block_diagonal(w, slices) for w in (q, k, v))
            mistakes += ("input_sliced",)
        elif copies > 1:
            mistakes += ("projection_reused",)

        common = gcd(q.shape[1], merged)
        counts = [h for h in range(group, min(common, 128) + 1, group) if common % h == 0]
        for count in declared, len(self.inputs) / 3 if len(self.inputs) > 3 else None:
            counts = [h for h in counts if h == count] or counts
        bias = sum((x.ravel() for x in self.output_biases), np.zeros(self._result.shape[-1]))
        for heads, axis in product(counts, (1, 0) if group > 1 else (1,)):
            shared = (_for_each_head(w, heads, group, axis) for w in (k, v))
            matrices = q, *shared
            w_q, w_k, w_v = (w[:-1] for w in matrices)
            biases = *(w[-1] for w in matrices), bias
            notes = self._notes(columns, heads, q.shape[1] // heads, group)
            yield Weights(w_q, w_k, w_v, o, heads, biases, mistakes, tuple(notes), self._residual)

    def _pieces(self, columns: np.ndarray) -> Iterator[tuple[_Matrix, np.ndarray]]:
        """The matrices that hold these columns, and where."""
        for matrix in self.inputs:
            if (own := columns[(columns >= 0) & (columns < matrix.columns)]).size:
                yield matrix, own
            columns = columns - matrix.columns

    def _notes(self, columns: _Columns, heads: int, d_k: int, group: int) -> Iterator[str]:
        places: dict[str, list[str]] = {}
        for label, part in zip(("W_q", "W_k", "W_v"), columns, strict=True):
            matrices = [matrix for matrix, _ in self._pieces(part)]
            whole = sum(matrix.columns for matrix in matrices) == len(part)
            places.setdefault(("" if whole else "in ") + _listed(matrices), []).append(label)
        found = [
            f"{', '.join(labels)} {'are' if len(labels) > 1 else 'is'} {place}"
            for place, labels in places.items()
        ]
        output = f"W_o is {_listed(self.outputs)}" if self.outputs else "it applies no W_o"
        yield f"{'; '.join(found)}; {output}."
        shared = f", which share the keys and values of {heads // group}" if group > 1 else ""
        yield f"It has {heads} {'head' if heads == 1 else 'heads'} of size {d_k}{shared}."
        if self.unused:
            yield f"These have no effect: {', '.join(self.unused)}."


def _listed(matrices: list[_Matrix]) -> str:
    first, *others = matrices
    return f"{first.name} and {len(others)} more" if others else first.name


def _block_diagonal(w: np.ndarray, slices: int) -> np.ndarray:
    """The matrix for the whole input, from one whose heads each read a slice of it."""
    blocks = np.kron(np.eye(slices), np.ones((len(w) - 1, w.shape[1] // slices)))
    return np.vstack([np.tile(w[:-1], (slices, 1)) * blocks, w[-1]])


def _for_each_head(w: np.ndarray, heads: int, group: int, axis: int) -> np.ndarray:
    """GQA: a KV head's columns for each query head, whether neighbours share it or not."""
    if group == 1:
        return w
    kv_heads = np.expand_dims(w.reshape(len(w), heads // group, -1), axis + 1)
    return kv_heads.repeat(group, axis + 1).reshape(len(w), -1)
