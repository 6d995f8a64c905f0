"""The section that times the whole layer against torch, ONNX Runtime and OpenVINO."""

import pkgutil
from functools import partial

import torch

from benchmarks import peak, timing
from benchmarks.jobs import Job, Plan, Record
from benchmarks.layer_rows import LAYER_ROWS, LayerRow, LayerWorkload
from benchmarks.peers import CannotRun

RUNTIMES = {"ort": "onnx_runtime:layer", "openvino": "open_vino:layer"}


def layer(plan: Plan) -> list[Job]:
    return [
        Job(row.name, partial(_against, peer, row.within(plan), plan), peer)
        for row in LAYER_ROWS.values()
        for peer in (["torch"] if row.pattern else ["torch", *RUNTIMES, "peak"])
    ]


@torch.no_grad()
def _against(peer: str, row: LayerRow, plan: Plan) -> Record:
    work, record = LayerWorkload(row), {"inputs": row.describe()}
    if peer == "torch":
        return record | timing.compare(work.ours(), work.in_torch(), plan.pairs)
    if peer == "peak":
        return record | peak.share(work.ours(), work.operations(), plan)
    try:
        theirs = pkgutil.resolve_name(f"benchmarks.peers.{RUNTIMES[peer]}")(work)
    except CannotRun as reason:
        return record | {"reason": str(reason)}
    except ModuleNotFoundError as error:
        return record | {"reason": f"{error.name} is not installed"}
    return record | timing.compare(work.ours(), theirs, plan.pairs, two_pools=True)
