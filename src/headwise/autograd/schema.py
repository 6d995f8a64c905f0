"""A call as the flat arguments of a custom op, and back.

The mask crosses as its rules. It is validated and lowered inside the op, where tensors have values
even under torch.compile.
"""

from collections import namedtuple
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from headwise import backends
from headwise.core import arrays, sizes, spans, tracing
from headwise.core.expression import graph
from headwise.core.expression.graph import Traced
from headwise.core.mask import Mask, as_mask
from headwise.core.options import SCORE_OPTIONS, Options, finite_number
from headwise.core.spans import Rule

# Saved programs pass these by position, so they never change. A later option follows them.
# `outline` has kind:numbers:arrays for each of the mask's rules, as in "window:2:0&padding:0:1".
# `numbers` and `tensors` are the rules' own; a plain integer offset comes last in `numbers`.
# A custom mask's kind is "custom=" and its graph. `score_mod` is a graph too, and in backward the
# slots to differentiate follow it, each after a "/". What it captures comes last in `tensors`.
_FORMAT_1 = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? alibi, Tensor? offset, "
    "Tensor? seed, float? scale, float? softcap, float dropout, str backend, str outline, "
    "SymInt[] numbers, Tensor[] tensors"
)
_NAMES = _FORMAT_1.replace(",", "").split()[1::2]
_LATER = {"score_mod": "str"} | {
    name: "Tensor" if option.is_array else "float"
    for name, option in SCORE_OPTIONS.items()
    if name not in _NAMES
}
SCHEMA = _FORMAT_1 + "".join(f", {kind}? {name}=None" for name, kind in _LATER.items())

if TYPE_CHECKING:

    class OpArgs(Any): ...
else:
    OpArgs = namedtuple("OpArgs", [*_NAMES, *_LATER], defaults=[None] * len(_LATER))

_SINGLES = [name for name in OpArgs._fields if name not in ("numbers", "tensors")]
_SCORE_MOD = _SINGLES.index("score_mod")


def flatten(q: Tensor, k: Tensor, v: Tensor, options: Options, backend: str) -> OpArgs:
    """What the schema cannot hold is refused here, by the checks that a direct call would meet."""
    if backend not in backends.NAMES:
        backends.choose(backend, q)
    terms: list[str] = []
    numbers: list[Any] = []
    tensors: list[Tensor] = []
    for term in () if options.mask is None else as_mask(options.mask)._rules:
        term = tuple([_as_data(rule) for rule in term])
        terms.append("&".join([f"{r.kind}:{len(r.numbers)}:{len(r.arrays)}" for r in term]))
        for rule in term:
            numbers.extend(rule.numbers)
            tensors.extend([arrays.to_tensor(array) for array in rule.arrays])
    score_mod = None
    if (function := options.score_mod) is not None:
        score_mod = "/".join([function.text, *map(str, function.differentiated)])
        tensors.extend(_as_tensors(function))
    offset, seed = options.offset, options.seed if options.dropout else None
    if not (
        offset is None
        or tracing.is_compiling_or_exporting()
        or isinstance(offset, (Tensor, torch.SymInt))
    ):
        spans.place(sizes.measure(q.shape, k.shape, v.shape).scores, offset, arrays.HOST)
    if isinstance(offset, (int, torch.SymInt)) and not isinstance(offset, bool):
        numbers, offset = [*numbers, offset], None
    if seed is not None and not isinstance(seed, Tensor):
        signed = (arrays.as_int("seed", seed) + 2**63) % 2**64 - 2**63
        seed = torch.tensor(signed, device="cpu")
    offset = None if offset is None else arrays.to_tensor(offset)
    dropout, outline = _number("dropout", options.dropout), "|".join(terms)
    scoring = {name: _score_option(name, getattr(options, name)) for name in SCORE_OPTIONS}
    mask = {"outline": outline, "numbers": numbers, "tensors": tensors, "offset": offset}
    scoring["score_mod"] = score_mod
    return OpArgs(q, k, v, dropout=dropout, seed=seed, backend=backend, **mask, **scoring)


def unflatten(args: OpArgs) -> tuple[Tensor, Tensor, Tensor, Options, str]:
    numbers, tensors = iter(args.numbers), iter(args.tensors)

    def rule(text: str) -> Rule:
        kind, n_numbers, n_arrays = text.split(":")
        kind, _, graph_text = kind.partition("=")
        if graph_text:
            captured = tuple(next(tensors) for _ in range(int(n_arrays)))
            return Rule(kind, function=Traced(graph_text, captured))
        return Rule(
            kind,
            tuple(next(numbers) for _ in range(int(n_numbers))),
            tuple(next(tensors) for _ in range(int(n_arrays))),
        )

    terms = tuple(tuple(map(rule, term.split("&"))) for term in args.outline.split("|") if term)
    given = {name: getattr(args, name) for name in (*SCORE_OPTIONS, "dropout", "seed")}
    if args.score_mod is not None:
        text = args.score_mod.partition("/")[0]
        given["score_mod"] = Traced(text, tuple(tensors), tuple(differentiated(args)))
    options = Options(Mask(terms) if terms else None, next(numbers, args.offset), **given)
    return args.q, args.k, args.v, options, args.backend


def spread(args: OpArgs) -> tuple[Any, ...]:
    """An autograd.Function takes the mask's numbers and tensors one by one, not as two lists."""
    return *[getattr(args, name) for name in _SINGLES], *args.numbers, *args.tensors


def gather(flat: Sequence[Any]) -> OpArgs:
    """The inverse of `spread`."""
    rest = flat[len(_SINGLES) :]
    numbers = [x for x in rest if not isinstance(x, Tensor)]
    singles = {name: flat[index] for index, name in enumerate(_SINGLES)}
    return OpArgs(**singles, numbers=numbers, tensors=list(rest[len(numbers) :]))


def n_captured(score_mod: str | None) -> int:
    return 0 if score_mod is None else graph.n_slots(score_mod.partition("/")[0])


def captured_places(flat: Sequence[Any]) -> range:
    """Where the score_mod's slots are among spread arguments."""
    return range(len(flat) - n_captured(flat[_SCORE_MOD]), len(flat))


def differentiated(args: OpArgs) -> list[int]:
    return [] if args.score_mod is None else [int(x) for x in args.score_mod.split("/")[1:]]


def differentiating(flat: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """Spread arguments for backward, with the score_mod's slots that need a gradient."""
    marked = list(flat)
    for slot, place in enumerate(captured_places(flat)):
        if needs[place]:
            marked[_SCORE_MOD] += f"/{slot}"
    return marked


def _as_data(rule: Rule) -> Rule:
    if rule.function is None:
        return rule
    function = rule.traced().function
    return Rule(f"{rule.kind}={function.text}", (), tuple(_as_tensors(function)))


def _as_tensors(function: Traced) -> list[Tensor]:
    def number(x: Any) -> Tensor:
        real = isinstance(x, (float, torch.SymFloat))
        return torch.scalar_tensor(x, dtype=torch.float64 if real else torch.int64, device="cpu")

    return [x if isinstance(x, Tensor) else number(x) for x in function.captured]


def _score_option(name: str, x: Any) -> Any:
    if x is None or not SCORE_OPTIONS[name].is_array:
        return None if x is None else _number(name, x)
    if isinstance(x, Tensor):
        return x
    if tracing.is_compiling_or_exporting():
        return torch.as_tensor(x, dtype=None if hasattr(x, "dtype") else torch.float64)
    return arrays.to_tensor(arrays.as_floats(name, x))


def _number(name: str, x: Any) -> float:
    return float(x) if isinstance(x, (float, int, torch.SymFloat)) else finite_number(name, x)
