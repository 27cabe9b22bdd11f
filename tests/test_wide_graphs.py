"""Wide graphs give right results, for work that grows about as their width does."""

import cProfile
import pstats

import numpy as np
import pytest

import mlfc
from tests.codegen.memory.test_fitting import build, compare, least_ram, run_in_place
from tests.models import Net, assert_same, i64, normal, reference

pytestmark = pytest.mark.slow


def shape(n, axis):
    return (8, 1 + n % 3) if axis else (1 + n % 3, 8)


def products(net, count, axis):
    x, weights = net.input(normal(8, 8)), (normal(*shape(n, axis), seed=n) for n in range(count))
    return [net.MatMul(x, w) if axis else net.MatMul(w, x) for w in weights]


def joined_inputs(net, count):
    return [net.Concat(*(net.input(normal(*shape(n, 1), seed=n)) for n in range(count)), axis=1)]


def joined_products(net, count):
    return [net.Concat(*products(net, count, 1), axis=1)]


def stacked_products(net, count):
    return [net.Relu(net.Concat(*products(net, count, 0), axis=0))]


def many_outputs(net, count):
    sizes = 1 + np.arange(count) % 3
    return net.Split(net.Softmax(net.input(normal(sizes.sum(), 8))), sizes, outputs=count)


def calls_made(action):
    """Of Python's functions, which unlike time is the same on every machine."""
    with cProfile.Profile() as profile:
        action()
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("graph", "count", "options"),
    [
        (joined_inputs, 100, {"target": "c"}),
        (joined_products, 40, {"target": "llvm", "io_in_workspace": False}),
        (stacked_products, 40, {"target": "c"}),
        (many_outputs, 60, {"target": "llvm"}),
    ],
)
def test_thrice_the_width_takes_about_thrice_the_work(graph, count, options):
    def work(count):
        net, built = Net(), []
        model = net.model(*graph(net, count))
        calls = calls_made(lambda: built.append(build(model, **options)))
        assert_same(run_in_place(*built, net.feeds), reference(model, net.feeds))
        return calls

    work(2)  # The first build imports modules.
    assert work(3 * count) < min(3.6 * work(count), 6_000_000)


@pytest.mark.parametrize("io_in_workspace", [False, True])
def test_wide_plans_reuse_memory_and_change_no_bit(io_in_workspace):
    """Two rounds of branches, which are all alive together, since each is read twice."""
    net = Net()
    x = net.input(normal(4, 16))
    for turn in range(2):
        parts = [net.MatMul(x, normal(16, 16, seed=100 * turn + n) / 16) for n in range(30)]
        top = net.Softmax(net.Max(*parts))
        x = net.Sum(*(net.Mul(part, top) for part in parts))
    plain, default, least = compare(
        net.model(), net.feeds, target="c", io_in_workspace=io_in_workspace
    )
    assert least <= default <= plain and default < 36 * 256


def test_the_search_under_a_limit_is_bounded():
    net = Net()
    model = net.model(*joined_products(net, 60))
    assert calls_made(lambda: least_ram(model, target="c")) < 12_000_000


@pytest.mark.parametrize(
    ("target", "axis", "change"),
    [
        ("llvm", 0, lambda net, x: x),
        ("c", 1, lambda net, x: x),
        ("llvm", 0, lambda net, x: net.Slice(x, i64(0), i64(3))),
    ],
    ids=["outer", "inner", "sliced"],
)
def test_a_sum_of_many_run_time_sizes(target, axis, change):
    net, names, built = Net(), [f"n{n}" for n in range(16)], []
    inputs = [net.input(normal(1, 1), x, [2, x] if axis else [x, 2]) for x in names]
    model = net.model(net.Concat(*(change(net, x) for x in inputs), axis=axis))
    dims = {x: range(n % 2, 5 + n % 3) for n, x in enumerate(names)}
    assert calls_made(lambda: built.append(mlfc.build(model, target=target, dims=dims))) < 8_000_000
    loaded = mlfc.load(*built)
    for choose in min, max, np.random.default_rng(0).choice:
        shapes = ((2, n) if axis else (n, 2) for n in map(choose, dims.values()))
        feeds = {x: normal(*y, seed=n) for n, (x, y) in enumerate(zip(names, shapes, strict=True))}
        assert_same(loaded.run(feeds), reference(model, feeds), tolerance=0)
