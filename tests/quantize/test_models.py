"""`mlfc.quantize` on transformers, scikit-learn's pipelines and operators of the user's."""

from collections import UserDict

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import mlfc
from mlfc import tensor as T
from mlfc.frontend.onnx import registry
from tests.models import Net, normal, reference, run

IDS = np.random.default_rng(0).integers(0, 50, (12, 6))


def encoder(opset=17):
    """Its sizes fill no whole number of blocks."""
    net = Net(opset)
    x = net.Gather(normal(50, 72), net.input(IDS[:1], "ids", ("batch", 6)))
    x = net.Relu(net.MatMul(x, normal(72, 40, seed=1) / 8, name="up"))
    x = net.Reshape(x, np.array([-1, 240]))
    net.Gemm(x, normal(24, 240) / 15, normal(24), transB=1, alpha=0.5, name="head")
    return onnx.shape_inference.infer_shapes(net.model())


@pytest.mark.parametrize(
    ("mode", "bits", "opset", "error", "size"),
    [
        ("dynamic", 8, 17, 0.02, 0.45),
        ("dynamic", 8, 18, 0.02, 0.45),
        ("weights", 8, 11, 0.02, 0.35),
        ("dynamic", 4, 17, 0.15, 0.25),
        ("weights", 4, 17, 0.15, 0.25),
    ],
)
def test_modes_that_need_no_calibration(mode, bits, opset, error, size):
    model, feeds = encoder(opset), {"ids": IDS}
    result = mlfc.quantize(model, mode=mode, bits=bits, evaluation=feeds)
    assert len(result.model) < size * result.float_bytes
    assert result.model == mlfc.quantize(model, mode=mode, bits=bits).model
    onnx.checker.check_model(result.model)
    (exact,), (ours,) = (
        reference(model, feeds).values(),
        run(result.model, feeds, dims={"batch": 12}).values(),
    )
    measured = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert measured < error and [*result.output_errors.values()] == [pytest.approx(measured, 0.1)]


def test_dynamic_rows_do_not_spoil_each_other():
    net = Net()
    net.MatMul(net.input(normal(3, 32), "x"), normal(32, 8))
    x = normal(3, 32) * np.float32([[1e6], [1], [0]])
    (exact,) = reference(net.model(), {"x": x}).values()
    (ours,) = run(mlfc.quantize(net.model(), mode="dynamic").model, {"x": x}).values()
    assert (np.linalg.norm(ours - exact, axis=1) <= 0.02 * np.linalg.norm(exact, axis=1)).all()


def test_a_ruined_model_names_the_mode_that_works(tmp_path):
    net = Net()
    x = net.MatMul(net.input(normal(1, 2, 32), "x"), normal(32, 32))
    net.MatMul(net.Slice(x, *np.array([[1], [2], [1]])), normal(32, 8))
    data = normal(20, 2, 32) * np.float32([[1000], [1]])
    result = mlfc.quantize(net.model(), calibration=data)
    with pytest.raises(mlfc.Error, match=r'The mode "dynamic" in 8 bits .* works'):
        result.export(tmp_path / "int8.onnx")


def mlp():
    return MLPClassifier((8,), solver="lbfgs", max_iter=30, random_state=0)


FLOWERS, KINDS = load_iris(return_X_y=True)
UNLIKE = np.float32(FLOWERS * [1000, 1, 0.01, 1])
GAPS = np.where(np.arange(600).reshape(150, 4) % 23, UNLIKE, np.float32(np.nan))
PIPELINES = {
    "mlp": ([StandardScaler(), mlp()], UNLIKE, KINDS),
    "doubles": ([StandardScaler(), mlp()], np.float64(UNLIKE), KINDS),
    "two classes": ([MinMaxScaler(), mlp()], UNLIKE, np.minimum(KINDS, 1)),
    "gaps": ([SimpleImputer(), StandardScaler(), mlp()], GAPS, KINDS),
    "strings": ([StandardScaler(), LogisticRegression()], UNLIKE, np.array([*"abc"])[KINDS]),
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", PIPELINES)
def test_classifiers(name, caplog):
    steps, x, labels = PIPELINES[name]
    pipeline = make_pipeline(*steps).fit(x[::2], labels[::2])
    given = {"calibration": x[::2], "evaluation": x[1::2], "labels": labels[1::2]}
    result = mlfc.quantize(to_onnx(pipeline, x[:1]), **given)
    assert result.float_accuracy == pipeline.score(x[1::2], labels[1::2])
    ours = run(result.model, {"X": x[1::2]}, shapes={"X": (75, 4)})["output_label"]
    assert np.mean(ours == labels[1::2]) == result.accuracy > result.float_accuracy - 0.03
    assert "Gemm" not in caplog.text and "MatMul" not in caplog.text


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_pipeline_with_int8_ports(caplog):
    x = np.float32(FLOWERS)
    model = to_onnx(make_pipeline(StandardScaler(), mlp()).fit(x, KINDS), x[:1])
    result = mlfc.quantize(model, calibration=x, labels=KINDS, io="int8")
    outputs = mlfc.build(result.model, shapes={"X": (1, 4)}, target="c").module.outputs
    assert [y.dtype for y in outputs] == [np.int64, np.int8] and not caplog.messages
    assert result.accuracy > 0.9
    model = to_onnx(make_pipeline(StandardScaler(), mlp()).fit(UNLIKE, KINDS), x[:1])
    assert "int8 ports ruin" in mlfc.quantize(model, calibration=UNLIKE, io="int8").ruin


def test_an_output_for_each_class():
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(UNLIKE, KINDS)
    model = to_onnx(pipeline, UNLIKE[:1], options={"zipmap": "columns"})
    result = mlfc.quantize(model, calibration=UNLIKE[::2], evaluation=UNLIKE, labels=KINDS)
    assert result.float_accuracy == pipeline.score(UNLIKE, KINDS)


def test_the_columns_of_a_data_frame_are_inputs():
    class Frame(UserDict):
        columns = ("a", "b")

    net, (a, b) = Net(), normal(2, 20, 1)
    net.MatMul(net.Concat(net.input(a[:1], "a"), net.input(b[:1], "b"), axis=1), normal(2, 3))
    forms = [Frame(a=a.ravel(), b=b.ravel()), {"a": a, "b": b}]
    assert len({mlfc.quantize(net.model(), calibration=x).model for x in forms}) == 1


def test_features_of_unlike_sizes_are_named_as_the_cause():
    net = Net()
    net.MatMul(net.input(UNLIKE[:1], "x"), normal(4, 3) / np.float32([[1000], [1], [0.01], [1]]))
    assert "so scale them" in mlfc.quantize(net.model(), calibration=UNLIKE).ruin


def test_a_regressor_has_an_error_and_no_agreement():
    model = to_onnx(make_pipeline(StandardScaler(), Ridge()).fit(UNLIKE, KINDS), UNLIKE[:1])
    result = mlfc.quantize(model, calibration=UNLIKE)
    assert 0 < result.output_errors["variable"] < 0.03 and result.agreement is None


@pytest.mark.parametrize("mode", ["static", "weights"])
def test_a_tree_has_nothing_to_quantise(mode):
    model = to_onnx(DecisionTreeClassifier().fit(UNLIKE, KINDS), UNLIKE[:1])
    with pytest.raises(mlfc.UnsupportedError, match="nothing to quantise"):
        mlfc.quantize(model, calibration=UNLIKE, mode=mode)


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_operators_of_the_user_s(mode, monkeypatch, caplog):
    monkeypatch.setattr(registry, "_DEFINITIONS", dict(registry._DEFINITIONS))
    mlfc.register_op("Snake", domain="com.example")(lambda x, a: x + T.sin(x * a) ** 2)
    first, second, rates, data = normal(8, 16) / 3, normal(16, 4), normal(16) / 4, normal(60, 8)
    net = Net()
    x = net.Snake(
        net.MatMul(net.input(data[:1], "x", ("n", 8)), first), rates, domain="com.example"
    )
    net.Snake(net.MatMul(x, second), rates[:4], domain="com.example")
    model = net.model()
    model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))
    result = mlfc.quantize(model, calibration=data, evaluation=data[40:], mode=mode)

    def snake(x, a):
        return x + np.sin(x * a) ** 2

    exact = snake(snake(data[40:] @ first, rates) @ second, rates[:4])
    (ours,) = run(result.model, {"x": data[40:]}, dims={"n": 20}).values()
    error = np.linalg.norm(ours - exact) / np.linalg.norm(exact)
    assert [*result.output_errors.values()] == [pytest.approx(error, 0.05)] and 0 < error < 0.1
    assert len(result.layer_errors) == 2 and "MatMul" not in caplog.text
