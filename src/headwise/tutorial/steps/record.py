"""A computed setting, with what the terminal, the page and the answers all need from it."""

from typing import Any

import numpy as np

from headwise.core.arrays import as_int
from headwise.tutorial.steps import formulas
from headwise.tutorial.steps.computation import Step, compute
from headwise.tutorial.steps.layer_inputs import Setting

MODEL_TOLERANCE = 1e-3  # of the largest value: the model ran in float32, the trace in float64


def largest_difference(a: np.ndarray, b: np.ndarray) -> float:
    return float(abs(a - b).max())


def metadata(step: Step) -> dict[str, Any]:
    """Everything but the values, as plain data."""
    shape = {"axes": list(step.axes), "shape": list(step.shape)}
    return {"name": step.name, **shape, "formula": step.formula, "sentence": step.sentence}


class TraceRecord:
    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.done = compute(setting)
        self.steps = {
            name: Step(name, step.axes, step.values, *formulas.describe(name, setting, self.done))
            for name, step in self.done.steps.items()
        }
        self.model_error = self._compare_with_model()

    def first(self, name: str) -> np.ndarray:
        """A step's values in the first batch entry, which is the one that is shown."""
        step = self.steps[name]
        return step.values[(0,) * len(self.setting.lead)] if "batch" in step.axes else step.values

    def labels(self, axis: str) -> list[str] | None:
        """The tokens along an axis, if it runs over tokens."""
        if axis == "n_k":
            return self.setting.source.labels
        return self.setting.x.labels if axis in ("n_q", "tokens") else None

    def head_size(self, axis: str) -> int | None:
        """The head size along an axis of merged heads."""
        p = self.setting.p
        return {"d_k": p.d_head, "d_v": p.d_value}.get(axis.partition("*")[2])

    def check_head(self, head: int) -> None:
        heads = self.setting.p.n_heads
        if not 0 <= as_int("head", head) < heads:
            raise ValueError(f"head {head} is out of range; this layer has heads 0 to {heads - 1}")

    def checks(self) -> list[str]:
        """What the steps were compared with."""
        said = []
        if self.setting.options.get("backend") != "reference":
            said.append(
                "z_heads comes from the fused kernel, which never stores the scores. It matches "
                f"the steps shown; the largest difference is {self.done.kernel_error:.1e}."
            )
        if self.model_error is not None:
            said.append(
                "The output matches what the model's own layer gave, in float32; the largest "
                f"difference is {self.model_error:.1e}."
            )
        return said

    def _compare_with_model(self) -> float | None:
        origin = self.setting.origin
        if origin is None:
            return None
        real = self.setting.x.n - self.setting.x.padding
        theirs = origin.output[:real]
        error = largest_difference(self.steps["output"].values[:real], theirs)
        if not error <= MODEL_TOLERANCE * abs(theirs).max():
            raise ValueError(
                f"cannot trace {origin.module}: the traced output differs from the layer's own by "
                f"{error:.2g}, so the layer has a step that explain does not support"
            )
        return error
