"""The other implementations. Each turns a workload into a call that gives (batch, heads, n_q, d_v).

Whatever a peer can prepare, such as its mask or its compiled graph, is prepared outside the call.
"""

import os

from benchmarks.rows import Row

# Set here, since it must precede the import of onnxruntime. Inductor's compile workers would
# otherwise start up while a pair is being timed.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"


class CannotRun(Exception):
    """A peer has no way to compute a row. The message is the reason."""


def need_inference(row: Row) -> None:
    if row.backward:
        raise CannotRun("no backward pass on the CPU")
