"""What `check` found."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from headwise.tutorial.grader.learner import Attempt
from headwise.tutorial.grader.mistakes import MISTAKES
from headwise.tutorial.render.screen import Screen
from headwise.viewer.text import plain_numbers, printable


class Example(NamedTuple):
    """An input on which the function fails."""

    inputs: dict[str, Any]
    expected: np.ndarray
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

    @property
    def ok(self) -> bool:
        return self.example is None

    @property
    def mistake(self) -> str | None:
        """The first of `mistakes`. None if the function is right, or wrong in an unknown way."""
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


def example_of(attempt: Attempt) -> Example:
    (inputs, expected, mask, *_), got = attempt.exercise, attempt.got
    if got is None:
        problem = attempt.failure
    elif got.shape != expected.shape:
        problem = f"The result has shape {got.shape}, and should have {expected.shape}."
    elif not np.isfinite(got).all():
        problem = "The result holds NaN or infinity."
    else:
        problem = f"The result is off by up to {abs(got - expected).max():.3g}."
    return Example(inputs if mask is None else inputs | {"mask": mask}, expected, got, problem)


def screen_of(report: Report, width: int = 80) -> Screen:
    screen = Screen(width)
    screen.heading(f"{report.name} is {'right' if report.ok else 'wrong'}")
    for note in report.notes:
        screen.say(note)
    for name in report.mistakes:
        screen.heading(f"Mistake: {name}")
        screen.say(MISTAKES[name][0])
        screen.say(f"Fix: {MISTAKES[name][1]}")
    example = report.example
    if example is None or report.mistakes:
        return screen
    screen.heading("No known mistake gives its results. The smallest failing input found:")
    arrays = {**example.inputs, "expected": example.expected, "got": example.got}
    for name, array in arrays.items():
        if array is not None:
            text = np.array2string(
                np.asarray(array), screen.room, 4, True, ", ", f"{name} = ", threshold=200
            )
            for line in filter(None, f"{name} = {text}".splitlines()):
                screen.add(printable(line))
    screen.gap()
    screen.say(example.problem)
    return screen
