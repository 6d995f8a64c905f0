"""Compile the kernels for a card that is not there, by the same path as a real launch.

Triton gets a stand-in for its CUDA driver. Argument specialisation, tile choice and compilation
are the real ones; only the last step, handing the binary to a GPU, is left out.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from headwise.backends.triton import device, first_use

# The most shared memory that one block may ask for, in bytes.
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


class Launch(NamedTuple):
    name: str
    compiled: object
    fits: bool

    def resources(self):
        """(registers, bytes of stack) for each thread. The stack holds what was spilled."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(self.compiled.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()))


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return f"sm_{self.capability}"  # Triton keeps compiled kernels under this key

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def pretend(monkeypatch, capability):
    """Make calls on CPU tensors compile and not run. Gives the list that collects the launches."""
    launches, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **settings):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **settings)
        needed, limit = compiled.metadata.shared, SHARED_MEMORY[capability]
        launches.append(Launch(kernel.__name__, compiled, needed <= limit))
        if needed > limit:
            raise triton.OutOfResources(needed, limit, "shared memory")

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver(capability))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(device, "chip_of", lambda _: device.Chip(capability, 108))
    monkeypatch.setattr(
        first_use, "note_launch", lambda variant: None
    )  # there is no result to check
    return launches
