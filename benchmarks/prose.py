"""Ordinary English for the whole-model rows: the help topics that every Python has."""

import random
from functools import cache
from pydoc_data.topics import topics

QUERY = "How can I stop a for loop early?"


@cache
def _paragraphs() -> list[str]:
    texts = {" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")}
    prose = sorted(x for x in texts if len(x.split()) >= 12 and x[0].isupper() and x[-1] == ".")
    random.Random(0).shuffle(prose)
    return prose


def passages(count: int) -> list[str]:
    return _paragraphs()[:count]


def document() -> str:
    return " ".join(_paragraphs())
