"""A layer or a block as a list of steps, with a gap for each attention.

While a KV cache grows, only attention's own steps change. So the outline is kept, and `fill` makes
a plan of it for each number of keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu.attention_steps import attention_steps
from headwise.backends.cpu.blocks.steps import (
    Product,
    has_even_rows,
    linear_step,
    matrix,
    require,
    rowwise_step,
)
from headwise.backends.cpu.operands import Buffer
from headwise.backends.cpu.plan import Plan, Step, Workspace
from headwise.core import problem
from headwise.core.blocks import Attention, AttentionCall, Block, FeedForward, Linear, Sublayer

Pair = tuple[Buffer, Buffer]


class AttentionBuffers(NamedTuple):
    """The arrays of an AttentionCall, as a plan knows them."""

    rope: Pair | None
    context: tuple[Buffer, ...]
    cached: Pair | None  # the keys and values that attention reads; `fill` gives their number
    appended: Pair | None  # where the call's own go
    seen_keys: np.ndarray | None


class _Gap(NamedTuple):
    q: Buffer
    k: Buffer
    v: Buffer
    z: Buffer


class Outline:
    def __init__(
        self,
        record: Block | Attention,
        x: Buffer,
        out: Buffer,
        calls: Sequence[AttentionBuffers],
        real: np.ndarray | None,
    ) -> None:
        self._steps: list[Step | _Gap] = []
        self._workspace, self._calls, self._real = Workspace(), list(calls), real
        self._listed = None if real is None else np.flatnonzero(real)
        self._is_block = isinstance(record, Block)
        limit = record.limit if isinstance(record, Block) else 0.0
        result = out if _is_working_array(out) and not limit else self._workspace.array(out.shape)
        if isinstance(record, Attention):
            z = self._attend(record, self._with_even_rows(x, self._listed))
            self._linear(z, Product(record.out, result))
        else:
            if not _is_working_array(x):
                self._rowwise(x, result)
                x = result
            for sublayer in record.sublayers:
                self._add_sublayer(sublayer, x, result)
                x = result
        if result is not out:
            self._rowwise(result, out, limit=limit)
        steps = [step for step in self._steps if isinstance(step, Step)]
        self.referenced = list({id(x): x for step in steps for x in step.referenced}.values())

    def fill(self, calls: Sequence[AttentionCall]) -> Plan:
        """Validate each attention, and put its steps in its gap."""
        steps, waiting = list[Step](), list(calls)
        workspace = Workspace(self._workspace.size)
        for step in self._steps:
            if isinstance(step, Step):
                steps.append(step)
                continue
            (q, k, v, z), call = step, waiting.pop(0)
            if call.cache is not None:
                k, v = (x.narrow(2, 0, call.cache.stop - call.cache.start) for x in (k, v))
            attention = problem.build(q, k, v, call.options)
            require(attention.sizes.out == z.shape)
            if self._real is not None:  # padded queries see no key, so their tiles are skipped
                real = self._real[:, None, :, None]
                terms = [term._replace(stop=term.stop * real) for term in attention.terms]
                attention = attention._replace(terms=tuple(terms))
            steps += attention_steps(attention, z, None, workspace)
        return Plan(steps, workspace.size)

    def _add_sublayer(self, sublayer: Sublayer, x: Buffer, result: Buffer) -> None:
        used, branch, given = self._workspace.used, sublayer.branch, x
        if sublayer.pre_norm:
            given = self._workspace.array(x.shape)
            self._rowwise(x, given, sublayer.pre_norm)
        if isinstance(branch, Attention):
            inner, last = self._attend(branch, given), branch.out
        else:
            inner, last = self._expand(branch, given), branch.down
        if sublayer.branch_norm:
            added = self._workspace.array(x.shape) if given is x else given
            self._linear(inner, Product(last, added))
            self._rowwise(added, result, sublayer.branch_norm, residual=x)
        else:
            self._linear(inner, Product(last, result, residual=x))
        if sublayer.post_norm:
            self._rowwise(result, result, sublayer.post_norm)
        self._workspace.used = used

    def _expand(self, branch: FeedForward, x: Buffer) -> Buffer:
        """The feed-forward's hidden layer."""
        hidden = self._output_of(branch.up, x)
        if branch.gate is None:
            self._linear(x, Product(branch.up, hidden, branch.activation))
        else:
            gate = Product(branch.gate, hidden, branch.activation)
            self._linear(x, gate, Product(branch.up, hidden, gate=hidden))
        return hidden

    def _attend(self, layer: Attention, x: Buffer) -> Buffer:
        """The heads' outputs, merged."""
        call, projected = self._calls.pop(0), self._output_of(layer.q, x)
        q = _split_heads(projected, layer.heads)
        if call.cached and not call.appended:
            self._linear(x, Product(layer.q, projected))
            k, v = call.cached
        else:
            k, v = self._project_keys(layer, call, x, Product(layer.q, projected))
        if layer.q_norm or call.rope:
            self._rowwise(q, q, layer.q_norm, rope=call.rope)
        z = self._workspace.array((*x.shape[:2], layer.heads * v.shape[3]))
        self._steps.append(_Gap(q, k, v, _split_heads(z, layer.heads)))
        return z

    def _project_keys(
        self, layer: Attention, call: AttentionBuffers, x: Buffer, queries: Product
    ) -> Pair:
        """Project the queries, keys and values. Those of one input share a step."""
        listed = self._listed if call.seen_keys is None else np.flatnonzero(call.seen_keys)
        sources = [self._with_even_rows(source, listed) for source in call.context] or [x]
        keys = Product(layer.k, self._output_of(layer.k, sources[0]))
        values = Product(layer.v, self._output_of(layer.v, sources[-1]))
        require(call.seen_keys is None or call.seen_keys.shape == sources[0].shape[:2])
        require(sources[0].shape[:2] == sources[-1].shape[:2])
        if not call.context and call.seen_keys is None:
            self._linear(x, queries, keys, values)
        else:
            self._linear(x, queries)
            groups = [[keys, values]] if len(sources) == 1 else [[keys], [values]]
            for source, products in zip(sources, groups, strict=True):
                self._steps.append(linear_step(source, products, listed))
        k, v = (_split_heads(product.out, layer.kv_heads) for product in (keys, values))
        if call.appended and call.cached:
            self._rowwise(k, call.appended[0], layer.k_norm, rope=call.rope)
            self._rowwise(v, call.appended[1])
            return call.cached
        if layer.k_norm or call.rope:
            self._rowwise(k, k, layer.k_norm, rope=call.rope)
        return k, v

    def _output_of(self, linear: Linear, x: Buffer) -> Buffer:
        return self._workspace.array((*x.shape[:2], matrix(linear).shape[0]))

    def _with_even_rows(self, x: Buffer, listed: np.ndarray | None) -> Buffer:
        if has_even_rows(x):
            return x
        copy = self._workspace.array(x.shape)
        self._steps.append(rowwise_step(x, copy, listed))
        return copy

    def _linear(self, x: Buffer, *products: Product) -> None:
        self._steps.append(linear_step(x, list(products), self._listed, self._is_block))

    def _rowwise(self, x: Buffer, out: Buffer, norm: Any = None, **parts: Any) -> None:
        self._steps.append(rowwise_step(x, out, self._listed, norm, **parts))


def projection_plan(linears: Sequence[Linear], x: Buffer, outs: Sequence[Buffer]) -> Plan:
    workspace = Workspace()
    results = [out if _is_working_array(out) else workspace.array(out.shape) for out in outs]
    steps = [linear_step(x, list(map(Product, linears, results)), None)]
    for result, out in zip(results, outs, strict=True):
        if result is not out:
            steps.append(rowwise_step(result, out, None))
    return Plan(steps, workspace.size)


def _is_working_array(x: Buffer) -> bool:
    """Whether the linear kernel can write it, and add it as a residual."""
    return x.dtype.itemsize == 4 and x.strides[2] == 4 and has_even_rows(x)


def _split_heads(x: Buffer, heads: int) -> Buffer:
    (batch, n, width), (entry, token, feature) = x.shape, x.strides
    require(heads > 0 and width % heads == 0)
    size = width // heads
    return x._replace(
        shape=(batch, heads, n, size), strides=(entry, size * feature, token, feature)
    )
