"""Which of the sequences that are packed into one row each key belongs to."""

from typing import Any

import numpy as np

from headwise.core.arrays import to_numpy
from headwise.core.spans import Rule
from headwise.heads.recording.capture import Capture
from headwise.masks import Mask


def of_keys(
    call: Capture, mask: Any, position_ids: np.ndarray | None, real_keys: np.ndarray
) -> np.ndarray:
    """(batch, n_k) numbers, from a self-attention call's own mask or the model's position_ids."""
    batch, _, n_q, n_k = call.shape
    keys = np.arange(n_k)
    if rule := _confining_rule(mask):
        given = to_numpy(rule.arrays[-1])
        ids = given if rule.kind == "documents" else np.searchsorted(given, keys, side="right")
        return np.broadcast_to(ids, (batch, n_k))
    if position_ids is None or position_ids.shape not in ((1, n_k), (batch, n_k)) or n_q != n_k:
        return np.zeros((batch, n_k), int)
    # A model may attend across such a restart, and then it reads one sequence.
    sees_previous = call.sees(keys, (keys - 1).clip(0)).any(1)
    return ((position_ids == 0) & real_keys & ~sees_previous).cumsum(1)


def _confining_rule(mask: Any) -> Rule | None:
    """A `documents` or `packed` rule that no part of a union gets round."""
    first, *others = mask._rules if isinstance(mask, Mask) else [()]
    for rule in first:
        in_every_term = all(any(rule is other for other in term) for term in others)
        if rule.kind in ("documents", "packed", "packed_window") and in_every_term:
            return rule
    return None
