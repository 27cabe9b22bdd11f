"""Images and signals of open sizes get the rewrites of fixed ones, and are right at every size."""

import random
import tracemalloc

import numpy as np
import pytest

import mlfc
from mlfc.relay_ir.passes import winograd
from mlfc.relay_ir.passes.winograd import cost
from mlfc.target import parse_target
from mlfc.tir.analysis.blocks import blocks_of
from mlfc.tir.analysis.patterns import as_contraction
from mlfc.tir.analysis.skipping import typical_extents
from mlfc.tir.expr import as_expr
from mlfc.tir.stage import Reduce
from mlfc.tuning.sketches.default import sketch_for
from mlfc.tuning.sketches.sketch import SketchInput
from tests.models import TARGETS, Net, assert_same, i64, kernels_of, normal, reference
from tests.sampling import seeds


def stages_of(net, **dims):
    calls = kernels_of(net.model(), "llvm -mcpu=haswell", for_speed=True, dims=dims).calls
    return [stage for call in calls for stage in call.kernel.stages]


def check_sizes(net, shapes, seed, **dims):
    """A first run leaves NaN all over the workspace, which no later result may depend on."""
    model, threads = net.model(), 1 + seed % 2
    library = mlfc.build(model, dims=dims, target=TARGETS[seed % len(TARGETS)], threads=threads)
    loaded = mlfc.load(library, threads=threads)
    loaded.run({"x": np.full(loaded.inputs[0].shape, np.nan, np.float32)})
    for shape in shapes:
        feeds = {"x": normal(*shape)}
        assert_same(loaded.run(feeds), reference(model, feeds))


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_winograd_at_every_size(monkeypatch, seed):
    choose, net = random.Random(seed), Net()
    monkeypatch.setattr(winograd, "best_size", lambda *_: (2, 4, 6)[seed % 3])
    monkeypatch.setattr(cost, "_CACHED_WEIGHTS", (seed + seed // 2) % 2)
    monkeypatch.setattr(winograd, "too_small", lambda x, *_: as_expr(x.sizes[x.window[1][0]]) < 9)
    channels, pads = choose.choice([32, 37]), [choose.randint(0, 2) for _ in range(4)]
    x = net.input(np.float32(0), "x", ["n", channels, "h", "w"])
    net.Relu(net.Conv(x, normal(17, channels, 3, 3), normal(17), pads=pads))
    dims = {"n": range(1, choose.randint(2, 4)), "h": range(3, 22), "w": range(3, 46)}
    assert sum(bool(blocks_of(x)) for x in stages_of(net, **dims)) == 2
    sizes = [[x[0] for x in dims.values()], [x[-1] for x in dims.values()]]
    sizes += [[choose.choice(x) for x in dims.values()] for _ in range(8)]
    check_sizes(net, [(n, channels, h, w) for n, h, w in sizes], seed, **dims)


@pytest.mark.parametrize("seed", seeds(3, 90))
def test_the_edges_of_a_signal_of_every_length(seed):
    choose, net = random.Random(seed), Net()
    channels, filters = 32, (choose.choice([8, 40, 64]), 32, 1)[seed % 3]
    group, taps = (1, 32, 1)[seed % 3], choose.choice([3, 4, 7, 11])
    stride, dilation = choose.choice([(1, 1), (2, 1), (1, 3)])
    reach = (taps - 1) * dilation
    pads = [before := choose.randint(0, reach), reach - before + choose.randint(0, 1)]
    x = net.input(np.float32(0), "x", [1, channels, "t"])
    weights = normal(filters, channels // group, taps)
    y = net.Conv(x, weights, pads=pads, strides=[stride], dilations=[dilation], group=group)
    net.ConvTranspose(net.Relu(y), normal(filters, 16, 4), strides=[2], pads=[1, 1])
    check_sizes(net, [(1, channels, n) for n in (*range(1, 40), 99, 100)], seed, t=range(1, 101))


def test_only_a_layer_with_many_weights_is_also_built_for_small_runs(monkeypatch):
    monkeypatch.setattr(winograd, "best_size", lambda *_: 4)

    def products(channels, **dims):
        net = Net()
        x = net.input(np.float32(0), "x", ["n", channels, 4, 4])
        net.Conv(x, normal(channels, channels, 3, 3), pads=[1] * 4)
        return sum(bool(as_contraction(x)) for x in stages_of(net, **dims))

    assert products(256, n=range(1, 65)) == 2
    assert products(256, n=range(32, 65)) == products(32, n=range(1, 65)) == 1


def test_a_size_stays_short_through_strided_layers():
    net = Net()
    x = net.input(np.float32(0), "x", [1, 8, "h", "w"])
    for _ in range(8):
        x = net.Conv(x, normal(8, 8, 3, 3), pads=[1] * 4, strides=[2, 2])
        x = net.Mul(x, net.Sigmoid(x))
    calls = kernels_of(net.model(), dims={"h": range(1, 2049), "w": range(1, 2049)}).calls
    assert sum(len(x.kernel.stages) == 2 for x in calls) == 8


def test_schedules_are_ranked_with_every_tap_at_a_size_within_the_range():
    net = Net()
    net.Conv(net.input(np.float32(0), "x", [1, 8, "h", "w"]), normal(4, 8, 5, 5), pads=[2] * 4)
    stages = stages_of(net, h=range(1, 101), w=range(90, 101))
    (conv,) = (x for x in stages if isinstance(x, Reduce))
    assert list(typical_extents(conv).values()) == [25, 90, 4, 5, 5, 8]


@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_resizing_by_a_whole_factor(mode, rounding):
    net = Net()
    x = net.input(np.float32(0), "x", [1, 2, "h", 3])
    attributes = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
    net.Resize(x, None, np.float32([1, 1, 2, 1]), **attributes)
    check_sizes(net, [(1, 2, h, 3) for h in (1, 2, 5, 9)], 0, h=range(1, 10))


def test_rows_whose_capacity_is_a_power_of_two_are_stored_longer():
    net, dims = Net(), {"h": range(1, 17), "w": range(1, 65)}
    x = net.input(np.float32(0), "x", [1, "h", "w", 16])
    x = net.Conv(net.Transpose(x, perm=[0, 3, 1, 2]), normal(16, 16, 1, 3), pads=[0, 1, 0, 1])
    net.MaxPool(net.Concat(x, net.Relu(x), axis=1), kernel_shape=[2, 2], pads=[1, 1, 0, 0])
    assert {x.output.shape for x in stages_of(net, **dims) if x.axes} >= {
        (16, 73, 16),
        (16, 73, 32),
    }
    check_sizes(net, [(1, h, w, 16) for h, w in [(1, 1), (16, 64), (5, 33)]], 1, **dims)


def test_an_output_is_allocated_at_the_size_that_the_inputs_give_it():
    net, dims = Net(), {"h": range(2, 2049), "w": range(2, 1025)}
    x = net.MaxPool(
        net.input(np.float32(0), "x", [1, 2, "h", "w"]), kernel_shape=[2, 2], strides=[2, 2]
    )
    model = net.model(x, net.Reshape(x, i64(2, -1)))
    loaded, feeds = mlfc.load(mlfc.build(model, dims=dims, threads=1)), {"x": normal(1, 2, 7, 10)}
    expected = reference(model, feeds)
    tracemalloc.start()
    try:
        actual, (_, peak) = loaded.run(feeds), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(actual, expected)
    assert peak < 1 << 18


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_integer_layers_read_and_write_such_rows(seed):
    net, rng = Net(), np.random.default_rng(seed)
    scale, zero, exact = np.float32(1 / 16), np.uint8(128), (np.float32(1 / 64), np.int8(0))
    x = net.QuantizeLinear(net.input(np.float32(0), "x", [1, 64, "h", "w"]), scale, zero)
    for side, group in [(3, 1), (3, 64), (1, 1)]:
        weights = rng.integers(-9, 10, (64, 64 // group, side, side), np.int8)
        window = {"pads": [side // 2] * 4, "group": group}
        x = net.QLinearConv(x, scale, zero, weights, *exact, scale, zero, **window)
    dims = {"h": range(1, 17), "w": range(1, 65)}
    assert (16, 73, 64) in {x.output.shape for x in stages_of(net, **dims) if x.axes}
    check_sizes(net, [(1, 64, h, w) for h, w in [(1, 1), (16, 64), (5, 33)]], seed, **dims)


def test_a_batch_of_one_has_work_for_every_thread():
    net, machine = Net(), parse_target("llvm -mcpu=icelake-server").machine
    net.MatMul(net.input(np.float32(0), "x", ["n", "s", 1536]), normal(1536, 384))
    dims = {"n": range(1, 9), "s": range(1, 513)}
    calls = kernels_of(net.model(), "llvm -mcpu=icelake-server", for_speed=True, dims=dims).calls
    (kernel,) = (x.kernel for x in calls if as_contraction(x.kernel.stages[0]))
    best = min(sketch_for(SketchInput(kernel, machine, 2)).candidates(), key=lambda x: x.cycles)
    assert best.choices.get("panels", 1) * best.choices["vectors"] * 16 < 384
