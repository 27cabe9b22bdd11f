"""A pruned matrix gives the dense result, from fewer weights."""

import numpy as np
import pytest

import mlfc
from tests.models import TARGETS, Net, assert_same, normal, reference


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


@pytest.mark.parametrize("target", [*TARGETS[:2], "c"])
@pytest.mark.parametrize(
    ("rows", "block"), [(1, (1, 16)), (3, (4, 4)), (19, (16, 16)), (64, (1, 1))]
)
def test_a_skipped_zero_still_makes_a_nan_of_data_that_is_not_finite(target, rows, block):
    net = layer(rows, block, 0.04, shape=(384, 192))
    library = mlfc.build(net.model(), target=target, threads=2)
    assert library.module.constants_bytes < 0.6 * 384 * 192 * 4
    model, (weights, bias) = mlfc.load(library), net.weights.values()
    both = np.flatnonzero(weights[:, np.count_nonzero(weights, axis=0).argmax()])[:2]
    for places, values in [(7, np.nan), (both[0], -np.inf), (both, np.inf), (0, 1e30), (0, 1)]:
        x = net.feeds["x0"].copy()
        x[-1, places] = values
        with np.errstate(all="ignore"):
            expected = np.maximum((x[:, :, None] * weights).sum(axis=1) + bias, 0)
        np.testing.assert_allclose(*model.run({"x0": x}).values(), expected, 1e-4, 1e-4)


def test_rows_beyond_a_size_that_varies_make_no_nan():
    net = layer(40, (16, 16), 0.1)
    model = net.model()
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    loaded, x = mlfc.load(mlfc.build(model, dims={"rows": range(1, 41)})), net.feeds["x0"]
    x[30, 5] = np.nan
    for rows in (40, 30):
        assert_same(loaded.run({"x0": x[:rows]}), reference(model, {"x0": x[:rows]}))
