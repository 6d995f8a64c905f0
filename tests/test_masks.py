import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise
from headwise import masks


def grid(mask, *args, **kwargs):
    """A mask drawn with # for a visible key: rows apart by spaces, batch entries by |."""
    array = mask.to_array(*args, **kwargs)
    entries = array.reshape(-1, *array.shape[-2:])
    return " | ".join(" ".join("".join(".#"[int(x)] for x in row) for row in e) for e in entries)


@pytest.mark.parametrize(
    ("mask", "sizes", "drawn"),
    [
        (masks.causal(), (3, 3), "#.. ##. ###"),
        (masks.causal(), (2, 4), "###. ####"),
        (masks.causal(), (3, 2), ".. #. ##"),
        (masks.causal(), (2, 4, 0), "#... ##.."),
        (masks.causal(), (1, 3, [0, 1]), "#.. | ##."),
        (masks.window(1, 0), (3, 3), "#.. ##. .##"),
        (masks.window(0, None), (3, 3), "### .## ..#"),
        (masks.window(None, None), (1, 3), "###"),
        (masks.window(10**30, 1), (3, 3), "##. ### ###"),
        (masks.lengths([1, 3, 0]), (1, 3), "#.. | ### | ..."),
        (masks.padding([[0, 1, 1], [1, 0, 1], [0, 0, 0]]), (1, 3), ".## | #.# | ..."),
        (masks.documents([7, 7, 2]), (3, 3), "##. ##. ..#"),
        (masks.documents([7, 2, 7]), (3, 3), "#.# .#. #.#"),
        (masks.documents([[0, 0, 1], [5, 2**40, 5]]), (1, 3), "..# | #.#"),
        (masks.documents([1, 1]), (3, 2), ".. ## ##"),
        (masks.packed([0, 2, 2, 3]), (4, 4), "##.. ##.. ..#. ...."),
        (masks.packed([0, 2, 3], [0, 3, 5], causal=True), (3, 5), "##... ###.. ...##"),
        (masks.packed([0, 2, 3], [0, 1, 3], causal=True), (3, 3), "... #.. .##"),
        (masks.causal() | masks.prefix(2), (3, 3), "##. ##. ###"),
        (masks.window(0, 0) | masks.prefix([0, 1]), (2, 2), "#. .# | #. ##"),
        (masks.causal() & np.array([True, False, True]), (3, 3), "#.. #.. #.#"),
        (np.eye(3, dtype=bool)[::-1] | masks.window(0, 0), (3, 3), "#.# .#. #.#"),
        (torch.tensor([False, True]) & masks.causal(), (2, 2), ".. .#"),
    ],
    ids=str,
)
def test_written_out(mask, sizes, drawn):
    assert grid(mask, *sizes) == drawn


def test_the_shape_of_a_written_out_mask():
    assert masks.causal().to_array(2, 3).shape == (2, 3)
    assert masks.lengths([1]).to_array(2, 3).shape == (1, 1, 2, 3)
    assert masks.documents([[0, 0, 1]] * 4).to_array(2, 3).shape == (4, 1, 2, 3)


def test_a_function_of_the_batch_or_the_head_is_written_out_whole_or_refused():
    mask = masks.custom(lambda b, h, i, j: j == b + 2 * h)
    assert grid(mask, 1, 4, batch=2, heads=2) == "#... | ..#. | .#.. | ...#"
    assert grid(mask & masks.lengths([4, 4]), 1, 4, 0, heads=1) == "#... | .#.."
    for sizes, missing in ({}, "batch="), ({"batch": 2}, "heads="), ({"heads": 2}, "batch="):
        with pytest.raises(ValueError, match=missing):
            mask.to_array(1, 4, **sizes)


def test_a_pickle_names_only_the_public_class():
    mask = masks.custom(lambda b, h, i, j: j != 1) & masks.causal() | masks.lengths([1])
    assert pickle.dumps(mask).count(b"headwise") == 1
    assert grid(pickle.loads(pickle.dumps(mask)), 3, 3) == "#.. #.. #.#"


PARTS = [
    masks.causal(),
    masks.window(2, 1),
    masks.lengths([4, 7]),
    masks.padding([[0, 0, 1, 1, 0, 1, 1], [1] * 7]),
    masks.documents([0, 1, 0, 1, 2, 2, 0]),
    masks.packed([0, 3, 7], causal=True),
    masks.prefix(2),
]


@given(st.lists(st.sampled_from(PARTS), min_size=4, max_size=4))
def test_combining_masks_is_combining_their_arrays(parts):
    def combine(a, b, c, d):
        return (a | b) & (c | d) | a & c

    arrays = [part.to_array(7, 7) for part in parts]
    np.testing.assert_array_equal(combine(*parts).to_array(7, 7), combine(*arrays))


def test_masks_are_values():
    given = np.array([1, 2])
    mask = masks.lengths(given) & masks.causal()
    given[0] = 0
    assert mask == masks.lengths([1, 2]) & masks.causal() != masks.lengths(given) & masks.causal()
    assert len({mask, pickle.loads(pickle.dumps(mask))}) == 1
    assert repr(mask) == "lengths([1, 2]) & causal()"


def test_a_boolean_array_is_read_afresh_on_every_call():
    array, v = np.array([True, False]), np.array([[1.0], [3.0]])
    mask = masks.causal() & array
    assert headwise.attention([[0.0]], v, v, mask=mask) == 1
    array[:] = False, True
    assert headwise.attention([[0.0]], v, v, mask=mask) == 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: masks.causal() and masks.causal(), "& and |"),
        (lambda: masks.window(-1, 0), "None means unbounded"),
        (lambda: masks.window(1.5, 0), "integer"),
        (lambda: masks.causal().to_array(10**6, 10**6), "over the limit"),
        (lambda: masks.causal().to_array(2, 2, max_bytes=None), "max_bytes must be a number"),
        (lambda: masks.documents([[0, 0, 1], [0, 1]]), "masks.documents differ in length"),
        (lambda: masks.padding([[True], [True, False]]), "masks.padding differ in length"),
        (lambda: (masks.lengths([1, 1]) & masks.prefix([1] * 3)).to_array(2, 2), "disagree"),
        (lambda: np.bitwise_and.reduce(np.array([PARTS[0] | PARTS[1]] * 7)), "limit of 64"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
