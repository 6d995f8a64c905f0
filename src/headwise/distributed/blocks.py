"""A run of queries against a run of keys, cut out of the whole sequence's problem."""

from torch import Tensor

from headwise.core import arrays
from headwise.core.arrays import Array
from headwise.core.problem import Problem
from headwise.core.spans import Term
from headwise.distributed.layout import Run


def cut(whole: Problem, queries: Run, keys: Run, q: Tensor, k: Tensor, v: Tensor) -> Problem:
    """The problem of one block. It has no sinks, which must join each row's sum only once."""
    return whole._replace(
        sizes=whole.sizes._replace(n_q=queries.length, n_k=keys.length),
        q=queries.of(q),
        k=keys.of(k),
        v=keys.of(v),
        terms=tuple(_cut_term(term, queries, keys) for term in whole.terms),
        offset=whole.offset + queries.start - keys.start,
        sinks=None,
        origin=(queries.start, keys.start),
    )


def is_hidden(whole: Problem, queries: Run, keys: Run) -> bool:
    """Whether it is certain that none of these queries sees any of these keys."""
    if not (queries.length and keys.length):
        return True
    return bool(whole.terms) and all(_is_empty(_cut_term(t, queries, keys)) for t in whole.terms)


def _cut_term(term: Term, queries: Run, keys: Run) -> Term:
    def part(x: Array) -> Array:
        if x.ndim > 1 and x.shape[-2] > 1:
            x = x[..., queries.start : queries.start + queries.length, :]
        if x.ndim > 0 and x.shape[-1] > 1:
            x = x[..., keys.start : keys.start + keys.length]
        return x

    return Term(
        (part(term.start) - keys.start).clip(0, keys.length),
        (part(term.stop) - keys.start).clip(0, keys.length),
        tuple(map(part, term.arrays)),
        tuple((part(query_ids), part(key_ids)) for query_ids, key_ids in term.ids),
    )


def _is_empty(term: Term) -> bool:
    xp = arrays.library(term.start)
    conditions = [term.start < term.stop, *term.arrays, *(xp.isin(*pair) for pair in term.ids)]
    return not all(condition.any() for condition in conditions)
