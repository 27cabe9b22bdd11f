"""A large output whose rows vary is written in its place, and not a byte past those of the run."""

import numpy as np
import pytest

import mlfc
from mlfc.runtime.loading import executor_for
from tests.backends import fenced
from tests.models import TARGETS, Net, assert_same, i64, normal, reference

MOST, DEPTH, WIDTH = 150, 32, 2001


def four_bits(net, x):
    weights = np.random.default_rng(0).integers(0, 256, (WIDTH, 1, 16), np.uint8)
    sizes = {"K": DEPTH, "N": WIDTH, "bits": 4, "block_size": 32}
    return net.MatMulNBits(x, weights, normal(WIDTH, 1), **sizes, domain="com.microsoft")


def dense(net, x):
    return net.MatMul(x, normal(DEPTH, WIDTH))


DIRECT = {
    "four bits": four_bits,
    "dense": lambda net, x: net.Relu(dense(net, x)),
    "tile": lambda net, x: net.Neg(net.Tile(x, i64(1, 1, 63))),
}
OTHERS = {
    "softmax": lambda net, x: net.Softmax(dense(net, x)),
    "transposed": lambda net, x: net.Transpose(dense(net, x), perm=[0, 2, 1]),
    "later rows": lambda net, x: net.Slice(dense(net, x), i64(1), i64(MOST), i64(1)),
    "earlier rows": lambda net, x: net.Slice(dense(net, x), i64(0), i64(-1), i64(1)),
}


@pytest.mark.parametrize(
    ("case", "target"),
    [*((x, "llvm") for x in DIRECT | OTHERS), ("four bits", TARGETS[-1]), ("four bits", "c")],
)
def test_only_the_rows_of_the_run_are_written(case, target):
    net = Net()
    (DIRECT | OTHERS)[case](net, net.input(normal(1, 1, DEPTH), "x", (1, "rows", DEPTH)))
    model = net.model()
    model.opset_import.add(domain="com.microsoft", version=1)
    module = mlfc.build(model, target=target, dims={"rows": range(1, MOST + 1)}, threads=2).module
    (output,), executor = module.outputs, executor_for(module, 2)
    assert case not in DIRECT or module.workspace_bytes < output.nbytes / 4
    for rows in 1, 2, 7, 33, MOST:
        x = normal(1, rows, DEPTH)
        expected = reference(model, {"x": x})
        result = fenced(np.full_like(expected[output.name], np.nan), at_end=True)
        arrays = x, i64(rows), result, *[i64(0)] * bool(module.output_sizes)
        assert executor.run([array.ctypes.data for array in arrays]) == 0
        assert_same({output.name: result}, expected)
