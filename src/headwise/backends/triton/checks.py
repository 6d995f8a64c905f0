"""A few rows of a call's results, compared with the float64 reference on the host.

The inputs are the user's, so each result is allowed the rounding error that its own terms can
cause. Where those overflow, or hold NaN, there is nothing to compare. Each function returns what is
wrong, or None.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headwise import reference
from headwise.backends import verification
from headwise.backends.verification import Gradients
from headwise.core.arrays import to_numpy
from headwise.core.problem import Problem

_ALL = slice(None)
_FEW = 4
_QUERY_BLOCK = 4096  # a key's gradient sums over every query, this many at a time
_LARGEST_INPUT = 2.0**30  # past this, float32's products and sums may overflow
_LARGEST_LOGIT = 2.0**16  # past this, float32 keeps too little of a weight


class _Region(NamedTuple):
    """A part of the scores."""

    lead: tuple[slice, ...]
    heads: slice
    kv_heads: slice
    queries: slice
    keys: slice

    def by_query(self, x: Tensor, columns: slice = _ALL) -> np.ndarray:
        return _on_host(x, *self.lead, self.heads, self.queries, columns)

    def by_key(self, x: Tensor) -> np.ndarray:
        return _on_host(x, *self.lead, self.kv_heads, self.keys, _ALL)

    def cut(self, problem: Problem) -> Problem:
        block = problem.block(self.queries, self.keys)
        part = block._map(lambda x: _on_host(x, *self.lead, self.heads, _ALL, _ALL))
        sizes = block.sizes._replace(
            lead=tuple(axis.stop - axis.start for axis in self.lead),
            heads=self.heads.stop - self.heads.start,
            kv_heads=self.kv_heads.stop - self.kv_heads.start,
        )
        q, k, v = self.by_query(problem.q), self.by_key(problem.k), self.by_key(problem.v)
        return part._replace(sizes=sizes, q=q, k=k, v=v)


class Given(NamedTuple):
    """What backward is given."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None


@np.errstate(all="ignore")
def forward(problem: Problem, out: Tensor, stats: Tensor) -> str | None:
    finfo = torch.finfo(problem.q.dtype)
    for queries in _few(problem.sizes.n_q):
        region = _one_head(problem)._replace(queries=queries)
        part = region.cut(problem)
        if not _is_ordinary(part.q, part.k, part.v):
            continue
        exact = reference.attention(part)
        logit_error = _logit_error(part, exact.lse).max(-1, initial=2.0**-15)
        if _differ(region.by_query(stats).sum(-1), exact.lse, logit_error):
            return "a row's logsumexp differs from the reference's"
        weight_error = exact.weights * (2 * finfo.eps + logit_error[..., None]) + _underflow(finfo)
        allowed = weight_error @ abs(part.v) + _underflow(finfo)
        if _differ(region.by_query(out), exact.out, allowed, finfo.max):
            return "a row of its output differs from the reference's"
    return None


@np.errstate(all="ignore")
def logits(problem: Problem, rows: Tensor, found: Tensor) -> str | None:
    query = int(rows[-1])
    region = _one_head(problem)._replace(queries=slice(query, query + 1))
    part = region.cut(problem)
    exact = reference.attention(part).masked
    allowed = _logit_error(part, np.zeros(1)) + 2.0**-21 * np.nan_to_num(abs(exact), posinf=0)
    got = region._replace(queries=slice(-1, None)).by_query(found)
    if _is_ordinary(part.q, part.k) and _differ(got, exact, allowed):
        return "a row of its scores differs from the reference's"
    return None


@np.errstate(all="ignore")
def backward(
    problem: Problem, given: Given, dq: Tensor, dk: Tensor, dv: Tensor, d_bias: Tensor | None
) -> str | None:
    largest = torch.finfo(problem.q.dtype).max
    for region, got in _gradient_samples(problem, dq, dk, dv, d_bias):
        wanted, allowed = dict.fromkeys(got, 0.0), dict.fromkeys(got, 0.0)
        for first in range(region.queries.start, region.queries.stop, _QUERY_BLOCK):
            queries = slice(first, min(first + _QUERY_BLOCK, region.queries.stop))
            exact, errors = _gradients(problem, region._replace(queries=queries), given)
            for name, x in got.items():
                wanted[name] += _sum_to(x.shape, getattr(exact, name))
                allowed[name] += _sum_to(x.shape, getattr(errors, name))
        for name, x in got.items():
            floor = _underflow(torch.finfo(problem.q.dtype))
            if _differ(x, np.asarray(wanted[name]), np.add(allowed[name], floor), largest):
                return f"a row of its {name} differs from the reference's"
    return None


def _gradient_samples(
    problem: Problem, dq: Tensor, dk: Tensor, dv: Tensor, d_bias: Tensor | None
) -> Iterator[tuple[_Region, dict[str, np.ndarray]]]:
    """Parts of the gradients, each with the region of the scores that it sums over."""
    sizes = problem.sizes
    for queries, keys in zip(_few(sizes.n_q), _few(sizes.n_k), strict=True):
        rows = _one_head(problem)._replace(queries=queries)
        yield rows, {"dq": rows.by_query(dq)}
        columns = _one_head(problem, whole_group=True)._replace(keys=keys)
        yield columns, {"dk": columns.by_key(dk), "dv": columns.by_key(dv)}
        if d_bias is None:
            continue
        if d_bias.shape[-1] < sizes.n_k:
            region = rows
        elif d_bias.shape[-2] < sizes.n_q:
            region = columns
        else:  # any heads may share it
            lead = tuple(slice(0, size) for size in sizes.lead)
            region = _Region(lead, slice(0, sizes.heads), slice(0, sizes.kv_heads), queries, keys)
        yield region, {"d_bias": region.by_query(d_bias, region.keys)}


def _gradients(problem: Problem, region: _Region, given: Given) -> tuple[Gradients, Gradients]:
    """What the region adds to each gradient, and how far rounding may move that."""
    part, finfo = region.cut(problem), torch.finfo(problem.q.dtype)
    out, d_out = region.by_query(given.out), region.by_query(given.d_out)
    lse = region.by_query(given.stats).sum(-1)
    d_lse = np.zeros(1) if given.d_lse is None else region.by_query(given.d_lse[..., None])[..., 0]
    terms = verification.score_terms(part, lse, d_out, (out * d_out).sum(-1) - d_lse)
    dropped = terms.weights * terms.kept
    exact = verification.contract(part, d_out, dropped, terms.d_logits, terms.slope)

    relative = _logit_error(part, lse)
    if not _is_ordinary(part.q, part.k, part.v, out, d_out):
        relative += np.inf
    magnitudes = part._replace(q=abs(part.q), k=abs(part.k), v=abs(part.v))
    products = abs(d_out) @ magnitudes.v.repeat(part.sizes.group, -3).swapaxes(-1, -2)
    delta = (abs(out * d_out).sum(-1) + abs(d_lse))[..., None]
    logit_errors = (
        relative * (dropped * products + terms.weights * delta)
        + 2 * finfo.eps * (abs(terms.d_logits) + terms.weights * delta)
        + _underflow(finfo) * (1 + products + delta)
    )
    logit_errors[abs(terms.d_logits) > finfo.max / 2] = np.inf  # as under too large a loss scale
    weight_errors = dropped * (relative + 2 * finfo.eps) + _underflow(finfo)
    scale = abs(part.options.scale)
    return exact, verification.contract(magnitudes, abs(d_out), weight_errors, logit_errors, scale)


def _one_head(problem: Problem, whole_group: bool = False) -> _Region:
    """The last, whose address tests every stride; or the first, where dropout's pattern starts."""
    sizes = problem.sizes

    def end(size: int, count: int = 1) -> slice:
        return slice(0, count) if problem.options.dropout else slice(size - count, size)

    heads = end(sizes.heads, sizes.group if whole_group else 1)
    lead = tuple(end(size) for size in sizes.lead)
    return _Region(lead, heads, end(sizes.kv_heads), slice(0, sizes.n_q), slice(0, sizes.n_k))


def _few(size: int) -> list[slice]:
    """Some in the middle, and the last."""
    stops = min(size, (size + _FEW) // 2), size
    return [slice(max(stop - _FEW, 0), stop) for stop in stops]


def _on_host(x: Tensor, *parts: slice) -> np.ndarray:
    """Axes along which `x` broadcasts stay as they are."""
    own = zip(parts[len(parts) - x.ndim :], x.shape, strict=True)
    values = to_numpy(x[tuple(_ALL if size == 1 else part for part, size in own)])
    return values.astype(np.float64) if values.dtype.kind == "f" else values


def _logit_error(part: Problem, lse: np.ndarray) -> np.ndarray:
    """What float32 may lose of each logit, and so the relative error of its weight."""
    keys = abs(part.k).repeat(part.sizes.group, -3).swapaxes(-1, -2)
    size = abs(part.options.scale) * (abs(part.q) @ keys) + (part.options.softcap or 0)
    size = size + np.where(lse == -np.inf, 0, abs(lse))[..., None]
    return np.where(size < _LARGEST_LOGIT, 2.0**-21 * (64 + size), np.inf)


def _underflow(finfo: torch.finfo) -> float:
    """float16's smallest number, or with room to spare the one below which a GPU gives 0."""
    return max(finfo.tiny * finfo.eps, 2.0**-120)


def _is_ordinary(*inputs: np.ndarray) -> bool:
    return all((abs(x) < _LARGEST_INPUT).all() for x in inputs)


def _sum_to(shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    return x.sum(tuple(axis for axis in range(-len(shape), 0) if shape[axis] == 1), keepdims=True)


def _differ(
    got: np.ndarray, wanted: np.ndarray, allowed: np.ndarray, largest: float = math.inf
) -> bool:
    comparable = np.isfinite(allowed) & (abs(wanted) + allowed <= largest) & (wanted < np.inf)
    return bool((comparable & (got != wanted) & ~(abs(got - wanted) <= allowed)).any())
