"""torch's hooks round a module's `forward`, of which a copy or a pickle of the model has none."""

import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from headwise.core import torch_internals, tracing
from headwise.takeover import holds


def before(
    module: Module, note: Callable[[Module, dict[str, Any]], None]
) -> AbstractContextManager[None]:
    """Within the block, `note` gets the module and its arguments by name, at each call."""
    names = list(inspect.signature(module.forward).parameters)

    def hook(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        if kwargs is not None:  # torch omits them while another thread adds or removes the hook
            # Not zip: torch 2.9's Dynamo treats strict=False as True.
            note(module, {name: args[i] for i, name in enumerate(names[: len(args)])} | kwargs)

    return _registered(module, partial(module.register_forward_pre_hook, hook, with_kwargs=True))


def after(module: Module, hook: Callable[[Module, Any, Any], None]) -> AbstractContextManager[None]:
    """Within the block, `hook` gets the module, its positional arguments and its output."""
    return _registered(module, partial(module.register_forward_hook, hook))


def this_thread() -> int:
    """For what a hook notes about a pass. Dynamo cannot trace the call that tells."""
    return 0 if tracing.is_dynamo_tracing() else threading.get_ident()


class _Omitting:
    """A table of hooks has this as its `__reduce_ex__`, which `deepcopy` and `pickle` call."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self.table, self.ids = table, set[int]()

    def __call__(self, _protocol: int) -> tuple[Any, ...]:
        with holds.lock:
            kept = [(key, x) for key, x in self.table.items() if key not in self.ids]
        return OrderedDict, (), None, None, iter(kept)


@contextmanager
def _registered(module: Module, register: Callable[[], RemovableHandle]) -> Iterator[None]:
    tables = torch_internals.forward_hook_tables(module)
    with holds.lock:
        handle = register()
        for table in tables:
            vars(table).setdefault("__reduce_ex__", _Omitting(table)).ids.add(handle.id)
    try:
        yield
    finally:
        with holds.lock:
            handle.remove()
            for table in tables:
                omitted = vars(table)["__reduce_ex__"].ids
                omitted.remove(handle.id)
                if not omitted:
                    del vars(table)["__reduce_ex__"]
