"""Both hosts keep to what the least of Vulkan's devices allows, and make the same calls."""

import ctypes
import os
import re
import signal
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import mlfc
from mlfc.errors import ArchiveError, OptionError
from mlfc.runtime.gpu.executor import gpu_executor
from mlfc.runtime.gpu.vulkan import api, devices
from mlfc.tuning import Database
from tests.external import tool, unavailable
from tests.models import Net, assert_same, i64, normal, reference
from tests.runtime.gpu.hosts import c_runner, interposed, layers, run_from
from tests.runtime.gpu.test_host import EXPECTED, FEEDS, MODEL

pytestmark = [pytest.mark.requires_gpu("vulkan"), pytest.mark.usefixtures("validated")]
SMALL_RANGE = "vulkan -max_storage_buffer_range=4096"


@pytest.fixture(scope="session")
def headers():
    if not Path("/usr/include/vulkan/vulkan.h").exists():
        unavailable("Vulkan's headers are not installed")


@pytest.fixture(scope="session")
def modest_loader(headers, tmp_path_factory):
    source = Path(__file__).with_name("modest_vulkan.c")
    return interposed(devices.LIBRARY, source, tmp_path_factory.mktemp("modest"))


@pytest.fixture
def modest(modest_loader, monkeypatch):
    monkeypatch.setattr(devices, "LIBRARY", str(modest_loader))
    monkeypatch.setattr(devices, "_open", devices._open.__wrapped__)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(modest_loader.parent), prepend=":")


@pytest.fixture(params=["python", "c"])
def run(request, modest, tmp_path):
    return partial(run_from, request.param, tmp_path / "c")


def many_inputs(count, length=300):
    net = Net()
    net.Sum(*(net.input(normal(length, seed=n)) for n in range(count)))
    return net.model(), net.feeds


def layout(name):
    """A struct's size and its members' offsets in Python, by the C that gives each."""
    kind = api.c_type(name)
    members = (x for x, _ in kind._fields_ if not x.startswith("unused"))
    offsets = {f"offsetof({name}, {x})": getattr(kind, x).offset for x in members}
    return {f"sizeof({name})": ctypes.sizeof(kind), **offsets}


def test_the_declarations_are_vulkan_s(headers, tmp_path):
    checks = [f"VK_{name} == {value}" for name, value in vars(api.VK).items()]
    for name in api.STRUCTS:
        kind = api.c_type(name)
        checks += (f"{x} == {value}" for x, value in layout(name).items())
        if hasattr(kind, "sType"):
            words = re.findall(r"\d+Bit|[A-Z][a-z]+|\d", name.removeprefix("Vk"))
            checks.append(f"VK_STRUCTURE_TYPE_{'_'.join(words).upper()} == {api.new(name).sType}")
    lines = ["#include <vulkan/vulkan.h>", *(f'_Static_assert({x}, "{x}");' for x in checks)]
    (tmp_path / "checks.c").write_text("\n".join(lines))
    subprocess.run([tool("gcc"), "-fsyntax-only", tmp_path / "checks.c"], check=True)
    assert len(checks) > 200


@pytest.mark.parametrize("triple", ["i386-linux-gnu", "armv7a-linux-gnueabihf"])
def test_the_declarations_hold_on_a_32_bit_host(headers, triple):
    figures = [x for name in api.STRUCTS for x in layout(name)]
    command = [tool("clang"), "-target", triple, "-ffreestanding", "-S", "-o-", "-xc", "-"]
    command += "-idirafter", "/usr/include"

    def under(header):
        source = f"{header}\nint figures[] = {{{', '.join(figures)}}};"
        text = subprocess.check_output(command, input=source, text=True)
        return dict(zip(figures, re.findall(r"\.long\s+(\d+)", text), strict=True))

    assert under(api._HEADER) == under("#include <vulkan/vulkan.h>")


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_a_model_is_spread_over_several_allocations(run, executor, monkeypatch):
    monkeypatch.setenv("MODEST_BYTES", "5000")
    assert_same(run(*layers(), target="vulkan", executor=executor), reference(*layers()))


def test_a_tensor_that_no_allocation_holds_is_refused(run, monkeypatch):
    monkeypatch.setenv("MODEST_BYTES", "4095")
    with pytest.raises(ArchiveError, match=r"takes 4096 bytes.* at most 4095 at once"):
        run(*layers(), target="vulkan")


def test_more_buffers_than_descriptors_and_a_tensor_beyond_one(run, monkeypatch):
    monkeypatch.setenv("MODEST_RANGE", "4096")
    assert_same(run(*many_inputs(9), target=SMALL_RANGE), reference(*many_inputs(9)))
    net = Net()
    net.Gather(np.arange(9000).astype(np.int8), net.input(i64(0, 3839, 3840, 7679, 7680, -1)))
    assert_same(run(net.model(), net.feeds, target=SMALL_RANGE), reference(net.model(), net.feeds))
    with pytest.raises(ArchiveError, match="too far apart for its 4 descriptors"):
        run(*many_inputs(5, 900), target=SMALL_RANGE)


def test_a_tensor_in_hundreds_of_parts_compiles():
    net = Net()
    net.Gather(normal(80_000), net.input(i64(0)))
    module = mlfc.build(net.model(), target="vulkan -max_storage_buffer_range=1024").module
    assert max(len(x.bindings) for x in module.device.shaders) > 400


def test_no_descriptor_spans_more_than_an_index_reaches(modest, monkeypatch):
    monkeypatch.setenv("MODEST_RANGE", str(2**32 - 1))
    assert devices.chosen_device().max_range == 2**31


def test_loading_names_all_that_the_device_lacks(run, monkeypatch):
    monkeypatch.setenv("MODEST_RANGE", "4096")
    net = Net()
    for dtype in "int8", "int16", "int64", "float64":
        net.Abs(net.input(normal(3).astype(dtype)))
    net.Sum(*(net.input(normal(9000, seed=n)) for n in range(5)))
    net.CumSum(net.input(normal(2, 8192)), np.int64(1))
    options = "8bit_buffer", "16bit_buffer", "int64", "float64"
    target = " ".join(["vulkan", *(f"-supports_{x}=1" for x in options)])
    target += " -max_num_threads=1024 -max_per_stage_descriptor_storage_buffer=8"
    outputs = [x.output[0] for x in net.model().graph.node]
    with pytest.raises(ArchiveError, match="compile it with the target") as error:
        run(net.model(*outputs), net.feeds, target=target)
    for name in (
        *("storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt64", "shaderFloat64"),
        *("maxComputeWorkGroupInvocations", "maxPerStageDescriptorStorageBuffers of 6"),
        "maxStorageBufferRange",
    ):
        assert name in str(error.value)


def test_both_hosts_record_the_launches_once_and_alike(modest, monkeypatch, tmp_path):
    net = Net()
    x = net.input(normal(20, 36))
    total = net.Sum(net.Softmax(x, axis=0), *normal(4, 36))
    model = net.model(net.Softmax(x, axis=1), net.MatMul(total, normal(36, 8)))
    library, traces = mlfc.build(model, target="vulkan"), []

    def twice(feeds):
        loaded = mlfc.load(library)
        return [loaded.run(feeds), loaded.run(feeds)][-1]

    for number, host in enumerate([twice, c_runner(library, tmp_path / "c")]):
        monkeypatch.setenv("MODEST_TRACE", str(path := tmp_path / str(number)))
        assert_same(host(net.feeds), reference(model, net.feeds))
        traces.append(path.read_text().splitlines())

    def of_kind(trace, *kinds):
        return [x for x in trace if x.startswith(kinds)]

    def recording(trace):
        commands = of_kind(trace, "command")
        places = [n for n, x in enumerate(commands) if "dispatch" in x]
        return commands[places[0] - 1 : places[-1] + 1]

    python, c = traces
    for kinds in ("allocate", "module", "pipeline", "descriptor"), ("submit",):
        assert of_kind(python, *kinds) == of_kind(c, *kinds)
    assert recording(python) == recording(c)
    launches = len(library.module.device.plan.launches)
    assert len(of_kind(c, "command dispatch")) == launches
    assert 1 < len(of_kind(recording(c), "command barrier")) < launches
    assert of_kind(c, "submit") == ["submit 1", *["submit 3", "submit 1"] * 2]


def test_each_failure_of_the_driver_is_reported(modest, monkeypatch, tmp_path):
    library = mlfc.build(MODEL, target="vulkan")
    hosts = (lambda feeds: mlfc.load(library).run(feeds)), c_runner(library, tmp_path / "c")
    names = re.findall(r"X\(int32_t, (vk\w+)", api._HEADER)
    for name in names:
        monkeypatch.setenv("MODEST_FAIL", name)
        for host in hosts:
            with pytest.raises(
                ArchiveError, match=rf"{name} failed with VK_ERROR_OUT_OF_DEV.*; free"
            ):
                host(FEEDS)
    assert len(names) == 21


def test_a_model_runs_again_after_a_failed_submission(modest, monkeypatch):
    model = mlfc.load(mlfc.build(MODEL, target="vulkan"))
    with monkeypatch.context() as patch, pytest.raises(ArchiveError, match="vkQueueSubmit"):
        patch.setenv("MODEST_FAIL", "vkQueueSubmit")
        model.run(FEEDS)
    assert_same(model.run(FEEDS), EXPECTED)


def test_a_model_runs_again_after_an_interrupted_recording(monkeypatch):
    model = mlfc.load(mlfc.build(MODEL, target="vulkan"))
    model.run(FEEDS)
    call = api.Loader.__call__

    def interrupted(self, name, *args):
        if name == "vkEndCommandBuffer":
            monkeypatch.undo()
            raise KeyboardInterrupt
        call(self, name, *args)

    monkeypatch.setattr(api.Loader, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.run(FEEDS)
    assert_same(model.run(FEEDS), EXPECTED)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_that_drops_a_model_leaves_the_driver_alone():
    model = mlfc.load(mlfc.build(MODEL, target="vulkan"))
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(10)
        del model
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(model.run(FEEDS), EXPECTED)


def test_a_long_loop_is_right_or_refused():
    """Older releases of lavapipe end it early."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]> count (int64 n, float x) => (float y) {
          y = Loop(n, "", x) <body = turn (int64 i, bool on, float a) => (bool still, float b) {
            still = Identity(on)
            one = Constant<value = float {1}>()
            b = Add(a, one)
          }>
        }""")
    loaded = mlfc.load(mlfc.build(model, target="vulkan"))
    try:
        assert loaded.run({"n": np.int64(70_000), "x": np.float32(0)})["y"] == 70_000
    except mlfc.InputError as error:
        assert "ended a loop early" in str(error)
    assert loaded.run({"n": np.int64(60_000), "x": np.float32(0)})["y"] == 60_000


def test_the_environment_names_a_device(run, monkeypatch):
    monkeypatch.setenv("MLFC_VULKAN_DEVICE", "99")
    with pytest.raises((OptionError, ArchiveError), match="MLFC_VULKAN_DEVICE"):
        run(*layers(), target="vulkan")


@pytest.mark.slow
def test_tuning_measures_on_the_device():
    (model, feeds), records = layers(), Database()
    assert mlfc.tune(model, records=records, trials=4, target="vulkan").trials == 4
    assert not any(x.error for x in records.records())
    tuned = mlfc.load(mlfc.build(model, records=records, target="vulkan"))
    assert_same(tuned.run(feeds), reference(model, feeds))


def test_damaged_bindings_are_refused():
    module = mlfc.build(MODEL, target="vulkan").module
    first, *others = module.device.shaders
    for wrong in {"argument": 99}, {"size": 1 << 40}, {"start": -16}:
        bindings = replace(first.bindings[0], **wrong), *first.bindings[1:]
        code = replace(module.device, shaders=(replace(first, bindings=bindings), *others))
        with pytest.raises(ArchiveError, match="damaged"):
            gpu_executor(module, code)


def test_damaged_spirv_never_reaches_the_driver():
    module = mlfc.build(MODEL, target="vulkan").module
    whole = bytes(module.files[name := module.device.images[0]])
    for wrong in b"", whole[:-40], whole[:-9] + b"\x7f" + whole[-8:]:
        with pytest.raises(ArchiveError, match=r"SPIR-V of \w+ is damaged"):
            gpu_executor(replace(module, files={**module.files, name: wrong}), module.device)
