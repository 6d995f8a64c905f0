"""The dropout pattern, which every backend reproduces bit for bit.

It is a hash of the seed and an element's index, so it needs no storage and no order:

    batch_head     the index of (..., head) in C order
    flip, shift    two words for each query row: `row_words`
    bits           mix((flip ^ mix(key + GOLDEN)) + shift)
    kept           bits >> 8 >= threshold(rate)

All arithmetic is on unsigned 32-bit words and wraps.
"""

import math

import numpy as np

GOLDEN = 0x9E3779B9
# Shifts and multipliers of Chris Wellons's "lowbias32" integer hash.
MULTIPLIERS = 0x7FEB352D, 0x846CA68B
SHIFTS = 16, 15, 16


def threshold(rate: float) -> int:
    return round(rate * 2**24)


def keep_scale(rate: float) -> float:
    """What kept weights are multiplied by, so that their mean stays."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> SHIFTS[0])) * np.uint32(MULTIPLIERS[0])
    x = (x ^ (x >> SHIFTS[1])) * np.uint32(MULTIPLIERS[1])
    return x ^ (x >> SHIFTS[2])


def seed_words(seed: int) -> tuple[int, int]:
    """Two words that each depend on all 64 bits of the seed. Kernels start from these."""
    halves = np.array([seed & 0xFFFFFFFF, seed >> 32 & 0xFFFFFFFF], np.uint32)
    first = mix(halves[:1] + mix(halves[1:] + np.uint32(GOLDEN)))
    second = mix(halves[1:] + mix(first + np.uint32(GOLDEN)))
    return int(first[0]), int(second[0])


def row_words(
    seed: int, batch_head: np.ndarray, query: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    first, second = map(np.uint32, seed_words(seed))
    return mix(mix(batch_head + first) + query), mix(mix(query + second) + batch_head)


def kept(
    seed: int, rate: float, scores: tuple[int, ...], origin: tuple[int, int] = (0, 0)
) -> np.ndarray:
    """The dense pattern for scores of shape (..., heads, n_q, n_k)."""
    *outer, n_q, n_k = scores
    batch_head = np.arange(math.prod(outer), dtype=np.uint32).reshape(*outer, 1, 1)
    query = np.arange(origin[0], origin[0] + n_q, dtype=np.uint32)[:, None]
    key = np.arange(origin[1], origin[1] + n_k, dtype=np.uint32)
    flip, shift = row_words(seed, batch_head, query)
    return mix((flip ^ mix(key + np.uint32(GOLDEN))) + shift) >> 8 >= threshold(rate)
