"""Which parameter of a learner's attention or layer takes what: by its name, or else its place."""

from typing import Any

from headwise.tutorial.grader.exercises import Exercise
from headwise.tutorial.grader.learner import Learner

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


class Parameters:
    def __init__(self, learner: Learner, kind: str) -> None:
        self._positional = [p.name for p in learner.positional]
        by_name = [p for p in learner.parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._roles: dict[str, str] = {}
        for p in by_name:
            role = _role(kind, p.name)
            if role and not self.takes(role):
                self._roles[p.name] = role

        # What no name claims goes by place. A head size can stand in for the number of heads.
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
        if unknown := [name for name in required if name not in self._roles]:
            raise ValueError(
                f"check does not know what to pass to {learner.name} as {', '.join(unknown)}; "
                "give it a default value"
            )
        self.needs_mask = any(self._roles[name] == "mask" for name in required)

    def takes(self, role: str) -> bool:
        return role in self._roles.values()

    def bind(self, exercise: Exercise, mask: Any = None) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of one call. `mask` is the exercise's, in the form to be tried."""
        sizes = exercise.sizes
        values = exercise.inputs | {
            "d_k": sizes.d_k,
            "d_model": sizes.heads * sizes.d_k,
            "causal": exercise.mask is not None and not self.takes("mask"),
            "mask": mask,
        }
        keywords = {
            name: values[role] for name, role in self._roles.items() if values[role] is not None
        }
        arguments = []
        for name in self._positional:
            if name not in keywords:
                break
            arguments.append(keywords.pop(name))
        return arguments + [values[role] for role in self._unplaced], keywords
