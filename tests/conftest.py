import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from headwise.backends.cpu import isa

# Idle threads that spin would take the cores from the other test processes, which inherit this.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # a case comes from one seed, which does not shrink
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests that get each marker, as patterns for "path/under/tests.py::test_name".
MARKED = {
    "network": [
        "cli/test_compare_command.py*",
        "test_docs.py::test_examples",
        "*::test_*pretrained_*",
        "*::test_gpt2_has_*_published_heads*",
        "*::test_bert_has_the_next_token_head*",
        "*::test_a_real_model_finds_the_passage*",
        "*::test_sentence_transformers_skips_padding*",
    ],
    "slow": [
        # These run torch.compile, a tracer, an exporter or our own compiler.
        "*::test_*compile*",
        "*::test_*compiling*",
        "*::test_*onnx_export*",
        "*::test_an_exported_program*",
        "*::test_a_graph_break*",
        "*::test_a_trace_of*",
        "*::test_opcheck",
        "autograd/test_compile.py*",
        "autograd/test_onnx.py*",
        "backends/cpu/jit/*",
        "backends/cpu/test_bfloat16_instructions.py*",
        "backends/cpu/test_elementary.py*",
        "backends/cpu/test_lowering.py*",
        "backends/cpu/user_functions/test_accuracy.py*",
        "core/test_tracing.py*",
        "takeover/test_exporting.py*",
        "takeover/transformers/test_tracing.py*",
        # These start processes.
        "*::test_a_pickle_loads_before*",
        "*::test_importing_a_part*",
        "*::test_the_example_learns*",
        "*::test_torch_modules_need_no_transformers",
        "backends/cpu/test_checks.py*",
        "backends/cpu/test_processes.py*",
        "backends/cpu/threads/*",
        "cli/check/test_time_limit.py*",
        "cli/doctor/*",
        "cli/test_console.py*",
        "cli/test_run.py*",
        "distributed/*",
        "gpu/*",
        "takeover/test_other_processes.py*",
        # These have many cases, or large ones.
        "*::test_a_streaming_mask_is_linear*",
        "*::test_across_blocks_of_rows",
        "*::test_everything_in_random_order*",
        "*::test_models_of_sentence_transformers",
        "backends/cpu/test_batch_invariance.py*",
        "backends/cpu/test_bfloat16.py*",
        "backends/cpu/test_memory_safety.py*",
        "cli/survey/test_survey_command.py*",
        "cli/test_explain_command.py*",
        "heads/test_attribute.py*",
        "portable/*",
        "takeover/adapters/*",
        "takeover/blocks/test_decoding.py::test_a_left_padded_batch",
        "takeover/test_installation.py*",
        "takeover/transformers/test_masks.py*",
        "test_benchmarks.py*",
        "tutorial/grader/test_finite_masks.py*",
        "tutorial/grader/test_judge.py*",
        "tutorial/grader/test_styles.py*",
        "tutorial/grader/test_variants.py*",
        "tutorial/test_explain_model.py*",
        "viewer/explain/*",
        "viewer/explorer/*",
    ],
}


def pytest_itemcollected(item):
    name = f"{item.path.relative_to(Path(__file__).parent).as_posix()}::{item.originalname}"
    for marker, patterns in MARKED.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            item.add_marker(marker)
    if "browser" in item.fixturenames:
        item.add_marker("browser")
    if hasattr(item, "callspec") and item.callspec.params.get("width") in _foreign_widths():
        item.add_marker("slow")


def _foreign_widths():
    return [name for name in isa.ISAS if name != isa.current().name]


@pytest.fixture(params=list(isa.ISAS))
def width(request, monkeypatch):
    """Run the test with the kernels shaped for each instruction set in turn."""
    monkeypatch.setenv("HEADWISE_ISA", request.param)
    isa.current.cache_clear()
    yield isa.current()
    isa.current.cache_clear()
