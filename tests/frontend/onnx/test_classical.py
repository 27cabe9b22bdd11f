"""The classifiers and forests that skl2onnx, XGBoost and LightGBM write, against onnxruntime."""

import numpy as np
import pytest
from onnx import numpy_helper

import mlfc
from tests.frontend.onnx.comparing import Cases, single_node
from tests.models import check, i64, normal, run

f32 = np.float32
ML = "ai.onnx.ml", 4
CASES = Cases()


def case(op, *operands, **options):
    CASES.add(op, *operands, domain=ML, **options)


ROWS = np.round(normal(40, 3))
GAPS = np.where(normal(40, 3, seed=1) > 1, f32(np.nan), ROWS)
# The second tree is only a leaf.
NODES = {
    "nodes_treeids": [0, 0, 0, 0, 0, 4, 7, 7, 7],
    "nodes_nodeids": [0, 1, 2, 3, 4, 0, 0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "BRANCH_GT", *["LEAF"] * 3, "BRANCH_EQ", "LEAF", "LEAF"],
    "nodes_featureids": [2, 0, 0, 0, 0, 0, 1, 0, 0],
    "nodes_values": [0.0, 0.0, -1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 4, 0, 0, 0, 2, 0, 0],
    "nodes_falsenodeids": [2, 0, 3, 0, 0, 0, 1, 0, 0],
    "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 1, 0, 0],
}


def forest(prefix, targets, weights):
    leaves = {"treeids": [0, 0, 0, 4, 7, 7], "nodeids": [1, 3, 4, 0, 1, 2]}
    votes = {name: np.repeat(ids, targets).tolist() for name, ids in leaves.items()}
    votes |= {"ids": [*range(targets)] * 6, "weights": weights.tolist()}
    return NODES | {f"{prefix}_{name}": values for name, values in votes.items()}


for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
    options = {"n_targets": 2, "base_values": [0.5, -1.0], "aggregate_function": aggregate}
    case("TreeEnsembleRegressor", GAPS, **forest("target", 2, normal(12)), **options)
for labels, scored, weights, options in [
    ([5, 2, 9], 3, normal(18), {"post_transform": "SOFTMAX", "base_values": [0.0, 0.3, -0.2]}),
    ([3, 8], 1, f32([0.1, 0.5, 0.3, 0.05, 0.0, 0.4]), {}),
    (
        [3, 8],
        1,
        f32([-1, 2, 0.3, -0.5, 0, 1]),
        {"post_transform": "LOGISTIC", "base_values": [0.1]},
    ),
]:
    votes = forest("class", scored, weights)
    case("TreeEnsembleClassifier", GAPS, classlabels_int64s=labels, outputs=2, **votes, **options)
for transform in ("NONE", "SOFTMAX", "LOGISTIC"):
    line = {"coefficients": normal(9).tolist(), "intercepts": [0.1, 0.0, -0.3]}
    line |= {"classlabels_ints": [4, 1, 6], "post_transform": transform}
    case("LinearClassifier", ROWS, outputs=2, **line)
case("LabelEncoder", i64([1, 7], [3, 0]), keys_int64s=[3, 1, 0], values_floats=[0.5, 2.0, -1.0])
case("LabelEncoder", GAPS, keys_floats=[np.nan, 1.0], values_int64s=[4, 5], default_int64=9)
tensors = {"keys": i64(1, 2), "values": f32([3, 4]), "default": f32([7])}
case(
    "LabelEncoder",
    i64(2, 5, 1),
    **{f"{name}_tensor": numpy_helper.from_array(x) for name, x in tensors.items()},
)
for kernel, classes in [("LINEAR", 2), ("POLY", 3), ("RBF", 4), ("SIGMOID", 2)]:
    machine = {"kernel_type": kernel, "kernel_params": [0.4, 0.3, 3.0]}
    machine["support_vectors"] = normal(classes * 6).tolist()
    line = {"coefficients": normal(classes * 2).tolist(), "rho": [0.1], "n_supports": classes * 2}
    case("SVMRegressor", ROWS, one_class=int(kernel == "SIGMOID"), **line, **machine)
    machine["coefficients"] = normal(classes * 2 * (classes - 1)).tolist()
    machine["rho"] = normal(classes * (classes - 1) // 2).tolist()
    machine |= {"vectors_per_class": [2] * classes, "classlabels_ints": [7, 3, 5, 0][:classes]}
    case("SVMClassifier", ROWS, outputs=2, **machine)
case("FeatureVectorizer", ROWS, ROWS[:, :2], inputdimensions=[2, 4], fed=2)
case("FeatureVectorizer", normal(4, 2, 3), i64(*range(8)).reshape(4, 1, 2, 1).astype(f32),
     inputdimensions=[5, 3], fed=2)  # fmt: skip
case("FeatureVectorizer", ROWS[0], ROWS[:1], inputdimensions=[3, 3], fed=2)
case("SVMRegressor", ROWS, coefficients=normal(3).tolist(), rho=[0.2], kernel_params=[0.0] * 3)
for transform in ("NONE", "SOFTMAX", "LOGISTIC"):
    options = {"outputs": 2, "post_transform": transform}
    line = {"coefficients": normal(3).tolist(), "intercepts": [0.1]}
    case("LinearClassifier", ROWS, classlabels_ints=[4, 6], **line, **options)
    for classes in (2,) if transform == "LOGISTIC" else (2, 4):
        options["classlabels_ints"] = [7, 3, 5, 0][:classes]
        for weights in (normal(classes * 3), abs(normal(classes * 3))):
            line = {"coefficients": weights.tolist(), "rho": normal(classes).tolist()}
            case("SVMClassifier", ROWS, kernel_params=[0.0] * 3, **line, **options)
        pairs = classes * (classes - 1) // 2
        machine = {"kernel_type": "RBF", "kernel_params": [0.4, 0.0, 3.0]}
        machine |= {"support_vectors": normal(classes * 6).tolist(), "rho": [0.1] * pairs}
        machine["coefficients"] = normal(classes * 2 * (classes - 1)).tolist()
        machine["vectors_per_class"] = [2] * classes
        case("SVMClassifier", ROWS, **machine, **options)
        machine |= {"prob_a": (normal(pairs) - 3).tolist(), "prob_b": normal(pairs).tolist()}
        case("SVMClassifier", ROWS, **machine, **options)
for transform, x in [("SOFTMAX_ZERO", ROWS[ROWS.any(1)]), ("PROBIT", (ROWS + 4) / 8.5)]:
    line = {"coefficients": np.eye(3).ravel().tolist(), "intercepts": [0.0] * 3}
    case("LinearClassifier", x, classlabels_ints=[4, 1, 6], post_transform=transform, outputs=2,
         **line)  # fmt: skip

OPERATORS = CASES.operators


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_agrees_with_onnxruntime(model, feeds):
    check(model, feeds)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"classlabels_int64s": [0, 1], "nodes_truenodeids": [9] * 9}, "an id is outside"),
        ({"classlabels_int64s": [0, 1], "nodes_truenodeids": [0] * 9}, "a tree has a cycle"),
        ({"classlabels_int64s": [0, 1], "class_ids": [0]}, "differ in length"),
    ],
)
def test_a_forest_that_cannot_be_compiled_is_refused(change, message):
    attributes = forest("class", 1, normal(6)) | change
    with pytest.raises(mlfc.Error, match=message):
        run(*single_node("TreeEnsembleClassifier", ROWS, domain=ML, outputs=2, **attributes))
