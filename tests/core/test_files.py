from pathlib import Path

import pytest

from headwise.core.files import write_atomically


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, monkeypatch):
    target = tmp_path / "page.html"
    write_atomically(target, "earlier")

    def fill_the_disk(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match=r"page\.html"):
        write_atomically(target, "later")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_writes_through_a_link_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "page.html", tmp_path / "link.html"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, "café")
    assert target.read_bytes() == "café".encode()
    assert target.stat().st_mode & 0o777 == 0o600
