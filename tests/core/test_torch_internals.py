import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import headwise
from headwise.core import torch_internals
from headwise.core.errors import Unsupported
from headwise.core.torch_internals import why_unreadable


class Subclass(torch.Tensor):
    pass


def test_plain_tensors_are_readable():
    x = torch.ones(2, 3)
    assert why_unreadable(x, x.T, torch.nn.Parameter(x), np.ones(2), None) is None


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("make", "reason", "op_can"),
    [
        (lambda x: x.as_subclass(Subclass), "subclass, Subclass", False),
        (lambda x: x.to("meta"), "on meta", False),
        (lambda x: x.to_sparse(), "sparse", False),
        (lambda x: torch.nested.nested_tensor([x]), "nested", False),
        (lambda x: torch.nested.nested_tensor([x], layout=torch.jagged), "nested", False),
        (lambda x: FakeTensorMode().from_tensor(x), "subclass, FakeTensor", True),
        (torch._neg_view, "negated", True),
    ],
)
def test_the_reason_names_the_kind_of_tensor(make, reason, op_can):
    plain = torch.ones(2, 3)
    x = make(plain)
    assert reason in why_unreadable(plain, x)
    assert (why_unreadable(plain, x, through_op=True) is None) == op_can


def test_a_dispatch_mode_must_see_the_op():
    x = torch.ones(2)
    with FlopCounterMode(display=False):
        assert torch_internals.flop_counters()
        assert "tracing" in why_unreadable(x)
        assert why_unreadable(x, through_op=True) is None


def test_dynamo_traces_the_question_and_catches_unsupported():
    def run(x):
        assert why_unreadable(x) and not why_unreadable(x, through_op=True)
        try:
            return headwise.attention(x, x, x, score_mod=lambda s, b, h, i, j: s.cumsum(0))
        except Unsupported:
            return x + 1

    assert (torch.compile(run, backend="eager", fullgraph=True)(torch.ones(2, 3)) == 2).all()
