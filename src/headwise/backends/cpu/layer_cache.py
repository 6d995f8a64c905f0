"""The launch cache of a small self-attention layer: its three launches, planned once.

Streaming the weights evicts the interpreter from the CPU's caches, so Python between the launches
runs at less than half its usual speed. Here a call only sets addresses. q, k, v and the heads'
output lie in a workspace that the plans point into.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from headwise.backends.cpu import forward_pass, isa, projections, threads
from headwise.backends.cpu.launch_cache import options_key
from headwise.backends.cpu.operands import address
from headwise.backends.cpu.projections import Linear
from headwise.core import arrays, problem
from headwise.core.arrays import Array
from headwise.core.options import Options

_WORKSPACE_FLOATS = 2**20
_MAX_PLANS = 32


class _Plan(NamedTuple):
    inward: projections.Launch
    attention: forward_pass.Launch
    outward: projections.Launch
    z_address: int
    out_shape: tuple[int, ...]


class _Workspace(NamedTuple):
    memory: np.ndarray
    plans: dict[Any, _Plan | None]


_idle: list[_Workspace] = []  # a call takes one, so no two calls share it


def self_attention(
    x: Array, linears: Sequence[Linear], heads: Sequence[int], options: Options
) -> Array | None:
    """The float32 output for a contiguous x, or None if this call is not one to cache."""
    plain = options_key(options)
    if plain is None or type(plain[0]) is not tuple:  # a plan keeps no mask's arrays alive
        return None
    layouts = projections.layouts_of(linears)
    key = x.dtype, x.shape, layouts, heads, plain, threads.available(), isa.current().name
    try:
        workspace = _idle.pop()
    except IndexError:
        workspace = _Workspace(np.empty(_WORKSPACE_FLOATS, np.float32), {})
    try:
        if (plan := workspace.plans.get(key, False)) is False:
            if len(workspace.plans) >= _MAX_PLANS:
                workspace.plans.clear()
            plan = workspace.plans[key] = _plan(workspace.memory, x, layouts, heads, options)
        if not isinstance(plan, _Plan):
            return None
        inward, attention, outward, z_address, out_shape = plan
        out = arrays.empty(x, out_shape, x.dtype)
        inward.bind(inward.args, address(x, inward.args.x.extent), linears)
        outward.bind(outward.args, z_address, linears[3:], [out])
        for launch in inward, attention, outward:
            launch.args.next_job = 0
            threads.run(launch.kernel, launch.args, launch.threads, launch.slow)
        return out
    finally:
        _idle.append(workspace)


def _plan(
    memory: np.ndarray, x: Array, layouts: Any, heads: Sequence[int], options: Options
) -> _Plan | None:
    *lead, n, _ = x.shape
    tokens, widths = math.prod(lead) * n, [layout[3] for layout in layouts[:3]]
    widths.append(widths[2] // heads[2] * heads[0])
    ends = np.cumsum([0] + [-(-tokens * width // 16) * 16 for width in widths])
    first = -address(memory) % 64 // 4  # of a cache line
    if first + ends[-1] > len(memory) or widths[3] != layouts[3][0][1]:
        return None
    q, k, v, z = (
        memory[first + start :][: tokens * width].reshape(*lead, n, count, -1).swapaxes(-3, -2)
        for start, width, count in zip(ends, widths, (*heads, heads[0]), strict=False)
    )
    call = problem.build(q, k, v, options)
    attention = forward_pass.plan(call, z, None)
    if attention.args.splits > 1:
        return None
    attention.alive.append(call.options)
    inward = projections.plan(x.dtype, tokens, layouts[:3]).copy()
    for projection, out in zip(
        (inward.args.first, inward.args.second, inward.args.third), (q, k, v), strict=True
    ):
        projection.out.address = address(out)
    outward = projections.plan(x.dtype, tokens, layouts[3:]).copy()
    return _Plan(inward, attention, outward, address(z), (*lead, n, layouts[3][3]))
