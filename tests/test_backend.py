"""The ONNX backend: what it compiles in, and what it flattens."""

import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto, helper

import mlfc
from tests.models import Net, i64, normal


def test_axes_are_compiled_in_and_data_is_not():
    net = Net()
    net.ReduceSum(net.input(normal(2, 3), "x", ["n", 3]), net.input(i64(0), "axes"), keepdims=0)
    prepared = mlfc.backend.prepare(net.model())
    for x, axis in [
        (normal(2, 3), 0),
        (normal(2, 3, seed=1), 0),
        (normal(2, 3), 1),
        (normal(5, 3), 1),
    ]:
        np.testing.assert_allclose(prepared.run([x, i64(axis)])[0], x.sum(axis), 1e-5)
    assert prepared.specialised == ("axes",)


def test_a_shape_that_comes_of_data_is_refused():
    net = Net()
    shape = net.ReduceMax(net.input(i64([2, 3], [1, 1]), "table"), axes=[0], keepdims=0)
    net.ConstantOfShape(shape)
    with pytest.raises(mlfc.UnsupportedError, match=r"constants=\{'table': \.\.\.\}"):
        mlfc.backend.run_model(net.model(), net.feeds)


def test_a_feed_overrides_an_initializer():
    net = Net()
    net.Neg(np.float32([2]))
    model = net.model()
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [1]))
    prepared = mlfc.backend.prepare(model)
    feeds = [[], {"w0": np.float32([5])}, {"w0": np.float32([6])}]
    assert [prepared.run(x)[0].item() for x in feeds] == [-2, -5, -6]


def test_sequences_and_optionals_cross_the_boundary():
    prepared = mlfc.backend.prepare(
        onnx.parser.parse_model("""
            <ir_version: 10, opset_import: ["" : 18]>
            test (seq(float[]) s, optional(float[2]) o) => (seq(float[]) t, optional(float[2]) p) {
                t = SequenceMap(s) <body = g (float[] a) => (float[] b) { b = Neg(a) }>
                p = Identity(o)
            }
        """)
    )
    for items, optional in [
        ([normal(2), normal(3, 1)], normal(2)),
        ([normal(4)], None),
        ([], None),
    ]:
        np.testing.assert_equal(prepared.run([items, optional]), ([-x for x in items], optional))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "a list of the 1 inputs"),
        ({}, "'x' is missing"),
        ({"y": normal(2)}, "has no input 'y'"),
        ([None], "give an array for a tensor"),
        ([i64(1, 2)], "has dtype int64"),
    ],
)
def test_wrong_inputs(inputs, message):
    net = Net()
    net.Neg(net.input(normal(2), "x"))
    with pytest.raises(mlfc.InputError, match=message):
        mlfc.backend.run_model(net.model(), inputs)


def test_devices():
    assert [mlfc.backend.supports_device(x) for x in ("CPU", "CUDA:0")] == [True, False]
    with pytest.raises(mlfc.OptionError, match="give 'CPU'"):
        mlfc.backend.prepare(b"", "CUDA")
