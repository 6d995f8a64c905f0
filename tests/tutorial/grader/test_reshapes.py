"""The split into heads and the merge, alone."""

import numpy as np
import pytest

import headwise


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


def test_a_split_of_another_shape_is_unjudged_unless_it_does_nothing():
    assert headwise.check(lambda x, h: np.stack(np.split(x, h, -1)), "split").verdict == "unjudged"
    assert headwise.check(lambda x, h: x, "split").verdict == "wrong"
