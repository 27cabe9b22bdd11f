"""The types that no target computes in, against ml_dtypes and onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlfc
from mlfc.frontend import import_model
from mlfc.relay_ir.passes.legalize_types import legalize_types
from mlfc.relay_ir.tensors.tensor import GraphBuilder, procedure, reduce
from mlfc.testing import enabled_devices
from mlfc.tir.dtype import ENCODED_TYPES, FLOAT8_E8M0, FLOAT32, DType
from mlfc.tir.encoding import decode, encode, storage_type
from mlfc.tir.evaluate import evaluate, evaluate_stage
from mlfc.tir.expr import Var
from mlfc.tir.visit import walk
from tests.models import Net, assert_same, normal, reference, run

FLOATS = [dtype for dtype in ENCODED_TYPES if dtype.is_float]
TARGETS = [x for x in enabled_devices() if x in ("llvm", "c")]
HALF = DType.of(np.float16)


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


def every_code(dtype):
    return np.arange(1 << dtype.bits).astype(storage_type(dtype).numpy)


def hard_values(dtype, source):
    """Each value, each tie, the neighbours of both, and what lies beyond."""
    with np.errstate(all="ignore"):
        values = every_code(dtype).view(dtype.numpy).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        beyond = values[-1] + (values[-1] - values[-2]) * np.array([0.25, 0.5, 1, 1e30, np.inf])
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, -beyond, [-0.0]])
        points = points.astype(source)
        return np.concatenate([points, *(np.nextafter(points, x) for x in (-np.inf, np.inf))])


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@pytest.mark.parametrize("dtype", ENCODED_TYPES, ids=str)
def test_every_code_decodes(dtype):
    bits, codes = Var("bits", storage_type(dtype)), every_code(dtype)
    values = evaluate(decode(bits, dtype), {bits: codes})
    with np.errstate(invalid="ignore"):
        assert_identical(values, codes.view(dtype.numpy).astype(values.dtype))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_tie_encodes(dtype, source):
    x, values = Var("x", DType.of(source)), hard_values(dtype, source)
    with np.errstate(all="ignore"):
        actual = evaluate(encode(x, dtype), {x: values}).view(dtype.numpy).astype(np.float32)
        assert_identical(actual, values.astype(dtype.numpy).astype(np.float32))


@pytest.mark.parametrize("target", TARGETS)
def test_compiled_casts_round_and_saturate(target):
    net, expected = Net(onnx.defs.onnx_opset_version()), {}
    for dtype in (x for x in FLOATS if x != FLOAT8_E8M0):
        values = hard_values(dtype, np.float32)
        values = np.append(values, np.float32([np.nan] * (dtype.bits >= 8)))
        x = net.input(values)
        for saturate in (0, 1):
            y = net.Cast(net.Cast(x, to=code_of(dtype), saturate=saturate), to=TensorProto.FLOAT)
            inside = values.clip(*dtype.finite_limits) if saturate and dtype.bits == 8 else values
            with np.errstate(all="ignore"):
                expected[y] = inside.astype(dtype.numpy).astype(np.float32)
    for name, actual in run(net.model(*expected), net.feeds, target=target).items():
        assert_identical(actual, expected[name])


@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_powers_of_two(mode):
    values = np.abs(hard_values(FLOAT8_E8M0, np.float32))
    values = values[np.isfinite(values)]
    net = Net(24)
    powers = net.Cast(net.input(values), to=TensorProto.FLOAT8E8M0, round_mode=mode)
    actual = run(net.model(net.Cast(powers, to=TensorProto.FLOAT)), net.feeds)["t1"]
    assert_identical(actual, numpy_helper.to_float8e8m0(values, True, mode).astype(np.float32))


@pytest.mark.parametrize(("opset", "expected"), [(23, np.nan), (24, 240)])
def test_infinity_saturates_by_the_opset(opset, expected):
    net = Net(opset)
    x = net.Cast(net.input(np.float32([np.inf])), to=TensorProto.FLOAT8E4M3FNUZ)
    net.Cast(x, to=TensorProto.FLOAT)
    np.testing.assert_array_equal(run(net.model(), net.feeds)["t1"], [expected])


@pytest.mark.parametrize("dtype", [x for x in ENCODED_TYPES if not x.is_float], ids=str)
def test_small_integers_wrap(dtype):
    net, values = Net(25), np.arange(-20, 20, dtype=np.int32)
    small = net.Transpose(net.Cast(net.input(values.reshape(5, 8)), to=code_of(dtype)))
    net.Cast(small, to=TensorProto.INT32)
    least = dtype.limits[0]
    expected = (values.reshape(5, 8).T - least) % (1 << dtype.bits) + least
    np.testing.assert_array_equal(run(net.model(), net.feeds)["t2"], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_a_network_in_float16(target):
    """The squares of these values overflow a float16, and the epsilon is less than any."""
    net = Net()
    x = net.Cast(net.input(normal(5, 64) * 300), to=TensorProto.FLOAT16)
    x = net.LayerNormalization(x, np.ones(64, np.float16), epsilon=1e-12)
    x = net.Softmax(net.MatMul(x, normal(64, 24).astype(np.float16) / 8))
    net.Cast(net.Concat(x, net.Relu(x), axis=0), to=TensorProto.FLOAT)
    model = net.model()
    graph = legalize_types(import_model(model))
    assert not any(x.dtype.encoding for node in graph.nodes for x in walk(*node.stage.exprs))
    assert_same(run(model, net.feeds, target=target), reference(model, net.feeds), 2**-9)


def test_a_reduction_rounds_once_and_statements_keep_only_bits():
    with GraphBuilder().active() as builder:
        ones = builder.constant(np.ones(5001, np.float16))
        total = reduce("add", (), [5001], lambda i, r: ones[r] * ones[r])
        with procedure(((), HALF)) as (writer, (copy,)):
            writer.store(copy[()], writer.let(writer.variable(total[()]) * 2))
        graph = legalize_types(builder.finish({}))
    arrays = dict(graph.constants)
    summed, rounded, statements = (node.stage for node in graph.nodes)
    for stage in (summed, rounded):
        (arrays[stage.output],) = evaluate_stage(stage, arrays)
    assert (summed.output.dtype, arrays[summed.output]) == (FLOAT32, 5001)
    assert arrays[rounded.output].view(np.float16) == 5000
    assert not any(x.dtype.encoding for x in [*walk(*statements.exprs), statements.output])


@pytest.mark.parametrize("dtype", ENCODED_TYPES, ids=str)
def test_ports_keep_their_types_and_moves_keep_every_bit(dtype, tmp_path):
    net, codes = Net(onnx.defs.onnx_opset_version()), every_code(dtype)
    x = net.input(codes.view(dtype.numpy).reshape(2, -1), "x")
    if dtype.bits == 6:  # ONNX lets nothing move these.
        library, expected = mlfc.build(net.model(x)), codes.reshape(2, -1)
    else:
        library, expected = mlfc.build(net.model(net.Transpose(x))), codes.reshape(2, -1).T
    header = bytes(library.module.files["codegen/host/include/tvmgen_default.h"]).decode()
    assert f'_DTYPE "{dtype}"' in header
    library.export(tmp_path / "model.tar")
    (y,) = mlfc.load(tmp_path / "model.tar").run(net.feeds).values()
    assert y.dtype == dtype.numpy
    np.testing.assert_array_equal(y.view(codes.dtype), expected)
