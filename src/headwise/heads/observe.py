"""Each query's weight on segments of the keys, while a model runs."""

import math
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from headwise.core.arrays import accumulation_bytes, as_int, to_numpy
from headwise.core.errors import DENSE_LIMIT, ShapeError, check_dense, needs_extra

with needs_extra("models"):
    import torch
    from torch import Tensor

from headwise import autograd, backends, hooks
from headwise.backends.segments import Segments, weigh
from headwise.core import torch_internals, tracing
from headwise.core.options import Options
from headwise.heads.models.positions import Positions
from headwise.heads.models.selection import AttentionModules, Selection, find_layer
from headwise.heads.recording.capture import batched_call
from headwise.takeover.acceleration import accelerated

__all__ = ["observe"]


class Observation(Mapping[int, Tensor]):
    """(batch, heads, queries, n_segments) for each layer, by its index or its module's name.

    Iterating gives the indices of the layers that have run. It is pickled as a dict by index.
    """

    def __init__(self, names: list[str], chosen: list[int]) -> None:
        self._names = names
        self._calls: dict[int, list[Tensor]] = {index: [] for index in sorted(chosen)}
        self._lock = threading.Lock()  # it may be read while another thread generates

    def __getitem__(self, layer: int | str) -> Tensor:
        index = find_layer(self._names, layer)
        named = f"layer {index}, {self._names[index]!r},"
        if index not in self._calls:
            raise ValueError(f"{named} was left out by layers=")
        with self._lock:
            calls = self._calls[index]
            if not calls:
                raise ValueError(
                    f"{named} never ran inside the block, or computed its attention by itself"
                )
            sizes = dict.fromkeys(str(tuple(x.shape[:2])) for x in calls)
            if len(sizes) > 1:
                raise ShapeError(
                    f"{named} ran with (batch, heads) of {' and '.join(sizes)}, which cannot be "
                    "joined; observe each batch in a block of its own"
                )
            if len(calls) > 1:
                calls[:] = [torch.cat(calls, 2)]
            return calls[0]

    def __iter__(self) -> Iterator[int]:
        return iter([index for index, calls in self._calls.items() if calls])

    def __len__(self) -> int:
        return sum(map(bool, self._calls.values()))

    def __contains__(self, layer: object) -> bool:
        return any(layer in (i, i - len(self._names), self._names[i]) for i in self)

    def get(self, layer: Any, default: Any = None) -> Any:
        if layer not in self:
            return default
        return self[layer]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __repr__(self) -> str:
        return f"<Observation of layers {list(self)}, each (batch, heads, queries, n_segments)>"

    def _add(self, index: int, weights: Tensor) -> None:
        with self._lock:
            self._calls[index].append(weights)


@contextmanager
def observe(
    model: torch.nn.Module, segments: Any, *, layers: Selection = None, start: int = 0
) -> Iterator[Observation]:
    """Within the block, keep each query's total weight on each segment of the keys.

    It works round `generate` or any other calls, on any thread, in memory linear in the tokens.
    The queries of successive calls are joined in order. Afterwards the model is as it was.

    Args:
        segments: Integers, (n_k,) or (batch, n_k): the segment of the key at each position in the
            whole sequence. -1 is none, and so is a key past the end.
        layers: Indices or names of attention modules, "encoder", "decoder" or "cross". All, by
            default.
        start: The queries before this position are skipped.
    """
    checked, start = Segments(segments), as_int("start", start, 0)
    with accelerated(model):
        found = AttentionModules(model)
        chosen = found.choose(layers)
        observer = _Observer(found, chosen, checked, start)
        modules = [found.modules[index] for index in chosen]
        with observer.positions.watching(), hooks.register(modules, observer, all_threads=True):
            yield observer.seen


class _Observer:
    def __init__(
        self, found: AttentionModules, chosen: list[int], segments: Segments, start: int
    ) -> None:
        self.seen, self.positions = Observation(found.names, chosen), Positions(found, chosen)
        self._indices, self._segments, self._start = found.indices, segments, start
        parts = {index: found.part(index) for index in chosen}
        # The layers of one part have the same queries, so the first tells how much all will hold.
        self._n_alike = {index: list(parts.values()).count(part) for index, part in parts.items()}
        self._n_queries: Counter[int] = Counter()

    def __call__(
        self, attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        result = attention(q, k, v, **options)
        out = result[0] if options.get("return_lse") else result
        record = self._record
        if tracing.is_dynamo_tracing():
            record = torch.compiler.disable(record)
        record(self._indices[module], q, k, options, out.shape[:-3])
        return result

    @torch.no_grad()
    def _record(
        self, index: int, q: Tensor, k: Tensor, options: dict[str, Any], lead: tuple[int, ...]
    ) -> None:
        if torch_internals.is_in_backward():  # activation checkpointing runs layers again
            return
        tracing.refuse_example_tracing("headwise.observe")
        n_q = q.shape[-2]
        place = self.positions.of(index, n_q, k.shape[-2], options)
        options = options | {"offset": place.offset}
        if not q.ndim == k.ndim == 4:
            q, k, _, options = batched_call(q, k, k, options, lead)
        q, k, _, given = autograd.prepare(q, k, k, Options.among(options)._replace(dropout=0.0))
        batch, heads = math.prod(lead), q.shape[1]
        self._segments.check_batch(batch)

        skipped = 0
        if self._start:
            first_query = place.first_key + int(to_numpy(place.offset).max())
            skipped = min(max(self._start - first_query, 0), n_q)
        n_queries = self._n_queries[index] + n_q - skipped
        shape = self._n_alike[index], batch, heads, n_queries, self._segments.count
        fix = "Those axes are (layers, batch, heads, queries, segments); use layers= or start="
        check_dense("the observed weights", shape, accumulation_bytes(q), DENSE_LIMIT, fix)
        self._n_queries[index] = n_queries

        backend, space = backends.choose("auto", q)
        if self._segments.are_few and not skipped:  # as in decoding, where this reuses its plan
            weights = backend.attention(*self._segments.as_attention(q, k, place.first_key), given)
        else:
            _, problem = backends.prepare("auto", q, k, k, given)
            rows = space.arange(n_q)[skipped:]
            weights = weigh(backend, problem, self._segments, rows, place.first_key)
        self.seen._add(index, weights)
