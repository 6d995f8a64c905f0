"""Where a call's queries and keys lie in the whole sequence, of which a cache may hold a part."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import hooks
from headwise.core.mask_kinds import KINDS
from headwise.heads.models import forward_hooks
from headwise.heads.models.forward_hooks import this_thread
from headwise.heads.models.inputs import is_from_transformers
from headwise.heads.models.kinds import Kinds
from headwise.heads.models.selection import AttentionModules
from headwise.masks import Mask

# Models hide keys with -1e4, -1e9 or finfo.min as often as with -inf.
HIDING_BIAS = -9_000


class Place(NamedTuple):
    """Key j is at position first_key + j, and query i at first_key + offset + i."""

    kind: str  # "self" or "cross"
    offset: Any  # as `attention` takes it: a number, or one for each batch entry
    first_key: int  # above 0 once a sliding cache has dropped keys
    n_filled: int  # the keys after these are a static cache's empty slots


class Positions:
    """A transformers model's cache counts the tokens so far. In others, a call's options tell."""

    def __init__(self, found: AttentionModules, indices: Iterable[int]) -> None:
        self._found = found
        self._stacks = {index: _stack_of(found, index) for index in indices}
        unplaced = [index for index, stack in self._stacks.items() if stack is None]
        self._predecessors = {index: found.predecessor(index) for index in unplaced}
        self._followed = {i for i in self._predecessors.values() if i is not None} - set(unplaced)
        self._stacks |= dict.fromkeys(self._followed)
        self._kinds = Kinds(found, self._stacks)
        self._n_cached: dict[tuple[int, int], int] = {}  # by thread and stack, during a pass
        self._offsets: dict[tuple[int, int | None], Any] = {}  # by thread and self-attention layer

    @contextmanager
    def watching(self) -> Iterator["Positions"]:
        with ExitStack() as undo:
            undo.enter_context(self._kinds.watching())
            for stack in {x for x in self._stacks.values() if x is not None}:
                undo.enter_context(forward_hooks.before(stack, self._enter))
                undo.enter_context(forward_hooks.after(stack, self._leave))
            followed = [self._found.modules[index] for index in self._followed]
            undo.enter_context(hooks.register(followed, self._follow, all_threads=True))
            yield self

    def of(self, index: int, n_q: int, n_k: int, options: dict[str, Any]) -> Place:
        """The place of the call that this module is making."""
        n_cached = self._n_cached.get((this_thread(), id(self._stacks[index])))
        if self._kinds.of(index, n_q, n_k) == "cross":
            return Place("cross", self._cross_offset(index, n_q, n_k, options, n_cached), 0, n_k)
        offset, n_filled = options.get("offset"), n_k
        if isinstance(self._found.modules[index], torch.nn.MultiheadAttention):
            offset = 0  # its extra keys come after the tokens, not before
        elif offset is None:
            if n_q < n_k and not _reads_positions(options):
                n_filled = _count_filled(options, n_q, n_k, n_cached)
            offset = n_filled - n_q
        self._offsets[this_thread(), index] = offset
        if n_cached is None:
            return Place("self", offset, 0, n_filled)
        offset = int(offset)
        return Place("self", offset, max(n_cached - offset, 0), min(offset + n_q, n_k))

    def _cross_offset(
        self, index: int, n_q: int, n_k: int, options: dict[str, Any], n_cached: int | None
    ) -> Any:
        """The first query's position in its own sequence, unless the call has a use for another."""
        given = options.get("offset")
        if _reads_positions(options):
            return n_k - n_q if given is None else given
        if n_cached is not None:
            return n_cached
        if given is not None:
            return given
        return self._offsets.get((this_thread(), self._predecessors.get(index)), 0)

    def _enter(self, stack: Any, given: dict[str, Any]) -> None:
        # The argument's name depends on the release of transformers.
        cache = next((x for x in given.values() if hasattr(x, "get_seq_length")), None)
        if cache is not None:
            self._n_cached[this_thread(), id(stack)] = int(cache.get_seq_length())
        else:
            self._leave(stack)

    def _leave(self, stack: Any, *_: Any) -> None:
        self._n_cached.pop((this_thread(), id(stack)), None)

    def _follow(
        self, attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> Any:
        self.of(self._found.indices[module], q.shape[-2], k.shape[-2], options)
        return attention(q, k, v, **options)


def _stack_of(found: AttentionModules, index: int) -> torch.nn.Module | None:
    """The innermost transformers model round a layer, such as an encoder-decoder's decoder."""
    return next(filter(is_from_transformers, found.ancestors(index)), None)


def _reads_positions(options: dict[str, Any]) -> bool:
    """Whether the call's result depends on its offset."""
    mask = options.get("mask")
    rules = [rule for term in mask._rules for rule in term] if isinstance(mask, Mask) else []
    positional = any(KINDS[rule.kind].uses_positions for rule in rules)
    return positional or any(options.get(name) is not None for name in ("alibi", "score_mod"))


def _count_filled(options: dict[str, Any], n_q: int, n_k: int, n_cached: int | None) -> int:
    """A dense mask or bias hides a static cache's empty slots, even from the last query."""
    given = options.get("mask"), options.get("bias")
    dense = [x for x in given if isinstance(x, Tensor) and x.shape[-1:] == (n_k,)]
    if not dense:
        return n_k
    if n_cached is not None:
        return min(n_cached + n_q, n_k)
    shown = dense[0].new_ones(n_k, dtype=torch.bool)
    for x in dense:
        last = torch.atleast_2d(x)[..., -1, :].reshape(-1, n_k)
        shown &= (last if last.dtype == torch.bool else last >= HIDING_BIAS).any(0)
    return max(n_k - int(shown.flip(0).int().argmax()), n_q)
