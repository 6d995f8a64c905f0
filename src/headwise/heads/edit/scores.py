"""A user's `score_mod` and mask, moved from the whole sequence to one call's queries and keys."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import hooks, masks
from headwise.core.arrays import to_tensor
from headwise.core.errors import ShapeError
from headwise.core.mask import as_mask
from headwise.core.spans import Rule
from headwise.heads.models.positions import Place, Positions
from headwise.heads.models.selection import AttentionModules
from headwise.masks import Mask

ScoreMod = Callable[..., Any]


@contextmanager
def changing(
    found: AttentionModules, chosen: list[int], score_mod: ScoreMod | None, mask: Mask | None
) -> Iterator[None]:
    positions = Positions(found, chosen)

    def hook(attention: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        n_q, n_k = q.shape[-2], k.shape[-2]
        place = positions.of(found.indices[module], n_q, n_k, options)
        options["offset"] = place.offset
        if score_mod is not None:
            options["score_mod"] = _on_top(options.get("score_mod"), score_mod, place.first_key)
        if mask is not None:
            part, own = _Call(place, n_q, n_k).part_of(mask), options.get("mask")
            options["mask"] = part if own is None else as_mask(own) & part
        return attention(q, k, v, **options)

    modules, stage = [found.modules[index] for index in chosen], hooks.Stage.CHANGES_INPUTS
    with positions.watching(), hooks.register(modules, hook, stage, all_threads=True):
        yield


def _on_top(own: ScoreMod | None, given: ScoreMod, first_key: int) -> ScoreMod:
    def score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        score = score if own is None else own(score, b, h, q_idx, kv_idx)
        return given(score, b, h, q_idx + first_key, kv_idx + first_key)

    return score_mod


class _Call(NamedTuple):
    place: Place
    n_q: int
    n_k: int

    def part_of(self, mask: Mask) -> Mask:
        terms = (reduce(operator.and_, map(self._part_of_rule, term)) for term in mask._rules)
        return reduce(operator.or_, terms)

    def _part_of_rule(self, rule: Rule) -> Mask:
        """None is `padding` or `lengths`, whose hidden tokens a survey would take for padding."""
        first_key = self.place.first_key
        given = to_tensor((*rule.arrays, *rule.numbers, 0)[0])
        if rule.kind == "window":
            return Mask(((rule,),))
        if rule.kind in ("lengths", "prefix"):
            return masks.prefix((given - first_key).clamp(min=0))
        if rule.kind == "padding":
            return as_mask(self._of_padding(given))
        if rule.kind == "documents" and self.place.kind == "self":
            return masks.documents(self._at_keys(given, "masks.documents", -1))
        if rule.kind == "array":
            return as_mask(self._of_array(given))
        if rule.kind == "custom" and callable(rule.function):
            return self._of_function(rule.function)
        if first_key or torch.as_tensor(self.place.offset).any():
            raise NotImplementedError(
                f"edit cannot continue masks.{rule.kind} after a cache; write it as masks.custom"
            )
        return Mask(((rule,),))

    def _of_function(self, function: Callable[..., Any]) -> Mask:
        first_key, last = self.place.first_key, self.place.n_filled - 1
        # It is evaluated at empty slots too, where a table that it captures may have ended.
        return masks.custom(
            lambda b, h, q_idx, kv_idx: function(
                b, h, q_idx + first_key, kv_idx.clamp(max=last) + first_key
            )
        )

    def _of_padding(self, marks: Tensor) -> Tensor:
        """Keys past its end are visible, as when `generate` extends an attention mask."""
        if marks.ndim != 2 or ((marks != 0) & (marks != 1)).any():
            raise ShapeError(
                f"masks.padding takes (batch, tokens) of 0 and 1; got shape {tuple(marks.shape)}"
            )
        shown = marks[:, None, None, self.place.first_key :][..., : self.n_k] != 0
        return torch.nn.functional.pad(shown, (0, self.n_k - shown.shape[-1]), value=True)

    def _of_array(self, array: Tensor) -> Tensor:
        array = torch.atleast_2d(array)
        if array.shape[-2] > 1:
            offsets = torch.as_tensor(self.place.offset).unique()
            if len(offsets) > 1:
                raise NotImplementedError(
                    "edit cannot place an array among queries with an offset for each batch "
                    "entry; write it as masks.custom"
                )
            first = self.place.first_key + int(offsets)
            _check_reach("the mask", "queries", array.shape[-2], first + self.n_q)
            array = array[..., first : first + self.n_q, :]
        return array if array.shape[-1] == 1 else self._at_keys(array, "the mask", False)

    def _at_keys(self, x: Tensor, name: str, at_empty_slots: int) -> Tensor:
        first, n_filled = self.place.first_key, self.place.n_filled
        _check_reach(name, "keys", x.shape[-1], first + n_filled)
        part = x[..., first : first + n_filled]
        if n_filled == self.n_k:
            return part
        return torch.nn.functional.pad(part, (0, self.n_k - n_filled), value=at_empty_slots)


def _check_reach(name: str, axis: str, size: int, needed: int) -> None:
    if size < needed:
        raise ShapeError(
            f"{name} covers {size} {axis}, but the sequence has reached {needed}. Make it as long "
            "as the prompt and the reply together, or use masks.padding or masks.custom"
        )
