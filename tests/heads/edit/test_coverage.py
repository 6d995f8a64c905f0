"""An edit that the model's passes never reach."""

import pytest
from heads import tiny

import headwise


def test_an_encoder_head_with_given_encoder_outputs_is_refused():
    model, ids = tiny.build("t5"), tiny.ids(1, 4)
    encoded, before = model.encoder(ids), tiny.state(model)
    with pytest.raises(ValueError, match=r"but layer 0, .* never did"):  # noqa: SIM117
        with headwise.ablate(model, ["0.1", "1.1"]):
            model.generate(encoder_outputs=encoded, max_new_tokens=2)
    assert tiny.state(model) == before


def test_a_decoder_layer_is_not_reached_by_the_encoder_alone():
    model = tiny.build("t5")
    edit = headwise.edit(model, layers="cross", mask=headwise.masks.prefix(1))
    with pytest.raises(ValueError, match=r"but layer 2, .* never did"), edit:
        model.encoder(tiny.ids(1, 4))


def test_without_layers_any_one_is_enough_and_so_is_no_pass_at_all():
    model, ran = tiny.build("t5"), []
    with headwise.edit(model, lambda layer, _: ran.append(layer.index)):
        model.encoder(tiny.ids(1, 4))
    with headwise.ablate(model, "1.1"):
        pass
    assert ran == [0]
