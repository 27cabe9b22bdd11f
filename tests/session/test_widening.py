"""The sizes that a session compiles for. A build's memory is a formula here, so none is made."""

import math
from dataclasses import replace

import numpy as np
import pytest

from mlfc.frontend.common.signature import Parameter
from mlfc.session.widening import BUDGET, exactly, widenings


def builds_for(shapes, element_bytes=4):
    built = []
    for shape in shapes:
        feeds = {"x": np.broadcast_to(0, shape)}
        if not any(x.takes(feeds) for x in built):
            choices = [exactly(feeds, {"x": Parameter(np.dtype(int), None, False)})]
            choices = list(widenings(built[-1], feeds)) if built else choices
            assert all(x.takes(feeds) for x in choices) and choices[-1].breadth == 1
            memory = element_bytes * math.prod(x[-1] for x in choices[0].shapes["x"])
            assert memory <= max(BUDGET, 4 * element_bytes * math.prod(shape))
            built.append(replace(choices[0], memory=memory))
    return built


def test_a_size_that_keeps_growing_needs_few_builds():
    built = builds_for((1, n) for n in range(1, 2000))
    assert [str(x) for x in built] == ["x:[1,1]", "x:[1,1:32]", "x:[1,1:256]", "x:[1,1:2048]"]
    assert built[-1].includes(built[0]) and not built[0].includes(built[-1])


@pytest.mark.parametrize("element_bytes", [4, 300, 20_000])
@pytest.mark.parametrize("seed", range(5))
def test_several_axes_stay_within_the_budget(seed, element_bytes):
    shapes = np.random.default_rng(seed).integers(1, [9, 1000, 1000], (200, 3)).tolist()
    assert len(builds_for(shapes, element_bytes)) <= (5 if element_bytes == 4 else 20)


def test_many_short_rows_and_one_long_row_get_a_build_each():
    built = builds_for([(500, 16), (300, 20), (1, 4000), (400, 9), (2, 3000)], 8000)
    assert len(built) == 3 and not built[2].includes(built[1])


def test_zero_is_in_no_range():
    built = builds_for([(2, 0), (2, 5), (3, 0), (4, 0), (3, 7)])
    assert [x.shapes["x"][1] for x in built] == [range(1), range(1, 33)] * 2
