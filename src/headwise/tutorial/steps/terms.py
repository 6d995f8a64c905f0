"""The terms that the steps use, each defined at the step where it first appears. All ASCII."""

import re
from typing import NamedTuple

from headwise.tutorial.steps import formulas
from headwise.tutorial.steps.formulas import count
from headwise.tutorial.steps.layer_inputs import Setting
from headwise.tutorial.steps.record import TraceRecord


class Term(NamedTuple):
    name: str
    meaning: str


def by_step(record: TraceRecord) -> dict[str, list[Term]]:
    """For each step, the terms that its axes, formula or sentence are the first to use."""
    undefined, found = _glossary(record.setting), {}
    title = formulas.title(record.setting)
    for name, step in record.steps.items():
        text = " ".join([title, *step.axes, step.formula, step.sentence])
        used = [pattern for pattern in undefined if re.search(pattern, text)]
        found[name] = [undefined.pop(pattern) for pattern in used]
    return found


def _glossary(setting: Setting) -> dict[str, Term]:
    """Each term, under the pattern that finds it in a step's text."""
    p, n_q, n_k = setting.p, setting.x.n, setting.source.n
    entries = [
        (r"\btoken", "token", "a piece of the input, such as a word or part of one"),
        (
            "self-attention",
            "self-attention",
            "a layer that gives each token a new vector, mixed from the tokens of the same text",
        ),
        (
            "cross-attention",
            "cross-attention",
            "a layer that gives each token a new vector, mixed from another text, the context",
        ),
        ("Multi-head", "head", f"one way of mixing; heads run side by side, here {p.n_heads}"),
        (r"\bbatch\b", "batch", "several inputs that are computed side by side, and never mixed"),
        (r"\bpadding\b", "padding", "filler tokens that make the texts of a batch equally long"),
        ("vocabulary", "vocabulary", "the numbered list of all known tokens"),
        ("embedding", "embedding", "a vector that is looked up in a table; training learns it"),
        (r"\bnorm\(|_norm\(", "norm", "rescales each vector to a standard size"),
        ("d_model", "d_model", f"the numbers in one token's vector, here {p.d_model}"),
        ("d_context", "d_context", f"the numbers in a context token's vector, here {p.d_context}"),
        ("@", "@", "the matrix product"),
        (
            "W_q",
            "W_q, W_k, W_v",
            "matrices that training learns; a product with one is a projection",
        ),
        (r"\bb_q\b", "b_q, b_k, b_v", "biases: learned vectors that are added to every row"),
        ("n_q", "n_q", f"the number of queries in a head, one for each token: {n_q}"),
        ("n_k", "n_k", f"the number of keys in a head, and of values: {n_k}"),
        ("d_k", "d_k", f"also d_head: the numbers in one head's query or key, here {p.d_head}"),
        ("d_v", "d_v", f"the numbers in one head's value, here {p.d_value}"),
        ("GQA", "GQA", "grouped-query attention: several query heads share their keys and values"),
        (
            "KV head",
            "KV head",
            f"one set of keys and values; kv_heads counts them, here {p.n_kv_heads}",
        ),
        (
            "KV cache",
            "KV cache",
            "the keys and values of earlier tokens, which generation keeps for reuse",
        ),
        ("reshape", "reshape", "cuts the same run of numbers into other rows"),
        ("swapaxes", "transpose", "swaps two axes, as swapaxes does"),
        (
            "RoPE",
            "RoPE",
            "rotary position embedding: it turns queries and keys by their tokens' positions",
        ),
        (r"\bfeatures?\b", "feature", f"one of a head's {count(p.d_head, 'column')}"),
        (r"\.T\b", ".T", "the transpose: rows become columns"),
        ("dot product", "dot product", "multiply two vectors number by number, and add up"),
        ("softmax", "softmax", "takes exp of each score in a row, and divides by the row's sum"),
        (r"\bmask\b|\bvisible\b", "mask", "says which keys each query may see"),
        ("-inf", "-inf", "minus infinity, whose exp is 0"),
        (r"\bsink\b", "sink", "an extra score in each row's softmax, which belongs to no key"),
        ("W_o", "W_o", "the learned matrix of the output projection"),
        ("d_out", "d_out", f"the numbers in one token's output, here {p.d_out}"),
    ]
    return {pattern: Term(name, meaning) for pattern, name, meaning in entries}
