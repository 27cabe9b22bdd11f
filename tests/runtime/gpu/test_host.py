"""The host's side of a GPU module: the archive, its C, the loader, and their use of the driver."""

import gc
import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto

import mlfc
from mlfc.codegen.gpu import host
from mlfc.errors import ArchiveError, InputError, OptionError, UnsupportedError
from mlfc.runtime.gpu import cuda, opencl
from mlfc.tuning.measuring.gpu_measure import OnDevice
from tests.c_programs import SANITIZED, unpack
from tests.models import Net, assert_same, i64, normal, reference
from tests.runtime.gpu.double import CudaArray, driver_in_use
from tests.runtime.gpu.hosts import c_driver

EXECUTORS = pytest.mark.parametrize("executor", ["aot", "graph"])


def network():
    """Its kernels have barriers, and a check of the indices comes before the last."""
    net = Net()
    x = net.Relu(net.MatMul(net.input(normal(20, 36), "x"), normal(36, 40)))
    net.Gather(net.Softmax(x), net.input(i64(3, 19), "rows"))
    return net.model(), net.feeds


MODEL, FEEDS = network()
EXPECTED = reference(MODEL, FEEDS)
(OUTPUT,) = EXPECTED
OUT_OF_RANGE = {**FEEDS, "rows": i64(3, 1 << 40)}


def c_program(folder, target, executor="aot", compiler="gcc", model=MODEL, flags=(), **options):
    library = mlfc.build(model, target=target, executor=executor, **options)
    # The address sanitizer cannot follow the double's fibers.
    flags = [*flags, "-pedantic", "-Wl,--no-as-needed"]
    flags += ["-fsanitize=undefined", SANITIZED[1]] if compiler == "gcc" else []
    return c_driver(library, folder, *flags, compiler=compiler)


@EXECUTORS
def test_an_archive_runs_from_python_and_recovers_from_a_failed_check(target, executor, tmp_path):
    mlfc.build(MODEL, target=target, executor=executor).export(tmp_path / "model.tar")
    model = mlfc.load(tmp_path / "model.tar")
    assert_same(model.run(FEEDS), EXPECTED)
    with pytest.raises(InputError, match="Gather"):
        model.run(OUT_OF_RANGE)
    with ThreadPoolExecutor(2) as threads:
        for outputs in threads.map(model.run, [FEEDS] * 4):
            assert_same(outputs, EXPECTED)


@pytest.mark.parametrize(("executor", "compiler"), [("aot", "gcc"), ("graph", "clang")])
def test_an_archive_runs_from_c(target, executor, compiler, tmp_path):
    program = c_program(tmp_path, target, executor, compiler)
    assert_same(program.run(FEEDS), EXPECTED)
    assert program.start(OUT_OF_RANGE).returncode in program.module.faults


@EXECUTORS
def test_the_metadata_names_the_device(target, executor, tmp_path):
    unpack(tmp_path, mlfc.build(MODEL, target=target, executor=executor))
    entry = json.loads((tmp_path / "metadata.json").read_text())["modules"]["default"]
    assert entry["mlfc"]["format_version"] == 2
    (main,) = entry["memory"]["functions"]["main"]
    assert (
        main["device"]
        == {"cuda": 2, "opencl": 4, "vulkan": 7, "rocm": 10}[kind := target.split()[0]]
    )
    assert main["workspace_size_bytes"] >= 20 * 40 * 4
    assert main["constants_size_bytes"] >= 36 * 40 * 4
    members = {"cuda": {".cu", ".ptx", ".cubin"}, "opencl": {".cl"}, "rocm": {".hip", ".hsaco"}}
    suffixes = {path.suffix for path in tmp_path.glob("codegen/**/*")}
    assert suffixes >= {**members, "vulkan": {".spv"}}[kind]


def test_a_result_never_takes_the_place_of_an_argument():
    net = Net()
    x = net.MatMul(net.input(normal(8, 8)), normal(8, 8))
    net.MatMul(net.Softmax(net.Softmax(x, axis=0), axis=1), normal(8, 8, seed=1))
    launches = mlfc.build(net.model(), target="opencl").module.device.plan.launches
    assert len(launches) > 2
    assert all(np.diff(sorted(launch.args)).min() >= 8 * 8 * 4 for launch in launches)


def test_later_runs_only_copy_and_replay_and_all_is_freed(double):
    def counts(*names):
        return np.array([double.calls(name) for name in names])

    library = mlfc.build(MODEL, target="cuda")
    made = "cuMemAlloc_v2", "cuModuleGetFunction", "cuGraphCreate", "cuGraphInstantiateWithFlags"
    freed = "cuMemFree_v2", "cuGraphExecDestroy", "cuModuleUnload", "cuStreamDestroy_v2"
    gc.collect()
    start, freed_before = counts(*made), counts(*freed)
    model = mlfc.load(library)
    model.run(FEEDS)
    warm, work = counts(*made), counts("cuMemcpyHtoDAsync_v2", "cuGraphLaunch")
    model.run(FEEDS)
    allocations, _, _, graphs = warm - start
    assert allocations == 1 and list(counts(*made)) == list(warm)
    assert list(counts("cuMemcpyHtoDAsync_v2", "cuGraphLaunch") - work) == [2, 1]
    del model
    gc.collect()
    assert list(counts(*freed) - freed_before) == [1, graphs, 1, 1]


def test_each_failure_of_the_driver_is_reported(double, monkeypatch, tmp_path):
    library, program = mlfc.build(MODEL, target="cuda"), c_program(tmp_path, "cuda")
    for name in (
        *("cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuStreamCreate", "cuMemAlloc_v2"),
        *("cuModuleLoadData", "cuModuleGetFunction", "cuMemcpyHtoDAsync_v2"),
        *("cuGraphCreate", "cuGraphAddKernelNode_v2", "cuGraphInstantiateWithFlags"),
        *("cuGraphDestroy", "cuGraphLaunch", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"),
    ):
        message = f"{name} failed with CUDA_ERROR_OUT_OF_MEMORY"
        with monkeypatch.context() as patch:
            patch.setenv("FAKE_CUDA_FAIL", name)
            with pytest.raises(ArchiveError, match=message):
                mlfc.load(library).run(FEEDS)
            done = program.start(FEEDS)
        assert done.returncode == 255 and message in done.stderr.decode()
        assert cuda.driver().handle("cuCtxGetCurrent") == 0


def test_the_tuner_times_launches_without_copies(double):
    module = mlfc.build(MODEL, target="cuda").module
    result = np.zeros_like(EXPECTED[OUTPUT])
    loaded = OnDevice(module, [*FEEDS.values(), result])
    loaded.call()
    assert_same({OUTPUT: result}, EXPECTED)
    loaded.turn(0)
    names = "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuGraphCreate", "cuGraphLaunch"
    before = [double.calls(name) for name in names]
    assert loaded.turn(0) > 0
    assert [double.calls(name) - n for name, n in zip(names, before, strict=True)] == [0, 0, 0, 1]


def test_a_model_outlives_a_graph_that_cannot_be_made(double, monkeypatch):
    model = mlfc.load(mlfc.build(MODEL, target="cuda"))
    with monkeypatch.context() as patch, pytest.raises(ArchiveError):
        patch.setenv("FAKE_CUDA_FAIL", "cuGraphAddKernelNode_v2")
        model.run(FEEDS)
    assert_same(model.run(FEEDS), EXPECTED)


def with_every_kernel(monkeypatch, **fields):
    original = host.device_kernel
    monkeypatch.setattr(host, "device_kernel", lambda *x: replace(original(*x), **fields))


def test_a_kernel_gets_the_shared_memory_that_the_device_has(double, monkeypatch, tmp_path):
    with_every_kernel(monkeypatch, shared_bytes=200 << 10)
    library, program = mlfc.build(MODEL, target="cuda"), c_program(tmp_path, "cuda")
    remedy = "'cuda -arch=sm_86 -max_shared_memory_per_block=101376'"
    with pytest.raises(ArchiveError, match=f"needs 204800 bytes .*{remedy}") as caught:
        mlfc.load(library)
    assert program.start(FEEDS).stderr.decode() == str(caught.value)
    monkeypatch.setenv("FAKE_CUDA_ARCH", "90")
    assert_same(mlfc.load(library).run(FEEDS), EXPECTED)
    assert_same(program.run(FEEDS), EXPECTED)


@pytest.mark.parametrize("version", [12020, 12030])
def test_a_kernel_starts_early_where_the_driver_allows(double, version, monkeypatch, tmp_path):
    with_every_kernel(monkeypatch, starts_early=True)
    monkeypatch.setenv("FAKE_CUDA_VERSION", str(version))
    monkeypatch.setattr(cuda, "_open", cuda.CudaDriver)
    library, program = mlfc.build(MODEL, target="cuda"), c_program(tmp_path, "cuda")
    before = double.calls("cuGraphAddDependencies_v2")
    assert_same(mlfc.load(library).run(FEEDS), EXPECTED)
    assert_same(program.run(FEEDS), EXPECTED)
    assert (double.calls("cuGraphAddDependencies_v2") > before) == (version >= 12030)
    monkeypatch.setenv("FAKE_CUDA_FAIL", "cuGraphAddDependencies_v2")
    assert bool(program.start(FEEDS).returncode) == (version >= 12030)


@pytest.fixture
def context(stream_target):
    with driver_in_use().within(driver_in_use().primary_context):
        yield


@EXECUTORS
def test_device_arrays_are_read_and_filled(stream_target, context, executor):
    model = mlfc.load(mlfc.build(MODEL, target=stream_target, executor=executor))
    for seed in range(2):
        feeds = {**FEEDS, "x": normal(20, 36, seed=seed)}
        given, result = {**feeds, "x": CudaArray(feeds["x"])}, CudaArray(0 * EXPECTED[OUTPUT])
        assert model.run(given, outputs={OUTPUT: result})[OUTPUT] is result
        assert_same({OUTPUT: result.get()}, reference(MODEL, feeds))
        assert_same(model.run(given), reference(MODEL, feeds))


def test_device_arrays_are_not_copied_and_stay_in_the_callers_context(double):
    net, driver = Net(), cuda.driver()
    y = net.Relu(net.input(normal(8), "x"))
    model = mlfc.load(mlfc.build(net.model(), target="cuda"))
    with driver.within(own := double.new_context()):
        x, result = CudaArray(normal(8)), CudaArray(np.zeros(8, np.float32))
        copies = [double.calls(f"cuMemcpy{way}Async_v2") for way in ("HtoD", "DtoH")]
        model.run({"x": x}, outputs={y: result})
        assert copies == [double.calls(f"cuMemcpy{way}Async_v2") for way in ("HtoD", "DtoH")]
        assert driver.handle("cuCtxGetCurrent") == own
        np.testing.assert_array_equal(result.get(), np.maximum(normal(8), 0))
    with pytest.raises(InputError, match="another CUDA context"):
        model.run({"x": x})


def test_a_later_context_gets_the_weights_that_were_loaded(double, tmp_path):
    mlfc.build(MODEL, target="cuda").export(path := tmp_path / "model.tar")
    model = mlfc.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    with cuda.driver().within(double.new_context()):
        assert_same(model.run(FEEDS), EXPECTED)


def test_memory_from_a_pool_must_be_on_the_current_device(double):
    net, driver = Net(), cuda.driver()
    y = net.Neg(net.input(normal(8), "x"))
    model = mlfc.load(mlfc.build(net.model(), target="cuda"))
    with driver.within(driver.primary_context):
        double.move_to_pool(x := CudaArray(normal(8)), device=0)
        np.testing.assert_array_equal(model.run({"x": x})[y], -normal(8))
        double.move_to_pool(x, device=1)
        with pytest.raises(InputError, match="another CUDA context"):
            model.run({"x": x})


@EXECUTORS
def test_every_output_is_filled_whatever_its_origin(stream_target, context, executor):
    """An input, a constant, a value that is given twice, one that is read again, and bfloat16."""
    net = Net()
    x = net.input(normal(4, 8), "x")
    y = net.Softmax(x)
    outputs = net.Identity(x), net.Identity(normal(5)), y, net.Identity(y), net.Softmax(y, axis=0)
    half = net.Cast(y, to=TensorProto.BFLOAT16)
    model = mlfc.load(
        mlfc.build(net.model(*outputs, half), target=stream_target, executor=executor)
    )
    arrays = {info.name: CudaArray(np.zeros(info.shape, info.dtype)) for info in model.outputs}
    model.run({"x": (given := CudaArray(net.feeds["x"]))}, outputs=arrays)
    assert_same({x: arrays[x].get() for x in outputs}, reference(net.model(*outputs), net.feeds))
    rounded = arrays[half].get()
    assert rounded.tobytes() == arrays[y].get().astype(rounded.dtype).tobytes()
    np.testing.assert_array_equal(given.get(), net.feeds["x"])


def test_unfit_device_arrays_are_refused(stream_target, context):
    net = Net()
    y = net.Relu(net.input(value := normal(4, 4), "x"))
    model, x = mlfc.load(mlfc.build(net.model(), target=stream_target)), CudaArray(value)

    class Tracked:
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("use detach()")

    for message, output in {
        "detach": Tracked(),
        "float64": CudaArray(value.astype(float)),
        r"\(16,\)": CudaArray(value.ravel()),
        "row-major": CudaArray(value, strides=(4, 16)),
        "read-only": CudaArray(value, data=(x.address, True)),
        "aligned": CudaArray(value, data=(x.address + 4, False)),
        "not in (CUDA|ROCm) memory": CudaArray(value, data=(64, False)),
        "overlaps": x,
        "no __cuda_array_interface__": value,
    }.items():
        with pytest.raises(InputError, match=message):
            model.run({"x": x}, outputs={y: output})
    with pytest.raises(InputError, match="keys among"):
        model.run({"x": x}, outputs={"z": x})


@pytest.mark.parametrize(("kind", "missing"), [("cuda", "NVIDIA driver"), ("opencl", "OpenCL")])
def test_loading_says_which_driver_is_missing(double, kind, missing, monkeypatch, tmp_path):
    library = mlfc.build(MODEL, target=kind)
    monkeypatch.setattr({"cuda": cuda, "opencl": opencl}[kind], "LIBRARY", str(tmp_path / "none"))
    with pytest.raises(ArchiveError, match=f"{missing} .*is not installed"):
        mlfc.load(library)


@pytest.mark.requires_gpu("opencl")
def test_a_wrong_choice_of_opencl_device_is_refused(monkeypatch):
    monkeypatch.setenv("MLFC_OPENCL_DEVICE", "99")
    with pytest.raises(OptionError, match="MLFC_OPENCL_DEVICE"):
        mlfc.load(mlfc.build(MODEL, target="opencl"))


@pytest.mark.requires_gpu("opencl")
def test_a_forked_process_is_refused_rather_than_left_waiting(monkeypatch):
    model = mlfc.load(library := mlfc.build(MODEL, target="opencl"))
    monkeypatch.setattr(os, "getpid", os.getppid)
    for attempt in (lambda: model.run(FEEDS), lambda: mlfc.load(library)):
        with pytest.raises(ArchiveError, match="fork"):
            attempt()


def test_compiling_says_that_nvrtc_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(UnsupportedError, match=r"mlfc\[cuda\]"):
        mlfc.build(MODEL, target="cuda")


@pytest.mark.parametrize(
    "options",
    [{"interface": "packed"}, {"workspace": "caller"}, {"io_in_workspace": True}],
)
def test_the_options_of_cpu_memory_are_refused(options):
    with pytest.raises(OptionError, match="GPU module"):
        mlfc.build(MODEL, target="opencl", **options)


def test_the_command_lists_devices(double):
    command = [sys.executable, "-m", "mlfc", "devices"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    (row,) = (line for line in lines if line.startswith("cuda:0"))
    assert (
        " ".join(row.split()[1:]) == "Double CUDA 12.4 1590000 40 32 1024 101376 cuda -arch=sm_86"
    )
    assert any(line.startswith("cpu") and "llvm" in line for line in lines)
    failing = {**os.environ, "FAKE_CUDA_FAIL": "cuInit"}
    text = subprocess.run(command, capture_output=True, text=True, check=True, env=failing).stdout
    assert "cuInit failed" in text


def test_the_pycuda_example(cuda_target, monkeypatch, capsys):
    """PyCUDA needs the whole toolkit in order to install, so its two functions are stood in for."""
    arrays = SimpleNamespace(to_gpu=CudaArray, empty=lambda *like: CudaArray(np.empty(*like)))
    device = SimpleNamespace(
        compute_capability=lambda: divmod(int(re.search(r"\d+", cuda_target)[0]), 10)
    )
    package = SimpleNamespace(gpuarray=arrays, autoinit=SimpleNamespace(device=device))
    monkeypatch.setitem(sys.modules, "pycuda", package)
    with cuda.driver().within(cuda.driver().primary_context):
        runpy.run_module("apps.pycuda_digits.demo", run_name="__main__")
    correct, total = map(int, re.findall(r"\d+", capsys.readouterr().out))
    assert correct > 0.9 * total
