"""The three micro-kernels of a projection. Each reads the weights where they lie.

    multiply_tile     many tokens, one in each lane; the weights are broadcast
    multiply_rows     few tokens, and weights stored as (out, in); the depth is in the lanes
    multiply_columns  few tokens, and weights stored as (in, out); the features are in the lanes

Each adds to its sums. The last two are bound by memory, and widen 16-bit weights in registers.
Strides are in bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types

from ..jit.pointers import Rows, Scalars, as_bytes, at, load_many, prefetch, zeros
from ..jit.routines import if_type, inlined, separate
from ..jit.simd import I32, add_outer, call_llvm, fma, primitive, sum_fours
from .operands import CACHE_LINE

TILE_FEATURES = 6
SUMS_STRIDE = 528  # scalars from one token's sums to the next's: an odd number of cache lines
_GROUP = 4  # rows of weights to a tile of dot products
_DOT_DEPTH = 1024  # that much of a group stays in the L1 cache while the tokens pass
_LEAD_BYTES, _RUN_LEAD_BYTES = 2048, 512
# A core reads four distant runs of memory about 1.5 times as fast as one. With more tokens than
# this, the arithmetic is the limit, and the further prefetches and scattered sums cost more.
MAX_DISTANT_TOKENS = 6


@primitive
def _prefetch_once(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, address: Any) -> Any:
        hints = I32(0), I32(0), I32(1)  # for reading; non-temporal; data
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), as_bytes(builder, address), *hints)
        return context.get_dummy_value()

    return types.none, emit


@inlined
def _fetch(address: int, once: bool) -> None:
    """A line that is read `once` bypasses the L3 cache, which keeps what Python needs next."""
    if once:
        _prefetch_once(address)
    else:
        prefetch(address)


def _tile(spacing: int) -> Any:
    """With a spacing of 2, only the first half of the lanes. See gemm.py."""

    @separate
    def multiply(
        out: Rows, w: Scalars, stride: int, m: int, n: int, x: Rows, ahead: tuple[int, int, int]
    ) -> None:
        """out[r] += w[r] · x for r < min(m, 6), over a depth of n.

        `ahead` is the address and stride of six rows to prefetch, and how far to go along them for
        every 16 of the depth.
        """
        sums = zeros(x, TILE_FEATURES)
        coming, coming_stride, pace = ahead
        for _ in range(n // 16):
            for r in range(TILE_FEATURES):
                prefetch(coming + r * coming_stride)
            for i in range(16):
                column = load_many(w + i, stride, TILE_FEATURES, m)
                sums = add_outer(sums, column, (x[i * spacing],))
            w, x, coming = w + 16, x + 16 * spacing, coming + pace
        for i in range(n % 16):
            sums = add_outer(sums, load_many(w + i, stride, TILE_FEATURES, m), (x[i * spacing],))
        for r in range(TILE_FEATURES):
            out[r * spacing] += sums[r]

    return multiply


multiply_tile, multiply_half_tile = _tile(1), _tile(2)


@primitive
def _by_token(_: Any, sums: Any) -> Any:
    """Reorder a tuple of sums from [row of weights][token] to [token][row of weights]."""
    tokens = len(sums) // _GROUP
    order = [row * tokens + token for token in range(tokens) for row in range(_GROUP)]
    return sums, lambda context, builder, values: context.make_tuple(
        builder, sums, [builder.extract_value(values, index) for index in order]
    )


@primitive
def _lanes_of(_: Any, vec: Any) -> Any:
    result = types.UniTuple(vec.element, _GROUP)
    return result, lambda context, builder, value: context.make_tuple(
        builder, result, [builder.extract_element(value, I32(lane)) for lane in range(_GROUP)]
    )


def _dot_products(tokens: int, distant: bool) -> Any:
    n_sums = _GROUP * tokens

    @inlined
    def multiply(to: Scalars, xs: Any, w: Rows, rows: Any, n: int, ahead: Any) -> None:
        """to[token][j * apart] += x[token] · w[j] over `n` vectors, for j < 4; `m` exist."""
        x, x_stride, _ = xs
        apart, stride, m = rows
        coming, pace, once = ahead
        sums, lines = zeros(x, n_sums), (_GROUP * w.row_bytes + CACHE_LINE - 1) // CACHE_LINE
        for i in range(n):
            for line in range(_GROUP if distant else lines):
                _fetch(coming + line * (stride if distant else CACHE_LINE), once)
            coming += pace
            vectors = load_many(x + i, x_stride, tokens, tokens)
            # In this order one vector of weights is live at a time, and 16 registers suffice.
            sums = add_outer(sums, load_many(w + i, stride, _GROUP, m), vectors)
        totals = sum_fours(_by_token(sums))
        for token in range(tokens):
            if distant:
                four = _lanes_of(totals[token])
                for j in range(_GROUP):
                    to[token * SUMS_STRIDE + j * apart] += four[j]
            else:
                (to + token * SUMS_STRIDE).fours[0] += totals[token]

    return multiply


def _up_to(most: int, distant: bool) -> Any:
    """`_dot_products` for the first `most` tokens, or for all of them if there are fewer."""
    exactly = _dot_products(most, distant)
    if most == 1:
        return exactly
    fewer = _up_to(most - 1, distant)

    @inlined
    def multiply(to: Scalars, xs: Any, w: Rows, rows: Any, n: int, ahead: Any) -> None:
        _, _, tokens = xs
        if tokens >= most:
            exactly(to, xs, w, rows, n, ahead)
        else:
            fewer(to, xs, w, rows, n, ahead)

    return multiply


def _row_products(most: int, distant: bool) -> Any:
    """A tile takes up to `most` tokens and four rows: neighbours, or one from each quarter."""
    multiply_tokens = _up_to(most, distant)

    @separate
    def multiply(
        sums: Scalars, xs: Any, w: Rows, stride: int, m: int, depth: int, once: bool
    ) -> None:
        """`m` rows of weights, whose depth is whole vectors."""
        x, x_stride, tokens = xs
        vectors, passes = depth // x.lanes, (tokens + most - 1) // most
        chunks = (depth + _DOT_DEPTH - 1) // _DOT_DEPTH if passes > 1 else 1
        chunk, groups = (vectors + chunks - 1) // chunks, (m + _GROUP - 1) // _GROUP
        # The next group is fetched evenly over all the passes, so that memory is never idle.
        if distant:
            apart, step, lead = groups, 1, _RUN_LEAD_BYTES + (passes - 1) * chunk * w.row_bytes
        else:
            apart, step, lead = 1, _GROUP, _GROUP * stride + _LEAD_BYTES
        pace = (step * w.row_bytes + passes - 1) // passes
        for row in range(0, groups * step, step):
            first = at(w, w.address + row * stride)
            rows = apart, apart * stride, (m - row + apart - 1) // apart
            coming = first.address + lead
            for start in range(0, vectors, chunk):
                n = min(chunk, vectors - start)
                for token in range(0, tokens, most):
                    to, ahead = sums + (token * SUMS_STRIDE + row), (coming, pace, once)
                    left = at(x, x.address + token * x_stride) + start, x_stride, tokens - token
                    multiply_tokens(to, left, first + start, rows, n, ahead)
                    coming += n * pace

    return multiply


# AVX-512 has twice the registers for sums, so each weight is loaded half as often.
multiply_rows = if_type(
    lambda sums: sums.machine.register_bytes == 64, _row_products(6, False), _row_products(3, False)
)
multiply_distant_rows = _row_products(3, True)


@separate
def multiply_columns(
    sums: Scalars, xs: Any, w: Rows, stride: int, m: int, depth: int, once: bool
) -> None:
    """`m` columns of weights, which are whole vectors. The depth is a multiple of 8."""
    x, x_stride, tokens = xs
    vectors, per_line = m // w.lanes, max(CACHE_LINE // w.row_bytes, 1)
    for start in range(0, depth, 8):
        rows = at(w, w.address + start * stride)
        for token in range(tokens):
            factors = load_many(
                at(sums, x.address + token * x_stride) + start, sums.row_bytes, 8, 8
            )
            to = at(x, sums + token * SUMS_STRIDE)
            # Each token fetches its share of the next eight rows.
            first, stop = 8 + 8 * token // tokens, 8 + 8 * (token + 1) // tokens
            for i in range(vectors):
                if i % per_line == 0:
                    for row in range(first, stop):
                        _fetch((rows + i).address + row * stride, once)
                ws = load_many(rows + i, stride, 8, 8)
                total = ws[0] * factors[0]
                for row in range(1, 8):
                    total = fma(ws[row], factors[row], total)
                to[i] += total
