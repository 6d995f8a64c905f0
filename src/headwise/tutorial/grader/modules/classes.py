"""Building an instance of a learner's class, from the names of its constructor's parameters."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from typing import Any

from headwise.tutorial.grader import names
from headwise.tutorial.grader.conventions import Fixed
from headwise.tutorial.grader.modules.instances import check_instance
from headwise.tutorial.grader.report import Report, unjudged
from headwise.tutorial.grader.submission import describe

_REPLACED_DEFAULTS = *names.SIZE_ROLES, "n_kv_heads", "dropout"
_WIDEST_DEFAULT = 1024  # a wider one would take long to build


class _NoValue(AttributeError):
    """An AttributeError, so that getattr(config, name, default) takes its default."""


class _Settings:
    """Small sizes and other values, by name. It can also stand in for a class's `config`."""

    def __init__(self, known: dict[str, int]) -> None:
        width = known.get("d_model", 32)
        heads = _head_count(width, known.get("n_heads"))
        self._by_role: dict[str | None, Any] = {
            "d_model": width,
            "n_heads": heads,
            "n_kv_heads": heads // 2 or 1,
            "d_k": width // heads,
            "d_v": width // heads,
            "length": 16,
            "batch": 3,
            "dropout": 0.1,
            "bias": True,
            "mask": True,
            "device": "cpu",
        }
        self._given: dict[str, Any] = {}  # by role

    def __getattr__(self, name: str) -> Any:
        role = None if name.startswith("_") else names.likely_role_of(name)
        if role is None or role not in self._by_role:
            raise _NoValue(f"check has no value for {name}")
        self._given[role] = self._by_role[role]
        return self._by_role[role]

    __getitem__ = __getattr__


def _head_count(width: int, known: int | None) -> int:
    if known and width % known == 0 and width > known:
        return known
    counts = [n for n in (4, 3, 2) if width % n == 0 and width > n]
    # With heads of size 4, `d_k ** 1 / 2` is the right scale by accident.
    return min(counts, key=lambda n: width // n == 4, default=1)


def check_class(cls: type, kind: str | None, library: str | None, fixed: Fixed) -> Report:
    """It is built in each way in turn, until an instance runs."""
    if not hasattr(cls, "forward") and not any("__call__" in vars(c) for c in cls.__mro__):
        raise TypeError(f"check takes a function or a module, but {cls.__name__} has no forward")
    not_built, not_run = [], []
    for recipe in _recipes(cls):
        try:
            instance = recipe.build()
        except (Exception, SystemExit) as error:
            problem = f"{error}." if isinstance(error, _NoValue) else f"It raised {describe(error)}"
            advice = (
                f"It could not be built. If it needs other arguments, pass an instance: "
                f"check({cls.__name__}(...)). For the command, assign one to a name in the file."
            )
            notes = *recipe.notes, advice
            not_built.append(unjudged(cls.__name__, "module", library or "torch", problem, *notes))
            continue
        report = check_instance(instance, kind, library, fixed, recipe.sizes)
        report = replace(report, notes=(*recipe.notes, *report.notes))
        if report.ok:
            return replace(report, unchecked=tuple(dict.fromkeys(report.unchecked + recipe.unused)))
        if report.ran:
            return report
        not_run.append(report)
    return [*not_run, *not_built][0]


class _Recipe:
    """One way to build a class. Its other attributes are filled in as far as `build` comes."""

    def __init__(self, cls: type, config_class: type | None, small: bool) -> None:
        self._cls, self._config_class, self._small = cls, config_class, small
        self.notes: tuple[str, ...] = ()
        self.unused: tuple[str, ...] = ()  # options whose defaults may switch some code off
        self.sizes: dict[str, int] = {}

    def build(self) -> Any:
        # Lecture code often reads its width from a global.
        settings = _Settings(names.sizes_among(_globals_of(self._cls)))
        config: Any = settings
        config_text, values = "...", _defaults(self._cls)
        if self._config_class:
            fields = self._arguments(self._config_class, settings, config)
            config = self._config_class(**fields)
            config_text = _call_text(self._config_class, fields, config_text)
            values |= dict(inspect.getmembers_static(config))
        arguments = self._arguments(self._cls, settings, config)
        if arguments:
            self.notes = (f"Called as {_call_text(self._cls, arguments, config_text)}.",)
        instance = self._cls(**arguments)
        self.sizes = names.sizes_among(values) | names.sizes_among(settings._given)
        return instance

    def _arguments(self, cls: type, settings: _Settings, config: Any) -> dict[str, Any]:
        arguments = {}
        for p in _parameters(cls):
            if _is_config(p):
                arguments[p.name] = config
            elif p.default is p.empty or (self._small and _is_replaceable(p)):
                arguments[p.name] = getattr(settings, p.name)
            elif names.is_unused_feature(p) and not p.name.endswith("bias"):
                self.unused += (p.name,)
        return arguments


def _recipes(cls: type) -> Iterator[_Recipe]:
    """With small sizes, and then with its defaults. Our own stand-in for a config comes last."""
    for config_class in *_config_classes(cls), None:
        classes = [cls, config_class] if config_class else [cls]
        parameters = [p for c in classes for p in _parameters(c)]
        has_own_scale = any(map(names.is_scale, parameters))  # which suits only its own sizes
        if not has_own_scale:
            yield _Recipe(cls, config_class, small=True)
        sizes = [p.default for p in parameters if _is_replaceable(p)]
        if has_own_scale or (sizes and max(sizes) <= _WIDEST_DEFAULT):
            yield _Recipe(cls, config_class, small=False)


def _is_replaceable(p: Parameter) -> bool:
    """A default gives way to ours only where the name leaves no doubt."""
    sized = names.role_of(p.name) in _REPLACED_DEFAULTS or p.name == "h"
    return sized and type(p.default) in (int, float)


def _defaults(cls: type) -> dict[str, Any]:
    return {p.name: p.default for p in _parameters(cls)}


def _globals_of(cls: type) -> dict[str, Any]:
    return getattr(cls.__init__, "__globals__", {})  # type: ignore[misc]


def _parameters(cls: type) -> list[Parameter]:
    with suppress(ValueError):  # a built-in class may not tell
        every = inspect.signature(cls).parameters.values()
        return [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return []


def _is_config(p: Parameter) -> bool:
    return p.default is p.empty and bool(names.CONFIG_PARAMETER.fullmatch(p.name))


def _config_classes(cls: type) -> Iterator[type]:
    """The class that its `config` is annotated with, or else those beside it that are named so."""
    parameter = next(filter(_is_config, _parameters(cls)), None)
    if parameter is None:
        return
    beside, annotation = _globals_of(cls), parameter.annotation
    if isinstance(annotation, str):
        annotation = beside.get(annotation.strip("'\""))
    found = [x for name, x in beside.items() if names.CONFIG_CLASS.fullmatch(name)]
    if isinstance(annotation, type) and annotation not in (Parameter.empty, dict, Any):
        found = [annotation]
    yield from (x for x in found if isinstance(x, type))


def _call_text(cls: type, arguments: dict[str, Any], config_text: str) -> str:
    texts = {
        name: config_text if names.CONFIG_PARAMETER.fullmatch(name) else repr(x)
        for name, x in arguments.items()
    }
    return f"{cls.__name__}({', '.join(f'{name}={text}' for name, text in texts.items())})"
