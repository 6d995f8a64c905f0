"""Random calls of `attention`, and the accuracy rule that every backend must meet on them."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
from hypothesis import strategies as st

import headwise
from headwise import masks, reference
from headwise.backends.cpu import isa
from headwise.core import problem
from headwise.core.options import Options

FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
# Both sides of the lane counts, the key blocks and the query blocks.
LENGTHS = 1, 2, 3, 5, 8, 9, 15, 16, 17, 33, 63, 64, 65, 95, 96, 97, 128, 129, 193, 257
HEAD_SIZES = 1, 2, 3, 7, 8, 16, 17, 24, 32, 40, 64, 65, 80
MASKS = "causal", "window", "lengths", "padding", "documents", "packed", "prefix", "array"
ULPS = 4


@dataclass
class Case:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict

    def __repr__(self):
        def show(x):
            return f"<{tuple(x.shape)} {x.stride()} {x.dtype}>" if torch.is_tensor(x) else repr(x)

        items = {"q": self.q, "k": self.k, "v": self.v, **self.options}.items()
        return f"Case({', '.join(f'{name}={show(x)}' for name, x in items)})"


@contextmanager
def with_kernels(width, emulate_bfloat16):
    def forget():
        isa.current.cache_clear()
        isa.bfloat16_mode.cache_clear()

    forced = {"HEADWISE_BF16": "emulate"} if emulate_bfloat16 else {}
    with mock.patch.dict(os.environ, HEADWISE_ISA=width, **forced):
        forget()
        try:
            yield
        finally:
            forget()


def laid_out(rng, shape, dtype, layout):
    def normal(*sizes):
        return torch.from_numpy(rng.standard_normal(sizes)).to(dtype)

    *lead, h, n, d = shape
    if layout == "tokens first":
        return normal(*lead, n, h, d).transpose(-3, -2)
    if layout == "sliced":
        return normal(*lead, h, n + 1, 2 * d + 1)[..., 1:, 1::2]
    return normal(*shape)


def random_mask(rng, kind, lead, heads, n_q, n_k):
    batch = lead[-1] if lead else 1
    if kind == "causal":
        return masks.causal()
    if kind == "window":
        return masks.window(*(rng.choice([None, 0, 3, 20, 100]) for _ in "lr"))
    if kind == "lengths":
        return masks.lengths(rng.integers(0, n_k + 1, batch))
    if kind == "prefix":
        return masks.prefix(int(rng.integers(0, n_k + 2)))
    if kind == "padding":
        left = np.arange(n_k) >= rng.integers(0, n_k + 1, (batch, 1))
        return masks.padding(left & (rng.random((batch, n_k)) < rng.choice([0.7, 1.0])))
    if kind == "documents":
        ids = rng.integers(0, 4, (batch, n_k))
        return masks.documents(np.sort(ids) if rng.random() < 0.5 else ids)
    if kind == "packed":
        cu_q, cu_k = ([0, *np.sort(rng.integers(0, n + 1, 2)), n] for n in (n_q, n_k))
        return masks.packed(cu_q, cu_k, causal=rng.random() < 0.5)
    shape = [n if rng.random() < 0.7 else 1 for n in (*lead, heads, n_q, n_k)]
    if rng.random() < 0.3:  # whole tiles of it are empty or full
        blocks = rng.random([*shape[:-1], shape[-1] // 50 + 1]) < 0.5
        return torch.from_numpy(blocks.repeat(50, -1)[..., : shape[-1]])
    return torch.from_numpy(rng.random(shape) < rng.choice([0.1, 0.8]))


@st.composite
def cases(draw, **choices):
    # One drawn seed decides the rest, which spreads few examples more evenly over the options.
    # It is drawn as bits: Hypothesis's integers change with the constants in the source.
    seed = [int(draw(st.booleans())) for _ in range(32)]
    return random_case(np.random.default_rng(seed), **choices)


def random_case(rng, dtypes=FLOATS, lengths=LENGTHS, query_lengths=None, head_sizes=HEAD_SIZES):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def sometimes(share=0.25):
        return rng.random() < share

    dtype, lead = pick(dtypes), pick([(), (1,), (2,), (2,), (2, 3)])
    heads, kv_heads = pick([(1, 1), (2, 2), (2, 1), (3, 1), (4, 2), (5, 1)])
    n_q, n_k, d_k = pick(query_lengths or lengths), pick(lengths), pick(head_sizes)
    n_k = n_q if sometimes() else n_k
    d_v = pick(head_sizes) if sometimes(0.5) else d_k
    kv_lead = lead[1:] if sometimes(0.15) else lead
    shapes = (*lead, heads, n_q, d_k), (*kv_lead, kv_heads, n_k, d_k), (*lead, kv_heads, n_k, d_v)
    layouts = "plain", "tokens first", "sliced"
    q, k, v = (laid_out(rng, shape, dtype, pick(layouts)) for shape in shapes)

    options, kinds = {}, [pick(MASKS) for _ in range(pick([0, 1, 1, 2, 3]))]
    for kind in kinds:
        part = random_mask(rng, kind, lead, heads, n_q, n_k)
        whole = options.get("mask")
        options["mask"] = (
            part if whole is None else whole | part if sometimes(0.4) else whole & part
        )
    if sometimes() or "lengths" in kinds:
        offsets = rng.integers(-3, n_k + 1, lead[-1] if lead else 1)
        options["offset"] = torch.from_numpy(offsets) if sometimes(0.5) else int(offsets[0])
    if sometimes(0.35):
        shape = [n if sometimes(0.7) else 1 for n in (*lead, heads, n_q, n_k)]
        bias = laid_out(rng, shape, pick([dtype, torch.float32]), pick(layouts))
        bias[torch.from_numpy(rng.random(shape) < pick([0, 0, 0.3]))] = -torch.inf
        options["bias"] = bias
    if sometimes():
        options["scale"] = pick([0.05, 1.0, -0.3])
    if sometimes():
        options["softcap"] = pick([0.5, 5.0, 50.0])
    if sometimes():
        options["alibi"] = torch.from_numpy(rng.random(heads) / 4).to(dtype)
    if sometimes():
        options["sinks"] = torch.from_numpy(rng.standard_normal(heads) * 2).to(dtype)
    if sometimes(0.2):
        options.update(dropout=pick([0.1, 0.5]), seed=int(rng.integers(2**62)))
    return Case(q, k, v, options)


def textbook(q, k, v, dtype=None, **options):
    """The reference's steps: in float64, or the plain computation in `dtype`."""
    return reference.attention(problem.build(q, k, v, Options(**options)), dtype)


def assert_accurate(name, got, exact, plain, factor=2, dtype=None, magnitude=0.0):
    """The largest error is at most `factor` times the plain computation's, plus a few ulps.

    An ulp is that of the largest exact value, or of `magnitude` for a sum whose terms cancel.
    """
    assert got.shape == exact.shape, name
    unit = torch.finfo(dtype or got.dtype).eps
    got, exact, plain = (x.detach().cpu().double() for x in (got, exact, plain))
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite], exact[~finite], equal_nan=True, msg=name)
    if finite.any():
        error, plain_error = ((x - exact)[finite].abs().max() for x in (got, plain))
        allowed = factor * plain_error + ULPS * unit * max(exact[finite].abs().max(), magnitude)
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def check_output(case, out, steps=None):
    q, k, v = case.q, case.k, case.v
    exact, plain = steps or [textbook(q, k, v, dtype, **case.options) for dtype in (None, q.dtype)]
    assert out.dtype == q.dtype
    assert_accurate("out", out, exact.out, plain.out, magnitude=_rounding_of(exact, q.dtype, v))


def check_forward(case, attention=headwise.attention, cached=True):
    """With the logsumexp, and twice without: only such calls are planned once and then cached."""
    q, k, v = case.q, case.k, case.v
    exact, plain = steps = [textbook(q, k, v, dtype, **case.options) for dtype in (None, q.dtype)]
    out, lse = attention(q, k, v, return_lse=True, **case.options)
    check_output(case, out, steps)
    for _ in range(2 if cached else 0):
        check_output(case, attention(q, k, v, **case.options), steps)
    magnitude = _largest_logit(exact)
    try:
        assert_accurate("lse", lse, exact.lse, plain.lse, dtype=q.dtype, magnitude=magnitude)
    except AssertionError:
        if q.dtype != torch.float64:
            raise
        # In float64 the reference is the plain computation. A wider one, which is slow, settles it.
        call = problem.build(*(x.cpu().numpy() for x in (q, k, v)), Options(**case.options))
        wide = torch.from_numpy(reference.attention(call, np.longdouble).lse.astype(float))
        assert_accurate("lse", lse, wide, plain.lse, magnitude=magnitude)


def gradients(case, run, widen=False, seed=0):
    """By name, for random gradients of the output and the logsumexp."""
    tensors = {"q": case.q, "k": case.k, "v": case.v}
    tensors |= {name: case.options[name] for name in ("bias", "sinks") if name in case.options}
    leaves = {
        name: (x.double() if widen else x).detach().requires_grad_() for name, x in tensors.items()
    }
    out, lse = run(**{**case.options, **leaves})[-2:]
    d_out, d_lse = _upstream(out, lse, case.q.dtype, seed)
    grads = torch.autograd.grad((out, lse), list(leaves.values()), (d_out, d_lse))
    return dict(zip(leaves, grads, strict=True))


def check_backward(case, attention=headwise.attention):
    dtype = case.q.dtype
    got = gradients(case, partial(attention, return_lse=True))
    exact = gradients(case, textbook, widen=True)
    plain = gradients(case, partial(textbook, dtype=dtype))
    for name in got:
        three = got[name], exact[name], plain[name]
        coarsest = max(dtype, got[name].dtype, key=lambda t: torch.finfo(t).eps)
        # In float64 the plain computation is the exact one, so it shows no error to go by.
        magnitude = 64 * max(exact[name].abs().max(), 1.0) if dtype == torch.float64 else 1.0
        try:
            assert_accurate(f"d{name}", *three, factor=3, dtype=coarsest, magnitude=magnitude)
        except AssertionError:
            # The terms' sizes are slow to find, and matter only where they cancel.
            magnitude = max(magnitude, exact[name].abs().max() + size_of_terms(case)[name])
            assert_accurate(f"d{name}", *three, factor=3, dtype=coarsest, magnitude=magnitude)


def size_of_terms(case):
    """For each gradient: the largest root of the sum of squares of the terms that one element adds.

    The terms' rounding errors add up in the same way, even if the terms cancel. The plain
    computation's error in such a sum is a matter of luck, and so no yardstick.
    """
    q, k, v = (x.cpu().double() for x in (case.q, case.k, case.v))
    options = {name: x.cpu() if torch.is_tensor(x) else x for name, x in case.options.items()}
    steps, group = textbook(q, k, v, **options), q.shape[-3] // k.shape[-3]
    d_out, d_lse = _upstream(steps.out, steps.lse, case.q.dtype, 0)
    keys, values = (x.repeat_interleave(group, -3).nan_to_num(0, 0, 0) for x in (k, v))
    lse = steps.lse.nan_to_num(neginf=0)
    before_dropout, scale = (steps.masked - lse[..., None]).exp(), options.get("scale")
    scale = q.shape[-1] ** -0.5 if scale is None else scale

    def by_kv_head(x):
        return x.unflatten(-3, (-1, group)).sum(-3)

    delta = (steps.out * d_out).square().sum(-1) + d_lse**2
    d_scores = steps.weights**2 * (d_out**2 @ values.mT**2) + before_dropout**2 * delta[..., None]
    squares = {
        "q": (d_scores @ keys**2 * scale**2).sum_to_size(q.shape),
        "k": by_kv_head(d_scores.mT @ q.nan_to_num(0, 0, 0) ** 2 * scale**2).sum_to_size(k.shape),
        "v": by_kv_head(steps.weights.mT**2 @ d_out**2).sum_to_size(v.shape),
    }
    if "bias" in options:
        squares["bias"] = d_scores.sum_to_size(options["bias"].shape)
    if "sinks" in options:
        sinks = options["sinks"].double()
        squares["sinks"] = (
            ((sinks[..., None] - lse).exp() ** 2 * delta).sum(-1).sum_to_size(sinks.shape)
        )
    return {name: float(x.max().sqrt()) for name, x in squares.items()}


def _upstream(out, lse, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x.shape, generator=generator).to(dtype).to(x) for x in (out, lse)]


def _largest_logit(steps):
    return float(steps.masked.nan_to_num(0, 0, 0).abs().max()) if steps.masked.numel() else 0.0


def _rounding_of(steps, dtype, v):
    """In float64 the reference is itself off by an ulp of its logits, times the values."""
    if dtype != torch.float64 or not v.numel():
        return 0.0
    return (1 + _largest_logit(steps)) * float(v.nan_to_num(0, 0, 0).abs().max())
