"""Which passages of a text a model looked at while it produced an answer."""

import re
from typing import Any, NamedTuple

import numpy as np

from headwise import backends
from headwise.core.arrays import to_numpy
from headwise.heads.models.prompts import Answer
from headwise.heads.recording.layers import Layers, title
from headwise.heads.survey import survey

# A sentence, or what there is of one on a line.
_PASSAGE = re.compile(
    r"\S.*?(?:[.!?]+[\"'\u201d\u2019)\]]*(?=\s)|[\u3002\uff01\uff1f]|$)", re.MULTILINE
)
_HEADS_NAMED = 3


class Passage(NamedTuple):
    start: int  # text[start:end], in characters
    end: int
    text: str
    weight: float  # the weight on its tokens, as a mean over the answer's tokens and the heads
    heads: list[tuple[str, float]]  # those that add most, with their own weights: ("5.1", 0.62)


def split(text: str) -> list[tuple[int, int]]:
    return [(m.start(), m.start() + len(m.group().rstrip())) for m in _PASSAGE.finditer(text)]


def rank(model: Any, layers: Layers, answer: Answer) -> list[Passage]:
    """The passages by descending weight, from a survey of the text and the answer."""
    cross = model.config.is_encoder_decoder
    reading = [layer for layer in layers if (layer.kind == "cross") == cross]
    if not reading:
        raise ValueError("none of the chosen layers reads the text; choose a cross-attention layer")
    names = [f"{title(layer)}.{head}" for layer in reading for head in range(layer.heads)]
    summaries = (backends.summarize(layer._kept.problem, rows=answer.rows) for layer in reading)
    received = np.concatenate([to_numpy(x.received[0]) for x in summaries]) / len(answer.rows)
    votes = np.ones(len(names))
    if not cross:
        # Most heads of a decoder look at the latest tokens, or rest on the first, whatever the
        # answer is. So each head counts as far as it copies from afar.
        probed = survey(model, layers=[layer.index for layer in reading], top_k=0, grid=None)
        votes = np.concatenate([layer.scores["induction"] for layer in probed.layers])
        received[:, 0] = 0

    last_characters = np.array([end - 1 for _, end in answer.offsets])  # -1 for a special token
    passages = []
    for start, end in split(answer.text):
        weights = received[:, (start <= last_characters) & (last_characters < end)].sum(1)
        parts = weights * votes / (votes.sum() or 1)
        strongest = np.argsort(-parts, kind="stable")[:_HEADS_NAMED]
        heads = [(names[head], float(weights[head])) for head in strongest]
        passages.append(Passage(start, end, answer.text[start:end], float(parts.sum()), heads))
    return sorted(passages, key=lambda passage: -passage.weight)
