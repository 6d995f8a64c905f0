"""What `check` found."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from rich.text import Text

from headwise.tutorial.grader.conventions import CHOICES
from headwise.tutorial.grader.mistakes import MISTAKES
from headwise.tutorial.grader.submission import Attempt
from headwise.tutorial.render.screen import Screen
from headwise.viewer.text import plain_numbers, printable

Verdict = Literal["right", "wrong", "unjudged"]
_MOST_SHOWN = 100  # numbers in an array; past that, only its shape is shown
_MOST_NAMED = 6  # unchecked options in the first line
_WRONG_SHAPE = "The result has shape"
_UNMODELLED = (
    "Its numbers are not those of plain attention. It may be wrong, or it may do something that "
    "check does not model, such as RoPE, a position bias or a window. If so, take that out and "
    "check again."
)


class Example(NamedTuple):
    """An input on which the function fails."""

    inputs: dict[str, Any]
    expected: np.ndarray  # empty if a module's matrices were not found
    got: np.ndarray | None  # None if the function gave no array
    problem: str

    @property
    def has_wrong_shape(self) -> bool:
        return self.got is not None and self.problem.startswith(_WRONG_SHAPE)


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    name: str
    kind: str
    library: str
    mistakes: tuple[str, ...] = ()
    example: Example | None = None
    notes: tuple[str, ...] = ()
    verdict: Verdict = "right"
    conventions: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(CHOICES))
    conditions: tuple[str, ...] = ()  # the conventions in words, and what else was assumed
    unchecked: tuple[str, ...] = ()  # of right code: the options that it was never run with

    def __reduce__(self) -> tuple[Any, ...]:
        fields = vars(self) | {"example": self.example and self.example._asdict()}
        return _rebuild_report, (fields,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "verdict" not in state:  # format 1, which knew one convention of each kind
            example, layer = state["example"], state["kind"] == "layer"
            judged = state["mistakes"] or (example and example.got is not None)
            state["verdict"] = "wrong" if judged else "unjudged" if example else "right"
            state["conventions"] = {
                "mask": "visible" if "True means" in str(state["notes"]) else None,
                "layout": "bhnd" if "(batch, heads, n, d)" in state["notes"][0] else None,
                "weights": "in_out" if layer else None,
            }
        vars(self).update(state)

    @property
    def ok(self) -> bool:
        return self.verdict == "right"

    @property
    def mistake(self) -> str | None:
        """The first of `mistakes`. None if no mistake could be named."""
        return self.mistakes[0] if self.mistakes else None

    @property
    def mend(self) -> str | None:
        return " ".join(MISTAKES[name][1] for name in self.mistakes) or None

    @property
    def ran(self) -> bool:
        """Whether the code gave a result for the input that the report is about."""
        return self.example is None or self.example.got is not None

    def with_notes(self, *notes: str) -> "Report":
        return replace(self, notes=(*self.notes, *notes))

    def with_conditions(self, *conditions: str) -> "Report":
        return replace(self, conditions=(*self.conditions, *conditions))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return str(screen_of(self))

    def to_dict(self) -> dict[str, Any]:
        example = self.example
        return {
            "format": 1,
            "function": self.name,
            "kind": self.kind,
            "library": self.library,
            "ok": self.ok,
            "verdict": self.verdict,
            "conventions": dict(self.conventions),
            "conditions": list(self.conditions),
            "unchecked": list(self.unchecked),
            "mistake": self.mistake,
            "mistakes": [
                {"name": name, "description": MISTAKES[name][0], "mend": MISTAKES[name][1]}
                for name in self.mistakes
            ],
            "notes": list(self.notes),
            "example": example
            and {
                "inputs": {name: plain_numbers(x) for name, x in example.inputs.items()},
                "expected": plain_numbers(example.expected),
                "got": None if example.got is None else plain_numbers(example.got),
                "problem": example.problem,
            },
        }


def _rebuild_report(fields: dict[str, Any]) -> Report:
    example = fields.pop("example")
    return Report(**fields, example=example and Example(**example))


_rebuild_report.__module__ = "headwise"  # so that pickles outlast a move of this file


def unjudged(name: str, kind: str, library: str, attempt: Attempt | str, *notes: str) -> Report:
    """For code whose results were never compared. A string is why it was not called at all."""
    if isinstance(attempt, str):
        attempt = Attempt({}, None, attempt)
    return Report(name, kind, library, (), example_of(attempt, None), notes, "unjudged")


def wrong_shape(got: tuple[int, ...], expected: tuple[int, ...]) -> str:
    return f"{_WRONG_SHAPE} {got}, and should have {expected}."


def example_of(attempt: Attempt, expected: np.ndarray | None) -> Example:
    got = attempt.got
    if got is None or expected is None:
        problem = attempt.failure
    elif got.shape != expected.shape:
        problem = wrong_shape(got.shape, expected.shape)
    elif not np.isfinite(got).all():
        problem = "The result holds NaN or infinity."
    else:
        problem = f"The result is off by up to {abs(got - expected).max():.3g}."
    return Example(attempt.inputs, np.empty(0) if expected is None else expected, got, problem)


def _listed(items: tuple[str, ...], conjunction: str) -> str:
    *others, last = items
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _headline(report: Report) -> str:
    example = report.example
    if report.verdict == "unjudged":
        if example and example.has_wrong_shape:
            return f"{report.name} could not be judged: its result has the wrong shape."
        raised = example and example.problem.startswith("It raised")
        return f"{report.name} could not be {'run' if raised else 'judged'}"
    clauses = [f"{report.name} is {report.verdict}"]
    if report.conditions:
        clauses.append(f"{'if' if report.ok else 'assuming'} {_listed(report.conditions, 'and')}")
    unchecked = report.unchecked
    if len(unchecked) > _MOST_NAMED + 1:
        unchecked = *unchecked[:_MOST_NAMED], f"{len(unchecked) - _MOST_NAMED} other options"
    if unchecked:
        clauses.append(f"but it was never run with {_listed(unchecked, 'or')}")
    return f"{', '.join(clauses)}." if len(clauses) > 1 else clauses[0]


def screen_of(report: Report, width: int = 80) -> Screen:
    screen, example = Screen(width), report.example
    screen.add(Text(printable(_headline(report)), "bold"), indent=0)  # one line, however long
    # Unless the numbers were compared, the problem is the news, and comes first.
    compared = example and example.got is not None and example.got.shape == example.expected.shape
    if example and not compared and not report.mistakes:
        _say_with_source(screen, example.problem)
        _say_shapes(screen, example)
        screen.gap()
    for note in report.notes:
        _say_with_source(screen, note)
    for name in report.mistakes:
        description, mend = MISTAKES[name]
        screen.heading(f"Mistake: {name}")
        screen.say(description)
        screen.say(f"Fix: {mend}")
    if example and compared and not report.mistakes:
        screen.gap()
        if report.verdict == "wrong":
            screen.say("No known mistake gives its results.")
        elif report.kind not in ("split", "merge"):
            screen.say(_UNMODELLED)
        _say_numbers(screen, example)
        screen.say(example.problem)
    return screen


def _say_shapes(screen: Screen, example: Example) -> None:
    given = [f"{name} {np.shape(x) or f'= {x}'}" for name, x in example.inputs.items()]
    if given:
        screen.say(f"It was given {', '.join(given)}.")


def _say_numbers(screen: Screen, example: Example) -> None:
    arrays = {**example.inputs, "expected": example.expected, "got": example.got}
    if any(np.size(array) > _MOST_SHOWN for array in arrays.values()):
        _say_shapes(screen, example)
        return
    screen.heading("The smallest failing input found:")
    for name, array in arrays.items():
        text = np.array2string(np.asarray(array), screen.room, 4, True, ", ", f"{name} = ")
        for line in filter(None, f"{name} = {text}".splitlines()):
            screen.add(printable(line))
    screen.gap()


def _say_with_source(screen: Screen, text: str) -> None:
    """A second line is the learner's own code, which is not wrapped."""
    sentence, _, source = text.partition("\n")
    screen.say(sentence)
    if source:
        screen.add(printable(source), indent=6)
