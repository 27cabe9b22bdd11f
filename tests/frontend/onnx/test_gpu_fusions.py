"""What onnxruntime's optimiser writes for GPUs alone agrees with the nodes that it replaced."""

import numpy as np
import pytest

import mlfc
from tests.frontend.onnx.comparing import result
from tests.models import Net, assert_same, i64, normal, reference

OPERATORS = ("BiasAdd", "BiasSplitGelu", "GemmFastGelu", "GroupNorm", "SkipGroupNorm", "NhwcConv")
OPERATORS += ("RelativePositionBias",)
MICROSOFT = "com.microsoft"
X, IMAGE, (GAMMA, BETA, BIAS) = normal(2, 5, 6), normal(2, 3, 4, 6), normal(3, 6)


def assert_fuses(net, op, *operands, **attributes):
    (expected,) = reference(net.model(), net.feeds).values()
    assert_same({op: result(op, *operands, domain=(MICROSOFT, 1), **attributes)}, {op: expected})


def first(net, x):
    return net.Transpose(x, perm=[0, 3, 1, 2])


def last(net, x):
    return net.Transpose(x, perm=[0, 2, 3, 1])


def test_bias_add():
    net = Net()
    net.Sum(net.input(X), BIAS, -X / 3)
    assert_fuses(net, "BiasAdd", X, BIAS, -X / 3)


def test_bias_split_gelu():
    net = Net()
    values, gates = net.Split(net.Add(net.input(X), BIAS), axis=2, outputs=2)
    net.Mul(values, net.Gelu(gates, domain=MICROSOFT))
    assert_fuses(net, "BiasSplitGelu", X, BIAS)


def test_gemm_fast_gelu():
    net = Net()
    net.FastGelu(net.MatMul(net.input(X), normal(6, 6)), BIAS, domain=MICROSOFT)
    assert_fuses(net, "GemmFastGelu", X, normal(6, 6), BIAS)


def test_nhwc_conv():
    net, w, window = Net(), normal(6, 2, 3, 3), {"group": 2, "pads": [1, 0, 1, 1]}
    last(net, net.Conv(first(net, net.input(IMAGE)), first(net, w), BIAS, **window))
    assert_fuses(net, "NhwcConv", IMAGE, w, BIAS, **window)


@pytest.mark.parametrize(("skip", "activation"), [(None, 0), (normal(2, 6), 1), (-IMAGE / 3, 0)])
def test_group_norms(skip, activation):
    net = Net(21)
    total = IMAGE if skip is None else IMAGE + BIAS + (skip[:, None, None] if activation else skip)
    y = last(net, net.GroupNormalization(first(net, net.input(total)), GAMMA, BETA, num_groups=2))
    if activation:
        net.Mul(y, net.Sigmoid(y))
    op, more = ("GroupNorm", ()) if skip is None else ("SkipGroupNorm", (skip, BIAS))
    assert_fuses(net, op, IMAGE, GAMMA, BETA, *more, groups=2, activation=activation)


@pytest.mark.parametrize("count", [2, 3])
def test_packed_attention(count):
    net, parts = Net(), normal(3, 2, 5, 6)
    net.MultiHeadAttention(*map(net.input, parts), num_heads=2, domain=MICROSOFT)
    packed = np.stack(parts[-count:].reshape(count, 2, 5, 2, 3), 3)
    assert_fuses(net, "MultiHeadAttention", *parts[: 3 - count], packed, num_heads=2)


@pytest.mark.parametrize(
    ("bidirectional", "behind", "ahead"),
    [
        (1, [0, 1, 2, 2, 3, 3, 3, 3, 3, 3], [0, 5, 6, 6, 7, 7, 7, 7, 7, 7]),
        (0, [0, 1, 2, 3, 4, 5, 6, 7, 7, 7], [0, 1, 2, 3, 4, 5, 6, 7, 7, 7]),
    ],
)
def test_relative_position_bias(bidirectional, behind, ahead):
    """The lists are T5's buckets for each distance, of 8 buckets that reach to 8."""
    net, table = Net(), normal(8, 3)
    length = net.Gather(net.Shape(net.input(normal(10), declared=["n"])), i64(0))
    y = net.RelativePositionBias(
        table.T.reshape(8, 3), length, length,
        max_distance=8, is_bidirectional=bidirectional, domain=MICROSOFT,
    )  # fmt: skip
    model = mlfc.load(mlfc.build(net.model(), dims={"n": range(1, 11)}))
    for n in (3, 10):
        buckets = [[ahead[k - q] if k > q else behind[q - k] for k in range(n)] for q in range(n)]
        assert_same(model.run({"x0": normal(n)}), {y: table[buckets].transpose(2, 0, 1)[None]})
