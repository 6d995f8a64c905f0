"""Each variant's first call is compared with the reference. Faults are planted in its arguments."""

import pytest
import torch

from headwise import masks
from headwise.backends.triton import checks, device, first_use
from headwise.core.errors import Unsupported


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(first_use, "_failed", {})


@pytest.fixture
def plant(monkeypatch):
    """plant(name) makes that kernel take the last token of q and of k for the first."""
    launch = device.launch

    def plant(name):
        def faulty(kernel, programs, call, *arguments, **settings):
            if kernel.__name__ == name:
                q, k = (x._replace(data=x.data.flip(-2)) for x in (call.q, call.k))
                call = call._replace(q=q, k=k)
            launch(kernel, programs, call, *arguments, **settings)

        monkeypatch.setattr(device, "launch", faulty)

    return plant


def sample(dtype=torch.float32, scale=1):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 2, 20, 16), (2, 1, 24, 16), (2, 1, 24, 16)
    return [(scale * torch.randn(shape, generator=generator)).to(dtype) for shape in shapes]


def train(attention, dtype=torch.float32, bias_shape=(2, 20, 24), scale=1, **options):
    inputs = [x.requires_grad_() for x in (*sample(dtype, scale), torch.zeros(bias_shape))]
    attention(*inputs[:3], bias=inputs[3], **options).float().square().sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "kernel", ["_attend", "_query_gradients", "_key_gradients", "_bias_gradients"]
)
def test_a_wrong_kernel_is_named_and_stays_refused(attention, plant, monkeypatch, kernel, dtype):
    plant(kernel)
    with pytest.raises(Unsupported, match=kernel.lstrip("_")):
        train(attention, dtype)
    monkeypatch.setattr(checks, "backward", None)
    with pytest.raises(Unsupported, match="is wrong on this machine"):
        train(attention, dtype)


def test_wrong_scores_are_caught(kernel_device, plant):
    from headwise.backends import prepare
    from headwise.core.options import Options

    backend, problem = prepare("triton", *(x.to(kernel_device) for x in sample()), Options())
    plant("_write_logits")
    with pytest.raises(Unsupported, match="write_logits"):
        backend.weights(problem, torch.tensor([3, 1], device=kernel_device))


@pytest.mark.parametrize(
    "options",
    [
        {"bias_shape": (24,), "dropout": 0.3, "mask": masks.causal()},
        {"bias_shape": (20, 1), "softcap": 2.0, "dtype": torch.float16},
        {"bias_shape": (20, 24), "dropout": 0.3, "scale": 100},
        {"dtype": torch.float16, "scale": 100},
        {"dtype": torch.float16, "scale": 1e-3},
        {"scale": 1e25},
        {"scale": torch.nan},
    ],
    ids=str,
)
def test_a_right_kernel_passes_on_any_input(attention, options):
    train(attention, **options)
    assert len({variant.kernel for variant in first_use._passed}) >= 4


def test_a_variant_is_checked_once_and_not_during_a_capture(attention, monkeypatch):
    checked = []
    monkeypatch.setattr(checks, "forward", lambda *arguments: checked.append(1))
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "is_capturing", lambda q: True)
        attention(*sample())
    assert not checked
    attention(*sample()), attention(*sample())
    assert len(checked) == 1
    attention(*sample(torch.float16))
    assert len(checked) == 2
