"""The cache and the forks change how long a build takes, and nothing else."""

import logging
import multiprocessing
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.codegen import kernels
from mlfc.codegen.gpu import compilers
from mlfc.codegen.gpu.hiprtc import CodeObject
from mlfc.codegen.options import settle_options
from mlfc.frontend.common import fingerprint
from mlfc.frontend.common.model_entry import ModelEntry
from mlfc.frontend.onnx import importer, registry
from mlfc.tir.scheduling.schedule import Schedule
from tests.models import Net, assert_same, kernels_of, normal, reference
from tests.pinned import models
from tests.random_models import random_model
from tests.sampling import seeds
from tests.tensor.test_custom import model_of

RECORDS = Path(__file__).parent / "released" / "1" / "verdicts.jsonl"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1")
    monkeypatch.setattr(registry, "_DEFINITIONS", dict(registry._DEFINITIONS))
    yield tmp_path / "cache"
    fingerprint.custom_domains.clear()


@pytest.fixture
def work(monkeypatch):
    """The steps that were not spared: an "import" for each model, a "lower" for each kernel."""
    steps = []

    def count(module, name, step):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, **k: steps.append(step) or original(*x, **k))

    count(importer, "import_onnx", "import")
    count(kernels, "lower", "lower")
    monkeypatch.setattr(kernels, "available_cores", lambda: 1)
    fingerprint.custom_domains.clear()
    return steps


def archive(folder, model, **options):
    mlfc.build(model, **options).export(path := folder.with_name("model.tar"))
    return path.read_bytes()


def check_every_way(monkeypatch, folder, model, **options):
    with monkeypatch.context() as patch:
        patch.setenv("MLFC_CACHE", "off")
        patch.setattr(kernels, "available_cores", lambda: 1)
        plain = archive(folder, model, **options)
    assert not folder.exists()
    monkeypatch.setattr(kernels, "available_cores", lambda: 3)
    monkeypatch.setattr(kernels, "_KERNELS_PER_PROCESS", 1)
    assert archive(folder, model, **options) == plain, "in forks"
    assert archive(folder, model, **options) == plain, "from the model's entry"
    monkeypatch.setattr(ModelEntry, "get", lambda _: None)
    assert archive(folder, model, **options) == plain, "from the kernels' entries"


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in models.BUILDS if "cuda" not in x])
@pytest.mark.sampled(8)
def test_every_way_gives_the_same_archive(monkeypatch, folder, name):
    make, options = models.BUILDS[name]
    check_every_way(monkeypatch, folder, make()[0], **options)


@pytest.mark.parametrize("seed", [30_000 + x for x in seeds(6, 200)])
def test_every_way_gives_the_same_archive_of_a_random_graph(monkeypatch, folder, seed):
    target = ["llvm", "c -mcpu=cortex-m4", "opencl"][seed % 3]
    check_every_way(monkeypatch, folder, random_model(seed)[0], target=target, threads=2)


def layer(seed=0, rows=3):
    net = Net()
    net.Relu(net.MatMul(net.input(normal(3, 40), "x", [rows, 40]), normal(40, 30, seed=seed)))
    return net


def check(net, source=None, **options):
    actual = mlfc.load(mlfc.build(source or net.model(), **options)).run(net.feeds)
    assert_same(actual, reference(net.model(), net.feeds))


def test_a_model_is_compiled_once_and_other_weights_share_its_kernels(work):
    for seed in (0, 0, 1):
        check(layer(seed))
    assert work == ["import", "lower", "import"]


def test_external_data_is_part_of_the_key(tmp_path, work):
    for seed in (0, 0, 1):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(
            layer(seed).model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights"
        )
        check(layer(seed), tmp_path / "m.onnx")
    assert work.count("import") == 2
    with pytest.raises(mlfc.OptionError, match="reads it"):
        mlfc.build(tmp_path / "m.onnx").export(tmp_path / "weights")
    (tmp_path / "weights").unlink()
    with pytest.raises(mlfc.ModelError, match="weights"):
        mlfc.build(tmp_path / "m.onnx")


def test_a_file_that_changes_during_a_build_is_not_cached(tmp_path, monkeypatch):
    onnx.save(layer(0).model(), path := tmp_path / "m.onnx")
    pipeline = sys.modules[mlfc.build.__module__]
    with monkeypatch.context() as patch:
        read = pipeline.read_model
        patch.setattr(
            pipeline, "read_model", lambda x: onnx.save(layer(1).model(), path) or read(x)
        )
        check(layer(1), path)
    check(layer(0))


def test_every_argument_is_part_of_the_key(work):
    model, x = layer(rows="n").model(), normal(1, 40)
    settings = [
        *({"dims": {"n": n}} for n in (2, range(1, 3))),
        *({"constants": {"x": x * n}} for n in (1, 2)),
        *({"shapes": {"x": (5, 40)}}, {"bounds": {"t1": (9, 30)}}, {"threads": 7}, {"name": "b"}),
        *({"target": "c"}, {"executor": "graph"}, {"interface": "packed"}, {"max_ram": 9999}),
        *({"workspace": "caller"}, {"io_in_workspace": True}, {"rounding": "tflite-micro"}),
        *(
            {"output_names": "tvm"},
            {"precision": "float16"},
            {"executor": "graph", "link_params": True},
        ),
        *({"records": RECORDS}, {}),
    ]
    for options in settings * 2:
        mlfc.build(model, **options)
    assert work.count("import") == len(settings)


class OnDisk:
    def __init__(self, path):
        self.path = path

    def __array__(self, dtype=None, copy=None):
        return np.load(self.path)


def test_an_array_that_is_read_on_demand_is_keyed_by_its_values(tmp_path, work):
    for seed in 0, 1, 0:
        np.save(tmp_path / "x.npy", normal(1, 40, seed=seed))
        mlfc.build(layer(rows="n").model(), constants={"x": OnDisk(tmp_path / "x.npy")})
    assert work.count("import") == 2


@pytest.mark.parametrize(("target", "name"), [("cuda", "nvrtc"), ("rocm -mcpu=gfx90a", "hiprtc")])
def test_the_version_of_a_gpus_compiler_is_part_of_the_key(monkeypatch, work, target, name):
    model = layer().model()
    monkeypatch.setattr(compilers, "compile_cuda", lambda *_: (b"cubin", b"ptx"))
    monkeypatch.setattr(compilers, "compile_hip", lambda *_: CodeObject(b"hsaco", ""))
    for version in [(13, 0), (13, 1)] * 2:
        monkeypatch.setattr(sys.modules["mlfc.build"], f"{name}_version", lambda x=version: x)
        mlfc.build(model, target=target)
    assert work.count("import") == 2


def test_records_are_part_of_both_keys(folder, monkeypatch):
    model, options = models.classifier()[0], models.AVX2
    untuned, tuned = (archive(folder, model, records=x, **options) for x in (None, RECORDS))
    monkeypatch.setenv("MLFC_CACHE", "off")
    assert untuned != tuned == archive(folder, model, records=RECORDS, **options)


def changed(value):
    if isinstance(value, tuple | str):
        return value + (value[:1] or ("x",))
    return not value if isinstance(value, bool) else (value or 0) + 1


def test_every_field_of_a_kernel_a_machine_and_the_options_is_part_of_a_kernels_key():
    kernel, options = kernels_of(layer().model()).calls[0].kernel, settle_options("llvm")
    target, machine = options.target, options.target.machine
    others = [
        *(
            replace(options, **{x.name: changed(getattr(options, x.name))})
            for x in fields(options)[1:]
        ),
        *(
            replace(options, target=replace(target, **{x: changed(getattr(target, x))}))
            for x in ("kind", "options", "features")
        ),
        *(
            replace(options, target=replace(target, machine=replace(machine, **{x: changed(y)})))
            for x, y in vars(machine).items()
        ),
    ]
    variants = {
        "inputs": kernel.inputs[::-1],
        "stages": kernel.stages[:1],
        "constants": frozenset(),
        "links": (1, 1),
        "small": kernel.constants,
        "nibbles": kernel.constants,
        "headroom": kernel.constants,
    }
    assert list(variants) == [x.name for x in fields(kernel)]
    unrolled = Schedule.replay(kernel, [("unroll", ("out", "i0"))])
    keys = [
        *(kernels.kernel_key(Schedule(kernel), "f", x) for x in (options, *others)),
        *(
            kernels.kernel_key(Schedule(replace(kernel, **{x: y})), "f", options)
            for x, y in variants.items()
        ),
        kernels.kernel_key(Schedule(kernel), "g", options),
        kernels.kernel_key(unrolled, "f", options),
    ]
    assert len(set(keys)) == len(keys)


def test_a_hit_repeats_the_notes(caplog, work):
    model = layer(rows="batch").model()
    for level in (logging.ERROR, logging.WARNING, logging.WARNING):
        with caplog.at_level(level, "mlfc"):
            mlfc.build(model)
    assert caplog.text.count("set to 1") == work.count("import") == 2


def test_a_dump_sees_every_step(work):
    titles = []
    for dump in (None, lambda kind, title, text: titles.append(title)):
        mlfc.build(layer().model(), dump=dump)
    assert {"after fuse", "after Vectorize"} <= set(titles) and work == ["import", "lower"] * 2


def test_an_operator_that_is_defined_again_takes_effect(work):
    x = normal(5)
    for gain in (2, 3, 2):
        model, feeds = model_of(lambda x, gain=gain: x * gain, x)
        np.testing.assert_array_equal(*mlfc.load(mlfc.build(model)).run(feeds).values(), x * gain)
    assert work == ["import", "lower", "import", "lower", "import"]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-40] + bytes(20) + x[-20:]]
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, work, damage):
    check(layer())
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    check(layer())
    check(layer())
    assert work == ["import", "lower"] * 2


def test_a_folder_that_cannot_be_used_is_no_error(folder):
    folder.write_text("a file")
    check(layer())
    assert folder.read_text() == "a file"


SCRIPT = """
import resource, signal, sys
import mlfc
if limit := int(sys.argv[3]):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
library = mlfc.build(sys.argv[1], threads=2)
resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
library.export(sys.argv[2])
print("onnx" in sys.modules)
"""


def many_kernels():
    net = Net()
    x = net.input(normal(3, 8))
    for size in range(8, 16):
        x = net.Tanh(net.MatMul(x, normal(size, size + 1)))
    return net.model()


@pytest.mark.slow
def test_scripts_without_a_guard_at_once_and_on_a_full_disk(tmp_path, folder):
    (tmp_path / "script.py").write_text(SCRIPT)
    onnx.save(many_kernels(), tmp_path / "m.onnx")

    def start(name, limit=0):
        command = [sys.executable, "script.py", "m.onnx", f"{name}.tar", str(limit)]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)

    assert start("full", limit=100).communicate()[0] == "True\n" and not any(folder.iterdir())
    assert all(x.communicate()[0] for x in [start("first"), start("second")])
    assert start("warm").communicate()[0] == "False\n"
    archives = [x.read_bytes() for x in tmp_path.glob("*.tar")]
    assert len(archives) == 4 and len(set(archives)) == 1


def test_a_daemonic_process_builds(tmp_path, folder, monkeypatch):
    def build():
        mlfc.build(many_kernels()).export(tmp_path / "daemon.tar")

    monkeypatch.setenv("MLFC_CACHE", "off")
    monkeypatch.setattr(kernels, "available_cores", lambda: 2)
    worker = multiprocessing.get_context("fork").Process(target=build, daemon=True)
    worker.start()
    worker.join()
    assert (tmp_path / "daemon.tar").read_bytes() == archive(folder, many_kernels())
