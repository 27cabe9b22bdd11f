"""Target strings: their canonical form, their features and their machines."""

import pickle
import re

import pytest
from llvmlite import binding as llvm

from mlfc.errors import OptionError
from mlfc.target import host, missing_features, parse_target, runs_here
from mlfc.target.cpus import CPUS, FEATURES, with_implied

X86 = "llvm -mtriple=x86_64-linux-gnu"
ARM = "llvm -mtriple=aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("c", "c -keys=cpu"),
        (
            "c -mcpu cortex-m7 -device=arm_cpu",
            "c -keys=arm_cpu,cpu -device=arm_cpu -mcpu=cortex-m7",
        ),
        ("c --model='esp32 s3'", "c -keys=cpu -model='esp32 s3'"),
        ("cmsis-nn -mattr=+a,+b, c -mcpu=cortex-m4", "c -keys=cpu -mcpu=cortex-m4"),
        ('{"kind": "c", "keys": ["arm_cpu", "cpu"]}', "c -keys=arm_cpu,cpu"),
        (ARM, "llvm -keys=cpu -mcpu=generic -mtriple=aarch64-unknown-linux-gnu"),
        (
            f"{X86} -mcpu=haswell -mattr=+avx2,-fma",
            "llvm -keys=cpu -mattr=-fma -mcpu=haswell -mtriple=x86_64-unknown-linux-gnu",
        ),
    ],
)
def test_canonical_text_reads_back_as_the_same_target(text, canonical):
    target = parse_target(text)
    assert str(target) == canonical
    assert parse_target(canonical) == target == pickle.loads(pickle.dumps(target))
    assert parse_target(target) is target


def test_plain_llvm_is_this_machine():
    target = parse_target("llvm")
    assert runs_here(target.triple)
    assert missing_features(target.features) == []
    assert target == parse_target("llvm -mcpu=native") == parse_target(str(target))


def test_only_the_host_gets_measured_caches(monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: {1: 1111, 2: 2222})
    machine = parse_target("llvm").machine
    assert (machine.l1_bytes, machine.l2_bytes) == (1111, 2222)
    assert parse_target("llvm -mcpu=core2").machine.l1_bytes == 32768


def test_an_unknown_host_cpu_keeps_its_features(monkeypatch):
    features = parse_target("llvm").features
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "futurelake")
    target = parse_target("llvm")
    assert (target.features, target.tune_cpu) == (features, "generic")
    assert parse_target(str(target)) == target


@pytest.mark.parametrize(
    ("text", "vector_bytes", "registers", "fma", "fma_per_cycle"),
    [
        ("c", 0, 16, False, 1),
        (X86, 16, 16, False, 1),
        (f"{X86} -mattr=+avx2,+fma", 32, 16, True, 2),
        ("llvm -mcpu=sandybridge", 32, 16, False, 1),
        ("llvm -mcpu=skylake-avx512", 64, 32, True, 2),
        ("llvm -mcpu=znver4", 64, 32, True, 1),
        ("llvm -mcpu=znver4 -mattr=-avx512f", 32, 16, True, 2),
        ("llvm -mcpu=znver5", 64, 32, True, 2),
        ("llvm -mcpu=neoverse-v1", 16, 32, True, 4),
    ],
)
def test_machines(text, vector_bytes, registers, fma, fma_per_cycle):
    machine = parse_target(text).machine
    assert (machine.vector_bytes, machine.registers) == (vector_bytes, registers)
    assert (machine.fma, machine.fma_per_cycle) == (fma, fma_per_cycle)


def test_features_are_closed_both_ways():
    added = parse_target(f"{X86} -mattr=+avx").features
    assert added == ("avx", "sse2", "sse3", "sse4.1", "sse4.2", "ssse3")
    assert parse_target("llvm -mcpu=znver5 -mattr=-sse3").features == ("sse2",)


def test_a_cpu_decides_the_architecture():
    target = parse_target("llvm -mcpu=cortex-a76")
    assert (target.arch, target.base_cpu, target.tune_cpu) == ("aarch64", "generic", "cortex-a76")
    assert parse_target("c").arch is None


def test_numeric_options():
    target = parse_target("c -workspace-byte-alignment=4 -constants-byte-alignment=8")
    assert (target.workspace_alignment, target.constants_alignment) == (4, 8)
    assert (target.num_cores, parse_target("llvm -num-cores 3").num_cores) == (None, 3)


@pytest.mark.parametrize(
    ("text", "plain", "note"),
    [
        ("cmsis-nn,c", "c", "CMSIS-NN"),
        ("c -link-params", "c", "-link-params"),
        (f"{ARM} -mattr=+v8.2a,+dotprod", f"{ARM} -mattr=+dotprod", "v8.2a"),
    ],
)
def test_what_has_no_effect_gets_a_note(text, plain, note, caplog):
    assert parse_target(text) == parse_target(plain)
    (message,) = caplog.messages
    assert note in message


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "use 'llvm'"),
        (None, "give a string"),
        ("metal", "no target kind 'metal'"),
        ("llvm haswell", "cannot read 'haswell'"),
        ("llvm -cpu=haswell", "-mcpu"),
        ("llvm -mcpu=haswel", "write 'haswell'"),
        ("llvm -mcpu=cortex-m4", "use 'c -mcpu=cortex-m4'"),
        ("llvm -mtriple=riscv64-linux-gnu", "use the target 'c'"),
        (f"{ARM} -mcpu=haswell", "change one"),
        (f"{ARM} -mattr=+avx2", "dotprod"),
        (f"{X86} -mattr=-sse2", "needs sse2"),
        ("llvm -num-cores=0", "from 1 up"),
        ("c -workspace-byte-alignment=12", "power of two"),
        ("c -mcpu=a -mcpu=b", "twice"),
        ("c -model='open", "close it"),
        ("c -model=*/", "letters, digits"),
        ('{"kind": ', "not valid JSON"),
    ],
)
def test_refusals_give_the_remedy(text, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        parse_target(text)


def test_llvm_knows_every_name_in_the_tables(capfd):
    llvm.initialize_all_targets()
    for name, cpu in CPUS.items():
        features = ",".join(f"+{feature}" for feature in FEATURES[cpu.arch])
        backend = llvm.Target.from_triple(f"{cpu.arch}-unknown-linux-gnu")
        backend.create_target_machine(cpu=name, features=features)
        assert with_implied(cpu.arch, cpu.features) == cpu.features
    assert capfd.readouterr().err == ""
