"""Kernels on CUDA's tensor cores and warps are right at any size, in any of their tilings."""

import ml_dtypes
import numpy as np
import pytest

import mlfc
from mlfc.codegen.options import settle_options
from mlfc.tir.instructions import warp
from mlfc.tir.scheduling import warp_tiles
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.scheduling.shared_tiles import OperandTiles
from mlfc.tir.stmt import NOTHING
from mlfc.tuning import Job
from mlfc.tuning.measuring.builder import build_kernel
from mlfc.tuning.measuring.measure import time_job
from mlfc.tuning.sketches.default import sketch_for
from tests.gpu_kernels import run_on_cuda
from tests.models import Net, assert_same, kernels_of, normal, reference, run
from tests.sampling import FULL
from tests.tuning.sketches.test_gpu_sketches import (
    channels_last,
    octets,
    sample,
    tasks_of,
    with_nan,
)

pytestmark = pytest.mark.slow


def whole(*shape, dtype=np.float16):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def nhwc(net, image):
    return net.Transpose(net.input(image), perm=[0, 3, 1, 2])


def quantised_conv(net, channels, zero):
    image = nhwc(net, octets(2, 7, 5, channels, dtype=np.uint8))
    return net.ConvInteger(image, octets(20, channels, 3, 3), np.uint8(zero), pads=[1] * 4)


def swapped(net, x):
    return net.Transpose(net.input(x), perm=[0, 2, 1])


BF16 = ml_dtypes.bfloat16
PRODUCTS = {
    "odd": lambda n: n.Relu(n.Add(n.MatMul(n.input(whole(37, 75)), whole(75, 53)), whole(53))),
    "residual": lambda n: n.Add(
        n.MatMul(n.input(whole(141, 328)), whole(328, 104)), n.input(whole(141, 104))
    ),
    "one_row": lambda n: n.Gemm(n.input(whole(1, 520)), whole(36, 520), transB=1),
    "keys": lambda n: n.MatMul(n.input(whole(3, 19, 40)), swapped(n, whole(3, 21, 40))),
    "values": lambda n: n.MatMul(n.input(whole(2, 35, 88)), n.input(whole(2, 88, 72))),
    "both_across": lambda n: n.MatMul(swapped(n, whole(2, 77, 40)), n.input(whole(2, 77, 24))),
    "constant_rows": lambda n: n.MatMul(whole(33, 70), n.input(whole(70, 48))),
    "bfloat16": lambda n: n.MatMul(n.input(whole(50, 136, dtype=BF16)), whole(136, 44, dtype=BF16)),
    "first_conv": lambda n: n.Conv(
        n.input(whole(2, 3, 13, 11)), whole(24, 3, 5, 5), whole(24), pads=[2] * 4, strides=[2, 2]
    ),
    "conv": lambda n: n.Conv(
        channels_last(n, whole(2, 24, 7, 9)), whole(40, 24, 3, 3), pads=[1, 2, 0, 1], strides=[1, 2]
    ),
    "groups": lambda n: n.Conv(nhwc(n, whole(1, 6, 7, 32)), whole(48, 16, 3, 3), group=2),
    "bytes": lambda n: n.MatMulInteger(n.input(octets(45, 176, dtype=np.uint8)), octets(176, 28)),
    "signed_bytes": lambda n: n.MatMulInteger(n.input(octets(19, 70)), n.input(octets(70, 32))),
    "unsigned_weights": lambda n: n.MatMulInteger(
        n.input(octets(19, 64)), swapped(n, octets(1, 24, 64, dtype=np.uint8))
    ),
    "padded_with_a_zero_point": lambda n: quantised_conv(n, 32, 121),
    "few_bytes_in_a_pixel": lambda n: quantised_conv(n, 5, 7),
}
ROWS = {
    "softmax": lambda n: n.Softmax(n.input(normal(37, 141))),
    "one_row": lambda n: n.LogSoftmax(n.input(normal(1, 1000))),
    "layer_norm": lambda n: n.LayerNormalization(
        *(make(normal(*shape).astype(np.float16)) for make, shape in [
            (n.input, (3, 5, 384)), (np.asarray, (384,)), (np.negative, (384,))
        ])
    ),
    "sums": lambda n: n.ReduceSum(n.input(octets(3, 7, 52).astype(np.int64)), np.int64([2])),
    "largest": lambda n: n.ReduceMax(n.input(with_nan(normal(9, 24))), axes=[1]),
}  # fmt: skip


def cases_of(builds, target, sketch, count):
    for build in builds:
        tasks = [x for x in tasks_of(build, target) if type(sketch_for(x[0])).__name__ == sketch]
        assert tasks
        for task, inputs, expected in tasks:
            yield from ((x, inputs, expected) for x in sample(task, count))


def results_of(cases, target):
    """Pairs of what a kernel gave and what NumPy did."""
    results = run_on_cuda([case[:2] for case in cases], target)
    return [
        (x, y)
        for ys, case in zip(results, cases, strict=True)
        for x, y in zip(ys, case[2], strict=True)
    ]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled(12)
def test_any_tiling_of_a_product(cuda_target, name):
    # The double runs the source, and so has the instructions of any architecture.
    target = cuda_target.replace("sm_75", "sm_80") if name == "bfloat16" else cuda_target
    cases = list(cases_of([PRODUCTS[name]], target, "TensorCoreSketch", 16 if FULL else 2))
    for actual, expected in results_of(cases, target):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.requires_gpu("cuda")
def test_the_instructions_of_turing():
    builds = [PRODUCTS[x] for x in ("residual", "values", "conv", "bytes", "signed_bytes")]
    cases = list(cases_of(builds, "cuda -arch=sm_75", "TensorCoreSketch", 1))
    for actual, expected in results_of(cases, "cuda -arch=sm_75"):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", ROWS)
def test_any_tiling_of_rows(cuda_target, name):
    cases = list(cases_of([ROWS[name]], cuda_target, "WarpRowSketch", 12 if FULL else 2))
    for actual, expected in results_of(cases, cuda_target):
        tolerance = {"float16": 2**-10, "float32": 1e-5}.get(expected.dtype.name, 0)
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


@pytest.mark.parametrize("executor", ["aot", "graph"])
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_precision_rounds_the_operands_of_products_and_nothing_else(cuda_target, dtype, executor):
    def rounded(x):
        return x.astype(dtype).astype(np.float32)

    net, x, w, v = Net(), normal(19, 40), normal(40, 24), normal(24, 9)
    hidden = net.Add(net.MatMul(net.input(x), w), w[0])
    model = net.model(hidden, net.MatMul(net.Relu(hidden), v), net.MatMul(hidden, v * 1e5))
    options = {"target": cuda_target.replace("sm_75", "sm_80"), "executor": executor}
    assert_same(run(model, net.feeds, **options), reference(model, net.feeds), 1e-6)
    first, second, large = run(model, net.feeds, precision=dtype.__name__, **options).values()
    np.testing.assert_allclose(first, rounded(x) @ rounded(w) + w[0], 0, 1e-5, strict=True)
    np.testing.assert_allclose(second, rounded(first.clip(0)) @ rounded(v), 0, 1e-4)
    # Weights that float16 cannot hold leave their product as it was.
    wanted = first @ (v * 1e5) if dtype == np.float16 else rounded(first) @ rounded(v * 1e5)
    np.testing.assert_allclose(large, wanted, 0, 10)


@pytest.mark.parametrize(("weight", "scale"), [(0.02, 1e-6), (1e-8, 1e6)])
def test_precision_lets_no_weights_underflow(cuda_target, weight, scale):
    net = Net()
    y = net.Mul(net.MatMul(net.input(normal(19, 40)), normal(40, 24) * weight), np.float32(scale))
    actual = run(net.model(), net.feeds, target=cuda_target, precision="float16")[y]
    expected = reference(net.model(), net.feeds)[y]
    assert np.linalg.norm(actual - expected) < 2**-10 * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_long_sum_with_few_results_is_shared_among_blocks(target, dtype):
    net, x, w = Net(), whole(3, 8192, dtype=dtype), whole(8192, 20, dtype=dtype)
    y = net.MatMul(net.input(x), w)
    library = mlfc.build(net.model(), target=target)
    assert library.module.device.kernels[0].grid >= 8
    np.testing.assert_array_equal(
        mlfc.load(library).run(net.feeds)[y], x.astype(int) @ w.astype(int)
    )


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_the_tuner_accepts_any_order_of_a_narrow_sum(cuda_target, dtype):
    net = Net()
    net.MatMul(net.input(normal(40, 264).astype(dtype)), normal(264, 24).astype(dtype))
    options = settle_options(target := cuda_target.replace("sm_75", "sm_80"))
    (call,) = kernels_of(net.model(), target).calls
    first, second = (
        build_kernel(call.kernel, {}, [["tile_for_warps", [sizes]]], options)
        for sizes in ([1, 1, 2, 1, 1, 2, 2], [1, 1, 1, 1, 4, 8, 3])
    )
    assert time_job(Job(first, second, seconds=0)).cost > 0


def one_too_few(await_copies):
    return lambda pending: await_copies(pending + 1)


def rows_for_columns(load_matrices):
    return lambda *places, transposed: load_matrices(*places, transposed=not transposed)


def halves_exchanged(load):
    return lambda *arguments, as_data: load(*arguments, as_data=not as_data)


@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        (warp, "await_copies", one_too_few),
        (warp, "load_matrices", rows_for_columns),
        (OperandTiles, "load", halves_exchanged),
        (warp_tiles, "Barrier", lambda _: lambda: NOTHING),
    ],
)
def test_the_double_notices_a_wrong_wait_or_layout(double, monkeypatch, owner, name, spoil):
    ((task, inputs, expected),) = tasks_of(PRODUCTS["residual"], "cuda")

    def is_right():
        schedule = Schedule(task.kernel)
        schedule.tile_for_warps([2, 2, 2, 2, 1, 4, 3])
        return np.array_equal(*results_of([(schedule, inputs, expected)], "cuda -arch=sm_80")[0])

    assert is_right()
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    assert not is_right()
