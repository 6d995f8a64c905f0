"""What the start-up section runs in new processes. Importing this loads none of what it times."""

import time


def import_to_result() -> float:
    start = time.perf_counter()
    import numpy as np

    import headwise

    x = np.ones((1, 4, 256, 64), np.float32)
    headwise.attention(x, x, x)
    return time.perf_counter() - start


def first_call(kernel: str) -> float:
    """Seconds for one kernel's first call. Backward's leave out the forward pass before it."""
    import torch

    import headwise

    x = torch.ones(1, 4, 1024, 64, requires_grad=kernel == "backward")
    out = headwise.attention(x, x, x) if kernel == "backward" else x
    call = {
        "forward": lambda: headwise.attention(x, x, x),
        "decode": lambda: headwise.attention(x[:, :, :1], x, x),
        "backward": lambda: out.sum().backward(),
        "summarize": lambda: headwise.summarize(x, x),
    }[kernel]
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def compilations_for_new_calls() -> int:
    """How many more kernels are needed for other shapes, strides, masks and options."""
    import numpy as np

    import headwise
    from headwise import masks
    from headwise.backends.cpu.jit import disk_cache

    rng = np.random.default_rng(0)
    first = rng.standard_normal((1, 4, 256, 64), np.float32)
    headwise.attention(first, first, first)
    x = rng.standard_normal((2, 301, 3, 80), np.float32)[..., ::2].swapaxes(1, 2)
    calls: list[dict] = [
        {},
        {"mask": masks.causal() & masks.lengths([301, 200]) | masks.prefix(3)},
        {"mask": masks.documents(rng.integers(0, 3, 301))},
        {"mask": rng.random((301, 301)) < 0.5},
        {"bias": rng.standard_normal((3, 301, 301), np.float32)},
        {"softcap": 5.0, "alibi": np.ones(3), "sinks": np.ones(3), "return_lse": True},
        {"dropout": 0.1, "scale": 0.3},
    ]
    before = len(disk_cache._loaded)
    for options in calls:
        headwise.attention(x, x, x, **options)
    return len(disk_cache._loaded) - before
