"""A digest tells apart whatever compiles differently, and survives a trip to another process."""

import numpy as np
import pytest

from mlfc.tir.digest import digest
from mlfc.tir.dtype import FLOAT32, FLOAT64
from mlfc.tir.expr import Buffer, Var, const
from mlfc.tir.pickling import dumps, loads
from mlfc.tir.stage import Axis, AxisRole
from mlfc.tir.stmt import SLOT
from tests.models import kernels_of
from tests.random_models import random_model
from tests.sampling import seeds


def test_what_the_text_would_confuse_differs():
    nans = np.uint32([0x7FC00000, 0x7FC00001, 0xFFC00000]).view(np.float32)
    x, twin = (Buffer("x", (4,), FLOAT32) for _ in range(2))
    i, j = Var("i"), Var("i")
    values = [
        *(const(value, FLOAT32) for value in (*nans, 0.0, -0.0)),
        *(const(0.0, FLOAT64), const(0), Axis("row", 4), Axis("row", 4, AxisRole.ROW)),
        *(x[i] + x[i], x[i] + twin[i], x[i] + x[j], x[j] + x[i]),
    ]
    assert len(set(map(digest, values))) == len(values)
    assert digest(x[i] + x[j]) == digest(twin[i] + twin[j])


@pytest.mark.parametrize("seed", seeds(5, 100))
def test_a_kernel_keeps_its_digest_through_a_pickle(seed):
    kernels = [call.kernel for call in kernels_of(random_model(seed)[0], for_speed=True).calls]
    assert list(map(digest, loads(dumps(loads(dumps(kernels)))))) == list(map(digest, kernels))


def test_variables_keep_their_order_and_precede_later_ones():
    first, second = Var("first"), Var("second")
    slot, second, first = loads(dumps([SLOT, second, first]))
    later = Var("later")
    assert slot is SLOT and (later + second + first + slot).args == (slot, first, second, later)
