"""Which parameter of a learner's attention or layer takes what: by its name, or else position."""

from itertools import product, takewhile
from typing import Any

import numpy as np

from headwise.tutorial.grader.exercises import Exercise, MaskKind
from headwise.tutorial.grader.learner import Attempt, Learner

_INPUTS = {"attention": ("q", "k", "v"), "layer": ("x", "w_q", "w_k", "w_v", "w_o", "n_heads")}

# Each role's usual names, in lower case and without underscores.
_HEAD_SIZE = "dk", "dkey", "dhead", "headdim", "headsize", "keydim", "depth"
_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    "attention": {
        "q": ("q", "query", "queries"),
        "k": ("k", "key", "keys"),
        "v": ("v", "value", "values"),
        "d_k": _HEAD_SIZE,
    },
    "layer": {
        "w_q": ("wq", "wquery"),
        "w_k": ("wk", "wkey"),
        "w_v": ("wv", "wvalue"),
        "w_o": ("wo", "wout"),
        "n_heads": ("nheads", "numheads", "nhead", "heads"),
        "d_model": ("dmodel", "embeddim"),
        "d_k": _HEAD_SIZE,
    },
}
_NOT_MASKS = "drop", "scale", "bias", "rng", "key", "d_", "dim", "temp"


def is_size(name: str) -> bool:
    return _role("layer", name) in ("d_k", "d_model")


def _role(kind: str, name: str) -> str | None:
    if "mask" in name.lower():
        return "mask"
    if name in ("causal", "is_causal"):
        return "causal"
    plain = name.lower().replace("_", "")
    return next((role for role, names in _NAMES[kind].items() if plain in names), None)


class Caller:
    """Calls the function with an exercise, in the form that its signature asks for."""

    def __init__(self, learner: Learner, kind: str) -> None:
        self._learner = learner
        by_name = [p for p in learner.parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._roles: dict[str, str] = {}
        for p in by_name:
            role = _role(kind, p.name)
            if role and not self.takes(role):
                self._roles[p.name] = role

        # Roles that no name matches go by position. A head size can replace n_heads.
        self._unplaced = [role for role in _INPUTS[kind] if not self.takes(role)]
        free = [p for p in learner.positional if p.name not in self._roles]
        too_few = sum(p.default is p.empty for p in free) < len(self._unplaced)
        if too_few and self.takes("d_k") and "n_heads" in self._unplaced:
            self._unplaced.remove("n_heads")
        while free and self._unplaced:
            self._roles[free.pop(0).name] = self._unplaced.pop(0)
        for p in free[:1]:
            could_be_mask = p.default is p.empty or p.default is None
            if could_be_mask and not self.takes("mask") and not p.name.startswith(_NOT_MASKS):
                self._roles[p.name] = "mask"

        required = [p.name for p in by_name if p.default is p.empty]
        if unknown := ", ".join(name for name in required if name not in self._roles):
            raise ValueError(f"unknown parameters of {learner.name} need defaults: {unknown}")
        self._needs_mask = any(self._roles[name] == "mask" for name in required)

    def takes(self, role: str) -> bool:
        return role in self._roles.values()

    def mask_suites(self) -> list[tuple[MaskKind, ...]]:
        """The sets of masks to try. A function that takes none may still be causal by itself."""
        if self.takes("mask"):
            return [("all" if self._needs_mask else "none", "random", "causal")]
        return [("none", "causal")] if self.takes("causal") else [("none",), ("causal",)]

    def attempt(self, exercise: Exercise) -> Attempt:
        """The first call that does not raise, among the forms of the mask; or else the first."""
        masks = _mask_forms(exercise) if self.takes("mask") else [None]
        attempts = (self._call(exercise, mask) for mask in masks)
        first = next(attempts)
        return next((a for a in attempts if a.error is None), first) if first.error else first

    def _call(self, exercise: Exercise, mask: np.ndarray | None) -> Attempt:
        width = next(iter(exercise.inputs.values())).shape[-1]  # of q, or of x
        values: dict[str, Any] = exercise.inputs | {
            "d_k": width // exercise.inputs.get("n_heads", 1),
            "d_model": width,
            "causal": exercise.mask is not None and not self.takes("mask"),
            "mask": mask,
        }
        keywords = {
            name: values[role] for name, role in self._roles.items() if values[role] is not None
        }
        leading = takewhile(keywords.__contains__, (p.name for p in self._learner.positional))
        arguments = [*map(keywords.pop, leading), *(values[role] for role in self._unplaced)]
        return self._learner.attempt(exercise, *arguments, **keywords)


def _mask_forms(exercise: Exercise) -> list[np.ndarray | None]:
    """One mask in the shapes and dtypes that different functions expect."""
    mask, first = exercise.mask, next(iter(exercise.inputs.values()))
    if mask is None:
        return [None]
    leads = [(), (len(first),), (len(first), 1)] if first.ndim > 2 else [()]
    forms = product(leads, (bool, np.float64))  # torch refuses `1 - mask` for booleans
    return [np.broadcast_to(mask, (*lead, *mask.shape)).astype(dtype) for lead, dtype in forms]
