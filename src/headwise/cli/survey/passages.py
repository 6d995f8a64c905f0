"""Which passages of a text a model looked at while it produced an answer."""

import re
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from headwise.core.arrays import to_numpy
from headwise.heads.models.prompts import Answer
from headwise.heads.models.selection import AttentionModules, Selection
from headwise.heads.observe import Observation, observe
from headwise.heads.recording.table import Row
from headwise.heads.survey import survey
from headwise.takeover.acceleration import accelerated
from headwise.viewer.text import plain_numbers

# A sentence, or what there is of one on a line.
_PASSAGE = re.compile(
    r"\S.*?(?:[.!?]+[\"'\u201d\u2019)\]]*(?=\s)|[\u3002\uff01\uff1f]|$)", re.MULTILINE
)
_HEADS_NAMED = 3


def split(text: str) -> list[tuple[int, int]]:
    return [(m.start(), m.start() + len(m.group().rstrip())) for m in _PASSAGE.finditer(text)]


def segments(answer: Answer, cross: bool) -> np.ndarray:
    """Each key's passage, by its last character. A special token and the answer are in none."""
    last_characters = np.array([end - 1 for _, end in answer.offsets])
    starts, ends = np.array(split(answer.text)).T
    found = np.searchsorted(starts, last_characters, side="right") - 1
    found[last_characters >= ends[found]] = -1
    if not cross:
        found[0] = -1  # a decoder's idle heads rest on it
    return found


def observing(model: Any, layers: Selection, answer: Answer) -> AbstractContextManager[Observation]:
    """Round a pass over the text and the answer, in the chosen layers that read the text."""
    cross = model.config.is_encoder_decoder
    with accelerated(model):
        found = AttentionModules(model)
        reading = [i for i in found.choose(layers) if (found.part(i) == "cross") == cross]
    if not reading:
        raise ValueError("none of the chosen layers reads the text; choose a cross-attention layer")
    return observe(model, segments(answer, cross), layers=reading, start=answer.rows[0])


def rank(model: Any, seen: Observation, answer: Answer) -> list[Row]:
    """The passages by descending weight: a mean over the answer's tokens and the heads."""
    rows, spans = np.array(answer.rows) - answer.rows[0], split(answer.text)
    names = [f"{index}.{head}" for index in seen for head in range(seen[index].shape[1])]
    weights = np.concatenate([to_numpy(x[0, :, rows].mean(1)) for x in seen.values()])
    weights = np.pad(weights, ((0, 0), (0, len(spans) - weights.shape[1])))  # (heads, passages)
    votes = np.ones(len(names))
    if not model.config.is_encoder_decoder:
        # Most heads of a decoder look at the latest tokens, or rest on the first, whatever the
        # answer is. So each head counts as far as it copies from afar.
        probed = survey(model, layers=list(seen), top_k=0, grid=None)
        votes = np.concatenate([probed.layers[index].scores["induction"] for index in seen])

    passages = []
    for (start, end), own in zip(spans, weights.T, strict=True):
        parts = own * votes / (votes.sum() or 1)
        strongest = np.argsort(-parts, kind="stable")[:_HEADS_NAMED]
        heads = [{"id": names[i], "weight": plain_numbers(float(own[i]))} for i in strongest]
        weight = plain_numbers(float(parts.sum()))
        text = answer.text[start:end]
        passages.append(
            {"start": start, "end": end, "text": text, "weight": weight, "heads": heads}
        )
    return sorted(passages, key=lambda passage: -(passage["weight"] or 0))
