"""Operators that a user defines."""

import numpy as np
import pytest
from onnx import helper

import mlfc
from apps.custom_operator import demo
from mlfc import tensor as T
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


def _refuse(x):
    raise ValueError("x is too small")


@pytest.mark.parametrize(
    ("definition", "options", "message"),
    [
        (lambda x: T.compute(x.shape, lambda i: x[i + 1]), {}, "may be out of range"),
        (lambda x: T.reduce("sum", (), [6], lambda r: x[r]), {}, "may be out of range"),
        (lambda x: T.compute([5], lambda i: x[T.cast(x[i], "int64")]), {}, "out of range|raised"),
        (lambda x: T.reduce("mean", (), [5], lambda r: x[r]), {}, "choose one of sum"),
        (lambda x: T.compute([5], lambda i: 1.0), {}, "an element is a float"),
        (lambda x: T.exp(T.cast(x, "int32")), {}, "exp takes floats"),
        (lambda x: x + T.cast(x, "int32"), {}, "different types"),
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


def test_a_built_in_operator_stays():
    with pytest.raises(mlfc.OptionError, match="Relu is built in"):
        mlfc.register_op("Relu")
