"""The operators of onnxruntime's optimiser and quantisers agree with onnxruntime."""

import numpy as np
import pytest
from onnx import helper

import mlfc
from tests.frontend.onnx.comparing import Cases, single_node
from tests.models import Net, assert_same, check, normal, reference, run

f32, i32, u8 = np.float32, np.int32, np.uint8
MICROSOFT = "com.microsoft", 1
CASES = Cases()


def case(op, *operands, **options):
    CASES.add(op, *operands, domain=MICROSOFT, **options)


def packed(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(u8)


X, SKIP, GAMMA, BETA, BIAS = normal(2, 5, 8), normal(2, 5, 8, seed=1), *normal(3, 8)
IMAGE, FILTERS = normal(2, 4, 5, 6), (normal(6, 2, 3, 3), normal(6))

case("Gelu", X)
case("BiasGelu", X, BIAS)
case("FastGelu", X)
case("FastGelu", X, BIAS)
case("QuickGelu", X, alpha=1.0)
case("FusedConv", IMAGE, *FILTERS, normal(2, 6, 3, 4), group=2, activation="Relu")
for name, parameters in {"Clip": [0.0, 6.0], "HardSigmoid": [0.3, 0.4], "LeakyRelu": [0.2]}.items():
    case("FusedConv", IMAGE, *FILTERS, group=2, activation=name, activation_params=parameters)
for name in ("Tanh", "Sigmoid", "Softplus", "Softsign"):
    case("FusedGemm", X[0], SKIP[0], normal(5), transB=1, beta=0.5, activation=name)
case("FusedGemm", X[0], SKIP[0], transA=1, activation="Elu", activation_alpha=0.7)
case("FusedMatMul", X, SKIP, transB=1, alpha=0.3, fed=2)
case("FusedMatMul", normal(5, 2, 3, 4), normal(5, 2, 3, 6), transA=1, transBatchA=1, transBatchB=1)
case("TransposeMatMul", X, SKIP, transA=1)
CASES.add("SimplifiedLayerNormalization", X, GAMMA, epsilon=0.1)
CASES.add("ThresholdedRelu", X, alpha=0.3, opset=8)
CASES.add("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0], opset=8)
CASES.add("LayerNormalization", X, GAMMA, BETA, opset=12)
case("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, fed=2, epsilon=0.1)
case("SkipLayerNormalization", X, SKIP[0], GAMMA)
case("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS)

IDS, MASK = i32(packed(2, 5) % 7), i32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
TABLES = normal(7, 8), normal(9, 8)
case("EmbedLayerNormalization", IDS, IDS % 2, *TABLES, normal(2, 8), GAMMA, BETA, MASK, outputs=3)
case("EmbedLayerNormalization", IDS, None, *TABLES, None, GAMMA, BETA, None, IDS[:1], outputs=2)

WEIGHTS, STEPS = packed(8, 6) // 2, np.abs(normal(6)) / 50
case("DynamicQuantizeMatMul", X, WEIGHTS, STEPS, packed(6) // 2, normal(6))
case("MatMulIntegerToFloat", packed(2, 5, 8), np.int8(WEIGHTS) - 60, f32(0.1), STEPS, u8(99))
for bits in (2, 4, 8):
    matrix = normal(2, 3, 40), packed(6, 3, 2 * bits), normal(6, 3)
    sizes = {"K": 40, "N": 6, "block_size": 16, "bits": bits}
    case("MatMulNBits", *matrix, **sizes)
    case("MatMulNBits", *matrix, packed(6, -(-3 * bits // 8)), None, normal(6), **sizes)
case("MatMulNBits", normal(2, 32), packed(6, 2, 8), normal(6, 2), normal(6, 2, seed=1) + 8,
     K=32, N=6, block_size=16)  # fmt: skip

QKV, PAST = (normal(8, 24) / 3, normal(24)), normal(2, 2, 2, 3, 4)
for mask in (None, i32([3, 5]), MASK, i32(normal(2, 5, 5) > -1)):
    case("Attention", X, *QKV, mask, num_heads=2)
    case("MultiHeadAttention", X, SKIP, -X, QKV[1], mask, num_heads=4, fed=3)
case("Attention", X, *QKV, None, PAST, num_heads=2, unidirectional=1, outputs=2)
case("Attention", X, *QKV, MASK, None, normal(1, 2, 5, 5), num_heads=2, scale=0.3,
     qkv_hidden_sizes=[6, 6, 12], mask_filter_value=-3.0)  # fmt: skip
case("MultiHeadAttention", X, *PAST, QKV[1], num_heads=2)
case("MultiHeadAttention", X, SKIP, -X, None, None, None, *PAST, num_heads=2, unidirectional=1,
     outputs=3)  # fmt: skip

OPERATORS = CASES.operators


def with_microsoft(net, *outputs):
    model = net.model(*outputs)
    model.opset_import.append(helper.make_opsetid(*MICROSOFT))
    return model


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_agrees_with_onnxruntime(model, feeds):
    check(model, feeds)


def test_a_fused_encoder_serves_every_length():
    net, fused = Net(), {"domain": MICROSOFT[0]}
    ids, mask = (net.input(x, declared=["n", "s"]) for x in (IDS, MASK))
    x, lengths = net.EmbedLayerNormalization(
        ids, None, *TABLES, None, GAMMA, BETA, mask, outputs=2, **fused
    )
    mixed = net.Attention(x, *QKV, lengths, num_heads=2, **fused)
    y, _, _, total = net.SkipLayerNormalization(mixed, x, GAMMA, BETA, outputs=4, **fused)
    model = with_microsoft(net, y, total)
    loaded = mlfc.load(mlfc.build(model, dims={"n": range(1, 3), "s": range(1, 10)}))
    for n, s in [(1, 1), (2, 5), (1, 4)]:
        feeds = {name: value[:n, :s] for name, value in net.feeds.items()}
        assert_same(loaded.run(feeds), reference(model, feeds))


def test_halves_are_normalised_in_floats():
    operands = np.float16(X * 300), np.float16(SKIP), np.float16(GAMMA)
    model, feeds = single_node("SkipLayerNormalization", *operands, domain=MICROSOFT)
    assert_same(run(model, feeds), reference(model, feeds), 1e-3)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("SkipLayerNormalization", (X, None, GAMMA), {}, "its skip must be a tensor"),
        ("Gelu", (IDS,), {}, "cannot be int32"),
        ("FusedConv", (IMAGE, *FILTERS), {"group": 2, "activation": "Sin"}, "activation is 'Sin'"),
        ("Attention", (X, *QKV), {"num_heads": 3}, "no 3 heads"),
        ("Attention", (X, *QKV), {"num_heads": 2, "do_rotary": 1}, "do_rotary is 1"),
    ],
)
def test_what_does_not_fit_is_refused(op, operands, attributes, message):
    with pytest.raises(mlfc.Error, match=message):
        run(*single_node(op, *operands, domain=MICROSOFT, **attributes))
