"""A kernel's first use: the table of cases, planted bugs, and loading ahead of use."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from cases import with_kernels
from subprocesses import run

import headwise
from headwise.backends.cpu import checks, isa, plan
from headwise.backends.cpu.jit import cache_folder, disk_cache, fingerprint

PACKAGE = Path(headwise.__file__).parent


@pytest.fixture(scope="module", autouse=True)
def compiled():
    headwise.precompile()


def test_every_kernel_has_a_case():
    files = (PACKAGE / "backends/cpu/kernels").rglob("*.py")
    kernels = {x.stem for x in files if re.search(r"^ARGS\b", x.read_text("utf-8"), re.MULTILINE)}
    assert kernels == set(checks.CASES)


def test_every_case_notices_a_fault_in_its_own_kernel():
    """In another process, since a cached plan would keep the faulty kernel."""
    out, _ = run("""
        import ctypes
        from importlib import import_module
        from headwise.backends.cpu import checks
        from headwise.backends.cpu.jit import disk_cache

        def spoil(name, args):
            if name == "combine":
                args.splits -= 1
            elif name == "driver":
                args.n_steps -= 1
            elif name == "scan":
                args.n_columns -= 1
            elif name == "function_scan":
                args.params.n_k -= 30
            elif hasattr(args, "params"):
                args.params.options.scale *= 1.0001
            else:
                args.next_job = args.n_jobs

        for name in checks.kernels("float32"):
            real, spec = disk_cache.load_for(name, "float32"), disk_cache._spec(name, "float32")
            args_type = import_module(f"headwise.backends.cpu.kernels.{name}").ARGS

            @disk_cache._ENTRY_TYPE
            def faulty(address):
                spoil(name, args_type.from_address(address))
                real.run(address)

            address = ctypes.cast(faulty, ctypes.c_void_p).value
            disk_cache._loaded[spec] = disk_cache.Kernel(address, faulty)
            if not checks.run(name, "float32").ok:
                print(name)
            disk_cache._loaded[spec] = real
    """)
    assert out.split() == checks.kernels("float32")


def test_a_bug_planted_in_a_kernels_source_is_caught_and_never_cached(tmp_path):
    install = shutil.copytree(PACKAGE, tmp_path / "site" / "headwise")
    source = install / "backends/cpu/kernels/combine.py"
    text = source.read_text("utf-8")
    assert "/ row_sum" in text
    source.write_text(text.replace("/ row_sum", "/ row_sum * 1.001"), "utf-8")
    (folder := tmp_path / "headwise").mkdir(0o755)
    for name in "prefill", "decode", "driver", "scan":
        for file in cache_folder.folder().glob(f"{name}-float32-*-{fingerprint.digest(name)}.*"):
            shutil.copy(file, folder)
    before = set(folder.iterdir()), set(install.rglob("*"))

    code = """
        import headwise, pytest, torch
        from headwise.core.errors import Unsupported
        q, k = torch.randn(1, 8, 1, 64), torch.randn(1, 8, 9000, 64)
        headwise.attention(q, q, q)
        for _ in range(2):
            with pytest.raises(Unsupported, match="float32 combine kernel .* is wrong"):
                headwise.attention(q, k, k)
        wanted = torch.nn.functional.scaled_dot_product_attention(q, k, k)
        with headwise.install():
            assert torch.equal(torch.nn.functional.scaled_dot_product_attention(q, k, k), wanted)
    """
    variables = {"NUMBA_CACHE_DIR": tmp_path, "PYTHONDONTWRITEBYTECODE": 1}
    _, errors = run(code, PYTHONPATH=install.parent, **variables)
    assert errors.count("compiling kernels") == 1
    assert (set(folder.iterdir()), set(install.rglob("*"))) == before


def test_after_precompile_no_call_loads_a_kernel():
    run("""
        import sys, numpy as np, headwise
        from headwise.backends.cpu.jit import disk_cache
        headwise.precompile()
        assert not {"torch", "numba"} & set(sys.modules)
        disk_cache.cached = None
        for n_q, n_k in (1, 5000), (100, 100):
            q, k = np.ones((2, n_q, 8), np.float16), np.ones((2, n_k, 8), np.float16)
            headwise.attention(q, k, k, mask=np.ones((n_q, n_k), bool))
            headwise.summarize(q, k)
    """)


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def dtype(request):
    """bfloat16 has kernels of its own, as on a CPU with products for it."""
    emulate = request.param == torch.bfloat16 and isa.bfloat16_mode() == "off"
    with with_kernels("avx512" if emulate else isa.current().name, emulate):
        yield request.param


def test_after_accelerate_inference_loads_no_kernel(monkeypatch, dtype):
    monkeypatch.setattr(disk_cache, "_loaded", {})
    monkeypatch.setattr(plan, "_cache", type(plan._cache)())
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, dtype=dtype)
    headwise.accelerate(layer.eval())
    monkeypatch.setattr(disk_cache, "cached", None)
    with torch.no_grad():
        for n in 1, 8, 300:
            x, gaps = torch.ones(2, n, 32, dtype=dtype), torch.arange(2 * n).view(2, n) % 7 == 3
            layer(x), layer(x, src_key_padding_mask=gaps)
        memory = torch.ones(2, 3000, 32, dtype=dtype)
        layer.self_attn(x[:, :1], memory, memory, need_weights=False)
        layer.self_attn(x, x, x)


def test_accelerate_compiles_nothing_for_a_model_off_the_cpu(monkeypatch):
    monkeypatch.setattr(disk_cache, "load_for", None)
    headwise.accelerate(torch.nn.TransformerEncoderLayer(32, 2, 64, device="meta"))
