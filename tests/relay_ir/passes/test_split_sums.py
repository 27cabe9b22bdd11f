"""Long sums keep the precision of float32."""

import numpy as np
import pytest

from tests.models import Net, normal, run


@pytest.mark.parametrize("target", ["llvm", "c"])
@pytest.mark.parametrize(("shape", "axes"), [((701, 997, 3), (0, 1)), ((2, 1_000_003), (1,))])
def test_a_mean_of_a_million(target, shape, axes):
    net, x = Net(), normal(*shape) / 100 + 3.3
    net.ReduceMean(net.input(x), axes=axes, keepdims=0)
    (actual,) = run(net.model(), net.feeds, target=target, threads=2).values()
    np.testing.assert_allclose(actual, x.mean(axes, np.float64), rtol=2e-5)
