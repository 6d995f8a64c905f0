"""RoPE, against multiplication by a unit complex number."""

import numpy as np
import pytest
import torch

from headwise.core.rope import Rope


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("interleaved", "real", "imaginary"),
    [
        (False, [0, 1, 2], [3, 4, 5]),
        (True, [0, 2, 4], [1, 3, 5]),
        (False, [0, 1], [2, 3]),
        (True, [0, 2], [1, 3]),
    ],
)
def test_rotates_each_pair_and_leaves_the_rest(convert, interleaved, real, imaginary):
    rng = np.random.default_rng(0)
    x, angles = rng.standard_normal((2, 5, 6)), rng.standard_normal((5, len(real)))
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)
    expected = x.copy()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag

    given = convert(x)
    out = Rope(convert(np.cos(angles)), convert(np.sin(angles)), interleaved)(given)
    assert type(out) is type(given)
    np.testing.assert_allclose(out, expected, atol=1e-14)
    np.testing.assert_array_equal(given, x)


def test_half_precision_is_rounded_once():
    torch.manual_seed(0)
    x, angles = torch.randn(5, 8).bfloat16(), torch.randn(5, 4)
    rope = Rope(angles.cos(), angles.sin(), interleaved=False)
    torch.testing.assert_close(rope(x), rope(x.float()).bfloat16(), rtol=0, atol=0)
