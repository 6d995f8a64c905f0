"""An edit that the model's passes never reach is an error, since it would look like no effect."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from headwise import hooks
from headwise.heads.models import forward_hooks
from headwise.heads.models.forward_hooks import this_thread
from headwise.heads.models.inputs import is_from_transformers
from headwise.heads.models.selection import AttentionModules


@contextmanager
def required(found: AttentionModules, chosen: list[int], *, of_each: bool) -> Iterator[None]:
    """If the model runs in the block, each chosen layer must attend, or else at least one."""
    indices = {found.modules[index]: index for index in chosen}
    # `generate` calls an encoder by itself, and so may the user.
    models = {found.model, *filter(is_from_transformers, found.model.modules())}
    running: set[tuple[int, int]] = set()  # by thread and module
    finished: set[int] = set()  # of the calls that also began inside the block
    attended: set[int] = set()

    def enter(module: Any, _: Any) -> None:
        running.add((this_thread(), id(module)))

    def leave(module: Any, *_: Any) -> None:
        if (this_thread(), id(module)) in running:
            running.discard((this_thread(), id(module)))
            finished.add(id(module))

    def attend(attention: Any, module: Any, *args: Any, **options: Any) -> Any:
        attended.add(indices[module])
        return attention(*args, **options)

    with ExitStack() as stack:
        for module in models.union(indices):
            stack.enter_context(forward_hooks.before(module, enter))
            stack.enter_context(forward_hooks.after(module, leave))
        stack.enter_context(hooks.register(indices, attend, all_threads=True))
        yield
    if attended and not of_each:
        return
    model_ran = not running and any(id(model) in finished for model in models)
    for index in sorted(set(chosen) - attended):
        layer = f"layer {index}, {found.names[index]!r},"
        if id(found.modules[index]) in finished:
            raise ValueError(
                f"{layer} ran without an attention call that headwise can see, so its heads were "
                "not changed; it may compute attention by itself"
            )
        if model_ran:
            raise ValueError(
                f"the model ran, but {layer} never did, so its heads were not changed. Inputs such "
                "as encoder_outputs= skip layers; compute them inside the block, or leave it out"
            )
