"""Each kind of module that `accelerate` takes over has a converter."""

from headwise.takeover.converters import adapters, backend, multihead, sdpa_callers
from headwise.takeover.converters.base import Converter

CONVERTERS: tuple[Converter, ...] = (
    multihead.CONVERTER,
    multihead.ENCODERS,
    adapters.CONVERTER,
    backend.CONVERTER,
    backend.FALCON,
    sdpa_callers.CONVERTER,
)
