import pytest
import torch

from headwise.backends import cpu


@pytest.fixture(autouse=True)
def inference_on_any_cpu(monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_faster", lambda *_: True)
    with torch.no_grad():
        yield
