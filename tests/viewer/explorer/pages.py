"""Surveys of tiny models, and using their explorer as a person would."""

import csv
import re

from heads import tiny

import headwise

SMALL_PAGE = 200_000  # bytes, so that a few hundred tokens are already pooled
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}
BLUE, ORANGE = "rgb(22, 99, 171)", "rgb(194, 84, 0)"


def surveyed(kind, text, **more):
    tokenizer = tiny.tokenizer(specials=kind != "gpt2")
    ids = tokenizer(text, return_tensors="pt").input_ids
    return headwise.survey(tiny.build(kind), tokenizer=tokenizer, input_ids=ids, **more)


def row_of(found, layer, head, query):
    return found.layers[layer].weights(head, [query])[0, 0]


def pair_of(found, query, key):
    """Every head's weight for one pair, by the head's name."""
    return {
        f"{layer.index}.{head}": float(row_of(found, layer.index, head, query)[key])
        for layer in found.layers
        for head in range(layer.heads)
    }


def token(page, index, panel=0):
    return page.locator(".text").nth(panel).locator(f"[data-index='{index}']")


def choose(page, head, query):
    page.click(f"[data-head='{head}']")
    token(page, query).click()


def go_to(page, role, position):
    page.fill(f"#{role}-position", str(position))
    page.locator(f"#{role}-position").blur()


def text_of(page, selector):
    """Without the marks that isolate a token's direction, and with plain spaces."""
    text = page.locator(selector).first.text_content()
    return re.sub("[\u2066-\u2069]", "", text).replace("\xa0", " ")


def number_in(page, selector):
    """The number that ends an element's text."""
    return float(text_of(page, selector).split()[-1])


def strongest(page):
    """The key and the weight that the page names first."""
    chip = "#strongest button"
    return int(page.locator(chip).first.get_attribute("value")), number_in(page, chip)


def ranking(page):
    """The heads' numbers as their tiles show them, by name, in the order shown."""
    names, texts = (page.locator(f".caption {part}").all_text_contents() for part in ("b", "span"))
    return {name: text.replace("\xa0", " ") for name, text in zip(names, texts, strict=True)}


def view_of(page):
    return page.evaluate("['q0', 'q1', 'k0', 'k1'].map((edge) => state.view[edge])")


def map_of(page):
    return page.evaluate("[...shownMap(state).values]")


def cell_point(page, query, key):
    """The middle of a cell of the large map, in the window."""
    box, (q0, q1, k0, k1) = page.locator("#map").bounding_box(), view_of(page)
    margin = page.evaluate("MARGIN")
    side = box["width"] - margin - 1
    x, y = (key + 0.5 - k0) / (k1 - k0), (query + 0.5 - q0) / (q1 - q0)
    return box["x"] + margin + x * side, box["y"] + margin + y * side


def canvas_texts(page, action):
    """What canvases write while `action` runs."""
    page.evaluate("""() => {
        const pen = CanvasRenderingContext2D.prototype, write = window.plainWrite ??= pen.fillText;
        window.written = [];
        pen.fillText = function (...given) { written.push(given[0]); write.apply(this, given); };
    }""")
    action()
    return [re.sub("[\u2066-\u2069]", "", str(text)) for text in page.evaluate("written")]


def saved(page, button):
    with page.expect_download() as download:
        page.locator(button).click()
    return download.value.path()


def saved_table(page, button):
    with saved(page, button).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
