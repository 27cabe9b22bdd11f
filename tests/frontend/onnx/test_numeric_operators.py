"""Elementwise, normalising, indexing and spectral operators, against onnxruntime and NumPy."""

import math

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import mlfc
from tests.frontend.onnx.comparing import Cases, assert_compiled_and_folded, result
from tests.models import i64, normal

CASES = Cases()
case = CASES.add
X, IMAGE = normal(2, 3, 19), normal(2, 6, 3, 5)
INTS = np.int32(X * 10)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, -2.5, 100, -100, 1e-30])
f32 = np.float32

for op in ["Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "ThresholdedRelu", "Shrink"]:
    case(op, X * 30)
case("Elu", SPECIAL, alpha=-0.3, opset=7)
case("Selu", X, alpha=2.0, gamma=0.5)
case("Celu", X, alpha=3.0)
case("Celu", X, alpha=-2.0)
case("Shrink", INTS, bias=1.5, lambd=2.5)
case("Sign", SPECIAL[1:])
case("Sign", np.uint8(INTS))
case("IsInf", SPECIAL, detect_negative=0)
case("IsInf", np.float64(-np.inf), detect_positive=0)
case("IsInf", SPECIAL, detect_negative=0, detect_positive=0, opset=10)
for fmod in (0, 1):
    case("Mod", INTS, np.int32([[-7], [3], [1]]), fmod=fmod, fed=2)
case("Mod", X, normal(19), fmod=1)
for direction in ("LEFT", "RIGHT"):
    case("BitShift", np.uint8(INTS), np.uint8(np.arange(19) % 8), direction=direction, fed=2)
for op in ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]:
    case(op, INTS, np.int32(-6))
case("BitwiseNot", np.int8(INTS))

for opset in (11, 13):
    case("Hardmax", np.round(X), opset=opset)
    case("Hardmax", np.round(X), axis=-3, opset=opset)
    case("LogSoftmax", np.round(X), axis=1, opset=opset)
case("LogSoftmax", f32([[0, -np.inf, 0]]))
case("GroupNormalization", IMAGE, normal(6), normal(6, seed=1), num_groups=2, opset=21)
case("RMSNormalization", X, normal(19), axis=-2, epsilon=0.1, opset=23)
case("MeanVarianceNormalization", IMAGE, opset=9)
case("MeanVarianceNormalization", X, axes=[-1])
case("LpNormalization", X * (X[:, :1] > 0), axis=1, p=1)
case("LpNormalization", X)
case("LRN", IMAGE * 9, size=5)
case("LRN", IMAGE, size=3, alpha=2.0, beta=0.4, bias=0.5)
statistics = normal(6), normal(6, seed=1), normal(6, seed=2), abs(normal(6))
case("BatchNormalization", IMAGE, *statistics, training_mode=1, momentum=0.7, outputs=3, fed=5)
case("BatchNormalization", X, *(abs(normal(3, 19, seed=n)) for n in range(4)), spatial=0, opset=7)

case("GatherElements", X, np.int32([[[-3, 2], [0, -1]]]), axis=-2, fed=2)
case("GatherElements", X, i64().reshape(2, 3, 0), axis=2, fed=2)
case("GatherND", X, i64(-1, 2, 0, -3).reshape(2, 1, 2), fed=2)
case("GatherND", X, i64(1, -19, -1, 18).reshape(2, 2), batch_dims=1, fed=2)
case("GatherND", X, i64(1, 2, 3), fed=2, opset=11)
case("ReverseSequence", X, i64(0, 2, 1), fed=2)
case("ReverseSequence", X, i64(3, 2), batch_axis=0, time_axis=1, fed=2)
case("OneHot", i64(-5, -1, 0, 3, 4), np.int64(4), f32([2, 7]), axis=-2)
case("OneHot", f32([[1, 2]]), f32([3]), f32([0, 1]), axis=1)
case("EyeLike", X[0], k=-1, dtype=TensorProto.INT64)
case("EyeLike", X[0], k=30)
for upper in (0, 1):
    case("Trilu", X, upper=upper)
    case("Trilu", X, np.int64(-1), upper=upper, fed=2)

case("DFT", normal(2, 6, 3, 2), opset=17)
case("DFT", normal(2, 6, 3, 1), np.int64(8), np.int64(-3), onesided=1, opset=20)
case("STFT", normal(2, 50, 1), np.int64(7), normal(16))
case("STFT", normal(1, 30, 2), np.int64(4), None, np.int64(9), onesided=0)
case("MelWeightMatrix", *i64(20, 128, 16000), *f32([20, 7600]), fed=0)
for op in ["HannWindow", "HammingWindow", "BlackmanWindow"]:
    case(op, np.int64(9), periodic=0, fed=0)

ML = {"domain": ("ai.onnx.ml", 5), "opset": 21}
case("ArrayFeatureExtractor", X[0, 0], i64(3, 0), **ML)
case("Binarizer", X, threshold=0.3, **ML)
case("Scaler", INTS[0], offset=normal(19).tolist(), scale=normal(19, seed=1).tolist(), **ML)
case("Imputer", SPECIAL[None], imputed_value_floats=[7.0], replaced_value_float=math.nan, **ML)
case(
    "Imputer",
    i64(1, 2, 2, 1).reshape(2, 2),
    imputed_value_int64s=[8, 9],
    replaced_value_int64=2,
    **ML,
)
for norm in ("MAX", "L1", "L2"):
    case("Normalizer", X[0] * f32([[1], [0], [2]]), norm=norm, **ML)
case("OneHotEncoder", i64(4, 1, 9).reshape(1, 3), cats_int64s=[1, 4], **ML)
case(
    "LinearRegressor",
    X[0],
    coefficients=normal(38).tolist(),
    intercepts=[1.0, 2.0],
    targets=2,
    **ML,
)
FOREST = {
    "tree_roots": [0, 3, 4],
    "nodes_featureids": [0, 1, 2, 1, 0, 2],
    "nodes_modes": numpy_helper.from_array(np.uint8([0, 1, 6, 2, 3, 4])),
    "nodes_splits": numpy_helper.from_array(f32([0, 1, 0, 0, -1, 1])),
    "membership_values": numpy_helper.from_array(f32([-1, 1, np.nan])),
    "nodes_missing_value_tracks_true": [1, 0, 0, 1, 0, 1],
    "nodes_truenodeids": [1, 0, 2, 4, 5, 6],
    "nodes_trueleafs": [0, 1, 1, 1, 0, 1],
    "nodes_falsenodeids": [2, 1, 3, 5, 8, 7],
    "nodes_falseleafs": [0, 1, 1, 1, 1, 1],
    "leaf_targetids": [0, 1, 2, 0, 1, 2, 0, 1, 2],
    "leaf_weights": numpy_helper.from_array(normal(9)),
    "n_targets": 3,
}
ROWS = np.where(normal(40, 3, seed=1) > 1, np.nan, np.round(normal(40, 3)))
for aggregate in range(4):
    case("TreeEnsemble", ROWS, aggregate_function=aggregate, **FOREST, **ML)

OPERATORS = CASES.operators


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_agrees_with_onnxruntime(model, feeds):
    assert_compiled_and_folded(model, feeds)


@pytest.mark.parametrize(
    ("op", "options", "exact"),
    [
        ("Elu", {}, lambda x: x if x > 0 else math.expm1(x)),
        ("Selu", {"alpha": 2.0, "gamma": 0.5}, lambda x: x / 2 if x > 0 else math.expm1(x)),
        ("Celu", {"alpha": 3.0}, lambda x: x if x > 0 else 3 * math.expm1(x / 3)),
        ("Sigmoid", {}, lambda x: 1 / (1 + math.exp(-x))),
        ("Softplus", {}, lambda x: math.log1p(math.exp(x))),
        ("Mish", {}, lambda x: x * math.tanh(math.log1p(math.exp(x)))),
        ("Gelu", {}, lambda x: x / 2 * math.erfc(-x / math.sqrt(2))),
        (
            "Gelu",
            {"approximate": "tanh"},
            lambda x: x / (1 + math.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
        ),
    ],
)
def test_small_results_keep_their_precision(op, options, exact):
    x = f32([*np.linspace(-8, 8, 401), -1e-6, 1e-6, -1e-20])
    y = result(op, x, opset=20, **options)
    np.testing.assert_allclose(y, [exact(float(n)) for n in x], rtol=2e-5)


def test_statistics_survive_a_large_mean_or_scale():
    x = np.float64(X + 1000)
    expected = (x - x.mean(2, keepdims=True)) / x.std(2, keepdims=True)
    np.testing.assert_allclose(
        result("MeanVarianceNormalization", f32(x), axes=[2]), expected, atol=1e-3
    )
    for scale in (1e30, 1e-30):
        np.testing.assert_allclose(result("LpNormalization", f32([3, 4]) * scale), [0.6, 0.8], 1e-6)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij, bkj -> kib", [(2, 3, 4), (2, 5, 4)]),
        ("ba,Ab", [(2, 3), (4, 2)]),
        ("...ii->...i", [(2, 3, 3)]),
        ("ii", [(4, 4)]),
        ("i...j,j...", [(2, 5, 1, 3), (3, 4)]),
        ("ij,ij->j", [(1, 3), (4, 3)]),
        ("ij,jk,kl,l->i", [(6, 7), (7, 8), (8, 9), (9,)]),
        ("i,j,ij,->ji", [(2,), (3,), (2, 3), ()]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("->", [()]),
    ],
)
def test_einsum(equation, shapes):
    operands = [np.int64(normal(*shape, seed=n) * 9) for n, shape in enumerate(shapes)]
    y = result("Einsum", *operands, equation=equation, fed=len(shapes))
    np.testing.assert_array_equal(y, np.einsum(equation, *operands), strict=True)


@pytest.mark.parametrize("equation", ["ij", "ijk->ii", "ijk->z", "ijk,k", "i..k", "ijkl...", "iik"])
def test_einsum_refuses(equation):
    with pytest.raises(mlfc.Error, match="Einsum"):
        result("Einsum", X, equation=equation)


@pytest.mark.parametrize("length", [1, 5, 12, 521, 1000])
@pytest.mark.parametrize(("inverse", "onesided"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_dft(length, inverse, onesided):
    x = np.float64(normal(2, length * 2 // 3 + 3, 1 if onesided and not inverse else 2))
    transform = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided]
    parts = np.array([1, 1j])
    expected = transform(x @ parts if x.shape[2] == 2 else x[..., 0], length)
    y = result("DFT", x, np.int64(length), inverse=inverse, onesided=onesided, opset=20)
    np.testing.assert_allclose(y @ parts[: y.shape[2]], expected, atol=1e-10)


@pytest.mark.parametrize(
    ("op", "indices"),
    [
        ("GatherElements", i64(2).reshape(1, 1, 1)),
        ("GatherElements", i64(-(2**62)).reshape(1, 1, 1)),
        ("GatherND", i64(0, 3)),
        ("GatherND", i64(-3, 0)),
        ("ReverseSequence", i64(0, 3, 1)),
        ("ReverseSequence", i64(0, -1, 1)),
    ],
)
def test_an_index_out_of_range_fails_the_run(op, indices):
    with pytest.raises(mlfc.Error, match=f"is outside .* in the {op} node"):
        result(op, X, indices, fed=2)


def test_forest_transforms_its_scores():
    """onnxruntime numbers these two the other way round from ONNX."""
    scores, shares, odds = (
        result("TreeEnsemble", ROWS, post_transform=n, **FOREST, **ML) for n in range(3)
    )
    assert len(np.unique(scores, axis=0)) > 8
    np.testing.assert_allclose(shares, np.exp(scores) / np.exp(scores).sum(1, keepdims=True), 1e-6)
    np.testing.assert_allclose(odds, 1 / (1 + np.exp(-scores)), 1e-6)
