import numpy as np
import torch
from cases import cases
from hypothesis import given, settings
from torch.testing import assert_close

from headwise import reference
from headwise.core import problem
from headwise.core.options import Options


@settings(max_examples=60)
@given(cases(dtypes=(torch.float64,), lengths=(1, 2, 5, 9), head_sizes=(3,)))
def test_a_slice_has_the_same_scores_as_the_whole(case):
    whole = problem.build(case.q, case.k, case.v, Options(**case.options))
    steps, sizes = reference.attention(whole), whole.sizes
    queries, keys = slice(sizes.n_q // 2, sizes.n_q), slice(sizes.n_k // 3, sizes.n_k)
    block = reference.attention(whole.block(queries, keys))
    assert_close(block.masked, steps.masked[..., queries, keys])
    assert np.array_equal(block.weights == 0, steps.weights[..., queries, keys] == 0)  # dropout
    last_head = reference.attention(whole.head(sizes.heads - 1))
    assert_close(last_head.masked, steps.masked[..., -1:, :, :])
    if sizes.lead:
        last_entry = reference.attention(whole.entry(sizes.lead[-1] - 1))
        assert_close(last_entry.masked, steps.masked[..., -1:, :, :, :])
