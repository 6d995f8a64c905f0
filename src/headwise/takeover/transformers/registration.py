"""Importing this registers the backend's name with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from headwise.takeover.transformers.configs import NAME
from headwise.takeover.transformers.forward import attention_forward
from headwise.takeover.transformers.lazy_mask import make_mask

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)  # without one, padding is dropped silently
