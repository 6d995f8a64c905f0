"""Each kind of module that `accelerate` takes over has a converter."""

from headwise.takeover.converters import adapters, backend, blocks, multihead, sdpa_callers
from headwise.takeover.converters.base import Converter

CONVERTERS: tuple[Converter, ...] = (
    multihead.CONVERTER,
    multihead.ENCODERS,
    adapters.CONVERTER,
    backend.CONVERTER,
    backend.FALCON,
    sdpa_callers.CONVERTER,
    blocks.BLOCKS,
    blocks.OUTPUT_PROJECTIONS,
    blocks.CACHES,
    blocks.ZERO_PADDING,
    blocks.PADDING_DROPPERS,
)
