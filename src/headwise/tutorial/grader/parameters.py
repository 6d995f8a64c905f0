"""Which parameter of a learner's code takes what: by its name, or else by its position."""

from inspect import Parameter
from itertools import takewhile
from typing import Any

import numpy as np

from headwise.layer import split_heads
from headwise.tutorial.grader import names
from headwise.tutorial.grader.conventions import FLAG, Convention
from headwise.tutorial.grader.exercises import Exercise, Task
from headwise.tutorial.grader.names import SIZE_ROLES, role_of
from headwise.tutorial.grader.submission import Attempt, Submission

_SHOWN_ROLES = "q", "k", "v", "context", "w_q", "w_k", "w_v", "w_qkv", "w_o", "n_heads"


class UnknownParameters(Exception):
    """The code requires arguments for which check has no value."""


class _NoDropout(float):
    """A rate of 0 that is also a dropout layer, since a parameter may want either."""

    def __call__(self, x: Any) -> Any:
        return x


class Caller:
    """Calls the code with an exercise, in the form that its signature asks for."""

    def __init__(self, submission: Submission, kind: str) -> None:
        self.submission = submission
        variadic = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
        self._named = [p for p in submission.parameters if p.kind not in variadic]
        self._required = [p.name for p in self._named if p.default is p.empty]
        self._roles: dict[str, str] = {}  # by parameter
        self.masks: list[Parameter] = []
        for p in self._named:
            role = role_of(p.name)
            if role == "mask" and type(p.default) not in (int, float):  # not mask_value=-1e9
                self.masks.append(p)
            elif role and not self.takes(role) and _wants(kind, role, p):
                self._roles[p.name] = role
        self._for_star_args = self._assign_by_position(kind)
        # `mem_mask` is for the keys in `mem`, so it does nothing while that is not passed.
        absent = {f"{name.removesuffix('s')}_mask" for name in self.never_passed()}
        self.masks = [p for p in self.masks if p.name not in absent or p.default is p.empty]
        self.masks.sort(key=names.is_flag)
        if unknown := [name for name in self._required if not self._passes(name)]:
            raise UnknownParameters(_why_not_called(unknown))

        roles = [*self._roles.values(), *self._for_star_args]
        matrices = "".join(role.removeprefix("w_") for role in roles if role.startswith("w_"))
        inputs = 1 + ("k" in roles or "context" in roles) + ("v" in roles)
        self.task = Task(inputs, kind != "attention" or "n_heads" in roles, matrices)
        # Whether it attends to x itself unless it is given something else.
        self.context_is_optional = any(
            role in ("k", "context") and name not in self._required
            for name, role in self._roles.items()
        )

    @property
    def first_mask(self) -> Parameter | None:
        return self.masks[0] if self.masks else None

    def takes(self, role: str) -> bool:
        return role in self._roles.values()

    def never_passed(self) -> list[str]:
        """The optional parameters behind which there may be code that no call reaches."""
        features = filter(names.is_unused_feature, self._named)
        return [p.name for p in features if not self._passes(p.name)]

    def drop_guessed_mask(self) -> bool:
        """Take no mask after all, if only its position suggested that an optional one is a mask."""
        mask = self.first_mask
        if mask is None or role_of(mask.name) == "mask" or mask.default is mask.empty:
            return False
        self.masks = []
        return True

    def _passes(self, name: str) -> bool:
        return name in self._roles or any(mask.name == name for mask in self.masks)

    def _assign_by_position(self, kind: str) -> list[str]:
        """Give the roles that no name claimed to the parameters in order, and return the rest."""
        unclaimed = [p for p in self.submission.positional if not self._passes(p.name)]
        if kind != "layer":  # whose count of heads may be an int of any name
            unclaimed = list(takewhile(names.could_be_array, unclaimed))
        missing = self._missing_roles(kind, sum(p.default is p.empty for p in unclaimed))
        while unclaimed and missing:
            self._roles[unclaimed.pop(0).name] = missing.pop(0)
        if unclaimed and not self.masks and names.could_be_array(following := unclaimed[0]):
            optional = following.default is None and kind != "module"
            if optional or following.default is following.empty:
                self.masks = [following]
        return missing

    def _missing_roles(self, kind: str, unclaimed: int) -> list[str]:
        """`unclaimed` counts the required parameters that have no role yet."""
        wanted = ["q", "k", "v"]
        if kind == "layer":
            separate = [] if self.takes("w_qkv") else ["w_q", "w_k", "w_v"]
            wanted = ["q", *separate, "w_o", "n_heads"]
        missing = [role for role in wanted if not self.takes(role)]
        if kind == "module":  # it may take x alone, x and a context, or all three
            fewest = 0 if self.takes("q") else 1
            return missing[: 1 if self.takes("context") else max(unclaimed, fewest)]
        # A layer may lack W_o, and have one head or take a head size in place of their number.
        for role in "n_heads", "w_o":
            if self.submission.positional and unclaimed < len(missing) and role in missing:
                missing.remove(role)
        return missing

    def attempt(
        self, exercise: Exercise, convention: Convention, mask: Parameter | None
    ) -> Attempt:
        """`mask` is the parameter that gets the mask."""
        values = self._values(exercise, convention)
        roles = *self._roles.values(), *self._for_star_args
        inputs = {role: x for role, x in values.items() if role in roles and role in _SHOWN_ROLES}
        if self.task.inputs == 1 or "context" in roles:
            inputs = {"x": inputs.pop("q"), **inputs}
        keywords = {name: values[role] for name, role in self._roles.items() if role in values}
        keywords |= {p.name: None for p in self.masks if p.name in self._required}
        if mask and convention.mask and exercise.mask is not None:
            keywords[mask.name] = inputs["mask"] = convention.mask.encode(np.array(exercise.mask))
        elif mask and convention.mask == FLAG and mask.default is not None:
            keywords[mask.name] = False
        leading = takewhile(keywords.__contains__, (p.name for p in self.submission.positional))
        arguments = [*map(keywords.pop, leading), *(values[role] for role in self._for_star_args)]
        attempt = self.submission.attempt(inputs, *arguments, **keywords)

        sizes = exercise.sizes
        merged_heads = attempt.shape == (sizes.batch, sizes.n_q, sizes.heads * sizes.d_v)
        if attempt.got is not None and merged_heads and values["q"].ndim == 4:
            return attempt._replace(got=convention.arrange(split_heads(attempt.got, sizes.heads)))
        return attempt

    def _values(self, exercise: Exercise, convention: Convention) -> dict[str, Any]:
        """By role."""
        q, k, v = map(convention.arrange, (exercise.q, exercise.k, exercise.v))
        values: dict[str, Any] = {"q": q}
        if not self.context_is_optional or exercise.k is not exercise.q:
            values |= {"k": k, "v": v, "context": k}
        for parts in "q", "k", "v", "qkv", "o":
            if set(parts) <= set(self.task.matrices):
                w = np.hstack([getattr(exercise.weights, part) for part in parts])
                values[f"w_{parts}"] = w.T if convention.weights == "out_in" else w
        sizes = exercise.sizes
        values |= {"n_heads": sizes.heads, "d_k": sizes.d_k, "d_v": sizes.d_v}
        values |= {"d_model": sizes.heads * sizes.d_k, "dropout": _NoDropout(), "training": False}
        return values


def _wants(kind: str, role: str, p: Parameter) -> bool:
    """Whether a parameter whose name suggests a role gets that role's value."""
    if role == "dropout":
        return p.default is not None
    if role in ("q", "k", "v", "context"):
        return p.default is None or p.default is p.empty
    if role.startswith("w_"):
        return kind == "layer"
    if role == "n_heads" and kind == "attention":
        return p.default is p.empty
    return role == "training" or (role in SIZE_ROLES and kind != "module")


def _why_not_called(unknown: list[str]) -> str:
    reason = f"It was not called, since check has no value for {' and '.join(unknown)}."
    if any(map(names.is_about_positions, unknown)):
        return (
            f"{reason} It does not model RoPE, position biases or a KV cache. To check the rest, "
            "give each a default of None, and skip the code that uses it in that case."
        )
    return f"{reason} Give {'each' if len(unknown) > 1 else 'it'} a default."
