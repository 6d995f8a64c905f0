"""Implementations in the styles that courses and books teach. Each is right, and lists bugs."""

import inspect
import re
import sys
from typing import Any, NamedTuple


class Bug(NamedTuple):
    """An edit of the source, and its name. None where `check` has no name for it."""

    old: str
    new: str
    mistake: str | None
    mask: str | None = None  # to pass, if the edit gives right code under another convention


class Style(NamedTuple):
    code: Any
    bugs: tuple[Bug, ...]
    conventions: dict[str, str]
    parts: tuple[Any, ...]  # helpers, in which a bug may be too
    arguments: tuple | None  # for a class that is checked as an instance

    def build(self, bug=None):
        code = self.code
        if bug:
            whole = "\n".join(_source(x) for x in (*self.parts, code))
            assert bug.old in whole, bug
            names = dict(vars(sys.modules[code.__module__]))
            exec(whole.replace(bug.old, bug.new), names)
            code = names[code.__name__]
        return code if self.arguments is None else code(*self.arguments)


STYLES = []


def style(*bugs, parts=(), arguments=None, **conventions):
    def register(code):
        STYLES.append(Style(code, tuple(Bug(*b) for b in bugs), conventions, parts, arguments))
        return code

    return register


def _source(code):
    source = inspect.getsource(code)
    return source[re.search("^(def|class) ", source, re.M).start() :]
