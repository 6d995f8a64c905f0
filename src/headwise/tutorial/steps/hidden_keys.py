"""Why each hidden score is hidden."""

import numpy as np

from headwise.core.mask import Mask, as_mask
from headwise.core.problem import Problem
from headwise.tutorial.steps.layer_inputs import Setting

REASONS = "visible", "padding", "later", "other"


def reasons(masked: np.ndarray, setting: Setting, call: Problem) -> np.ndarray:
    """An index into REASONS for each score. Padding that is also later counts as padding."""
    hidden, (n_q, n_k) = masked == -np.inf, masked.shape[-2:]
    padding = np.arange(n_k) >= n_k - setting.source.padding
    mask = setting.options.get("mask")
    for term in () if mask is None else as_mask(mask)._rules:
        for rule in term:
            if rule.kind in ("lengths", "padding"):
                padding = padding | ~Mask(((rule,),)).to_array(1, n_k)
    later = np.arange(n_k) > np.arange(n_q)[:, None] + call.options.offset
    is_causal = (hidden | ~later).all()
    cases = [~hidden, padding, later & is_causal]
    return np.select(cases, np.arange(3, dtype=np.uint8), np.uint8(3)).reshape(masked.shape)
