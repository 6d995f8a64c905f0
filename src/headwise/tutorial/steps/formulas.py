"""Each step's formula and its sentence, at the trace's own sizes. All of it is ASCII."""

import math

import numpy as np

from headwise.core.problem import Problem
from headwise.layer import Projections
from headwise.tutorial.steps import hidden_keys
from headwise.tutorial.steps.computation import Computation
from headwise.tutorial.steps.layer_inputs import Setting

_ROLES = {
    "q": ("queries", "what each token looks for"),
    "k": ("keys", "what each token is matched on"),
    "v": ("values", "what each token contributes when it is attended to"),
}


def count(n: int, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{n:,} {noun if n == 1 else plural}"


def matrix_of(step: str, p: Projections) -> tuple[str, np.ndarray, np.ndarray | None]:
    """The letter, the matrix and the bias of a step that is a projection."""
    part = "o" if step == "output" else step
    return part, getattr(p, f"w_{part}"), getattr(p, f"b_{part}")


def title(setting: Setting) -> str:
    kind = "self-attention" if setting.context is None else "cross-attention"
    if setting.origin is None:
        return f"Multi-head {kind}, step by step"
    return f"Multi-head {kind} in {setting.origin.model}, layer {setting.origin.layer}"


def sizes(setting: Setting) -> str:
    p, n_q, n_k = setting.p, setting.x.n, setting.source.n
    parts = [f"A batch of {' x '.join(map(str, setting.lead))}"] if setting.lead else []
    if setting.context is None:
        parts.append(f"{count(n_q, 'token')} (n_q = n_k = {n_q})")
    else:
        parts.append(f"n_q = {n_q} queries, n_k = {n_k} keys")
    head = f"d_k = d_v = {p.d_head}"
    if p.d_head != p.d_value:
        head = f"d_k = {p.d_head}, d_v = {p.d_value}"
    parts += [f"d_model = {p.d_model}", f"{count(p.n_heads, 'head')} of size {head}"]
    if p.n_kv_heads != p.n_heads:
        parts.append(count(p.n_kv_heads, "KV head"))
    return f"{', '.join(parts)}."


def describe(name: str, setting: Setting, done: Computation) -> tuple[str, str]:
    """(formula, sentence)."""
    step, p, call = done.steps[name], setting.p, done.call
    before = step.inputs[0] if step.inputs else ""
    match step.operation:
        case "tokens" | "ids" | "input":
            formula, sentence = _input(name, step.operation, setting)
            return formula, sentence + (_word_order(setting, call) if name == "x" else "")
        case "project":
            return _projection(name, before, p)
        case "split":
            return _split(name, before, step.values.shape[-3:], setting)
        case "normed":
            return (
                f"{name} = {name[0]}_norm({before})",
                "The model normalises each head's vector, which keeps the scores in bounds.",
            )
        case "rotated":
            return _rotation(name, before, setting)
        case "scores":
            return (
                f"scores[h] = {before}[h] @ {step.inputs[1]}[{_key_head(p)}].T",
                "In each head, every query (a row) is compared with every key (a column) by a dot "
                f"product of {count(p.d_head, 'number')}. A high score is a good match."
                + _sharing(p),
            )
        case "scaled":
            return _scaling(call.options.scale, p.d_head)
        case "capped":
            cap = call.options.softcap
            return (
                f"capped = {cap:g} * tanh(scaled / {cap:g})",
                f"Every score is soft-capped to between -{cap:g} and {cap:g}.",
            )
        case "biased":
            return (
                f"biased = {before} + bias",
                "A bias is added to each score. Most often it depends on how far the key is from "
                "the query, which is how such a layer knows the tokens' order.",
            )
        case "masked":
            return f"masked = where(visible, {before}, -inf)", _masking(step.values, setting, call)
        case "weights":
            return "weights = softmax(masked, along n_k)", _softmax(done)
        case "dropped":
            return (
                f"dropped = where(kept, weights / (1 - {call.options.dropout:g}), 0)",
                "Dropout zeroes weights at random and rescales the rest to keep their mean.",
            )
        case "mix":
            return (
                f"z_heads[h] = {before}[h] @ v_heads[{_key_head(p)}]",
                "Each query takes the values of its head, weighted by its row of weights, and "
                f"adds them up: one vector of {count(p.d_value, 'number')} per query and head."
                + _sharing(p),
            )
    return (
        f"concat = z_heads.swapaxes(-3, -2).reshape({_lead(setting)}{setting.x.n}, "
        f"{p.n_heads * p.d_value})",
        "The split is undone: each token's results from all heads are concatenated.",
    )


def _input(name: str, operation: str, setting: Setting) -> tuple[str, str]:
    of_context = name.startswith("context")
    side, prefix = (setting.source, "context_") if of_context else (setting.x, "")
    text, width = "the context" if of_context else "the text", side.vectors.shape[-1]
    last = "position holds" if side.padding == 1 else f"{side.padding:,} positions hold"
    padded = f" The last {last} padding." if side.padding else ""
    if operation == "tokens" and setting.origin:
        pieces = "The model's tokenizer splits {} into tokens, and may add special ones."
        return f"{name} = tokenizer({text})", pieces.format(text) + padded
    if operation == "tokens":
        return f"{name} = {text}, split at spaces", f"Here a token is a word.{padded}"
    if operation == "ids":
        formula = f"{name} = vocabulary[{prefix}tokens]" if side.words else f"{name}, as given"
        filler = f" Here id {side.ids[-1]} is padding." if side.ids and side.padding else ""
        return formula, f"An id is not a size: it is a row number in the embedding table.{filler}"
    row = f"one row of {count(width, 'number')} for each token."
    keys = " The keys and values will be made from it." if of_context else ""
    if setting.origin and of_context:
        return "context = encoder(context_ids)", f"The encoder's output: {row}{keys}"
    if setting.embeddings:
        total = " + ".join(setting.embeddings.parts)
        formula = f"x = norm({total})" if setting.embeddings.normed else f"x = {total}"
        return formula, f"Each id picks its embedding, and this first layer gets {row}"
    if setting.origin:
        earlier = f"What the embedding table and all earlier layers pass to this one: {row}"
        return "x = the layer's input", earlier
    if side.ids is None:
        return f"{name} = the input", f"The input has {row}{keys}{padded}"
    return f"{name} = embedding[{prefix}ids]", f"Each id picks its row: {row}{keys}"


def _word_order(setting: Setting, call: Problem) -> str:
    if setting.rope is not None:
        source = "This layer gets it later, by rotating its queries and keys."
    elif call.options.bias is not None or call.options.alibi is not None:
        source = "This layer gets it later, from a bias on its scores."
    elif setting.embeddings and "position_embedding" in setting.embeddings.parts:
        source = "That is why each position has an embedding too."
    elif setting.origin or setting.x.ids is None:
        source = "So a model usually adds each token's position to x."
    else:
        source = "Real models add positions. None is added here, so equal tokens have equal rows."
    return f" Attention cannot tell word order by itself. {source}"


def _projection(name: str, before: str, p: Projections) -> tuple[str, str]:
    part, _, bias = matrix_of(name, p)
    formula = f"{name} = {before} @ W_{part}" + ("" if bias is None else f" + b_{part}")
    if part == "o":
        shape = (
            "The output has the input's shape, so layers can be stacked."
            if p.d_out == p.d_model
            else f"It sets the output's width, here {p.d_out}."
        )
        owned = count(p.d_value, "row")
        return formula, f"W_o mixes the heads; each owns {owned} of it. {shape}"
    plural, role = _ROLES[part]
    sentence = f"The {plural}: {role}."
    if part == "q":
        columns = [f"{h * p.d_head}:{(h + 1) * p.d_head}" for h in range(min(p.n_heads, 4))]
        sentence += (
            " Every head reads the whole of x, through its own columns of W_q: "
            f"{', '.join(columns)}{' and so on' * (p.n_heads > 4)}."
        )
    if part == "k" and p.n_kv_heads != p.n_heads:
        sentence += (
            f" k has {count(p.n_kv_heads * p.d_head, 'column')} where q has "
            f"{p.n_heads * p.d_head:,}. This is GQA: {p.n_heads} query heads share "
            f"{count(p.n_kv_heads, 'KV head')}, which makes the KV cache "
            f"{p.n_heads // p.n_kv_heads} times smaller."
        )
    return formula, sentence


def _split(name: str, before: str, shape: tuple[int, ...], setting: Setting) -> tuple[str, str]:
    p, (heads, n, d) = setting.p, shape
    formula = f"{name} = {before}.reshape({_lead(setting)}{n}, {heads}, {d}).swapaxes(-3, -2)"
    if before == "q":
        return formula, (
            f"The reshape cuts each row of q into {count(heads, 'piece')} of {d}, one for each "
            "head. The transpose then brings each head's pieces together. No number changes."
        )
    sentence = f"The same split for the {_ROLES[before][0]}."
    if heads != p.n_heads:
        sentence += f" Each KV head serves {p.n_heads // heads} query heads."
    return formula, sentence


def _rotation(name: str, before: str, setting: Setting) -> tuple[str, str]:
    assert setting.rope is not None
    pairs, d_k = setting.rope.cos.shape[-1], setting.p.d_head
    pair = "2i and 2i + 1" if setting.rope.interleaved else f"i and i + {pairs}"
    rest = f" Features from {2 * pairs} on are left as they are." if 2 * pairs < d_k else ""
    return f"{name} = rotate({before}, angle)", (
        f"RoPE gives attention the word order. It takes features {pair} as a point (a, b), and "
        "rotates it to (a cos - b sin, a sin + b cos). The angle is the token's position times "
        f"pair i's frequency, so a score depends on how far apart two tokens are.{rest}"
    )


def is_usual_scale(scale: float, d_k: int) -> bool:
    return math.isclose(scale, d_k**-0.5, rel_tol=1e-6)


def _scaling(scale: float, d_k: int) -> tuple[str, str]:
    if is_usual_scale(scale, d_k):
        return (
            f"scaled = scores / sqrt(d_k) = scores / {round(math.sqrt(d_k), 3):g}",
            "Longer vectors give larger dot products. Dividing by sqrt(d_k) undoes that, so that "
            "the softmax does not put all the weight on one key.",
        )
    usual = f"not by the usual 1 / sqrt(d_k) = {d_k**-0.5:.3g}"
    return f"scaled = scores * {scale:.4g}", f"This layer scales by {scale:.4g}, {usual}."


def _masking(masked: np.ndarray, setting: Setting, call: Problem) -> str:
    rule = "A key that a query may not see scores -inf, which the softmax turns into 0."
    found = hidden_keys.reasons(masked, setting, call)
    _, padding, later, other = (np.count_nonzero(found == code) for code in range(4))
    parts = ["every later token"] * bool(later) + ["the padding"] * bool(padding)
    if other:
        parts.append(
            count(int(other), "other score") if parts else f"{other:,} of {found.size:,} scores"
        )
    if not parts:
        return f"{rule} Here nothing is hidden."
    return f"{rule} Here the mask hides {' and '.join(parts)}."


def _softmax(done: Computation) -> str:
    sentence = "Each row becomes weights that add up to 1: how much that query takes from each key."
    if done.call.options.sinks is not None:
        sentence += " A sink takes some weight and has no value, so these rows add up to less."
    if (done.steps["masked"].values == -np.inf).all(-1).any():
        sentence += " A query that sees no key gets 0 everywhere."
    return sentence


def _key_head(p: Projections) -> str:
    return "h" if p.n_heads == p.n_kv_heads else f"h // {p.n_heads // p.n_kv_heads}"


def _sharing(p: Projections) -> str:
    group = p.n_heads // p.n_kv_heads
    if group == 1:
        return ""
    rest = "" if p.n_kv_heads == 1 else f", KV head 1 the next {group}"
    rest += ", and so on" * (p.n_kv_heads > 2)
    return f" KV head 0 serves query heads 0 {'and' if group == 2 else 'to'} {group - 1}{rest}."


def _lead(setting: Setting) -> str:
    return "".join(f"{size}, " for size in setting.lead)
