"""`headwise survey`: what every head of a model does on a text or an image."""

import re
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import headwise
from headwise.cli import console
from headwise.cli.console import flag, option
from headwise.cli.survey import tables
from headwise.core.files import write_atomically
from headwise.heads.recording import table
from headwise.viewer.text import plain_numbers

MAX_CHARACTERS = 8_000_000  # about two million tokens


def survey(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.", show_default=False)],
    text: Annotated[
        str | None, typer.Argument(help="The input. By default, repeated random tokens.")
    ] = None,
    file: Annotated[Path | None, option("PATH", "Read the text from a UTF-8 file.")] = None,
    image: Annotated[Path | None, option("PATH", "The input of an image model.")] = None,
    answer: Annotated[
        str | None, option("TEXT", "Append an answer, and rank the passages that it looked at.")
    ] = None,
    layers: Annotated[
        str | None, option("LIST", "Only these layers, such as 0,4-7 or cross.")
    ] = None,
    ablate: Annotated[
        bool, flag("--ablate", "Rank heads by the loss change when ablated.")
    ] = False,
    mode: Annotated[
        str | None, option("zero|mean", "The kind of ablation. By default, zero.")
    ] = None,
    target: Annotated[
        str | None, option("WORD", "Rank heads by their effect on this token or label.")
    ] = None,
    versus: Annotated[
        str | None, option("WORD", "Measure the target's logit against this one's.")
    ] = None,
    contrast: Annotated[
        str | None,
        option(
            "TEXT", "Patch heads from this text, not with zeros. A path with --file or --image."
        ),
    ] = None,
    method: Annotated[
        str | None,
        option(
            "gradient|patch", "First-order, the default with --contrast; or exact, one pass a head."
        ),
    ] = None,
    sort: Annotated[str | None, option("SCORE", "Sort by a score, such as induction.")] = None,
    top: Annotated[int | None, option("N", "List only the first N rows.", min=1)] = None,
    as_json: Annotated[bool, flag("--json", "Print JSON instead of the table.")] = False,
    csv: Annotated[Path | None, option("PATH", "Write the heads, or the passages.")] = None,
    html: Annotated[Path | None, option("PATH", "Write the explorer, an offline page.")] = None,
    serve: Annotated[
        bool, flag("--serve", "Serve the explorer on 127.0.0.1, exact at any length.")
    ] = False,
    port: Annotated[
        int | None, option("N", "The port for --serve. By default, a free one.", min=0, max=65535)
    ] = None,
) -> None:
    """See what every head of a model does, at any length."""
    if as_json and text is not None and re.fullmatch(r"\S+\.json", text):
        raise ValueError(f"--json prints to standard output; to save it, use: --json > {text}")
    text = _text(text, file, image, answer)
    if mode not in (None, "zero", "mean"):
        raise ValueError(f"--mode must be zero or mean, got {mode!r}")
    if mode is not None and not ablate:
        raise ValueError("--mode requires --ablate")
    if port is not None and not serve:
        raise ValueError("--port requires --serve")
    words = _target_words(target, versus, contrast, method)
    if words and (ablate or answer is not None):
        raise ValueError("--target cannot be combined with --ablate or --answer; run them apart")
    if words and text is None and image is None:
        raise ValueError("--target requires a text, --file or --image")
    contrast_path = Path(contrast) if contrast is not None and (file or image) else None
    if contrast_path:
        contrast = _text(None, file and contrast_path, image and contrast_path, None)
    _check_words("the contrast", contrast)
    effect = "loss_change" if ablate else "effect" if words else None
    order = _order(sort, effect)
    _check_outputs([path for path in (csv, html) if path], [file or image, contrast_path])
    chosen = None if layers is None else _layer_list(layers)

    # This import comes first, since it names the extra if that is missing.
    from headwise.heads.models import pretrained

    # isort: split
    from headwise.cli.survey import importance, passages, spreadsheet, targets
    from headwise.heads.models import prompts
    from headwise.heads.recording import head_rows

    with ExitStack() as stack:
        if serve:
            from headwise.heads import server

            listener = stack.enter_context(server.listen(port or 0))
        console.progress(f"Loading {model}")
        network = pretrained.load_model(model)
        prompt, tokenizer = _prompt(network, model, text, image, answer)
        loss_inputs = importance.loss_inputs(network, tokenizer, prompt) if ablate else None
        if words:
            other = None
            if contrast is not None or contrast_path:
                other, _ = _prompt(network, model, contrast, image and contrast_path, None)
            metric = targets.Target(network, tokenizer, prompt, other, words)

        console.progress(f"Surveying {prompt.about}")
        options = prompts.supported_options(network, use_cache=False, logits_to_keep=1)
        with (
            passages.observing(network, chosen, prompt.answer) if answer else nullcontext() as seen
        ):
            found = headwise.survey(
                network, layers=chosen, tokenizer=tokenizer, **prompt.inputs, **options
            )
        heads = head_rows.of_layers(found.layers)
        report: dict[str, Any] = {"model": model, "input": prompt.about}
        indices = [layer.index for layer in found.layers]
        if loss_inputs is not None:
            loss, found._effects = importance.loss_changes(
                network, loss_inputs, indices, mode or "zero"
            )
            report["loss"] = plain_numbers(loss)
        elif words:
            report["metric"], found._effects = metric.measure(indices, method)
        if effect and found._effects:
            head_rows.add_effects(heads, found._effects, effect)
        if order:
            heads = head_rows.sorted_descending(heads, order)
        report |= {"labelled": head_rows.labelled(heads), "heads": heads[:top]}
        if seen is not None:
            report["passages"] = passages.rank(network, seen, prompt.answer)[:top]

        if csv is not None:
            write_atomically(csv, spreadsheet.to_csv(report.get("passages", report["heads"])))
            console.progress(f"Wrote {csv}")
        if html is not None:
            found.save_html(html)
            console.progress(f"Wrote {html}; open it in a browser.")
        console.print_json(report) if as_json else tables.show(report)
        if serve:
            print(end="", flush=True)
            with suppress(KeyboardInterrupt):
                server.serve(
                    found, listener, lambda url: console.progress(f"Open {url} (Ctrl-C stops)")
                )


def _target_words(
    target: str | None, versus: str | None, contrast: str | None, method: str | None
) -> list[str]:
    """The target, and perhaps what it is measured against."""
    for name, given in ("--versus", versus), ("--contrast", contrast), ("--method", method):
        if given is not None and target is None:
            raise ValueError(f"{name} requires --target, the token or label of interest")
    if method not in (None, "gradient", "patch"):
        raise ValueError(f"--method must be gradient or patch, got {method!r}")
    words = [word for word in (target, versus) if word is not None]
    for name, word in zip(("--target", "--versus"), words, strict=False):
        if not word.isspace():  # a space or a line break may be the token
            _check_words(name, word)
    return words


def _order(sort: str | None, effect: str | None) -> str | None:
    """The field to sort by, which is given by its name or by its heading in the table."""
    if sort is None or (effect and sort in (effect, table.EFFECTS[effect])):
        return effect
    for name, (heading, _) in table.COLUMNS.items():
        if sort.replace("-", "_") in (name, heading):
            return name
    names = ", ".join(table.COLUMNS)
    raise ValueError(
        f"--sort must be one of {names}, loss with --ablate, or effect with --target; got {sort!r}"
    )


def _prompt(
    network: Any, name: str, text: str | None, image: Path | None, answer: str | None
) -> tuple[Any, Any]:
    """The model's input, and its tokenizer if it has one."""
    from headwise.cli.survey import images
    from headwise.heads.models import pretrained, prompts

    if image is not None:
        tokenizer = _tokenizer(name) if network.can_generate() else None
        return images.from_image(network, name, image), tokenizer
    prompts.check_takes(network, "input_ids")
    if text is not None:
        tokenizer = pretrained.load_tokenizer(name)
        return prompts.from_text(network, tokenizer, text, answer), tokenizer
    return prompts.repeated_tokens(network), _tokenizer(name)


def _tokenizer(name: str) -> Any:
    """None if the model has none: random tokens can be shown by their ids."""
    from headwise.heads.models import pretrained

    with suppress(ValueError):
        return pretrained.load_tokenizer(name)
    return None


def _text(
    text: str | None, file: Path | None, image: Path | None, answer: str | None
) -> str | None:
    if sum(given is not None for given in (text, file, image)) > 1:
        raise ValueError("pass only one of: a text, --file or --image")
    if image is not None:
        image.open("rb").close()  # fail before the model is loaded
    if file is not None:
        text = _read(file)
    elif text is not None and re.fullmatch(r"\S{1,200}\.\w{1,5}", text) and Path(text).is_file():
        console.progress(f"Taking {text!r} as the text. To read that file, use --file or --image.")
    _check_words(file or "the text", text)
    _check_words("the answer", answer)
    if answer is not None and text is None:
        raise ValueError("--answer requires a text or --file")
    return text


def _check_words(what: object, words: str | None) -> None:
    if words is not None and not words.strip():
        raise ValueError(f"{what} is empty")
    if words is not None and re.search("[\ud800-\udfff]", words):
        raise ValueError(f"{what} is not valid UTF-8; check the terminal's encoding")


def _read(file: Path) -> str:
    refusal = f"{file} is binary or in another encoding; save it as UTF-8 text, or use --image"
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(refusal) from None
    if "\0" in text:
        raise ValueError(refusal)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{file} is over the limit of {MAX_CHARACTERS:,} characters")
    return text


def _check_outputs(paths: list[Path], sources: list[Path | None]) -> None:
    """A survey can take minutes, so a path that cannot be written is refused before it."""
    taken = [source.resolve() for source in sources if source]
    for path in paths:
        if path.is_dir():
            raise ValueError(f"{path} is a directory; expected a file name")
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: directory {path.parent} does not exist")
        if path.resolve() in taken:
            raise ValueError(f"{path} is given twice; each input and output needs its own file")
        taken.append(path.resolve())


def _layer_list(given: str) -> list[int | str]:
    chosen: list[int | str] = []
    for item in map(str.strip, given.split(",")):
        if span := re.fullmatch(r"(\d{1,4})-(\d{1,4})", item):
            first, last = sorted(map(int, span.groups()))
            chosen += range(first, last + 1)
        else:
            chosen.append(int(item) if re.fullmatch(r"-?\d+", item) else item)
    return chosen
