"""Recurrent layers large enough for a CPU to tile them, and to share them among threads."""

import numpy as np
import pytest

import mlfc
from tests.models import TARGETS, Net, assert_same, normal, reference

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEPTH = 5


def feeds_for(steps, batch, size, ragged):
    feeds = {"x": normal(steps, batch, DEPTH), "h": normal(1, batch, size)}
    lengths = np.random.default_rng(batch).integers(0, steps + 1, batch, np.int32)
    return feeds | ({"lengths": lengths} if ragged else {})


def layer(op, size, feeds, **options):
    net, columns = Net(), GATES[op] * size
    shapes = {"x": ["steps", "batch", DEPTH], "h": [1, "batch", size], "lengths": ["batch"]}
    names = {name: net.input(value, name, shapes[name]) for name, value in feeds.items()}
    weights = (
        normal(1, columns, DEPTH),
        normal(1, columns, size) / size**0.5,
        normal(1, 2 * columns),
    )
    options |= {"hidden_size": size, "outputs": 2 + (op == "LSTM")}
    net.node(op, "x", *weights, names.get("lengths"), "h", **options)
    return net.model()


@pytest.mark.parametrize(
    ("op", "size", "batch", "ragged", "options"),
    [
        ("LSTM", 203, 1, False, {"direction": "reverse"}),
        ("GRU", 333, 23, True, {}),
        ("GRU", 20, 211, True, {"linear_before_reset": 1, "direction": "reverse"}),
        ("RNN", 400, 2, False, {}),
    ],
)
@pytest.mark.parametrize(("target", "threads"), list(zip(TARGETS, (2, 3), strict=False)))
def test_fixed_sizes(op, size, batch, ragged, options, target, threads):
    feeds = feeds_for(5, batch, size, ragged)
    model = layer(op, size, feeds, **options)
    library = mlfc.build(model, target=target, dims={"steps": 5, "batch": batch}, threads=threads)
    assert_same(mlfc.load(library, threads=2).run(feeds), reference(model, feeds))


@pytest.mark.parametrize(("size", "ragged"), [(24, False), (190, True)])
def test_open_sizes(size, ragged):
    model = layer("LSTM", size, feeds_for(1, 1, size, ragged), direction="reverse")
    dims = {"steps": range(1, 7), "batch": range(1, 201)}
    loaded = mlfc.load(mlfc.build(model, dims=dims, threads=2), threads=2)
    for steps, batch in [(6, 200), (1, 97), *((3, n) for n in range(1, 14))]:
        feeds = feeds_for(steps, batch, size, ragged)
        assert_same(loaded.run(feeds), reference(model, feeds))
