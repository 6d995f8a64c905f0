"""Attention across 2, 3 and 4 gloo processes, against the reference on the whole sequence."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import cases
import numpy as np
import pytest
import torch
from cases import Case
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

import headwise
from headwise import ShapeError, masks
from headwise.core.mask import as_mask

SIZES = 2, 3, 4
N = 48


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


def is_dense(mask):
    arrays = [r.arrays[0] for term in as_mask(mask)._rules for r in term if r.kind == "array"]
    return any(min(array.shape[-2:]) > 1 for array in arrays)


@pytest.mark.parametrize("size", SIZES)
@settings(max_examples=25, phases=[Phase.generate])
@given(
    case=cases.cases(lengths=(1, 3, 17, 65, 130, 193), head_sizes=(1, 8, 17, 32)),
    zigzag=st.booleans(),
    uneven=st.none() | st.integers(0, 1000),
)
def test_random_calls_meet_the_accuracy_rule(ranks, size, case, zigzag, uneven):
    case.options.pop("bias", None)
    assume(not is_dense(case.options.get("mask", masks.causal())))
    ranks.run(size, "check_accuracy", case, zigzag, uneven)


@pytest.mark.parametrize("size", [1, *SIZES])
@pytest.mark.parametrize("zigzag", [False, True])
def test_every_option_at_once(ranks, size, zigzag):
    rng, n = np.random.default_rng(0), 203
    scattered, holes = rng.integers(0, 3, (2, n)), rng.random((2, n)) < 0.8
    mask = masks.causal() & masks.documents(scattered) & masks.padding(holes) | masks.window(2, 0)
    options = {"mask": mask, "softcap": 5.0, "alibi": [0.1, 0.02, 0.0, 0.3], "dropout": 0.2}
    options |= {"sinks": torch.tensor([1.0, -torch.inf, 0.0, 3.0]), "seed": 7}
    q, k, v = normal(2, 4, n, 16), normal(2, 2, n, 16, seed=1), normal(2, 2, n, 24, seed=2)
    ranks.run(size, "check_accuracy", Case(q, k, v, options), zigzag, size)


def test_queries_that_broadcast_along_the_batch(ranks):
    case = Case(normal(2, 9, 8), normal(3, 1, 20, 8, seed=1), normal(1, 1, 20, 4, seed=2), {})
    ranks.run(3, "check_accuracy", case, True, None)


def test_the_sum_survives_beside_a_huge_logit(ranks):
    case = Case(column(1), column(-1e9, -1e9, -1e9), column(1, 3, 8), {})
    out, _, _, dv = ranks.run(2, "results", case)[0]
    torch.testing.assert_close((out, dv), (column(4), column(1, 1, 1) / 3))


def test_hidden_rubbish_and_empty_rows_give_zeros(ranks):
    q, k, v = column(np.nan, 1, 1), column(np.nan, 0, 0), column(np.nan, 1, 3)
    options = {"mask": masks.causal() & masks.padding([[0, 1, 1]])}
    out, *grads = ranks.run(3, "results", Case(q, k, v, options))[0]
    assert out.flatten().tolist() == [0, 1, 2]
    assert all(grad[0] == 0 and grad.isfinite().all() for grad in grads)


def test_a_visible_nan_reaches_every_rank(ranks):
    case = Case(column(1, 1, 1), column(1, np.nan, 1), column(1, 2, 3), {})
    assert ranks.run(3, "results", case)[0][0].isnan().all()


@pytest.mark.parametrize("shapes", [((2, 0, 4), (2, 5, 4)), ((2, 5, 4), (2, 0, 4))])
def test_empty_sequences(ranks, shapes):
    q, k = (normal(*shape) for shape in shapes)
    out, *grads = ranks.run(3, "results", Case(q, k, k.clone(), {}), True)[0]
    assert out.shape == q.shape and not any(x.any() for x in (out, *grads))


def test_the_first_rank_draws_the_seed(ranks):
    for out, alone in ranks.run(3, "dropout_without_a_seed", normal(2, 20, 8)):
        torch.testing.assert_close(out, alone)


@pytest.mark.parametrize(("how", "tolerance"), [("compile", 1e-5), ("autocast", 2e-2)])
def test_under_compile_and_autocast(ranks, how, tolerance):
    for out, expected in ranks.run(2, "inside_torch", how):
        torch.testing.assert_close(out, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "mask",
    [
        masks.causal(),
        masks.window(3, 0),
        masks.documents(np.arange(N) // 12 % 2),
        masks.padding([np.arange(N) // 12 != 1]),
    ],
)
@pytest.mark.parametrize("kernel", ["forward", "backward"])
def test_hidden_blocks_are_not_computed(ranks, mask, kernel):
    visible, computed = mask.to_array(N, N).reshape(N, N), np.zeros((N, N), int)
    for events in ranks.run(4, "trace", N, mask, False):
        for _, (i, j), (n_q, n_k) in (event for event in events if event[0] == kernel):
            assert visible[i : i + n_q, j : j + n_k].any()
            computed[i : i + n_q, j : j + n_k] += 1
    assert (computed[visible] == 1).all()


@pytest.mark.parametrize("size", SIZES)
def test_zigzag_balances_each_step_and_transfers_overlap_it(ranks, size):
    visible, work = masks.causal().to_array(N, N), set()
    for events in ranks.run(size, "trace", N, masks.causal(), True):
        forward = events[: max(i for i, event in enumerate(events) if event[0] == "forward") + 1]
        steps = "".join(event[0][0] for event in forward)
        assert re.fullmatch(f"((sf+w+){{{size - 1}}}f+){{2}}", steps)  # send, forward, wait
        # The bytes that docs/distributed.md gives: half a slice of keys and values.
        assert {e[1] for e in forward if e[0] == "send"} == {2 * N // (2 * size) * (8 + 8) * 4}
        scores = [0]
        for kind, *block in forward:
            if kind == "forward":
                (i, j), (n_q, n_k) = block
                scores[-1] += visible[i : i + n_q, j : j + n_k].sum()
            elif scores[-1]:
                scores.append(0)
        work.add(tuple(scores))
    assert len(work) == 1


def test_the_zigzag_order(ranks):
    held = [mine.tolist() for mine, _ in ranks.run(3, "round_trip", torch.arange(13), 0, True)]
    assert held == [[0, 1, 2, 11, 12], [3, 4, 9, 10], [5, 6, 7, 8]]


@pytest.mark.parametrize("zigzag", [False, True])
@pytest.mark.parametrize("x", [normal(2, 11, 3), normal(3, 2, 1) > 0, normal(1, 0, 2).bfloat16()])
def test_unshard_undoes_shard(ranks, x, zigzag):
    for _, whole in ranks.run(4, "round_trip", x, 1, zigzag):
        assert whole.dtype == x.dtype and torch.equal(whole, x)


@pytest.mark.parametrize(
    ("size", "orders", "given"),
    [(2, [True], {}), (4, [True], {}), (3, [False], {}), (2, [False, True], {"zigzag": True})],
)
def test_attention_and_unshard_follow_shard(ranks, size, orders, given):
    for got, expected in ranks.run(size, "by_default", orders, given):
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("orders", "given"),
    [([False, True], {}), ([False], {"zigzag": True}), ([True], {"zigzag": False})],
)
def test_an_order_that_is_unclear_or_not_shards_is_refused(ranks, orders, given):
    for error in ranks.attempt(2, "by_default", orders, given):
        assert type(error) is ValueError and "this group's shard" in str(error)


X = normal(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"q": normal(2, 8, 5, 8)}, ShapeError, r"q's shape: \(2, 4, tokens, 8\) on ranks 0, 2; "),
        ({"v": normal(2, 4, 5, 3)}, ShapeError, r"v's shape.*\(2, 4, tokens, 3\) on rank 1"),
        ({"v": normal(2, 4, 6, 8)}, ShapeError, "on rank 1: k has 5 tokens"),
        (dict.fromkeys("qkv", X.double()), ValueError, "float64 on rank 1"),
        (dict.fromkeys("qkv", X.numpy()), TypeError, "on rank 1: .* torch tensors"),
        (dict.fromkeys("qkv", X.to("meta")), ValueError, "on rank 1: .*meta"),
        ({"q": X.clone().requires_grad_()}, ValueError, "whether a gradient is needed"),
        ({"zigzag": True}, ValueError, "disagree on zigzag"),
        ({"mask": masks.causal()}, ValueError, "disagree on mask"),
        ({"scale": 0.5}, ValueError, "disagree on scale"),
        ({"sinks": torch.ones(4)}, ValueError, "disagree on sinks"),
        ({"dropout": 0.5}, ValueError, "disagree on dropout"),
        ({"dropout": 2}, ValueError, "on rank 1: dropout must be a probability"),
        ({"mask": masks.padding(np.ones((2, 5)))}, ShapeError, r"\(batch, n_k\) is \(2, 15\)"),
        ({"bias": torch.zeros(15, 15)}, NotImplementedError, "on rank 1: .* no bias"),
        ({"mask": masks.causal() & np.ones((15, 15), bool)}, NotImplementedError, "dense mask"),
        ({"score_mod": max}, NotImplementedError, "no score_mod"),
        ({"mask": masks.custom(max)}, NotImplementedError, "no masks.custom"),
        ({"backend": "reference"}, NotImplementedError, "backend='reference'"),
        ({"is_causal": True}, TypeError, "no option is_causal"),
    ],
)
def test_one_rank_s_mistake_raises_on_all(ranks, change, kind, message):
    good = dict.fromkeys("qkv", X)
    for error in ranks.attempt(3, "call", [good, good | change, good]):
        assert type(error) is kind and re.search(message, str(error)), repr(error)
    assert ranks.run(3, "call", [good] * 3)[0].shape == X.shape  # the group is still of use


def test_masks_and_seeds_that_differ_only_in_their_values_are_refused(ranks):
    for name, options in {
        "mask": [{"mask": masks.lengths([9, n])} for n in (7, 8)],
        "seed": [{"dropout": 0.1, "seed": seed} for seed in (1, 2)],
    }.items():
        errors = ranks.attempt(2, "call", [dict.fromkeys("qkv", X) | x for x in options])
        assert all(f"disagree on {name}" in str(error) for error in errors)


def test_mismatched_unshard_and_other_derivatives_fail_on_all(ranks):
    assert all(type(x) is ShapeError for x in ranks.attempt(2, "gather", [X, X[:1]]))
    assert all("create_graph" in str(x) for x in ranks.attempt(2, "inside_torch", "create_graph"))
    assert all(isinstance(x, RuntimeError) for x in ranks.attempt(2, "inside_torch", "jvp"))


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        headwise.distributed.attention(X, X, X)


@pytest.mark.parametrize("how", ["forward", "backward", "absent"])
def test_the_others_raise_when_a_rank_is_lost(disposable_ranks, how):
    replies = disposable_ranks.attempt(4, "lose_a_rank", how, 2)
    lost = replies.pop(1)
    assert lost is None if how == "absent" else isinstance(lost, EOFError)
    assert all(isinstance(reply, RuntimeError) for reply in replies), replies


def test_the_example_trains_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    script = Path(__file__).parents[2] / "examples/ring_attention.py"
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    finished = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, script, "--tokens", "101"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", finished.stdout)]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)
