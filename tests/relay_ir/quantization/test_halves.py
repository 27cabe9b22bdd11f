"""Halves go to even, judged by exact fractions."""

from fractions import Fraction

import numpy as np
import pytest

from tests.models import i64
from tests.relay_ir.quantization.checks import (
    TARGETS,
    assert_exact,
    assert_integer,
    integers,
    kernels,
)
from tests.relay_ir.quantization.reference import pool
from tests.relay_ir.quantization.test_patterns import Quantized, f32, i8, primitives

BYTES = np.arange(-128, 128, dtype=i8)


def exact(number):
    return Fraction(float(f32(number)))


def assert_rounded(net, real, scale, zero=3, dtype=i8, target="llvm"):
    """`real` is the value of the last node, in fractions."""
    net.q(net.nodes[-1].output[0], scale, zero, dtype)
    model = net.model()
    model.ir_version = 10
    assert_integer(kernels(model))
    (actual,) = assert_exact(model, [net.feeds], target)[0].values()
    steps = np.frompyfunc(round, 1, 1)(real / exact(scale)).astype(np.int64)
    limits = np.iinfo(dtype)
    np.testing.assert_array_equal(actual, (steps + zero).clip(limits.min, limits.max))


def with_sums(sums, count, dtype=i8):
    """A row of `count` elements for each sum."""
    return ((np.asarray(sums)[:, None] + np.arange(count)) // count).astype(dtype)


@pytest.mark.parametrize(("before", "after"), [(0.05, 0.05), (0.1, 0.05), (0.25, 1.5), (0.1, 0.3)])
@pytest.mark.parametrize("window", [(1, 3), (2, 2), (2, 3), (2, 5), (3, 4), (7, 2)])
def test_every_sum_of_a_window(window, before, after):
    count, net = window[0] * window[1], Quantized(21)
    sums = np.arange(-128 * count, 127 * count + 1)
    x = net.input(with_sums(sums, count).reshape(1, -1, *window))
    net.AveragePool(net.DequantizeLinear(x, f32(before), i8(-7)), kernel_shape=window)
    real = (sums + 7 * count).astype(object) * exact(before) / count
    assert_rounded(net, real.reshape(1, -1, 1, 1), after)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("counted", [0, 1])
def test_padded_windows(counted, target):
    net, window = Quantized(21), {"kernel_shape": [3, 4], "pads": [1, 2, 1, 1]}
    net.AveragePool(net.real(1, 16, 6, 7), **window, count_include_pad=counted)
    x = net.feeds["x0"].astype(np.int64) + 7
    counts = 12 if counted else pool(np.sum, np.ones_like(x), 0, window).astype(object)
    real = pool(np.sum, x, 0, window).astype(object) * exact(0.05) / counts
    assert_rounded(net, real, 0.05, target=target)


@pytest.mark.parametrize(
    ("count", "dtype"), [(6, i8), (12_544, i8), (12_545, i8), (30_000, np.int16)]
)
def test_means_at_and_beside_halves(count, dtype):
    steps = np.linspace(np.iinfo(dtype).min, np.iinfo(dtype).max - 1, 24).astype(np.int64)
    sums, net = np.add.outer(steps * count + count // 2, [-1, 0, 1]).ravel(), Quantized(21)
    net.ReduceMean(
        net.DequantizeLinear(net.input(with_sums(sums, count, dtype)), f32(0.05)), i64(1)
    )
    assert_rounded(net, sums[:, None].astype(object) * exact(0.05) / count, 0.05, 0, dtype)


@pytest.mark.parametrize("after", [0.75, 1.5, 2.5, 3.5])
def test_a_change_of_scale(after):
    net = Quantized(21)
    net.DequantizeLinear(net.input(BYTES), f32(0.125))
    assert_rounded(net, BYTES.astype(object) * exact(0.125), after)


@pytest.mark.parametrize("scales", [(0.25, 0.125, 0.75), (0.1, 0.25, 1.5)])
def test_every_pair_of_an_add(scales):
    net, pair = Quantized(21), (BYTES[:, None], BYTES)
    net.Add(
        *(net.DequantizeLinear(net.input(x), f32(s)) for x, s in zip(pair, scales, strict=False))
    )
    real = sum(x.astype(object) * exact(s) for x, s in zip(pair, scales, strict=False))
    assert_rounded(net, real, scales[2])


@pytest.mark.parametrize("target", TARGETS)
def test_a_product_with_a_bias(target):
    net, w, bias = Quantized(21), integers(8, 12) // 16, f32(integers(12)) / 8
    net.Gemm(net.real(99, 8, scale=0.25), net.DequantizeLinear(w, f32(0.5)), bias)
    sums = (net.feeds["x0"].astype(np.int64) + 7) @ w + np.int64(bias * 8)
    assert_rounded(net, sums.astype(object) * Fraction(1, 8), 3, target=target)


def test_a_pool_with_no_halves_stays_on_one_instruction():
    net = Quantized()
    net.q(net.GlobalAveragePool(net.real(1, 8, 7, 7)), 0.05)
    assert "mul_high" in primitives(net.model())
