"""The errors that several parts raise, so that each is worded once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real

from headwise.core import versions

DENSE_LIMIT = 2 * 2**30


class ShapeError(ValueError):
    """Sizes that do not fit together. The message names the argument, the axis and the fix."""

    __module__ = "headwise"


class Unsupported(NotImplementedError):
    """A call that may be valid, but that we cannot run. A takeover then leaves it to torch."""


class Untraceable(Unsupported, TypeError):
    """A user's function does what its graph cannot express."""


class TooLarge(Unsupported, ShapeError):
    """Sizes that fit together, but exceed a limit of the kernels."""


@contextmanager
def needs_extra(extra: str, *modules: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that its absence names the extra.

    torch, which every extra brings, and `modules` must be at their floors. The rest of the extra
    is not checked, so that an old transformers does not stop a part that uses only torch.
    """
    try:
        for module in "torch", *modules:
            versions.check(module, extra)
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this part of headwise needs {error.name}, which comes with the '{extra}' extra, "
            f'headwise[{extra}]. In a clone of headwise, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def check_dense(what: str, shape: Sequence[int], itemsize: int, limit: int, fix: str) -> None:
    """Refuse a dense result before it is allocated."""
    if not isinstance(limit, Real):
        raise TypeError(f"max_bytes must be a number, not {limit!r}; math.inf sets no limit")
    size = math.prod(shape) * itemsize
    if size > limit:
        raise ShapeError(
            f"{what} of shape {tuple(shape)} would take {_in_units(size)}, "
            f"over the limit of {_in_units(limit)}. {fix}"
        )


def _in_units(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**27 else f"{size:,} bytes"
