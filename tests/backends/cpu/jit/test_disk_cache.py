"""The cache on disk. A few bytes stand in for object code, so nothing here compiles."""

import os
import sys

import pytest
from subprocesses import finish, start

from headwise.backends.cpu.jit import cache_folder, disk_cache, fingerprint

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and locks")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path / "headwise"


def builds(label="one", kernel=None):
    """Whether asking for this label builds it."""
    built = []
    code = disk_cache.cached(label, lambda: built.append(label) or b"code" * 200, kernel)
    assert code == b"code" * 200
    return bool(built)


def test_a_damaged_file_is_built_again(folder):
    assert builds() and not builds()
    (stored,) = folder.iterdir()
    good = stored.read_bytes()
    for damaged in b"", good[:100], good[:500] + bytes([good[500] ^ 1]) + good[501:]:
        stored.write_bytes(damaged)
        assert builds() and stored.read_bytes() == good


@posix
def test_processes_that_want_one_kernel_at_once_build_it_once(folder):
    code = """
        import time
        from headwise.backends.cpu.jit import disk_cache
        def build():
            print("built")
            time.sleep(1)
            return b"code"
        assert disk_cache.cached("one", build) == b"code"
    """
    processes = [start(code) for _ in range(3)]
    assert "".join(finish(process)[0] for process in processes) == "built\n"
    assert len(list(folder.iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_named_once(folder, caplog):
    folder.touch()
    assert builds() and builds()
    (message,) = caplog.messages
    assert "NUMBA_CACHE_DIR" in message and str(folder) in message


def test_code_from_files_that_changed_meanwhile_is_not_kept(folder, monkeypatch):
    builds()
    monkeypatch.setattr(fingerprint._source, "__wrapped__", lambda module: "upgraded")
    assert builds("two") and builds("two")


@posix
def test_a_file_that_anyone_can_write_is_replaced(folder):
    before = os.umask(0)
    try:
        assert builds() and not builds()
        (stored,) = folder.iterdir()
        stored.chmod(0o666)
        assert builds() and not builds()
    finally:
        os.umask(before)


@posix
def test_a_folder_that_anyone_can_write_is_neither_read_nor_written(folder, caplog):
    builds()
    folder.chmod(0o1777)
    assert builds() and builds("two") and len(list(folder.iterdir())) == 1
    assert "another user can write to it" in caplog.text


@posix
@pytest.mark.parametrize(
    ("owner", "group", "mode", "trusted"),
    [
        (1000, 1000, 0o100644, True),
        (0, 0, 0o100444, True),  # built into an image by root
        (0, 0, 0o100664, True),
        (1000, 1000, 0o040775, True),
        (1001, 1000, 0o100644, False),
        (1001, 1000, 0o040755, False),
        (1000, 100, 0o100664, False),
        (0, 0, 0o100666, False),
    ],
)
def test_only_this_user_and_root_are_trusted(monkeypatch, owner, group, mode, trusted):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    status = os.stat_result((mode, 0, 0, 1, owner, group, 0, 0, 0, 0))
    assert cache_folder._is_trusted(status) == trusted


def test_the_files_used_longest_ago_are_pruned_and_functions_displace_no_kernel(
    folder, monkeypatch
):
    monkeypatch.setattr(cache_folder, "MAX_FILES", 2)
    builds("kernel", "combine"), builds("first"), builds("second")
    for age, label in enumerate(["kernel", "first", "second"]):
        os.utime(next(folder.glob(f"{label}-*")), (age, age))
    assert not builds("first") and builds("third")
    assert {path.name.split("-")[0] for path in folder.iterdir()} == {"kernel", "first", "third"}
