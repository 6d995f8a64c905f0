"""Answers about shapes and axes."""

import numpy as np

from headwise import functional, masks
from headwise.layer import Projections, merge_heads, multi_head_attention, project, split_heads
from headwise.tutorial.render.grid import Axis, Grid, short, vector
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.steps.formulas import count
from headwise.tutorial.steps.record import TraceRecord, largest_difference
from headwise.viewer.text import plain_numbers

PADDED_LENGTH = 32


def _shapes(screen: Screen, record: TraceRecord, remarks: dict[str, str]) -> None:
    steps = [record.steps[name] for name in remarks]
    screen.facts["shapes"] = {step.name: step.shape for step in steps}
    rows = [(s.name, f"({', '.join(s.axes)})", str(s.shape), remarks[s.name]) for s in steps]
    screen.table(rows, "<<<<")


def z_width(screen: Screen, record: TraceRecord) -> None:
    p = record.setting.p
    screen.say(
        f"Three arrays get called Z. One head's is d_v = {p.d_value} wide, which W_v decides, not "
        f"W_o. Merged, the heads are {p.n_heads} * {p.d_value} = {len(p.w_o)} wide, and that sets "
        f"W_o's rows: it is {p.w_o.shape}. Z after W_o is as wide as W_o's columns, {p.d_out}."
    )
    _shapes(screen, record, {"z_heads": "each head's Z", "concat": "merged", "output": "after W_o"})


def key_size(screen: Screen, record: TraceRecord) -> None:
    p, (queries, keys) = record.setting.p, record.done.steps["scores"].inputs
    screen.say(
        f"Of one key, in one head: d_k = {p.d_head}. A dot product needs two vectors of one "
        "length, so a query has d_k numbers too, and there is no d_q."
    )
    _shapes(screen, record, {"k_heads": "all of K", "q_heads": "all of Q"})
    q, k = record.first(queries)[0, 0], record.first(keys)[0, 0]
    screen.facts["d_k"] = len(k)
    rows = [("one key", vector(k)), ("one query", vector(q)), ("their score", f"{q @ k:.2f}")]
    screen.table(rows, "<<")


def query_count(screen: Screen, record: TraceRecord) -> None:
    setting, p = record.setting, record.setting.p
    n_q, n_k = setting.x.n, setting.source.n
    screen.say(
        "One of each for every token and head. Q is not one word's queries: it has a row for "
        f"every token. Here that makes {n_q} * {p.n_heads} = {count(n_q * p.n_heads, 'query')} and "
        f"{n_k} * {p.n_kv_heads} = {count(n_k * p.n_kv_heads, 'key')}."
    )
    _shapes(screen, record, {"q_heads": "", "k_heads": "", "weights": ""})
    newest = record.first("weights")[:, -1:]
    screen.facts |= {"queries": n_q * p.n_heads, "keys": n_k * p.n_kv_heads}
    screen.facts["decoding_weights"] = newest.shape
    screen.say(
        "n_q and n_k need not be equal. In cross-attention the keys come from another text. In "
        "decoding, only the newest token has a query, and earlier keys are in the KV cache: that "
        f"one query against these keys gives weights of shape {newest.shape}."
    )


def softmax(screen: Screen, record: TraceRecord) -> None:
    setting, weights = record.setting, record.first("weights")[0]
    n_q, n_k = weights.shape
    d_v = setting.p.d_value
    screen.say(
        f"Along n_k, the last axis. A head's scores are (n_q, n_k) = {weights.shape}, and each "
        "query has a distribution over the keys. So rows add up to 1, and columns need not."
    )
    rows, columns = weights.sum(1), weights.sum(0)
    screen.facts |= {"row_sums": plain_numbers(rows), "column_sums": plain_numbers(columns)}
    summed = np.block([[weights, rows[:, None]], [columns, rows.sum()]])
    down, across = (Axis([*side.labels, "SUM"]) for side in (setting.x, setting.source))
    screen.grids(Grid(summed, down, across, "weights, head 0", 0))
    screen.say(
        f"weights {weights.shape} @ values {(n_k, d_v)} sums over n_k, giving one vector of d_v "
        f"for each query: {(n_q, d_v)}. Texts that write vectors as columns call that "
        f"d_v x n_q, {d_v} x {n_q}."
    )


def padding(screen: Screen, record: TraceRecord) -> None:
    setting, call = record.setting, record.done.call
    n_q, n_k = (side.n - side.padding for side in (setting.x, setting.source))
    length = setting.source.n if setting.source.padding else max(PADDED_LENGTH, n_k + 8)
    screen.say(
        "It is the number of tokens, plus padding. A tokenizer may split a word into several "
        "tokens, and padding makes the texts of a batch equally long. The mask hides it, so it "
        "changes nothing for the real tokens."
    )
    queries, keys = record.done.steps["scores"].inputs
    q, k, v = record.first(queries)[:, :n_q], record.first(keys), record.first("v_heads")
    rng = np.random.default_rng(0)
    k, v = (
        np.concatenate([x, rng.standard_normal((len(x), length - x.shape[1], x.shape[2]))], 1)
        for x in (k, v)
    )
    # What the layer's own mask and bias do to the real tokens is carried over as one bias.
    bias = np.zeros((len(q), n_q, length))
    bias[..., :n_k] = (record.first("masked") - record.first("scaled"))[:, :n_q, :n_k]
    sinks = None if call.options.sinks is None else call.options.sinks.reshape(-1)[: len(q)]

    def run(n: int, mask: masks.Mask | None) -> np.ndarray:
        z = functional.attention(
            q,
            k[:, :n],
            v[:, :n],
            mask=mask,
            bias=bias[..., :n],
            scale=call.options.scale,
            sinks=sinks,
            backend=setting.options.get("backend", "auto"),
        )
        return project(merge_heads(z), setting.p.w_o, setting.p.b_o)

    plain = run(n_k, None)
    rows = [("", f'output for "{short(setting.x.labels[0])}"', "largest difference")]
    rows.append((count(n_k, "token"), vector(plain[0], 5), ""))
    for name, mask in ("masked", masks.lengths([n_k])), ("unmasked", None):
        padded = run(length, mask)
        difference = largest_difference(padded, plain)
        screen.facts[f"{name}_difference"] = plain_numbers(difference)
        rows.append((f"padded to {length}, {name}", vector(padded[0], 5), f"{difference:.2g}"))
    screen.table(rows, "<<<", ["dim"])


def ids(screen: Screen, record: TraceRecord) -> None:
    setting, x = record.setting, record.first("x")
    screen.say(
        "No. An id is a row number in the embedding table. Every row is equally long, "
        f"d_model = {setting.p.d_model}, whether its id is small or large."
    )
    screen.facts |= {"ids": setting.x.ids, "d_model": setting.p.d_model}
    if setting.x.ids is None:
        screen.say(f"This input came as vectors, {x.shape}; give a text or ids to see the lookup.")
        return
    if setting.origin:
        screen.say(
            f"This model's table is {setting.origin.table}. Each token's row has been through the "
            "model's earlier steps by the time that it reaches this layer:"
        )
    rows = [("token", "id", "length", "its row of x")]
    for label, number, row in list(zip(setting.x.labels, setting.x.ids, x, strict=True))[:8]:
        rows.append((short(label), str(number), str(len(row)), vector(row, 7)))
    screen.table(rows, "<>><", ["dim"])


def reshapes(screen: Screen, record: TraceRecord) -> None:
    setting, p = record.setting, record.setting.p
    b, n, h, d = int(np.prod(setting.lead)), setting.x.n, p.n_heads, p.d_head
    screen.say(
        "They move numbers and change none. The reshape splits each token's row into heads. The "
        "transpose brings each head's tokens together. Some courses then fold the heads into the "
        "batch. Merging runs the same steps backwards."
    )
    numbered = np.arange(b * n * h * d).reshape(b, n, h * d)
    entry, token, head, place = b - 1, max(n - 2, 0), h - 1, d // 2
    element = numbered[entry, token, head * d + place]
    stages = [
        ("q", "(b, n, h*d)", numbered),
        ("reshape", "(b, n, h, d)", numbered.reshape(b, n, h, d)),
        ("transpose", "(b, h, n, d)", split_heads(numbered, h)),
        ("fold", "(b*h, n, d)", folded := split_heads(numbered, h, fold_batch=True)),
        ("and back", "(b, n, h*d)", merge_heads(folded, h)),
    ]
    rows = [("", "axes", "shape", f"element {element} is at")]
    for name, axes, array in stages:
        index = np.argwhere(array == element)[0].tolist()
        screen.facts[name] = {"shape": array.shape, "index": index}
        rows.append((name, axes, str(array.shape), str(index)))
    screen.table(rows, "<<<<", ["dim"])

    tokens = Axis(setting.x.labels)

    def heads(array: np.ndarray) -> None:
        grids = [Grid(array[0, i], tokens, Axis(), f"head {i}", i) for i in range(min(h, 4))]
        screen.grids(*grids)

    screen.say("With the elements numbered in order, you can see where each one goes:")
    screen.grids(Grid(numbered[0], tokens, Axis(head_size=d)))
    heads(split_heads(numbered, h))
    if h > 1 and n > 1:
        screen.say(
            "A reshape straight to (b, h, n, d) has the right shape and the wrong contents: a "
            "head's rows are then pieces of other tokens."
        )
        heads(numbered.reshape(b, h, n, d))


def output(screen: Screen, record: TraceRecord) -> None:
    p = record.setting.p
    screen.say(
        "There is one output for each query, and W_o sets its width. Choosing d_model lets the "
        "output be added to the input and fed to the next block, so blocks stack. Nothing else "
        "requires it: a first block may take another width."
    )
    _shapes(screen, record, {"x": "", "concat": "", "output": f"W_o is {p.w_o.shape}"})
    # Narrow heads keep these trial blocks small, whatever the traced layer's size.
    x = record.first("x")[:8]
    other = p.d_model + 4
    first = Projections.random(other, 2, d_head=3, d_out=p.d_model)
    second = Projections.random(p.d_model, 2, d_head=3)
    wider = np.pad(x, [(0, 0), (0, 4)])
    once = multi_head_attention(wider, first)
    twice = multi_head_attention(once, second)
    screen.facts["stack"] = wider.shape, once.shape, twice.shape
    screen.say(f"Two stacked blocks on {count(len(x), 'token')}, the first from width {other}:")
    screen.say(f"{wider.shape} -> block 1 -> {once.shape} -> block 2 -> {twice.shape}", "italic")
