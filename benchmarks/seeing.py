"""Time and memory of `survey`, its explorer, `attribute`, `observe` and `summarize`."""

import shutil
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import headwise
from benchmarks import processes, timing
from benchmarks.jobs import Record
from headwise.heads.models import pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP_TOKENS = 256
HEAD_SIZE = 64
NEW_TOKENS = 64
SEGMENTS = 16


@torch.no_grad()
def survey_time(tokens: int = 8000, pairs: int = 3) -> Record:
    """Against a plain pass with PyTorch's attention. Both keep every logit and the cache."""
    model, ids = pretrained.load_model(MODEL), _token_ids(tokens)

    def surveyed(ids: torch.Tensor) -> torch.Tensor:
        return headwise.survey(model, input_ids=ids).output.logits

    def plain(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids).logits

    timing.check_agreement(surveyed(ids[:, :WARM_UP_TOKENS]), plain(ids[:, :WARM_UP_TOKENS]))
    times = timing.alternate(partial(surveyed, ids), partial(plain, ids), pairs)
    return {
        "inputs": f"survey of SmolLM2-135M on {tokens:,} tokens",
        "value": 1 / times["ratio"],
        "unit": "times a forward pass with SDPA",
        "survey_seconds": times["our_seconds"],
        "plain_seconds": times["their_seconds"],
        "pairs": pairs,
    }


def survey_memory(tokens: int = 8000) -> Record:
    """The peak of a whole fresh process: libraries, model, logits, cache and survey."""
    peak = processes.result(processes.start(_survey_peak, tokens, torch.get_num_threads()))
    return {
        "inputs": f"Peak memory, survey of SmolLM2-135M on {tokens:,} tokens",
        "value": peak / 2**30,
        "unit": "GiB",
    }


def attribution_time(tokens: int = 1000, pairs: int = 3) -> Record:
    """Every head's first-order effect, with a source, against a plain pass with SDPA.

    Both keep only the last token's logits, so the layers take nearly all of the time.
    """
    model, ids = pretrained.load_model(MODEL), _token_ids(tokens)
    inputs = {"input_ids": ids, "logits_to_keep": 1, "use_cache": False}
    source = inputs | {"input_ids": ids.flip(1)}
    ours = partial(headwise.attribute, model, lambda out: out.logits[0, -1, 0], inputs, source)
    plain = torch.no_grad()(partial(model, **inputs))
    ours(), plain()
    times = timing.alternate(ours, plain, pairs)
    return {
        "inputs": f"Gradient attribution of all heads of SmolLM2-135M on {tokens:,} tokens",
        "value": 1 / times["ratio"],
        "unit": "times a forward pass with SDPA",
        "attribute_seconds": times["our_seconds"],
        "plain_seconds": times["their_seconds"],
        "pairs": pairs,
    }


@torch.no_grad()
def observe_time(layers: list[int] | None, tokens: int = 1000, pairs: int = 3) -> Record:
    """`generate` inside `observe`, with every query kept, against `generate` alone.

    With every layer observed, that runs on SDPA. With some, it is accelerated too.
    """
    observed, plain = (pretrained.load_model(MODEL) for _ in range(2))
    headwise.accelerate(observed)
    if layers is not None:
        headwise.accelerate(plain)
    ids = _token_ids(tokens)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def generate(model: Any) -> torch.Tensor:
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    def ours() -> list[torch.Tensor]:
        with headwise.observe(observed, _segments(tokens), layers=layers) as seen:
            generate(observed)
        return list(seen.values())

    ours(), generate(plain)
    times = timing.alternate(ours, partial(generate, plain), pairs)
    which = "every head" if layers is None else f"{len(layers)} layers"
    return {
        "inputs": f"Observing {which} of SmolLM2-135M, {tokens:,} tokens and {NEW_TOKENS} new",
        "value": 1 / times["ratio"],
        "unit": f"times generate {'with SDPA' if layers is None else 'when accelerated'}",
        "observe_seconds": times["our_seconds"],
        "plain_seconds": times["their_seconds"],
        "pairs": pairs,
    }


def observe_memory(tokens: int = 40_000) -> Record:
    """Growth of resident memory while one small Llama layer generates, edited and observed."""
    threads = torch.get_num_threads()
    process = processes.start(_observe_peak, tokens, threads, **processes.EXACT_MEMORY)
    return {
        "inputs": f"Peak memory, generate under edit and observe, two heads on {tokens:,} tokens",
        "value": processes.result(process) / 2**20,
        "unit": "MiB",
        "dense_mebibytes": 2 * 4 * tokens**2 / 2**20,
    }


def explorer_opening(tokens: int = 8000, runs: int = 3) -> Record:
    """From asking Chromium for the saved file until it has drawn the page."""
    from playwright.sync_api import sync_playwright

    model = pretrained.load_model(MODEL)
    found = headwise.survey(model, input_ids=_token_ids(tokens), logits_to_keep=1, use_cache=False)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "explorer.html")
        found.save_html(path)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        seconds = [_seconds_to_open(browser, path) for _ in range(runs)]
        return {
            "inputs": f"Opening the explorer of SmolLM2-135M on {tokens:,} tokens",
            "value": statistics.median(seconds),
            "unit": "s",
            "megabytes": path.stat().st_size / 1e6,
        }


def summarize_memory(tokens: int = 80_000) -> Record:
    """Growth of resident memory for one causal head with every statistic. Try 8,000 too."""
    threads = torch.get_num_threads()
    process = processes.start(_summarize_peak, tokens, threads, **processes.EXACT_MEMORY)
    return {
        "inputs": f"Peak memory, summarize of one causal head on {tokens:,} tokens",
        "value": processes.result(process) / 2**20,
        "unit": "MiB",
        "dense_mebibytes": 4 * tokens**2 / 2**20,
    }


def _survey_peak(tokens: int, threads: int) -> int:
    timing.use_threads(threads)
    headwise.survey(pretrained.load_model(MODEL), input_ids=_token_ids(tokens))
    return processes._status_bytes("VmHWM")


def _summarize_peak(tokens: int, threads: int) -> int:
    def prepared(n: int) -> Any:
        q, k = torch.randn(2, n, HEAD_SIZE, generator=torch.Generator().manual_seed(0))
        previous = torch.arange(n)[:, None] - 1
        every = {"top_k": 8, "grid": (64, 64), "targets": previous}
        return partial(headwise.summarize, q, k, mask=headwise.masks.causal(), **every)

    timing.use_threads(threads)
    prepared(512)()  # loading the kernels and starting the threads are not counted
    return processes.peak_growth(prepared(tokens))


@torch.no_grad()
def _observe_peak(tokens: int, threads: int) -> int:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 256}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()

    def run(n: int) -> None:
        ids, per_key = _token_ids(n) % 256, torch.zeros(n + 2)
        with (
            headwise.edit(model, score_mod=lambda score, b, h, i, j: score + per_key[j]),
            headwise.observe(model, _segments(n)),
        ):
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)

    timing.use_threads(threads)
    run(512)  # loading the kernels and starting the threads are not counted
    return processes.peak_growth(partial(run, tokens))


def _segments(tokens: int) -> torch.Tensor:
    return torch.arange(tokens) * SEGMENTS // tokens


def _seconds_to_open(browser: Any, path: Path) -> float:
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]", state="attached")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - start


def _token_ids(tokens: int) -> torch.Tensor:
    return torch.randint(1000, 20000, (1, tokens), generator=torch.Generator().manual_seed(0))
