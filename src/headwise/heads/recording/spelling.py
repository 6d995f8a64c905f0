"""Token ids as the text that each of them stands for."""

from collections.abc import Callable
from itertools import accumulate, pairwise, takewhile
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_PIECES = 32


def spell(tokenizer: Any, ids: list[int]) -> list[str]:
    """Each token as it reads in the text, with the space before it.

    A byte-level tokenizer cuts some characters up. Such a character goes to the token in which it
    begins, and a token that only continues one is "", so that the spellings join up to the text.
    """
    # Decoded alone, a token loses what says whether it begins a word; after another it does not.
    anchor = tokenizer.encode("a", add_special_tokens=False)[:1]
    options = {"skip_special_tokens": False, "clean_up_tokenization_spaces": False}
    lead = tokenizer.decode(anchor, **options)

    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode([*anchor, *tokens], **options)).removeprefix(lead)

    size = len(tokenizer)
    pieces = {i: tokenizer.convert_ids_to_tokens(i) for i in set(ids) if 0 <= i < size}
    alone = {i: decode([i]) or piece for i, piece in pieces.items() if piece}
    spelled: list[str] = []
    while (start := len(spelled)) < len(ids):
        text = alone.get(ids[start], f"[{ids[start]}]")
        if text.endswith(_BROKEN):
            run = takewhile(alone.__contains__, ids[start : start + _MOST_PIECES])
            spelled += _share_characters(decode, list(run))
        else:
            spelled.append(text)
    return spelled


def _share_characters(decode: Callable[[list[int]], str], run: list[int]) -> list[str]:
    """The spellings of the first tokens of `run`, up to one that ends with a whole character."""
    lengths = []
    for stop in range(1, len(run) + 1):
        text = decode(run[:stop])
        lengths.append(len(text))
        if not text.endswith(_BROKEN):
            break
    # An unfinished character decodes as one mark, or as one for each byte, which then shrink.
    ends = list(accumulate(reversed(lengths), min))[::-1]
    return [text[start:end] for start, end in pairwise([0, *ends])]
