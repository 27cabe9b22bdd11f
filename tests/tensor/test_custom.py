"""Operators that a user defines."""

from itertools import product
from operator import eq, ge, gt, le, lt, ne

import numpy as np
import pytest
from onnx import helper

import mlfc
from apps.custom_operator import demo
from mlfc import tensor as T
from mlfc.frontend.onnx import custom, registry
from mlfc.testing import enabled_devices
from tests.models import Net, i64, normal, run


def model_of(definition, *inputs, type_relation=None, outputs=1, **attributes):
    mlfc.register_op("Mine", domain="test", type_relation=type_relation)(definition)
    net = Net()
    net.Mine(*map(net.input, inputs), domain="test", name="mine", outputs=outputs, **attributes)
    model = net.model()
    model.opset_import.append(helper.make_opsetid("test", 1))
    return model, net.feeds


def results(*args, **keywords):
    return list(run(*model_of(*args, **keywords)).values())


@pytest.mark.parametrize("target", [x for x in enabled_devices() if x in ("llvm", "c")])
def test_the_correlation_fuses_and_matches_numpy(target):
    a, b, radius = normal(*demo.SHAPE), normal(*demo.SHAPE, seed=1), demo.RADIUS
    library = mlfc.build(demo.make_model(), target=target)
    assert [kernel.nodes for kernel in library.module.kernels] == [("cost", "match")]
    padded = np.pad(b, [(0, 0), (radius, radius), (radius, radius)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, a.shape[1:], (1, 2))
    expected = np.maximum((windows * a[:, None, None]).mean(0), 0)
    actual = mlfc.load(library).run({"a": a, "b": b})["match"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_demo(capsys):
    demo.main()
    assert "moved by 2 rows and -1 columns" in capsys.readouterr().out


def test_attributes_optional_inputs_and_several_outputs():
    def definition(x, bias=None, *, gains, limit=2.0):
        y = T.tanh(x * T.constant(gains, x.dtype) / limit)
        return y if bias is None else y + bias, T.cast(T.where(x > 0, 1, -1), "int8")

    x = normal(4, 3)
    y, signs = results(definition, x, gains=[1.0, 2.0, 3.0], outputs=2)
    np.testing.assert_allclose(y, np.tanh(x * [1, 2, 3] / 2), 1e-5)
    np.testing.assert_array_equal(signs, np.sign(x).astype(np.int8), strict=True)


def test_guarded_and_clamped_reads():
    def definition(x, at):
        steps = T.compute(x.shape, lambda i: T.where(i > 0, x[i] - x[i - 1], 0.0))
        return T.compute(at.shape, lambda i: steps[T.position(at[i], x.shape[0])])

    x, at = normal(40), i64(3, -5, 39, 2**40, 0, -(2**62))
    expected = np.diff(x, prepend=x[0])[at.clip(0, 39)]
    np.testing.assert_array_equal(results(definition, x, at)[0], expected)


def test_equality_compares_elements_and_tensors():
    def definition(x, labels):
        return (
            T.compute(x.shape, lambda i, j: T.where(i == j, 0.0, x[i, j])),
            T.compute(x.shape, lambda i, j: T.where(j != labels[i], x[i, j], 9.0)),
            T.compute(x.shape, lambda i, j: T.where((j == 0) | (j == 3), 0.0, x[i, j - 1])),
            T.reduce("sum", [4], [4], lambda i, r: x[i, r], where=lambda i, r: i != r),
            T.where(x == T.transpose(x, [1, 0]), x, -1.0),
            np.float32(2) != T.floor(x),
        )

    x, labels = normal(4, 4) * 2, i64(2, 0, 7, 3)
    expected = [
        np.where(np.eye(4), 0, x),
        np.where(np.arange(4) != labels[:, None], x, 9),
        np.roll(x, 1, 1) * [0, 1, 1, 0],
        x.sum(1) - x.diagonal(),
        np.where(np.eye(4), x, -1),
        np.floor(x) != 2,
    ]
    for actual, wanted in zip(results(definition, x, labels, outputs=6), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)


@pytest.mark.parametrize("x", [np.int8([-128, -1, 0, 1, 2, 3, 127]), np.array([False, True])])
def test_comparisons_are_numpys_whatever_the_number(x):
    pairs = list(product([eq, ne, lt, le, gt, ge], [1, 2.0, 2.5, -0.5, 300, -300, np.nan]))
    found = results(lambda x: [f(x, n) for f, n in pairs], x, outputs=len(pairs))
    np.testing.assert_array_equal(found, [f(x, n) for f, n in pairs], strict=True)


def test_a_type_equals_its_name_and_any_number_is_a_condition():
    def definition(x):
        assert x.dtype == "float32" and x.dtype == np.float32 and x.dtype != "int32"
        return T.where(x, T.maximum(0.5, 0.25), -1.0)

    assert results(definition, np.float32([0, -3, np.nan]))[0].tolist() == [-1, 0.5, 0.5]


def test_a_size_that_varies_compares_with_indices_and_not_in_python():
    def run_on(definition, x):
        model, _ = model_of(definition, x)
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
        return run(model, {"x0": x}, dims={"n": range(1, 9)})["t0"]

    def last(x):
        assert x.shape[0] != 9 and x.shape[0] + 1 == 1 + x.shape[0]
        return T.compute(x.shape, lambda i: T.where(x.shape[0] - 1 == i, x[i] / x.shape[0], 0.0))

    assert run_on(last, np.float32([3, 6, 9])).tolist() == [0, 0, 3]
    with pytest.raises(mlfc.UnsupportedError, match="needs a fixed size"):
        run_on(lambda x: x if x.shape[0] == 1 else -x, normal(1))


@pytest.mark.parametrize(
    "definition",
    [
        lambda a, b: a / b,
        lambda a, b: T.where(a > 0, a / b, 0),
        lambda a, b: T.reshape(a / b + 0, [2, 1]),
        lambda a, b: T.compute(a.shape, lambda i: a[i] % b[i]),
        lambda a, b: T.reduce("max", (), a.shape, lambda r: a[r] // b[r]),
    ],
)
def test_an_integer_divisor_of_zero_fails_the_run(definition):
    assert results(definition, i64(7, 9), i64(2, 3))[0].max() in (1, 3)
    with pytest.raises(mlfc.InputError, match="divided by zero"):
        results(definition, i64(7, 9), i64(2, 0))


@pytest.mark.parametrize(
    "definition",
    [
        lambda a, b: T.compute(a.shape, lambda i: T.where(b[i] != 0, a[i] / b[i], -1)),
        lambda a, b: T.where(T.equal(b, 0), -1, (a / b + 1) - 1),
    ],
)
def test_a_guarded_division_is_not_made(definition):
    assert results(definition, i64(7, 9), i64(2, 0))[0].tolist() == [3, -1]


def test_corners_in_which_numpy_is_followed():
    def definition(x, n, where=T.where):
        return (
            *(x // divisor for divisor in (0.1, -0.1, 0.0, np.inf)),
            (x > 0.5) * (x < 2),
            ~where(x > 0.5, True, False),
            x == np.float64(0.1),
            n < 2**63,
        )

    x, n = np.float32([0.1, 1, 2, -3, np.inf]), i64(2**63 - 1)
    with np.errstate(all="ignore"):
        expected = definition(x, n, np.where)
    for actual, wanted in zip(results(definition, x, n, outputs=8), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


@pytest.mark.parametrize("least", [-9, 0])
def test_a_product_of_booleans_is_whether_all_hold(least):
    (found,) = results(lambda x: T.reduce("product", (), [5], lambda r: x[r] > least), normal(5))
    np.testing.assert_array_equal(found, (normal(5) > least).all(), strict=True)


def _refuse(x):
    raise ValueError("x is too small")


@pytest.mark.parametrize(
    ("definition", "options", "message"),
    [
        (lambda x: T.compute(x.shape, lambda i: x[i + 1]), {}, "may be out of range"),
        (lambda x: T.reduce("sum", (), [6], lambda r: x[r]), {}, "may be out of range"),
        (lambda x: T.compute([5], lambda i: x[T.cast(x[i], "int64")]), {}, "with position"),
        (lambda x: T.reduce("mean", (), [5], lambda r: x[r]), {}, "choose one of sum"),
        (lambda x: T.compute([5], lambda i: 1.0), {}, "an element is a float"),
        (lambda x: T.exp(T.cast(x, "int32")), {}, "exp takes floats"),
        (lambda x: x + T.cast(x, "int32"), {}, "different types"),
        (lambda x: (x > 0) and (x < 1), {}, "no truth value"),
        (lambda x: 0 < x < 1, {}, "no truth value"),
        (lambda x: max(x, 0), {}, "no truth value"),
        (lambda x: T.compute([5], lambda i: x[i] if i == 2 else -x[i]), {}, "no truth value"),
        (lambda x: T.compute([5], lambda i: T.where(i in (1, 2), x[i], 0)), {}, "no truth value"),
        (lambda x: sum(x), {}, "cannot be iterated"),
        (lambda x: x + x[5], {}, "index 5 is out of range"),
        (lambda x: x + x[1.5], {}, "whole numbers and indices"),
        (lambda x: x + x[1, 2], {}, "is given 2 indices"),
        (lambda x: x == [1, 2, 3, 4, 5], {}, "an operand is a list"),
        (lambda x: T.compute([5], lambda i: (x * x[i])[i]), {}, "outside its own compute"),
        (lambda x: T.cast(x, "int32") * 0.5, {}, "int32 cannot hold 0.5"),
        (lambda x: T.compute([5], lambda i: i / 2), {}, "not index"),
        (lambda x: (x > 0) + (x > 1), {}, "takes numbers, not bool"),
        (lambda x: T.reduce("sum", (), [5], lambda r: x[r] > 0), {}, "takes numbers, not bool"),
        (lambda x: T.cast(x, "int32") / 2.0, {}, "would divide as integers"),
        (lambda x: T.cast(x, "uint64") < T.cast(x, "int8"), {}, "no type holds both"),
        (lambda x: ~x, {}, "takes booleans or integers"),
        (lambda x: x.shape, {}, "must return a tensor"),
        (lambda x: x.missing, {}, "raised AttributeError"),
        (lambda x, y: x, {}, "do not fit the operator"),
        (lambda x: x, {"gain": 1}, "the attribute gain is not supported"),
        (lambda x: x, {"type_relation": _refuse}, "x is too small"),
        (
            lambda x: x,
            {"type_relation": lambda x: T.TensorType((4,), x.dtype)},
            r"gives float32\[5\], but its type relation float32\[4\]",
        ),
    ],
)
def test_a_mistake_is_named(definition, options, message):
    with pytest.raises(mlfc.Error, match=f"the Mine node 'mine': .*({message})"):
        results(definition, normal(5), **options)


@pytest.mark.parametrize(("name", "domain"), [("Affine", ""), ("BiasAdd", "com.microsoft")])
def test_a_definition_outlasts_a_release_that_builds_the_operator_in(monkeypatch, name, domain):
    monkeypatch.setattr(registry, "_DEFINITIONS", dict(registry._DEFINITIONS))
    monkeypatch.setattr(custom, "custom_domains", set())
    mlfc.register_op(name, domain=domain)(lambda x: x * 3)
    net, x = Net(), normal(5)
    net.node(name, net.input(x), domain=domain)
    np.testing.assert_array_equal(*run(net.model(), net.feeds).values(), x * 3)


def test_a_built_in_operator_stays():
    with pytest.raises(mlfc.OptionError, match="Relu is built in"):
        mlfc.register_op("Relu")
