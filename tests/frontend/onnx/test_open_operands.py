"""Operators whose operands must fit each other, where only a run can tell that they do."""

import numpy as np
import pytest

import mlfc
from tests.frontend.onnx.open_sizes import parsed, serves
from tests.models import i64, normal

CONSTANTS = {
    "w": normal(4, 4, 3, 3),
    "each": abs(normal(4)) + 1,
    "image": normal(2, 3, 5, 5),
    "grid_size": i64(1, 1, 3, 4),
    "sides": i64(3, 3),
    "block": i64(2, 2),
    "first": i64(0, 1),
    "step": np.int64(2),
    "window": normal(4),
    "scores": normal(1, 1, 4),
}
CASES = {
    "Conv<pads = [1, 1, 1, 1]>(x, w, each)": ((1, 4, 3, 5), (1, 3, 3, 5)),
    "ConvTranspose(x, w, each)": ((1, 4, 3, 5), (1, 5, 3, 5)),
    "BatchNormalization(x, each, each, each, each)": ((2, 4, 3), (2, 1, 3)),
    "InstanceNormalization(x, each, each)": ((2, 4, 3), (2, 5, 3)),
    "GroupNormalization<num_groups = 2>(x, each, each)": ((2, 4, 3), (2, 5, 3)),
    "QuantizeLinear(x, each)": ((2, 4), (2, 1)),
    "SpaceToDepth<blocksize = 2>(x)": ((1, 2, 4, 6), (1, 2, 5, 6)),
    "DepthToSpace<blocksize = 2>(x)": ((1, 4, 2, 3), (1, 6, 2, 3)),
    "Col2Im(x, sides, block)": ((1, 4, 4), (1, 5, 4)),
    "GridSample(image, x)": ((2, 3, 4, 2), (2, 3, 4, 3)),
    "AffineGrid(x, grid_size)": ((1, 2, 3), (1, 3, 3)),
    "RoiAlign(image, x, first)": ((2, 4), (2, 5)),
    "NonMaxSuppression(x, scores, v3)": ((1, 4, 4), (1, 4, 5)),
}


def unary(node, rank):
    text = f"(float[{', '.join('?' * rank)}] x) => (y) {{ y = {node} }}"
    return parsed(text, 21, **{k: v for k, v in CONSTANTS.items() if k in node})


@pytest.mark.parametrize("node", CASES)
def test_a_run_checks_a_size_that_the_operator_fixes(node):
    good, bad = CASES[node]
    shapes = {"x": [range(1, 7)] * len(good)}
    model = serves(unary(node, len(good)), [[normal(*good)]], shapes=shapes)
    with pytest.raises(mlfc.InputError, match="node 'y'"):
        model.run({"x": normal(*bad)})


def test_a_signal_may_be_too_short_for_a_frame_in_some_runs():
    model = unary("STFT(x, step, window)", 3)
    loaded = serves(model, [[normal(1, n, 1)] for n in (4, 11)], shapes={"x": (1, range(12), 1)})
    with pytest.raises(mlfc.InputError, match="do not fit"):
        loaded.run({"x": normal(1, 3, 1)})


@pytest.mark.parametrize(
    ("node", "rank"), [("Conv<kernel_shape = [3, 3]>(image, x)", 4), ("DFT(x)", 3)]
)
def test_a_size_that_may_not_vary_is_no_fault_of_the_model(node, rank):
    with pytest.raises(mlfc.UnsupportedError, match="needs a fixed size"):
        mlfc.build(unary(node, rank), shapes={"x": [range(1, 5)] * rank})


def test_a_size_that_is_computed_to_be_negative_fails_the_run():
    text = "(float[n] x) => (y) { s = Shape(x)  less = Sub(s, v3)  y = ConstantOfShape(less) }"
    model = serves(parsed(text), [[normal(3)], [normal(5)]], dims={"n": range(1, 6)})
    with pytest.raises(mlfc.InputError, match="below 0"):
        model.run({"x": normal(2)})
