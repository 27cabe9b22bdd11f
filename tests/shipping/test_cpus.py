"""Several targets in one module, and the check of the CPU, on QEMU's older CPUs."""

import platform
import subprocess

import numpy as np
import pytest

import mlfc
from mlfc.codegen.llvm.cpu_check import check_text
from mlfc.codegen.llvm.objects import compile_object, function_attributes
from mlfc.target import parse_target
from mlfc.target.cpus import BASE_FEATURES, FEATURES, with_implied
from mlfc.target.host import host_features, host_triple
from mlfc.target.probes import probe_for
from tests.c_programs import driver
from tests.external import tool
from tests.models import Net, assert_same, normal, reference
from tests.stateful import CASES

LEVELS = [f"llvm -mcpu=x86-64-v{n}" for n in (2, 4, 3)]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")

MAIN = """
#include <stdio.h>
#include "model.h"

int main(void) {
  static char x[TVMGEN_DEFAULT_X_SIZE], y[TVMGEN_DEFAULT_T2_SIZE];
  struct tvmgen_default_inputs inputs = {x};
  struct tvmgen_default_outputs outputs = {y};
  if (fread(x, 1, sizeof x, stdin) != sizeof x) return 1;
  int status = tvmgen_default_run(&inputs, &outputs);
  if (status) printf("%d %s", status, tvmgen_default_error());
  return !status && fwrite(y, 1, sizeof y, stdout) != sizeof y;
}
"""


@pytest.fixture(scope="module")
def levels(dense):
    return mlfc.build(dense.model(), target=LEVELS, threads=2)


@on_x86
def test_one_library_runs_on_each_older_cpu_or_says_why_not(dense, levels, tmp_path):
    levels.export(tmp_path / "model.so")
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run([tool("gcc"), "main.c", tmp_path / "model.so"], cwd=tmp_path, check=True)

    def run(*launcher):
        command, data = [*launcher, tmp_path / "a.out"], dense.feeds["x"].tobytes()
        return subprocess.run(command, input=data, capture_output=True, check=True)

    qemu = tool("qemu-x86_64"), "-cpu"
    # The last has AVX2 in CPUID, and a system that does not save its registers.
    older = [run(*qemu, x).stdout for x in ("Haswell", "Nehalem", "Haswell,-xsave")]
    for data in (run().stdout, *older):
        result = np.frombuffer(data, np.float32).reshape(4, 48)
        assert_same({"t2": result}, reference(dense.model(), dense.feeds))
    assert older[0] != older[1] == older[2], "only Haswell's kernels fuse a product with its sum"
    done = run(*qemu, "core2duo")
    assert done.stdout.startswith(b"-2 the model 'default' needs a CPU with")
    assert b"sse4.2" in done.stdout
    assert done.stderr.endswith(b"mlfc: " + done.stdout[3:] + b"\n")


@on_x86
def test_an_archive_lists_its_targets_best_first_and_loads(dense, levels, tmp_path):
    levels.export(tmp_path / "model.tar")
    (summary,) = mlfc.mlf.read_summaries(tmp_path / "model.tar")
    assert [parse_target(x).option("mcpu")[-1] for x in summary.targets] == ["4", "3", "2"]
    results = mlfc.load(tmp_path / "model.tar").run(dense.feeds)
    assert_same(results, reference(dense.model(), dense.feeds))


@on_x86
def test_targets_share_the_weights_that_they_pack_alike():
    net = Net()
    net.Gather(normal(500, 16), net.input(np.array([3, 499]), "x"))
    library = mlfc.build(net.model(), target=LEVELS)
    assert library.module.constants_bytes == 500 * 16 * 4
    loaded = mlfc.load(library)
    assert_same(loaded.run(net.feeds), reference(net.model(), net.feeds))
    with pytest.raises(mlfc.InputError, match="Gather"):
        loaded.run({"x": np.array([3, 500])})


@on_x86
def test_several_targets_with_a_state():
    case = CASES["checked"]()
    case.check(case.load(target=LEVELS[::2]))


@on_x86
@pytest.mark.parametrize("form", ["static", "io_in_workspace", "packed", "graph"])
def test_every_form_of_an_archive_refuses_an_older_cpu(dense, tmp_path, form):
    program = driver(tmp_path, dense.model(), form, target="llvm -mcpu=x86-64-v4", threads=1)
    done = program.start(dense.feeds, tool("qemu-x86_64"), "-cpu", "Nehalem")
    assert done.returncode > 0
    assert b"needs a CPU with avx, avx2, avx512bw" in done.stderr


def chosen(folder, triple, choices, compiler, *launchers):
    """What the check picks among these sets of features, under each launcher."""
    target = parse_target(f"llvm -mtriple={triple} -mcpu=generic")
    texts = (check_text(f"m{n}", triple, x) for n, x in enumerate(choices))
    attributes = f"attributes #0 = {{ {function_attributes(target)} }}"
    (folder / "check.o").write_bytes(compile_object([x + attributes for x in texts], target))
    names = [f"tvmgen_m{n}_cpu_choice" for n in range(len(choices))]
    body = "".join(f'int {x}(void); printf("%d ", {x}());' for x in names)
    (folder / "main.c").write_text(f"#include <stdio.h>\nint main(void) {{ {body} }}")
    subprocess.run([tool(compiler), "-static", "main.c", "check.o"], cwd=folder, check=True)
    runs = (
        subprocess.run([*x, folder / "a.out"], capture_output=True, check=True) for x in launchers
    )
    return [[int(x) for x in done.stdout.split()] for done in runs]


@on_x86
def test_each_probe_agrees_with_llvm_about_this_cpu(tmp_path):
    names = list(FEATURES["x86_64"])
    choices = [[sorted(with_implied("x86_64", [x]))] for x in names]
    (answers,) = chosen(tmp_path, host_triple(), choices, "gcc", ())
    assert {x for x, answer in zip(names, answers, strict=True) if not answer} == host_features()


def test_aarch64_asks_for_its_hwcaps(tmp_path):
    choices = [[["bf16", "i8mm"], ["dotprod", "fullfp16"]]]
    launchers = [(tool("qemu-aarch64"), "-cpu", x) for x in ("max", "cortex-a76", "cortex-a53")]
    triple, compiler = "aarch64-unknown-linux-gnu", "aarch64-linux-gnu-gcc"
    assert chosen(tmp_path, triple, choices, compiler, *launchers) == [[0], [1], [-1]]


@pytest.mark.parametrize("arch", [x for x in FEATURES if x != "wasm32"])
def test_every_feature_has_a_probe(arch):
    features = FEATURES[arch].keys() - {BASE_FEATURES[arch]}
    probes = [str(probe_for(f"{arch}-unknown-linux-gnu", [x]) or "") for x in features]
    assert "" not in probes
    assert len(set(probes)) == len(probes)


def test_targets_that_cannot_share_a_module_are_refused(dense, tmp_path):
    for options, message in [
        ({"target": ["llvm", "c"]}, "all be 'llvm'"),
        ({"target": ["llvm -mcpu=haswell", "llvm -mcpu=cortex-a76"]}, "one -mtriple"),
        ({"target": LEVELS, "executor": "graph"}, "AOT executor"),
        ({"target": []}, "target"),
    ]:
        with pytest.raises(mlfc.OptionError, match=message):
            mlfc.build(dense.model(), **options)
    with pytest.raises(mlfc.OptionError, match="one at a time"):
        mlfc.tune(dense.model(), records=tmp_path / "records.jsonl", target=LEVELS)


@on_x86
def test_records_of_one_target_are_no_fault_of_another(dense, tmp_path, caplog):
    options = {"records": tmp_path / "records.jsonl", "threads": 1}
    mlfc.tune(dense.model(), target=LEVELS[0], trials=1, **options)
    caplog.clear()
    library = mlfc.build(dense.model(), target=LEVELS[::2], **options)
    assert "not applied" not in caplog.text
    assert library.module.provenance.options["records"].startswith("sha256:")
