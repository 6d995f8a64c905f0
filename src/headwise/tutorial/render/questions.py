"""The questions that learners ask most. Each is answered by computing, at the trace's sizes."""

from collections.abc import Callable
from typing import NamedTuple

from headwise.tutorial.render import head_answers as heads
from headwise.tutorial.render import shape_answers as shapes
from headwise.tutorial.render.scale_answer import scale
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.render.walkthrough import introduce
from headwise.tutorial.steps.record import TraceRecord


class Question(NamedTuple):
    text: str
    answer: Callable[[Screen, TraceRecord], None]
    steps: list[str]  # where it arises, and where the page offers it


QUESTIONS = {
    "split": Question(
        "Are Q, K and V split among the heads, or projected for each head?", heads.split, ["q"]
    ),
    "slice": Question("Does each head read its own slice of the embedding?", heads.sliced, ["q"]),
    "copy": Question("Should the input be copied for each head?", heads.copied, ["q"]),
    "d-head": Question("Why is d_head = d_model // n_heads?", heads.head_size, ["q_heads"]),
    "d-model": Question("Does d_model grow with the number of heads?", heads.model_width, ["x"]),
    "z": Question(
        "Is d_head the width of Z? Does it depend on W_o?", shapes.z_width, ["z_heads", "concat"]
    ),
    "d-k": Question(
        "Is d_k the size of one key or of all K? What is d_q?",
        shapes.key_size,
        ["k", "k_heads", "scores"],
    ),
    "queries": Question(
        "How many queries and keys are there?", shapes.query_count, ["k", "scores"]
    ),
    "softmax": Question(
        "Along which axis is the softmax? What comes out?", shapes.softmax, ["weights"]
    ),
    "padding": Question(
        "Is the sequence length the number of words?", shapes.padding, ["tokens", "masked"]
    ),
    "ids": Question("Is a token's id the size of its embedding?", shapes.ids, ["ids"]),
    "reshape": Question(
        "What do the reshapes and transposes do?", shapes.reshapes, ["q_heads", "concat"]
    ),
    "output": Question(
        "Why does the output have the input's shape? Must it?", shapes.output, ["output"]
    ),
    "scale": Question("Why are the scores divided by sqrt(d_k)?", scale, ["scaled"]),
}


def choose(topic: str) -> list[str]:
    """The topics meant by a name, a number, or "all"."""
    wanted = topic.strip().lower().replace("_", "-")
    chosen = [name for n, name in enumerate(QUESTIONS, 1) if wanted in (name, str(n), "all")]
    if not chosen:
        expected = f"1 to {len(QUESTIONS)}, all, list, or one of: {', '.join(QUESTIONS)}"
        raise ValueError(f"unknown topic {topic!r}; expected {expected}")
    return chosen


def listing(width: int = 80) -> Screen:
    screen = Screen(width)
    screen.heading("Give --why a topic, its number, or all")
    screen.facts = {topic: question.text for topic, question in QUESTIONS.items()}
    screen.table([(str(n), *row) for n, row in enumerate(screen.facts.items(), 1)], "><<")
    return screen


def answer(record: TraceRecord, topic: str, width: int = 80) -> Screen:
    if topic == "list":
        return listing(width)
    screen = Screen(width)
    introduce(screen, record)
    answers = {}
    for name in choose(topic):
        question = QUESTIONS[name]
        screen.facts = answers[name] = {"question": question.text}
        screen.heading(question.text)
        question.answer(screen, record)
    screen.facts = answers
    return screen
