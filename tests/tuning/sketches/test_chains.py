"""Kernels that run as a chain give the results that they give one after another."""

import math

import numpy as np
import pytest

import mlfc
from mlfc.relay_ir.fusion import chain
from mlfc.tir.analysis import chains
from mlfc.tune import extract_tasks
from tests.models import TARGETS, Net, assert_same, check, convolved, normal, reference, run
from tests.random_models import random_model
from tests.sampling import seeds


def attention(net, heads=3, tokens=41, width=20, declared=None):
    """With a last step that a running softmax cannot take."""
    q, k, v = (net.input(normal(2, heads, tokens, width, seed=n), None, declared) for n in range(3))
    scores = net.Mul(net.MatMul(q, net.Transpose(k, perm=[0, 1, 3, 2])), np.float32(0.2))
    net.MatMul(net.Sqrt(net.Softmax(scores)), v)


def attention_to_itself(net):
    x = net.input(normal(37, 24) / 3)
    net.MatMul(net.Sqrt(net.Softmax(net.MatMul(x, net.Transpose(x)))), x)


def inverted_residual(net):
    x = net.input(normal(2, 8, 13, 19))
    y = net.Relu(net.Conv(x, normal(40, 8, 1, 1), normal(40)))
    y = net.Relu(net.Conv(y, normal(40, 1, 3, 3), group=40, pads=[1] * 4))
    net.Add(net.Conv(y, normal(8, 40, 1, 1)), x)


def pooled_convolution(net):
    y = net.Relu(net.Conv(net.input(normal(1, 3, 23, 18)), normal(20, 3, 5, 5), pads=[2] * 4))
    net.MaxPool(y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)


def winograd(net):
    y = net.Relu(net.Conv(net.input(normal(1, 64, 27, 22)), normal(64, 64, 3, 3), pads=[1] * 4))
    net.Transpose(y, perm=[0, 2, 3, 1])


def normalized_layer(net):
    y = net.LayerNormalization(net.input(normal(3, 29, 40)), normal(40))
    net.MatMul(net.Tanh(net.MatMul(y, normal(40, 70) / 6)), normal(70, 9))


NETWORKS = [
    attention,
    attention_to_itself,
    inverted_residual,
    pooled_convolution,
    winograd,
    normalized_layer,
]


@pytest.fixture
def options(monkeypatch, seed, any_candidate):
    """Makes every chain that can be made, however small."""
    monkeypatch.setattr(chains, "_MIN_TILE_ROWS", 2)
    monkeypatch.setattr(chain, "_MIN_IMAGE_BYTES", 0)
    monkeypatch.setattr(chain, "typical_bytes", lambda _: math.inf)
    monkeypatch.setattr(chain, "passing_cycles", lambda links: 1e12 * len(links) ** 2)
    return {"target": TARGETS[seed % len(TARGETS)], "threads": 1 + seed % 3}


def has_chain(model, **options):
    return any(task.kernel.links for task in extract_tasks(model, **options))


@pytest.mark.parametrize("seed", seeds(2, 40))
@pytest.mark.parametrize("network", NETWORKS)
def test_any_candidate(network, options):
    net = Net()
    network(net)
    assert has_chain(net.model(), target=options["target"])
    net.check(**options)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_winograd_keeps_outliers_within_their_windows(options):
    net = Net()
    winograd(net)
    x, (weights,) = net.feeds["x0"], net.weights.values()
    x[0, 3, 5, 6], x[0, 9, 26, 21], x[0, 0, 15, 0] = 1e6, np.nan, -1e30
    assert has_chain(net.model(), target=options["target"])
    (y,) = run(net.model(), net.feeds, **options).values()
    expected = np.maximum(convolved(x, weights), 0).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(y, expected, 1e-4, 2e-3)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_attention_over_a_length_that_varies(options):
    net, dims = Net(), {"batch": range(1, 4), "tokens": range(1, 71)}
    attention(net, declared=["batch", 3, "tokens", 20])
    assert has_chain(net.model(), dims=dims)
    model = mlfc.load(mlfc.build(net.model(), dims=dims, **options), threads=options["threads"])
    for batch, tokens in [(3, 70), (1, 1), (2, 17), (1, 64)]:
        feeds = {x: normal(batch, 3, tokens, 20, seed=n) for n, x in enumerate(net.feeds)}
        assert_same(model.run(feeds), reference(net.model(), feeds))


@pytest.mark.parametrize("seed", [20_000 + seed for seed in seeds(10, 400)])
def test_chains_in_a_random_graph(seed, options):
    check(*random_model(seed), **options)


def test_long_attention_stores_no_matrix_of_scores():
    net = Net()
    attention(net, heads=1, tokens=1024, width=16)
    net.check()
    assert mlfc.build(net.model(), threads=1).module.workspace_bytes < 1024 * 1024 * 4 / 2
