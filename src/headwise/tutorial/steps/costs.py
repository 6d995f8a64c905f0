"""What a layer costs: parameters, arithmetic and cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from headwise.tutorial.steps.layer_inputs import Setting


class Costs(NamedTuple):
    parameters: int  # the four matrices and their biases
    projection_operations: int  # multiply-adds, as are the next
    attention_operations: int  # the scores and the weighted values, hidden keys included
    cache: int  # how many numbers the keys and values hold

    @property
    def operations(self) -> int:
        return self.projection_operations + self.attention_operations


def of_setting(setting: Setting) -> Costs:
    p = setting.p
    costs = of_shapes([w.shape for w in (p.w_q, p.w_k, p.w_v, p.w_o)], setting)
    biases = sum(b.size for b in (p.b_q, p.b_k, p.b_v, p.b_o) if b is not None)
    return costs._replace(parameters=costs.parameters + biases)


def of_shapes(shapes: Sequence[Sequence[int]], setting: Setting) -> Costs:
    """For other matrices than the setting's, without biases, on the same tokens."""
    batch, n_q, n_k = math.prod(setting.lead), setting.x.n, setting.source.n
    q, k, v, o = map(math.prod, shapes)
    return Costs(
        parameters=q + k + v + o,
        projection_operations=batch * (n_q * (q + o) + n_k * (k + v)),
        attention_operations=batch * n_q * n_k * (shapes[0][1] + shapes[3][0]),
        cache=batch * n_k * (shapes[1][1] + shapes[2][1]),
    )


def describe(setting: Setting) -> list[tuple[str, str, str]]:
    """(what, how many, where that comes from)."""
    p, costs = setting.p, of_setting(setting)
    matrices = {"q": p.w_q, "k": p.w_k, "v": p.w_v, "o": p.w_o}
    parts = [f"W_{part} {w.shape[0]}x{w.shape[1]}" for part, w in matrices.items()]
    if biases := costs.parameters - sum(w.size for w in matrices.values()):
        parts.append(f"{biases:,} biases")
    per_token = p.w_k.shape[1] + p.w_v.shape[1]
    operations = (
        f"multiply-adds: {costs.projection_operations:,} in the projections, and "
        f"{costs.attention_operations:,} in attention itself, which grows as n_q * n_k"
    )
    cache = f"numbers in k and v, {per_token:,} for each token: {4 * costs.cache:,} bytes"
    return [
        ("parameters", f"{costs.parameters:,}", " + ".join(parts)),
        ("operations", f"{costs.operations:,}", operations),
        ("cache", f"{costs.cache:,}", f"{cache} in float32"),
    ]
