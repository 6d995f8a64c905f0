"""What a head does, as a few numbers, and the labels that follow from them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from headwise.core.arrays import to_numpy
from headwise.core.summary import Summary

# A role is the weight on one key of each query. A head whose mean reaches the threshold gets the
# role as a label. Most heads rest on the first token when idle, so that threshold is higher.
THRESHOLDS = {
    "previous_token": 0.4,
    "next_token": 0.4,
    "first_token": 0.7,
    "duplicate_token": 0.4,
    "induction": 0.4,
}
ROLES = tuple(THRESHOLDS)
NAMES = (*ROLES, "entropy", "distance")


def role_keys(
    real_queries: np.ndarray,
    real_keys: np.ndarray,
    positions: np.ndarray | None,
    ids: np.ndarray | None,
    sequences: np.ndarray | None,
) -> np.ndarray:
    """Each query's key for each role, or -1 where the role does not apply: (batch, n_q, roles).

    Padding is stepped over, so a padded or a packed sequence scores as it does alone.

    Args:
        positions: (batch, n_q), or None for cross-attention, whose queries have none.
        ids: The tokens of the keys, (batch, n_k), if they are known.
        sequences: Which sequence of its row each key is in, (batch, n_k), with `positions`.
    """
    targets = np.full((*real_queries.shape, len(ROLES)), -1)
    for entry, real in enumerate(real_keys):
        keys = np.flatnonzero(real)
        if not len(keys):
            continue
        if positions is None or sequences is None:
            targets[entry, :, ROLES.index("first_token")] = keys[0]
            continue
        roles = np.full((len(real), len(ROLES)), -1)  # for the query at each key's position
        keys = keys[np.argsort(sequences[entry, keys], kind="stable")]
        for sequence in np.split(keys, np.flatnonzero(np.diff(sequences[entry, keys])) + 1):
            _fill_roles(roles, sequence, None if ids is None else ids[entry])
        targets[entry] = roles[positions[entry].clip(0, len(real) - 1)]
    return np.where(real_queries[..., None], targets, -1)


def _fill_roles(roles: np.ndarray, keys: np.ndarray, ids: np.ndarray | None) -> None:
    """For the real keys of one sequence."""
    previous, following, first, duplicate, induction = roles.T
    first[keys] = keys[0]
    previous[keys[1:]], following[keys[:-1]] = keys[:-1], keys[1:]
    if ids is not None:
        by_token = keys[np.argsort(ids[keys], kind="stable")]
        repeats = ids[by_token[1:]] == ids[by_token[:-1]]
        earlier, later = by_token[:-1][repeats], by_token[1:][repeats]
        duplicate[later], induction[later] = earlier, following[earlier]


def head_scores(
    summary: Summary, targets: np.ndarray, real_queries: np.ndarray, cross: bool
) -> tuple[dict[str, torch.Tensor], dict[str, int]]:
    """Means over the queries of `summary` to which each score applies, or NaN; and their counts."""
    at_targets = to_numpy(summary.at_targets)
    parts = {role: (at_targets[..., i], targets[..., i] >= 0) for i, role in enumerate(ROLES)}
    parts["entropy"] = to_numpy(summary.entropy), real_queries
    parts["distance"] = to_numpy(summary.distance), real_queries & (not cross)
    counts = {name: int(applies.sum()) for name, (_, applies) in parts.items()}
    return {name: _mean(*part) for name, part in parts.items()}, counts


def labels(scores: Mapping[str, Any]) -> list[list[str]]:
    heads = range(len(scores["entropy"]))
    return [[role for role in ROLES if scores[role][head] >= THRESHOLDS[role]] for head in heads]


def _mean(values: np.ndarray, applies: np.ndarray) -> torch.Tensor:
    """(batch, heads, rows) to (heads,), over the rows where the (batch, rows) `applies` holds."""
    chosen = torch.from_numpy(values.swapaxes(0, 1)[:, applies])
    return chosen.double().mean(1).to(chosen.dtype)
