"""What one process leaves for another: pickled models, and torch.compile's disk cache."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from takeover.programs import Decoder, tokens
from takeover.transformers.pairs import text, tiny

import headwise
import headwise.compat.transformers

TESTS = str(Path(__file__).parent.parent)


def in_a_new_process(script, *arguments, **environment):
    command = [sys.executable, "-c", f"import sys; sys.path.append({TESTS!r})\n{script}"]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


UNPICKLING = """
import torch
for path in sys.argv[1:]:
    model, inputs, expected = torch.load(path, weights_only=False)
    from headwise.takeover import routing
    from takeover.programs import launches
    routing.MIN_WORK = 0
    with launches() as count:
        print(torch.allclose(model(**inputs)[0], expected, atol=1e-5), count())
"""


def test_accelerated_models_unpickle_with_no_import(tmp_path):
    cases = [
        (tiny("bert", "headwise"), text()),
        (headwise.accelerate(tiny("bert")), text()),
        (headwise.accelerate(Decoder()), {"x": tokens()}),
    ]
    for index, (model, inputs) in enumerate(cases):
        torch.save((model, inputs, model(**inputs)[0]), tmp_path / str(index))
    assert in_a_new_process(UNPICKLING, *sorted(tmp_path.iterdir())) == ["True", "2"] * 3


COMPILING = """
import contextlib, torch, headwise
from torch._dynamo.utils import counters
from takeover.programs import launches

def attend(x):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x)

for tokens, installed in map(eval, sys.argv[1:]):
    x = torch.randn(1, 2, tokens, 8)
    torch.compiler.reset()
    counters.clear()
    with headwise.install() if installed else contextlib.nullcontext(), launches() as count:
        out = torch.compile(attend, dynamic=False)(x)
    torch.testing.assert_close(out, attend(x))
    print(f"{count()},{counters['inductor']['fxgraph_cache_hit']}")
"""


def test_compiled_graphs_with_and_without_headwise_are_cached_apart(tmp_path):
    """Each length is compiled one way in the first process, and the other way in the second."""
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    cache["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # no kernel is generated, so skip probing the compiler
    first = in_a_new_process(COMPILING, (4, True), (5, False), **cache)
    assert first == ["1,0", "0,0"]  # launches of our kernel, and cache hits
    second = in_a_new_process(COMPILING, (4, False), (5, True), (4, True), (5, False), **cache)
    assert second == ["0,0", "1,0", "1,1", "0,1"]
