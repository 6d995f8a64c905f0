"""Checking a function: which kind it is, on which library, and for which sizes."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from headwise.tutorial.grader import judge, reshapes
from headwise.tutorial.grader.conventions import Fixed
from headwise.tutorial.grader.exercises import ExerciseSizes
from headwise.tutorial.grader.names import is_about_positions, role_of, sizes_among
from headwise.tutorial.grader.parameters import Caller, UnknownParameters
from headwise.tutorial.grader.report import Report, unjudged
from headwise.tutorial.grader.search import MistakeSearch
from headwise.tutorial.grader.submission import Submission

SIGNATURES = {
    "attention": "(q, k, v[, mask])",
    "layer": "(x, w_q, w_k, w_v, w_o, n_heads[, mask])",
    "split": "(x, n_heads)",
    "merge": "(x[, n_heads])",
}
KINDS = "; ".join(f"{kind} {form}" for kind, form in SIGNATURES.items())

_HEAD_SIZE = ExerciseSizes().d_k
# Head sizes that code may be written for, and the most mistakes to look for at each.
_USUAL_HEAD_SIZES = {8: 0, 16: 0, 32: 0, 128: 0, 64: 1}


def check_function(
    fn: Callable[..., Any],
    kind: str | None,
    library: str | None,
    fixed: Fixed,
    declared: dict[str, int],
) -> Report:
    """`declared` has the sizes that the code is known to be written for, by role."""
    submission = Submission(fn, library or "numpy")
    declared = sizes_among(submission.surroundings()) | declared
    if isinstance(fn, partial):
        declared |= sizes_among(fn.keywords)
    declared.pop("length", None)
    libraries = [submission.library]
    if library is None and sys.modules.get("torch"):
        libraries = ["torch", "numpy"] if submission.mentions_torch() else ["numpy", "torch"]
    kinds = [kind] if kind else _kinds_of(submission, declared)
    reports = []
    for library in libraries:
        reports += [_grade(Submission(fn, library), kind, fixed, declared) for kind in kinds]
        best = max(reports, key=_progress)
        if any(_progress(best)):
            break
    if len(kinds) > 1 and best.verdict == "unjudged" and not reshapes.is_factory(submission):
        raise _unknown_kind(submission)
    return judge.with_definition(best, submission)


def _progress(report: Report) -> tuple[bool, ...]:
    return report.ok, bool(report.mistakes), report.verdict == "wrong", report.ran


def _grade(submission: Submission, kind: str, fixed: Fixed, declared: dict[str, int]) -> Report:
    if kind in ("split", "merge"):
        return reshapes.grade(submission, kind, fixed, declared)
    try:
        caller = Caller(submission, kind)
    except UnknownParameters as error:
        return unjudged(submission.name, kind, submission.library, str(error))
    heads, d_k = _heads_and_their_size(caller, declared)
    batch = 3 if heads == 2 else 2

    def sizes(d_k: int) -> ExerciseSizes:
        return ExerciseSizes(batch, heads, d_k=d_k, d_v=d_k)

    def judge_at(d_k: int, any_d_k: bool = False) -> judge.Judge:
        search = MistakeSearch(caller, caller.first_mask, sizes(d_k), any_d_k=any_d_k)
        return judge.Judge(search, kind, fixed)

    if d_k:
        return judge.grade(caller, kind, fixed, sizes(d_k)).with_conditions(f"d_k is {d_k}")
    report = judge.grade(caller, kind, fixed, sizes(_HEAD_SIZE), any_d_k=True)
    if report.verdict != "unjudged" or judge_at(_HEAD_SIZE, any_d_k=True).is_right_without_a_mask():
        return report
    for d_k, most in _USUAL_HEAD_SIZES.items():  # it may divide by a number of its own
        found = judge_at(d_k).explained(most)
        if found is None or found.verdict == "unjudged":
            continue
        if not any("scale" in mistake for mistake in found.mistakes):
            return judge.grade(caller, kind, fixed, sizes(d_k)).with_conditions(f"d_k is {d_k}")
    return report


def _heads_and_their_size(caller: Caller, declared: dict[str, int]) -> tuple[int, int]:
    """The size is 0 if the code is not written for one."""
    merged, d_model = caller.task.merged, declared.get("d_model", 0)
    can_be_told = caller.takes("n_heads") or caller.takes("d_k") or not caller.submission.positional
    if "n_heads" in declared:
        heads = declared["n_heads"]
    elif merged and not can_be_told:
        heads = 1
    else:
        heads = 4 if d_model % 3 else 3
    splits_d_model = merged or "n_heads" in declared
    return heads, declared.get("d_k", d_model // heads if splits_d_model else 0)


def _kinds_of(submission: Submission, declared: dict[str, int]) -> list[str]:
    """What its signature and its name allow. Of a split and a merge, the results decide."""
    name, roles = submission.name.lower(), [role_of(p.name) for p in submission.required]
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
    if required in (3, 4) or any(is_about_positions(p.name) for p in submission.required):
        return ["attention"]
    if required in (6, 7) or (required == 5 and len(submission.positional) > 5):
        return ["layer"]
    if "n_heads" in roles or "n_heads" in declared:
        return ["split", "merge"]
    raise _unknown_kind(submission)


def _unknown_kind(submission: Submission) -> ValueError:
    return ValueError(f"cannot infer what {submission.name} computes; set kind to one of: {KINDS}")
