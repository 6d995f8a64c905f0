"""Every kernel, and small calls that compare it with the reference.

A newly compiled kernel must pass its case before it is used or cached. `headwise doctor` runs the
same cases, and `precompile` loads what the table at the end lists.
"""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from headwise import masks, reference
from headwise.backends import cpu, verification
from headwise.backends.cpu import isa, packing
from headwise.backends.cpu.abi import ScanArgs
from headwise.backends.cpu.blocks import checks as block_checks
from headwise.backends.cpu.jit import disk_cache
from headwise.backends.cpu.operands import operand
from headwise.backends.cpu.plan import Plan, Step
from headwise.core import arrays, problem, summary
from headwise.core.arrays import Array
from headwise.core.options import Options
from headwise.core.problem import Problem

# Of the largest error, relative to the largest value: 64 ulps, or 2 in a 16-bit dtype.
TOLERANCES = {"float32": 2.0**-17, "float64": 2.0**-46, "bfloat16": 2.0**-6, "float16": 2.0**-9}

_HEADS, _KV_HEADS = 4, 2
_FEW_QUERIES = 3  # the decode kernel takes these at every width
_SOME_QUERIES = 9  # prefill takes these, and splits their keys
_MANY_QUERIES = 70  # several tiles
_KEYS, _SPLIT_KEYS = 150, 1300


class Comparison(NamedTuple):
    what: str
    got: Array
    wanted: np.ndarray
    precision: str  # the dtype whose tolerance applies


class Finding(NamedTuple):
    what: str
    error: float
    ok: bool


class Case(NamedTuple):
    compare: Callable[[str], Iterator[tuple[str, Array, np.ndarray, str]]]  # given the dtype
    dtypes: tuple[str, ...] = ("float32", "float64")
    in_inference: bool = False  # whether an accelerated model may need it
    needs_torch: bool = False


def kernels(dtype: str) -> list[str]:
    """Those that this installation can run in this dtype."""
    has_torch = find_spec("torch") is not None
    if dtype == "bfloat16" and (isa.bfloat16_mode() == "off" or not has_torch):
        return []
    return [
        name
        for name, case in CASES.items()
        if dtype in case.dtypes and (has_torch or not case.needs_torch)
    ]


@np.errstate(all="ignore")
def run(kernel: str, dtype: str) -> Finding:
    """The first failure, or else the largest error at the kernel's own precision."""
    passed = []
    for what, got, wanted, precision in CASES[kernel].compare(dtype):
        error = float(np.abs(arrays.to_numpy(got) - wanted).max() / np.abs(wanted).max())
        if not error <= TOLERANCES[precision]:
            return Finding(what, error, ok=False)
        passed.append((precision == dtype, error, what))
    _, error, what = max(passed)
    return Finding(what, error, ok=True)


def _sample(dtype: str, n_q: int, n_k: int, head_size: int = 64, **options: Any) -> Problem:
    shapes = (_HEADS, n_q), (_KV_HEADS, n_k), (_KV_HEADS, n_k)
    q, k, v = (_normal(dtype, *shape, head_size, seed=seed) for seed, shape in enumerate(shapes))
    return problem.build(q, k, v, Options(**options))


def _normal(dtype: str, *shape: int, seed: int) -> Array:
    x = np.random.default_rng(seed).standard_normal(shape)
    return (
        import_module("torch").from_numpy(x).bfloat16() if dtype == "bfloat16" else x.astype(dtype)
    )


def _shown(n_q: int, n_k: int) -> np.ndarray:
    """A boolean mask with both full and partial tiles."""
    return (np.random.default_rng(3).random((n_q, n_k)) < 0.9) | (np.arange(n_k) < n_k // 2)


def _samples(dtype: str, n_q: int) -> Iterator[Problem]:
    """One call that is read in place, one with every option, and for float32 one in float16."""
    yield _sample(dtype, n_q, _KEYS)
    per_head = np.linspace(0.01, 0.04, _HEADS)
    yield _sample(
        *(dtype, n_q, _KEYS, 40),
        mask=masks.causal() & _shown(n_q, _KEYS),
        bias=_normal("float32", _HEADS, n_q, _KEYS, seed=4),
        softcap=4.0,
        alibi=per_head,
        sinks=per_head,
        dropout=0.1,
        seed=5,
    )
    if dtype == "float32":
        yield _sample("float16", n_q, _KEYS, mask=masks.causal())


def _in_float64(call: Problem) -> Problem:
    q, k, v = (arrays.to_numpy(x).astype(np.float64) for x in (call.q, call.k, call.v))
    return call._replace(q=q, k=k, v=v)


def _saved(x: np.ndarray, call: Problem) -> Array:
    """As forward would have left it."""
    return arrays.like(x.astype(f"f{arrays.accumulation_bytes(call.q)}"), call.q)


def _stats(exact: reference.Steps, call: Problem) -> Array:
    row_max = exact.masked.max(-1)
    return _saved(np.stack([row_max, exact.lse - row_max], -1), call)


def _compare_forward(call: Problem, same: Problem | None = None) -> Iterator[Comparison]:
    exact, (out, stats) = reference.attention(_in_float64(same or call)), cpu.forward(call)
    yield Comparison("output", out, exact.out, arrays.dtype_name(out))
    yield Comparison("logsumexp", stats.sum(-1), exact.lse, arrays.dtype_name(stats))


def _forward(n_q: int, dtype: str) -> Iterator[Comparison]:
    for call in _samples(dtype, n_q):
        yield from _compare_forward(call)


def _loaded_forward(dtype: str) -> tuple[str, int]:
    """A dtype and a number of queries for which no forward kernel need be compiled, if any."""
    for inputs in (dtype, "bfloat16") if dtype == "float32" else (dtype,):
        for kernel, n_q in ("prefill", _SOME_QUERIES), ("decode", _FEW_QUERIES):
            if disk_cache.is_loaded(kernel, inputs):
                return inputs, n_q
    return dtype, _SOME_QUERIES


def _combine(dtype: str) -> Iterator[Comparison]:
    yield from _compare_forward(_sample(*_loaded_forward(dtype), _SPLIT_KEYS, 16))


def _scan(dtype: str) -> Iterator[Comparison]:
    """Directly, since the first call with a mask scans it before it loads a forward kernel."""
    bounds = np.array([[0, _KEYS], [0, 1], [37, 101], [_KEYS - 1, _KEYS]])
    shown = (bounds[:, :1] <= np.arange(_KEYS)) & (np.arange(_KEYS) < bounds[:, 1:])
    shown[2, 50:70] = False
    for array in shown, np.where(shown, 0.5, -np.inf).astype(dtype):
        extents = packing.scan(array, _KEYS, np.empty(0, dtype), [])
        yield Comparison("range of visible keys", np.asarray(extents)[..., :2], bounds, dtype)


def _driver(dtype: str) -> Iterator[Comparison]:
    """Three steps of the scan, since it needs no other kernel that could be the one at fault."""
    n_rows, steps = 32, []
    shown = np.tri(3 * n_rows, _KEYS, dtype=bool).reshape(3, n_rows, _KEYS)
    extents = np.zeros((3, n_rows, 3), np.int32)
    for array, found in zip(shown, extents, strict=True):
        args = ScanArgs(array=operand(array), extents=operand(found), heads=1, job_rows=1)
        args.n_jobs = args.n_rows = args.total_rows = n_rows
        args.n_k = args.n_columns = _KEYS
        steps.append(Step("scan", dtype, args, work=2**20))
    Plan(steps).run()
    yield Comparison("steps' result", extents[..., 1], shown.sum(-1), dtype)


def _function_scan(dtype: str) -> Iterator[Comparison]:
    def visible(b: Any, h: Any, query: Any, key: Any) -> Any:
        return (key > 40) & ((key < 130) | (key % 3 == query % 3))

    inputs, n_q = _loaded_forward(dtype)
    dense = visible(0, 0, np.arange(n_q)[:, None], np.arange(_KEYS))
    sample = partial(_sample, inputs, n_q, _KEYS, offset=0)
    yield from _compare_forward(sample(mask=masks.custom(visible)), same=sample(mask=dense))


def _backward(dtype: str) -> Iterator[Comparison]:
    for call in _samples(dtype, _MANY_QUERIES):
        wide, with_bias = _in_float64(call), call.options.bias is not None
        exact = reference.attention(wide)
        d_out = _normal(arrays.dtype_name(call.q), *exact.out.shape, seed=6)
        saved = _saved(exact.out, call), _stats(exact, call)
        results = cpu.backward(call, *saved, d_out, None, with_bias=with_bias)
        d_out = arrays.to_numpy(d_out).astype(np.float64)
        wanted = verification.gradients(wide, exact.lse, d_out, (exact.out * d_out).sum(-1))
        for name, got in zip(wanted._fields, results, strict=False):
            if got is not None:
                yield Comparison(name, got, getattr(wanted, name), dtype)


def _jvp(dtype: str) -> Iterator[Comparison]:
    call = _sample(dtype, _MANY_QUERIES, _KEYS, 40, mask=_shown(_MANY_QUERIES, _KEYS))
    inputs, exact = (call.q, call.k, call.v), reference.attention(call)
    dq, dk, dv = (_normal(dtype, *x.shape, seed=6 + i) for i, x in enumerate(inputs))
    d_out, d_lse = cpu.jvp(call, _stats(exact, call), [dq, dk, dv, None], {})

    by_q, by_k = reference.attention(call._replace(q=dq)), reference.attention(call._replace(k=dk))
    d_scores = by_q.scaled + by_k.scaled
    mean = (exact.weights * d_scores).sum(-1)
    v, dv = (x.repeat(call.sizes.group, -3) for x in (call.v, dv))
    wanted = (exact.weights * (d_scores - mean[..., None])) @ v + exact.weights @ dv
    yield Comparison("output's tangent", d_out, wanted, dtype)
    yield Comparison("logsumexp's tangent", d_lse, mean, dtype)


def _summarize(dtype: str) -> Iterator[Comparison]:
    call = _sample(dtype, _MANY_QUERIES, _KEYS, 40, mask=_shown(_MANY_QUERIES, _KEYS))
    weights = reference.attention(call).weights
    yield Comparison("weights", cpu.weights(call, np.arange(_MANY_QUERIES)), weights, dtype)
    found = cpu.summarize(call, summary.request(call.sizes, arrays.HOST, top_k=2))
    wanted = {
        "entropy": -(weights * np.log(np.where(weights > 0, weights, 1))).sum(-1),
        "distance": (weights * reference.distances(call)).sum(-1),
        "received": weights.sum(-2),
        "top_weights": -np.sort(-weights)[..., :2],
    }
    for name, exact in wanted.items():
        yield Comparison(name, getattr(found, name), exact, dtype)


_WITH_BFLOAT16 = "float32", "float64", "bfloat16"

# By the kernel's file in kernels/.
CASES = {
    "prefill": Case(partial(_forward, _MANY_QUERIES), _WITH_BFLOAT16, in_inference=True),
    "decode": Case(partial(_forward, _FEW_QUERIES), _WITH_BFLOAT16, in_inference=True),
    "combine": Case(_combine, in_inference=True),
    "scan": Case(_scan, in_inference=True),
    "driver": Case(_driver, in_inference=True),
    "linear": Case(block_checks.linear, ("float32",), in_inference=True),
    "rowwise": Case(block_checks.rowwise, ("float32",), in_inference=True),
    "function_scan": Case(_function_scan, needs_torch=True),
    "backward": Case(_backward, _WITH_BFLOAT16),
    "jvp": Case(_jvp),
    "summarize": Case(_summarize, in_inference=True),  # for output_attentions
}
