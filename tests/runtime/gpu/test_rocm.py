"""What is ROCm's own in both hosts, and whole models on both widths of wavefront.

The tests of the other files that take `target` or `stream_target` run on HIP's double too.
"""

import gc
import os
import runpy
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

import mlfc
from mlfc.errors import ArchiveError, InputError, UnsupportedError
from mlfc.runtime.gpu import hip_api, rocm
from mlfc.tuning import Database, LocalRunner
from tests.hip_kernels import beyond_registers
from tests.models import assert_same, reference
from tests.runtime.gpu import test_models
from tests.runtime.gpu.c_host import CHost
from tests.runtime.gpu.test_host import EXPECTED, FEEDS, MODEL, c_program
from tests.runtime.gpu.test_streams import captured, fetched, on_device, room_for, traced
from tests.runtime.gpu.test_tuning import NET, job_for
from tests.sampling import SEED, sample

TARGET, OTHER = "rocm -mcpu=gfx90a", "rocm -mcpu=gfx1100"


@pytest.fixture(params=["90a", "1100"])
def processor(request, hip_double, monkeypatch):
    """The target of the double's first device. No kernel that is compiled may spill."""
    monkeypatch.setenv("FAKE_HIP_ARCH", request.param)
    images, add = [], hip_double.add
    monkeypatch.setattr(hip_double, "add", lambda *x: images.append(x[1]) or add(*x))
    yield f"rocm -mcpu=gfx{request.param}"
    assert images and not any(map(beyond_registers, images))


@pytest.mark.slow
def test_the_stress_cases_without_spills(shared, processor):
    cases = runpy.run_path(shared / "cases" / "stress_cases.py")["CASES"]
    for number, name in enumerate(sample(cases, 2, f"{SEED}{processor}")):
        model, feeds = cases[name]()
        library = mlfc.build(model, target=processor, executor=("aot", "graph")[number % 2])
        assert_same(mlfc.load(library).run(feeds), reference(model, feeds), 1e-5)


_TINY = [
    (processor, name, dtype)
    for processor in ("90a", "1100")
    for name in ("ad", "kws", "resnet8", "vww")
    for dtype in ("f32", "int8")
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "name", "dtype"), sample(_TINY, 1, SEED), indirect=["processor"]
)
def test_the_tiny_models_without_spills(shared, processor, name, dtype):
    test_models.test_the_tiny_models(shared, processor, name, dtype)


def test_a_code_object_for_another_gpu_is_refused(hip_double, monkeypatch, tmp_path):
    library, program = mlfc.build(MODEL, target=TARGET), c_program(tmp_path, TARGET)
    monkeypatch.setenv("FAKE_HIP_ARCH", "1100")
    with pytest.raises(ArchiveError, match=f"compile with the target '{OTHER}'") as caught:
        mlfc.load(library)
    assert program.start(FEEDS).stderr.decode() == str(caught.value)


def test_each_failure_of_the_runtime_is_reported(hip_double, monkeypatch, tmp_path):
    """Each entry point that a run on a stream or from the host calls, on the second device."""
    library, driver = mlfc.build(MODEL, target=OTHER), rocm.driver()
    compiled, names = CHost(library, tmp_path), hip_api.SIGNATURES
    names = [hip_api.SHARED[x][0] if x in hip_api.SHARED else x for x in names]
    # A failure to free has no remedy.
    quiet = "hipFree", "hipHostFree", "hipModuleUnload", "hipGraphExecDestroy"
    quiet += "hipStreamDestroy", "hipEventDestroy"

    def work(load):
        with driver.within(2):
            model = load()
            model.run(FEEDS)
            model.run(inputs, outputs=outputs, stream=0)
            model.synchronize()

    def opened():
        compiled.run(FEEDS)
        return compiled

    with driver.within(2):
        inputs, outputs = on_device(FEEDS), room_for(EXPECTED)
        driver.primary_context_of(1)
    for load in partial(mlfc.load, library), opened:
        before = {name: hip_double.calls(name) for name in names}
        work(load)
        called = [x for x in names if hip_double.calls(x) > before[x] and x not in quiet]
        assert len(called) >= 21
        for name in called:
            compiled.release()
            gc.collect(1)
            with monkeypatch.context() as patch, pytest.raises(mlfc.Error) as caught:
                patch.setenv("FAKE_CUDA_FAIL", name)
                work(load)
            assert f"{name} failed with hipErrorOutOfMemory (2)" in str(caught.value)
            assert driver.number("cuCtxGetDevice") == 0


def test_python_runs_on_the_current_device_and_c_stays_on_its_first(hip_double, tmp_path):
    library, driver = mlfc.build(MODEL, target=OTHER), rocm.driver()
    compiled, here = CHost(library, tmp_path), (on_device(FEEDS), room_for(EXPECTED))
    with pytest.raises(ArchiveError, match=TARGET):
        compiled.run(FEEDS)
    with driver.within(2):
        model, there = mlfc.load(library), (on_device(FEEDS), room_for(EXPECTED))
        assert_same(compiled.run(FEEDS), EXPECTED)
        assert_same(fetched(model.run(there[0], outputs=there[1])), EXPECTED)
        with pytest.raises(InputError, match="belongs to another ROCm device"):
            model.run(here[0])
    assert_same(compiled.run(FEEDS), EXPECTED)
    assert driver.number("cuCtxGetDevice") == 0
    with pytest.raises(ArchiveError, match="not ROCm memory of the model's device"):
        compiled.run(*here, stream=0)
    with pytest.raises(ArchiveError, match=TARGET):
        model.run(FEEDS)


def test_both_hosts_make_the_same_calls_and_refuse_a_capture(hip_double, monkeypatch, tmp_path):
    library, driver, traces = mlfc.build(MODEL, target=TARGET), rocm.driver(), []
    stream, compiled = driver.handle("cuStreamCreate", 0), CHost(library, tmp_path)
    inputs, outputs = on_device(FEEDS), room_for(EXPECTED)
    driver.primary_context_of(0)
    for load in partial(mlfc.load, library), lambda: compiled:
        with traced(monkeypatch, tmp_path / "trace") as lines:
            host = load()
            for on in stream, 0:
                host.run(FEEDS)
                host.run(inputs, outputs=outputs, stream=on)
            with (
                captured(stream),
                pytest.raises((UnsupportedError, ArchiveError), match="captured"),
            ):
                host.run(inputs, outputs=outputs, stream=stream)
            host.synchronize()
        with traced(monkeypatch, tmp_path / "trace") as last:
            host = host.release() if host is compiled else None
            gc.collect()
        traces.append(lines + sorted(set(last)))
    assert traces[0] == traces[1]
    assert {"hipGraphLaunch default", "hipModuleUnload"} <= set(traces[0])
    assert_same(fetched(outputs), EXPECTED)


def test_both_hosts_find_the_runtime_or_say_that_it_is_missing(hip_double, monkeypatch, tmp_path):
    library = mlfc.build(MODEL, target=TARGET)
    for found, message in {
        "libnone.so": "is not installed .*ROCM_PATH",
        __file__: "does not load .*ELF header.*LD_LIBRARY_PATH",
        "libm.so.6": "lacks hipInit; install ROCm 6",
    }.items():
        monkeypatch.setattr(rocm, "rocm_libraries", lambda _, x=found: [x])
        with pytest.raises(ArchiveError, match=f"the HIP runtime {message}"):
            mlfc.load(library)
    # So that no runtime of this machine comes first, the program sees only the folder.
    (tmp_path / "only.c").write_text(_ONLY_IN % tmp_path)
    program = c_program(tmp_path, TARGET, flags=["only.c", "-Wl,--wrap=dlopen"])
    for variable in "ROCM_PATH", "CONDA_PREFIX":
        assert b"cannot load the HIP runtime" in program.start(FEEDS).stderr
        (tmp_path / variable / "lib").mkdir(parents=True)
        (tmp_path / variable / "lib/libamdhip64.so.6").symlink_to(hip_double.path)
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(tmp_path / variable))
            assert_same(program.run(FEEDS), EXPECTED)


_ONLY_IN = """
#include <string.h>
void* __real_dlopen(const char*, int);
void* __wrap_dlopen(const char* x, int mode) {
  return strstr(x, "%s") ? __real_dlopen(x, mode) : 0;
}
"""


def test_a_forked_process_is_refused(hip_double, monkeypatch):
    model = mlfc.load(library := mlfc.build(MODEL, target=TARGET))
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", os.getppid)
        for attempt in lambda: model.run(FEEDS), lambda: mlfc.load(library):
            with pytest.raises(ArchiveError, match="fork"):
                attempt()


def test_the_command_lists_devices(hip_double):
    command = [sys.executable, "-m", "mlfc", "devices"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [" ".join(x.split()) for x in lines if x.startswith("rocm")] == [
        f"rocm:0 Double HIP 6.3 1700000 104 64 1024 65536 {TARGET}",
        f"rocm:1 Double HIP 6.3 1700000 48 32 1024 65536 {OTHER}",
    ]


@pytest.mark.slow
def test_the_tuner_measures_only_its_own_processor(hip_double):
    with closing(LocalRunner(60)) as runner:
        assert runner.run(job_for(TARGET)).result().cost > 0
    with pytest.raises(mlfc.OptionError, match=f"its own target is '{TARGET}'"):
        mlfc.tune(NET.model(), records=Database(), trials=1, target=OTHER)
