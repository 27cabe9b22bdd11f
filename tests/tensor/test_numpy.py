"""The operators and slices of `mlfc.tensor` give what NumPy's do."""

import random

import numpy as np
import pytest

import mlfc
from mlfc import tensor as T
from tests.models import normal
from tests.tensor.test_custom import model_of, results


def check(function, *inputs, rtol=0.0):
    """`function` takes a library and the inputs, and gives a list."""
    with np.errstate(all="ignore"):
        expected = function(np, *inputs)
    actual = results(lambda *xs: function(T, *xs), *inputs, outputs=len(expected))
    for ours, theirs in zip(actual, expected, strict=True):
        if rtol:
            np.testing.assert_allclose(ours, theirs, rtol, atol=rtol / 10, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_functions_and_powers_of_floats():
    def function(lib, x, y):
        powers = [x**n for n in (0, 1, 2, 3, 4.0, 7, 0.5, -1, -2, 1.5)]
        return [lib.sin(x), lib.cos(x), lib.abs(x), abs(y), x**y, 2**x, 0.5**y, *powers]

    x = np.float32([0, -0.0, 1, -1, -2.5, 0.3, 40, np.inf, -np.inf, np.nan])
    check(function, x, np.float32([[0], [3], [-0.7]]), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_powers_of_integers_are_exact(dtype):
    x = np.array([0, 1, -1, 2, 3, -7, 127, -128]).astype(dtype)
    y = np.array([[0], [1], [5], [39], [127]], dtype)
    check(lambda _, x, y: [abs(x), x**0, x**2, x**39, x**y, 3**y], x, y)


def test_a_negative_power_of_integers_truncates_as_a_quotient_does():
    x, y = np.int8([1, -1, -1, 5]), np.int8([-3, -3, -2, -1])
    assert results(lambda x, y: x**y, x, y)[0].tolist() == [1, -1, 1, 0]
    with pytest.raises(mlfc.InputError, match="divided by zero"):
        results(lambda x, y: x**y, x * 0, y)


def test_elements_and_indices_have_them_too():
    def definition(x):
        return (
            T.compute([5], lambda i: T.sin(x[abs(i - 3)]) ** 2 - abs(x[-1])),
            T.compute([5], lambda i: 2**i + T.cast(i**2, "int64")),
        )

    x, i = normal(5), np.arange(5)
    floats, integers = results(definition, x, outputs=2)
    np.testing.assert_allclose(floats, np.sin(x[abs(i - 3)]) ** 2 - abs(x[-1]), atol=1e-6)
    np.testing.assert_array_equal(integers, 2**i + i**2)


def test_products_of_vectors_matrices_and_batches():
    def function(lib, v, m, s, t):
        return [v @ v, m @ v, v @ s, m @ s, t @ v, t @ s, lib.matmul(v, s)]

    check(function, normal(4), normal(3, 4), normal(2, 4, 5), normal(3, 1, 2, 4), rtol=1e-5)


def random_key(rng, shape, ends=()):
    def end():
        return rng.choice([None, None, rng.randint(-8, 8), rng.randint(-3, 3), 10**30, *ends])

    def pick(extent):
        if rng.random() < 0.25:
            return rng.randrange(-extent, extent)
        return slice(end(), end(), rng.choice([None, None, 1, 2, 3, -1, -1, -2, -3, -(10**30)]))

    key = [pick(extent) for extent in shape]
    first = rng.randint(0, len(key))
    if rng.random() < 0.5 or all(isinstance(x, int) for x in key):
        key[first : rng.randint(first, len(key))] = [...]
    elif rng.random() < 0.5:
        del key[first:]
    for _ in range(rng.randint(0, 2)):
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(3))
def test_random_slices(seed):
    rng, x = random.Random(seed), normal(*(5, 6, 1, 4)[: seed + 2])
    keys = [random_key(rng, x.shape) for _ in range(30)]
    check(lambda _, x: [x[key] for key in keys], x)


def with_open_rows(definition, x, rows, outputs=1):
    model, _ = model_of(definition, x, outputs=outputs)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return mlfc.load(mlfc.build(model, dims={"n": rows}))


@pytest.mark.parametrize("seed", range(2))
def test_random_slices_of_a_size_that_varies(seed):
    def slices(x):
        rng, n = random.Random(seed), x.shape[0]
        return [x[random_key(rng, (1, 3), [n // 2, n - 2, -n])] for _ in range(12)]

    x = normal(7, 3)
    model = with_open_rows(slices, x, range(1, 8), outputs=12)
    for rows in range(1, 8):
        actual = model.run({"x0": x[:rows]}).values()
        for ours, theirs in zip(actual, slices(x[:rows]), strict=True):
            np.testing.assert_array_equal(ours, theirs, strict=True)


def test_slices_that_vary_combine_and_a_run_checks_an_index():
    def definition(x):
        return (x[1:] - x[:-1])[::-1] @ x[-3] + x[1, 0]

    x = normal(6, 2)
    model = with_open_rows(definition, x, range(7))
    for rows in (3, 6):
        np.testing.assert_allclose(model.run({"x0": x[:rows]})["t0"], definition(x[:rows]), 1e-5)
    for rows in (0, 2):
        with pytest.raises(mlfc.InputError, match="out of range"):
            model.run({"x0": x[:rows]})


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (lambda x: x[:: x.shape[0]], "step must be a fixed"),
        (lambda x: x[::0], "not 0"),
        (lambda x: x[0.5:], "ends must be whole numbers"),
        (lambda x: x[..., 0, ...], "more than once"),
        (lambda x: x[:, -4], "index -4 is out of range"),
        (lambda x: x[x.shape[0]], "may be out of range"),
        (lambda x: x[[0, 1]], "by a list or a mask"),
        (lambda x: x[x > 0], "by a list or a mask"),
        (lambda x: x[True], "by a list or a mask"),
        (lambda x: T.compute([3], lambda i: x[:, i][0]), "sliced at an index of compute"),
        (lambda x: x * x.shape[0] ** -0.5, "needs a fixed size"),
        (lambda x: T.cast(x, "int32") ** -1, "negative power"),
        (lambda x: 2.0 ** T.cast(x, "int32"), "integer power"),
        (lambda x: (x > 0) ** (x > 1), "takes numbers, not bool"),
        (lambda x: T.sin(T.cast(x, "int32")), "sin takes floats"),
        (lambda x: np.eye(3) @ x, "make a tensor with constant"),
        (lambda x: x @ x[0, :2], "cannot multiply"),
        (lambda x: x @ x[0, 0, ...], "a scalar is not a matrix"),
    ],
)
def test_a_mistake_is_named(definition, message):
    with pytest.raises(mlfc.Error, match=message):
        with_open_rows(definition, normal(4, 3), range(1, 5))
