"""Which parameter of a learner's code takes what: by its name, or else by its position."""

import re
from inspect import Parameter
from itertools import takewhile
from typing import Any

import numpy as np

from headwise.layer import split_heads
from headwise.tutorial.grader.conventions import FLAG, Convention
from headwise.tutorial.grader.exercises import Exercise, Task
from headwise.tutorial.grader.learner import Attempt, Learner

# Each role's usual names, in lower case and without underscores. The first match counts.
_NAMES = {
    "mask": r"(?!head|enc|context|memory|cross|query|drop|return|output|no).*(mask|causal).*"
    r"|(valid|seq|key|src)?(lens|lengths)|validlen(gth)?",
    "dropout": r".*drop.*",
    "training": r"(is)?train(ing)?",
    "q": r"q|query|queries",
    "k": r"k|keys?",
    "v": r"v|values?",
    "context": r"context|memory|x?kv|keyvalues?(states)?|enc(oder)?(out(puts?)?|(hidden)?states)",
    "w_q": r"wq(uery)?|q(uery)?w(eights?)?",
    "w_k": r"wk(ey)?|k(ey)?w(eights?)?",
    "w_v": r"wv(alue)?|v(alue)?w(eights?)?",
    "w_qkv": r"wqkv|qkvw(eights?)?",
    "w_o": r"wo(ut(put)?)?|o(ut(put)?)?w(eights?)?",
    "n_heads": r"(n|num|numberof)(attention|attn|q|query)?heads?|heads|head(s?num|count)",
    "n_kv_heads": r"(n|num)?(kv|keyvalue)(heads?|groups)",
    "d_k": r"d(im)?(k|key|head)|(attention)?head(dim|size)|keydim|depth|dimperhead",
    "d_v": r"d(im)?(v|value)|valuedim",
    "d_model": r"d(im)?(model|embed)|(model|emb|embed|embedding|hidden|hid)(dim|size)|nemb(e?d)?"
    r"|numhiddens",
}
SIZE_ROLES = "n_heads", "d_k", "d_v", "d_model"
_NOT_MASKS = "scale", "bias", "rng", "key", "d_", "dim", "temp", "cache", "past", "pos", "freq"


def role_of(name: str, names: dict[str, str] = _NAMES) -> str | None:
    plain = name.lower().replace("_", "")
    return next((role for role, pattern in names.items() if re.fullmatch(pattern, plain)), None)


def sizes_among(variables: dict[str, Any]) -> dict[str, int]:
    """The sizes that code has settled on, such as a global `d_k`, or `self.num_heads`."""
    numbers = {role_of(name): x for name, x in variables.items() if type(x) is int and x > 0}
    return {role: numbers[role] for role in SIZE_ROLES if role in numbers}


class _NoDropout(float):
    """A rate of 0 that is also a dropout layer, since a parameter may want either."""

    def __call__(self, x: Any) -> Any:
        return x


class Caller:
    """Calls the code with an exercise, in the form that its signature asks for."""

    def __init__(self, learner: Learner, kind: str) -> None:
        self.learner = learner
        named = [p for p in learner.parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        unnumbered = (
            p for p in named if type(p.default) not in (int, float)
        )  # not mask_value=-1e9
        self.masks = [p for p in unnumbered if role_of(p.name) == "mask"]
        self._required = [p.name for p in named if p.default is p.empty]
        self._roles: dict[str, str] = {}
        for p in named:
            role = role_of(p.name)
            if role and role != "mask" and not self.takes(role) and _wants(kind, role, p):
                self._roles[p.name] = role

        free = [p for p in learner.positional if p.name not in self._roles and p not in self.masks]
        self._unplaced = self._missing(kind, sum(p.default is p.empty for p in free))
        while free and self._unplaced:
            self._roles[free.pop(0).name] = self._unplaced.pop(0)
        for p in free[:1]:
            could_be_mask = p.default is p.empty or (p.default is None and kind != "module")
            if could_be_mask and not self.masks and not p.name.startswith(_NOT_MASKS):
                self.masks = [p]
        self.masks.sort(key=is_flag)
        known = *self._roles, *(p.name for p in self.masks)
        if unknown := ", ".join(name for name in self._required if name not in known):
            raise ValueError(f"unknown parameters of {learner.name} need defaults: {unknown}")

        roles = [*self._roles.values(), *self._unplaced]
        matrices = "".join(role[2:] for role in roles if role.startswith("w_"))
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

    def drop_guessed_mask(self) -> bool:
        """Take no mask after all, if only its position suggested that an optional one is a mask."""
        mask = self.first_mask
        if mask is None or role_of(mask.name) == "mask" or mask.default is mask.empty:
            return False
        self.masks = []
        return True

    def takes(self, role: str) -> bool:
        return role in self._roles.values()

    def _missing(self, kind: str, free: int) -> list[str]:
        """The roles that go by position. `free` counts the required parameters without one."""
        wanted = ["q", "k", "v"]
        if kind == "layer":
            separate = ["w_q", "w_k", "w_v"] * (not self.takes("w_qkv"))
            wanted = ["q", *separate, "w_o", "n_heads"]
        missing = [role for role in wanted if not self.takes(role)]
        if kind == "module":
            return missing[: 1 if self.takes("context") else max(free, not self.takes("q"))]
        # A layer may lack W_o, and have one head or take a head size in place of their number.
        for role in "n_heads", "w_o":
            if self.learner.positional and free < len(missing) and role in missing:
                missing.remove(role)
        return missing

    def attempt(
        self, exercise: Exercise, convention: Convention, mask: Parameter | None
    ) -> Attempt:
        """`mask` is the parameter that gets the mask."""
        sizes, weights = exercise.sizes, exercise.weights
        q, k, v = map(convention.arrange, (exercise.q, exercise.k, exercise.v))
        values: dict[str, Any] = {"q": q, "k": k, "v": v, "context": k}
        if self.context_is_optional and exercise.k is exercise.q:
            values = {"q": q}
        for parts in ("q", "k", "v", "qkv", "o") if self.task.matrices else ():
            if all(part in self.task.matrices for part in parts):
                w = np.hstack([getattr(weights, part) for part in parts])
                values[f"w_{parts}"] = w.T if convention.weights == "out_in" else w
        values |= {"n_heads": sizes.heads, "d_k": sizes.d_k, "d_v": sizes.d_v}
        values |= {"d_model": sizes.heads * sizes.d_k, "dropout": _NoDropout(), "training": False}

        roles = *self._roles.values(), *self._unplaced
        inputs = {role: x for role, x in values.items() if role in roles and role in _SHOWN}
        if self.task.inputs == 1 or "context" in roles:
            inputs = {"x": inputs.pop("q"), **inputs}
        keywords = {name: values[role] for name, role in self._roles.items() if role in values}
        keywords |= {p.name: None for p in self.masks if p.name in self._required}
        if mask and convention.mask and exercise.mask is not None:
            keywords[mask.name] = inputs["mask"] = convention.mask.encode(np.array(exercise.mask))
        elif mask and convention.mask == FLAG and mask.default is not None:
            keywords[mask.name] = False
        leading = takewhile(keywords.__contains__, (p.name for p in self.learner.positional))
        arguments = [*map(keywords.pop, leading), *(values[role] for role in self._unplaced)]
        attempt = self.learner.attempt(inputs, *arguments, **keywords)
        merged = sizes.batch, sizes.n_q, sizes.heads * sizes.d_v
        if attempt.got is not None and q.ndim == 4 and attempt.got.shape == merged:  # it may merge
            return attempt._replace(got=convention.arrange(split_heads(attempt.got, sizes.heads)))
        return attempt


_SHOWN = "q", "k", "v", "context", "w_q", "w_k", "w_v", "w_qkv", "w_o", "n_heads"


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


def is_flag(p: Parameter) -> bool:
    """Whether a mask parameter is a switch, such as `causal=False`."""
    switch = isinstance(p.default, bool) or p.annotation in (bool, "bool")
    return switch or p.name.endswith("causal")


def is_scale(p: Parameter) -> bool:
    """Whether the caller is meant to pass the scale, as with `scale=1.0`."""
    return type(p.default) in (int, float) and p.name.startswith(("scal", "temp"))
