"""A user's program as a type checker sees it. `mypy` checks this file, and nothing runs it.

Each `type: ignore` marks a mistake that must be reported: mypy fails on one that is not needed.
"""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import headwise
from headwise import masks


def numpy_in_numpy_out(x: NDArray[np.float32], p: headwise.Projections) -> None:
    assert_type(headwise.attention(x, x, x, mask=masks.causal()), np.ndarray)
    part = headwise.attention(x, x, x, return_lse=True)
    assert_type(headwise.merge([part, part]), tuple[np.ndarray, np.ndarray])
    assert_type(headwise.weights(x, x), np.ndarray)
    assert_type(headwise.merge_heads(headwise.split_heads(x, 2)), np.ndarray)
    assert_type(headwise.multi_head_attention(x, p, scale=1), np.ndarray)
    assert_type(headwise.KVCache().append(x, x), tuple[np.ndarray, np.ndarray])


def torch_in_torch_out(x: Tensor, learned: torch.nn.Parameter, p: headwise.Projections) -> None:
    assert_type(headwise.attention(x, x, x, backend="cpu"), Tensor)
    assert_type(headwise.attention(learned, learned, learned), Tensor)
    assert_type(headwise.attention(x, x, x, return_lse=True), tuple[Tensor, Tensor])
    assert_type(headwise.weights(x, x), Tensor)
    assert_type(headwise.multi_head_attention(x, p, return_lse=True), tuple[Tensor, Tensor])
    assert_type(headwise.distributed.attention(x, x, x, zigzag=True), Tensor)
    assert_type(headwise.compat.scaled_dot_product_attention(x, x, x), Tensor)


def decided_at_run_time(x: Tensor, flag: bool) -> None:
    assert_type(headwise.attention(x, x, x, return_lse=flag), Any)
    assert_type(headwise.attention([[0.0]], [[0.0]], [[1.0]]), Any)


def a_model_keeps_its_class(model: torch.nn.TransformerEncoder) -> None:
    assert_type(headwise.restore(headwise.accelerate(model)), torch.nn.TransformerEncoder)
    assert_type(headwise.compare(model, lambda m: m.num_layers).speedup, float)


def misspelt_names(x: Tensor, p: headwise.Projections) -> None:
    headwise.atention(x, x, x)  # type: ignore[attr-defined]
    headwise.compat.varlen_attention()  # type: ignore[attr-defined]
    masks.casual()  # type: ignore[attr-defined]
    headwise.attention(x, x, x, is_causal=True)  # type: ignore[call-overload]
    headwise.multi_head_attention(x, p, sclae=1)  # type: ignore[call-overload]
    headwise.explain("a cat", p, sclae=1)  # type: ignore[call-arg]


def misspelt_choices(x: Tensor, model: torch.nn.Module) -> None:
    headwise.attention(x, x, x, backend="gpu")  # type: ignore[call-overload]
    headwise.distributed.attention(x, x, x, backend="reference")  # type: ignore[call-overload]
    headwise.ablate(model, "0.0", mode="average")  # type: ignore[arg-type]
    headwise.edit(model, on="o")  # type: ignore[arg-type]
    headwise.attribute(model, torch.sum, {}, method="exact")  # type: ignore[arg-type]
    headwise.check(print, layout="bhsd")  # type: ignore[arg-type]
