"""Heads' effects in the explorer: their words, their colours, and where they were measured."""

import copy

import numpy as np
import pytest
from heads import tiny
from playwright.sync_api import expect
from typer.testing import CliRunner
from viewer.explorer.pages import BLUE, ORANGE, PHONE, canvas_texts, ranking, saved, text_of

from headwise.cli import app
from headwise.heads.recording.layers import Effects

MINUS = "\N{MINUS SIGN}"
VALUES = {0: np.array([0.1, np.nan, -0.0001, 0.3]), 1: np.array([0.02, -0.6, 0.0, 0.5])}


def with_effects(found, *about):
    found = copy.copy(found)
    found._effects = Effects(VALUES, *about)
    return found._page()


def colour_of(page, head):
    caption = page.locator(f"[data-head='{head}'] .caption")
    return caption.evaluate("caption => getComputedStyle(caption).backgroundColor")


@pytest.fixture
def command(opened, tmp_path):
    """Runs `headwise survey` on a tiny model, and gives its page and what it printed."""

    def run(kind, *words):
        folder, file = tmp_path / kind, tmp_path / "heads.html"
        tiny.build(kind).save_pretrained(folder)
        tiny.tokenizer(specials=kind != "gpt2").save_pretrained(folder)
        colours = {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": None}
        words = ["survey", str(folder), *words, "--html", str(file)]
        result = CliRunner().invoke(app, words, env=colours)
        assert result.exit_code == 0, result.output
        return opened(file.read_text("utf-8")), result.stdout

    return run


def test_effects_open_the_page_and_rank_by_size(opened, short):
    page = opened(with_effects(short, "The change in '<b>one</b>'."))
    expect(page.locator("#head-title")).to_have_text("Layer 1, head 1")
    expect(page.locator("#measure-note")).to_have_text("The change in '<b>one</b>'.")
    assert colour_of(page, "1.1") == ORANGE
    assert text_of(page, "#effect") == f"lowers the metric {MINUS}0.600"
    page.get_by_role("button", name="ranked").click()
    shown = ranking(page)
    assert list(shown) == ["1.1", "1.3", "0.3", "0.0", "1.0", "0.2", "1.2", "0.1"]
    assert (shown["1.1"], shown["1.3"]) == (f"{MINUS}0.600", "+0.500")
    assert (shown["0.2"], shown["0.1"]) == ("0.000", "\N{EN DASH}")
    written = canvas_texts(page, lambda: saved(page, "#save-ranking"))
    assert set(shown.values()) <= set(written) and "<b>one</b>" in "".join(written)
    assert "Text: one two one two" in written


@pytest.mark.parametrize(("sign", "colour", "word"), [(-1, BLUE, "helps"), (1, ORANGE, "hurts")])
def test_a_helper_is_blue_whatever_its_sign_also_on_a_phone(opened, short, sign, colour, word):
    page = opened(with_effects(short, "A change.", "<b>Mary", sign), **PHONE)
    assert colour_of(page, "1.1") == colour
    assert text_of(page, "#effect") == f"{word} <b>Mary {MINUS}0.600"
    assert text_of(page, "#ranking-most") == f"{'+' if sign > 0 else MINUS}0.600 helps <b>Mary"
    page.evaluate("headList.style.setProperty('--columns', 12)")  # as narrow as GPT-2's tiles
    drawn = "span => ['fontSize', 'content'].map((x) => getComputedStyle(span, '::after')[x])"
    assert page.locator("[data-head='1.1'] .caption span").evaluate(drawn) == [
        "10px",
        f'"{MINUS}.60"',
    ]


def test_the_command_names_the_contrast_and_colours_its_table_as_the_page(command):
    page, printed = command("gpt2", "a b c", "--contrast", "a d c", "--target", "x")
    note = text_of(page, "#measure-note")
    assert "on the contrast, “a d c”" in note and "These are estimates" in note
    assert text_of(page, "#scores dt") == "estimated effect"
    helps = MINUS in text_of(page, "#effect")
    assert text_of(page, "#effect").startswith("helps “x”" if helps else "hurts “x”")
    assert "38;5;33m-" in printed and "38;5;166m+" in printed and "38;5;33m+" not in printed


@pytest.mark.parametrize(("kind", "text", "position"), [("bert", "a[MASK]bc", 2), ("t5", "abc", 0)])
def test_the_page_opens_on_the_measured_position_and_marks_it(command, kind, text, position):
    page, _ = command(kind, text, "--target", "x", "--method", "patch")
    assert page.input_value("#query-position") == str(position)
    assert page.locator(".measured.query").count() == 1
    assert "measured at" in text_of(page, "#row-note")
    assert "estimate" not in text_of(page, "#measure-note")
