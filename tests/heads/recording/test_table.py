"""A survey in print, and with the effects that `attribute` found."""

import pytest
import torch
from heads import tiny

import headwise
from headwise.heads import explorer_data

INPUTS = {"input_ids": tiny.ids(1, 9)}


def metric(output):
    return output.logits[0, -1, 7]


def in_explorer(found):
    data = explorer_data.gather(found.layers, found._sources, 0, 10**6, found._effects)
    return [layer["effects"] for layer in data["layers"]]


def test_printing_shows_the_table_of_heads_and_a_summary_in_a_few_lines():
    found = headwise.survey(tiny.build("llama"), **INPUTS)
    lines = str(found).splitlines()
    assert lines[2].split()[:3] == ["head", "prev", "next"]
    assert lines[9].split()[:2] == ["1.2", f"{found.layers[1].scores['previous_token'][2]:.3f}"]
    assert "\n" not in repr(found)
    assert len(str(found.layers[0].summary).splitlines()) == 9


def test_effects_reach_the_table_and_the_explorer():
    model = tiny.build("llama")
    plain, effects = headwise.survey(model, **INPUTS), headwise.attribute(model, metric, INPUTS)
    found = plain.with_effects(effects)
    largest = torch.cat(effects)[torch.cat(effects).abs().argmax()]
    assert str(found).splitlines()[3].split()[1] == f"{largest:+.3f}"
    assert in_explorer(found) == [pytest.approx(x.tolist(), abs=1e-5) for x in effects]
    assert "raises the metric" in found._repr_html_() and "effect" not in str(plain)


def test_effects_of_some_layers_and_of_kv_heads():
    model = tiny.build("llama")
    (effects,) = headwise.attribute(model, metric, INPUTS, layers=1, on="k")
    plain = headwise.survey(model, **INPUTS)
    first, second = in_explorer(plain.with_effects({1: effects}))
    assert first == [None] * 4 and second == pytest.approx(effects[[0, 0, 1, 1]].tolist(), abs=1e-5)
    for given, message in ([effects], "say which they are"), ({0: [1, 2, 3]}, "it has 4 heads"):
        with pytest.raises(headwise.ShapeError, match=message):
            plain.with_effects(given)
