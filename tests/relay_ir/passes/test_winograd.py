"""Winograd's method gives a convolution's result, and is used only where it applies."""

import random
from itertools import product

import numpy as np
import pytest

import mlfc
from mlfc.relay_ir.passes import winograd
from mlfc.tir.analysis.blocks import blocks_of
from tests.models import TARGETS, Net, convolved, kernels_of, normal, run
from tests.sampling import seeds


def transforms(net, target="llvm -mcpu=haswell"):
    graph = kernels_of(net.model(), target, for_speed=True)
    return sum(bool(blocks_of(call.kernel.stages[-1])) for call in graph.calls)


def image(net, batch, channels, height, width):
    return net.Transpose(net.input(normal(batch, height, width, channels)), perm=[0, 3, 1, 2])


@pytest.mark.parametrize("seed", seeds(6, 120))
def test_every_tile_size_at_awkward_shapes(monkeypatch, seed):
    choose, net = random.Random(seed), Net()
    monkeypatch.setattr(winograd, "best_size", lambda *_: (2, 4, 6, 3)[seed % 4])
    channels = choose.choice([2, 5, 16, 19])
    x = image(net, choose.choice([1, 2]), channels, choose.randint(4, 15), choose.randint(4, 15))
    pads = [choose.randint(0, 2) for _ in range(4)]
    y = net.Relu(net.Conv(x, normal(17, channels, 3, 3), normal(17), pads=pads))
    z = net.Conv(y, normal(17, 17, 3, 3) / 10, pads=[1] * 4)
    net.Add(z, choose.choice([y, net.Conv(y, normal(17, 17, 1, 1))]))
    assert transforms(net) == 4
    net.check(target=choose.choice(TARGETS), threads=1 + seed % 2)


@pytest.mark.parametrize(
    ("attributes", "target", "expected"),
    [
        ({}, "llvm -mcpu=haswell", 2),
        ({}, "c", 0),
        ({"strides": [2, 1]}, "llvm -mcpu=haswell", 0),
        ({"dilations": [1, 2]}, "llvm -mcpu=haswell", 0),
        ({"group": 2}, "llvm -mcpu=haswell", 0),
    ],
)
def test_where_it_applies(attributes, target, expected):
    net = Net()
    weights = normal(64, 64 // attributes.get("group", 1), 3, 3)
    net.Conv(image(net, 1, 64, 28, 28), weights, pads=[1] * 4, **attributes)
    assert transforms(net, target) == expected


@pytest.mark.parametrize("size", [2, 3, 4, 6])
def test_the_blocks_survive_fusion(monkeypatch, size):
    monkeypatch.setattr(winograd, "best_size", lambda *_: size)
    net = Net()
    net.Relu(net.Conv(image(net, 2, 16, 13, 14), normal(16, 16, 3, 3), normal(16)))
    calls = kernels_of(net.model(), "llvm -mcpu=haswell", for_speed=True).calls
    found = filter(None, (blocks_of(call.kernel.stages[-1]) for call in calls))
    assert [list(x.sides.values()) for x in found] == [[size + 2] * 2, [size] * 2]


def assert_right_everywhere(actual, x, weights, bias=0):
    """Each result is judged by the size of its own terms, and not by the largest in the image."""
    expected, terms = convolved(x, weights) + bias, convolved(np.abs(x), np.abs(weights))
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    errors = np.abs(actual[finite] - expected[finite])
    assert (errors <= 2e-5 * terms[finite] + 1e-7 * np.max(np.abs(bias))).all()


OUTLIERS = [20, 1e3, 1e6, -3.4e38, np.nan, np.inf, -np.inf]


@pytest.mark.parametrize("size", [2, 3, 4, 6])
@pytest.mark.parametrize("seed", seeds(2, 20))
def test_an_outlier_spoils_only_the_windows_that_hold_it(monkeypatch, size, seed):
    monkeypatch.setattr(winograd, "best_size", lambda *_: size)
    rng, net = np.random.default_rng([size, seed]), Net()
    channels, filters = [(64, 64), (37, 21)][seed % 2]
    weights, bias = normal(filters, channels, 3, 3) / 24, normal(filters) * (seed % 2)
    x = 1 + normal(1 + seed % 2, channels, *rng.integers(7, 20, 2)) / 10
    y = net.Conv(net.input(x, "x"), weights, *[bias] * (seed % 2), pads=[1] * 4)
    assert transforms(net) == 2
    target, threads = TARGETS[seed % len(TARGETS)], 1 + seed % 2
    model = mlfc.load(mlfc.build(net.model(), target=target, threads=threads), threads=threads)
    for value, scale in product(OUTLIERS, [1, 1e-9]):
        spoiled = x * np.float32(scale)
        for _ in range(3):
            spoiled[tuple(rng.integers(x.shape))] = value * scale
        assert_right_everywhere(model.run({"x": spoiled})[y], spoiled, weights, bias[:, None, None])
    for value in (0, -9999, np.nan):
        masked = x.copy()
        masked[:, :, 2:7, :5] = value
        assert_right_everywhere(model.run({"x": masked})[y], masked, weights, bias[:, None, None])


def test_a_large_channel_with_small_weights_hides_no_outlier():
    net, x, weights = Net(), 1 + normal(1, 64, 28, 28) / 10, normal(64, 64, 3, 3) / 24
    x[:, 0], weights[:, 0], x[0, 5, 9, 9] = 1e6, weights[:, 0] / 1e6, 1e6
    y = net.Conv(net.input(x), weights, pads=[1] * 4)
    assert transforms(net) == 2
    assert_right_everywhere(run(net.model(), net.feeds)[y], x, weights)


@pytest.mark.parametrize(("blind", "kept"), [(np.s_[1:, 0], 2), (np.s_[:32, :32], 2), (None, 0)])
def test_a_channel_that_is_large_for_some_filters_hides_no_outlier_from_the_others(blind, kept):
    net, x, weights = Net(), 1 + normal(1, 64, 28, 28) / 10, normal(64, 64, 3, 3) / 24
    if blind:
        weights[blind] = 0
    else:
        weights[:32, :32] = weights[32:, 32:] = 0
    x[:, 0], x[0, 40, 9, 9] = 1e6, 1e6
    y = net.Conv(net.input(x), weights, pads=[1] * 4)
    assert transforms(net) == kept
    assert_right_everywhere(run(net.model(), net.feeds)[y], x, weights)


@pytest.mark.parametrize("value", [1e6, np.inf, np.nan])
def test_an_outlier_among_the_weights_does_not_reach_past_the_padding(value):
    net, x, weights = Net(), 1 + normal(1, 64, 28, 28) / 10, normal(64, 64, 3, 3) / 24
    weights[3, 5, 0, 0] = value
    y = net.Conv(net.input(x), weights, pads=[1] * 4)
    assert_right_everywhere(run(net.model(), net.feeds)[y], x, weights)
