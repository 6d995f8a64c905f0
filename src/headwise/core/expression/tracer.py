"""From a Python function to its graph. It is run once at each call, on symbols."""

import inspect
from typing import Any

from headwise.core.errors import Untraceable
from headwise.core.expression import carriers, operations  # noqa: F401  the last fills OPERATIONS
from headwise.core.expression.graph import INDICES, Traced, is_float, to_text
from headwise.core.expression.symbols import Tape


def trace_score_mod(function: Any, dtype: str) -> Traced:
    """`dtype` is the one that the scores accumulate in."""
    tape = Tape("score_mod")
    result = _call(tape, function, {"score": dtype, **dict.fromkeys(INDICES, "int64")})
    if (own := tape.dtype_of(result)) == "bool":
        raise Untraceable("score_mod must return a score, not a boolean; that is for masks.custom")
    return _finish(tape, result, own if is_float(own) else dtype)


def trace_mask(function: Any) -> Traced:
    tape = Tape("the custom mask")
    result = _call(tape, function, dict.fromkeys(INDICES, "int64"))
    if (own := tape.dtype_of(result)) != "bool":
        raise Untraceable(f"the custom mask must return a boolean (True = visible), not {own}")
    return _finish(tape, result, "bool")


def _call(tape: Tape, function: Any, parameters: dict[str, str]) -> Any:
    expected = f"{tape.name} must be a function of ({', '.join(parameters)})"
    if not callable(function):
        raise Untraceable(f"{expected}, not {type(function).__name__}")
    symbols = [tape.record(name, dtype) for name, dtype in parameters.items()]
    try:
        result = carriers.call(function, symbols)
    except TypeError:
        signature = inspect.signature(getattr(function, "forward", function))
        try:
            signature.bind(*parameters)
        except TypeError:
            raise Untraceable(f"{expected}, but its signature is {signature}") from None
        raise
    if result is None:
        raise Untraceable(f"{tape.name} returned None")
    return result


def _finish(tape: Tape, result: Any, dtype: str) -> Traced:
    tape.record("result", dtype, [tape.lift(result, dtype)])
    return Traced(to_text(tape.nodes), tuple(tape.captured))
