"""`mlfc.quantize` on graphs that are not a plain chain of layers."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mlfc
from tests.models import Net, normal, reference, run

ROWS = normal(30, 8)
WEIGHTS = normal(8, 6, seed=1) / 3


def matrices(*names):
    return [helper.make_tensor_value_info(x, TensorProto.FLOAT, [None, None]) for x in names]


def model_of(body, data=ROWS):
    """`body` adds the nodes, and may give a list of the outputs, which are then matrices."""
    net = Net()
    outputs = body(net, net.input(data[:1], "x"))
    model = net.model()
    if isinstance(outputs, list):
        model.graph.ClearField("output")
        model.graph.output.extend(matrices(*outputs))
    return onnx.shape_inference.infer_shapes(model)


GRAPHS = {
    "an output that a Relu reads": lambda n, x: [y := n.MatMul(x, WEIGHTS), n.Relu(y)],
    "an input that is an output": lambda n, x: [n.MatMul(x, WEIGHTS), x],
    "a scaled bias": lambda n, x: n.Gemm(x, WEIGHTS, normal(6), alpha=0.3, beta=2.0),
    "one bias for all": lambda n, x: n.Gemm(x, WEIGHTS, normal(1)),
    "a bias for each row": lambda n, x: n.Gemm(n.Concat(x, x, axis=0), WEIGHTS, normal(2, 1)),
    "tied weights": lambda n, x: n.Gemm(
        n.Gemm(x, WEIGHTS, normal(6)), WEIGHTS, normal(8), transB=1
    ),
    "weights on the left": lambda n, x: n.MatMul(WEIGHTS.T, n.Transpose(x)),
    "a stack of weights": lambda n, x: n.MatMul(x, normal(3, 8, 4)),
}


@pytest.mark.parametrize("mode", ["static", "dynamic"])
@pytest.mark.parametrize("name", GRAPHS)
def test_the_result_is_valid_close_and_in_integers(name, mode, caplog):
    model, feeds = model_of(GRAPHS[name]), {"x": ROWS[:1]}
    result = mlfc.quantize(model, calibration=ROWS, evaluation=ROWS, mode=mode)
    onnx.checker.check_model(result.model, full_check=True)
    assert max(result.output_errors.values()) < 0.03
    ours = run(result.model, feeds)
    for output, exact in reference(model, feeds).items():
        assert np.linalg.norm(ours[output] - exact) < 0.05 * np.linalg.norm(exact)
    assert "stay in float" not in caplog.text


def test_a_copy_that_no_layer_makes_is_not_rounded():
    model = model_of(lambda n, x: [n.MatMul(x, WEIGHTS), n.Transpose(n.Abs(x)), n.Transpose(x)])
    result = mlfc.quantize(model, calibration=ROWS, evaluation=ROWS, max_error=0.006)
    assert max(result.output_errors.values()) <= 0.006


def test_a_depthwise_transposed_convolution_has_a_scale_for_each_channel():
    data, gains = normal(6, 2, 8), np.float32([1000, 1]).reshape(2, 1, 1)
    model = model_of(
        lambda n, x: n.Div(n.ConvTranspose(x, normal(2, 1, 3) * gains, group=2), gains[:, 0]), data
    )
    assert max(mlfc.quantize(model, evaluation=data, mode="weights").output_errors.values()) < 0.01
    with pytest.raises(mlfc.UnsupportedError, match='in static mode; the mode "weights"'):
        mlfc.quantize(model, calibration=data)


def test_an_output_whose_size_depends_on_the_scores():
    def detector(net, x):
        scores = net.Reshape(net.MatMul(x, normal(8, 64)), np.array([-1, 1]))
        is_found = net.Greater(net.Reshape(scores, np.array([-1])), np.float32(0.1))
        return [net.Compress(scores, is_found, axis=0)]

    model = model_of(detector)
    result = mlfc.quantize(model, calibration=ROWS, evaluation=ROWS)
    (error,) = result.output_errors.values()
    sizes = [[y.size for x in ROWS for y in reference(z, {"x": x[None]}).values()]
             for z in (model, onnx.load_from_string(result.model))]  # fmt: skip
    assert error == pytest.approx(np.mean(np.not_equal(*sizes))) and error > 0 and not result.ruin


def test_layers_in_a_branch_are_said_to_stay_in_float(caplog):
    def choice(net, x):
        weights = onnx.numpy_helper.from_array(WEIGHTS, "inner")
        node = helper.make_node("MatMul", [x, "inner"], ["chosen"])
        branch = helper.make_graph([node], "branch", [], matrices("chosen"), [weights])
        is_large = net.Greater(net.ReduceMax(x, keepdims=0), np.float32(1))
        return net.If(is_large, then_branch=branch, else_branch=branch, name="choice")

    with pytest.raises(mlfc.UnsupportedError, match="the layers inside If 'choice' stay in float"):
        mlfc.quantize(model_of(lambda n, x: [choice(n, x)]), calibration=ROWS)
    mlfc.quantize(model_of(lambda n, x: [n.MatMul(choice(n, x), normal(6, 2))]), calibration=ROWS)
    assert "the layers inside If 'choice' stay in float" in caplog.text


def test_an_unknown_operator_is_named_with_its_remedy():
    model = model_of(lambda n, x: n.MatMul(x, WEIGHTS))
    model.graph.node[0].domain = "com.example"
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    with pytest.raises(mlfc.UnsupportedError, match=r"(?s)com\.example\.MatMul.*--ops"):
        mlfc.quantize(model, calibration=ROWS)
