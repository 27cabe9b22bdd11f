"""Loading a model and running it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from tests.models import Net, assert_same, i64, normal, reference

X = normal(48, 64)


@pytest.fixture(scope="module")
def source():
    net = Net()
    hidden = net.Tanh(net.MatMul(net.input(X, "in:0"), normal(64, 96)))
    return net.model(net.MatMul(hidden, normal(96, 5)), net.Neg("in:0"))


@pytest.fixture(scope="module")
def library(source):
    return mlfc.build(source, threads=2)


@pytest.fixture(scope="module")
def model(library):
    return mlfc.load(library, threads=2)


def test_describes_its_tensors(model):
    assert [(x.name, x.shape, x.dtype) for x in (*model.inputs, *model.outputs)] == [
        ("in:0", (48, 64), np.float32),
        ("t2", (48, 5), np.float32),
        ("t3", (48, 64), np.float32),
    ]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, r"no input 'x'; the model takes 'in:0' \(float32, shape \(48, 64\)\)"),
        ({"in:0": X, 3: X}, "no input 3"),
        ({}, "the input 'in:0' is missing"),
        (X, "takes a dict"),
        ({"in:0": X.T}, r"has shape \(64, 48\), but the model was compiled for \(48, 64\)"),
        ({"in:0": np.float64(X)}, "has dtype float64, but the model takes float32"),
        ({"in:0": None}, "has dtype object"),
        ({"in:0": np.array("a", np.dtypes.StringDType())}, "has dtype StringDType"),
        ({"in:0": [[1.0], []]}, "is not an array"),
    ],
)
def test_wrong_inputs(model, inputs, message):
    with pytest.raises(mlfc.InputError, match=message):
        model.run(inputs)


def test_lists_take_the_dtype_of_the_model(model):
    doubles = X * np.float64(1.1)
    expected = model.run({"in:0": np.float32(doubles)})
    assert_same(model.run({"in:0": doubles.tolist()}), expected, tolerance=0)
    with pytest.raises(mlfc.InputError, match=r"cannot hold its value 1e\+300"):
        model.run({"in:0": [[1e300] * 64] * 48})


def test_numbers_serve_as_integers_only_if_they_are_whole():
    net = Net()
    net.Neg(net.input(np.int32(0), "n"))
    model = mlfc.load(mlfc.build(net.model()))
    assert [model.run({"n": n})["t0"] for n in (3, 4.0)] == [-3, -4]
    for wrong in (0.5, 2**31, np.float64(3), np.int64(3)):
        with pytest.raises(mlfc.InputError, match="the model takes int32"):
            model.run({"n": wrong})


def shifted(offset):
    return np.frombuffer(bytes(offset) + X.tobytes(), np.float32, offset=offset).reshape(X.shape)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(X),
        X[::-1, ::-1],
        np.tile(X, 2)[:, ::2],
        np.broadcast_to(X[0], X.shape),
        X.astype(">f4"),
        *map(shifted, (0, 1, 4)),
    ],
    ids=["fortran", "reversed", "strided", "broadcast", "swapped", "read-only", "odd", "off-line"],
)
def test_any_layout(source, model, array):
    plain = np.array(array, np.float32, order="C")
    assert_same(model.run({"in:0": array}), reference(source, {"in:0": plain}))
    np.testing.assert_array_equal(array, plain)


def test_results_are_not_overwritten(source, model):
    first = model.run({"in:0": X})
    model.run({"in:0": -X})
    assert_same(first, reference(source, {"in:0": X}))


def test_calls_from_several_threads(source, model):
    feeds = [{"in:0": normal(48, 64, seed=n)} for n in range(4)]
    expected = [reference(source, feed) for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        for actual, wanted in zip(pool.map(model.run, feeds * 25), expected * 25, strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_any_number_of_threads(library, model, threads):
    actual = mlfc.load(library, threads=threads).run({"in:0": X})
    assert_same(actual, model.run({"in:0": X}), tolerance=0)


def test_a_new_process_needs_neither_onnx_nor_the_compiler(source, library, tmp_path):
    library.export(tmp_path / "model.tar")
    np.save(tmp_path / "x.npy", X)
    script = """
import sys, numpy, mlfc
numpy.savez("y.npz", **mlfc.load("model.tar").run({"in:0": numpy.load("x.npy")}))
assert not {"onnx", "mlfc.frontend", "mlfc.tir", "mlfc.codegen"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    with np.load(tmp_path / "y.npz") as outputs:
        assert_same(dict(outputs), reference(source, {"in:0": X}))


def test_modules_are_picked_by_name(source, library, tmp_path):
    mlfc.export([library, mlfc.build(source, name="other")], tmp_path / "two.tar")
    mlfc.load(tmp_path / "two.tar", name="other").run({"in:0": X})
    with pytest.raises(mlfc.OptionError, match="'default', 'other'; pick one"):
        mlfc.load(tmp_path / "two.tar")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": ("tbm", "sve2", "xop")}, "this machine lacks: .*(sve2|tbm, xop)"),
        ({"triple": "thumbv7em-none-eabi"}, "is for thumbv7em-none-eabi"),
    ],
)
def test_code_for_another_machine_is_refused(library, changes, message):
    module = replace(library.module, linkage=replace(library.module.linkage, **changes))
    with pytest.raises(mlfc.ArchiveError, match=message):
        mlfc.load(mlfc.Library(module))


@pytest.mark.parametrize("index", [5, -6, 2**32, np.iinfo(np.int64).min])
def test_an_index_out_of_range(index):
    net = Net()
    net.Gather(normal(5, 3), net.input(i64(0, 0), "at"), name="embedding")
    model = mlfc.load(mlfc.build(net.model()))
    with pytest.raises(mlfc.InputError, match="outside -5 to 4, in the Gather node 'embedding'"):
        model.run({"at": i64(0, index)})
    np.testing.assert_array_equal(model.run({"at": i64(-5, 4)})["t0"], normal(5, 3)[[0, 4]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ad", "kws", "resnet8", "vww"])
def test_mlperf_tiny(shared, name, tmp_path):
    mlfc.build(shared / "tiny" / f"{name}_f32.onnx").export(tmp_path / "model.tar")
    model = mlfc.load(tmp_path / "model.tar")
    with np.load(shared / "tiny" / f"{name}_f32.npz") as samples:
        for x, y in zip(samples["input"], samples["onnxruntime"], strict=True):
            actual = model.run({model.inputs[0].name: x[None]})
            assert_same(actual, {model.outputs[0].name: y[None]})


def test_ports_tell_their_scales(tmp_path):
    net = Net()
    net.DequantizeLinear(net.input(np.int8([1, 2])), np.float32(0.25), np.int8(0))
    mlfc.build(net.model()).export(tmp_path / "m.tar")
    model = mlfc.load(tmp_path / "m.tar")
    ports = *model.inputs, *model.outputs
    assert [(x.scale, x.zero_point) for x in ports] == [(0.25, 0), (None, None)]


def test_runs_of_one_shape_share_no_arrays_and_other_shapes_are_still_checked():
    net = Net()
    net.Neg(net.input(X[:1], "x", ["rows", 64]))
    model = mlfc.load(mlfc.build(net.model(), dims={"rows": range(1, 41)}))
    inputs = [X[n : n + rows] for n in range(3) for rows in (1, 2, 40)]
    outputs = [model.run({"x": x})["t0"] for x in inputs]
    assert all(np.array_equal(y, -x) for x, y in zip(inputs, outputs, strict=True))
    for wrong in (X[:41], X[:1, :1].copy(), X[:1].astype(np.float64)):
        with pytest.raises(mlfc.InputError):
            model.run({"x": wrong})
