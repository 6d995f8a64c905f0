"""What the explorer is given: the weights that fit a page, and the tokens' spellings."""

import base64

import numpy as np
import pytest
import tokenizers
import transformers as hf
from heads import tiny
from viewer.explorer.pages import surveyed

from headwise.heads import explorer_data
from headwise.heads.recording.spelling import spell
from headwise.viewer import explorer


@pytest.mark.parametrize(
    "shape", [(9, 8_000, 8_000), (32, 80_000, 80_000), (9, 1, 8_000), (9, 250, 250)]
)
def test_thirty_layers_fit_the_file_at_any_length(shape):
    plan = explorer.plan([shape] * 30, explorer.FILE_SIZE)[-1]
    heads, n_q, n_k = shape
    if plan.dense:
        arrays = [explorer.encode(np.zeros(shape), False, plan.dense)]
    else:
        top = np.zeros((heads, n_q, plan.top_k))
        arrays = [explorer.encode(np.zeros((heads, *plan.grid)), False, "uint8")] * 2
        arrays += explorer.encode_top(top, top, n_k).values()
    assert 30 * sum(len(base64.b64encode(x.tobytes())) for x in arrays) <= 24_000_000
    if shape == (9, 8_000, 8_000):
        assert plan == explorer.Plan(grid=(64, 64), top_k=2)


def test_a_zoom_pools_uneven_cells_from_several_batches_of_rows(monkeypatch):
    long = surveyed("gpt2", tiny.prose(512))
    monkeypatch.setattr(explorer_data, "_ZOOM_BATCH", 512 * 37)
    cells = explorer_data.zoom(long.layers[0], 2, 0, range(100, 500), range(7, 307))
    dense = long.layers[0].weights(2)[0, 100:500, 7:307].numpy()
    expected = np.zeros((256, 256))
    np.maximum.at(expected, np.ix_(np.arange(400) * 256 // 400, np.arange(300) * 256 // 300), dense)
    np.testing.assert_allclose(cells["max"].clip(0), expected, atol=1e-6)


def test_a_character_goes_to_the_token_in_which_it_begins():
    tokenizer = tiny.tokenizer()
    ids = tokenizer.encode("a天é\ufffdb")
    assert spell(tokenizer, ids) == ["a", "天", "", "", "é", "", "\ufffd", "", "", "b"]
    assert spell(tokenizer, [*ids[:3], 999]) == ["a", "\ufffd", "", "[999]"]

    # The middle token ends one character and begins the next.
    bytes_ = "".join(tokenizer.convert_ids_to_tokens(tokenizer.encode("天气")))
    words = ["a", bytes_[:2], bytes_[2:4], bytes_[4:]]
    assert spell(made_of(words, tokenizers.decoders.ByteLevel()), [1, 2, 3]) == ["天", "气", ""]
    words = ["a", *(f"<0x{byte:X}>" for byte in "天".encode())]
    fallback = made_of(words, tokenizers.decoders.ByteFallback())
    assert spell(fallback, [1, 2, 3, 1, 2, 3, 0]) == ["天", "", "", "天", "", "", "a"]


def made_of(words, decoder):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, []))
    inner.decoder = decoder
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner)
