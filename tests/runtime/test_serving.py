"""Runs from several threads at once, and runs into the caller's arrays."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mlfc
from mlfc.runtime.code import Hook
from mlfc.runtime.loading import executor_for
from mlfc.runtime.model import Model
from tests.models import Net, assert_same, normal, reference

X = normal(48, 64)


@pytest.fixture(scope="module")
def source():
    net = Net()
    hidden = net.Softmax(net.MatMul(net.input(X, "x"), normal(64, 256)))
    return net.model(net.MatMul(hidden, normal(256, 64)), net.Neg("x"))


@pytest.fixture(scope="module")
def model(source):
    return mlfc.load(mlfc.build(source))


@pytest.mark.parametrize(
    "options",
    [{"threads": 1}, {"threads": 2}, {"executor": "graph"}, {"target": "c", "executor": "graph"}],
    ids=str,
)
def test_runs_that_are_under_way_together_keep_their_values_apart(source, options):
    """Each waits for the others after every kernel, which runs that took turns could not."""
    module, meeting = mlfc.build(source, **options).module, threading.Barrier(3, timeout=30)
    hook = Hook(lambda _: meeting.wait())
    model = Model(module, executor_for(module, 2, ctypes.cast(hook, ctypes.c_void_p).value))
    feeds = [{"x": normal(48, 64, seed=n)} for n in range(3)]
    expected = [reference(source, feed) for feed in feeds]
    with ThreadPoolExecutor(3) as pool:
        for actual, wanted in zip(pool.map(model.run, feeds * 4), expected * 4, strict=True):
            assert_same(actual, wanted)
    assert not meeting.broken


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_runs_of_a_model_with_state_take_turns(executor):
    net, ones = Net(), np.ones(1 << 16, np.float32)
    total = net.Add(net.input(ones, "total"), net.input(ones, "x"))
    source = net.model(total, before := net.Neg("total"))
    model = mlfc.load(mlfc.build(source, state={"total": total}, executor=executor))
    with ThreadPoolExecutor(4) as pool:
        seen = [set(x[before].tolist()) for x in pool.map(model.run, [{"x": ones}] * 60)]
    assert sorted(seen, key=max, reverse=True) == [{-n} for n in range(60)]


def test_the_callers_arrays_are_filled(source, model):
    first, second = (x.name for x in model.outputs)
    halves = np.zeros((2, 48, 64), np.float32)
    for given in {}, {second: halves[0]}, {first: halves[0], second: halves[1]}:
        results = model.run({"x": X}, outputs=given)
        assert_same(results, reference(source, {"x": X}))
        assert all(results[name] is array for name, array in given.items())


def test_unfit_arrays_are_refused(model):
    first, second = (x.name for x in model.outputs)
    memory = np.zeros(2 * X.size, np.float32)
    x, shifted = memory[: X.size].reshape(X.shape), memory[5:][: X.size].reshape(X.shape)
    for message, given in {
        "keys among": {"x": X.copy()},
        "takes a dict": [X.copy()],
        "is a list": {first: X.tolist()},
        "has dtype float64": {first: np.float64(X)},
        "has dtype >f4": {first: X.astype(">f4")},
        r"has shape \(3072,\)": {first: X.flatten()},
        "not contiguous": {first: np.asfortranarray(X)},
        "aligned": {first: memory.view(np.uint8)[1:][: X.nbytes].view("f4").reshape(X.shape)},
        "read-only": {first: np.frombuffer(X.tobytes(), "f4").reshape(X.shape)},
        "shares memory with the input 'x'": {first: shifted},
        "shares memory with the output": dict.fromkeys([first, second], X.copy()),
    }.items():
        with pytest.raises(mlfc.InputError, match=message):
            model.run({"x": x}, outputs=given)
    assert not memory.any()


def test_outputs_whose_sizes_vary():
    net = Net()
    x = net.input(normal(3, 5), "x", declared=[3, "n"])
    source = net.model(negated := net.Neg(x), found := net.NonZero(net.Relu(x)))
    model = mlfc.load(mlfc.build(source, dims={"n": range(1, 9)}))
    for shape in (3, 5), (3, 8):
        memory = np.full(25, 7, np.float32)
        given = {
            negated: memory[: np.prod(shape)].reshape(shape),
            found: np.empty((2, 24), np.int64),
        }
        results = model.run(net.feeds, outputs=given)
        assert_same(results, reference(source, net.feeds))
        assert all(np.shares_memory(results[name], given[name]) for name in given)
        assert (memory[15:] == 7).all()
    with pytest.raises(mlfc.InputError, match=r"shape \(3, 5\) or its largest, \(3, 8\)"):
        model.run(net.feeds, outputs={negated: np.empty((3, 4), np.float32)})
