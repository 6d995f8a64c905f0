"""Without a GPU, the tests that run kernels do so in a process of their own. See conftest.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import triton

from headwise.backends.triton import device

pytestmark = pytest.mark.skipif(
    device.INTERPRETED or torch.cuda.is_available(), reason="those tests run in this process"
)


def test_the_kernels_pass_their_tests_in_the_interpreter():
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter cannot run a loop under NumPy 2.4")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
