"""What a parameter, an attribute or a global is for, going by its name."""

import re
from inspect import Parameter
from typing import Any

# Each role's usual names, in lower case and without underscores. The first match counts.
_USUAL = {
    "mask": r"(?!head|enc|context|memory|cross|query|drop|return|output|no).*(mask|causal).*"
    r"|(valid|seq|key|src)?(lens|lengths)|validlen(gth)?",
    "dropout": r".*drop.*",
    "training": r"(is)?train(ing)?",
    "q": r"q|query|queries",
    "k": r"k|keys?",
    "v": r"v|values?",
    "context": r"context|memory|x?kv|keyvalues?(states)?|enc(oder)?(out(puts?)?|(hidden)?states)",
    "w_q": r"wq(uery)?|q(uery)?w(eights?)?",
    "w_k": r"wk(ey)?|k(ey)?w(eights?)?",
    "w_v": r"wv(alue)?|v(alue)?w(eights?)?",
    "w_qkv": r"wqkv|qkvw(eights?)?",
    "w_o": r"wo(ut(put)?)?|o(ut(put)?)?w(eights?)?",
    "n_heads": r"(n|num|numberof)?(attention|attn|q|query)?heads|head(s?num|count)"
    r"|(n|num|numberof)(attention|attn|q|query)?head",
    "n_kv_heads": r"(n|num)?(kv|keyvalue)(heads?|groups)",
    "d_k": r"d(im)?(k|key|head)|(attention)?head(dim|size)|keydim|depth|dimperhead",
    "d_v": r"d(im)?(v|value)|valuedim",
    "d_model": r"d(im)?(model|embed)|(model|emb|embed|embedding|hidden|hid)(dim|size)|nemb(e?d)?"
    r"|numhiddens",
    "length": r".*(len|length|blocksize|positionembeddings|tokens|patches)|(n|max)?(ctx|seq)",
}
# Less certain, so they serve only for a value that a constructor cannot do without.
_LIKELY = {
    "n_heads": r"h",
    "length": r".*positions?",
    "batch": r"batch(size)?",
    "bias": r".*bias",
    "device": r"device",
    "d_model": r"[dke]|emb|nx|nstate|n?hidden|d(im)?(in|out|input|output|attn|cross|context)"
    r"|.*(dim|dimension|size|width|features|channels|units)",
}
SIZE_ROLES = "n_heads", "d_k", "d_v", "d_model"
CONFIG_PARAMETER = re.compile(r"(.*_)?(config|cfg|conf|args|params|hparams)", re.IGNORECASE)
CONFIG_CLASS = re.compile(r"\w*(Config|Configuration|Cfg|CFG|Args|Params|Hyperparameters)")

_POSITIONS = r"pos|positions?|freqs?|rope|rotary|cos|sin|alibi|offset|cache|past"
_SETTINGS = r"scale|bias|rng|dim|temp|temperature|layer"
# Options that leave the output as it is, or that only size or place it.
_HARMLESS = r"return|need|output|verbose|debug|name|seed|rng|device|dtype|axis|dim|[kv]dim"


def role_of(name: str) -> str | None:
    return _match(name, _USUAL)


def likely_role_of(name: str) -> str | None:
    return role_of(name) or _match(name, _LIKELY)


def _match(name: str, patterns: dict[str, str]) -> str | None:
    plain = name.lower().replace("_", "")
    return next((role for role, pattern in patterns.items() if re.fullmatch(pattern, plain)), None)


def _has_word(name: str, words: str) -> bool:
    return any(re.fullmatch(words, word) for word in name.lower().split("_"))


def sizes_among(variables: dict[str, Any]) -> dict[str, int]:
    """The sizes that code has settled on, such as a global `d_k`, or `self.num_heads`."""
    numbers = {role_of(name): x for name, x in variables.items() if type(x) is int and x > 0}
    return {role: numbers[role] for role in (*SIZE_ROLES, "length") if role in numbers}


def is_about_positions(name: str) -> bool:
    """Whether it belongs to RoPE, a position bias or a KV cache."""
    return _has_word(name, _POSITIONS)


def could_be_array(p: Parameter) -> bool:
    """Whether its position alone may make it the keys, the values or a mask."""
    number = p.annotation in (int, float, "int", "float")
    return not (number or is_about_positions(p.name) or _has_word(p.name, _SETTINGS))


def is_flag(p: Parameter) -> bool:
    """Whether a mask parameter is a switch, such as `causal=False`."""
    switch = isinstance(p.default, bool) or p.annotation in (bool, "bool")
    return switch or p.name.endswith("causal")


def is_scale(p: Parameter) -> bool:
    """Whether the caller is meant to pass the scale, as with `scale=1.0`."""
    return type(p.default) in (int, float) and p.name.startswith(("scal", "temp"))


def is_unused_feature(p: Parameter) -> bool:
    """Whether its default may switch some code off, as `positions=None` and `window=0` do."""
    off = p.default is None or (type(p.default) in (bool, int, float) and not p.default)
    harmless = role_of(p.name) in (*SIZE_ROLES, "dropout") or _has_word(p.name, _HARMLESS)
    return off and not harmless
