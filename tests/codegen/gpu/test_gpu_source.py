"""GPU kernels compute each primitive as it is defined, and keep the promises of their interface."""

import re

import numpy as np
import pytest

from mlfc.errors import OptionError
from mlfc.target import Gpu, parse_target
from mlfc.tir import primitives
from mlfc.tir.dtype import FLOAT32, INDEX, INT64, UINT8, DType
from mlfc.tir.expr import Buffer, cast
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.nests import ScheduleError
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Check, Kernel, Map, Reduce, make_axes, make_map
from mlfc.tir.stmt import LaunchShape
from mlfc.tir.text import function_text
from mlfc.tuning.sketches.default import default_schedule
from mlfc.tuning.sketches.sketch import SketchInput
from tests.codegen.test_primitives import DTYPES, applied, assert_same, edges, primitives_of
from tests.gpu_kernels import compile_cuda, for_device, run_on_opencl, run_schedules
from tests.models import normal
from tests.sampling import FULL

SOME_TYPES = DTYPES if FULL else [*map(DType.of, ["float32", "float64", "int8", "uint64"]), INDEX]


def by_default(kernel):
    return default_schedule(SketchInput(kernel, parse_target("opencl").machine, 1))


def elementwise(columns, dtype, formula):
    """The schedule of a kernel that has an output for each of the formula's values."""
    arrays = {Buffer("x", column.shape, dtype): column for column in columns}
    axes = make_axes(columns[0].shape)
    values = tuple(formula(*(x[axes] for x in arrays)))
    outputs = tuple(Buffer("y", columns[0].shape, value.dtype) for value in values)
    return by_default(Kernel(tuple(arrays), (Map(outputs, axes, values),))), arrays


def all_primitives(dtype):
    a, b = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    names = [name for name in primitives_of(dtype) if (name, dtype) != ("shl", INDEX)]

    def formula(x, y):
        return [*(applied(name, x, y) for name in names), *(cast(x, to) for to in DTYPES)]

    casts = [("cast", primitives.apply("cast", to, a)) for to in DTYPES]
    return *elementwise([a, b], dtype, formula), [(x, applied(x, a, b)) for x in names] + casts


@pytest.mark.requires_gpu("opencl")
@pytest.mark.parametrize("dtype", SOME_TYPES, ids=str)
def test_primitives_on_opencl(dtype):
    schedule, arrays, expected = all_primitives(dtype)
    (results,) = run_schedules([schedule], arrays)
    for result, (name, wanted) in zip(results, expected, strict=True):
        assert_same(name, result, wanted)


def test_a_product_is_rounded_before_it_is_added():
    a, b = normal(2, 500)
    schedule, arrays = elementwise([a, b], FLOAT32, lambda x, y: [x * y + x, x / y])
    ((total, quotient),) = run_schedules([schedule], arrays)
    np.testing.assert_array_equal(total, a * b + a)
    np.testing.assert_array_equal(quotient, a / b)
    ptx, _ = compile_cuda(for_device([lower(schedule, "kernel")], "cuda")[1], "sm_75")
    assert set(re.findall(r"\b(?:fma|mul|div)[.\w]*\.f32", ptx)) == {"mul.rn.f32", "div.rn.f32"}


@pytest.mark.parametrize("schedule", [by_default, Schedule])
@pytest.mark.parametrize(("limit", "fails"), [(299, True), (300, False)])
def test_a_check_reports_in_its_status_word(schedule, limit, fails):
    x, axes = Buffer("x", (300,), INT64), make_axes([300])
    function = lower(schedule(Kernel((x,), (Check((), axes, (x[axes] < limit,)),))), "check")
    (held,) = run_on_opencl([function], {x: np.arange(300)})
    *_, status = held.values()
    assert status.tolist() == [1 if fails else 113]


def centred(rows, length, threads=None):
    """Doubles each row and subtracts the last of it: in a thread, or in a block of `threads`."""
    x, axes, again = Buffer("x", (rows, length), FLOAT32), *map(make_axes, [(rows, length)] * 2)
    twice = make_map("twice", axes, x[axes] * 2)
    out = make_map("out", again, twice.output[again] - twice.output[again[0], length - 1])
    schedule = Schedule(Kernel((x,), (twice, out)))
    schedule.block_size(threads or 4)
    schedule.bind("out", "i0", "block" if threads else "grid")
    if threads:
        schedule.bind("out", "i1", "thread")
        schedule.bind("twice", "i1", "thread")
    return schedule, x


@pytest.mark.parametrize("threads", [None, 48])
def test_a_row_lives_in_scratch_or_in_shared_memory(threads):
    schedule, x = centred(7, 301, threads)
    schedule.compute_at("twice", "out", "i0")
    (function,), _ = for_device([lower(schedule, "kernel")], "opencl")
    assert function.launch == (LaunchShape(7, 48, 1216) if threads else LaunchShape(2, 4, 0))
    assert function_text(function).count("barrier") == bool(threads)
    assert function.scratch is (None if threads else function.params[-1])
    data = normal(7, 301)
    ((result,),) = run_schedules([schedule], {x: data})
    np.testing.assert_array_equal(result, data * 2 - data[:, -1:] * 2)


@pytest.mark.parametrize(
    ("length", "threads", "message"),
    [(10, 2048, "2,048 threads in a block.* 1,024"), (20_000, 32, "80,000 bytes of shared memory")],
)
def test_a_kernel_beyond_the_limits_is_refused(length, threads, message):
    schedule, _ = centred(3, length, threads)
    schedule.compute_at("twice", "out", "i0")
    with pytest.raises(ScheduleError, match=message):
        for_device([lower(schedule, "kernel")], "cuda")


def test_tiles_beyond_a_size_that_is_read_at_run_time_are_skipped():
    a, b = Buffer("a", (70, 9), FLOAT32), Buffer("b", (9, 20), FLOAT32)
    sizes, (i, j), (k,) = Buffer("sizes", (2,), INT64), make_axes([70, 20]), make_axes([9], "k")
    rows, depth = (cast(sizes[n], INDEX) for n in range(2))
    y = Buffer("y", (70, 20), FLOAT32)
    product = Reduce((y,), (i, j), (a[i, k] * b[k, j],), (k,), "add", k < depth, domain=i < rows)
    schedule = Schedule(Kernel((a, b, sizes), (product,)))
    schedule.tile_for_blocks([2, 4, 8, 4, 1, 4])
    x, w = normal(70, 9), normal(9, 20)
    x[:, 6:] = w[6:] = np.nan
    ((result,),) = run_schedules([schedule], {a: x, b: w, sizes: np.array([19, 6])})
    np.testing.assert_allclose(result[:19], x[:19, :6] @ w[:6], 1e-5, 1e-5)
    assert (result[32:] == 113).all()


def test_blocks_may_not_wait_for_one_another():
    with pytest.raises(ScheduleError, match="every stage must lie inside"):
        lower(centred(3, 10, 32)[0], "kernel")


def test_a_reduction_cannot_be_bound():
    x, (k,) = Buffer("x", (9,), FLOAT32), make_axes([9], "k")
    schedule = Schedule(
        Kernel((x,), (Reduce((Buffer("y", (), FLOAT32),), (), (x[k],), (k,), "add"),))
    )
    schedule.block_size(32)
    with pytest.raises(ScheduleError, match="not independent"):
        schedule.bind("y", "k0", "thread")


@pytest.mark.parametrize(("rows", "index"), [(2**14, "int"), (2**16, "ptrdiff_t")])
def test_indices_are_as_wide_as_they_need_be(rows, index):
    x, (i,) = Buffer("x", (rows, 2**16), UINT8), make_axes([rows])
    schedule = by_default(Kernel((x,), (make_map("y", [i], x[i, 0]),)))
    assert f"const {index} block =" in for_device([lower(schedule, "kernel")], "cuda")[1]


def test_targets():
    assert str(parse_target("cuda")) == "cuda -keys=cuda,gpu -arch=sm_75"
    target = parse_target("opencl -max_num_threads=64 -max_shared_memory_per_block=4096")
    assert target.machine.gpu == Gpu(64, 4096, 32, 40)
    assert parse_target(str(target)) == target
    for text in (
        "cuda -arch=sm_50",
        "cuda -arch=90",
        "opencl -arch=sm_90",
        "cuda -max_num_threads=0",
    ):
        with pytest.raises(OptionError):
            parse_target(text)
