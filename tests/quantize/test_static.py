"""`mlfc.quantize` gives standard int8 models that stay close to the float ones."""

import numpy as np
import onnx
import pytest

import mlfc
from tests.models import Net, normal, reference, run
from tests.sampling import sample

DATA = normal(24, 3, 8, 8)


def classifier(opset=17, batch="batch"):
    net = Net(opset)
    x = net.input(DATA[:1], "image", (batch, 3, 8, 8))
    x = net.Conv(x, normal(8, 3, 3, 3) / 5, pads=[1] * 4, name="first")
    x = net.Relu(net.BatchNormalization(x, *(abs(normal(8, seed=n)) + 0.5 for n in range(4))))
    x = net.Add(x, net.Conv(x, normal(8, 8, 1, 1) / 3, normal(8), name="second"))
    x = net.Flatten(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]))
    net.Add(net.MatMul(x, normal(128, 10) / 11, name="dense"), normal(10))
    return net.model()


def int8_weights(result):
    """The weights of each layer in order, or None where they are floats."""
    graph = onnx.load_from_string(result.model).graph
    arrays = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    sources = {x.output[0]: [arrays.get(name) for name in x.input] for x in graph.node}
    return [sources.get(x.input[1]) for x in graph.node if x.op_type in ("Conv", "Gemm", "MatMul")]


@pytest.mark.parametrize("opset", [11, 17])
def test_the_result_is_close_and_runs_in_integers(opset, caplog):
    model = classifier(opset)
    before = model.SerializeToString()
    result = mlfc.quantize(model, calibration={"image": DATA}, evaluation=DATA)
    assert model.SerializeToString() == before
    quantized = onnx.load_from_string(result.model)
    onnx.checker.check_model(quantized)
    assert {node.domain for node in quantized.graph.node} == {""}
    for (values, scale, zero), channels in zip(int8_weights(result), (8, 8, 10), strict=True):
        assert (values.dtype, scale.shape, zero.any()) == (np.int8, (channels,), False)

    (exact,), (rounded,) = (reference(x, {"image": DATA}).values() for x in (model, quantized))
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    assert error < 0.03
    assert list(result.output_errors.values()) == [pytest.approx(error, rel=0.02)]
    caplog.clear()
    (ours,) = run(result.model, {"image": DATA}, dims={"batch": len(DATA)}).values()
    assert "stay in float" not in caplog.text
    assert np.abs(ours - rounded).mean() < np.ptp(exact) / 255


@pytest.mark.parametrize(
    ("options", "in_float"),
    [
        ({"skip_conv_layers": [0]}, [0]),
        ({"skip_conv_layers": [1]}, [1]),
        ({"skip_conv_layers": [0, 1]}, [0, 1]),
        ({"skip_dense_layers": True}, [2]),
        ({"skip_conv_layers": [1], "skip_dense_layers": True}, [1, 2]),
        ({"skip_nodes": ["dense", "first"]}, [0, 2]),
        ({"skip_nodes": ["Conv"]}, [0, 1]),
        ({"skip_nodes": ["MatMul"]}, [2]),
    ],
)
def test_skipping_a_layer_leaves_the_others_alone(options, in_float):
    whole = int8_weights(mlfc.quantize(classifier(), calibration=DATA))
    partial = int8_weights(mlfc.quantize(classifier(), calibration=DATA, **options))
    np.testing.assert_equal(partial, [None if n in in_float else x for n, x in enumerate(whole)])


def test_the_worst_layer_comes_first():
    # One huge weight on an input that is always zero leaves few steps for the other weights.
    healthy, spiked = normal(16, 16), normal(16, 16, seed=1)
    healthy[:, 0], spiked[0] = 0, 300
    net = Net()
    x = net.MatMul(net.input(normal(1, 16)), healthy, name="before")
    net.MatMul(net.MatMul(x, spiked, name="spiked"), normal(16, 4), name="after")
    errors = mlfc.quantize(net.model(), calibration=normal(32, 16)).layer_errors
    assert next(iter(errors)) == "spiked" and errors["spiked"] > 0.2


def test_the_steps_of_a_float_computation_are_not_rounded():
    net = Net()
    x = net.MatMul(net.input(normal(1, 16)), normal(16, 16), name="first")
    x = net.Div(x, net.Sqrt(net.ReduceMean(net.Mul(x, x), axes=[1])))
    net.MatMul(x, normal(16, 4), name="second")
    result = mlfc.quantize(net.model(), calibration=normal(32, 16))
    nodes = onnx.load_from_string(result.model).graph.node
    # Each layer's input and result.
    assert sum(node.op_type == "QuantizeLinear" for node in nodes) == 4
    assert result.layer_errors.keys() == {"first", "second"}


def test_a_residual_sum_and_its_layer_norm_are_not_rounded():
    net = Net()
    x = net.MatMul(net.input(normal(1, 4, 16)), normal(16, 16), name="first")
    x = net.Add(x, net.MatMul(x, normal(16, 16, seed=1), name="branch"))
    net.MatMul(net.LayerNormalization(x, normal(16)), normal(16, 4), name="last")
    result = mlfc.quantize(net.model(), calibration=normal(32, 4, 16))
    nodes = onnx.load_from_string(result.model).graph.node
    # The input, each layer's result, and the last one's input.
    assert sum(node.op_type == "QuantizeLinear" for node in nodes) == 5


def test_weights_stored_as_integers_are_quantised_again():
    net = Net()
    weights = net.DequantizeLinear((normal(16, 4) * 30).astype(np.int8), np.float32(0.1))
    net.MatMul(net.input(normal(1, 16)), weights)
    ((_, scale, _),) = int8_weights(mlfc.quantize(net.model(), calibration=normal(8, 16)))
    assert scale.shape == (4,)


def test_every_form_of_calibration_data_gives_one_model():
    rows = [{"image": x[None]} for x in DATA]
    forms = [DATA, DATA[:, None], DATA.astype(float), DATA.tolist(), rows, iter(rows)]
    forms.append({"image": DATA, "labels": np.arange(24)})
    assert len({mlfc.quantize(classifier(batch=1), calibration=x).model for x in forms}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "is empty"),
        ({"calibration": DATA[:0]}, "is empty"),
        ({"calibration": {"x": DATA}}, "not the input 'image'"),
        ({"calibration": DATA.transpose(0, 2, 3, 1)}, r"takes \[\?, 3, 8, 8\]"),
        ({"calibration": DATA * np.nan}, "NaN"),
        ({"calibration": DATA * 0 + 3}, "each is constant"),
        ({"calibration": DATA[[0, 0, 0]]}, "all are the same"),
        ({"calibration": None}, "needs calibration samples"),
        ({"evaluation": {"x": DATA}}, "the evaluation data has"),
        ({"labels": range(23)}, "23 labels for 24"),
        ({"max_error": "2%"}, "give a share"),
        ({"mode": "int8"}, "give 'static' or"),
        ({"bits": 4}, "static quantisation has 8 bits"),
        ({"mode": "weights", "io": "int8"}, "computes in floats"),
        ({"skip_nodes": ["Conv", "Add", "Gemm"]}, "nothing to quantise but what is skipped"),
        ({"calibration": "data.npz"}, "give real numbers"),
        ({"skip_conv_layers": [2]}, "the model has 2"),
        ({"skip_nodes": ["firs"]}, "matches 'firs'"),
        ({"skip_nodes": ["BatchNormalization"]}, "folded or replaced"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(mlfc.Error, match=message):
        mlfc.quantize(classifier(), **{"calibration": DATA, **options})


def test_a_quantised_model_is_refused():
    with pytest.raises(mlfc.UnsupportedError, match="already"):
        mlfc.quantize(mlfc.quantize(classifier(), calibration=DATA).model, calibration=DATA)


@pytest.mark.slow
@pytest.mark.parametrize("name", sample(["ad", "kws", "resnet8", "vww"], 2))
def test_mlperf_tiny_runs_in_integers(name, shared, caplog):
    data = np.load(shared / f"tiny/{name}_f32.npz")["input"]
    result = mlfc.quantize(shared / f"tiny/{name}_f32.onnx", calibration=data)
    mlfc.build(result.model, target="c")
    assert "stay in float" not in caplog.text
    assert max(result.output_errors.values()) < 0.15
