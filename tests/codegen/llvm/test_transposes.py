"""A transpose is made of shuffles where it has whole squares, and is right everywhere."""

import numpy as np
import pytest

from tests.models import TARGETS, Net, normal


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.uint8])
@pytest.mark.parametrize(("shape", "order"), [((67, 64), [1, 0]), ((3, 37, 2, 70), [3, 2, 0, 1])])
def test_squares_are_shuffled(target, dtype, shape, order):
    net, texts = Net(), []
    net.Transpose(net.input(np.abs(normal(*shape) * 50).astype(dtype)), perm=order)
    net.check(
        target=target,
        threads=2,
        tolerance=0,
        dump=lambda kind, _, text: kind == "tir" and texts.append(text()),
    )
    if dtype is np.float32:
        assert "zip_low" in texts[-1]
