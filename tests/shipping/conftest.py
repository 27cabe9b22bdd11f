import pytest

import mlfc
from tests.models import Net, normal


@pytest.fixture(scope="session")
def dense():
    net = Net()
    net.Relu(net.Add(net.MatMul(net.input(normal(4, 40), "x"), normal(40, 48)), normal(48)))
    return net


@pytest.fixture(scope="session")
def dense_library(dense):
    return mlfc.build(dense.model(), threads=2)


@pytest.fixture(scope="session")
def open_sizes():
    """Rows that the caller chooses, and a count that the run finds."""
    net = Net()
    rows = net.Tanh(net.MatMul(net.input(normal(3, 8), "x", ["n", 8]), normal(8, 5)))
    model = net.model(rows, net.NonZero(net.Relu(rows)))
    return model, mlfc.build(model, dims={"n": range(1, 10)}, threads=1)
