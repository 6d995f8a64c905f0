"""Measurements that need a new process: starting one, and reading its peak memory."""

import json
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# glibc then gives each freed array back at once, so that resident memory counts only live ones.
EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def start(function: Callable[..., Any], *arguments: Any, **variables: str) -> subprocess.Popen[str]:
    """Call a module's function in a new interpreter. Arguments and result cross as JSON."""
    name = f"{function.__module__}:{function.__name__}"
    return subprocess.Popen(
        [sys.executable, "-m", __name__, name, json.dumps(arguments)],
        cwd=ROOT,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def result(process: subprocess.Popen[str]) -> Any:
    output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"a measuring process ended with {process.returncode}:\n{errors}")
    return json.loads(output.splitlines()[-1])


def peak_growth(work: Callable[[], object]) -> int:
    """The most bytes by which resident memory grows during `work`. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    work()
    return _status_bytes("VmHWM") - before


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    print(json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
