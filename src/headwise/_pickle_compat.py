"""The module paths that pickles from the first release name, for the classes that have moved."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from headwise.core import problem
from headwise.core.options import Options
from headwise.core.sizes import Sizes as Sizes

# Each old module, and the one that now has its classes. "Old=New" marks a class's new name.
_MOVED = {
    "heads.capture": "heads.recording.capture Capture",
    "heads.layers": "heads.recording.layers Effects Layer Layers",
    "heads.model_inputs": "heads.recording.sources Sources",
    "heads.output_projection": "heads.recording.output_projection OutputProjection",
    "compat.acceleration": "takeover.old_pickles _warn_if_idle",
    "compat.adapters": "",
    "compat.adapters.deberta": "takeover.old_pickles DebertaEncoder=deberta/DebertaEncoder "
    "DisentangledSelfAttention=deberta/DisentangledSelfAttention",
    "compat.adapters.deberta_v2": "takeover.old_pickles "
    "DebertaV2Encoder=deberta_v2/DebertaV2Encoder "
    "DisentangledSelfAttention=deberta_v2/DisentangledSelfAttention",
    "compat.adapters.mpnet": "takeover.old_pickles MPNetEncoder=mpnet/MPNetEncoder "
    "MPNetSelfAttention=mpnet/MPNetSelfAttention",
    "compat.scope": "takeover.old_pickles _blank=sdpa_caller",
    "compat.transformers.registration": "takeover.old_pickles Selection",
    "models": "",
    "models.calls": "heads.recording.capture Call=Capture",
    "models.layers": "heads.recording.layers Layer Layers",
    "models.sources": "heads.recording.sources Sources",
    "models.surveying": "heads.survey Survey",
    "problem": "_pickle_compat Problem=_Format1Problem Sizes",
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


class _Format1Problem:
    """A saved trace or survey holds one, which had its options as fields of its own."""

    def __new__(cls, sizes: Any, q: Any, k: Any, v: Any, terms: Any, *rest: Any) -> Any:
        offset, scale, softcap, bias, alibi, sinks, dropout, seed, origin = rest
        options = Options(None, offset, bias, scale, softcap or None, alibi, sinks, dropout, seed)
        return problem.Problem(sizes, q, k, v, terms, options, origin)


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
