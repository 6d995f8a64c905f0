import platform

import pytest

from headwise.backends.cpu import isa
from headwise.backends.cpu.jit import compiler, linker

X86 = "x86_64-unknown-linux-gnu"
LEVELS = isa._x86_levels()


def host(level, *more, cpu="some-cpu", without=None):
    flags = [("-" if name == without else "+") + name for name in (*LEVELS[level], *more)]
    return isa.Host(X86, cpu, ",".join(flags))


def test_cpus_of_one_level_share_a_target():
    amd, intel = host("x86-64-v3", "sse4a", cpu="znver2"), host("x86-64-v3", "rtm", cpu="skylake")
    assert isa.choose_target(amd, None, None) == isa.choose_target(intel, None, None)
    assert (amd.vendor, intel.vendor) == ("amd", "intel")
    m1, m3 = (isa.Host("arm64-apple-darwin", cpu, "") for cpu in ("apple-m1", "apple-m3"))
    assert isa.choose_target(m1, None, None) == isa.choose_target(m3, None, None)


@pytest.mark.parametrize("cpu", [None, *LEVELS])
def test_no_target_has_a_feature_that_the_host_lacks(cpu):
    for missing in LEVELS["x86-64-v4"]:
        machine = host("x86-64-v4", without=missing)
        features = isa.choose_target(machine, cpu, None).features.split(",")
        assert all(machine.has(flag[1:]) for flag in features if flag[0] == "+")
        if cpu and missing in LEVELS[cpu]:  # the name alone would turn it on
            assert f"-{missing}" in features


def test_bfloat16_instructions_are_a_level_of_their_own():
    plain, newer = host("x86-64-v4"), host("x86-64-v4", "avx512bf16")
    assert "+avx512bf16" in isa.choose_target(newer, None, None).features
    assert isa.choose_target(newer, "x86-64-v4", None) == isa.choose_target(plain, None, None)


def test_numbas_variables_are_followed():
    machine = host("x86-64-v4")
    assert isa.choose_target(machine, "generic", None)[1:3] == ("generic", "")
    assert isa.choose_target(machine, "haswell", "+avx2")[1:3] == ("haswell", "+avx2")
    assert isa.choose_target(machine, "haswell", None)[1:3] == ("haswell", machine.features)
    assert isa.choose_target(machine, None, "+avx2")[1:3] == ("some-cpu", "+avx2")
    lower = isa.choose_target(host("x86-64-v3"), None, None)
    assert isa.choose_target(machine, "x86-64-v3", None) == lower


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")
def test_avx512_code_uses_512_bit_registers():
    target = isa.choose_target(host("x86-64-v4"), None, None)
    module = compiler.build(isa.KernelSpec("combine", "float32", isa.ISAS["avx512"]), target)
    assert "zmm" in linker.target_machine(target).emit_assembly(module)
