import pytest

from headwise.takeover import routing


@pytest.fixture(autouse=True)
def small_calls_are_ours(request, monkeypatch):
    """These tests use tiny tensors. Those of the limit itself ask for the `real_limit` fixture."""
    if "real_limit" not in request.fixturenames:
        monkeypatch.setattr(routing, "MIN_WORK", 0)


@pytest.fixture
def real_limit():
    return routing.MIN_WORK
