"""Why the scores are divided by sqrt(d_k)."""

import math

import numpy as np

from headwise import reference
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.steps.formulas import count, is_usual_scale
from headwise.tutorial.steps.record import TraceRecord
from headwise.viewer.text import plain_numbers

HEAD_SIZES = 4, 64, 1024
RANDOM_KEYS, RANDOM_QUERIES = 2048, 16  # keys in all; queries for each set of n_k of them


def scale(screen: Screen, record: TraceRecord) -> None:
    d_k = record.setting.p.d_head
    screen.say(
        "To keep the scores' spread the same at every head size. A score is a sum of d_k products. "
        "If the numbers in q and k are independent, with mean 0 and variance 1, the sum has "
        f"variance d_k, so its standard deviation (std) is sqrt(d_k), here {math.sqrt(d_k):.3g}."
    )
    n_k = record.setting.source.n - record.setting.source.padding
    _on_random_vectors(screen, d_k, min(max(n_k, 2), RANDOM_KEYS))
    _on_this_layer(screen, record)


def _on_random_vectors(screen: Screen, own: int, n_k: int) -> None:
    screen.gap()
    screen.say(f"Random queries, each against {count(n_k, 'random key')}:")
    rows = [
        ["", "", "unscaled", "largest", "scaled", "largest", ""],
        ["d_k", "sqrt(d_k)", "std", "weight", "std", "weight", ""],
    ]
    rng, sets = np.random.default_rng(0), -(-RANDOM_KEYS // n_k)
    screen.facts["random"] = []
    for d_k in sorted({*HEAD_SIZES, own}):
        q, k = (rng.standard_normal((sets, n, d_k), np.float32) for n in (RANDOM_QUERIES, n_k))
        scores, both, cells = q @ k.swapaxes(1, 2), {}, []
        for name, values in ("unscaled", scores), ("scaled", scores / math.sqrt(d_k)):
            weights, _ = reference.softmax(values, np.array(-np.inf))
            found = both[name] = _measure(values, weights)
            cells += [f"{found['std']:.2f}", f"{found['largest_weight']:.2f}"]
        screen.facts["random"].append({"d_k": d_k, **both})
        rows.append([str(d_k), f"{math.sqrt(d_k):.2f}", *cells, "<- here" * (d_k == own)])
    screen.table(rows, ">>>>>><", ["dim", "dim"])
    screen.say(
        "Unscaled, a larger head puts nearly all the weight on one key. The softmax saturates: "
        "a change in a score hardly moves the weights, so little gradient reaches W_q and W_k. "
        f"Dividing by d_k overshoots, towards equal weights of {1 / n_k:.2g}."
    )


def _on_this_layer(screen: Screen, record: TraceRecord) -> None:
    call, d_k, x = record.done.call, record.setting.p.d_head, record.setting.x
    real = np.s_[..., : x.n - x.padding, :]
    visible = record.steps["masked"].values[real] != -np.inf
    choosing = visible.sum(-1) > 1  # the weight of a query's only key does not depend on the scale
    screen.gap()
    screen.facts["layer"] = []
    if not choosing.any():
        screen.say("In this layer no query sees two keys, so the scale has nothing to act on.")
        return
    factors = {"1": 1.0, "sqrt(d_k)": d_k**-0.5, "d_k": 1 / d_k}
    own = "sqrt(d_k)" if is_usual_scale(call.options.scale, d_k) else "its own"
    if own == "its own":
        factors[own] = call.options.scale
    rows: list[tuple[str, ...]] = [
        ("divided by", "factor", "std", "largest weight", "gradient", "")
    ]
    for name, factor in factors.items():
        steps = reference.attention(call.with_options(scale=factor, dropout=0.0))
        found = _measure(steps.scaled[real][visible], steps.weights[real][choosing])
        screen.facts["layer"].append(
            {"factor": factor} | {key: plain_numbers(value) for key, value in found.items()}
        )
        cells = (f"{value:.2f}" for value in found.values())
        rows.append((name, f"{factor:.3g}", *cells, "<- here" * (name == own)))
    screen.say("This layer's own scores, in all its heads:")
    screen.table(rows, "<>>>><", ["dim"])
    screen.say(
        "The last two columns are means over the queries that see two or more keys. The gradient "
        "is that of each weight by its own scaled score, w * (1 - w), summed over the row."
    )
    if record.setting.origin:
        screen.say("A trained model's q and k need not have variance 1, nor its scaled scores.")


def _measure(scores: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    return {
        "std": float(scores.std()),
        "largest_weight": float(weights.max(-1).mean()),
        "gradient": float((weights * (1 - weights)).sum(-1).mean()),
    }
