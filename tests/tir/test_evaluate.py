"""The evaluator's own paths. `test_random_schedules` checks it on whole kernels."""

import random

import numpy as np
import pytest

from mlfc.tir import evaluate
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import Buffer, Var
from mlfc.tir.stage import Axis, Reduce, make_map
from tests.sampling import seeds
from tests.tir.random_kernels import random_kernel


@pytest.mark.parametrize("seed", seeds(20, 500))
def test_large_reductions_go_in_halves(seed, monkeypatch):
    monkeypatch.setattr(evaluate, "_MAX_POINTS", 16)
    kernel, arrays = random_kernel(random.Random(seed))
    for stage in kernel.stages:
        results = evaluate.evaluate_stage(stage, arrays)
        for output, result in zip(stage.outputs, results, strict=True):
            np.testing.assert_array_equal(result, arrays[output], strict=True)


def test_an_affine_load_is_a_view():
    x, i, j = Buffer("x", (3, 4), FLOAT32), Axis("i", 4), Axis("j", 3)
    data = np.arange(12, dtype=np.float32).reshape(3, 4)
    (result,) = evaluate.evaluate_stage(make_map("y", (i, j), x[2 - j, i]), {x: data})
    assert np.shares_memory(result, data)
    np.testing.assert_array_equal(result, data[::-1].T)


@pytest.mark.parametrize(("reducer", "identity"), [("add", 0), ("mul", 1), ("max", -np.inf)])
def test_an_empty_reduction_gives_its_identity(reducer, identity):
    x, i, k = Buffer("x", (2, 0), FLOAT32), Axis("i", 2), Axis("k", 0)
    stage = Reduce((Buffer("y", (2,), FLOAT32),), (i,), (x[i, k],), (k,), reducer)
    (result,) = evaluate.evaluate_stage(stage, {x: np.zeros((2, 0), np.float32)})
    assert result.tolist() == [identity] * 2


def test_variables_take_the_given_values():
    n = Var("n")
    assert evaluate.evaluate((n * 3 + 1) // 2, {n: np.array([-2, 5])}).tolist() == [-3, 8]
