"""Each operator, at awkward attributes and in each of its forms, agrees with onnxruntime."""

from importlib import import_module
from inspect import isfunction
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from mlfc.frontend.onnx import registry
from tests.frontend.onnx.comparing import assert_compiled_and_folded
from tests.models import Net, assert_same, i64, normal, run
from tests.node_suite.cases import case_names, load_case
from tests.sampling import FULL

OPSETS = range(11, 21)
CASES = []
X, IMAGE = normal(2, 3, 19), normal(2, 4, 7, 9)
INTS, FLAGS = np.int32(X * 10), X > 0
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, 1.5, -2.5, 1, -1, 100, -100, 1e-30])
LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
f32 = np.float32


def case(op, *operands, since=11, before=21, fed=1, **attributes):
    """The first `fed` operands are inputs, and the rest are initializers."""
    opsets = [n for n in OPSETS if since <= n < before and onnx.defs.has(op, n)]
    # A quick run takes the first opset of each version of the operator.
    versions = {onnx.defs.get_schema(op, n).since_version: n for n in reversed(opsets)}
    for opset in opsets if FULL else sorted(versions.values()):
        CASES.append(pytest.param(op, opset, operands, fed, attributes, id=f"{op}-{opset}"))


for op in ["Neg", "Abs", "Sqrt", "Log", "Tanh", "Erf", "Floor", "Ceil", "Round", "IsNaN", "Relu"]:
    case(op, SPECIAL)
for op in ["Exp", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh", "Reciprocal", "Identity"]:
    case(op, X)
for op in ["Asin", "Acos", "Atanh"]:
    case(op, np.tanh(X))
case("Acosh", 1 + abs(X))
case("Sigmoid", X * 60)
case("LeakyRelu", X, alpha=-2.0)
case("PRelu", X, normal(3, 1))
case("HardSigmoid", X, alpha=0.7, beta=0.1)
case("HardSwish", X * 4)
case("Gelu", X * 3)
case("Gelu", X * 3, approximate="tanh")
for op in ["Add", "Sub", "Mul", "Div"]:
    case(op, normal(2, 1, 19), normal(3, 1), fed=2)
case("Div", INTS, np.int32([[-7], [3], [1]]), since=14)
case("Div", i64(2**60 + 7, -11), i64(3, 4), since=14)
case("Add", np.uint8([200, 3]), np.uint8([100]), since=14)
for op in ["Sum", "Mean", "Min", "Max"]:
    case(op, X, normal(19), normal(3, 1), fed=2)
case("Max", SPECIAL, SPECIAL[::-1].copy(), fed=2, since=13)
for op in ["Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"]:
    case(op, SPECIAL, SPECIAL[:, None], fed=2)
for op in ["And", "Or", "Xor"]:
    case(op, FLAGS, FLAGS[0, :, :1], fed=2)
case("Not", FLAGS)
case("Where", FLAGS[0, 0], X, f32(-np.inf), fed=2)
for exponent in [f32(3), f32(0.5), f32(-1), f32([[[[2]]]]), normal(19), np.int64(2)]:
    case("Pow", abs(X) + 0.5, exponent, since=15)
case("Pow", INTS, np.int32(5), since=15)
case("Pow", X, f32(2), before=15)
case("Clip", f32(2), f32([3]), since=13)
case("Clip", X, None, f32(0.5))
case("Clip", X, f32(1), f32(-1), fed=3, since=13)
for dtype in [TensorProto.BOOL, TensorProto.INT8, TensorProto.INT64, TensorProto.DOUBLE]:
    case("Cast", X * 9, to=dtype, since=19)
case("Cast", FLAGS, to=TensorProto.FLOAT)
case("CastLike", INTS, f32(0))

case("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, strides=[2, 3], pads=[0, 1, 2, 0])
case("Conv", IMAGE, normal(8, 1, 3, 3), group=4, dilations=[2, 3], pads=[4] * 4)
case("Conv", IMAGE, normal(5, 4, 2, 4), fed=2, auto_pad="SAME_LOWER", strides=[2, 2])
case("Conv", IMAGE, normal(5, 4, 7, 9), auto_pad="VALID")
case("Conv", IMAGE, normal(5, 4, 1, 1), pads=[3, 0, 0, 20])
case("Conv", X, normal(17, 3, 9), auto_pad="SAME_UPPER")
case("Conv", normal(1, 2, 3, 4, 5), normal(3, 2, 2, 3, 2), pads=[1, 0, 1, 0, 1, 1])
case("MaxPool", IMAGE - 9, kernel_shape=[2, 4], strides=[2, 3], auto_pad="SAME_LOWER")
case("MaxPool", X, kernel_shape=[3], dilations=[2], strides=[4], pads=[1, 2], ceil_mode=1)
case("MaxPool", X, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
case("MaxPool", np.int8(INTS), kernel_shape=[3], pads=[1, 1], since=12)
for counted in (0, 1):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 1]}
    case("AveragePool", IMAGE, count_include_pad=counted, **window)
    case("AveragePool", IMAGE, count_include_pad=counted, ceil_mode=1, since=19, **window)
case("GlobalAveragePool", IMAGE)
case("GlobalMaxPool", X - 9)
for left, right in [((19,), (19,)), ((19,), (2, 19, 5)), ((2, 3, 19), (19,)), ((3, 0), (0, 5))]:
    case("MatMul", normal(*left), normal(*right), fed=2, since=13)
case("MatMul", normal(2, 1, 3, 7), normal(4, 7, 17))
case("MatMul", INTS, INTS[0].T.copy(), since=13)
case("Gemm", normal(7, 3), normal(5, 7), normal(3, 1), transA=1, transB=1, alpha=-2.0, beta=0.5)
case("Gemm", normal(1, 7), normal(7, 5))

for op in ["Softmax", "LogSoftmax"]:
    case(op, X * 200)
    case(op, X, axis=0)
case("LayerNormalization", X + 50, normal(3, 19), normal(3, 19), axis=-2, outputs=3)
case("LayerNormalization", X, normal(19), epsilon=0.5)
case("InstanceNormalization", IMAGE, normal(4), normal(4, seed=1))
case("BatchNormalization", X, normal(3), normal(3, seed=1), normal(3, seed=2), abs(normal(3)))
case("BatchNormalization", normal(5), f32([2]), f32([3]), f32([4]), f32([5]), since=15)
for op in ["Sum", "Mean", "Prod", "Min", "Max", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]:
    change = 13 if op == "Sum" else 18
    case(f"Reduce{op}", abs(X), axes=[-1, 0], keepdims=0, before=change)
    case(f"Reduce{op}", abs(X), i64(1), since=change)
case("ReduceSum", X, i64(), noop_with_empty_axes=1, since=13)
case("ReduceSum", normal(2, 0, 3), i64(1), since=13)
case("ReduceMean", INTS, keepdims=0, since=18)
case("ReduceMean", np.int32([2**30] * 4), since=18)
case("ReduceMax", FLAGS, i64(0), since=20)
for op in ["ArgMin", "ArgMax"]:
    case(op, np.sign(X), axis=-1, keepdims=0)
    case(op, np.sign(X), axis=1, select_last_index=1, since=12)

case("Gather", X, i64(-19, 18, 0, -1).reshape(2, 2), axis=-1, fed=2)
case("Gather", X, np.int32(-1), axis=1)
case("Gather", X, i64(), axis=1)
case("Slice", X, i64(-1, 17), i64(LEAST, 2), i64(-2, -1), i64(-1, -4))
case("Slice", X, i64(-100, 1), i64(MOST, 1))
case("Slice", X, i64(-100), i64(LEAST), i64(2), i64(-1), since=13)
case("Split", X, axis=-1, split=[4, 0, 15], outputs=3, before=13)
case("Split", X, i64(4, 0, 15), axis=-1, outputs=3, since=13)
case("Split", X, outputs=2, before=18)
case("Split", X, axis=2, num_outputs=3, outputs=3, since=18)
case("Concat", *(normal(2, n, 3) for n in range(10)), axis=-2, fed=9)
for mode in ["constant", "reflect", "edge"]:
    case("Pad", X, i64(0, 2, 3, 1, 0, -4), mode=mode, since=19)
case("Pad", X, i64(0, 2, -3, 1, 0, 4), f32(7))
case("Pad", X, i64(2, 3), None, i64(-2), mode="wrap", since=19)
case("Pad", normal(0, 2), i64(1, 0, 1, 1), f32(7), since=19)
case("Reshape", X, i64(0, -1, 1))
case("Reshape", normal(0, 3), i64(3, 0), allowzero=1, since=14)
for axis in (0, -1, 3):
    case("Flatten", X, axis=axis, since=13 if axis else 11)
case("Squeeze", normal(1, 3, 1))
case("Squeeze", normal(1, 3, 1), axes=[-1], before=13)
case("Squeeze", normal(1, 3, 1), i64(-1), since=13)
case("Unsqueeze", X, axes=[-1, 1], before=13)
case("Unsqueeze", X, i64(-1, 1), since=13)
case("Transpose", IMAGE)
case("Transpose", FLAGS, perm=[2, 0, 1])
case("Expand", normal(3, 1), i64(2, 1, 5))
case("Tile", X, i64(2, 1, 3))
case("Tile", X, i64(2, 0, 3), since=13)
case("Shape", X)
case("Shape", X, start=-2, end=9, since=15)
case("Size", X)
case("Constant", value=numpy_helper.from_array(SPECIAL))
case("Constant", value_ints=[1, -2], since=12)
case("ConstantOfShape", i64(2, 3), value=numpy_helper.from_array(i64(MOST)), fed=0)
case("ConstantOfShape", i64(), fed=0)
case("Range", np.int64(9), np.int64(-2), np.int64(-3), fed=0)
case("Range", f32(0.5), f32(3), f32(0.7), fed=0)
case("Dropout", X, ratio=0.5, before=12)
case("Dropout", X, f32(0.5), np.False_, outputs=2, since=12)
case("QuantizeLinear", np.round(X * 200) / 2, f32(1), np.int8(-3))
case("QuantizeLinear", X, f32([0.25, 0.5, 2]), np.uint8([0, 9, 255]), axis=-2, since=13)
case("DequantizeLinear", np.uint8(INTS), f32(0.1), np.uint8(200))
case("DequantizeLinear", INTS, f32([0.25, 0.5, 2]), since=13)


def _model(op, opset, operands, fed, attributes):
    net = Net(opset)
    net.node(op, *map(net.input, operands[:fed]), *operands[fed:], **attributes)
    return net.model(), net.feeds


@pytest.mark.parametrize(("op", "opset", "operands", "fed", "attributes"), CASES)
def test_compiled_and_folded(op, opset, operands, fed, attributes):
    assert_compiled_and_folded(*_model(op, opset, operands, fed, attributes))


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs a newer onnx")
@pytest.mark.parametrize("shape", [(7,), (2, 7, 3)])
def test_gemm_takes_any_rank_since_opset_29(shape):
    a, b, c = normal(*shape), normal(7, 5), normal(5)
    product = (a.mT if a.ndim > 1 else a) @ b
    assert_same(run(*_model("Gemm", 29, (a, b, c), 1, {"transA": 1})), {"t0": product + c})


def test_every_operator_has_a_case():
    """A case is here, among ONNX's own, or in a neighbour that lists it in its `OPERATORS`."""
    tested = {param.values[0] for param in CASES}
    for path in Path(__file__).parent.glob("test_*.py"):
        tested.update(getattr(import_module(f"tests.frontend.onnx.{path.stem}"), "OPERATORS", ()))
    for name in case_names():
        tested.update(node.op_type for node in load_case(name)[0].graph.node)
    built_in = {name for (_, name), x in registry._DEFINITIONS.items() if isfunction(x)}
    assert sorted(built_in - tested) == []
