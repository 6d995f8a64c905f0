"""A converted config answers "headwise" when asked for its backend, and still holds its own.

That own backend runs the calls that we leave to torch, and is back once the config is reverted.
"""

import sys
from typing import Any

from headwise.takeover import holds, subclasses

NAME = "headwise"
CONVERTER = "backend"
WANTS_WEIGHTS = "headwise_output_attentions"
# The backends that can run a call under our name. FlashAttention's looks its kernel up by the name.
DELEGATES = "eager", "sdpa", "flex_attention"

OWN = "_attn_implementation_internal"
_BACKEND_KEYS = "_attn_implementation", OWN


def own_backend(config: Any) -> str:
    return getattr(config, OWN, NAME) or "eager"


def set_own_backend(config: Any, name: str | None) -> None:
    vars(config)[OWN] = name


def is_watched(config: Any) -> bool:
    """Whether `survey`, `edit` or the like holds it."""
    return holds.has_temporary_holder(subclasses.converters[CONVERTER], config)


def check_replaceable(name: str) -> None:
    """Our backend gives the results of transformers' own, and of no other."""
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    source = getattr(registry.get(name), "__module__", "transformers.")
    if name != NAME and (not source.startswith("transformers.") or name.startswith("paged|")):
        raise ValueError(
            f"this model uses the attention backend {name!r}, whose results headwise cannot "
            "reproduce. To replace it anyway, first call model.set_attn_implementation('sdpa')"
        )


class Selected:
    model_type: str

    @property
    def _attn_implementation(self) -> str:
        own = own_backend(self)
        return own if "flash" in own and not is_watched(self) else NAME  # it is on a GPU

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Configs are equal only if their classes are."""
        return type(self)._headwise_original  # type: ignore[attr-defined]

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "output_attentions":  # allowed if its own backend is eager
            return setattr(_plain(self), key, value)
        if key not in _BACKEND_KEYS:
            return super().__setattr__(key, value)
        if value == NAME:  # a model that is built from this config writes back what it read
            return None
        if isinstance(value, str) and is_watched(self):
            check_replaceable(value)
        setattr(_plain(self), key, value)
        # Choosing another backend ends the acceleration. But Whisper's `generate` does so only to
        # get the weights, which we give too.
        if (self.model_type, key, value) != ("whisper", "_attn_implementation", "eager"):
            holds.drop(subclasses.converters[CONVERTER], self)

    def validate(self) -> None:
        _plain(self).validate()


class InPlaceOfFlash(Selected):
    """For a model that asked for FlashAttention, which keeps packed sequences apart."""


def mixin(base: type, in_place_of_flash: bool) -> type:
    bases = (InPlaceOfFlash if in_place_of_flash else Selected,)
    return subclasses.equal_to_original(base, bases, {})


def _plain(config: Any) -> Any:
    """A view of the config, with its original class."""
    plain = object.__new__(subclasses.original_class(config))
    object.__setattr__(plain, "__dict__", vars(config))
    return plain
