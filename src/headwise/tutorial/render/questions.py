"""The questions that learners ask most. Each is answered by computing, at the trace's sizes."""

from headwise.tutorial.render import head_answers as heads
from headwise.tutorial.render import shape_answers as shapes
from headwise.tutorial.render.scale_answer import scale
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.render.walkthrough import introduce
from headwise.tutorial.steps.record import TraceRecord

QUESTIONS = {  # topic: (question, answer)
    "split": ("Are Q, K and V split among the heads, or projected for each head?", heads.split),
    "slice": ("Does each head read its own slice of the embedding?", heads.sliced),
    "copy": ("Should the input be copied for each head?", heads.copied),
    "d-head": ("Why is d_head = d_model // n_heads?", heads.head_size),
    "d-model": ("Does d_model grow with the number of heads?", heads.model_width),
    "z": ("Is d_head the width of Z? Does it depend on W_o?", shapes.z_width),
    "d-k": ("Is d_k the size of one key or of all K? What is d_q?", shapes.key_size),
    "queries": ("How many queries and keys are there?", shapes.query_count),
    "softmax": ("Along which axis is the softmax? What comes out?", shapes.softmax),
    "padding": ("Is the sequence length the number of words?", shapes.padding),
    "ids": ("Is a token's id the size of its embedding?", shapes.ids),
    "reshape": ("What do the reshapes and transposes do?", shapes.reshapes),
    "output": ("Why does the output have the input's shape? Must it?", shapes.output),
    "scale": ("Why are the scores divided by sqrt(d_k)?", scale),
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
    screen.facts = {topic: question for topic, (question, _) in QUESTIONS.items()}
    screen.table([(str(n), *row) for n, row in enumerate(screen.facts.items(), 1)], "><<")
    return screen


def answer(record: TraceRecord, topic: str, width: int = 80) -> Screen:
    if topic == "list":
        return listing(width)
    screen = Screen(width)
    introduce(screen, record)
    answers = {}
    for name in choose(topic):
        question, show = QUESTIONS[name]
        screen.facts = answers[name] = {"question": question}
        screen.heading(question)
        show(screen, record)
    screen.facts = answers
    return screen
