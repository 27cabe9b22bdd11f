"""Whole networks, as onnxruntime's quantiser and tf2onnx write them."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static

from tests.models import Net, i64, normal, reference, run
from tests.relay_ir.quantization.checks import (
    TARGETS,
    assert_exact,
    assert_integer,
    assert_layers_near_onnxruntime,
    kernels,
)
from tests.sampling import FULL


def weights(*shape):
    return normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def conv(net, x, *shape, **attributes):
    return net.Conv(x, weights(*shape), normal(shape[0]) / 4, **attributes)


def image_net():
    net = Net()
    x = net.input(normal(1, 3, 12, 10))
    x = net.Relu(conv(net, x, 6, 3, 3, 3, pads=[1, 1, 1, 1]))
    x = net.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    y = net.Clip(conv(net, x, 6, 1, 5, 5, group=6, pads=[2] * 4), np.float32(0), np.float32(6))
    x = net.Add(x, conv(net, y, 6, 3, 1, 1, group=2))
    gate = net.Sigmoid(conv(net, net.GlobalAveragePool(x), 6, 6, 1, 1))
    x = net.Concat(net.Mul(x, gate), conv(net, x, 5, 6, 1, 1), axis=1)
    x = conv(net, net.Pad(x, i64(0, 0, 1, 0, 0, 0, 0, 1)), 7, 11, 2, 2, dilations=[2, 1])
    x = net.AveragePool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    x = net.Gemm(net.Reshape(x, i64(1, -1)), weights(9, 63), normal(9), transB=1)
    net.Softmax(x)
    return net


def audio_net():
    net = Net()
    x = net.Transpose(net.input(normal(1, 20, 5)), perm=[0, 2, 1])
    x = net.LeakyRelu(conv(net, x, 7, 5, 3, dilations=[2], pads=[4, 0]), alpha=0.1)
    x = net.Tanh(conv(net, x, 14, 1, 5, group=7, strides=[2], pads=[2, 2]))
    x = net.HardSwish(conv(net, x, 9, 14, 3, dilations=[3]))
    x = net.Transpose(conv(net, x, 8, 9, 1), perm=[0, 2, 1])
    x = net.Add(net.MatMul(x, weights(8, 11)), normal(11))
    x = net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))
    net.MatMul(net.ReduceMean(x, axes=[1], keepdims=0), weights(4, 6))
    return net


S8, U8 = QuantType.QInt8, QuantType.QUInt8
NETS = {"image": image_net, "audio": audio_net}
SCHEMES = {
    "int8-channels": {"activation_type": S8, "weight_type": S8, "per_channel": True},
    "int8-symmetric": {"weight_type": S8, "extra_options": {"ActivationSymmetric": True}},
    "uint8": {"activation_type": U8, "weight_type": U8},
    # With whole weights, onnxruntime's own sums saturate on a CPU that lacks VNNI.
    "mixed": {"activation_type": U8, "weight_type": S8, "per_channel": True, "reduce_range": True},
}
VARIANTS = [
    (net, form, scheme) for net in NETS for form in ("QDQ", "QOperator") for scheme in SCHEMES
]
EACH_SCHEME_AND_FORM = [VARIANTS[n] for n in (0, 2, 5, 7, 9, 11, 12, 14)]


def through_files(quantizer, model, *args, **options):
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(onnx.shape_inference.infer_shapes(model), source)
        quantizer(source, result, *args, **options)
        return onnx.load(result)


@functools.cache
def quantized(name, form, scheme):
    net = NETS[name]()
    samples = [{"x0": normal(*net.feeds["x0"].shape, seed=seed)} for seed in range(6)]
    reader = SimpleNamespace(get_next=functools.partial(next, iter(samples[:4]), None))
    options = {"quant_format": QuantFormat[form], **SCHEMES[scheme]}
    return through_files(quantize_static, net.model(), reader, **options), samples


@pytest.mark.parametrize(("net", "form", "scheme"), VARIANTS if FULL else EACH_SCHEME_AND_FORM)
def test_onnxruntime_quantiser(net, form, scheme, caplog):
    model, samples = quantized(net, form, scheme)
    caplog.clear()
    assert_integer(kernels(model))
    assert not caplog.records
    assert_layers_near_onnxruntime(model, samples[-1])
    results = assert_exact(model, samples)
    (name,) = results[0]
    last = next(node for node in model.graph.node if name in node.output)
    step = next(
        onnx.numpy_helper.to_array(x) for x in model.graph.initializer if x.name == last.input[1]
    )
    errors = [y[name] - reference(model, x)[name] for x, y in zip(samples, results, strict=True)]
    assert np.abs(errors).mean() < step


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(
    ("net", "form", "scheme"), VARIANTS if FULL else [VARIANTS[0], VARIANTS[14]]
)
@pytest.mark.sampled(3)
def test_every_target_gives_the_same_bits(net, form, scheme, target):
    model, samples = quantized(net, form, scheme)
    assert_exact(model, samples, target)


@pytest.mark.parametrize("net", NETS)
def test_tflite_micro_rounding(net):
    assert_exact(*quantized(net, "QDQ", "int8-channels"), rounding="tflite-micro")


@pytest.mark.parametrize("net", NETS)
def test_dynamic_quantisation(net):
    net = NETS[net]()
    model = through_files(quantize_dynamic, net.model(), weight_type=U8)
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    (actual,), (expected,) = run(model, net.feeds).values(), reference(model, net.feeds).values()
    assert np.linalg.norm(actual - expected) < 1e-2 * np.linalg.norm(expected)


@pytest.fixture(params=["ad", "kws", "resnet8", "vww"])
def tiny(request, shared):
    model = onnx.load(shared / "tiny" / f"{request.param}_int8.onnx")
    peers = np.load(shared / "tiny" / f"{request.param}_int8.npz")
    return model, [{model.graph.input[0].name: x[None]} for x in peers["input"]], peers


def stacked(results, name):
    return np.concatenate([outputs[name] for outputs in results]).astype(int)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.sampled(3)
def test_tiny_models(tiny, target):
    model, samples, peers = tiny
    results = assert_exact(model, samples, target)
    assert np.abs(stacked(results, model.graph.output[0].name) - peers["onnxruntime"]).mean() < 1


def test_tiny_models_layer_by_layer(tiny):
    model, samples, _ = tiny
    graph = kernels(model)
    assert_integer(graph)
    assert all(port.quantization for port in (*graph.inputs, *graph.outputs))
    assert_layers_near_onnxruntime(model, samples[0])


@pytest.mark.slow
@pytest.mark.sampled(2)
def test_tiny_models_as_tflite_micro(tiny):
    model, samples, peers = tiny
    results = assert_exact(model, samples, rounding="tflite-micro")
    outputs = stacked(results, model.graph.output[0].name)
    np.testing.assert_array_equal(outputs, peers["tflite_micro"])
