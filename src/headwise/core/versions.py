"""The oldest release of each optional package that headwise is tested with.

pip applies an extra's floors only if the extra is asked for. A torch that was installed some other
way can be any release, and an old one would fail far from the cause.
"""

import re
from importlib import import_module

# By module name. A test holds these equal to the floors in pyproject.toml.
FLOORS = {
    "torch": "2.9",
    "transformers": "5.17",
    "triton": "3.6",
    "PIL": "10",
    "fastapi": "0.110",
    "uvicorn": "0.29",
}


def check(module: str, extra: str) -> None:
    """Import `module`, and refuse a release below its floor."""
    # Not from the metadata: Triton, for one, is distributed under several names.
    installed = str(getattr(import_module(module), "__version__", ""))
    if () < _release(installed) < _release(FLOORS[module]):
        raise ImportError(
            f"this part of headwise needs {module} {FLOORS[module]} or later, but {installed} is "
            f'installed. To upgrade, in a clone of headwise, run: pip install ".[{extra}]"',
            name=module,
        )


def _release(version: str) -> tuple[int, ...]:
    """The leading numbers, if any. A build such as 2.9.0a0+git1234 counts as 2.9.0."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
