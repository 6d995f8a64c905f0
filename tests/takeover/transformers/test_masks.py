"""The mask function against transformers' own, and the tensor that carries its result."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers import masking_utils as theirs

from headwise.masks import Mask
from headwise.takeover.transformers.lazy_mask import make_mask


def predicates(n):
    width = st.integers(1, 6)
    ids = st.lists(st.integers(-1, 2), min_size=2 * n, max_size=2 * n).map(
        lambda values: torch.tensor(values).view(2, n)
    )
    leaves = st.one_of(
        st.sampled_from([theirs.causal_mask_function, theirs.bidirectional_mask_function]),
        width.map(theirs.sliding_window_causal_mask_function),
        width.map(theirs.sliding_window_bidirectional_mask_function),
        width.map(lambda size: theirs.chunked_overlay(size, torch.tensor([0, 2]))),
        ids.map(theirs.blockwise_overlay),
        ids.map(theirs.packed_sequence_mask_function),
        ids.map(lambda values: theirs.padding_mask_function(values > 0)),
    )
    return st.recursive(
        leaves,
        lambda parts: (
            st.builds(theirs.and_masks, parts, parts) | st.builds(theirs.or_masks, parts, parts)
        ),
        max_leaves=4,
    )


@st.composite
def requests(draw):
    dropped, past, n_q, spare = (draw(st.integers(least, 6)) for least in (0, 0, 1, 0))
    seen = dropped + past + n_q
    padding = st.lists(st.booleans(), min_size=2 * seen, max_size=2 * seen)
    return {
        "batch_size": 2,
        "q_length": n_q,
        "kv_length": past + n_q + spare,
        "q_offset": dropped + past,
        "kv_offset": dropped,
        "mask_function": draw(predicates(seen + spare)),
        "attention_mask": draw(st.none() | padding.map(lambda x: torch.tensor(x).view(2, -1))),
    }


def assert_structure_equals_theirs(request):
    expected = theirs.sdpa_mask(**request, allow_is_causal_skip=False)
    structure = make_mask(**request).structure
    if structure.mask is None:
        assert expected.all()
        return
    assert isinstance(structure.mask, Mask)
    assert "array" not in repr(structure.mask)
    actual = structure.mask.to_array(*expected.shape[2:], structure.layout.offset)
    assert torch.equal(torch.from_numpy(actual).expand_as(expected), expected)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(requests())
def test_every_known_pattern_becomes_structure(request_):
    assert_structure_equals_theirs(request_)


@pytest.mark.skipif(
    not hasattr(theirs, "remap_positions_for_packed_sequence"), reason="an older transformers"
)
@pytest.mark.parametrize(
    "inner",
    [
        theirs.sliding_window_causal_mask_function(3),
        theirs.chunked_causal_mask_function(3, torch.tensor([0])),
    ],
)
def test_positions_that_restart(inner):
    positions = torch.tensor([[*range(5), *range(7)]])
    sizes = {"batch_size": 1, "q_length": 12, "kv_length": 12}
    renumbered = theirs.remap_positions_for_packed_sequence(inner, positions)
    packed = theirs.packed_sequence_mask_function(theirs.find_packed_sequence_indices(positions))
    assert_structure_equals_theirs(sizes | {"mask_function": theirs.and_masks(renumbered, packed)})
    alone = sizes | {"mask_function": renumbered}  # is no window over the indices
    expected = theirs.sdpa_mask(**alone, allow_is_causal_skip=False)
    assert torch.equal(make_mask(**alone).structure.mask, expected)


def test_an_unknown_pattern_is_written_out():
    def striped(batch, head, q, k):
        return (q + k) % 2 == 0

    predicate = theirs.and_masks(theirs.causal_mask_function, striped)
    mask = make_mask(1, 3, 3, mask_function=predicate, use_vmap=True).structure.mask
    assert mask[0, 0].int().tolist() == [[1, 0, 0], [0, 1, 0], [1, 0, 1]]


def test_a_static_caches_counter_is_not_followed():
    counter = torch.tensor(2)
    lazy = make_mask(1, 1, 5, q_offset=counter)
    counter += 2
    assert lazy.structure.layout.offset == 2
    assert (lazy == 0).flatten().tolist() == [True, True, True, False, False]


def test_values_on_a_device_are_never_read():
    """A meta tensor raises wherever one on a GPU would be waited for."""
    with torch.device("meta"):
        padding, counter = torch.ones(2, 9, dtype=torch.bool), torch.tensor(8)
    predicate = theirs.sliding_window_causal_mask_function(4)
    lazy = make_mask(2, 1, 12, counter, 0, predicate, padding, device="meta")
    assert repr(lazy.structure.mask) == "window(3, None) & causal() & padding(<(2, 12)>)"


REQUEST = {
    "batch_size": 2,
    "q_length": 4,
    "kv_length": 4,
    "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 1, 1, 1]]).bool(),
}


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: torch.ones(4) + mask,
        lambda mask: mask[:, :, 1:, :3],
        lambda mask: mask.clone(),
        lambda mask: mask.mT,
        lambda mask: mask.double(),
        lambda mask: mask.to(torch.float64),
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: F.scaled_dot_product_attention(*torch.eye(4).expand(3, 2, 1, 4, 4), mask),
        lambda mask: torch.from_numpy(mask.numpy()),
        copy.deepcopy,
    ],
)
def test_whatever_reads_the_mask_gets_the_eager_one(use):
    assert torch.equal(use(make_mask(**REQUEST)), use(theirs.eager_mask(**REQUEST)))


def test_handing_the_mask_on_does_not_write_it_out():
    lazy = make_mask(**REQUEST)
    moved = lazy.contiguous().to("cpu").to(torch.ones(1)).detach()[:, :, :, :4]
    assert (moved.shape, moved.ndim, moved.dtype) == ((2, 1, 4, 4), 4, torch.float32)
    assert moved is lazy
    assert lazy.structure.dense is None
