import copy
from functools import partial

import pytest
import torch
from heads import tiny
from torch.autograd.functional import hvp
from torch.testing import assert_close

import headwise
from headwise import compat

BOUNDS = torch.tensor([0, 2, 5])
DROP_INS = {
    "sdpa": lambda x: compat.scaled_dot_product_attention(x, x, x, x[..., :2]),
    "flash_attn": lambda x: compat.flash_attn.flash_attn_func(x, x, x, causal=True),
    "flex_attention": lambda x: compat.flex_attention.flex_attention(x, x, x),
    "varlen_attn": lambda x: compat.varlen_attn(x[0], x[0], x[0], BOUNDS, BOUNDS, 3, 3),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", DROP_INS)
def test_a_drop_in_passes_gradcheck_forward_and_twice(name):
    x = torch.randn(1, 5, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(DROP_INS[name], x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(DROP_INS[name], x, fast_mode=True)


def test_multihead_attention():
    theirs = torch.nn.MultiheadAttention(8, 2, dtype=torch.float64)
    ours, x = compat.MultiheadAttention(8, 2, dtype=torch.float64), torch.randn(5, 2, 8).double()
    ours.load_state_dict(theirs.state_dict())
    runs = (
        lambda x: ours(x, x, x, need_weights=False)[0].sin().sum(),
        lambda x: theirs(x, x, x)[0].sin().sum(),
    )
    assert_close(*(torch.func.jvp(run, (x,), (x,)) for run in runs))
    assert_close(*(hvp(run, x, x) for run in runs))


def test_an_accelerated_model():
    eager = tiny.build("gpt2").double().eval()
    eager.set_attn_implementation("eager")
    models = headwise.accelerate(copy.deepcopy(eager)), eager
    x = torch.randn(2, 7, eager.get_input_embeddings().embedding_dim, dtype=torch.float64)
    real = torch.tensor([[1] * 7, [1] * 5 + [0] * 2])

    def run(model, x):
        return model(inputs_embeds=x, attention_mask=real)[0].sin().sum()

    assert_close(*(torch.func.jvp(partial(run, model), (x,), (x,)) for model in models))
    assert_close(*(hvp(partial(run, model), x, x) for model in models))
