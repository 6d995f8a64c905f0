"""`check` on functions written as learners write them, with none of the product's code."""

import json
import math

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import headwise
from headwise.cli import app


def softmax(s, axis=-1):
    e = np.exp(s - np.max(s, axis=axis, keepdims=True))
    return e / np.sum(e, axis=axis, keepdims=True)


def attention_with(*faults):
    def attention(q, k, v, mask=None):
        if "swap" in faults:
            k, v = v, k
        s = np.matmul(q, np.swapaxes(k, -1, -2))
        if "d_model" in faults:
            s = s / math.sqrt(q.shape[1] * q.shape[3])
        elif "d_k" in faults:
            s = s / q.shape[-1]
        elif "unscaled" not in faults:
            s = s / math.sqrt(q.shape[-1])
        if mask is not None and "after" not in faults and "ignored" not in faults:
            if "inverted" in faults:
                s = s + mask * -1e9
            elif "ahead" in faults:
                s = np.where(np.tril(np.ones(s.shape[-2:]), k=1), s, -1e9)
            elif "rolled" in faults:
                s = np.where(np.roll(mask, 1, axis=-1), s, -np.inf)
            elif "times" in faults:
                s = s * mask
            else:
                s = np.where(mask, s, -1e9)
        if "naive" in faults:
            w = np.exp(s) / np.exp(s).sum(-1, keepdims=True)
        else:
            w = softmax(s, -2 if "queries" in faults else 1 if "axis 1" in faults else -1)
        if mask is not None and "after" in faults:
            w = w * mask
        return w @ v

    return attention


def layer_with(*faults):
    def layer(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
        b, n, width = x.shape
        d = width // n_heads

        def heads(w):
            if "sliced" in faults:
                cuts = [slice(h * d, (h + 1) * d) for h in range(n_heads)]
                return np.stack([x[:, :, cut] @ w[cut, cut] for cut in cuts], axis=1)
            if "split" in faults:
                return (x @ w).reshape(b, n_heads, n, d)
            return (x @ w).reshape(b, n, n_heads, d).transpose(0, 2, 1, 3)

        z = attention_with(*faults)(heads(w_q), heads(w_k), heads(w_v), mask)
        z = (z if "merge" in faults else z.transpose(0, 2, 1, 3)).reshape(b, n, width)
        return z if "no w_o" in faults else z @ w_o

    return layer


IN_ATTENTION = {
    "queries": "softmax_wrong_axis",
    "axis 1": "softmax_wrong_axis",
    "naive": "softmax_overflow",
    "unscaled": "no_scale",
    "d_model": "scale_by_d_model",
    "d_k": "wrong_scale",
    "swap": "keys_values_swapped",
    "inverted": "mask_inverted",
    "after": "mask_after_softmax",
    "ahead": "mask_off_by_one",
    "rolled": "mask_off_by_one",
    "times": "mask_not_minus_infinity",
    "ignored": "mask_ignored",
}
IN_LAYER = {
    "split": "split_without_transpose",
    "merge": "merge_without_transpose",
    "sliced": "input_sliced",
    "no w_o": "no_output_projection",
    **IN_ATTENTION,
}


@pytest.mark.parametrize(
    ("make", "fault", "name"),
    [(attention_with, *item) for item in IN_ATTENTION.items()]
    + [(layer_with, *item) for item in IN_LAYER.items()],
)
def test_names_each_mistake(make, fault, name):
    report = headwise.check(make(fault), mask="visible")
    assert (report.ok, report.verdict) == (False, "wrong")
    assert report.mistakes == (name,)
    assert report.mend.split()[0] in str(report)


def test_names_two_mistakes_made_together():
    both = headwise.check(layer_with("split", "merge"))
    assert both.mistakes == ("split_without_transpose", "merge_without_transpose")
    assert headwise.check(attention_with("unscaled", "naive")).mistakes == (
        "no_scale",
        "softmax_overflow",
    )


def looped(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
    d, out = x.shape[1] // n_heads, []
    for h in range(n_heads):
        q, k, v = (np.dot(x, w[:, h * d : (h + 1) * d]) for w in (w_q, w_k, w_v))
        s = np.dot(q, k.T) / np.sqrt(d)
        if mask is not None:
            s[~mask] = -np.inf
        out.append(softmax(s, axis=1) @ v)
    return np.hstack(out) @ w_o


def by_einsum(x, wq, wk, wv, wo, h):
    q, k, v = (np.einsum("bnm,mhd->bnhd", x, w.reshape(len(w), h, -1)) for w in (wq, wk, wv))
    w = softmax(np.einsum("bihd,bjhd->bhij", q, k) / q.shape[-1] ** 0.5)
    return np.einsum("bhij,bjhd,hdm->bim", w, v, wo.reshape(h, -1, len(wo)))


def folded(x, w_q, w_k, w_v, w_o, n_heads, mask=None):
    b, n, _ = x.size()
    q, k, v = (
        (x @ w).view(b, n, n_heads, -1).permute(0, 2, 1, 3).reshape(b * n_heads, n, -1)
        for w in (w_q, w_k, w_v)
    )
    s = torch.bmm(q, k.transpose(1, 2)) / math.sqrt(q.size(-1))
    if mask is not None:
        s = s.masked_fill(mask == 0, float("-inf"))
    z = torch.bmm(s.softmax(2), v).view(b, n_heads, n, -1)
    return z.transpose(1, 2).flatten(2) @ w_o


def with_weights(query, key, value, mask):
    s = query @ key.transpose(-2, -1) / query.size(-1) ** 0.5 + (1 - mask) * -1e9
    return s.softmax(-1) @ value, s.softmax(-1)


def in_place(q, k, v, dropout=None, *, attn_mask=None):
    assert dropout is None
    q /= math.sqrt(q.shape[-1])
    s = (q @ k.swapaxes(-1, -2)).astype(np.float32)
    return softmax(s if attn_mask is None else np.where(attn_mask, s, -np.inf)) @ v


def self_masked(diagonal):
    def attention(q, k, v):
        n = q.shape[-2]
        return attention_with()(q, k, v, np.tril(np.ones((n, n), bool), diagonal))

    return attention


def flagged(q, k, v, causal=False):
    return self_masked(0)(q, k, v) if causal else attention_with()(q, k, v)


@pytest.mark.parametrize(
    "fn",
    [
        attention_with(),
        layer_with(),
        looped,
        by_einsum,
        folded,
        with_weights,
        in_place,
        flagged,
        lambda q, k, v, mask: attention_with()(q, k, v, mask[:, None, :, :]),
        lambda q, k, v: softmax(q @ k.T / len(k[0]) ** 0.5) @ v,
        lambda q, k, v, mask=None: torch.nn.functional.scaled_dot_product_attention(q, k, v, mask),
    ],
)
def test_passes_right_functions_in_any_style(fn):
    report = headwise.check(fn)
    assert report.ok, report
    assert report.mistake is None


def test_a_function_may_be_causal_by_itself():
    assert "causal" in str(report := headwise.check(self_masked(0)))
    assert report.ok
    assert headwise.check(self_masked(1)).mistakes == ("mask_off_by_one",)
    assert headwise.check(self_masked(-1)).mistakes == ("mask_off_by_one",)


def test_names_mistakes_in_torch():
    def inverted(q, k, v, mask):
        s = q @ k.mT / q.shape[-1] ** 0.5
        return torch.softmax(s.masked_fill(mask, -torch.inf), -1) @ v

    def overflowing(q, k, v):
        e = torch.exp(q @ k.mT / q.shape[-1] ** 0.5)
        return e / e.sum(-1, keepdim=True) @ v

    assert headwise.check(inverted, mask="visible").mistakes == ("mask_inverted",)
    assert headwise.check(overflowing, library="torch").mistakes == ("softmax_overflow",)


@pytest.mark.parametrize(
    "fn",
    [
        lambda q, k, v: attention_with()(q, k, v) * 1.01,
        lambda q, k, v: attention_with()(q * 1.05, k, v),
        lambda q, k, v: attention_with()(q, k, v[..., ::-1, :]),
        lambda q, k, v: attention_with()(q, k, v) * np.nan,
        lambda q, k, v, mask=None: attention_with()(q, k, v) * (1 if mask is None else np.nan),
        lambda q, k, v: attention_with()(q, k, v).swapaxes(-1, -2),
        lambda x, a, b, c, d, h: layer_with()(x, a, b, c, d, h) + x,
    ],
)
def test_never_guesses(fn):
    report = headwise.check(fn)
    assert (report.ok, report.mistake, report.mend) == (False, None, None)
    inputs, expected, got, _ = report.example
    assert next(iter(inputs.values())).size <= 2
    np.testing.assert_array_equal(fn(*inputs.values()), got)
    assert got.shape != expected.shape or not np.allclose(got, expected)
    assert "smallest failing input" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


def test_reports_what_a_function_raises_or_returns():
    def raising(q, k, v):
        raise KeyError("\x1b[31m[red]")

    text = " ".join(str(headwise.check(raising)).split())
    assert "KeyError" in text
    assert "in raising" in text
    assert "\x1b" not in text
    assert "return" in headwise.check(lambda q, k, v: None).example.problem
    assert "not an array" in headwise.check(lambda q, k, v: {"a": 1}).example.problem


def split(x, n_heads):
    return x.reshape(x.shape[0], x.shape[1], n_heads, -1).transpose(0, 2, 1, 3)


def split_folded(x, n_heads, d_head):
    return split(x, n_heads).reshape(-1, x.shape[1], d_head)


def merge_folded(x, n_heads, transpose=(0, 2, 1, 3)):
    _, n, d = x.shape
    return x.reshape(-1, n_heads, n, d).transpose(transpose).reshape(-1, n, n_heads * d)


@pytest.mark.parametrize(
    ("kind", "fn", "name"),
    [
        (None, split, None),
        (None, split_folded, None),
        (None, merge_folded, None),
        ("split", lambda n_heads, d_head: lambda x: split_folded(x, n_heads, d_head), None),
        ("split", lambda x, h: x.unflatten(-1, (h, -1)).transpose(1, 2), None),
        ("merge", lambda x: x.transpose(0, 2, 1, 3).reshape(len(x), x.shape[2], -1), None),
        ("split", lambda x, h: x.reshape(len(x), h, x.shape[1], -1), "split_without_transpose"),
        ("split", lambda x, h: x.reshape(len(x) * h, x.shape[1], -1), "split_without_transpose"),
        ("split", lambda x, h: np.stack([x[..., i::h] for i in range(h)], 1), "heads_interleaved"),
        ("split", lambda x, h: np.concatenate(np.split(x, h, 2)), "heads_before_batch"),
        ("merge", lambda x: x.reshape(len(x), x.shape[2], -1), "merge_without_transpose"),
        ("merge", lambda x, h: merge_folded(x, h, (0, 1, 2, 3)), "merge_without_transpose"),
    ],
)
def test_reshapes_alone(kind, fn, name):
    report = headwise.check(fn, kind)
    assert (report.ok, report.mistake) == (name is None, name)


def test_an_unknown_reshape_gets_the_smallest_failing_input():
    report = headwise.check(lambda x, h: split(x, h)[:, ::-1], "split")
    assert (report.ok, report.mistake) == (False, None)
    assert report.example.inputs["x"].shape == (1, 1, 2)


def plain(q, k, v, divisor, mask=None):
    s = q @ k.swapaxes(-1, -2) / divisor
    return softmax(s if mask is None else np.where(mask, s, -np.inf)) @ v


@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (lambda q, k, v, d_k: plain(q, k, v, d_k**0.5), None),
        (lambda q, k, v, d_k: plain(q, k, v, d_k), "wrong_scale"),
        (lambda q, k, v, d_k, mask: plain(q, k, v, d_k**0.5, mask), None),
        (lambda q, k, v, m=None, *, head_dim=64: plain(q, k, v, head_dim**0.5, m), None),
        (lambda values, keys, query, mask: attention_with()(query, keys, values, mask), None),
        (lambda x, num_heads, wq, wk, wv, wo: layer_with()(x, wq, wk, wv, wo, num_heads), None),
        (lambda x, a, b, c, o, d_k: layer_with()(x, a, b, c, o, len(a) // d_k), None),
        (lambda x, a, b, c, o, h, d_k: layer_with()(x, a, b, c, o[: h * d_k], h), None),
        (lambda x, a, b, c, o, d_model, h: layer_with()(x, a, b, c, o[:d_model], h), None),
    ],
)
def test_parameters_get_what_their_names_ask_for(fn, name):
    report = headwise.check(fn)
    assert (report.ok, report.mistake) == (name is None, name)


def test_refuses_what_it_cannot_check():
    with pytest.raises(ValueError, match="need defaults: scale"):
        headwise.check(lambda q, k, v, scale: plain(q, k, v, 1 / scale))
    with pytest.raises(ValueError, match="set kind to"):
        headwise.check(lambda x: x)
    with pytest.raises(ValueError, match="attention, layer, split, merge"):
        headwise.check(split, "fold")
    with pytest.raises(TypeError, match="takes a function"):
        headwise.check(3)


SOURCE = """\
import numpy as np

print("loading")

def attention(q, k, v):  # naïve
    e = np.exp(q @ k.swapaxes(-1, -2) / SCALE(q) - (q @ k.swapaxes(-1, -2) / SCALE(q)).max(-1)[..., None])
    return e / e.sum(-1)[..., None] @ v

if __name__ == "__main__":
    raise SystemExit("only as a script")
"""  # noqa: E501


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_command(tmp_path, encoding):
    def run(scale, *flags):
        file = tmp_path / "my attention.py"
        file.write_text(SOURCE.replace("SCALE(q)", scale), encoding, newline="\r\n")
        return CliRunner().invoke(app, ["check", f"{file}:attention", *flags])

    right, wrong = run("q.shape[-1] ** 0.5"), run("1", "--json")
    assert (right.exit_code, wrong.exit_code) == (0, 1)
    assert right.stdout.startswith("attention is right")
    assert json.loads(wrong.stdout)["mistake"] == "no_scale"


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"", "gone.py:f", "file not found"),
        (b"def f(q, k, v): ...", "a.py", "its functions are: f"),
        (b"def f(q, k, v): ...", "a.py:g", "has no function g"),
        (b"def f(:", "a.py:f", "SyntaxError"),
        (b"\n1 / 0", "a.py:f", "division by zero (line 2"),
        (b"raise SystemExit", "a.py:f", "SystemExit"),
        ("def f(q, k, v): ...".encode("utf-16"), "a.py:f", "UTF-8"),
    ],
)
def test_command_explains_a_bad_target(tmp_path, monkeypatch, source, target, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_bytes(source)
    result = CliRunner().invoke(app, ["check", target])
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr
