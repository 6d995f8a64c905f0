"""Which tokens of a pass are padding: those that a padding mask names, and no others."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.core import mask_kinds, spans
from headwise.core.arrays import HOST, to_numpy
from headwise.heads.models.positions import HIDING_BIAS
from headwise.heads.recording.capture import Capture
from headwise.masks import Mask

_CHUNK_ELEMENTS = 2**24


def among_arguments(arguments: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """A module's padding masks by name, each (batch, tokens) with False for padding."""
    for name, x in arguments.items():
        if not isinstance(x, Tensor):
            continue
        if name.endswith("attention_mask") and x.ndim == 2:
            yield name, to_numpy(x != 0)
        elif name == "key_padding_mask" and x.ndim in (1, 2):
            yield name, np.atleast_2d(to_numpy(~x if x.dtype == torch.bool else x >= HIDING_BIAS))


def real_keys(call: Capture, mask: Any, given: Iterable[np.ndarray], cross: bool) -> np.ndarray:
    """(batch, n_k), from the call's own `mask` and the padding masks that modules were `given`.

    A model may have folded one of those into a dense mask or a bias. It may also belong to another
    sequence, such as the encoder's, so it counts only if this call hides the keys that it names.
    """
    batch, _, n_q, n_k = call.shape
    real = np.ones((batch, n_k), bool) & _by_rules(mask, batch, n_k)
    if not (n_q and n_k):
        return real
    keys, positions = np.arange(n_k), call.positions()
    nearest = np.array(n_q - 1) if cross else (keys - positions[:, :1]).clip(0, n_q - 1)
    seen = call.sees(nearest, keys).any(1)
    for marks in given:
        if len(marks) == batch:
            fitted = np.ones((batch, n_k), bool)  # a cache drops old keys, or has slots to spare
            fitted[:, : marks.shape[1]] = marks[:, -n_k:]
            if not (seen & ~fitted).any():
                real = real & fitted
    unused_slots = ~seen & (keys > positions[:, -1:])
    return real if cross else real & ~unused_slots


def drop_isolated(
    call: Capture, queries: np.ndarray, keys: np.ndarray, cross: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Without the queries that see no key, nor their own keys if no query sees those either."""
    batch, _, n_q, n_k = call.shape
    if not (n_q and n_k):
        return queries, keys
    own, rows = call.positions().clip(0, n_k - 1), np.arange(n_q)
    likely = own, keys.argmax(1)[:, None]
    sighted = np.logical_or.reduce([call.sees(rows, key).any(1) for key in likely])
    if (sighted | ~queries).all():  # the usual case, settled without reading the whole mask
        return queries, keys
    seen = np.zeros((batch, n_k), bool)
    step = max(_CHUNK_ELEMENTS // (batch * call.shape[1] * n_k), 1)
    for start in range(0, n_q, step):
        visible = call.visible(chunk := slice(start, start + step))
        sighted[:, chunk] = visible.any(2)
        seen |= visible.any(1)
    isolated = np.zeros((batch, n_k), bool)
    if not cross:
        np.put_along_axis(isolated, own, ~sighted, 1)
    return queries & sighted, keys & ~(isolated & ~seen)


def _by_rules(mask: Any, batch: int, n_k: int) -> np.ndarray:
    """From `masks.padding` and `masks.lengths`. A key that a union still shows is no padding."""
    if not isinstance(mask, Mask):
        return np.array(True)
    frame = spans.place((batch, 1, 1, n_k), 0, HOST)

    def shown(term: tuple[spans.Rule, ...], *kinds: str) -> np.ndarray:
        rules = tuple(
            r._replace(arrays=tuple(map(to_numpy, r.arrays))) for r in term if r.kind in kinds
        )
        visible = spans.visible(mask_kinds.lower((rules,), frame, True), np.arange(n_k))
        return np.broadcast_to(visible, frame.scores)[:, 0, 0]

    unmarked = reduce(np.logical_and, [shown(t, "padding", "lengths") for t in mask._rules])
    reachable = [shown(t, "padding", "lengths", "prefix") for t in mask._rules]
    return reduce(np.logical_or, reachable, unmarked)
