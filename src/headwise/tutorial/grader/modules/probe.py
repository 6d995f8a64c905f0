"""Running a module on one input, with some of its weights changed."""

from typing import Any

import numpy as np

from headwise.core.arrays import is_tensor
from headwise.tutorial.grader.conventions import Convention
from headwise.tutorial.grader.exercises import Exercise, agree
from headwise.tutorial.grader.parameters import Caller

Change = tuple[np.ndarray, Any]  # a view of the module's own numbers, and values to try there


class Unmodelled(Exception):
    """The module is not plain attention, as far as the experiments tell."""


class Probe:
    """It sets the weights to random numbers, so that none is 0 or 1 by its initialisation."""

    def __init__(
        self, caller: Caller, exercise: Exercise, convention: Convention, weights: dict[str, Any]
    ) -> None:
        self.caller, self.exercise, self.convention = caller, exercise, convention
        self.arrays = {
            name: x.detach().numpy() if is_tensor(x) else x for name, x in weights.items()
        }
        self._rng = np.random.default_rng(0)
        for array in self.arrays.values():
            spread = exercise.q.shape[-1] ** -0.5 if array.ndim > 1 else 0.5
            array[...] = self.noise(array) * spread

    def noise(self, like: np.ndarray) -> np.ndarray:
        return self._rng.standard_normal(like.shape, np.float32)

    def run(self, exercise: Exercise, *changes: Change) -> np.ndarray:
        """The result, as (batch, n, d)."""
        saved = [view.copy() for view, _ in changes]
        for view, values in changes:
            view[...] = values
        got = self.caller.attempt(exercise, self.convention, self.caller.first_mask).got
        for (view, _), values in zip(changes, saved, strict=True):
            view[...] = values
        if got is None:
            raise Unmodelled("it fails on some values of its weights")
        return self.convention.restore(got)

    def adds_its_input(self) -> bool:
        """With every weight at 0, only a residual connection is left."""
        zeros = [(array, 0) for array in self.arrays.values()]
        return agree(self.run(self.exercise, *zeros), self.exercise.q)
