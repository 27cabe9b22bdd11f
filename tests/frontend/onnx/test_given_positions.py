"""Slices, splits and counts whose positions are inputs of the model."""

import itertools

import numpy as np
import pytest

import mlfc
import mlfc.backend
from tests.frontend.onnx.open_sizes import parsed, serves
from tests.models import i64, normal

TARGETS = pytest.mark.parametrize("target", ["llvm", "c"])
PLACES = (-(2**63), -9, -5, -2, 0, 1, 4, 5, 2**32 + 1, 2**63 - 1)


@TARGETS
@pytest.mark.parametrize("step", [1, 3, -2])
def test_starts_and_ends(step, target):
    text = "(float[2, n] x, int64[1] a, int64[1] b) => (y) { y = Slice(x, a, b, v1, step) }"
    # Going backward, onnxruntime takes the greatest integer for an end before the first element.
    pairs = [(a, b) for a, b in itertools.product(PLACES, PLACES) if step > 0 or b < 2**63 - 1]
    runs = [[normal(2, n), i64(a), i64(b)] for n in (0, 5) for a, b in pairs[n::3]]
    serves(parsed(text, step=i64(step)), runs, dims={"n": range(6)}, target=target)


@TARGETS
def test_steps(target):
    text = (
        "(float[7, 2] x, int64[1] a, int64[1] b, int64[1] c) => (y) { y = Slice(x, a, b, v0, c) }"
    )
    triples = itertools.product((0, 2, -1), (-99, 1, 99), (1, 2, -1, -3, 2**40))
    model = serves(parsed(text), [[normal(7, 2), *map(i64, x)] for x in triples], target=target)
    with pytest.raises(mlfc.InputError, match="a step is zero"):
        model.run({"x": normal(7, 2), "a": i64(0), "b": i64(3), "c": i64(0)})


def test_a_crop_of_two_axes_feeds_later_nodes():
    text = """(float[1, 2, 8, 9] x, int32[2] a, int32[2] b) => (y) { crop = Slice(x, a, b, sides)
        f = Conv<pads = [1, 1, 1, 1]>(crop, w)  y = GlobalAveragePool(f) }"""
    boxes = [([0, 0], [8, 9]), ([2, -4], [3, 2**31 - 1]), ([1, 1], [-1, 4])]
    runs = [[normal(1, 2, 8, 9), *np.int32(x)] for x in boxes]
    serves(parsed(text, sides=np.int32([2, 3]), w=normal(3, 2, 3, 3)), runs)


def test_an_axis_whose_positions_are_constants_stays_fixed():
    text = """(float[4, 6] x, int64[1] n) => (y) { ends = Concat<axis = 0>(end, n)
        y = Slice(x, starts, ends) }"""
    model = serves(parsed(text, starts=i64(1, 0)), [[normal(4, 6), i64(n)] for n in (0, 2, 9)])
    assert model.outputs[0].dims == (None, "y_1")


@TARGETS
def test_the_lengths_of_a_split(target):
    text = "(float[2, 6] x, int64[3] n) => (a, b, c) { a, b, c = Split<axis = 1>(x, n) }"
    runs = [[normal(2, 6), i64(*n)] for n in ((1, 2, 3), (6, 0, 0), (0, 1, 5))]
    model = serves(parsed(text), runs, target=target)
    for lengths in ((1, 2, 2), (6, 6, 6), (7, -1, 0)):
        with pytest.raises(mlfc.InputError, match="Split node"):
            model.run({"x": normal(2, 6), "n": i64(*lengths)})


def test_the_count_of_a_top_k():
    text = "(float[2, 6] x, int64[1] k) => (y, at) { y, at = TopK(x, k) }"
    model = serves(parsed(text), [[normal(2, 6), i64(k)] for k in (0, 1, 6)])
    with pytest.raises(mlfc.InputError, match="TopK node"):
        model.run({"x": normal(2, 6), "k": i64(7)})


def test_the_backend_compiles_positions_in_so_that_any_target_can_run():
    model = parsed("(float[6] x, int64[1] n) => (y) { y = Slice(x, v1, n) }")
    prepared = mlfc.backend.prepare(model, executor="graph")
    np.testing.assert_array_equal(prepared.run([normal(6), i64(4)])[0], normal(6)[1:4])
    assert prepared.specialised == ("n",)
