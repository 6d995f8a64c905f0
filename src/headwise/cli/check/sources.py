"""A script or a notebook, as a list of statements."""

import ast
import linecache
import re
import textwrap
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

# IPython's own lines: %magic, !shell, files = !ls, help?, and commands typed without their %.
_MAGIC = re.compile(r"\s*([%!?]|[\w, ]+=\s*[%!]|[\w.]+\?+\s*$)|(pip|conda|cd|ls|mkdir) +[^ =(]")
_TIMED_LINE = re.compile(r"(\s*)%time\s+(.*)")
_CELL_MAGIC = re.compile(r"\s*%%(?!time\b|capture\b|prun\b)")  # those three run their cell
_DEFINITION = re.compile(r"^(?:def|class)[ \t]+([^\W\d]\w*)", re.MULTILINE)


class Statement(NamedTuple):
    file: str  # as a traceback names it
    node: ast.stmt
    error: SyntaxError | None = None  # if it only stands in for a cell that does not parse


def read_statements(path: Path) -> list[Statement]:
    try:
        if path.suffix.lower() == ".ipynb":
            return _read_notebook(path)
        source = decode_source(path.read_bytes())
    except (UnicodeDecodeError, SyntaxError):  # the second is about the first two lines' encoding
        raise ValueError(f"{path} cannot be decoded; save it as UTF-8") from None
    if "\0" in source:
        raise ValueError(f"{path} holds null bytes; save it as UTF-8")
    return _parse(source, str(path))


def _read_notebook(path: Path) -> list[Statement]:
    import nbformat  # slow to import

    text = path.read_text("utf-8-sig")
    try:
        cells = [(c.cell_type, c.source) for c in nbformat.reads(text, as_version=4).cells]
    except Exception as error:  # nbformat raises many kinds
        raise ValueError(f"{path} is not a notebook that can be read: {error}") from None
    statements = []
    for number, (cell_type, source) in enumerate(cells, start=1):
        if cell_type != "code" or _CELL_MAGIC.match(source):
            continue
        file = f"{path}, cell {number}"
        source = textwrap.dedent(re.sub(r"\r\n?", "\n", source))
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        try:
            statements += _parse(source, file)
        except SyntaxError as error:
            # An earlier definition of the same name must not be judged in its place.
            for name in _DEFINITION.findall(source) or [""]:
                node = ast.parse("def placeholder(): ...").body[0]
                node.name = name  # type: ignore[attr-defined]
                statements.append(Statement(file, node, error))
    return statements


def _parse(source: str, file: str) -> list[Statement]:
    """Only lines that Python refuses are taken for magics. Every line keeps its number."""
    lines = source.split("\n")
    while True:
        try:
            tree = ast.parse("\n".join(lines), file)
            # Some errors, such as a `return` outside a function, show only now.
            compile(tree, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            return [Statement(file, node) for node in tree.body]
        except SyntaxError as error:
            index = (error.lineno or 0) - 1
            if not 0 <= index < len(lines) or not _MAGIC.match(lines[index]):
                raise
            _remove_magic(lines, index)


def _remove_magic(lines: list[str], index: int) -> None:
    line = lines[index]
    if timed := _TIMED_LINE.match(line):
        lines[index] = timed[1] + timed[2]
        return
    lines[index] = line.removesuffix(line.lstrip()) + "pass"
    while line.endswith("\\") and index + 1 < len(lines):
        index += 1
        line, lines[index] = lines[index], ""
