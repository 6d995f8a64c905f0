"""The same tests run on a GPU if there is one, and in Triton's interpreter if not.

TRITON_INTERPRET counts only if it is set before Triton is imported, and then nothing compiles. So
without a GPU this process compiles, and test_gpu_interpreter.py starts another that interprets.
"""

import importlib.util
import os

import pytest
import torch
from gpu import placed

from headwise.core.arrays import Space

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


def pytest_collection_modifyitems(config, items):
    """Where kernels cannot run, leave the tests that take `kernel_device` to the other process."""
    if not (INTERPRETING or torch.cuda.is_available()):
        left = [item for item in items if "kernel_device" in getattr(item, "fixturenames", ())]
        config.hook.pytest_deselected(items=left)
        items[:] = [item for item in items if item not in left]


@pytest.fixture(scope="module")
def kernel_device():
    if not INTERPRETING:
        yield torch.device("cuda")
        return
    from gpu import interpreter

    with pytest.MonkeyPatch.context() as patch:
        interpreter.adjust(patch)
        # Lower masks as on a GPU, where nothing may look at the values of padding or ids.
        patch.setattr(Space, "readable", property(lambda space: space.device is None))
        yield torch.device("cpu")


@pytest.fixture
def attention(kernel_device, monkeypatch):
    from headwise.backends.triton import first_use

    # The interpreter tells few variants apart. This way the first-use check meets every test.
    monkeypatch.setattr(first_use, "_passed", set())
    return placed.attention_on(kernel_device)


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles so small that short inputs, which the interpreter can afford, cross several."""
    from headwise.backends.triton import forward_pass, tiles

    def choose(kernel, problem, chip):
        return tiles.Tiles(16, 32, 4, 2) if kernel == "keys" else tiles.Tiles(32, 16, 4, 2)

    monkeypatch.setattr(tiles, "choose", choose)
    monkeypatch.setattr(forward_pass, "MIN_TILES_PER_SPLIT", 1)
