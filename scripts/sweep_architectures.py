"""Compare every transformers architecture with its eager backend, and write the table of results.

    python scripts/sweep_architectures.py              # all; rewrites docs/architectures.md
    python scripts/sweep_architectures.py llama t5     # only these, and their rows

Each runs in a forked child, one at a time, under limits on memory and time. It downloads nothing.
The exit status is 1 if any architecture is wrong.
"""

import argparse
import gc
import logging
import multiprocessing
import os
import re
import resource
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from tiny_models import guess_inputs, log, tiny_models
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

import headwise
import headwise.compat.transformers
from headwise import hooks
from headwise.takeover import usage
from headwise.takeover.acceleration import accelerated, attention_modules

PAGE = Path(__file__).parent.parent / "docs" / "architectures.md"
RESULTS_HEADING = "## Results"
MAX_BYTES, MAX_CPU_SECONDS, MAX_WALL_SECONDS = 10 * 2**30, 30, 300
TOLERANCE = 1e-4
# These carry recurrent state from left padding into real tokens. On a fully masked query, eager
# attention averages every value, future ones too, where SDPA and headwise give 0.
READS_PADDING = ("recurrent_gemma",)


class Result(NamedTuple):
    verdict: str  # right, partly checked, refused, not checked or wrong
    detail: str
    whole_blocks: str = ""  # yes, some, or nothing


class Mismatch(Exception):
    pass


def architectures() -> dict[str, str]:
    """A class for each model type: one that can generate, if there is one."""
    tables = {
        name.removeprefix("MODEL_").removesuffix("MAPPING_NAMES"): table
        for name, table in vars(modeling_auto).items()
        if name.startswith("MODEL_") and name.endswith("MAPPING_NAMES")
    }
    decoders = {
        k: v for k, v in tables["FOR_CAUSAL_LM_"].items() if k not in tables["FOR_MASKED_LM_"]
    }
    generating = ("FOR_SPEECH_SEQ_2_SEQ_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_")
    chosen: dict[str, Any] = {}
    for table in *tables.values(), tables[""], decoders, *(tables[name] for name in generating):
        chosen.update(table)
    return {
        name: kind if isinstance(kind, str) else kind[0] for name, kind in sorted(chosen.items())
    }


def examine(class_name: str) -> Result:
    kind = getattr(transformers, class_name)
    result = _examine(kind, "eager")
    if result[:2] == ("refused", "its own attention") and kind._supports_sdpa:
        second = _examine(kind, "sdpa")  # loaded as by default, it calls SDPA directly
        if second.verdict not in ("refused", "not checked"):
            return second._replace(detail=f"{second.detail} (against SDPA)")
    return result


def _examine(kind: type, implementation: str) -> Result:
    refused_at_load = _refused_at_load(kind)
    built = lost_attention = False
    for model in tiny_models(kind, implementation):
        built = True
        if not attention_modules(model):
            if (
                hasattr(sys.modules[kind.__module__], "ALL_ATTENTION_FUNCTIONS")
                and not refused_at_load
            ):
                lost_attention = True  # as when a hybrid is cut off before its first such layer
                continue
            try:
                headwise.accelerate(model)
            except ValueError as error:
                own = "computes its attention itself" in str(error)
                return Result("refused", "its own attention" if own else "nothing to convert")
        try:
            if result := _compare_parts(model):
                return result
        except Mismatch as mismatch:
            return Result("wrong", str(mismatch))
        except NotImplementedError as error:
            return Result("refused", "passes " + str(error).split(" passes ")[1].split()[0])
    if lost_attention:
        return Result("not checked", "the tiny model has no attention to convert")
    if refused_at_load and not built:
        return Result("refused", "its own attention, when named at load time")
    return Result("not checked", "no input found that runs" if built else "could not be built tiny")


def _refused_at_load(kind: type) -> bool:
    try:
        config = kind.config_class(attn_implementation="headwise")
        transformers.PreTrainedModel.__init__(kind.__new__(kind), config)
    except Exception as error:
        return "computes its attention itself" in str(error)
    return False


def _compare_parts(model: nn.Module) -> Result | None:
    """Run the model, then alone each model within it, such as a vision tower, that it missed."""
    modules = set(attention_modules(model).values())
    reached: set[nn.Module] = set()
    checks: dict[str, None] = {}
    blocks = Counter[str]()
    for part in model.modules():
        if not isinstance(part, transformers.PreTrainedModel):
            continue
        if reached.issuperset(attention_modules(part).values()):
            continue
        inputs = next((x for x in guess_inputs(part) if _eager(partial(_outputs, part, x))), None)
        for name in _checks(part) if inputs else ():
            with _baseline(part, name) as label:
                if found := _check(model, part, name, inputs, blocks):
                    reached |= found
                    checks[label] = None
    if not reached:
        return None
    detail = ", ".join(checks)
    whole = "" if not blocks["whole"] else "some" if blocks["attention"] else "yes"
    if reached == modules:
        return Result("right", detail, whole)
    detail += f"; {len(reached)} of {len(modules)} attention modules"
    return Result("partly checked", detail, whole)


def _checks(part: Any) -> list[str]:
    return list(CHECKS) if part.can_generate() else ["outputs", "gradients"]


@contextmanager
def _baseline(part: Any, check: str) -> Iterator[str]:
    """Put the model on the backend that this check compares with, and say so if it is not eager."""
    if part.config.model_type not in READS_PADDING or check in ("outputs", "gradients"):
        yield check
        return
    part.set_attn_implementation("sdpa")
    yield f"{check} (against SDPA)"
    part.set_attn_implementation("eager")


def _check(
    model: nn.Module, part: nn.Module, name: str, inputs: Any, blocks: Counter[str]
) -> set[nn.Module]:
    """A deep random network can magnify float32's rounding, so a mismatch is retried in float64."""
    run = partial(CHECKS[name], part, inputs)
    if (expected := _eager(run)) is None:
        return set()
    exact = None
    try:
        reached = _compare(model, name, run, expected)
    except Mismatch:
        wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
        run = partial(CHECKS[name], part.double(), wide)
        if (exact := _eager(run)) is None:
            raise
        reached = _compare(model, name, run, exact)
    finally:
        part.float()
    if reached and name != "gradients":
        _compare_unhooked(model, name, partial(CHECKS[name], part, inputs), expected, exact, blocks)
    return reached


def _compare_unhooked(
    model: nn.Module,
    name: str,
    run: Callable[[], list[Tensor]],
    expected: list[Tensor],
    exact: list[Tensor] | None,
    blocks: Counter[str],
) -> None:
    """Whole blocks and the in-place cache run only without hooks, and blocks not in float64."""
    try:
        with usage.count() as counts:
            headwise.accelerate(model)
            actual = run()
    except Exception as error:
        raise Mismatch(f"{name}, unhooked: {type(error).__name__}: {error}"[:300]) from error
    finally:
        headwise.restore(model)
    if name == "outputs":
        whole = counts._whole_blocks()
        blocks.update(whole=whole, attention=counts.calls - whole + sum(counts.declined.values()))
    # Where float32 is not enough for the tolerance, the eager backend's own error sets it.
    tolerance = TOLERANCE if exact is None else max(TOLERANCE, 10 * _error(expected, exact))
    _require_close(f"{name}, unhooked,", actual, exact or expected, tolerance)


def _eager(run: Callable[[], list[Tensor]]) -> list[Tensor] | None:
    """None where the eager backend itself fails on a guessed input or size."""
    try:
        results = run()
    except Exception as error:
        log.info("the eager backend fails: %.200r", error)
        return None
    return results if results and not any(x.isnan().any() for x in results) else None


def _compare(
    model: nn.Module, name: str, run: Callable[[], list[Tensor]], expected: list[Tensor]
) -> set[nn.Module]:
    """Returns the attention modules that reached the kernel."""
    reached = set()

    def note(proceed: Any, module: nn.Module, *qkv: Tensor, **options: Any) -> Tensor:
        reached.add(module)
        return proceed(*qkv, **options)

    try:
        with accelerated(model), hooks.register(model.modules(), note):
            actual = run()
    except Exception as error:
        if isinstance(error, NotImplementedError) and "headwise does not implement" in str(error):
            raise
        if isinstance(error, ValueError) and "ran no attention" in str(error):
            return set()
        raise Mismatch(f"{name}: {type(error).__name__}: {error}"[:300]) from error
    if not reached.issubset(attention_modules(model).values()):
        raise Mismatch("attention_modules misses a module that attends")
    _require_close(name, actual, expected, TOLERANCE)
    return reached


def _require_close(name: str, actual: list[Tensor], expected: list[Tensor], limit: float) -> None:
    if [x.shape for x in actual] != [x.shape for x in expected]:
        raise Mismatch(f"{name} differ in shape")
    if not (error := _error(actual, expected)) <= limit:
        raise Mismatch(f"{name} differ by {error:.1e} of their largest value")


def _error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The worst of the outputs, each over its largest value. NaN if any is."""
    errors = []
    for pair in zip(actual, expected, strict=True):
        got, wanted = (x.double().nan_to_num(torch.nan, 0, 0) for x in pair)
        errors.append((got - wanted).abs().max() / wanted.abs().max().clamp(min=1e-300))
    return float(torch.stack(errors).max())


def _floats(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output] if output.is_floating_point() and output.numel() else []
    if isinstance(output, Mapping):  # some models return weights unasked, but only when eager
        output = [x for name, x in output.items() if "attentions" not in name]
    return [x for part in output for x in _floats(part)] if isinstance(output, list | tuple) else []


@torch.no_grad()
def _outputs(model: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
    torch.manual_seed(0)
    return _floats(model(**inputs))


def _gradients(model: nn.Module, inputs: dict[str, Any]) -> list[Tensor]:
    torch.manual_seed(0)
    outputs = [x.nan_to_num(0, 0, 0) for x in _floats(model(**inputs))]
    loss = sum((x * torch.randn(x.shape)).sum() for x in outputs)
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, learned, materialize_grads=True)
    return [torch.cat([gradient.flatten() for gradient in gradients])]


def _generate(model: Any, inputs: dict[str, Any], **cache: str) -> list[Tensor]:
    prompt = {name: x for name, x in inputs.items() if name != "decoder_input_ids"} | cache
    if "input_ids" in prompt and "attention_mask" in prompt:
        prompt["attention_mask"] = inputs["attention_mask"].flip(1)
    torch.manual_seed(0)
    settings = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
    output = model.generate(**prompt, **settings, output_logits=True, return_dict_in_generate=True)
    return _floats(output.logits)


CHECKS = {
    "outputs": _outputs,
    "gradients": _gradients,
    "generate": _generate,
    "static cache": partial(_generate, cache_implementation="static"),
}


def examine_in_child(class_name: str) -> Result:
    def work() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
        try:
            sender.send(examine(class_name))
        except (ImportError, AttributeError):
            sender.send(Result("not checked", "its class could not be imported"))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(MAX_WALL_SECONDS)
    child.kill()
    return (
        receiver.recv()
        if receiver.poll()
        else Result("not checked", "over the time or memory limit")
    )


def warm_up() -> None:
    """Load the kernels and torch's lazy parts once, for every child."""
    model = headwise.accelerate(next(tiny_models(transformers.LlamaForCausalLM)))
    for dtype in torch.float32, torch.float64:
        for run in CHECKS.values():
            run(model.to(dtype), next(guess_inputs(model)))


def write_page(fresh: dict[str, Result], known: Iterable[str]) -> None:
    """Replace these model types' rows, and keep the others."""
    introduction, _, table = PAGE.read_text(encoding="utf-8").partition(RESULTS_HEADING)
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| (.+) \| (.*) \|$", table, re.MULTILINE)
    merged = {name: Result(*cells) for name, *cells in rows} | fresh
    results = {name: merged[name] for name in known if name in merged}
    counts = Counter(result.verdict for result in results.values())
    verdicts = "right", "partly checked", "refused", "not checked", "wrong"
    lines = [
        f"{RESULTS_HEADING}\n",
        f"{len(results)} model types of transformers {transformers.__version__}, with torch "
        f"{torch.__version__}: {', '.join(f'{counts[name]} {name}' for name in verdicts)}.\n",
        "| Model type | Result | What was compared, or why not | Whole blocks |",
        "|---|---|---|---|",
        *(f"| `{name}` | {' | '.join(result)} |" for name, result in results.items()),
    ]
    PAGE.write_text(introduction + "\n".join(lines) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_types", nargs="*", help="all of them, if none is given")
    parser.add_argument("--why", action="store_true", help="say why a size or an input failed")
    arguments = parser.parse_args()
    chosen, known = arguments.model_types, architectures()
    if unknown := set(chosen) - set(known):
        parser.error(f"transformers has no model type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    warm_up()
    gc.freeze()
    if arguments.why:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    results = {}
    for name in chosen or known:
        results[name] = examine_in_child(known[name])
        print(f"{name}: {results[name].verdict} {results[name][1:]}", flush=True)
    gc.unfreeze()
    write_page(results, known)
    return int(any(result.verdict == "wrong" for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
