"""Small models that reach every sketch, back end and executor, and how each is built.

The records and archives of `tests/released` were made from these, so a model may never change.
"""

import numpy as np
import onnx.parser

from tests.models import Net, i64, normal

f32, i8 = np.float32, np.int8


def _integers(*shape, limit=127):
    return np.random.default_rng(shape).integers(-limit, limit, shape, i8, endpoint=True)


def classifier():
    net = Net()
    x = net.Conv(net.input(normal(1, 3, 12, 12)), normal(8, 3, 3, 3) / 5, normal(8), pads=[1] * 4)
    x = net.MaxPool(net.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Conv(x, normal(8, 1, 3, 3), group=8)
    net.Softmax(net.Gemm(net.Flatten(x), normal(128, 10) / 11, normal(10)))
    return net.model(), net.feeds


def residual():
    net = Net()
    x = net.input(normal(1, 64, 8, 8))
    y = net.Conv(x, normal(64, 64, 3, 3) / 24, pads=[1] * 4)
    net.Conv(net.Add(y, x), normal(64, 2, 3, 3), group=32)
    return net.model(), net.feeds


def attention():
    net = Net()
    x = net.input(normal(2, 50, 16), declared=[2, "tokens", 16])
    x = net.LayerNormalization(x, normal(16))
    net.MatMul(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))), x)
    return net.model(), net.feeds


def chain():
    net = Net()
    x = net.input(normal(2, 1024, 16))
    net.MatMul(net.Sqrt(net.Softmax(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])))), x)
    return net.model(), net.feeds


def dense():
    net = Net()
    net.Relu(net.MatMul(net.input(normal(40, 64)), normal(64, 48)))
    return net.model(), net.feeds


def quantized():
    net = Net()

    def again(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, f32(scale), i8(-3)), f32(scale), i8(-3))

    def weights(*shape, limit=127):
        return net.DequantizeLinear(_integers(*shape, limit=limit), f32(0.003), i8(0))

    x = net.DequantizeLinear(net.input(_integers(1, 8, 16, 16)), f32(0.05), i8(-7))
    x = again(net.Relu(net.Conv(x, weights(16, 8, 3, 3, limit=64), normal(16), pads=[1] * 4)), 0.1)
    y = again(net.Conv(x, weights(16, 1, 3, 3), group=16, pads=[1] * 4), 0.07)
    x = again(net.MaxPool(again(net.Add(x, y), 0.13), kernel_shape=[8, 8], strides=[8, 8]), 0.13)
    x = again(net.MatMul(net.Flatten(x), weights(64, 10)), 0.3)
    net.QuantizeLinear(net.Softmax(x), f32(1 / 256), i8(-128))
    return net.model(), net.feeds


def recurrent():
    net = Net()
    x, w, r = net.input(_integers(6, 1, 8)), _integers(1, 48, 8), _integers(1, 48, 16)
    y = net.GRU(*(net.DequantizeLinear(a, f32(0.004), i8(0)) for a in (x, w, r)), hidden_size=16)
    net.QuantizeLinear(y, f32(1 / 128), i8(0))
    return net.model(), net.feeds


def procedures():
    net = Net()
    x = net.Gather(normal(9, 6), net.input(i64([3], [0], [8], [5])))
    states = net.GRU(x, normal(1, 15, 6), normal(1, 15, 5), hidden_size=5)
    net.TopK(net.Cast(net.Cast(states, to=10), to=1), i64(2), outputs=2)
    return net.model(), net.feeds


def pruned():
    net = Net()
    kept = np.random.default_rng(0).random((8, 6)) < 0.2
    weights = normal(128, 96) * np.kron(kept, np.ones((16, 16), f32))
    net.Relu(net.MatMul(net.input(normal(5, 128)), weights))
    return net.model(), net.feeds


def compressed():
    net = Net()
    codes, scales = net.constant(_integers(64, 2, 16).view(np.uint8)), net.constant(normal(64, 2))
    ids = net.input(i64(3, 0, 60), declared=["tokens"])
    sizes = {"block_size": 32, "domain": "com.microsoft"}
    x = net.GatherBlockQuantized(net.Reshape(codes, i64(64, 32)), ids, scales, **sizes)
    x = net.MatMulNBits(x, codes, scales, K=64, N=64, accuracy_level=4, **sizes)
    net.MatMul(x, net.Cast(normal(64, 32).astype(np.float16), to=1))
    model = net.model()
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, net.feeds


def open_loop():
    text = """<ir_version: 9, opset_import: ["" : 17]> test (float[3] x, int64 n) => (float[3] y) {
        y = Loop <body = step (int64 i, bool going, float[3] a) => (bool more, float[3] b) {
            more = Identity(going)
            b = Sin(a)
        }> (n, "", x)
    }"""
    return onnx.parser.parse_model(text), {"x": normal(3), "n": np.array(3)}


AVX2 = {"target": "llvm -mcpu=haswell", "threads": 2}
AVX512 = {"target": "llvm -mcpu=icelake-server", "threads": 1}
NEON = {"target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76", "threads": 4}
M4, M55 = ({"target": f"c -mcpu=cortex-{core}"} for core in ("m4", "m55"))

BUILDS = {
    "classifier-avx2": (classifier, AVX2),
    "classifier-graph": (classifier, {**AVX512, "executor": "graph"}),
    "classifier-bare": (classifier, {**NEON, "executor": "none"}),
    "classifier-packed": (classifier, {**AVX2, "interface": "packed"}),
    "classifier-c": (classifier, {"target": "c", "workspace": "caller"}),
    "classifier-c-graph": (classifier, {"target": "c", "executor": "graph"}),
    "classifier-c-bare": (classifier, {"target": "c", "executor": "none"}),
    "classifier-c-packed": (classifier, {"target": "c", "interface": "packed"}),
    "classifier-opencl": (classifier, {"target": "opencl", "executor": "graph"}),
    "residual-avx2": (residual, AVX2),
    "attention-fixed": (attention, {**AVX512, "dims": {"tokens": 1024}}),
    "attention-open": (attention, {**AVX2, "dims": {"tokens": range(1, 1025)}}),
    "dense-amx": (
        dense,
        {
            "target": "llvm -mcpu=sapphirerapids",
            "threads": 2,
            "precision": "bfloat16",
        },
    ),
    "chain-avx2": (chain, AVX2),
    "attention-cuda": (attention, {"target": "cuda -arch=sm_90", "dims": {"tokens": 256}}),
    "quantized-avx2": (quantized, AVX2),
    "quantized-vnni": (quantized, AVX512),
    "quantized-neon": (quantized, NEON),
    "quantized-m4": (quantized, {**M4, "io_in_workspace": True, "max_ram": 5400}),
    "quantized-m55": (quantized, {**M55, "rounding": "tflite-micro"}),
    "quantized-rvv": (quantized, {"target": "c -march=rv32imafc_zve32x"}),
    "quantized-cuda": (quantized, {"target": "cuda -arch=sm_87"}),
    "attention-halves": (
        attention,
        {"target": "cuda -arch=sm_80", "dims": {"tokens": 256}, "precision": "float16"},
    ),
    "attention-long": (attention, {"target": "opencl", "dims": {"tokens": 8192}}),
    "attention-opencl": (attention, {"target": "opencl", "dims": {"tokens": 256}}),
    "quantized-opencl": (quantized, {"target": "opencl"}),
    "recurrent-m4": (recurrent, M4),
    "procedures-avx2": (procedures, AVX2),
    "procedures-c": (procedures, {"target": "c"}),
    "pruned-avx512": (pruned, AVX512),
    "compressed-avx2": (compressed, {**AVX2, "dims": {"tokens": range(1, 65)}}),
    "loop-avx2": (open_loop, AVX2),
}
"""By name: a function that gives a model and its inputs, and the options of `mlfc.build`."""
