"""Every section, in the order of a full run: the main results first, the slowest last."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from benchmarks import kernels, memory, models, startup, sweep
from benchmarks.jobs import Job, Plan


def _schedule(plan: Plan) -> list[Job]:
    return [
        Job(record["row"], partial(dict, record), str(record["cores"]))
        for record in import_module("benchmarks.schedule").simulate()
    ]


SECTIONS: dict[str, Callable[[Plan], list[Job]]] = {
    "kernels": kernels.kernels,
    "limits": kernels.limits,
    "neighbours": kernels.neighbours,
    "16-bit": kernels.half_precision,
    "drop-in": kernels.drop_in,
    "summarize": kernels.summaries,
    "threads": kernels.threads,
    "schedule": _schedule,
    "sweep": sweep.sweep,
    "startup": startup.startup,
    "memory": memory.memory,
    "models": models.models,
    "peers": kernels.peers,
    "long-prefill": models.long_prefill,
}
