import pytest

from headwise.backends.cpu import isa


@pytest.fixture(params=list(isa.ISAS))
def width(request, monkeypatch):
    """Run the test with the kernels shaped for each instruction set in turn."""
    monkeypatch.setenv("HEADWISE_ISA", request.param)
    isa.current.cache_clear()
    yield isa.current()
    isa.current.cache_clear()
