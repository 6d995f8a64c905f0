"""The gradients. Each program owns what it writes, so there are no atomics and runs repeat exactly.

One kernel owns tiles of queries, one tiles of keys and one tiles of the bias. Each recomputes the
weights from the saved row statistics.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from headwise.core import arrays
from headwise.core.problem import Problem

from . import checks, device, first_use, operands, runs, tiles
from .operands import (
    Call,
    Place,
    Vectors,
    View,
    find_program,
    load_vectors,
    locate,
    row_index,
    store_vectors,
)
from .runs import count_runs, count_tiles, key_run, nth_tile, planned_run, query_run
from .scores import LOG2_E, any_along, kept, safe_max, score, visible
from .sums import add, add_product, pair_products, start_sum


class Rows(NamedTuple):
    stats: Any  # contiguous, (..., heads, n_q, 2)
    delta: Any  # contiguous, (..., heads, n_q); the queries' kernel writes it for the others


class Upstream(NamedTuple):
    d_out: Vectors
    rows: Rows


def backward(
    problem: Problem,
    out: torch.Tensor,
    stats: torch.Tensor,
    d_out: torch.Tensor,
    d_lse: torch.Tensor | None,
    *,
    with_bias: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor]:
    chip, sizes, call = device.admit(problem), problem.sizes, operands.describe(problem)
    d_out = d_out.resolve_neg().to(problem.q.dtype)
    if d_out.stride(-1) != 1:  # as after out.sum(); it would be read an element at a time
        d_out = d_out.contiguous()
    d_lse = None if d_lse is None else d_lse.resolve_neg().float().contiguous()
    delta = stats.new_empty(sizes.rows)
    upstream = Upstream(operands.vectors(d_out, problem), Rows(stats.contiguous(), delta))
    dq, dk, dv = (_empty_gradient(x, problem, out.dtype) for x in (problem.q, problem.k, problem.v))

    def by_queries(size: tiles.Tiles) -> None:
        plan = runs.make_plan(problem, call, size, by_keys=False)
        n_tiles = math.ceil(sizes.n_q / size.queries)
        views = operands.vectors(out, problem), operands.vectors(dq, problem)
        arguments = call, plan, upstream, d_lse, *views, n_tiles
        programs = math.prod(dq.shape[:-2]) * n_tiles
        device.launch(_query_gradients, programs, *arguments, **size.settings)

    def by_keys(size: tiles.Tiles) -> None:
        plan = runs.make_plan(problem, call, size, by_keys=True)
        n_tiles = math.ceil(sizes.n_k / size.keys)
        views = operands.vectors(dk, problem), operands.vectors(dv, problem)
        arguments = call, plan, upstream, *views, n_tiles
        programs = math.prod(dk.shape[:-2]) * n_tiles
        device.launch(_key_gradients, programs, *arguments, **size.settings)

    def find_fault() -> str | None:
        return checks.backward(problem, checks.Given(out, stats, d_out, d_lse), dq, dk, dv, d_bias)

    with first_use.checked(problem.q, find_fault):
        if delta.numel():
            tiles.fit(by_queries, tiles.choose("queries", problem, chip))
            tiles.fit(by_keys, tiles.choose("keys", problem, chip))
        else:
            dk, dv = dk.zero_(), dv.zero_()
        d_bias = _bias_gradient(problem, call, upstream, chip) if with_bias else None
    return dq, dk, dv, d_bias, delta


def _empty_gradient(x: torch.Tensor, problem: Problem, dtype: torch.dtype) -> torch.Tensor:
    """In float32 if it is still to be summed over leading axes."""
    shape = (*problem.sizes.lead, *x.shape[-3:])
    return arrays.empty_heads(x, shape, dtype if math.prod(shape) == x.numel() else torch.float32)


def _bias_gradient(
    problem: Problem, call: Call, upstream: Upstream, chip: device.Chip
) -> torch.Tensor:
    *batch_heads, n_q, n_k = scores = problem.sizes.scores
    *own, rows, columns = ((1,) * len(scores) + problem.options.bias.shape)[-len(scores) :]
    if 0 in scores:
        return upstream.rows.delta.new_zeros(problem.options.bias.shape)
    sum_keys = columns < n_k
    sum_queries = rows < n_q and not sum_keys
    if sum_keys or sum_queries:  # linear in the tokens already, so every head can have its own
        own = batch_heads
    d_bias = upstream.rows.delta.new_empty((*own, 1 if sum_queries else n_q, columns))

    # Row i lists the heads that share the bias's i-th matrix.
    numbers = torch.arange(math.prod(batch_heads), dtype=torch.int32, device=d_bias.device)
    shared_last = sorted(range(len(own)), key=lambda axis: own[axis] < batch_heads[axis])
    sharers = (
        numbers.view(batch_heads).permute(shared_last).reshape(math.prod(own), -1).contiguous()
    )

    def run(size: tiles.Tiles) -> None:
        query_tiles, key_tiles = math.ceil(n_q / size.queries), math.ceil(n_k / size.keys)
        steps = query_tiles if sum_queries else key_tiles if sum_keys else sharers.shape[1]
        device.launch(
            _bias_gradients,
            len(sharers) * (1 if sum_queries else query_tiles) * (1 if sum_keys else key_tiles),
            *(call, upstream, d_bias, sharers, query_tiles, key_tiles, steps),
            SUM_QUERIES=sum_queries,
            SUM_KEYS=sum_keys,
            **size.settings,
        )

    tiles.fit(run, tiles.choose("scores", problem, chip))
    return d_bias


@triton.jit
def _load_rows(call: Call, upstream: Upstream, at: Place) -> tl.tuple:
    """For each query: its largest logit, and minus the base-2 log of its sum."""
    pairs = upstream.rows.stats + 2 * row_index(call, at.entry, at.head, at.queries)
    row_max = safe_max(tl.load(pairs, at.queries < call.n_q, 0.0))
    return row_max, tl.load(pairs + 1, at.queries < call.n_q, 0.0) * -LOG2_E


@triton.jit
def _load_delta(call: Call, upstream: Upstream, at: Place) -> tl.tensor:
    rows = row_index(call, at.entry, at.head, at.queries)
    return tl.load(upstream.rows.delta + rows, at.queries < call.n_q, 0.0)


@triton.jit
def _row_products(out: tl.tensor, d_out: tl.tensor) -> tl.tensor:
    """out·d_out for each query. An empty row's output is 0, and its d_out must not count."""
    d_out = tl.where(out == 0, 0.0, d_out)
    if d_out.dtype == tl.float32:
        # Summed in the order of d_out·v, so that the two cancel where one key has all the weight.
        rows = tl.arange(0, out.shape[0])
        terms = tl.where(rows[:, None] == rows[None, :], pair_products(d_out, out), 0.0)
    else:
        terms = out.to(tl.float32) * d_out.to(tl.float32)
    return tl.sum(terms, 1)


@triton.jit
def _differentiate(
    call: Call,
    at: Place,
    rows: tl.tuple,
    delta: tl.tensor,
    products: tl.tensor,
    d_weights: tl.tensor,
) -> tl.tuple:
    """(the weights that dropout kept, the logits' gradient, the same before softcap), unmasked."""
    logits, slope = score(call, at, products)
    weights = tl.exp2(tl.fma(logits - rows[0], LOG2_E, rows[1]))
    survivors = weights
    if call.dropout is not None:
        keep = kept(call.dropout, call, at)
        survivors = tl.where(keep, weights, 0.0)
        d_weights = tl.where(keep, d_weights * call.dropout.keep_scale, 0.0)
    d_logits = weights * (d_weights - delta)
    return survivors, d_logits, d_logits * slope


@triton.jit(do_not_specialize=["n_tiles"])
def _query_gradients(
    call: Call,
    plan: View,
    upstream: Upstream,
    d_lse: tl.tensor,
    out: Vectors,
    dq: Vectors,
    n_tiles: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    entry, head, tile = find_program(n_tiles, call.heads)
    tile = n_tiles - 1 - tile  # under a causal mask the longest walks start first
    queries = tile * QUERIES + tl.arange(0, QUERIES)[:, None]
    q = load_vectors(call.q, locate(call.q, call, entry, head), queries, call.n_q)
    d_out_start = locate(upstream.d_out, call, entry, head)
    d_out = load_vectors(upstream.d_out, d_out_start, queries, call.n_q)
    k_start = locate(call.k, call, entry, head // call.group)
    v_start = locate(call.v, call, entry, head // call.group)
    rows = _load_rows(call, upstream, Place(entry, head, queries, queries, entry))

    output = load_vectors(out, locate(out, call, entry, head), queries, call.n_q)
    delta = _row_products(output, d_out)[:, None]
    own_rows = row_index(call, entry, head, queries)
    if d_lse is not None:
        delta -= tl.load(d_lse + own_rows, queries < call.n_q, 0.0)
    tl.store(upstream.rows.delta + own_rows, delta, queries < call.n_q)

    total = start_sum(tl.full([QUERIES, call.q.lanes], 0, tl.float32))
    sees = tl.full([QUERIES], 0, tl.int1)
    for index in range(count_runs(plan, call, entry, head, tile)):
        if plan is None:
            run = key_run(call, entry, queries, KEYS)
        else:
            run = planned_run(plan, call, entry, head, tile, index)
        sees = sees | (run.inner_first < run.inner_last)
        for partial in tl.static_range(2):
            for step in range(count_tiles(run, partial)):
                first_key = nth_tile(run, step, partial) * KEYS
                keys = first_key + tl.arange(0, KEYS)
                at = Place(entry, head, queries, keys[None, :], first_key)
                k = load_vectors(call.k, k_start, keys[:, None], call.n_k)
                v = load_vectors(call.v, v_start, keys[:, None], call.n_k)
                products, d_weights = pair_products(q, k), pair_products(d_out, v)
                d_scores = _differentiate(call, at, rows, delta, products, d_weights)[2]
                if partial:
                    shown = visible(call, at)
                    d_scores = tl.where(shown, d_scores, 0.0)
                    k = tl.where(any_along(shown, 0)[:, None], k, 0.0)  # 0 * NaN is NaN
                    sees = sees | any_along(shown, 1)
                total = add_product(total, d_scores, k)

    total = tl.where(sees[:, None], total.rounded * call.scale, 0.0)
    store_vectors(dq, locate(dq, call, entry, head), queries, call.n_q, total)


@triton.jit(do_not_specialize=["n_tiles"])
def _key_gradients(
    call: Call,
    plan: View,
    upstream: Upstream,
    dk: Vectors,
    dv: Vectors,
    n_tiles: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Its score tiles are transposed: keys down, queries across."""
    entry, kv_head, tile = find_program(n_tiles, call.heads // call.group)
    first_key = tile * KEYS
    keys = first_key + tl.arange(0, KEYS)[:, None]
    k = load_vectors(call.k, locate(call.k, call, entry, kv_head), keys, call.n_k)
    v = load_vectors(call.v, locate(call.v, call, entry, kv_head), keys, call.n_k)

    k_total = start_sum(tl.full([KEYS, call.k.lanes], 0, tl.float32))
    v_total = start_sum(tl.full([KEYS, call.v.lanes], 0, tl.float32))
    seen = tl.full([KEYS], 0, tl.int1)
    for member in range(call.group):
        head = kv_head * call.group + member
        q_start = locate(call.q, call, entry, head)
        d_out_start = locate(upstream.d_out, call, entry, head)
        for index in range(count_runs(plan, call, entry, head, tile)):
            if plan is None:
                run = query_run(call, entry, first_key, QUERIES, KEYS)
            else:
                run = planned_run(plan, call, entry, head, tile, index)
            seen = seen | (run.inner_first < run.inner_last)
            for partial in tl.static_range(2):
                for step in range(count_tiles(run, partial)):
                    queries = nth_tile(run, step, partial) * QUERIES + tl.arange(0, QUERIES)
                    at = Place(entry, head, queries[None, :], keys, first_key)
                    q = load_vectors(call.q, q_start, queries[:, None], call.n_q)
                    d_out = load_vectors(upstream.d_out, d_out_start, queries[:, None], call.n_q)
                    rows, delta = _load_rows(call, upstream, at), _load_delta(call, upstream, at)
                    weights, _d_logits, d_scores = _differentiate(
                        call, at, rows, delta, pair_products(k, q), pair_products(v, d_out)
                    )
                    if partial:
                        shown = visible(call, at)
                        weights = tl.where(shown, weights, 0.0)
                        d_scores = tl.where(shown, d_scores, 0.0)
                        sees = any_along(shown, 0)[:, None]
                        q, d_out = tl.where(sees, q, 0.0), tl.where(sees, d_out, 0.0)
                        seen = seen | any_along(shown, 1)
                    v_total = add_product(v_total, weights, d_out)
                    k_total = add_product(k_total, d_scores, q)

    k_total = tl.where(seen[:, None], k_total.rounded * call.scale, 0.0)
    v_total = tl.where(seen[:, None], v_total.rounded, 0.0)
    if call.dropout is not None:
        v_total *= call.dropout.keep_scale
    store_vectors(dk, locate(dk, call, entry, kv_head), keys, call.n_k, k_total)
    store_vectors(dv, locate(dv, call, entry, kv_head), keys, call.n_k, v_total)


@triton.jit(do_not_specialize=["query_tiles", "key_tiles", "steps"])
def _bias_gradients(
    call: Call,
    upstream: Upstream,
    d_bias: tl.tensor,
    sharers: tl.tensor,
    query_tiles: tl.tensor,
    key_tiles: tl.tensor,
    steps: tl.tensor,
    SUM_QUERIES: tl.constexpr,
    SUM_KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Sums one tile of the bias's gradient over the queries, the keys or the streams."""
    matrix, query_tile, key_tile = find_program(
        1 if SUM_KEYS else key_tiles, 1 if SUM_QUERIES else query_tiles
    )
    total = start_sum(tl.full([QUERIES, KEYS], 0, tl.float32))
    for step in range(steps):
        batch_head = matrix if SUM_QUERIES or SUM_KEYS else tl.load(sharers + matrix * steps + step)
        entry, head = batch_head // call.heads, batch_head % call.heads
        first_key = (key_tile + step if SUM_KEYS else key_tile) * KEYS
        queries = (step if SUM_QUERIES else query_tile) * QUERIES + tl.arange(0, QUERIES)[:, None]
        keys = first_key + tl.arange(0, KEYS)
        at = Place(entry, head, queries, keys[None, :], first_key)
        shown = visible(call, at)
        if tl.max(shown.to(tl.int32)) != 0:
            kv_head = head // call.group
            q = load_vectors(call.q, locate(call.q, call, entry, head), queries, call.n_q)
            k = load_vectors(call.k, locate(call.k, call, entry, kv_head), keys[:, None], call.n_k)
            v = load_vectors(call.v, locate(call.v, call, entry, kv_head), keys[:, None], call.n_k)
            d_out_start = locate(upstream.d_out, call, entry, head)
            d_out = load_vectors(upstream.d_out, d_out_start, queries, call.n_q)
            rows, delta = _load_rows(call, upstream, at), _load_delta(call, upstream, at)
            products, d_weights = pair_products(q, k), pair_products(d_out, v)
            d_logits = _differentiate(call, at, rows, delta, products, d_weights)[1]
            total = add(total, tl.where(shown, d_logits, 0.0))

    matrix, total = matrix.to(tl.int64), total.rounded
    own_queries = query_tile * QUERIES + tl.arange(0, QUERIES)
    own_keys = key_tile * KEYS + tl.arange(0, KEYS)
    if SUM_QUERIES:
        tl.store(d_bias + matrix * call.n_k + own_keys, tl.sum(total, 0), own_keys < call.n_k)
    elif SUM_KEYS:
        tl.store(d_bias + matrix * call.n_q + own_queries, tl.sum(total, 1), own_queries < call.n_q)
    else:
        cells = (matrix * call.n_q + own_queries[:, None]) * call.n_k + own_keys[None, :]
        inside = (own_queries[:, None] < call.n_q) & (own_keys[None, :] < call.n_k)
        tl.store(d_bias + cells, total, inside)
