"""A trace: the steps of one layer, and the ways to look at them."""

import os
from collections.abc import Iterator
from typing import Any

from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.core.files import write_atomically
from headwise.tutorial import page_data
from headwise.tutorial.render import query_path, questions, walkthrough
from headwise.tutorial.steps import costs, formulas
from headwise.tutorial.steps.computation import Step
from headwise.tutorial.steps.layer_inputs import Setting
from headwise.tutorial.steps.record import TraceRecord, metadata
from headwise.viewer import page
from headwise.viewer.text import plain_numbers

_BYTES_AS_JSON = 100  # a Python float in a list, and then its digits


class Trace:
    """The steps of one layer, in order and by name: `trace["scores"].values`."""

    def __init__(self, setting: Setting) -> None:
        self._record = TraceRecord(setting)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._record.steps.values())

    @property
    def costs(self) -> costs.Costs:
        return costs.of_setting(self._record.setting)

    def __getitem__(self, name: str | int) -> Step:
        if not isinstance(name, str):
            return self.steps[name]
        if name not in self:
            raise KeyError(f"no step {name!r}; this trace has {', '.join(self._record.steps)}")
        return self._record.steps[name]

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __contains__(self, name: object) -> bool:
        return name in self._record.steps

    def __repr__(self) -> str:
        return f"<Trace of {len(self)} steps: {formulas.sizes(self._record.setting)[:-1]}>"

    def __str__(self) -> str:
        return str(walkthrough.narrate(self._record))

    def _repr_html_(self) -> str:
        return page.in_notebook(page_data.draw(self._record), formulas.title(self._record.setting))

    def why(self, topic: str | int) -> str:
        """A common question, answered by computing with this trace's numbers."""
        return str(questions.answer(self._record, str(topic)))

    def follow(self, token: str | int, head: int = 0) -> str:
        """One query's path through one head. `token` is a word, or a position."""
        which = token if isinstance(token, str) else f"@{token}"
        return str(query_path.follow(self._record, which, head))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one page that needs no network."""
        write_atomically(path, page_data.draw(self._record))

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. A hidden score, like any number that is not finite, is None."""
        numbers = sum(step.values.size for step in self)
        fix = "Use smaller sizes, or read trace[name].values in Python."
        check_dense("the trace as plain data", (numbers,), _BYTES_AS_JSON, DENSE_LIMIT, fix)
        record, spent = self._record, self.costs
        origin = record.setting.origin
        model = origin and {"name": origin.model, "layer": origin.layer, "module": origin.module}
        return {
            "format": 1,
            "steps": [metadata(step) | {"values": plain_numbers(step.values)} for step in self],
            "costs": {**spent._asdict(), "operations": spent.operations},
            "notes": list(record.setting.notes),
            "kernel_error": record.done.kernel_error,
            "model": model and model | {"error": record.model_error},
        }
