import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from headwise.core import versions
from headwise.core.errors import needs_extra

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
OPTIONAL = [line for extra in PROJECT["optional-dependencies"].values() for line in extra]


def floors(requirements):
    return {re.match(r"([\w-]+)>=([\d.]+)", line).groups() for line in requirements}


def install(monkeypatch, **releases):
    for name, version in releases.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))


def run_with(module, version, code):
    """Run `code` in a process where only `module` is old, and no optional package has contents."""
    releases = {**versions.FLOORS, module: version}
    prelude = (
        "import sys, types\n"
        f"for name, version in {releases}.items():\n"
        "    sys.modules[name] = types.ModuleType(name)\n"
        "    sys.modules[name].__version__ = version\n"
    )
    command = [sys.executable, "-c", prelude + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_checked_floors_are_those_of_the_extras():
    checked = {(name.replace("PIL", "pillow"), floor) for name, floor in versions.FLOORS.items()}
    assert checked == floors(OPTIONAL)


def test_the_tested_releases_are_the_floors():
    text = (ROOT / "requirements-floors.txt").read_text("utf-8")
    tested = set(re.findall(r"^([\w-]+)==(.+?)(?:\.0)*$", text, re.M))
    assert tested == floors([*PROJECT["dependencies"], *OPTIONAL])


@pytest.mark.parametrize("version", ["2.9.0", "2.9.0a0+git1234", "2.11.0+cu130", "3.0", "unknown"])
def test_a_release_from_the_floor_up_or_an_unknown_one_is_accepted(monkeypatch, version):
    install(monkeypatch, torch=version)
    with needs_extra("torch"):
        pass


@pytest.mark.parametrize("version", ["2.8.0+cpu", "2.6.0.dev20241101", "1.13.1"])
def test_an_older_release_is_refused_before_the_imports_can_fail(monkeypatch, version):
    install(monkeypatch, torch=version)
    message = rf"torch 2\.9 or later, but {re.escape(version)} is installed.*\.\[models\]"
    with pytest.raises(ImportError, match=message), needs_extra("models"):
        raise AttributeError("what an old release lacks")


def test_an_old_package_stops_only_the_parts_that_use_it(monkeypatch):
    install(monkeypatch, torch="2.9.0", transformers="4.57.1", triton="3.5.0")
    with needs_extra("models"), needs_extra("torch"):
        pass


@pytest.mark.parametrize(
    ("part", "module", "version"),
    [
        ("autograd", "torch", "2.8.0"),
        ("nn", "torch", "2.8.0"),
        ("distributed", "torch", "2.8.0"),
        ("compat.sdpa", "torch", "2.8.0"),
        ("compat.flash_attn", "torch", "2.8.0"),
        ("backends.triton", "triton", "3.2.0"),
        ("compat.transformers", "transformers", "4.57.1"),
        ("heads.models.pretrained", "transformers", "5.2.0"),
        ("heads.server", "fastapi", "0.99.1"),
    ],
)
def test_importing_a_part_names_both_versions(part, module, version):
    error = run_with(module, version, f"import headwise.{part}").stderr.splitlines()[-1]
    assert error.startswith("ImportError")
    assert f"{module} {versions.FLOORS[module]} or later, but {version} is installed" in error


def test_the_command_line_says_so_without_a_traceback():
    code = "from headwise.cli import app; app(['explain', 'a b', '--model', 'any'])"
    result = run_with("torch", "2.8.0", code)
    assert result.returncode == 1
    assert "2.8.0 is installed" in result.stderr and "Traceback" not in result.stderr
