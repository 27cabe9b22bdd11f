"""Profiles: what is counted, and that each time goes to its kernel. No test bounds a time."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.mlf import Products
from mlfc.profiling import kernels
from mlfc.profiling.peak import measure_peak
from mlfc.runtime.code import Hook
from mlfc.runtime.loading import executor_for
from mlfc.runtime.model import Model
from tests.models import Net, assert_same, i64, normal, reference


def products(net, **options):
    module = mlfc.build(net.model(), **options).module
    return [x for kernel in module.kernels for x in kernel.products for _ in kernel.calls]


def layers(declared=None):
    """Three calls of two kernels."""
    net = Net()
    x = net.MatMul(net.input(normal(3, 16), declared=declared), normal(16, 32))
    net.MatMul(net.MatMul(x, normal(32, 32)), normal(32, 32, seed=1))
    return net


@pytest.mark.parametrize(
    ("op", "shape", "options"),
    [
        ("Conv", (6, 2, 5, 5), {"pads": [2, 1, 0, 2], "strides": [2, 1], "group": 2}),
        ("ConvTranspose", (4, 6, 4, 4), {"strides": [2, 2]}),
    ],
)
def test_padding_is_not_counted(op, shape, options):
    net = Net()
    net.node(op, net.input(np.ones((1, 4, 7, 9), "f")), np.ones(shape, "f"), **options)
    # With ones everywhere, each output is the count of its own products.
    (sums,) = reference(net.model(), net.feeds).values()
    assert sum(x.count for x in products(net)) == sums.sum()


def test_winograd_counts_the_products_that_it_makes():
    net = Net()
    x = net.Relu(net.Conv(net.input(normal(1, 3, 24, 24)), normal(64, 3, 1, 1)))
    net.Conv(x, normal(64, 64, 3, 3), pads=[1] * 4)
    tiles = [(24 // m) ** 2 * (m + 2) ** 2 for m in (2, 4, 6)]
    assert sum(x.count for x in products(net)[1:]) in [64 * 64 * n for n in tiles]


def test_pruned_blocks_are_not_counted():
    kept = np.random.default_rng(0).random((512, 8)) < 0.1
    net = Net()
    net.MatMul(net.input(normal(4, 512)), normal(512, 512) * np.repeat(kept, 64, axis=1))
    assert products(net) == [Products(4 * 64 * kept.sum(), False)]


def test_integer_products():
    net = Net()
    net.MatMulInteger(net.input(np.ones((3, 16), np.uint8)), np.ones((16, 8), np.int8))
    assert products(net) == [Products(3 * 16 * 8, True)]


def test_counts_name_the_sizes_that_they_follow():
    net = Net()
    x = net.input(normal(1, 5, 16), declared=["b", "n", 16])
    net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))
    found = products(net, dims={"b": range(1, 4), "n": range(1, 41)})
    assert found == [Products(3 * 40 * 40 * 16, False, ("b", "n", "n"))]


def test_a_sum_of_sizes_has_no_count():
    net = Net()
    parts = (net.input(normal(2, 16), declared=[name, 16]) for name in "ab")
    net.MatMul(net.Concat(*parts, axis=0), normal(16, 8))
    module = mlfc.build(net.model(), dims=dict.fromkeys("ab", range(1, 33))).module
    assert [x.products for x in module.kernels if "matmul" in x.name] == [None]


@pytest.mark.parametrize("executor", ["aot", "graph"])
@pytest.mark.parametrize("target", ["llvm", "c"])
def test_the_hook_follows_each_call_and_changes_nothing(target, executor):
    net, seen = layers(), []
    module = mlfc.build(net.model(), target=target, executor=executor, threads=2).module
    hook = Hook(lambda number: seen.append(number) or 0)
    hooked = Model(module, executor_for(module, 2, ctypes.cast(hook, ctypes.c_void_p).value))
    plain = mlfc.load(mlfc.Library(module), threads=2)
    assert_same(hooked.run(net.feeds), plain.run(net.feeds), tolerance=0)
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("dims", [None, {"n": range(1, 65)}])
def test_a_share_is_the_time_at_the_peak_over_the_time_taken(monkeypatch, dims):
    monkeypatch.setattr(kernels, "measure_peak", lambda threads, integer: 1000.0 * threads)
    net = layers(dims and ["n", 16])
    module = mlfc.build(net.model(), dims=dims, threads=2).module
    profile = kernels.profile_kernels(module, net.feeds, threads=3, runs=2)
    assert (profile.threads, profile.peaks) == (3, {"float32": 3000})
    counted = [3 * x.milliseconds * x.peak_share for x in profile.kernels.values() if x.peak_share]
    assert sum(counted) == pytest.approx(3 * 32 * (16 + 32 + 32))


@pytest.mark.parametrize("integer", [False, True])
def test_the_peak_is_measured(integer):
    assert 0 < measure_peak(2, integer=integer) < np.inf


def test_a_failed_run_is_reported_as_such():
    net = Net()
    net.Gather(normal(5, 3), net.input(i64(0, 0), "at"))
    with pytest.raises(mlfc.InputError, match="outside -5 to 4"):
        kernels.profile_kernels(mlfc.build(net.model()).module, {"at": i64(0, 5)}, 1, 1)


@pytest.mark.parametrize(("calls", "message"), [((7,), "misdescribes"), ((0, 3), "does not mark")])
def test_metadata_that_does_not_fit_the_code(calls, message):
    net = layers()
    module = mlfc.build(net.model()).module
    first, *others = module.kernels
    module = replace(module, kernels=(replace(first, calls=calls), *others))
    with pytest.raises(mlfc.ArchiveError, match=message):
        kernels.profile_kernels(module, net.feeds, 1, 1)
