"""Calls in a row, each unlike the last in one thing, which a cached launch must not miss.

`place` may move each tensor, as the fuzzer does to put it against a guard page.
"""

import numpy as np
import torch
from cases import FLOATS, MASKS, Case, check_output, laid_out, random_mask

import headwise
from headwise import masks
from headwise.compat import flash_attn

LAYOUTS = "plain", "tokens first", "sliced"
SHARED_SETTINGS = {
    "dtype": FLOATS,
    "kv_heads": (1, 2, 4),
    "d_k": (8, 17, 64),
    "d_v": (8, 17, 64),
    "scale": (None, 0.05, -0.3),
    "softcap": (None, 0.5, 5.0),
    "q layout": LAYOUTS,
    "k layout": LAYOUTS,
    "v layout": LAYOUTS,
    "values": (0, 1),  # nothing changes but the arrays' addresses and contents
}
DENSE_SETTINGS = SHARED_SETTINGS | {
    "batch": (1, 2),
    "k batch": (1, None),
    "n_q": (1, 2, 9, 33),
    "n_k": (1, 32, 33, 130, 1200),
    "offset": (0, 3, 30),
    "mask": (None, "causal", *MASKS),
    "mask seed": range(4),
    "library": ("torch", "numpy"),
}
PAGED_SETTINGS = SHARED_SETTINGS | {
    "queries": ((1, 1, 1), (2, 2, 2), (1, 0, 3), (20, 1, 40)),
    "keys": ((1, 33, 130), (2, 34, 131), (130, 33, 1), (0, 64, 1200)),
    "page size": (1, 5, 16, 256),
    "table seed": range(3),
    "window": ((-1, -1), (-1, 0), (7, 0), (40, 2)),
}


def one_change_at_a_time(rng, choices, n_calls):
    def pick(values):
        return values[rng.integers(len(values))]

    settings = {name: pick(values) for name, values in choices.items()}
    for _ in range(n_calls):
        yield settings
        name = pick(list(choices))
        settings[name] = pick([x for x in choices[name] if x != settings[name]])


def check_dense_sequence(rng, n_calls, place=lambda x: x):
    made = {}  # a model passes the same Mask object again, and caches may know it by that
    for s in one_change_at_a_time(rng, DENSE_SETTINGS, n_calls):
        batch, n_q, n_k = s["batch"], s["n_q"], s["n_k"]
        shapes = {
            "q": (batch, 4, n_q, s["d_k"]),
            "k": (s["k batch"] or batch, s["kv_heads"], n_k, s["d_k"]),
            "v": (batch, s["kv_heads"], n_k, s["d_v"]),
        }
        inputs = [place(laid_out(rng, shapes[x], s["dtype"], s[f"{x} layout"])) for x in "qkv"]
        options = {name: s[name] for name in ("scale", "softcap", "offset")}
        if s["mask"]:
            key = s["mask"], s["mask seed"], batch, n_q, n_k
            if key not in made:
                own = np.random.default_rng(s["mask seed"])
                made[key] = place(random_mask(own, s["mask"], (batch,), 4, n_q, n_k))
            options["mask"] = made[key]
            if s["mask"] == "array":
                made[key].logical_not_()
        in_numpy = s["library"] == "numpy" and s["dtype"] != torch.bfloat16
        given = [x.numpy() for x in inputs] if in_numpy else inputs
        out = torch.as_tensor(headwise.attention(*given, **options))
        # A call with the logsumexp is planned afresh, and the other tests check those.
        fresh, _ = headwise.attention(*inputs, return_lse=True, **options)
        if out.dtype != fresh.dtype or not torch.equal(out, fresh):
            check_output(Case(*inputs, options), out)


def check_paged_sequence(rng, n_calls, place=lambda x: x):
    for s in one_change_at_a_time(rng, PAGED_SETTINGS, n_calls):
        queries, keys, size = s["queries"], s["keys"], s["page size"]
        per_sequence = -(-max(keys) // size)
        order = np.random.default_rng(s["table seed"]).permutation(len(keys) * per_sequence)
        table = torch.from_numpy(order).view(len(keys), per_sequence).int()
        slots = [
            (table[i, torch.arange(n) // size], torch.arange(n) % size) for i, n in enumerate(keys)
        ]
        q = laid_out(rng, (4, sum(queries), s["d_k"]), s["dtype"], s["q layout"]).transpose(0, 1)
        k, v = (_cache(rng, s, x, table.numel(), slots) for x in "kv")
        out = _attend_to_pages(*map(place, (q, k, v, table)), s)
        window = masks.window(*(None if reach < 0 else reach for reach in s["window"]))
        options = {"mask": window, "scale": s["scale"], "softcap": s["softcap"]}
        for own_q, own_out, own in zip(q.split(queries), out.split(queries), slots, strict=True):
            inputs = [x.transpose(0, 1) for x in (own_q, k[own], v[own])]
            check_output(Case(*inputs, options), own_out.transpose(0, 1))


def _cache(rng, s, name, n_pages, slots):
    """(pages, page size, kv_heads, head size), with NaN in each slot that no sequence uses."""
    shape = n_pages, s["kv_heads"], s["page size"], s["d_k" if name == "k" else "d_v"]
    cache = laid_out(rng, shape, s["dtype"], s[f"{name} layout"]).transpose(1, 2)
    unused = torch.ones(cache.shape[:2], dtype=torch.bool)
    for used in slots:
        unused[used] = False
    cache[unused] = torch.nan
    return cache


def _attend_to_pages(q, k, v, table, s):
    queries, keys = s["queries"], s["keys"]
    given = {"softmax_scale": s["scale"], "softcap": s["softcap"] or 0.0}
    given |= {"block_table": table, "window_size": s["window"]}
    if len(set(queries)) == 1:
        q, lengths = q.unflatten(0, (len(queries), -1)), torch.tensor(keys).int()
        out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **given)
        return out.flatten(0, 1)
    cu_q, cu_k = (torch.tensor([0, *x]).cumsum(0).int() for x in (queries, keys))
    return flash_attn.flash_attn_varlen_func(q, k, v, cu_q, cu_k, max(queries), max(keys), **given)
