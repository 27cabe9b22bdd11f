"""Models with more inputs and outputs than ctypes passes arguments."""

import pytest

from tests.models import Net, assert_same, normal, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "c"},
        {"interface": "packed"},
        {"io_in_workspace": True},
        {"executor": "graph"},
    ],
    ids=["aot", "c", "packed", "io_in_workspace", "graph"],
)
def test_each_port_gets_its_own_array(options):
    net = Net()
    inputs = [net.input(normal(2, seed=n)) for n in range(1030)]
    negated = {net.Neg(name): name for name in (*inputs[:7], *inputs[-7:], *inputs[7:-7:50])}
    expected = {output: -net.feeds[name] for output, name in negated.items()}
    assert_same(run(net.model(*negated), net.feeds, **options), expected, tolerance=0)
