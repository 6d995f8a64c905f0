import os

import pytest
from hypothesis import HealthCheck, Phase, settings

from headwise.backends.cpu import isa

# Idle threads that spin would take the cores from the other test processes, which inherit this.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # a case comes from one seed, which does not shrink
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=list(isa.ISAS))
def width(request, monkeypatch):
    """Run the test with the kernels shaped for each instruction set in turn."""
    monkeypatch.setenv("HEADWISE_ISA", request.param)
    isa.current.cache_clear()
    yield isa.current()
    isa.current.cache_clear()
