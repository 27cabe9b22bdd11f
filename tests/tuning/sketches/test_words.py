"""Helium's vectors serve only what it can load, whatever view of an operand a kernel reads."""

import numpy as np
import pytest

import mlfc
from mlfc.boards import run_on_board
from tests.external import tool
from tests.models import Net, i64, reference
from tests.relay_ir.quantization.checks import integers


def real(net, x):
    return net.DequantizeLinear(x, np.float32(1), np.int8(3))


def fed(net, *shape):
    return real(net, net.input(integers(*shape)))


def words(*shape):
    return integers(*shape).astype(np.int32)


def quantized(net, y):
    return net.QuantizeLinear(y, np.float32(511), np.int8(0))


def dense(net, x):
    weights = net.DequantizeLinear(integers(64, 6), np.float32(1))
    return quantized(net, net.MatMul(x, weights))


def padded_window(net):
    weights = net.DequantizeLinear(integers(5, 1, 16), np.float32(1))
    return quantized(net, net.Conv(fed(net, 1, 1, 20), weights, pads=[7, 8]))


def chosen_weights(net):
    table = net.Gather(words(3, 8, 5), net.input(np.int64(2)))
    return net.MatMul(net.input(words(3, 5)), net.Transpose(table))


def repeated_weights(net):
    weights = net.Expand(fed(net, 8, 1), i64(8, 12))
    return quantized(net, net.MatMul(fed(net, 5, 8), weights))


def repeated_rows(net):
    rows = net.Expand(net.input(words(3, 1, 16)), i64(3, 8, 16))
    return net.ReduceSum(rows, i64(2), keepdims=0)


CASES = {
    "transposed": lambda net: dense(net, net.Transpose(fed(net, 64, 2))),
    "strided": lambda net: dense(net, net.Slice(fed(net, 2, 128), *map(i64, (0, 128, 1, 2)))),
    "reversed": lambda net: dense(net, net.Slice(fed(net, 2, 70), *map(i64, (66, 2, 1, -1)))),
    "broadcast": lambda net: dense(net, net.Expand(fed(net, 2, 1), i64(2, 64))),
    "padded": lambda net: dense(net, net.Pad(fed(net, 2, 59), i64(0, 2, 0, 3))),
    "padded_window": padded_window,
    "chosen_weights": chosen_weights,
    "repeated_weights": repeated_weights,
    "repeated_rows": repeated_rows,
    "total": lambda net: net.ReduceSum(net.input(words(1, 40)), i64(1)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_view_of_an_operand(case):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    CASES[case](net := Net())
    module = mlfc.build(net.model(), target="c -mcpu=cortex-m55").module
    outputs = run_on_board(module, "cortex-m55", net.feeds).outputs
    np.testing.assert_equal(outputs, reference(net.model(), net.feeds))
