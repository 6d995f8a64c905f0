"""What is in a kernel's cache key. Nothing here compiles."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import grimp
import pytest
from subprocesses import run

import headwise
from headwise.backends.cpu.jit import fingerprint

CPU = "headwise.backends.cpu"
KERNELS = {"combine", "prefill", "backward"}
DIGESTS = f"""
import json
from headwise.backends.cpu.jit import fingerprint
print(json.dumps({{name: fingerprint.digest(name) for name in {KERNELS}}}))
"""


@pytest.mark.parametrize(
    ("file", "old", "new", "recompiled"),
    [
        ("core/options.py", "must be finite", "has to be finite", set()),
        ("backends/cpu/kernels/backward.py", "\n\n", "\n\n\n", {"backward"}),
        ("backends/cpu/abi.py", "    has_all_keys: int", "    has_all_keys: float", {"backward"}),
        ("backends/cpu/abi.py", "SPLIT_KEYS = ", "SPLIT_KEYS = 2 * ", {"prefill"}),
        ("core/dropout.py", "GOLDEN = 0x9", "GOLDEN = 0x8", {"prefill", "backward"}),
        ("core/sizes.py", "MAX_LEADING_AXES = ", "MAX_LEADING_AXES = 1 + ", KERNELS),
        ("backends/cpu/jit/simd.py", "\n\n", "\n\n\n", KERNELS),
    ],
)
def test_an_edit_changes_the_keys_of_the_kernels_that_it_shapes(
    tmp_path, file, old, new, recompiled
):
    unneeded = shutil.ignore_patterns("viewer", "tutorial", "heads", "cli")
    install = shutil.copytree(
        Path(headwise.__file__).parent, tmp_path / "headwise", ignore=unneeded
    )
    source = (install / file).read_text("utf-8")
    assert old in source
    (install / file).write_text(source.replace(old, new, 1), "utf-8")
    digests = json.loads(run(DIGESTS, PYTHONPATH=tmp_path)[0])
    assert {name for name in KERNELS if digests[name] != fingerprint.digest(name)} == recompiled


def test_every_file_that_a_kernel_imports_from_the_kernels_or_the_compiler_is_in_its_key():
    graph = grimp.build_graph("headwise", cache_dir=None)
    inside = graph.find_descendants(f"{CPU}.kernels") | graph.find_descendants(f"{CPU}.jit")
    for kernel in graph.find_children(f"{CPU}.kernels"):
        roots = {kernel, f"{CPU}.jit.compiler"}
        imported = roots.union(*map(graph.find_upstream_modules, roots)) & inside
        assert imported == set(fingerprint.modules(kernel.rpartition(".")[2]))


def test_the_key_has_numbas_version(monkeypatch):
    before, version = fingerprint.digest("prefill"), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version(name) + "1" * (name == "numba"))
    monkeypatch.setattr(fingerprint, "_versions", fingerprint._versions.__wrapped__)
    assert fingerprint.digest("prefill") != before


def test_another_cpu_of_the_same_level_has_the_same_keys():
    another_cpu = """
        from headwise.backends.cpu import isa
        other = isa.host()._replace(cpu="another", features=isa.host().features + ",+more")
        isa.host = lambda: other
    """
    digests = json.loads(run(another_cpu, DIGESTS)[0])
    assert digests == {name: fingerprint.digest(name) for name in KERNELS}
