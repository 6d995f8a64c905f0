"""Every section, in the order of a full run: the main results first, the slowest last."""

from collections.abc import Callable
from functools import partial

from benchmarks import (
    decoders,
    encoders,
    kernels,
    layer,
    memory,
    models,
    paged,
    ring,
    seeing,
    startup,
    sweep,
    variants,
)
from benchmarks.jobs import Job, Plan


def _seeing(plan: Plan) -> list[Job]:
    tokens = plan.tokens(8_000)
    return [
        *(
            Job("summarize-memory", partial(seeing.summarize_memory, plan.tokens(n)), str(n))
            for n in (8_000, 80_000)
        ),
        *(
            Job("observe-memory", partial(seeing.observe_memory, plan.tokens(n)), str(n))
            for n in (4_000, 40_000)
        ),
        *(
            Job(
                "observe",
                partial(seeing.observe_time, layers, plan.tokens(1_000), plan.pairs),
                name,
            )
            for name, layers in [("every-head", None), ("two-layers", [10, 20])]
        ),
        Job("survey-memory", partial(seeing.survey_memory, tokens)),
        Job("explorer", partial(seeing.explorer_opening, tokens)),
        Job("attribute", partial(seeing.attribution_time, plan.tokens(1_000), plan.pairs)),
        Job("survey", partial(seeing.survey_time, tokens, plan.pairs)),
    ]


SECTIONS: dict[str, Callable[[Plan], list[Job]]] = {
    "encoders": encoders.encoders,
    "decoders": decoders.decoders,
    "kernels": kernels.kernels,
    "layer": layer.layer,
    "limits": kernels.limits,
    "neighbours": kernels.neighbours,
    "16-bit": kernels.half_precision,
    "drop-in": kernels.drop_in,
    "summarize": kernels.summaries,
    "threads": kernels.threads,
    "sweep": sweep.sweep,
    "startup": startup.startup,
    "memory": memory.memory,
    "variants": variants.variants,
    "models": models.models,
    "other-encoders": encoders.other_encoders,
    "paged": paged.paged,
    "generate": decoders.generate,
    "ring": ring.ring,
    "peers": kernels.peers,
    "seeing": _seeing,
    "long-prefill": models.long_prefill,
}
