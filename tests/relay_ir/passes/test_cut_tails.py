import math

import numpy as np
import pytest

import mlfc
from tests.models import Net


def _sigmoid(x):
    return 1 / (1 + math.exp(min(-x, 700)))


GATES = {
    "gelu": (lambda n, x: n.Gelu(x), lambda x: x / 2 * math.erfc(-x / math.sqrt(2))),
    "gelu by tanh": (
        lambda n, x: n.Gelu(x, approximate="tanh"),
        lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
    "silu": (lambda n, x: n.Mul(x, n.Sigmoid(x)), lambda x: x * _sigmoid(x)),
}


@pytest.mark.parametrize("gate", GATES)
def test_a_tail_is_precise_until_it_ends_far_above_the_subnormals(gate):
    (write, exact), net = GATES[gate], Net(opset=20)
    x = np.float32([*np.linspace(-120, 20, 5601), -1e30, 1e10, np.inf, np.nan])
    write(net, net.input(x))
    (y,) = mlfc.load(mlfc.build(net.model())).run(net.feeds).values()
    np.testing.assert_allclose(y, [exact(float(n)) for n in x], rtol=5e-5, atol=1e-24)
    assert np.abs(y[x < -1][y[x < -1] != 0]).min() > 1e-29
