"""`headwise.check`: is a learner's own code right, and if not, what is the mistake?"""

import inspect
from collections.abc import Callable
from typing import Any, Literal

from headwise.tutorial.grader.conventions import (
    CHOICES,
    Fixed,
    LayoutChoice,
    MaskChoice,
    WeightsChoice,
)
from headwise.tutorial.grader.functions import SIGNATURES
from headwise.tutorial.grader.modules.classes import check_class
from headwise.tutorial.grader.modules.instances import check_instance
from headwise.tutorial.grader.report import Report, unjudged
from headwise.tutorial.grader.submission import contained

__all__ = ["check"]

# By package. Their modules keep their weights where check cannot change them.
OTHER_FRAMEWORKS = {
    "flax": "Flax",
    "haiku": "Haiku",
    "equinox": "Equinox",
    "keras": "Keras",
    "tf_keras": "Keras",
    "tensorflow": "TensorFlow",
    "mlx": "MLX",
    "paddle": "PaddlePaddle",
}


def check(
    fn: Callable[..., Any],
    kind: Literal["attention", "layer", "split", "merge"] | None = None,
    *,
    library: Literal["numpy", "torch"] | None = None,
    mask: MaskChoice | None = None,
    layout: LayoutChoice | None = None,
    weights: WeightsChoice | None = None,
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
    fixed: Fixed = {"mask": mask, "layout": layout, "weights": weights}
    allowed = {"library": ("numpy", "torch"), "kind": tuple(SIGNATURES), **CHOICES}
    for name, value in {"library": library, "kind": kind, **fixed}.items():
        if value is not None and value not in allowed[name]:
            raise ValueError(f"{name} must be one of {', '.join(allowed[name])}, got {value!r}")
    if not callable(fn) and not hasattr(fn, "forward"):
        raise TypeError(f"check takes a function, a module or a module's class, got {fn!r}")
    if not kind and (package := _other_framework_of(fn)):
        return in_other_framework(getattr(fn, "__name__", type(fn).__name__), package)
    with contained():
        if isinstance(fn, type):
            report = check_class(fn, kind, library, fixed)
        else:
            report = check_instance(fn, kind, library, fixed, {})
    unused = [name for name, value in fixed.items() if value and not report.conventions[name]]
    if not report.ok:
        return report
    return report.with_notes(*(f'{name}="{fixed[name]}" does not apply to it.' for name in unused))


def _other_framework_of(code: Any) -> str | None:
    if inspect.ismethod(code) and code.__name__ in ("call", "__call__"):
        code = code.__self__
    bases = inspect.getmro(code if isinstance(code, type) else type(code))
    packages = (base.__module__.partition(".")[0] for base in bases)
    return next((package for package in packages if package in OTHER_FRAMEWORKS), None)


def in_other_framework(name: str, package: str) -> Report:
    reason = (
        f"It is written in {OTHER_FRAMEWORKS[package]}, and check takes modules only in torch and "
        "NumPy. You can check a function of (q, k, v) that accepts NumPy arrays."
    )
    return unjudged(name, "module", package, reason)
