"""Installing in each process of `headwise run`, and collecting their counts through files."""

import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from headwise.compat.installation import entry
from headwise.compat.installation.usage import CallKind, Tally, Usage

NO_FLASH_ATTN = "HEADWISE_RUN_NO_FLASH_ATTN"
REPORT_FOLDER = "HEADWISE_RUN_REPORT"


def install_from(environment: Mapping[str, str]) -> None:
    folder = environment.get(REPORT_FOLDER)
    entry.start(_SavedUsage(folder) if folder else Usage(), NO_FLASH_ATTN not in environment)


def collect(folder: str) -> Usage:
    total = Usage()
    for path in Path(folder).iterdir():
        for line in path.read_bytes().split(b"\n")[:-1]:  # a process may be writing a last one
            (function, query, *rest), tally = json.loads(line)
            total._add(CallKind(function, tuple(query), *rest), Tally(*tally))
    return total


class _SavedUsage(Usage):
    """Rewrites a row's line at each call, since pools end their workers without notice."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder, self._process = folder, 0

    def _add(self, kind: CallKind, tally: Tally) -> None:
        with suppress(OSError):  # a full disk, or a worker that outlives the report
            if self._process != os.getpid():  # a forked worker starts from nothing
                self._file = tempfile.mkstemp(dir=self._folder)[0]
                self._process, self._tallies, self._size = os.getpid(), {}, 0
                self._lines: dict[CallKind, tuple[int, bytes]] = {}
            super()._add(kind, tally)
            start, name = self._lines.get(kind) or (self._size, json.dumps(kind).encode())
            line = b"[%s, [%15d, %16.6f, %11d, %11d]]\n" % (name, *self._tallies[kind])
            os.lseek(self._file, start, os.SEEK_SET)
            os.write(self._file, line)
            self._lines[kind], self._size = (start, name), max(self._size, start + len(line))
