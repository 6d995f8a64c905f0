"""The public interface as plain data: signatures, `__all__`, flags and JSON keys."""

import inspect
import json
import pkgutil
from importlib import import_module

import typer
from heads import tiny
from typer.testing import CliRunner

import headwise
from headwise.cli import app

MODULES = [
    "headwise",
    "headwise.compat",
    "headwise.compat.flash_attn",
    "headwise.compat.flash_attn.bert_padding",
    "headwise.compat.flash_attn.flash_attn_interface",
    "headwise.compat.transformers",
    "headwise.distributed",
    "headwise.masks",
    "headwise.nn",
]
NEEDING_AN_EXTRA = ["headwise:ablate", "headwise:accelerate", "headwise:survey"]
METHODS = [
    "headwise:KVCache.append",
    "headwise:KVCache.crop",
    "headwise:KVCache.reorder",
    "headwise:Projections.from_linear",
    "headwise:Projections.random",
    "headwise.compat:MultiheadAttention.forward",
    "headwise.masks:Mask.to_array",
    "headwise.nn:MultiHeadAttention.forward",
]
WRONG_SPLIT = "def split(x, n_heads):\n    return x.reshape(len(x), n_heads, x.shape[1], -1)\n"


def exported_names():
    return {name: sorted(import_module(name).__all__) for name in MODULES}


def signatures(examples):
    """Of every public callable, and of the methods of the objects that they return."""
    names = [f"{module}:{name}" for module, names in exported_names().items() for name in names]
    found = {name: pkgutil.resolve_name(name) for name in names + NEEDING_AN_EXTRA + METHODS}
    survey, trace = examples["survey"], examples["trace"]
    for owner, methods in [
        (survey, ["save_html"]),
        (survey.layers[0], ["weights"]),
        (trace, ["follow", "save_html", "to_dict", "why"]),
        (examples["report"], ["to_dict"]),
    ]:
        found |= {f"{type(owner).__name__}.{name}": getattr(owner, name) for name in methods}
    return {
        name: [_parameter(p) for p in inspect.signature(x).parameters.values()]
        for name, x in found.items()
        if callable(x) and x is not headwise.ShapeError
    }


def _parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    return " ".join(filter(None, [parameter.name, parameter.kind.name, default]))


def flags():
    main = typer.main.get_command(app)
    return {
        name: sorted(flag for parameter in command.params for flag in parameter.opts)
        for name, command in {"headwise": main, **main.commands}.items()
    }


def json_keys(folder):
    """The paths of the keys that each command prints. It writes its inputs to `folder`."""
    tiny.build("gpt2").save_pretrained(folder / "gpt2")
    tiny.tokenizer().save_pretrained(folder / "gpt2")
    (folder / "mine.py").write_text(WRONG_SPLIT)
    model = str(folder / "gpt2")
    commands = {
        "check": ["check", f"{folder / 'mine.py'}:split"],
        "doctor": ["doctor"],
        "explain": ["explain", "--why", "all", "--follow", "cat"],
        "explain --model": ["explain", "a cat", "--model", model],
        "explain --why list": ["explain", "--why", "list"],
        "survey": ["survey", model, "A cat sat. It purred.", "--answer", "cat", "--ablate"],
    }
    return {
        name: sorted(set(_paths(json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout))))
        for name, words in commands.items()
    }


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, prefix)
    elif isinstance(value, dict) and prefix not in ("labelled.", "versions."):  # their keys vary
        for key, item in value.items():
            yield prefix + key
            yield from _paths(item, f"{prefix}{key}.")
