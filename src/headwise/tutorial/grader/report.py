"""What `check` found."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from rich.text import Text

from headwise.tutorial.grader.conventions import CHOICES
from headwise.tutorial.grader.learner import Attempt
from headwise.tutorial.grader.mistakes import MISTAKES
from headwise.tutorial.render.screen import Screen
from headwise.viewer.text import plain_numbers, printable

Verdict = Literal["right", "wrong", "unjudged"]
_MOST_SHOWN = 100  # numbers in an array; past that, only its shape is shown
_UNMODELLED = (
    "Its numbers are not those of plain attention. It may be wrong, or it may do something that "
    "check does not model, such as RoPE, a position bias, normalisation, a residual connection or "
    "a window. If so, take that out and check again."
)


class Example(NamedTuple):
    """An input on which the function fails."""

    inputs: dict[str, Any]
    expected: np.ndarray  # empty if a module's matrices were not found
    got: np.ndarray | None  # None if the function gave no array
    problem: str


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


def example_of(attempt: Attempt, expected: np.ndarray | None) -> Example:
    got = attempt.got
    if got is None or expected is None:
        problem = attempt.failure
    elif got.shape != expected.shape:
        problem = f"The result has shape {got.shape}, and should have {expected.shape}."
    elif not np.isfinite(got).all():
        problem = "The result holds NaN or infinity."
    else:
        problem = f"The result is off by up to {abs(got - expected).max():.3g}."
    return Example(attempt.inputs, np.empty(0) if expected is None else expected, got, problem)


def _headline(report: Report) -> str:
    if report.verdict == "unjudged":
        raised = report.example and report.example.problem.startswith("It raised")
        return f"{report.name} could not be {'run' if raised else 'judged'}"
    if not report.conditions:
        return f"{report.name} is {report.verdict}"
    *others, last = report.conditions
    conditions = f"{', '.join(others)} and {last}" if others else last
    return f"{report.name} is {'right, if' if report.ok else 'wrong, assuming'} {conditions}."


def screen_of(report: Report, width: int = 80) -> Screen:
    screen = Screen(width)
    screen.add(Text(printable(_headline(report)), "bold"), indent=0)  # one line, however long
    for note in report.notes:
        _say_with_source(screen, note)
    for name in report.mistakes:
        screen.heading(f"Mistake: {name}")
        screen.say(MISTAKES[name][0])
        screen.say(f"Fix: {MISTAKES[name][1]}")
    if report.example is None or report.mistakes:
        return screen

    inputs, expected, got, problem = report.example
    screen.gap()
    arrays = {**inputs, "expected": expected, "got": got}
    compared = got is not None and expected.size > 0
    if report.verdict == "wrong":
        screen.say("No known mistake gives its results.")
    elif compared and report.kind not in ("split", "merge"):
        screen.say(_UNMODELLED)
    if compared and all(np.size(array) <= _MOST_SHOWN for array in arrays.values()):
        screen.heading("The smallest failing input found:")
        for name, array in arrays.items():
            text = np.array2string(np.asarray(array), screen.room, 4, True, ", ", f"{name} = ")
            for line in filter(None, f"{name} = {text}".splitlines()):
                screen.add(printable(line))
        screen.gap()
    elif inputs:
        given = (f"{name} {np.shape(x) or f'= {x}'}" for name, x in inputs.items())
        screen.say(f"It was given {', '.join(given)}.")
    _say_with_source(screen, problem)
    return screen


def _say_with_source(screen: Screen, text: str) -> None:
    """A second line is the learner's own code, which is not wrapped."""
    sentence, _, source = text.partition("\n")
    screen.say(sentence)
    if source:
        screen.add(printable(source), indent=6)
