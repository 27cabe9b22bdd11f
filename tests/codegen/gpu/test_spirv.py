"""SPIR-V computes each primitive as it is defined, with or without a device's optional features."""

import numpy as np
import pytest

from mlfc.codegen.gpu.spirv import values
from mlfc.errors import UnsupportedError
from mlfc.runtime.gpu.vulkan.devices import chosen_device
from mlfc.tir import primitives
from mlfc.tir.dtype import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INDEX, INT64, UINT16, UINT64, DType
from mlfc.tir.encoding import bitcast
from mlfc.tir.expr import cast, op
from tests.codegen.gpu.test_gpu_source import all_primitives, centred, elementwise
from tests.codegen.test_primitives import DTYPES, assert_same
from tests.models import normal
from tests.sampling import FULL, SEED, sample
from tests.vulkan import run_on_vulkan

pytestmark = [pytest.mark.requires_gpu("vulkan"), pytest.mark.usefixtures("validated")]
DOUBLES = "vulkan -supports_float64=1"
RANDOM_BITS = np.random.default_rng(0).integers(0, 2**64, (2, 100_000), np.uint64)


def on_device(formula, *columns, target=DOUBLES):
    return run_on_vulkan(*elementwise(columns, DType.of(columns[0].dtype), formula), target)


def is_subnormal(x):
    """A device may take these for zero."""
    return (x != 0) & (abs(x) < np.finfo(x.dtype).tiny) if x.dtype.kind == "f" else x != x


@pytest.mark.parametrize("features", [False, True])
@pytest.mark.parametrize("dtype", sorted({FLOAT32, INT64, *sample(DTYPES, 2, SEED)}), ids=str)
def test_primitives(dtype, features):
    schedule, arrays, expected = all_primitives(dtype)
    results = run_on_vulkan(schedule, arrays, chosen_device().target if features else DOUBLES)
    usual = ~np.any([is_subnormal(x) for x in arrays.values()], 0)
    quotients = dict(expected).get("div")
    for result, (name, wanted) in zip(results, expected, strict=True):
        held = usual & ~is_subnormal(quotients if name == "floordiv" else wanted)
        assert_same(name, result[held], wanted[held])


@pytest.mark.parametrize("dtype", [INT64, UINT64], ids=str)
def test_long_integers_of_every_length(dtype):
    a, b = RANDOM_BITS[:, :5000].view(dtype.numpy)
    a, b = a >> (b & 63), b >> (a & 63)
    names = "add", "sub", "mul", "div", "rem", "lt", "le", "eq"
    counts = b & 63

    def formula(x, y):
        floats = [cast(x, to) for to in (FLOAT32, FLOAT64)]
        shifts = op("shl", x, y & 63), op("shr", x, y & 63)
        return [
            *(op(name, x, y) for name in names),
            *shifts,
            *floats,
            *(cast(x, dtype) for x in floats),
        ]

    results = on_device(formula, a, b)
    floats = a.astype("f"), a.astype("d")
    expected = [
        primitives.apply(x, DType.of(y.dtype), a, b) for x, y in zip(names, results, strict=False)
    ]
    expected += (
        a << counts,
        a >> counts,
        *floats,
        *(primitives.apply("cast", dtype, x) for x in floats),
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_an_index_that_is_read_from_data_keeps_its_64_bits():
    x = np.int64([0, 5, -1, 2**31, 2**32 + 5, -(2**32) + 5, 2**40])

    def formula(x):
        index = cast(x, INDEX) * 3 + 1
        return [
            index < 20,
            cast(op("min", op("max", index, 0), 99), INT64),
            cast(index // 7, INT64),
        ]

    below, clamped, quotient = on_device(formula, x, target="vulkan")
    np.testing.assert_array_equal(below, x * 3 + 1 < 20)
    np.testing.assert_array_equal(clamped, np.clip(x * 3 + 1, 0, 99))
    np.testing.assert_array_equal(quotient, (x * 3 + 1) // 7)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_narrow_float_is_widened_and_rounded(dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)

    def formula(x):
        wide = cast(bitcast(x, dtype), FLOAT32)
        return [wide, bitcast(cast(wide * 1.5, dtype), UINT16)]

    wide, narrow = on_device(formula, bits, target="vulkan")
    with np.errstate(all="ignore"):
        expected = bits.view(dtype.numpy).astype("f")
        rounded, usual = (expected * np.float32(1.5)).astype(dtype.numpy), ~is_subnormal(expected)
    np.testing.assert_array_equal(wide, expected)
    np.testing.assert_array_equal(
        narrow.view(dtype.numpy).astype("f")[usual], rounded.astype("f")[usual]
    )


def roughen(monkeypatch, error):
    """Moves the device's own quotients and roots by so many ulp of a float32, in either width."""
    exact = values.Values.apply

    def rough(self, name, dtype, operand, args):
        result = exact(self, name, dtype, operand, args)
        if name not in ("raw_div", "raw_sqrt") or not dtype.is_float:
            return result
        factor = self.constant(1 + error * 2.0**-23, dtype)
        return exact(self, "mul", dtype, dtype, [result, factor])

    monkeypatch.setattr(values.Values, "apply", rough)


@pytest.mark.parametrize("error", [-4, 0, 4])
@pytest.mark.parametrize("kind", "fd")
def test_quotients_and_roots_are_rounded_correctly_from_any_guess(kind, error, monkeypatch):
    roughen(monkeypatch, error)
    a, b = RANDOM_BITS.view(kind)
    whole = np.arange(1, 4097, dtype=kind)
    halves = np.arange(9, dtype=kind) * np.finfo(kind).smallest_subnormal
    a = np.concatenate([a, whole * whole, whole * 3, halves])
    b = np.concatenate([b, whole, whole, np.full(9, 2, kind)])
    quotient, root = on_device(lambda x, y: [x / y, op("sqrt", x)], a, b)
    with np.errstate(all="ignore"):
        assert_same("div", quotient, a / b)
        assert_same("sqrt", root, np.sqrt(a))


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64] if FULL else [FLOAT32], ids=str)
def test_the_accuracy_of_the_routines(dtype, monkeypatch):
    roughen(monkeypatch, 4 * (dtype == FLOAT64))
    names = sorted(primitives.LIBRARY_FUNCTIONS | {"rem"})
    a, b = RANDOM_BITS[:, :10_000].view(dtype.numpy)
    near = np.concatenate(
        [normal(10_000) * 10.0**n for n in (-2, 0, 1.5)] + [np.r_[:999] * np.pi / 2]
    )
    a, b = (np.concatenate(x, dtype=dtype.numpy) for x in ([a, near], [b, near[::-1]]))
    a, b = (np.where(is_subnormal(x) | np.isnan(x), 1, x) for x in (a, b))
    count = {name: 1 + (name in ("pow", "rem")) for name in names}
    results = on_device(lambda *x: [op(name, *x[: count[name]]) for name in names], a, b)
    info = np.finfo(dtype.numpy)
    for name, result in zip(names, results, strict=True):
        with np.errstate(all="ignore"):
            true = primitives.apply(name, FLOAT64, *[a.astype("d"), b.astype("d")][: count[name]])
            true = np.where(abs(true) > info.max, true * np.inf, true)
        np.testing.assert_allclose(
            result, true, {32: 5e-7, 64: 2e-15}[dtype.bits], 2 * float(info.tiny), err_msg=name
        )


def test_a_power_that_a_float_holds_is_exact():
    base, power = (x.ravel() for x in np.meshgrid(np.r_[-40:41] / 4, np.r_[0:7]))
    true = base**power
    (result,) = on_device(lambda x, y: [op("pow", x, y)], base.astype("f"), power.astype("f"))
    held = true.astype("f") == true
    np.testing.assert_array_equal(result[held], true[held])


def test_a_product_is_rounded_before_it_is_added():
    a, b = normal(2, 500)
    np.testing.assert_array_equal(on_device(lambda x, y: [x * y + x], a, b)[0], a * b + a)


@pytest.mark.parametrize("threads", [None, 48])
def test_a_row_lives_in_scratch_or_in_shared_memory(threads):
    (schedule, x), data = centred(7, 301, threads), normal(7, 301)
    schedule.compute_at("twice", "out", "i0")
    (result,) = run_on_vulkan(schedule, {x: data})
    np.testing.assert_array_equal(result, data * 2 - data[:, -1:] * 2)


def test_blocks_beyond_a_row_of_workgroups():
    (schedule, x), data = centred(65_537, 2, 2), normal(65_537, 2)
    schedule.compute_at("twice", "out", "i0")
    (result,) = run_on_vulkan(schedule, {x: data})
    np.testing.assert_array_equal(result, data * 2 - data[:, -1:] * 2)


def test_float64_needs_its_option():
    with pytest.raises(UnsupportedError, match="add -supports_float64=1"):
        on_device(lambda x: [x + x], np.ones(4), target="vulkan")
