"""`headwise.check`: is a learner's own code right, and if not, what is the mistake?"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from headwise.core.arrays import is_tensor
from headwise.tutorial.grader import attention, instances, modules, reshapes
from headwise.tutorial.grader.conventions import CHOICES, Fixed
from headwise.tutorial.grader.learner import Attempt, Learner, contained, describe
from headwise.tutorial.grader.parameters import Caller, role_of, sizes_among
from headwise.tutorial.grader.report import Report, example_of

__all__ = ["check"]

SIGNATURES = {
    "attention": "(q, k, v[, mask])",
    "layer": "(x, w_q, w_k, w_v, w_o, n_heads[, mask])",
    "split": "(x, n_heads)",
    "merge": "(x[, n_heads])",
}
KINDS = "; ".join(f"{kind} {form}" for kind, form in SIGNATURES.items())


def check(
    fn: Callable[..., Any],
    kind: str | None = None,
    *,
    library: str | None = None,
    mask: str | None = None,
    layout: str | None = None,
    weights: str | None = None,
) -> Report:
    """Try a function, a module or a module's class against the reference.

    The report says under which conventions it is right. A mistake is named only if it reproduces
    the code's numbers. A module is copied, and stays as it was.

    >>> check(lambda x, n_heads: x.reshape(len(x), n_heads, x.shape[1], -1), "split").mistake
    'split_without_transpose'

    Args:
        kind: For a function: "attention" for (q, k, v[, mask]), "layer" for (x, w_q, w_k, w_v,
            w_o, n_heads[, mask]), "split" or "merge". By default the signature decides.
        library: "numpy" or "torch". By default NumPy, unless `fn` runs only on tensors.
        mask: What the mask must mean: True is "visible" or "hidden"; or it is "additive", a
            (batch, n_k) "padding" mask, or "lengths". By default any of them will do.
        layout: "bhnd" for (batch, heads, n, d), or "bnhd". By default either.
        weights: A layer's matrices are "in_out" or "out_in". By default either.
    """
    fixed = {"mask": mask, "layout": layout, "weights": weights}
    allowed = {"library": ("numpy", "torch"), "kind": tuple(SIGNATURES), **CHOICES}
    for name, value in {"library": library, "kind": kind, **fixed}.items():
        if value is not None and value not in allowed[name]:
            raise ValueError(f"{name} must be one of {', '.join(allowed[name])}, got {value!r}")
    if not callable(fn) and not hasattr(fn, "forward"):
        raise TypeError(f"check takes a function, a module or a module's class, got {fn!r}")
    with contained():
        if isinstance(fn, type):
            report = _check_class(fn, kind, library, fixed)
        else:
            report = _check_instance(fn, kind, library, fixed, {})
    unused = [name for name, value in fixed.items() if value and not report.conventions[name]]
    notes = [f'{name}="{fixed[name]}" does not apply to it.' for name in unused if report.ok]
    return replace(report, notes=(*report.notes, *notes))


def _check_class(cls: type, kind: str | None, library: str | None, fixed: Fixed) -> Report:
    if not hasattr(cls, "forward") and not any("__call__" in vars(c) for c in cls.__mro__):
        raise TypeError(f"check takes a function or a module, but {cls.__name__} has no forward")
    arguments: dict[str, Any] = {}
    try:
        arguments, sizes = instances.constructor_arguments(cls)
        instance = cls(**arguments)
    except (Exception, SystemExit) as error:
        advice = (
            f"It could not be built. If it needs other arguments, pass an instance: "
            f"check({cls.__name__}(...)). For the command, assign one to a name in the file."
        )
        unknown = isinstance(error, instances.UnknownSetting)
        problem = f"{error}." if unknown else f"It raised {describe(error)}"
        return _not_called(cls.__name__, library, problem, *_built(cls, arguments), advice)
    report = _check_instance(instance, kind, library, fixed, sizes_among(sizes))
    return replace(report, notes=(*_built(cls, arguments), *report.notes))


def _built(cls: type, arguments: dict[str, Any]) -> list[str]:
    shown = {
        name: "..." if isinstance(x, instances.Settings) else repr(x)
        for name, x in arguments.items()
    }
    given = ", ".join(f"{name}={x}" for name, x in shown.items())
    return [f"Called as {cls.__name__}({given})."] * bool(arguments)


def _not_called(name: str, library: str | None, problem: str, *notes: str) -> Report:
    example = example_of(Attempt({}, None, problem), None)
    return Report(name, "module", library or "torch", (), example, notes, "unjudged")


def _check_instance(
    fn: Any, kind: str | None, library: str | None, fixed: Fixed, sizes: dict[str, int]
) -> Report:
    if inspect.ismethod(fn) and fn.__name__ in ("forward", "__call__"):
        fn = fn.__self__
    owner = fn.__self__ if inspect.ismethod(fn) else fn
    if inspect.isroutine(owner) or not (instances.is_module(owner) or _has_weights(owner)):
        return _check_function(fn, kind, library, fixed, sizes)
    name = type(owner).__name__
    try:
        twin = instances.copy_of(owner)
    except Exception as error:
        return _not_called(name, library, f"It could not be copied: {describe(error)}")
    if owner is not fn:
        return _check_function(getattr(twin, fn.__name__), kind, library, fixed, sizes)
    if kind not in ("split", "merge") and _has_weights(twin):
        on_tensors = any(map(is_tensor, instances.weights_in(twin).values()))
        learner = Learner(twin, library or ("torch" if on_tensors else "numpy"))
        report = modules.grade(learner, twin, fixed, sizes_among(vars(twin)) | sizes)
        if report is not None:
            return _located(report, learner)
    if not kind and len(Learner(twin).required) == 1:
        problem = "It holds no matrices. Make its layers in __init__, and keep them on self."
        return _not_called(name, library, problem)
    return _check_function(twin, kind, library, fixed, sizes)


def _check_function(
    fn: Any, kind: str | None, library: str | None, fixed: Fixed, sizes: dict[str, int]
) -> Report:
    learner = Learner(fn, library or "numpy")
    declared = sizes_among(learner.surroundings()) | sizes
    if isinstance(fn, partial):
        declared |= sizes_among(fn.keywords)
    learners = [learner]
    if library is None and sys.modules.get("torch"):
        learners.insert(not learner.mentions_torch(), Learner(fn, "torch"))
    kinds, reports = [kind] if kind else _kinds_of(learner, declared), []
    for learner in learners:
        reports += [_grade(learner, kind, fixed, declared) for kind in kinds]
        if any(_progress(report := max(reports, key=_progress))):
            break
    if len(kinds) > 1 and report.verdict == "unjudged" and not reshapes.is_factory(learner):
        raise _unknown_kind(learner)
    return _located(report, learner)


def _has_weights(owner: Any) -> bool:
    weights = instances.weights_in(owner).values()
    return not isinstance(owner, partial) and any(
        instances.is_lazy(x) or x.ndim > 1 for x in weights
    )


def _grade(learner: Learner, kind: str, fixed: Fixed, declared: dict[str, int]) -> Report:
    if kind in ("split", "merge"):
        return reshapes.grade(learner, kind, fixed, declared)
    return attention.grade_function(Caller(learner, kind), kind, fixed, declared)


def _progress(report: Report) -> tuple[bool, ...]:
    ran = report.example is not None and report.example.got is not None
    return report.ok, bool(report.mistakes), report.verdict == "wrong", ran


def _located(report: Report, learner: Learner) -> Report:
    """Code that ran has no failing line, so point to where it starts."""
    if report.verdict != "unjudged" or not _progress(report)[-1] or not learner.definition():
        return report
    return replace(report, notes=(*report.notes, f"It ran without an error {learner.definition()}"))


def _kinds_of(learner: Learner, declared: dict[str, int]) -> list[str]:
    """What its signature and its name allow. Of a split and a merge, the results decide."""
    name, roles = learner.name.lower(), [role_of(p.name) for p in learner.required]
    required = sum(role not in ("d_k", "d_v", "d_model", "dropout", "training") for role in roles)
    if "w_q" in roles or "w_qkv" in roles:
        return ["layer"]
    if {"q", "k", "v"} <= set(roles) and required < 7:
        return ["attention"]
    if required < 5 and "attention" not in name:
        if "split" in name:
            return ["split"]
        if any(word in name for word in ("merge", "combine", "concat", "join")):
            return ["merge"]
    if required in (3, 4):
        return ["attention"]
    if required in (6, 7) or (required == 5 and len(learner.positional) > 5):
        return ["layer"]
    if "n_heads" in roles or "n_heads" in declared:
        return ["split", "merge"]
    raise _unknown_kind(learner)


def _unknown_kind(learner: Learner) -> ValueError:
    return ValueError(f"cannot infer what {learner.name} computes; set kind to one of: {KINDS}")
