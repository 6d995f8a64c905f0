"""Saves the files of a format version. Run it once, with the release that introduces the format:

    PYTHONPATH=tests python -m compatibility.record tests/compatibility/format1

format1 was saved by commit 2d9f6ff. A format's files are never saved again.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import torch
from compatibility import examples, interface


def record(folder):
    folder.mkdir()
    made = examples.make()
    for name, example in made.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(example))
    torch.save(made["layer"].state_dict(), folder / "state_dict.pt")

    program = torch.export.export(examples.EveryOption(), examples.PROGRAM_INPUTS)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # holds this machine's paths
    torch.export.save(program, folder / "program.pt2")

    results = {name: examples.USES[name](example) for name, example in made.items()}
    results["program"] = program.module()(*examples.PROGRAM_INPUTS)
    torch.save(results, folder / "results.pt")

    with tempfile.TemporaryDirectory() as scratch:
        pinned = {
            "names": interface.exported_names(),
            "signatures": interface.signatures(made),
            "flags": interface.flags(),
            "json_keys": interface.json_keys(Path(scratch)),
        }
    (folder / "interface.json").write_text(json.dumps(pinned, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
