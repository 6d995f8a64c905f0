"""Users' text and arrays, made safe for a terminal and for JSON."""

import sys
import unicodedata
from typing import Any

import numpy as np

_JOINERS = "\u200c\u200d"  # part of the spelling of Persian, Indic scripts and emoji


def printable(text: str) -> str:
    r"""One line of text with no terminal control sequences.

    Control characters, and those that stdout cannot encode, are written as escapes.

    >>> print(printable("\x1b[31m[red]\n"))
    \x1b[31m[red]\n
    """
    shown = "".join(c if _is_inert(c) else ascii(c)[1:-1] for c in text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def plain_numbers(values: Any) -> Any:
    """Nested lists for JSON, with None for what is not finite."""
    array = np.asarray(values)
    if array.dtype.kind != "f":
        return array.tolist()
    return np.where(np.isfinite(array), array.astype(object), None).tolist()  # type: ignore[call-overload]


def _is_inert(character: str) -> bool:
    category = unicodedata.category(character)
    return character in _JOINERS or category not in ("Cc", "Cf", "Cs", "Zl", "Zp")
