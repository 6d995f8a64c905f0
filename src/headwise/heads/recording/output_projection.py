"""Finding W_o: the linear map that takes a layer's merged heads, by watching a pass."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from headwise.heads.models import forward_hooks
from headwise.heads.models.selection import AttentionModules


@dataclass
class OutputProjection:
    weight: Tensor | None = None  # (d_model, heads * d_v), a copy
    obstacle: str = "no linear map takes its merged heads directly, as when a gate or a norm does"


class ProjectionFinder:
    """Names are no guide: W_o may lie outside the attention module, or come after a gate."""

    def __init__(self, found: AttentionModules, recorded: set[int]) -> None:
        inside = (part for index in recorded for part in _surroundings(found, index).modules())
        self._linears = {module for module in inside if _matrix(module) is not None}
        self._thread = threading.get_ident()
        self._followed: tuple[Tensor, OutputProjection] | None = None

    @contextmanager
    def watching(self) -> Iterator["ProjectionFinder"]:
        with ExitStack() as stack:
            for linear in self._linears:
                stack.enter_context(forward_hooks.after(linear, self._compare))
            yield self

    def follow(self, module: torch.nn.Module, z: Tensor) -> OutputProjection:
        """The projection of these heads' outputs. It is filled in as the pass goes on."""
        if isinstance(module, torch.nn.MultiheadAttention):  # it never calls out_proj
            self.stop()
            return OutputProjection(module.out_proj.weight.detach().clone())
        self._followed = z.transpose(1, 2).flatten(2).clone(), OutputProjection()
        return self._followed[1]

    def stop(self) -> None:
        self._followed = None

    def _compare(self, linear: Any, args: tuple[Any, ...], out: Any) -> None:
        if self._followed is None or not args or threading.get_ident() != self._thread:
            return
        (merged, found), x = self._followed, args[0]
        if not _holds(x, merged):
            return
        weight = _matrix(linear)
        if found.weight is None and weight is not None and _is_affine(linear, weight, x, out):
            found.weight = weight.detach().clone()
            return
        found.weight = None
        found.obstacle = (
            "its output projection is more than one plain matrix, as with an adapter that is not "
            "merged or with quantized weights"
        )
        self.stop()


def _surroundings(found: AttentionModules, index: int) -> torch.nn.Module:
    """Where a layer's W_o may be: in a library's block, the block itself, and else anywhere."""
    if not found.is_in_library_block(index):
        return found.model
    holders = [found.modules[index], *found.ancestors(index)]
    blocks = (x for x, parent in pairwise(holders) if isinstance(parent, torch.nn.ModuleList))
    return next(blocks, found.model)


def _matrix(module: Any) -> Tensor | None:
    """A linear module's (out, in) weight."""
    if isinstance(module, torch.nn.Linear):
        return module.weight
    is_gpt2_linear = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    return module.weight.T if is_gpt2_linear else None


def _holds(x: Tensor, merged: Tensor) -> bool:
    """Whether x is `merged`, (batch, n_q, width), with the batch or the tokens first."""
    if x.shape[-1] != merged.shape[-1] or x.numel() != merged.numel():
        return False
    return any(torch.equal(x, y.reshape(x.shape).to(x)) for y in (merged, merged.transpose(0, 1)))


def _is_affine(linear: Any, weight: Tensor, x: Tensor, out: Any) -> bool:
    """Whether the module computed what its weight says. A subclass may do anything."""
    if not isinstance(out, Tensor) or weight.shape != (out.shape[-1], x.shape[-1]):
        return False
    if not weight.is_floating_point():
        return False
    bias = None if linear.bias is None else linear.bias.to(x)
    error = torch.nn.functional.linear(x, weight.to(x), bias) - out
    return bool(error.float().norm() <= max(1e-5, torch.finfo(out.dtype).eps) * out.float().norm())
