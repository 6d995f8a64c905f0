"""Falcon's attention module keeps `output_attentions` to itself, and has no output recorder."""

from functools import wraps
from typing import Any

from transformers.models.falcon.modeling_falcon import FalconAttention

WANTS_WEIGHTS = "headwise_output_attentions"


def pass_on_output_attentions(backend: str) -> None:
    """Under this backend, repeat the flag as a keyword that the module does pass on."""
    forward = FalconAttention.forward

    @wraps(forward)
    def passing_on(module: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("output_attentions") and module.config._attn_implementation == backend:
            kwargs[WANTS_WEIGHTS] = True
        return forward(module, *args, **kwargs)

    FalconAttention.forward = passing_on
