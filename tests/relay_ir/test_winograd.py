"""Winograd's method gives a convolution's result, and is used only where it applies."""

import random

import pytest

from mlfc.frontend import import_model
from mlfc.relay_ir.passes import optimize, winograd
from mlfc.target import parse_target
from mlfc.tir.patterns import block_of
from tests.models import TARGETS, Net, normal
from tests.sampling import seeds


def transforms(net, target="llvm -mcpu=haswell"):
    graph = optimize(import_model(net.model()), machine=parse_target(target).machine)
    return sum(bool(block_of(call.kernel.stages[-1])) for call in graph.calls)


def image(net, batch, channels, height, width):
    return net.Transpose(net.input(normal(batch, height, width, channels)), perm=[0, 3, 1, 2])


@pytest.mark.parametrize("seed", seeds(6, 120))
def test_every_tile_size_at_awkward_shapes(monkeypatch, seed):
    choose, net = random.Random(seed), Net()
    monkeypatch.setattr(winograd, "_best_size", lambda *_: (2, 4, 6)[seed % 3])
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
