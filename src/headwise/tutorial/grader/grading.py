"""`headwise.check`: is a learner's own function right, and if not, what is the mistake?"""

import sys
from collections.abc import Callable
from typing import Any

from headwise.tutorial.grader import attention, reshapes
from headwise.tutorial.grader.learner import Learner
from headwise.tutorial.grader.parameters import is_size
from headwise.tutorial.grader.report import Report

__all__ = ["check"]

SIGNATURES = {
    "attention": "(q, k, v[, mask])",
    "layer": "(x, w_q, w_k, w_v, w_o, n_heads[, mask])",
    "split": "(x, n_heads)",
    "merge": "(x[, n_heads])",
}
KINDS = "; ".join(f"{kind} {form}" for kind, form in SIGNATURES.items())


def check(fn: Callable[..., Any], kind: str | None = None, *, library: str | None = None) -> Report:
    """Try `fn` against the reference. A mistake is named only if it reproduces `fn`'s numbers.

    >>> check(lambda x, n_heads: x.reshape(len(x), n_heads, x.shape[1], -1), "split").mistake
    'split_without_transpose'

    Args:
        kind: "attention" for (q, k, v[, mask]), "layer" for (x, w_q, w_k, w_v, w_o, n_heads
            [, mask]), "split" or "merge". By default the signature decides.
        library: "numpy" or "torch". By default NumPy, unless `fn` runs only on tensors.
    """
    if library not in (None, "numpy", "torch"):
        raise ValueError(f"library must be 'numpy' or 'torch', got {library!r}")
    if kind is not None and kind not in SIGNATURES:
        raise ValueError(f"kind must be one of {', '.join(SIGNATURES)}, got {kind!r}")
    learner = Learner(fn, library or "numpy")
    kind = kind or _kind_of(learner)
    grade = reshapes.grade if kind in ("split", "merge") else attention.grade
    report = grade(learner, kind)
    if library is None and _never_ran(report) and sys.modules.get("torch"):
        on_tensors = grade(Learner(fn, "torch"), kind)
        if not _never_ran(on_tensors) or learner.mentions_torch():
            return on_tensors
    return report


def _never_ran(report: Report) -> bool:
    return report.example is not None and report.example.got is None and not report.mistakes


def _kind_of(learner: Learner) -> str:
    name = learner.name.lower()
    required = sum(not is_size(p.name) for p in learner.required)
    if required < 5 and "attention" not in name:
        if "split" in name:
            return "split"
        if any(word in name for word in ("merge", "combine", "concat", "join")):
            return "merge"
    if required in (3, 4):
        return "attention"
    if required in (6, 7) or (required == 5 and len(learner.positional) > 5):
        return "layer"
    raise ValueError(f"cannot infer what {learner.name} computes; set kind to one of: {KINDS}")
