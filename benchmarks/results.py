"""The JSON file of results. Each section keeps the machine that it was measured on."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.jobs import Job, Plan, Record
from headwise.backends.cpu import isa
from headwise.core.files import write_atomically

Sections = dict[str, dict[str, Any]]  # name: {"setting": ..., "records": [...]}

PACKAGES = (
    "headwise",
    "numba",
    "numpy",
    "torch",
    "transformers",
    "onnxruntime",
    "openvino",
    "zentorch",
)


def setting(plan: Plan) -> Record:
    """Everything that two figures must share to be in one section."""
    installed = {x.name.lower(): x.version for x in metadata.distributions()}
    versions = {name: installed[name] for name in PACKAGES if name in installed}
    return {
        "cpu": _processor(),
        "instruction_set": isa.current().name,
        "torch_instruction_set": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **versions},
        "shrink": plan.shrink,
    }


def machine(setting: Record) -> str:
    isa_name = setting["instruction_set"].upper().replace("AVX512", "AVX-512")
    threads = f"{setting['threads']} thread" + "s" * (setting["threads"] > 1)
    return f"{setting['cpu']}, {isa_name}, {threads}"


def load(path: Path) -> Sections:
    return json.loads(path.read_text(encoding="utf-8"))["sections"] if path.exists() else {}


def merge(path: Path, section: str, measured_on: Record, job: Job, record: Record | None) -> None:
    """Replace a job's record, or remove it. Records from another setting do not stay beside it."""
    sections = load(path)
    if sections.get(section, {}).get("setting") != measured_on:
        sections[section] = {"setting": measured_on, "records": []}
    records = {(r["row"], r["variant"]): r for r in sections[section]["records"]}
    records[job.row, job.variant] = record and {"row": job.row, "variant": job.variant, **record}
    sections[section]["records"] = [r for r in records.values() if r]
    write(path, json.dumps({"format": 1, "sections": sections}, indent=1) + "\n")


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, text)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.+)", listing.read_text())) if listing.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    # Virtual machines often give only the brand.
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )
