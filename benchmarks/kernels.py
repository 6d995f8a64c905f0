"""The sections that time single calls on the kernel rows."""

import operator
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import headwise
from benchmarks import peak, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.peers import CannotRun, pytorch
from benchmarks.rows import DENSE_ROWS, ROWS, Row, Workload

# Imported on use, so that one that is not installed fails only its own jobs.
PEERS = {
    "folded-sdpa": "pytorch:folded_sdpa",
    "flex": "pytorch:flex",
    "ort": "onnx_runtime:attention",
    "ort-mha": "onnx_runtime:multi_head",
    "ort-gqa": "onnx_runtime:group_query",
    "openvino": "open_vino:attention",
    "zentorch": "zen_torch:attention",
}


def against_sdpa(row: Row, plan: Plan) -> Record:
    return timing.alternate(*_checked_calls(row), plan.pairs)


def kernels(plan: Plan) -> list[Job]:
    return _jobs(ROWS.values(), plan, against_sdpa)


def neighbours(plan: Plan) -> list[Job]:
    return _jobs(ROWS.values(), plan, _beside_neighbour)


def half_precision(plan: Plan) -> list[Job]:
    rows = [
        replace(ROWS["bert"], name=f"bert-{dtype}", dtype=dtype)
        for dtype in ("bfloat16", "float16")
    ]
    return _jobs(rows, plan, against_sdpa)


def peers(plan: Plan) -> list[Job]:
    dense = [ROWS[name] for name in DENSE_ROWS]
    halves = [replace(row, name=f"{row.name}-bf16", dtype="bfloat16") for row in dense]
    rows = {peer: dense + halves if peer == "zentorch" else [*ROWS.values()] for peer in PEERS}
    return [
        job._replace(variant=peer)
        for peer in PEERS
        for job in _jobs(rows[peer], plan, partial(_against_peer, peer))
    ]


def limits(plan: Plan) -> list[Job]:
    return _jobs(ROWS.values(), plan, _share_of_limit)


def drop_in(plan: Plan) -> list[Job]:
    return _jobs([ROWS["padded"], ROWS["window"]], plan, _through_drop_in)


def summaries(plan: Plan) -> list[Job]:
    rows = [ROWS[name] for name in ("bert", "gpt2", "long")]
    return _jobs(rows, plan, _summarize_against_attention)


def threads(plan: Plan) -> list[Job]:
    rows = [row for row in ROWS.values() if not row.leaves_fused_sdpa]
    return _jobs(rows, plan, _two_threads_against_one)


def _jobs(rows: Iterable[Row], plan: Plan, measure: Callable[[Row, Plan], Record]) -> list[Job]:
    def run(row: Row) -> Record:
        return {"inputs": row.describe(), **measure(row, plan)}

    return [Job(row.name, partial(run, row.within(plan))) for row in rows]


def _checked_calls(row: Row) -> tuple[timing.Call, timing.Call]:
    """headwise and SDPA, warm and found to agree."""
    work = Workload(row)
    ours, theirs = work.ours(), pytorch.sdpa(work)
    results = ours(), theirs()
    if row.dropout:  # the two drop different weights
        without = Workload(replace(row, dropout=0.0))
        results = without.ours()(), pytorch.sdpa(without)()
    timing.check_agreement(*results)
    return ours, theirs


def _beside_neighbour(row: Row, plan: Plan) -> Record:
    """The two sizes alternate too, since a ratio drifts by more than the change to be found."""
    nearby = row.resized(lambda n: n * 1000 // 1024)
    sizes = _checked_calls(row), _checked_calls(nearby)
    rounds = [
        [(timing.seconds_per_call(ours), timing.seconds_per_call(theirs)) for ours, theirs in sizes]
        for _ in range(plan.pairs)
    ]
    own, near = map(timing.summarize_pairs, zip(*rounds, strict=True))
    return {**near, "inputs": nearby.describe(), "own_ratio": own["ratio"]}


def _against_peer(peer: str, row: Row, plan: Plan) -> Record:
    work = Workload(row)
    try:
        theirs = pkgutil.resolve_name(f"benchmarks.peers.{PEERS[peer]}")(work)
    except CannotRun as reason:
        return {"reason": str(reason)}
    except ModuleNotFoundError as error:
        return {"reason": f"{error.name} is not installed"}
    two_pools = not PEERS[peer].startswith(("pytorch", "zen_torch"))
    return timing.compare(work.ours(), theirs, plan.pairs, two_pools=two_pools)


def _share_of_limit(row: Row, plan: Plan) -> Record:
    """Decoding is memory-bound, so its limit is a read of the KV cache. The others' is the peak."""
    work = Workload(row)
    if not row.decodes:
        return peak.share(work.ours(), work.operations(), plan)
    size = float(work.k.nbytes + work.v.nbytes)
    words = work.k.view(torch.float32), work.v.view(torch.float32)

    def read() -> object:
        return [x.sum() for x in words]

    return {**timing.share_of_limit(work.ours(), size, read, size, plan.pairs), "limit": "read"}


def _through_drop_in(row: Row, plan: Plan) -> Record:
    work = Workload(row)
    assert work.visible is not None
    dense = work.visible.expand(-1, -1, row.n_q, -1).contiguous()
    ours, theirs = (
        work.call(partial(attend, attn_mask=dense))
        for attend in (headwise.compat.scaled_dot_product_attention, scaled_dot_product_attention)
    )
    return timing.compare(ours, theirs, plan.pairs)


def _summarize_against_attention(row: Row, plan: Plan) -> Record:
    """Here `ratio` is a cost: summarize's time over attention's."""
    work = Workload(row)
    own_and_previous = torch.arange(row.n_q)[:, None] - torch.arange(2)

    def summarize() -> object:
        return headwise.summarize(
            work.q, work.k, mask=work.mask(), top_k=8, grid=(64, 64), targets=own_and_previous
        )

    attend = work.ours()
    attend(), summarize()
    return timing.alternate(attend, summarize, plan.pairs)


def _two_threads_against_one(row: Row, plan: Plan) -> Record:
    attend, before = Workload(row).ours(), torch.get_num_threads()

    def on(count: int, run: Callable[[timing.Call], Any] = timing.seconds_per_call) -> Any:
        timing.use_threads(count)
        return run(attend)

    try:
        timing.check_agreement(on(2, operator.call), on(1, operator.call))
        return timing.summarize_pairs((on(2), on(1)) for _ in range(plan.pairs))
    finally:
        timing.use_threads(before)
