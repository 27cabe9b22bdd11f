"""A pruned matrix gives the dense result, from fewer weights."""

import numpy as np
import pytest

import mlfc
from tests.models import TARGETS, Net, normal


def layer(rows, block, density, *, transposed=False, shape=(96, 192)):
    keep = np.random.default_rng(0).random(np.array(shape) // block) < density
    keep[:, 0] = False
    weights = normal(*shape) * np.kron(keep, np.ones(block, np.float32))
    net = Net()
    x = net.input(normal(rows, shape[0]))
    net.Relu(net.Gemm(x, weights.T if transposed else weights, normal(192), transB=int(transposed)))
    return net


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [1, 3, 64, 77])
@pytest.mark.parametrize("block", [(4, 4), (16, 1), (8, 2)])
def test_narrow_blocks_are_left_out_too(target, rows, block):
    net = layer(rows, block, 0.05, shape=(384, 192))
    net.check(target=target, threads=2)
    assert mlfc.build(net.model(), target=target).module.constants_bytes < 0.6 * 384 * 192 * 4


@pytest.mark.parametrize("target", [*TARGETS, "c"])
@pytest.mark.parametrize(("rows", "block"), [(1, (1, 16)), (19, (16, 16)), (40, (4, 32))])
def test_zero_blocks_are_left_out(target, rows, block):
    net = layer(rows, block, 0.1, transposed=rows == 19)
    net.check(target=target, threads=2)
    assert mlfc.build(net.model(), target=target).module.constants_bytes < 0.6 * 96 * 192 * 4


def test_scattered_zeros_stay_in_a_dense_matrix():
    module = mlfc.build(layer(8, (1, 1), 0.5).model()).module
    assert module.constants_bytes >= 96 * 192 * 4
