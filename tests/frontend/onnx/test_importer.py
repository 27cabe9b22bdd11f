"""What the importer makes of whole models, of the user's options, and of mistakes in either."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mlfc
from mlfc.frontend import Binding, import_model
from tests.models import Net, check, i64, kernels_of, normal, run


def imported(model, shapes=None, dims=None, constants=None):
    return import_model(model, Binding(shapes, dims, constants))


def dynamic():
    net = Net()
    a = net.input(normal(2, 5), "a", ["batch", "length"])
    net.Add(a, net.input(normal(2, 1), "b", ["batch", 1]))
    return net


def test_shape_chains_fold_away():
    net = Net()
    x = net.input(normal(2, 3, 8))
    extent = net.Gather(net.Shape(x), np.int64(-1))
    half = net.Unsqueeze(net.Div(extent, np.int64(2)), i64(0))
    net.Relu(net.Reshape(x, net.Concat(i64(0, -1), half, axis=0)))
    graph = kernels_of(net.model())
    assert (len(graph.calls), graph.constants, graph.outputs[0].shape) == (1, {}, (2, 6, 4))
    net.check()


def test_unsupported_operators_are_reported_together():
    net = Net()
    x = net.input(normal(2))
    net.Unneeded(x)
    for n in range(7):
        x = net.Warp(x, name=f"warp{n}")
    net.Relu(net.Blend(x, name="mix", domain="com.example"))
    with pytest.raises(mlfc.UnsupportedError) as caught:
        mlfc.build(net.model())
    assert str(caught.value).splitlines()[1:-1] == [
        "  Warp: 'warp0', 'warp1', 'warp2', 'warp3', 'warp4' and 2 more",
        "  com.example.Blend: 'mix'",
    ]


def test_an_attribute_that_the_definition_does_not_take():
    net = Net()
    net.Constant(value_string="text", name="label")
    with pytest.raises(mlfc.UnsupportedError, match="'label': the attribute value_string is not"):
        mlfc.build(net.model())


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Relu", [], {"alpha": 1.0}, "no attribute alpha"),
        ("LeakyRelu", [], {"alpha": 1}, "no attribute alpha of that type"),
        ("Add", [], {}, "does not take 1 inputs"),
        ("Add", [normal(5)], {}, "do not broadcast"),
        ("Add", [i64(1)], {}, "is int64, not float32"),
        ("Add", ["nowhere"], {}, "nothing defines the tensor 'nowhere'"),
        ("Concat", [], {}, "axis"),
        ("Concat", [normal(2)], {"axis": 0}, "cannot be joined"),
        ("Softmax", [], {"axis": 3}, "has no axis 3"),
        ("Reshape", [i64(5, -1)], {}, "cannot take the shape"),
        ("Transpose", [], {"perm": [0, 0, 1]}, "not an order"),
        ("MatMul", [normal(3, 2)], {}, "cannot multiply"),
        ("Conv", [normal(2, 2, 1)], {}, "do not suit 3 channels"),
        ("Conv", [normal(2, 3, 9)], {}, "does not fit"),
        ("Conv", [normal(2)], {}, "does not suit"),
        ("Gather", [i64(2)], {}, "an index is outside -2 to 1"),
        ("Slice", [i64(0), i64(1), i64(0), i64(0)], {}, "a step is zero"),
        ("Expand", [i64(-1, 1, 1, 1)], {}, "do not broadcast"),
        ("Tile", [i64(1, -1, 1)], {}, "would have the shape"),
        ("Pad", [i64(0, 0, -3, 0, 0, -3)], {}, "would have the shape"),
        ("PRelu", [normal(2, 1, 1, 1)], {}, "does not broadcast to"),
        ("LayerNormalization", [normal(2, 1, 1, 4)], {}, "does not broadcast to"),
        ("Clip", [normal(2, 1, 1, 1)], {}, r"cannot take the shape \(\)"),
        ("Gelu", [], {}, "opset 17 has no such operator"),
    ],
)
def test_an_invalid_node_is_named(op, operands, attributes, message):
    net = Net()
    net.node(op, net.input(normal(2, 3, 4)), *operands, name="culprit", **attributes)
    with pytest.raises(mlfc.ModelError, match=f"the {op} node 'culprit': .*{message}"):
        mlfc.build(net.model())


def test_an_output_that_is_not_computed():
    net = Net()
    values, _ = net.Relu(net.input(normal(1, 1, 4)), outputs=2)
    run(net.model(values), net.feeds)
    with pytest.raises(mlfc.UnsupportedError, match="its output 't0_' is not supported"):
        mlfc.build(net.model())


def test_nodes_in_any_order_but_no_cycle():
    net = Net()
    last = net.Neg(net.Relu(net.input(normal(3))))
    net.nodes.reverse()
    net.check(last)
    net.nodes[1].input[0] = last
    with pytest.raises(mlfc.ModelError, match="cycle"):
        mlfc.build(net.model(last))


@pytest.mark.parametrize(("opset", "message"), [(6, "another meaning"), (999, "uses opset 999")])
def test_an_opset_out_of_range(opset, message):
    net = Net(opset)
    net.Add(net.input(normal(3)), normal(3))
    with pytest.raises(mlfc.UnsupportedError, match=message):
        mlfc.build(net.model())


def test_an_old_opset_where_the_operator_has_not_changed():
    net = Net(6)
    net.Relu(net.input(normal(3)))
    np.testing.assert_array_equal(run(net.model(), net.feeds)["t0"], np.maximum(normal(3), 0))


def test_an_unsupported_type():
    net = Net()
    net.Identity(net.input(np.complex64([1]), "z"))
    with pytest.raises(mlfc.UnsupportedError, match="the input 'z': the type complex64"):
        mlfc.build(net.model())


def test_paths_bytes_and_external_weights(tmp_path):
    net, path = Net(), tmp_path / "model.onnx"
    net.MatMul(net.input(normal(2, 40)), normal(40, 40))
    onnx.save(net.model(), path, save_as_external_data=True, location="weights")
    for source in (path, str(path), net.model().SerializeToString()):
        (weights,) = imported(source).constants.values()
        np.testing.assert_array_equal(weights, normal(40, 40))
    with pytest.raises(mlfc.ModelError, match="give the model by its path"):
        imported(path.read_bytes())
    (tmp_path / "weights").unlink()
    for source, message in [
        (path, "cannot read the weights"),
        (tmp_path / "absent.onnx", "check the path"),
        (b"not a model", "is not ONNX"),
        (b"", "it is empty"),
        (7, "give a path"),
    ]:
        with pytest.raises(mlfc.Error, match=message):
            imported(source)


@pytest.mark.parametrize(
    "options",
    [
        {"dims": {"batch": 2, "length": np.int64(5)}},
        {"shapes": {"a": [2, 5]}},
        {"shapes": {"b": (2, 1)}, "dims": {"length": 5}},
    ],
)
def test_shapes_and_dims_bind_names(options, caplog):
    dynamic().check(**options)
    assert not caplog.messages


def test_a_leading_dimension_becomes_one_with_one_line(caplog):
    graph = imported(dynamic().model(), dims={"length": 5})
    assert [port.shape for port in graph.inputs] == [(1, 5), (1, 1)]
    (line,) = caplog.messages
    assert line.startswith("'batch' set to 1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"dimension 'length' of the input 'a' \[batch,length\].*--dim length=N"),
        ({"shapes": {"c": (1,)}}, "shapes names 'c', but the model's inputs are: 'a', 'b'"),
        ({"dims": {"size": 1}}, "named dimensions are: 'batch', 'length'"),
        ({"constants": {"c": 1}}, "constants names 'c'"),
        ({"shapes": {"b": (2, 2)}}, r"declares 'b' as \[batch,1\], so it cannot be \[2,2\]"),
        ({"shapes": {"a": (2, 5), "b": (3, 1)}}, "'batch' is 3 in the shape of 'b' and 2"),
        ({"shapes": {"a": 5}}, "give a tuple"),
        ({"dims": {"length": -1}}, "not negative"),
        ({"dims": {"length": 2.5}}, "whole number"),
        ({"constants": {"b": [["text"]]}}, "which is float32"),
        ({"constants": {"b": [[1.0], []]}}, "no array for 'b'"),
        ({"constants": {"b": [[1.0]]}, "shapes": {"b": (2, 1)}}, "both"),
        ({"shapes": [(2, 5)]}, "give a dict"),
        ({"dims": ["batch"]}, "give a dict"),
        ({"constants": ["b"]}, "give a dict"),
    ],
)
def test_a_wrong_option(options, message):
    with pytest.raises(mlfc.OptionError, match=message):
        mlfc.build(dynamic().model(), **options)


def test_constants_fix_an_input():
    net = Net()
    net.ReduceSum(net.input(normal(2, 3), "x"), net.input(i64(1), "axes"))
    with pytest.raises(mlfc.UnsupportedError, match=r"axes must be known.*constants=\{'axes': "):
        mlfc.build(net.model())
    with pytest.raises(mlfc.OptionError, match="float64 for 'axes', which is int64"):
        mlfc.build(net.model(), constants={"axes": [0.5]})
    (total,) = run(net.model(), {"x": normal(2, 3)}, constants={"axes": [1]}).values()
    np.testing.assert_allclose(total, normal(2, 3).sum(1, keepdims=True), 1e-5)


def test_an_input_with_an_initializer_is_a_weight_unless_given():
    net = Net()
    net.Add(net.input(np.float32([1]), "x"), np.float32([2]))
    model = net.model()
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [1]))
    assert check(model, net.feeds)["t0"] == 3
    assert run(model, net.feeds, constants={"w0": [5]})["t0"] == 6


def test_outputs_that_no_kernel_of_their_own_computes():
    net = Net()
    x = net.input(normal(2, 3), "in:0")
    net.input(normal(4), "in/0")
    y = net.Relu(x)
    views = net.Identity(y), net.Flatten(y, axis=0), net.Slice(y, i64(0), i64(0))
    net.check(net.constant(normal(4)), x, y, *views, net.Shape(x))
