"""`headwise compare`: whether a text model is faster with headwise on this machine."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.table import Column, Table

from headwise.cli.console import flag, print_json, progress, stdout
from headwise.viewer.text import printable

_TEXT = "Attention lets each token read from the others."
_BATCH, _MOST_TOKENS, _NEW_TOKENS = 8, 128, 16


def compare(
    model: Annotated[
        str, typer.Argument(help="A name on the Hugging Face hub, or a folder.", show_default=False)
    ],
    text: Annotated[str, typer.Argument(help="A short text.", show_default=False)] = _TEXT,
    as_json: Annotated[bool, flag("--json", "Print JSON instead of the table.")] = False,
) -> None:
    """Time a text model without and with headwise, and compare its results."""
    if not text.strip():
        raise ValueError("the text is empty; give a few words, or leave it out")
    # This import comes first, since it names the extra if that is missing.
    from headwise.heads.models import pretrained

    # isort: split
    import torch

    from headwise.takeover import comparison

    loaded, reports = pretrained.load_model(model), {}
    if loaded.main_input_name != "input_ids":
        raise ValueError(
            f"{type(loaded).__name__} takes {loaded.main_input_name}, and this command only text; "
            "in Python, call headwise.compare(model, run) with your own input"
        )
    with torch.no_grad(), pretrained.errors_only():
        for work, run in _calls(loaded, pretrained.load_tokenizer(model), text).items():
            progress(f"Timing: {work}...")
            reports[work] = comparison.compare(loaded, run)
    if as_json:
        rows = [{"work": work, **dataclasses.asdict(report)} for work, report in reports.items()]
        for row in rows:
            row["difference"] = row["difference"] if math.isfinite(row["difference"]) else None
        return print_json({"model": model, "threads": torch.get_num_threads(), "rows": rows})
    numbers = "Without", "With", "Speedup", "Difference"
    table = Table("Work", *(Column(x, justify="right") for x in numbers), box=None, pad_edge=False)
    for work, report in reports.items():
        times = map(comparison.duration, (report.seconds_without, report.seconds_with))
        table.add_row(work, *times, f"{report.speedup:.2f}", f"{report.difference:.2g}")
    title = f"{printable(model)}, in float32, on {torch.get_num_threads()} CPU threads"
    first = "\n".join(["For one text:", *next(iter(reports.values()))._what_ran()])
    for part in title, "", table, "", first:
        stdout().print(part)


def _calls(model: Any, tokenizer: Any, text: str) -> dict[str, Callable[[Any], Any]]:
    """By their descriptions. The batch has the text from once to eight times over."""
    from headwise.heads.models import pretrained

    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    one = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    tokens = one.input_ids.shape[1]
    new_tokens = _NEW_TOKENS if model.can_generate() else 0
    pretrained.check_length(model, tokens + new_tokens)
    batch = tokenizer(
        [" ".join([text] * count) for count in range(1, _BATCH + 1)],
        padding=True,
        padding_side="right",
        truncation=True,
        max_length=min(max(_MOST_TOKENS, tokens), pretrained.positions(model) or math.inf),
        return_tensors="pt",
        return_token_type_ids=False,
    )

    def one_pass(inputs: Any) -> Callable[[Any], Any]:
        if model.config.is_encoder_decoder:
            inputs = {**inputs, "decoder_input_ids": inputs.input_ids[:, :1]}
        return lambda model: model(**inputs)[0]

    def generate(model: Any) -> Any:
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        outputs = {"output_logits": True, "return_dict_in_generate": True}
        return model.generate(**one, **lengths, **outputs, do_sample=False, num_beams=1).logits

    calls = {
        f"one text of {tokens:,} tokens": one_pass(one),
        f"{_BATCH} texts of up to {batch.input_ids.shape[1]:,} tokens": one_pass(batch),
    }
    return calls | ({f"generating {new_tokens} tokens": generate} if new_tokens else {})
