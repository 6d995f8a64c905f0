"""Inputs and weights made from a seed, so that a trace needs no download."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise import masks
from headwise.core.errors import DENSE_LIMIT, check_dense
from headwise.layer import Projections, projection_shapes
from headwise.tutorial.steps.layer_inputs import Setting, Tokens, refuse_too_large

# 5 tokens, width 6, 2 heads of size 3: no two axes share a size, and both heads fit in 80 columns.
TEXT = "the cat chased a mouse"
HEADS = 2
PAD_ID = 0
NOTE = (
    "The weights are untrained (random, seed {seed}): the arithmetic is real, but the pattern of "
    "attention means nothing."
)


def words_of(name: str, text: str) -> list[str]:
    words = text.split()
    if not words:
        raise ValueError(f'{name} is empty; expected words, such as "{TEXT}"')
    if any("\ud800" <= character <= "\udfff" for character in text):  # bytes Python cannot decode
        raise ValueError(f"{name} contains bytes that this locale cannot decode; use UTF-8")
    return words


def vocabulary(*texts: Sequence[str]) -> dict[str, int]:
    """Words are numbered alphabetically, so that an id is not mistaken for a position."""
    words = sorted({word for text in texts for word in text})
    return {word: PAD_ID + 1 + index for index, word in enumerate(words)}


def embed(
    ids: Sequence[int], width: int, seed: int, words: Sequence[str] | None = None, padding: int = 0
) -> Tokens:
    """Random embeddings. Each row is seeded by its id, so no table has to be allocated."""
    ids = [*ids, *[PAD_ID] * padding]
    rows = {i: np.random.default_rng([seed, 1, i]).standard_normal(width) for i in set(ids)}
    padded = None if words is None else [*words, *["<pad>"] * padding]
    return Tokens(np.stack([rows[i] for i in ids]), padded, ids, padding)


def padding_to(length: int | None, n: int) -> int:
    if length is not None and length < n:
        raise ValueError(f"--pad-to must be at least the input length, {n}, got {length}")
    return 0 if length is None else length - n


def setting(
    given: str | list[int] | tuple[int, ...],
    sizes: dict[str, Any],
    context: str | None,
    pad_to: int | None,
    causal: bool,
    seed: int,
) -> Setting:
    """From a text, a list of ids, or a tuple ([batch,] tokens) that asks for random vectors.

    `sizes` has the arguments of `Projections.random`, with None for a default.
    """
    words = words_of("the text", given) if isinstance(given, str) else None
    context_words = [] if context is None else words_of("the context", context)
    *lead, n = given if isinstance(given, tuple) else (len(words or given),)
    padding = padding_to(pad_to, n)

    kv_heads, d_model = sizes["n_kv_heads"] or 1, sizes["d_model"]
    heads = sizes["n_heads"] or (max(kv_heads, HEADS) if d_model else kv_heads * HEADS)
    d_model = d_model or heads * (sizes["d_head"] or (4 if heads == 3 else 3))
    sizes = sizes | {"d_model": d_model, "n_heads": heads}
    shapes = projection_shapes(**sizes)
    for part, shape in zip("qkvo", shapes, strict=True):
        check_dense(f"four matrices like W_{part}", shape, 8 * 4, DENSE_LIMIT, "Use smaller sizes.")
    n_k = len(context_words) or n + padding
    refuse_too_large(lead, heads, n + padding, n_k, max(map(max, shapes)))

    known = vocabulary(words or [], context_words)
    if isinstance(given, tuple):
        real = np.random.default_rng([seed, 2]).standard_normal((*lead, n, d_model))
        vectors = np.concatenate([real, np.zeros((*lead, padding, d_model))], -2)
        x = Tokens(vectors, padding=padding)
    else:
        ids = given if isinstance(given, list) else [known[word] for word in words or ()]
        x = embed(ids, d_model, seed, words, padding)

    source = None
    if context_words:
        source = embed([known[word] for word in context_words], d_model, seed, context_words)
        source = source.broadcast(lead)

    options: dict[str, Any] = {}
    if causal:  # bottom-right alignment of the real tokens, however much padding follows
        options = {"mask": masks.causal(), "offset": (len(context_words) or n) - n}
    if padding and source is None:
        unpadded = masks.lengths([n])
        options["mask"] = options["mask"] & unpadded if causal else unpadded
    p = Projections.random(**sizes, seed=seed)
    return Setting(x, p, source, options, notes=(NOTE.format(seed=seed),))
