"""What the explain page tells a newcomer: its terms, its questions, and what it opens on."""

import re

import numpy as np
from typer.testing import CliRunner
from viewer.explain.pages import HOSTILE, PHONE, go, step_shown

import headwise
from headwise import Projections
from headwise.cli import app
from headwise.tutorial.render.questions import QUESTIONS

# Opens every question at every step, and gives [step, topic, the answer's sentences and cells].
EVERY_ANSWER = """() => [...document.querySelectorAll("nav button")].flatMap((step) => {
    step.click();
    return [...document.querySelectorAll("#questions :not([value=terms])")].map((question) => {
        question.click();
        const parts = byId("answer").querySelectorAll("h3, p, caption, td");
        return [state.step, question.value, [...parts].map((part) => part.textContent)];
    });
})"""


def squeezed(text):
    return "".join(text.split())


def test_each_question_is_answered_where_it_arises_as_the_terminal_answers_it(opened, plain):
    found = opened(plain).evaluate(EVERY_ANSWER)
    assert {topic for _, topic, _ in found} == set(QUESTIONS)
    places = {(step, topic) for step, topic, _ in found}
    assert {("q", "copy"), ("k", "d-k"), ("q_heads", "reshape"), ("scaled", "scale")} <= places
    for _, topic, parts in found:
        terminal = squeezed(plain.why(topic))
        assert len(parts) > 3
        assert [part for part in parts if squeezed(part) not in terminal] == []


def test_an_input_without_words_keeps_every_question(opened):
    x = np.ones((3, 6))
    x[1, 0] = np.nan
    found = opened(headwise.explain(x, Projections.random(6, 2))).evaluate(EVERY_ANSWER)
    assert {topic for _, topic, _ in found} == set(QUESTIONS)


def test_an_answer_is_found_from_the_list_and_kept_in_the_address(opened, grouped):
    page = opened(grouped)
    assert step_shown(page) == "tokens"
    page.locator("#all-questions").get_by_text("token's id").click()
    page.reload()
    assert step_shown(page) == "ids"
    assert HOSTILE[0] in page.inner_text("#answer") and page.locator("#answer b").count() == 0
    page.focus("#close")
    page.keyboard.press("Escape")
    assert page.is_hidden("#answer") and page.evaluate("document.activeElement.value") == "ids"


def test_terms_are_defined_once_where_they_first_appear(opened, grouped):
    page = opened(grouped, "#step=k")
    assert page.locator("#new-terms dfn").all_text_contents() == ["GQA", "KV head", "KV cache"]
    assert "k has 6 columns where q has 12" in page.inner_text("#sentence")
    go(page, "v")
    assert page.locator("#new-terms dfn").all_text_contents() == ["d_v"]
    page.set_viewport_size(PHONE)
    page.get_by_role("button", name="Terms: d_v").click()
    assert page.inner_text("#answer-body").strip().endswith("here 2.")
    box = page.locator("#sizes").bounding_box()
    assert 0 < box["y"] + box["height"] < 100


def test_why_and_follow_choose_what_the_page_opens_on(opened):
    class Command:
        def __init__(self, line):
            self.words = ["explain", *line.split(), "--html"]

        def save_html(self, file):
            self.printed = CliRunner().invoke(app, [*self.words, str(file)]).stdout

    page = opened(Command("--why d-k"))
    assert step_shown(page) == "k" and "there is no d_q" in page.inner_text("#answer")
    following = Command("--causal --follow chased --head 1")
    page = opened(following)
    assert (step_shown(page), page.inner_text("#heads [aria-pressed=true]")) == ("weights", "1")
    numbers = re.findall(r"\d\.\d+", page.inner_text("#answer"))
    assert len(numbers) > 80 and numbers == re.findall(r"\d\.\d+", following.printed)[:-1]
    go(page, "q")
    assert page.is_visible("#answer")
    assert page.locator(".query bdi").all_text_contents() == ["chased"] * 2
