"""The questions that learners ask most. Each is answered by computing, at the trace's sizes."""

from collections.abc import Callable
from typing import NamedTuple

from headwise.tutorial.render import head_answers, shape_answers
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.render.walkthrough import introduce
from headwise.tutorial.steps.record import Record


class Question(NamedTuple):
    topic: str
    text: str
    answer: Callable[[Screen, Record], None]


QUESTIONS = (
    Question(
        "split",
        "Are Q, K and V split among the heads, or projected for each head?",
        head_answers.split,
    ),
    Question("slice", "Does each head read its own slice of the embedding?", head_answers.sliced),
    Question("copy", "Should the input be copied for each head?", head_answers.copied),
    Question("d-head", "Why is d_head = d_model // n_heads?", head_answers.head_size),
    Question("d-model", "Does d_model grow with the number of heads?", head_answers.model_width),
    Question("z", "Is d_head the width of Z? Does it depend on W_o?", shape_answers.z_width),
    Question("d-k", "Is d_k the size of one key or of all K? What is d_q?", shape_answers.key_size),
    Question("queries", "How many queries and keys are there?", shape_answers.query_count),
    Question("softmax", "Along which axis is the softmax? What comes out?", shape_answers.softmax),
    Question("padding", "Is the sequence length the number of words?", shape_answers.padding),
    Question("ids", "Is a token's id the size of its embedding?", shape_answers.ids),
    Question("reshape", "What do the reshapes and transposes do?", shape_answers.reshapes),
    Question(
        "output", "Why does the output have the input's shape? Must it?", shape_answers.output
    ),
)


def choose(topic: str) -> list[Question]:
    """A topic's name or number, or "all"."""
    wanted = topic.strip().lower().replace("_", "-")
    chosen = [q for n, q in enumerate(QUESTIONS, 1) if wanted in (q.topic, str(n), "all")]
    if not chosen:
        topics = ", ".join(question.topic for question in QUESTIONS)
        raise ValueError(
            f"there is no topic {topic!r}; give 1 to {len(QUESTIONS)}, all, list, "
            f"or one of: {topics}"
        )
    return chosen


def listing(width: int = 80) -> Screen:
    screen = Screen(width)
    screen.heading("Give --why a topic, its number, or all")
    screen.table([(str(n), q.topic, q.text) for n, q in enumerate(QUESTIONS, 1)], "><<")
    screen.facts = {question.topic: question.text for question in QUESTIONS}
    return screen


def answer(record: Record, topic: str, width: int = 80) -> Screen:
    if topic == "list":
        return listing(width)
    screen = Screen(width)
    introduce(screen, record)
    for question in choose(topic):
        part = Screen(width)
        part.heading(question.text)
        question.answer(part, record)
        screen.gap()
        screen.lines += part.lines
        screen.facts[question.topic] = {"question": question.text, **part.facts}
    return screen
