"""A call as the flat arguments that a custom op takes, and back.

The mask crosses as its rules. It is validated and lowered inside the op, where tensors have values
even under torch.compile.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headwise import backends, masks
from headwise.core import arrays, problem, spans
from headwise.core.problem import Options
from headwise.core.spans import Rule

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? offset, "
    "Tensor? seed, float? scale, float? softcap, float dropout, str backend, str outline, "
    "SymInt[] numbers, Tensor[] tensors"
)
N_TENSORS = 8  # q to seed
_TRACED = Tensor, torch.SymInt


class FlatCall(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    alibi: Tensor | None
    offset: Tensor | None
    seed: Tensor | None
    scale: float | None
    softcap: float | None
    dropout: float
    backend: str
    outline: str  # kind:numbers:arrays for each of the mask's rules, as in "window:2:0&padding:0:1"
    numbers: list[int]  # the rules', and then the offset if it is a plain number
    tensors: list[Tensor]  # the rules'

    def restored(self) -> tuple[Tensor, Tensor, Tensor, Options, str]:
        numbers, tensors = iter(self.numbers), iter(self.tensors)

        def rule(text: str) -> Rule:
            kind, n_numbers, n_arrays = text.split(":")
            return Rule(
                kind,
                tuple(next(numbers) for _ in range(int(n_numbers))),
                tuple(next(tensors) for _ in range(int(n_arrays))),
            )

        terms = [tuple(map(rule, term.split("&"))) for term in self.outline.split("|") if term]
        mask, offset = masks.Mask(tuple(terms)) if terms else None, next(numbers, self.offset)
        scoring = self.bias, self.scale, self.softcap, self.alibi, self.sinks
        options = Options(mask, offset, *scoring, self.dropout, self.seed)
        return self.q, self.k, self.v, options, self.backend


def flatten(q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str) -> FlatCall:
    """What the schema cannot hold is refused here, by the checks that a direct call would meet."""
    if backend not in backends.NAMES:
        backends.choose(backend, q)
    terms: list[str] = []
    numbers: list[Any] = []
    tensors: list[Tensor] = []
    for term in () if options.mask is None else masks._as_mask(options.mask)._rules:
        terms.append("&".join([f"{r.kind}:{len(r.numbers)}:{len(r.arrays)}" for r in term]))
        for rule in term:
            numbers.extend(rule.numbers)
            tensors.extend([arrays.to_tensor(array) for array in rule.arrays])
    offset, seed = options.offset, options.seed if options.dropout else None
    if not (offset is None or torch.compiler.is_compiling() or isinstance(offset, _TRACED)):
        spans.place(problem.measure(q.shape, k.shape, v.shape).scores, offset, arrays.HOST)
    if isinstance(offset, (int, torch.SymInt)) and not isinstance(offset, bool):
        numbers, offset = [*numbers, offset], None
    if seed is not None and not isinstance(seed, Tensor):
        seed = torch.tensor(
            (arrays.whole_number("seed", seed) + 2**63) % 2**64 - 2**63, device="cpu"
        )
    return FlatCall(
        q,
        k,
        v,
        _floats("bias", options.bias),
        _floats("sinks", options.sinks),
        _floats("alibi", options.alibi),
        None if offset is None else arrays.to_tensor(offset),
        seed,
        None if options.scale is None else _number("scale", options.scale),
        None if options.softcap is None else _number("softcap", options.softcap),
        _number("dropout", options.dropout),
        backend,
        "|".join(terms),
        numbers,
        tensors,
    )


def _floats(name: str, x: Any) -> Tensor | None:
    if x is None or isinstance(x, Tensor):
        return x
    if torch.compiler.is_compiling():
        return torch.as_tensor(x, dtype=None if hasattr(x, "dtype") else torch.float64)
    return arrays.to_tensor(arrays.as_floats(name, x))


def _number(name: str, x: Any) -> float:
    return float(x) if isinstance(x, (float, int, torch.SymFloat)) else problem._finite(name, x)
