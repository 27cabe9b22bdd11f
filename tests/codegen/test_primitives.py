"""Every back end computes each primitive as `primitives` defines it."""

import itertools
import math

import numpy as np
import pytest

from mlfc.target import parse_target
from mlfc.tir import primitives
from mlfc.tir.dtype import BOOL, FLOAT32, INDEX, INT32, DType
from mlfc.tir.expr import ZERO, Buffer, Var, cast, const, op
from mlfc.tir.instructions.matrix import ROUNDINGS
from mlfc.tir.stmt import For, Function, LoopKind, Store
from tests.backends import BACKENDS, run_functions
from tests.sampling import FULL

NAMES = ["bool", "float32", "float64"] + [f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)]
DTYPES = [*map(DType.of, NAMES), INDEX]

ANY = ["min", "max", "select", "guard", *sorted(primitives.COMPARISONS)]
NUMBERS = ["add", "sub", "mul", "div", "rem", "floordiv", "mod", "fma", "neg", "abs"]
BITS, SHIFTS = ["and", "or", "xor", "not"], ["shl", "shr"]
FLOATS = ["sqrt", "floor", "ceil", "round", *sorted(primitives.LIBRARY_FUNCTIONS)]
WORDS = {
    "pack8": 4,
    "pack16": 2,
    "dot_pairs": 2,
    "add16": 2,
    "even_bytes": 1,
    "odd_bytes": 1,
    "dot2": 2,
    "dot4": 2,
    "dot4u": 2,
    "dot4u_clipped": 2,
    "mul_high": 2,
}
UNARY = {"neg", "abs", "not", *FLOATS} - {"pow"}

everywhere = pytest.mark.parametrize("backend", BACKENDS)
each_form = pytest.mark.parametrize("lanes", [1, 4])
each_type = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype.is_float:
        info = np.finfo(dtype.numpy)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 7, 127.9, 128, 255.5, 256, 65536, math.inf]
        sizes += [2.0**31, 2.0**32, 2.0**63, 2.0**64, info.max, info.tiny, info.smallest_subnormal]
        return np.array([math.nan, *sizes, *(-float(x) for x in sizes)], dtype.numpy)
    # An index never overflows.
    low, high = (-(2**30), 2**30) if dtype == INDEX else dtype.limits
    values = {0, 1, 2, 3, 7, -1, -2, -7, dtype.bits - 1, dtype.bits, low, low + 1, high - 1, high}
    return np.array(sorted(x for x in values if low <= x <= high), dtype.numpy)


def elementwise(backend, lanes, dtype, columns, formulas):
    """Each formula's value for each row of the columns."""
    size = len(columns[0])
    padded = -(-size // lanes) * lanes
    arrays = {Buffer("x", (padded,), dtype): np.resize(column, padded) for column in columns}
    outer, inner = Var("outer"), Var("inner")
    at, functions = outer * lanes + inner, []
    for n, formula in enumerate(formulas):
        value = formula(*(buffer[at] for buffer in arrays))
        output = Buffer("y", (padded,), value.dtype)
        body = For(inner, ZERO, const(lanes), Store(output, (at,), value), LoopKind.VECTORIZED)
        body = For(outer, ZERO, const(padded // lanes), body)
        functions.append(Function(f"f{n}", (*arrays, output), body))
    _, held = run_functions(functions, arrays, backend)
    return [held[function.params[-1]][:size] for function in functions]


def applied(name, a, b):
    """The primitive's result, both of expressions and of arrays."""
    symbolic = not isinstance(a, np.ndarray)
    args = (a,) if name in UNARY else (a, b, a) if name == "fma" else (a, b)
    if name in ("select", "guard"):
        args = (op("ne", a, 0) if symbolic else a != 0, a, b)
    if symbolic:
        return op(name, *args)
    dtype = BOOL if name in primitives.COMPARISONS else DType.of(a.dtype)
    return primitives.apply(name, dtype, *args)


def primitives_of(dtype):
    if dtype == BOOL:
        return [*ANY, *BITS]
    return ANY + NUMBERS + (FLOATS if dtype.is_float else BITS + SHIFTS)


def assert_same(name, actual, expected):
    if expected.dtype.kind == "f" and name in {*primitives.LIBRARY_FUNCTIONS, "fma"}:
        info = np.finfo(expected.dtype)
        if name == "fma":
            # A product that is not rounded does not overflow either.
            actual, expected = actual[np.isfinite(expected)], expected[np.isfinite(expected)]
        np.testing.assert_allclose(actual, expected, 8 * info.eps, info.tiny, err_msg=name)
        return
    np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
    if expected.dtype.kind == "f" and name not in ("min", "max"):
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), name)


def test_no_primitive_is_left_out():
    tested = {name for dtype in DTYPES for name in primitives_of(dtype)}
    others = {"cast", "bitcast", "from_half", "to_half", "decoded", "both_bytes", *WORDS}
    assert tested | others | ROUNDINGS.keys() == primitives.SCALAR_PRIMITIVES


@everywhere
@each_form
def test_both_bytes_are_widened(backend, lanes):
    pairs = np.int8([[0, -1], [-128, 127], [127, -128], [5, 9]])
    formulas = [lambda x: op("both_bytes", x, dtype=INT32)]
    (words,) = elementwise(backend, lanes, DType.of("int16"), [pairs.view("<i2")[:, 0]], formulas)
    assert_same("both_bytes", words, pairs.astype("<i2").view("<i4")[:, 0])


@everywhere
@pytest.mark.parametrize("name", ROUNDINGS)
def test_rounding_to_16_bits(backend, name):
    bits = np.arange(0, 1 << 32, (1 << 22) + (1 << 12)).astype(np.uint32)
    floats = np.append(
        bits.view(np.float32), np.float32([np.inf, 1 + 2**-8, 1 + 3 * 2**-8, 3.4e38])
    )
    (rounded,) = elementwise(backend, 1, FLOAT32, [floats], [lambda x: op(name, x)])
    assert_same(name, rounded, primitives.apply(name, FLOAT32, floats))


@everywhere
@each_form
def test_conversions_of_halves(backend, lanes):
    bits = np.append(np.arange(0, 1 << 16, 61), [0x7C00, 0xFC00, 0x8000]).astype(np.uint16)
    halves, word = bits.view(np.float16), DType("uint", 16)

    def widened(x):
        return op("decoded", op("from_half", x, dtype=FLOAT32), x, const(0), dtype=FLOAT32)

    (floats,) = elementwise(backend, lanes, word, [bits], [widened])
    assert_same("from_half", floats, halves.astype(np.float32))
    between = np.where(np.isnan(floats), np.nan, floats) * np.float32(1 + 2**-11)
    (back,) = elementwise(
        backend, lanes, FLOAT32, [between], [lambda x: op("to_half", x, dtype=word)]
    )
    with np.errstate(over="ignore"):
        assert_same("to_half", back.view(np.float16), between.astype(np.float16))


@everywhere
@each_form
def test_primitives_of_words(backend, lanes):
    columns = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 200), np.int32)
    columns[:2, :4] = [[-(2**31), 0x7F7F7F7F, -0x7F7F7F80, -0x7FFF8000]] * 2
    formulas = [lambda *x, name=name: op(name, *x[: WORDS[name]]) for name in WORDS]
    results = dict(zip(WORDS, elementwise(backend, lanes, INT32, columns, formulas), strict=True))
    for name, count in WORDS.items():
        assert_same(name, results[name], primitives.apply(name, INT32, *columns[:count]))
    for name, field in (("dot4", "<i1"), ("dot2", "<i2")):
        a, b = (x.view(field).reshape(200, -1).astype(np.int64) for x in columns[:2])
        assert_same(name, results[name], (a * b).sum(1).astype(np.int32))


@everywhere
@each_form
@each_type
def test_primitives(backend, lanes, dtype):
    a, b = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    names = primitives_of(dtype)
    if dtype == INDEX:
        names.remove("shl")
    formulas = [lambda x, y, name=name: applied(name, x, y) for name in names]
    for name, result in zip(
        names, elementwise(backend, lanes, dtype, [a, b], formulas), strict=True
    ):
        assert_same(name, result, applied(name, a, b))


@everywhere
@each_form
@pytest.mark.parametrize("dtype", DTYPES if FULL else [FLOAT32, DType.of("int8"), INDEX], ids=str)
def test_with_a_constant_operand(backend, lanes, dtype):
    """Folding and the intrinsic rules both treat constants apart."""
    x = edges(dtype)
    known = x[np.isin(x, [0, 1, -1, 7]) | (x != x)]
    names = {"add", "mul", "div", "rem", "floordiv", "mod", "min", "max", "shr", "and"}
    cases = list(itertools.product(sorted(names & {*primitives_of(dtype)}), known, (1, -1)))
    formulas = [
        lambda x, name=name, k=k, order=order: applied(name, *(x, const(k, dtype))[::order])
        for name, k, order in cases
    ]
    results = elementwise(backend, lanes, dtype, [x], formulas)
    for (name, k, order), result in zip(cases, results, strict=True):
        assert_same(name, result, applied(name, *(x, np.full_like(x, k))[::order]))


@everywhere
@each_form
@each_type
def test_casts(backend, lanes, dtype):
    x = edges(dtype)
    cases = [("cast", new) for new in DTYPES]
    cases += [
        ("bitcast", new) for new in DTYPES if new.bits == dtype.bits and BOOL not in (new, dtype)
    ]
    formulas = [lambda x, name=name, new=new: op(name, x, dtype=new) for name, new in cases]
    results = elementwise(backend, lanes, dtype, [x], formulas)
    for (name, new), result in zip(cases, results, strict=True):
        assert_same(f"{name} to {new}", result, primitives.apply(name, new, x))


@pytest.mark.parametrize(
    ("value", "new", "expected"),
    [(-1.9, "int8", -1), (300, "int8", 127), (-3, "uint8", 0), (math.nan, "int32", 0)],
)
def test_casts_truncate_and_saturate(value, new, expected):
    assert cast(const(value, FLOAT32), DType.of(new)).value == expected


@pytest.mark.parametrize("fma", [True, False])
@pytest.mark.parametrize("name", ["exp", "erf", "tanh", "sin", "cos"])
def test_accuracy_of_approximations(name, fma):
    target = "llvm" if fma else "llvm -mattr=-fma"
    if not fma and parse_target("llvm").arch != "x86_64":
        pytest.skip("only x86 can be without FMA")
    assert fma or not parse_target(target).machine.fma
    spread = np.arange(0, 0x7F800000, 211 if FULL else 21101, dtype=np.int32).view(np.float32)
    dense = np.linspace(0, 105 if name == "exp" else 10, 2_000_000 if FULL else 100_000)
    zeros = np.arange(0, 700_000, 7) * np.pi / 2 if name in ("sin", "cos") else []
    x = np.concatenate([spread, -spread, dense, -dense, zeros], dtype=np.float32)
    (result,) = elementwise(target, 8, FLOAT32, [x], [lambda x: op(name, x)])
    true = primitives.apply(name, DType.of("float64"), x.astype(np.float64))
    info = np.finfo(np.float32)
    true[true > info.max] = np.inf
    np.testing.assert_allclose(result, true, rtol=5e-7, atol=float(info.smallest_subnormal))
