"""Both hosts: the order of their work, their reports of failed checks, and their driver calls."""

import gc
import subprocess
import sys
from contextlib import contextmanager
from ctypes import byref, c_void_p
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mlfc
from mlfc.errors import ArchiveError, InputError, UnsupportedError
from mlfc.runtime.gpu import cuda
from mlfc.runtime.gpu.hip_api import HipDriver
from tests.models import Net, assert_same, i64, normal, reference
from tests.runtime.gpu.c_host import CHost
from tests.runtime.gpu.conftest import CUDA
from tests.runtime.gpu.double import CudaArray, driver_in_use
from tests.runtime.gpu.test_host import c_program, with_every_kernel
from tests.stateful import CASES


def checked_twice():
    net = Net()
    x = net.Gather(net.Softmax(net.input(normal(6, 8), "x")), net.input(i64(3, 5), "rows"))
    net.GatherElements(net.Softmax(x, axis=0), net.input(i64(1, 7).reshape(2, 1), "at"), axis=1)
    return net.model(), net.feeds


def with_sizes():
    net = Net()
    x = net.input(normal(3, 8), "x", declared=["n", 8])
    return net.model(net.Softmax(x), net.NonZero(net.Relu(x))), net.feeds


MODEL, FEEDS = checked_twice()
EXPECTED = reference(MODEL, FEEDS)
(OUTPUT,) = EXPECTED
BAD_ROWS, BAD_AT = {"rows": i64(3, 1 << 40)}, {"at": i64(1, -99).reshape(2, 1)}
SIZED, SIZED_FEEDS = with_sizes()
DIMS = {"n": range(401)}


@pytest.fixture
def driver(stream_target):
    with driver_in_use().within(driver_in_use().primary_context):
        yield driver_in_use()


@pytest.fixture
def stream(driver):
    return driver.handle("cuStreamCreate", 1)


@pytest.fixture(params=["python", "c"])
def load(request, stream_target, driver, tmp_path):
    host = mlfc.load if request.param == "python" else partial(CHost, folder=tmp_path)
    return lambda model, **options: host(mlfc.build(model, target=stream_target, **options))


def on_device(arrays, **fields):
    return {name: CudaArray(array, **fields) for name, array in arrays.items()}


def room_for(arrays):
    return on_device({name: np.zeros_like(array) for name, array in arrays.items()})


def fetched(arrays):
    return {name: array.get() for name, array in arrays.items()}


def largest(model):
    infos = getattr(model, "module", model).outputs
    return on_device({x.name: np.zeros(x.shape, x.dtype) for x in infos})


@contextmanager
def captured(stream):
    """Gives a list, which gets the executable graph."""
    driver, graph, made = driver_in_use(), c_void_p(), []
    names = "cuStreamBeginCapture_v2", "cuStreamEndCapture"
    if isinstance(driver, HipDriver):
        names = "hipStreamBeginCapture", "hipStreamEndCapture"
    begin, end = (driver.library[x] for x in names)
    gc.collect()  # A capture does not survive the freeing of another test's model.
    assert not begin(c_void_p(stream), 0)
    try:
        yield made
    finally:
        status = end(c_void_p(stream), byref(graph))
    assert not status
    made.append(driver.handle("cuGraphInstantiateWithFlags", graph, 0))


@contextmanager
def traced(monkeypatch, path):
    """Gives a list, which gets the double's lines."""
    gc.collect()
    path.write_text("")
    with monkeypatch.context() as patch:
        patch.setenv("FAKE_CUDA_TRACE", str(path))
        yield (lines := [])
    lines += path.read_text().splitlines()


def refusals(model):
    """Each fault is the one that a run which stopped at its first failed check would give."""
    for bad, node in (
        (BAD_AT, "GatherElements"),
        (BAD_ROWS | BAD_AT, r"Gather\b"),
        (BAD_ROWS, r"Gather\b"),
    ):
        with pytest.raises(InputError, match=node):
            model.run(FEEDS | bad)
        assert_same(model.run(FEEDS), EXPECTED)


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_the_first_failed_check_is_reported(target, executor):
    refusals(mlfc.load(mlfc.build(MODEL, target=target, executor=executor)))


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_c_returns_the_status_of_the_first_failed_check(target, executor, tmp_path):
    program = c_program(tmp_path, target, executor, model=MODEL)
    assert_same(program.run(FEEDS), EXPECTED)
    for bad, is_last in (BAD_AT, True), (BAD_ROWS | BAD_AT, False):
        fault = program.module.faults[program.start(FEEDS | bad).returncode]
        assert ("GatherElements" in fault) == is_last


def test_c_recovers_from_a_failed_check_and_leaves_the_outputs(stream_target, tmp_path):
    refusals(model := CHost(mlfc.build(MODEL, target=stream_target), tmp_path))
    output = np.full_like(EXPECTED[OUTPUT], 7)
    with pytest.raises(InputError):
        model.run(FEEDS | BAD_AT, {OUTPUT: output})
    assert (output == 7).all()


def test_an_old_archive_waits_for_each_check(double, monkeypatch, tmp_path):
    module = mlfc.build(MODEL, target="cuda", executor="graph").module
    module = replace(module, device=replace(module.device, defers_checks=False))
    refusals(model := mlfc.load(mlfc.Library(module), threads=1))
    with traced(monkeypatch, tmp_path / "trace") as lines, pytest.raises(InputError):
        model.run(FEEDS | BAD_ROWS)
    assert [x.split()[0] for x in lines[3:]] == ["cuGraphLaunch", "cuStreamSynchronize"]
    with cuda.driver().within(cuda.driver().primary_context):
        arrays = on_device(FEEDS), room_for(EXPECTED)
        with pytest.raises(UnsupportedError, match="compile it again"):
            model.run(arrays[0], outputs=arrays[1], stream=0)


def test_a_run_on_device_arrays_is_one_launch_and_one_wait(double, monkeypatch, tmp_path):
    with cuda.driver().within(cuda.driver().primary_context):
        model = mlfc.load(mlfc.build(MODEL, target="cuda"))
        run = partial(model.run, on_device(FEEDS), outputs=room_for(EXPECTED))
        run()
        pushes = double.calls("cuCtxPushCurrent_v2")
        with traced(monkeypatch, tmp_path / "trace") as lines:
            run()
        assert lines == ["cuGraphLaunch default", "cuStreamSynchronize default"]
        assert double.calls("cuCtxPushCurrent_v2") == pushes


def test_an_array_that_changes_is_checked_again(stream_target, driver):
    model = mlfc.load(mlfc.build(MODEL, target=stream_target))
    assert_same(model.run(feeds := on_device(FEEDS)), EXPECTED)
    feeds["x"].__cuda_array_interface__["strides"] = [4, 24]
    with pytest.raises(InputError, match="row-major"):
        model.run(feeds)


def test_a_pytorch_tensor_is_described_once_until_it_changes(stream_target, driver, monkeypatch):
    class Tensor:
        is_cuda, requires_grad, contiguous, described = True, False, True, 0

        def __init__(self, array):
            self.array, self.shape, self.dtype = CudaArray(array), array.shape, array.dtype

        def is_contiguous(self):
            return self.contiguous

        def data_ptr(self):
            return self.array.address

        @property
        def __cuda_array_interface__(self):
            if self.requires_grad:
                raise RuntimeError("use detach()")
            self.described += 1
            strides = None if self.contiguous else (4, 24)
            own = {"shape": self.shape, "typestr": self.dtype.str, "strides": strides}
            return self.array.__cuda_array_interface__ | own

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor))
    model, x = mlfc.load(mlfc.build(MODEL, target=stream_target)), Tensor(FEEDS["x"])
    for _ in range(3):
        assert_same(model.run(FEEDS | {"x": x}), EXPECTED)
    assert x.described == 1
    changes = {"requires_grad": True, "contiguous": False, "shape": (8, 6), "dtype": np.dtype("i4")}
    for name, value in changes.items():
        with monkeypatch.context() as patch, pytest.raises(InputError):
            patch.setattr(x, name, value)
            model.run(FEEDS | {"x": x})
    x.array = CudaArray(other := normal(6, 8, seed=9))
    assert_same(model.run(FEEDS | {"x": x}), reference(MODEL, FEEDS | {"x": other}))


@pytest.mark.requires_gpu("cuda")
def test_with_the_streams_and_graphs_of_pytorch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    inputs = {name: torch.from_numpy(x).cuda() for name, x in FEEDS.items()}
    y = torch.zeros(EXPECTED[OUTPUT].shape, device="cuda")
    model = mlfc.load(mlfc.build(MODEL, target=cuda.devices()[0].target))
    run, graph = partial(model.run, inputs, outputs={OUTPUT: y}), torch.cuda.CUDAGraph()
    gc.collect()
    with torch.cuda.graph(graph):
        run(stream=torch.cuda.current_stream())
    for start in run, graph.replay, partial(run, stream=torch.cuda.current_stream()):
        y.zero_()
        start()
        assert_same({OUTPUT: y.cpu().numpy()}, EXPECTED)
    inputs["at"].fill_(99)
    graph.replay()
    with pytest.raises(InputError, match="GatherElements"):
        model.synchronize()


def test_an_interrupted_run_leaves_no_failure_behind(double, monkeypatch):
    model, launch = mlfc.load(mlfc.build(MODEL, target="cuda")), cuda.CudaSession.launch

    def interrupted(*args):
        launch(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cuda.CudaSession, "launch", interrupted)
        model.run(FEEDS | BAD_ROWS)
    assert_same(model.run(FEEDS), EXPECTED)


@pytest.mark.parametrize("waits", [True, False])
def test_a_run_follows_the_streams_of_its_arrays(stream_target, driver, stream, waits):
    model, feeds = mlfc.load(mlfc.build(MODEL, target=stream_target)), {}
    for name, array in FEEDS.items():
        producer = driver.handle("cuStreamCreate", 1)
        feeds[name] = CudaArray(np.zeros_like(array), stream=producer)
        copy = feeds[name].address, CudaArray(array).address, array.nbytes
        driver("cuMemcpyDtoDAsync_v2", *copy, producer)
    outputs = model.run(feeds, outputs=room_for(EXPECTED), stream=None if waits else stream)
    if not waits:
        # An array's own stream, on which its owner may overwrite it, also follows the run.
        driver("cuStreamSynchronize", producer)
    assert_same(fetched(outputs), EXPECTED)


def test_runs_on_different_streams_take_turns(load, driver, stream):
    model, streams = load(MODEL), [stream, 0, driver.handle("cuStreamCreate", 1)]
    feeds = [FEEDS | {"x": normal(6, 8, seed=seed)} for seed in range(3)]
    arrays = [(on_device(x), room_for(EXPECTED)) for x in feeds]
    for (inputs, outputs), on in zip(arrays, streams, strict=True):
        model.run(inputs, outputs=outputs, stream=on)
    driver("cuStreamSynchronize", streams[-1])
    for given, (_, outputs) in zip(feeds, arrays, strict=True):
        assert_same(fetched(outputs), reference(MODEL, given))


def test_a_failure_on_a_stream_is_reported_once_by_the_next_call(load, driver, stream):
    model, outputs = load(MODEL), room_for(EXPECTED)
    good, bad = (
        partial(model.run, on_device(x), outputs=outputs, stream=stream)
        for x in (FEEDS, FEEDS | BAD_AT)
    )

    def when_finished():
        driver("cuStreamSynchronize", stream)
        good()

    for report in model.synchronize, partial(model.run, FEEDS), when_finished:
        bad()
        with pytest.raises(InputError, match="GatherElements"):
            report()
        good()
        assert model.synchronize() == {}
        assert_same(fetched(outputs), EXPECTED)


def test_a_failure_that_nobody_asked_for_is_told_at_the_end(stream_target, stream, tmp_path):
    library = mlfc.build(MODEL, target=stream_target)
    models, inputs = [mlfc.load(library), CHost(library, tmp_path)], on_device(FEEDS | BAD_AT)
    for number in range(2):
        models[number].run(inputs, outputs=room_for(EXPECTED), stream=stream)
    with pytest.raises(InputError, match="GatherElements"):
        models.pop().release()
    with pytest.warns(RuntimeWarning, match="an earlier run on a stream failed.*GatherElements"):
        models.clear()


@pytest.mark.parametrize("stream_target", CUDA, indirect=True)
def test_a_run_joins_the_callers_graph(load, driver, stream):
    model, inputs, outputs = load(MODEL), room_for(FEEDS), room_for(EXPECTED)
    model.run(FEEDS)
    with captured(stream) as graph:
        model.run(inputs, outputs=outputs, stream=stream)

    def replay(feeds):
        for name, array in on_device(feeds).items():
            copy = inputs[name].address, array.address, feeds[name].nbytes
            driver("cuMemcpyDtoDAsync_v2", *copy, stream)
        driver("cuGraphLaunch", *graph, stream)
        model.synchronize()

    with pytest.raises(InputError, match="GatherElements"):
        replay(FEEDS | BAD_AT)
    replay(FEEDS)
    assert_same(fetched(outputs), EXPECTED)


def test_the_forms_of_a_stream(stream_target, driver, stream):
    model, inputs = mlfc.load(mlfc.build(MODEL, target=stream_target)), on_device(FEEDS)
    forms = {"cuda_stream": stream}, {"ptr": stream}, {"__cuda_stream__": lambda: (0, stream)}
    for form in np.uint64(stream), *(SimpleNamespace(**x) for x in forms):
        outputs = model.run(inputs, outputs=room_for(EXPECTED), stream=form)
        driver("cuStreamSynchronize", stream)
        assert_same(fetched(outputs), EXPECTED)
    for form in "0", -1, True, 1.0, 1 << 64, SimpleNamespace(ptr=None):
        with pytest.raises(InputError, match="stream= is"):
            model.run(inputs, outputs=outputs, stream=form)
    with pytest.raises(InputError, match="the input 'x' is not one"):
        model.run(inputs | {"x": FEEDS["x"]}, outputs=outputs, stream=stream)
    with pytest.raises(InputError, match="outputs= lacks"):
        model.run(inputs, stream=stream)
    with pytest.raises(InputError, match="only a CUDA or ROCm model"):
        mlfc.load(mlfc.build(MODEL)).run(FEEDS, stream=stream)


def test_c_refuses_unfit_device_pointers(stream_target, stream, tmp_path):
    model, inputs = CHost(mlfc.build(MODEL, target=stream_target), tmp_path), on_device(FEEDS)
    for message, output in {
        "is not (CUDA|ROCm) memory": np.zeros(64, np.float32),
        "is not aligned": SimpleNamespace(address=CudaArray(normal(64)).address + 4),
        "overlaps": inputs["x"],
    }.items():
        with pytest.raises(ArchiveError, match=f"output 0 {message}"):
            model.run(inputs, {OUTPUT: output}, stream)


def test_more_sets_of_arrays_than_graphs_are_kept(load, stream):
    model, inputs = load(MODEL), on_device(FEEDS)
    outputs = [room_for(EXPECTED) for _ in range(70)]
    for arrays in outputs:
        model.run(inputs, outputs=arrays, stream=stream)
    model.synchronize()
    for arrays in outputs:
        assert_same(fetched(arrays), EXPECTED)


def test_sizes_on_a_stream(load, stream):
    model, feeds = load(SIZED, dims=DIMS), [{"x": normal(n, 8, seed=n)} for n in (5, 3)]
    arrays = [(on_device(x), largest(model)) for x in feeds]
    for inputs, outputs in arrays:
        model.run(inputs, outputs=outputs, stream=stream)
    (count,) = model.synchronize().values()
    assert count == (feeds[-1]["x"] > 0).sum()
    for given, (_, outputs) in zip(feeds, arrays, strict=True):
        expected = reference(SIZED, given)
        starts = {
            k: outputs[k].get().ravel()[: v.size].reshape(v.shape) for k, v in expected.items()
        }
        assert_same(starts, expected)


def test_device_arrays_of_sizes_that_vary(stream_target, driver):
    model = mlfc.load(mlfc.build(SIZED, target=stream_target, dims=DIMS))
    rows, places = expected = reference(SIZED, SIZED_FEEDS)
    inputs, outputs = on_device(SIZED_FEEDS), largest(model)
    assert_same(model.run(inputs), expected)
    for name, view in model.run(inputs, outputs=outputs).items():
        described = view.__cuda_array_interface__
        assert described["shape"] == expected[name].shape
        assert described["data"][0] == outputs[name].address
    # One that has just this run's shape is followed by other data.
    exact = CudaArray(np.full((400, 8), 7, np.float32), shape=(3, 8))
    assert model.run(inputs, outputs={rows: exact})[rows] is exact
    assert_same({rows: exact.get()[:3]}, {rows: expected[rows]})
    assert (exact.get()[3:] == 7).all()
    for wrong in {rows: np.zeros((4, 8), np.float32)}, {places: expected[places]}:
        with pytest.raises(InputError, match="its largest shape"):
            model.run(inputs, outputs=on_device(wrong))
    with pytest.raises(InputError, match="0 to 400"):
        model.run(on_device({"x": normal(401, 8)}))
    empty = {"x": CudaArray(normal(1, 8), shape=(0, 8), data=(0, False))}
    assert [x.shape for x in model.run(empty).values()] == [(0, 8), (2, 0)]


def test_c_refuses_a_size_out_of_range(stream_target, stream, tmp_path):
    model = CHost(mlfc.build(SIZED, target=stream_target, dims=DIMS), tmp_path)
    for size in -1, 401:
        with pytest.raises(InputError):
            model.run(SIZED_FEEDS, sizes={"n": size})
        with pytest.raises(ArchiveError, match="out of the range"):
            model.run(on_device(SIZED_FEEDS), largest(model), stream, sizes={"n": size})


@pytest.mark.parametrize(
    ("model", "feeds", "options"), [(MODEL, FEEDS, {}), (SIZED, SIZED_FEEDS, {"dims": DIMS})]
)
def test_both_hosts_make_the_same_calls(double, model, feeds, options, monkeypatch, tmp_path):
    with_every_kernel(monkeypatch, starts_early=True, shared_bytes=60 << 10)
    library, driver, traces = mlfc.build(model, target="cuda", **options), cuda.driver(), []
    with driver.within(driver.primary_context):
        stream, compiled = driver.handle("cuStreamCreate", 0), CHost(library, tmp_path)
        inputs, outputs = on_device(feeds), largest(compiled)
        for load in partial(mlfc.load, library), lambda: compiled:
            with traced(monkeypatch, tmp_path / "trace") as lines:
                host = load()
                for _ in range(2):
                    host.run(feeds)
                    host.run(inputs, outputs=outputs, stream=stream)
                with captured(stream):
                    host.run(inputs, outputs=outputs, stream=stream)
                host.synchronize()
            with traced(monkeypatch, tmp_path / "trace") as last:
                host = host.release() if host is compiled else None
            traces.append(lines + sorted(set(last)))
    assert traces[0] == traces[1]
    # Each run from the host copies only what the shapes hold.
    copies = [x.split() for x in traces[0] if x.startswith("cuMemcpy")]
    assert {x.nbytes for x in (*feeds.values(), *reference(model, feeds).values())} <= {
        int(x[2]) for x in copies
    }


_RESET = """
import gc, sys
from pathlib import Path
import mlfc
from mlfc.runtime.gpu import cuda, rocm
from tests.models import assert_same
from tests.runtime.gpu import double
from tests.runtime.gpu.c_host import CHost
from tests.runtime.gpu.double import CudaArray
from tests.runtime.gpu.test_streams import EXPECTED, FEEDS, MODEL

double.platform = rocm if sys.argv[1].startswith("rocm") else cuda
library, driver = mlfc.build(MODEL, target=sys.argv[1]), double.driver_in_use()
reset = "hipDeviceReset" if double.platform is rocm else "cuDevicePrimaryCtxReset_v2"
models, dropped = [mlfc.load(library), CHost(library, Path(sys.argv[2]))], mlfc.load(library)
for is_current in False, True:
    if is_current and double.platform is cuda:
        driver("cuCtxPushCurrent_v2", driver.primary_context)
    for model in models:
        assert_same(model.run(FEEDS), EXPECTED)
        assert not driver.library[reset](0)
        assert_same(model.run(FEEDS), EXPECTED)
# New memory may have the addresses that a model had before.
array = CudaArray(FEEDS["x"])
del dropped
gc.collect()
assert (array.get() == FEEDS["x"]).all()
"""


def test_a_model_outlives_a_reset_of_the_device(stream_target, tmp_path):
    """In a process of its own, since the reset takes every other test's memory too."""
    mlfc.build(MODEL, target=stream_target)  # The double gets its kernels.
    subprocess.run([sys.executable, "-c", _RESET, stream_target, tmp_path], check=True)


def test_a_reset_follows_the_runs_on_a_stream_and_reports_their_failure(load, stream):
    case = CASES["checked"]()
    model, (first, second, *_) = load(case.model, state=case.state), case.expected()
    outputs, frames = room_for(first), [on_device(x) for x in (*case.frames[:2], case.refused)]
    for frame in frames[:2]:
        model.run(frame, outputs=outputs, stream=stream)
    model.synchronize()
    assert_same(fetched(outputs), second)
    model.run(frames[2], outputs=outputs, stream=stream)
    with pytest.raises(InputError, match="Gather"):
        model.reset()
    assert_same(model.run(case.frames[0]), first)
