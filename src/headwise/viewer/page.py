"""One offline page from plain data, and the real .html, .css and .js files beside this one."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

# JavaScript has a typed array for each of these.
_PACKED_DTYPES = "float32", "float64", "int8", "int16", "int32", "uint8", "uint16", "uint32"


def render(
    title: str, folder: str, scripts: Sequence[str], data: Any, *, live: bool = False
) -> str:
    """A page that makes no request.

    Args:
        folder: The page's own, in this package. It holds body.html, style.css and the scripts.
        scripts: Their names, in order. They follow common.js, and share one strict scope.
        data: What `pageData()` gives the scripts. NumPy arrays may be anywhere in it.
        live: Let the scripts fetch from the server that sent the page, and from no other.
    """
    sources = [_read("common.js"), *(_read(f"{folder}/{name}.js") for name in scripts)]
    script = "\n".join(['"use strict";', *sources])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = [
        "default-src 'none'",
        f"script-src 'sha256-{digest}'",
        "style-src 'unsafe-inline'",
        "img-src data: blob:",
        "base-uri 'none'",
        "form-action 'none'",
        *(["connect-src 'self'"] if live else []),
    ]
    return Template(_read("page.html")).substitute(
        title=html.escape(title),
        policy="; ".join(policy),
        style=_read("theme.css") + _read(f"{folder}/style.css"),
        body=_read(f"{folder}/body.html"),
        data=to_json(data),
        script=script,
    )


def to_json(data: Any) -> str:
    """JSON that is safe inside a <script>. `parseData` in common.js reads it, arrays included."""
    text = json.dumps(data, default=_pack, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c")


def in_notebook(page: str, title: str, height: int = 720) -> str:
    """The page in a sandboxed frame, for `_repr_html_`: isolated from the notebook."""
    frame = (
        f'<iframe title="{html.escape(title)}" sandbox="allow-scripts allow-downloads" '
        f'style="width:100%;height:{height}px;border:0" srcdoc="{html.escape(page)}"></iframe>'
    )
    # In ASCII, since the script runs only if it arrives exactly as its digest was taken.
    return frame.encode("ascii", "xmlcharrefreplace").decode()


def _pack(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"page data must be JSON types or NumPy arrays, got {type(value).__name__}")
    name = value.dtype.name
    if name not in _PACKED_DTYPES:
        name = {"b": "uint8", "i": "int32", "u": "uint32", "f": "float32"}[value.dtype.kind]
    raw = value.astype(np.dtype(name).newbyteorder("<"), copy=False).tobytes()
    return {"$array": name, "shape": value.shape, "base64": base64.b64encode(raw).decode()}


def _read(name: str) -> str:
    return files("headwise.viewer").joinpath(name).read_text(encoding="utf-8")
