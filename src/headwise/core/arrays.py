"""The few things that NumPy arrays and torch tensors spell differently.

torch counts only if the caller has already imported it.
"""

import copy
import operator
import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from headwise.core.errors import ShapeError
from headwise.core.torch_internals import is_zero_tensor, why_unreadable
from headwise.core.tracing import is_compiling_or_exporting

if TYPE_CHECKING:
    from torch import Tensor

Array: TypeAlias = Any  # a NumPy array or a torch tensor
# For public signatures: the result is in the library of the arguments.
ArrayT = TypeVar("ArrayT", np.ndarray, "Tensor")

FLOATS = ("float32", "float64", "float16", "bfloat16")

_NUMPY_NAMES: dict[Any, str] = {}  # `dtype.name` takes microseconds


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def library(x: Array) -> Any:
    """The module, numpy or torch, whose functions take `x`."""
    return sys.modules["torch"] if is_tensor(x) else np


def dtype_name(x: Array) -> str:
    return name_of(x.dtype)


def name_of(dtype: Any) -> str:
    """A dtype as both libraries call it: "float32", "bool"..."""
    if isinstance(dtype, np.dtype):
        return _NUMPY_NAMES.get(dtype) or _NUMPY_NAMES.setdefault(dtype, dtype.name)
    return str(dtype).removeprefix("torch.")


def is_integer(x: Array) -> bool:
    return dtype_name(x).startswith(("int", "uint"))


def accumulation_bytes(x: Array) -> int:
    """float64 accumulates in float64, and every other dtype in float32."""
    return 8 if x.dtype.itemsize == 8 else 4


def accumulation_dtype(x: Array) -> Any:
    """That dtype, in `x`'s library."""
    xp = np if isinstance(x, np.ndarray) else sys.modules["torch"]
    return xp.float64 if accumulation_bytes(x) == 8 else xp.float32


def strides(x: Array) -> tuple[int, ...]:
    """In bytes for NumPy, and in elements for torch."""
    return x.strides if isinstance(x, np.ndarray) else x.stride()


def cast(x: Array, dtype: Any) -> Array:
    if x.dtype == dtype:
        return x
    return in_storage(x).to(dtype) if is_tensor(x) else x.astype(dtype)


def extent(shape: tuple[int, ...], steps: tuple[int, ...]) -> int:
    """How many elements of its storage a tensor spans, from its first."""
    return (
        0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
    )


def checked_address(x: Array, elements: int | None = None) -> int:
    """A tensor's address, once it is known that its storage holds its `extent`."""
    elements = extent(x.shape, x.stride()) if elements is None else elements
    address, held = x.data_ptr(), x.untyped_storage().nbytes()
    if elements and held < (needed := (x.storage_offset() + elements) * x.itemsize):
        raise RuntimeError(
            f"a tensor of shape {tuple(x.shape)} needs {needed:,} bytes of storage but has "
            f"{held:,}; its storage was freed or resized, as FSDP does to sharded parameters"
        )
    if elements and not address:
        raise TypeError(
            f"this {type(x).__name__} has no memory of its own; pass a plain tensor, "
            "such as .to_local() or .clone() returns"
        )
    return address


def in_storage(x: Array) -> Array:
    """An array that torch is about to read. Some of its operations crash on freed storage."""
    if is_tensor(x) and not why_unreadable(x) and not is_zero_tensor(x):
        checked_address(x)
    return x


def to_numpy(x: Any) -> np.ndarray:
    """A bfloat16 tensor, which NumPy cannot hold, becomes float32.

    A tensor is copied: sharing its memory would stop its owner from ever resizing it.
    """
    if not is_tensor(x):
        return np.asarray(x)
    torch, x = library(x), in_storage(x)
    dtype = torch.float32 if x.dtype == torch.bfloat16 else x.dtype
    return x.detach().to("cpu", dtype, copy=True).numpy()


def like(x: Any, model: Array) -> Array:
    """`x` in the library, and on the device, of `model`. Its dtype stays."""
    if not is_tensor(model):
        return to_numpy(x)
    return to_tensor(x).to(model.device, non_blocking=model.device.type == "cuda")


def to_tensor(x: Any) -> Array:
    torch = sys.modules["torch"]
    if is_tensor(x):
        return x
    if is_compiling_or_exporting():
        return torch.as_tensor(x)
    array = np.asarray(x)
    stored = unexpanded(array)
    if not array.flags.writeable or min(array.strides, default=0) < 0:  # torch takes neither
        stored = stored.copy()
    return torch.as_tensor(stored, device="cpu").expand(array.shape)


def snapshot(x: Any) -> Any:
    """A copy of a NumPy array or list, which its owner can no longer change. Others pass."""
    if isinstance(x, np.ndarray):
        return np.broadcast_to(unexpanded(x).copy(), x.shape)
    return copy.deepcopy(x) if isinstance(x, list) else x


def unexpanded(x: Array) -> Array:
    """A view without the repeats along its broadcast axes."""
    return x[(*[slice(None) if step else slice(1) for step in strides(x)], ...)]


def as_floats(name: str, x: Any) -> Array:
    """Take lists and integers as float64, keep the four float dtypes, and refuse the rest."""
    if not is_tensor(x):
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise ShapeError(f"{name} is not a rectangular array: {error}") from None
        if not x.dtype.isnative:
            x = x.astype(x.dtype.newbyteorder())
    if dtype_name(x) in FLOATS:
        return x
    if is_integer(x):
        return cast(x, library(x).float64)
    raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {dtype_name(x)}")


def as_int(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = value if isinstance(value, int) else operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def empty(model: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array in the library, and on the device, of `model`."""
    if isinstance(model, np.ndarray):
        return np.empty(shape, dtype)
    return model.new_empty(shape, dtype=dtype)


def empty_heads(model: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty (..., heads, n, d). Tokens come before heads in memory if they do in `model`.

    Merging the heads of a model's output then copies nothing.
    """
    steps = strides(model)
    if len(steps) < 3 or not 0 < steps[-3] < steps[-2]:
        return empty(model, shape, dtype)
    return empty_tokens_first(model, shape, dtype)


def empty_tokens_first(model: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty (..., heads, n, d) that lies in memory as (..., n, heads, d)."""
    *lead, heads, n, d = shape
    if isinstance(model, np.ndarray):
        return np.empty((*lead, n, heads, d), dtype).swapaxes(-3, -2)
    inner, entry = [d, heads * d, 1], n * heads * d  # not a view, which autograd would restrict
    for size in lead[::-1]:
        inner.insert(0, entry)
        entry = entry * size
    return model.new_empty_strided(shape, inner, dtype=dtype)


class Space(NamedTuple):
    """The memory space of index arrays: NumPy for the CPU kernels, torch for Triton's."""

    device: Any = None

    @property
    def xp(self) -> Any:
        return np if self.device is None else sys.modules["torch"]

    @property
    def readable(self) -> bool:
        """Whether values can be looked at without waiting for a device."""
        return self.device is None or self.device.type == "cpu"

    def take(self, name: str, x: Any) -> Array:
        """Move `x` here. Host data is copied to a device, but never the reverse."""
        if is_tensor(x) and x.device.type != "cpu" and x.device != self.device:
            raise ValueError(
                f"{name} is on {x.device} but q is on {self.device or 'cpu'}; "
                "they must be on the same device"
            )
        if self.device is None:
            return to_numpy(x)
        return to_tensor(x).to(self.device, non_blocking=True)

    def share(self, name: str, x: Any) -> Array:
        """Like `take`, but a CPU tensor stays one, since the CPU kernels read it in place."""
        in_place = is_tensor(x) and x.is_cpu and self.device is None
        return x.to_dense().resolve_neg() if in_place else self.take(name, x)

    def integers(self, name: str, x: Any) -> Array:
        if not is_tensor(x):
            x = np.asarray(x)
            if x.dtype == np.uint64 and (x >= 2**63).any():
                raise ValueError(f"{name} holds {x.max()}, which does not fit in int64")
        if 0 not in x.shape and not is_integer(x):
            raise TypeError(f"{name} must hold integers, not {dtype_name(x)}")
        return cast(self.take(name, x), self.xp.int64)

    def arange(self, n: int) -> Array:
        if self.device is None:
            return np.arange(n, dtype=np.int64)
        return self.xp.arange(n, device=self.device)

    def number(self, value: int) -> Array:
        """One integer, shaped (1, 1)."""
        if self.device is None:
            return np.array([[value]], np.int64)
        return self.xp.full((1, 1), value, device=self.device)


HOST = Space()
