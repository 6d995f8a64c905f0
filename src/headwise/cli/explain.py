"""`headwise explain`: multi-head attention computed step by step."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from headwise.cli import console
from headwise.cli.console import flag, option
from headwise.core.files import write_atomically
from headwise.core.sizes import MAX_TOKENS
from headwise.tutorial import page_data
from headwise.tutorial.render import query_path, questions, walkthrough
from headwise.tutorial.render.screen import Screen
from headwise.tutorial.steps import untrained
from headwise.tutorial.steps.layer_inputs import Setting
from headwise.tutorial.trace import Trace

DEFAULT_TOKENS = 5


def _size(meaning: str, least: int = 1) -> Any:
    def within_bounds(value: int | None) -> int | None:
        if value is not None and not least <= value <= MAX_TOKENS:
            raise typer.BadParameter(f"must be between {least} and {MAX_TOKENS:,}")
        return value

    return option("N", meaning, callback=within_bounds)


def explain(
    ctx: typer.Context,
    text: Annotated[
        str | None, typer.Argument(help=f'The input. By default "{untrained.TEXT}".')
    ] = None,
    ids: Annotated[str | None, option("IDS", "Token ids in place of a text, such as 2,54.")] = None,
    tokens: Annotated[int | None, _size("Random input of this many tokens.")] = None,
    batch: Annotated[int | None, _size("Random input with this many batch entries.")] = None,
    context: Annotated[str | None, option("TEXT", "Take keys and values from this text.")] = None,
    pad_to: Annotated[int | None, _size("Pad the input to this length.")] = None,
    causal: Annotated[bool, flag("--causal", "Hide later tokens.")] = False,
    d_model: Annotated[int | None, _size("The input's width. By default 6.")] = None,
    heads: Annotated[int | None, _size("The number of heads. By default 2.")] = None,
    d_head: Annotated[int | None, _size("d_k. By default d_model / heads.")] = None,
    d_value: Annotated[int | None, _size("d_v. By default d_k.")] = None,
    d_out: Annotated[int | None, _size("The output's width. By default d_model.")] = None,
    kv_heads: Annotated[int | None, _size("KV heads, for GQA. By default --heads.")] = None,
    seed: Annotated[int | None, _size("Draw other untrained weights.", least=0)] = None,
    model: Annotated[str | None, option("NAME", "A pretrained model, or its folder.")] = None,
    layer: Annotated[str | None, option("N", "The model's layer, by index or name.")] = None,
    why: Annotated[str | None, option("TOPIC", "Answer a common question; try: list.")] = None,
    follow: Annotated[str | None, option("TOKEN", "Follow one query: a word, or @3.")] = None,
    head: Annotated[int | None, option("H", "The head to follow or show, from 0.")] = None,
    html: Annotated[Path | None, option("FILE", "Write an offline page instead.")] = None,
    as_json: Annotated[bool, flag("--json", "Print every number as JSON.")] = False,
) -> None:
    """Compute multi-head attention on a text, step by step."""
    out = console.stdout()
    if why == "list":
        _refuse_all_but(ctx, "why", "as_json")
        listing = questions.listing(out.width)
        console.print_json({"topics": listing.facts}) if as_json else _show(listing)
        return
    if why is not None:
        questions.choose(why)  # a wrong topic is refused before a model is loaded

    if head is not None and follow is None and (why is not None or html is not None or as_json):
        view = "--why" if why is not None else "--json" if as_json else "--html"
        raise ValueError(f"--head has no effect on {view}; leave it out, or add --follow")

    given = _input(text, ids, tokens, batch)
    sizes = {"d_model": d_model, "d_head": d_head, "d_value": d_value, "d_out": d_out}
    if model is None:
        if layer is not None:
            raise ValueError("--layer requires --model")
        sizes |= {"n_heads": heads, "n_kv_heads": kv_heads}
        setting = untrained.setting(given, sizes, context, pad_to, causal, seed or 0)
    else:
        sizes |= {"heads": heads, "kv_heads": kv_heads, "tokens": tokens, "batch": batch}
        for name, value in (sizes | {"seed": seed, "causal": causal or None}).items():
            if value is not None:
                raise ValueError(f"--{name.replace('_', '-')} cannot be used with --model")
        assert not isinstance(given, tuple)
        setting = _pretrained(model, layer, given, context, pad_to)

    trace = Trace(setting)
    record = trace._record
    if head is not None:
        record.check_head(head)
    screens = {}
    if why is not None:
        screens["why"] = questions.answer(record, why, out.width)
    if follow is not None:
        screens["follow"] = query_path.follow(record, follow, head or 0, out.width)
    if html is not None:
        write_atomically(html, page_data.draw(record, why, follow, head or 0))
        console.progress(f"Wrote {html}; open it in a browser.")
    if as_json:
        console.print_json(trace.to_dict() | {name: s.facts for name, s in screens.items()})
    elif screens:
        _show(*screens.values())
    elif html is None:
        _show(walkthrough.narrate(record, out.width, head, cli=True))


def _refuse_all_but(ctx: typer.Context, *used: str) -> None:
    for parameter in ctx.command.params:
        value = ctx.params[str(parameter.name)]
        if parameter.name not in used and value is not None and value is not False:
            given = "a text" if parameter.name == "text" else parameter.opts[0]
            raise ValueError(f"--why list only lists the topics, so it cannot be used with {given}")


def _show(*screens: Screen) -> None:
    for index, screen in enumerate(screens):
        console.stdout().print("\n" * bool(index), screen.text(), sep="", soft_wrap=True)


def _input(
    text: str | None, ids: str | None, tokens: int | None, batch: int | None
) -> str | list[int] | tuple[int, ...]:
    random = tokens is not None or batch is not None
    if (text is not None) + (ids is not None) + random > 1:
        raise ValueError("pass only one of: a text, --ids (as in --ids 2,54), or --tokens/--batch")
    if random:
        return (*([batch] if batch else []), tokens or DEFAULT_TOKENS)
    if ids is None:
        return untrained.TEXT if text is None else text
    numbers = re.findall(r"[^\s,\[\]]+", ids)
    if not numbers or not all(re.fullmatch(r"[0-9]{1,15}", number) for number in numbers):
        raise ValueError(f"--ids must be non-negative integers of at most 15 digits, got {ids!r}")
    return list(map(int, numbers))


def _pretrained(
    name: str, layer: str | None, given: str | list[int], context: str | None, pad_to: int | None
) -> Setting:
    for what, words in ("the text", given), ("the context", context):
        if isinstance(words, str):
            untrained.words_of(what, words)
    from headwise.tutorial.steps import from_model  # needs the models extra

    console.progress(f"Loading {name}")
    return from_model.setting(name, layer, given, context, pad_to)
