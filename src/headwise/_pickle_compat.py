"""The module paths that pickles from the first release name, for the classes that have moved."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

# Each old module, and the one that now has its classes. "Old=New" marks a class's new name.
_MOVED = {
    "models": "",
    "models.calls": "heads.capture Call",
    "models.layers": "heads.layers Layer Layers",
    "models.sources": "heads.model_inputs Sources",
    "models.surveying": "heads.survey Survey",
    "problem": "core.problem Problem Sizes",
    "spans": "core.spans Rule Term",
    "summary": "core.summary Summary",
    "tracing": "",
    "tracing.costs": "tutorial.steps.costs Costs",
    "tracing.record": "tutorial.steps.record Record=TraceRecord",
    "tracing.report": "tutorial.grader.report Example Report",
    "tracing.setting": "tutorial.steps.layer_inputs Setting Tokens",
    "tracing.steps": "tutorial.steps.computation Computation Computed Step",
    "tracing.trace": "tutorial.trace Trace",
}


class _MovedModule(ModuleType):
    """Imports nothing until pickle asks for a class."""

    def __getattr__(self, name: str) -> Any:
        module, *classes = _MOVED[self.__name__.removeprefix("headwise.")].split(" ")
        for entry in classes:
            old, _, new = entry.partition("=")
            if old == name:
                return getattr(import_module(f"headwise.{module}"), new or old)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"headwise.{old}": _MovedModule(f"headwise.{old}") for old in _MOVED})
