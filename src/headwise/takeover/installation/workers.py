"""Installing in each process of `headwise run`, and collecting their counts through files."""

import json
import os
import struct
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from headwise.takeover import usage
from headwise.takeover.installation import entry
from headwise.takeover.usage import CallKind, Usage

FLASH_ATTN = "HEADWISE_RUN_FLASH_ATTN"
REPORT_FOLDER = "HEADWISE_RUN_REPORT"
_TALLY = struct.Struct("qdqq")  # a row of a file is this, then a line of JSON for its kind

_installed = ExitStack()  # never closed


def install_from(environment: Mapping[str, str]) -> None:
    _installed.enter_context(entry.take_over(FLASH_ATTN in environment))
    if folder := environment.get(REPORT_FOLDER):
        usage.count(_SavedUsage(folder))


def collect(folder: str) -> Usage:
    total = Usage()
    for path in Path(folder).iterdir():
        with path.open("rb") as file:  # a process may be writing its last row
            while (tally := file.read(_TALLY.size)) and (line := file.readline()).endswith(b"\n"):
                function, query, *rest = json.loads(line)
                total._add(CallKind(function, tuple(query), *rest), *_TALLY.unpack(tally))
    return total


class _SavedUsage(Usage):
    """Saves a row's numbers at each call, since pools end their workers without notice."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder, self._process = folder, 0

    def _add(self, kind: tuple[Any, ...], *tally: Any) -> None:
        with suppress(OSError):  # a full disk, or a worker that outlives the report
            if self._process != os.getpid():  # a forked worker starts from nothing
                self._file = tempfile.mkstemp(dir=self._folder)[0]
                self._process, self._tallies = os.getpid(), {}
                self._offsets: dict[tuple[Any, ...], int] = {}
            super()._add(kind, *tally)
            row = _TALLY.pack(*self._tallies[kind])
            if kind in self._offsets:
                os.lseek(self._file, self._offsets[kind], os.SEEK_SET)
            else:
                self._offsets[kind] = os.lseek(self._file, 0, os.SEEK_END)
                row += json.dumps(kind, default=str).encode() + b"\n"
            os.write(self._file, row)
