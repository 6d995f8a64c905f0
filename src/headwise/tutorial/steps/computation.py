"""The values of each step. The layer's own functions and the reference compute all of them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headwise import functional, reference
from headwise.core import problem
from headwise.core.options import Options
from headwise.core.problem import Problem
from headwise.layer import merge_heads, project, project_inputs, split_heads
from headwise.tutorial.steps.layer_inputs import Setting, Tokens


@dataclass(frozen=True, eq=False)
class Step:
    """One array on the way from the tokens to the output."""

    name: str
    axes: tuple[str, ...]
    values: np.ndarray = field(repr=False)
    formula: str
    sentence: str = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


class Computed(NamedTuple):
    values: np.ndarray
    axes: tuple[str, ...]
    operation: str  # how the numbers were made, which decides the wording and the highlighting
    inputs: tuple[str, ...] = ()  # the steps that they were made from


class Computation(NamedTuple):
    steps: dict[str, Computed]
    call: Problem
    kernel_error: float  # the largest difference between the kernel's heads and the steps'


@np.errstate(all="ignore")  # a NaN in the input belongs in the steps, not in a warning
def compute(setting: Setting) -> Computation:
    p, steps = setting.p, dict[str, Computed]()
    lead = (*(f"axis_{i}" for i in range(len(setting.lead) - 1)), *["batch"][: len(setting.lead)])
    kv_heads = "heads" if p.n_kv_heads == p.n_heads else "kv_heads"

    def keep(name: str, values: np.ndarray, axes: str, operation: str, *inputs: str) -> str:
        steps[name] = Computed(values, (*lead, *axes.split()), operation, inputs)
        return name

    def keep_side(name: str, prefix: str, side: Tokens, n: str, width: str) -> str:
        before: tuple[str, ...] = ()
        for operation, items, dtype in ("tokens", side.words, object), ("ids", side.ids, int):
            if items is not None:
                values = np.array(items, dtype)
                steps[prefix + operation] = Computed(values, (n,), operation, before)
                before = (prefix + operation,)
        # Inside a model, a row has been through earlier layers: its id alone did not make it.
        inputs = () if setting.origin else before
        return keep(name, side.vectors, f"{n} {width}", "input", *inputs)

    if setting.context is None:
        source = keep_side("x", "", setting.x, "tokens", "d_model")
    else:
        keep_side("x", "", setting.x, "n_q", "d_model")
        source = keep_side("context", "context_", setting.context, "n_k", "d_context")

    context = None if setting.context is None else setting.context.vectors
    q, k, v = project_inputs(setting.x.vectors, p, context)
    keep("q", q, "n_q heads*d_k", "project", "x")
    keep("k", k, f"n_k {kv_heads}*d_k", "project", source)
    keep("v", v, f"n_k {kv_heads}*d_v", "project", source)

    q, k, v = split_heads(q, p.n_heads), split_heads(k, p.n_kv_heads), split_heads(v, p.n_kv_heads)
    queries = keep("q_heads", q, "heads n_q d_k", "split", "q")
    keys = keep("k_heads", k, f"{kv_heads} n_k d_k", "split", "k")
    keep("v_heads", v, f"{kv_heads} n_k d_v", "split", "v")
    for change in setting.adjustments:
        q, k = change.q(q), change.k(k)
        queries = keep(f"q_{change.name}", q, "heads n_q d_k", change.name, queries)
        keys = keep(f"k_{change.name}", k, f"{kv_heads} n_k d_k", change.name, keys)

    options = {name: value for name, value in setting.options.items() if name != "backend"}
    call = problem.build(q, k, v, Options(**options))
    last = ""
    for name, values in _scores(call):
        last = keep(name, values, "heads n_q n_k", name, *([last] if last else [queries, keys]))

    z = attend(setting, call, q, k, v)
    error = _compare(z, call)
    keep("z_heads", z, "heads n_q d_v", "mix", last, "v_heads")
    keep("concat", merge_heads(z), "n_q heads*d_v", "merge", "z_heads")
    width = "d_model" if p.d_out == p.d_model else "d_out"
    keep("output", project(merge_heads(z), p.w_o, p.b_o), f"n_q {width}", "project", "concat")
    return Computation(steps, call, error)


def attend(setting: Setting, call: Problem, *heads: np.ndarray) -> np.ndarray:
    """The fused kernel on these q, k and v, with the pattern of dropout that `call` drew."""
    options: dict[str, Any] = {**setting.options, "seed": call.options.seed}
    return functional.attention(*heads, **options)


def _scores(call: Problem) -> list[tuple[str, np.ndarray]]:
    """Each stage is the reference with the later ones switched off.

    That also shows the true scores of hidden keys, which the reference zeroes under a mask.
    """
    kept = call.with_options(dropout=0.0)
    unmasked = kept._replace(terms=())
    unbiased = unmasked.with_options(bias=None, alibi=None)
    plain = reference.attention(unbiased)
    stages = [("scores", plain.scores), ("scaled", plain.scaled)]
    if call.options.softcap:
        stages.append(("capped", plain.masked))
    if call.options.bias is not None or call.options.alibi is not None:
        stages.append(("biased", reference.attention(unmasked).masked))
    whole = reference.attention(kept)
    stages += [("masked", whole.masked), ("weights", whole.weights)]
    if call.options.dropout:
        stages.append(("dropped", reference.attention(call).weights))
    return stages


def _compare(z: np.ndarray, call: Problem) -> float:
    """How far the kernel's heads are from `weights @ v`, where both are finite."""
    expected = reference.attention(call).out
    difference = np.nan_to_num(abs(z - expected), nan=0.0, posinf=0.0).max()
    # A score's last bit moves its weight by that fraction, so huge scores widen the tolerance.
    q, k, v = (np.nan_to_num(abs(x), nan=0.0, posinf=0.0).max() for x in (call.q, call.k, call.v))
    allowed = v * (1e-6 + 1e-14 * q * k * call.sizes.d_k * abs(call.options.scale))
    lost = np.isfinite(call.v).all() and (np.isfinite(expected) & ~np.isfinite(z)).any()
    if difference > allowed or lost:
        raise RuntimeError(
            f"the fused kernel differs from the steps by {difference:.3g}, which is a bug in "
            "headwise; `headwise doctor` tests the kernels"
        )
    return float(difference)
