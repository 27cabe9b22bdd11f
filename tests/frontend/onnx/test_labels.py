"""Strings and maps, as skl2onnx writes them, come and go as in onnxruntime."""

import json
import tarfile

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlfc
from tests.frontend.onnx.test_classical import ROWS, forest
from tests.models import Net, assert_same, i64, normal, reference, run

ML = {"domain": "ai.onnx.ml"}
WORDS = ["cat", "dög", 'e"mu */']
LINE = {"coefficients": normal(9).tolist(), "intercepts": [0.1, 0.0, -0.3]}


def strings(*words):
    return np.array(words, object)


def model_of(net, *outputs, version=1):
    model = net.model(*outputs)
    model.opset_import.append(helper.make_opsetid(ML["domain"], version))
    return model


def check(net, *outputs, version=1):
    model = model_of(net, *outputs, version=version)
    before = model.SerializeToString()
    assert_same(run(model, net.feeds), reference(model, net.feeds))
    assert model.SerializeToString() == before


def classifier(labels):
    net, kinds = Net(), ("strings", "strings") if labels is WORDS else ("ints", "int64s")
    given, keys = ({f"classlabels_{kind}": labels} for kind in kinds)
    x = net.input(ROWS, declared=["n", 3])
    label, scores = net.LinearClassifier(x, outputs=2, **LINE, **given, **ML)
    return model_of(net, net.Identity(label), net.ZipMap(scores, **keys, **ML))


@pytest.mark.parametrize("target", ["llvm", "c"])
@pytest.mark.parametrize("labels", [WORDS, [7, -2, 3]])
def test_a_classifier_gives_labels_and_maps_for_any_batch(labels, target, tmp_path):
    model, path = classifier(labels), tmp_path / "model.tar"
    mlfc.build(model, dims={"n": range(1, 41)}, target=target).export(path)
    loaded = mlfc.load(path)
    for rows in (ROWS[:1], ROWS):
        assert_same(loaded.run({"x0": rows}), reference(model, {"x0": rows}))


def test_c_has_positions_and_scores_and_the_metadata_their_labels(tmp_path):
    mlfc.build(classifier(WORDS), dims={"n": 40}).export(path := tmp_path / "model.tar")
    label, scores = mlfc.load(path).run_tensors({"x0": ROWS}).values()
    np.testing.assert_array_equal(label, scores.argmax(1), strict=True)
    with tarfile.open(path) as archive:
        metadata = json.load(archive.extractfile("./metadata.json"))
    label, scores = metadata["modules"]["default"]["mlfc"]["outputs"]
    assert label["labels"] == scores["string_keys"] == WORDS


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("TreeEnsembleClassifier", forest("class", 3, normal(18))),
        (
            "SVMClassifier",
            {"coefficients": LINE["coefficients"], "rho": [0.1], "kernel_params": [0.0] * 3},
        ),
    ],
)
def test_each_classifier_may_have_strings(op, attributes):
    net = Net()
    net.node(op, net.input(ROWS), outputs=2, classlabels_strings=WORDS, **attributes, **ML)
    check(net)


def test_labels_are_picked_from_constants_and_moved():
    net = Net()
    best = net.ArgMax(net.input(ROWS), axis=1)
    picked = net.Reshape(net.ArrayFeatureExtractor(strings(*WORDS), best, **ML), i64(-1, 1))
    other = net.Constant(value=numpy_helper.from_array(strings(["yak"], ["cat"])))
    joined = net.Concat(net.Cast(picked, to=TensorProto.STRING), other, axis=0)
    check(net, joined, picked, net.Shape(joined))


def test_tables_map_to_strings_and_back():
    net = Net(19)
    table = {"keys_int64s": [3, 1, 0], "values_strings": WORDS, "default_string": "none"}
    words = net.LabelEncoder(net.input(i64([1, 7], [3, 0])), **table, **ML)
    table = {"keys_strings": ["dög", "cat"], "values_strings": ["bark", "mew"]}
    sounds = net.LabelEncoder(words, **table, **ML)
    sizes = net.LabelEncoder(sounds, keys_strings=["mew"], values_floats=[2.5], **ML)
    check(net, words, sounds, sizes, net.Equal(words, strings("cat")), version=2)


@pytest.mark.parametrize(
    ("op", "table"),
    [
        ("CategoryMapper", {"cats_strings": WORDS, "cats_int64s": [5, 0, 1]}),
        ("LabelEncoder", {"classes_strings": WORDS}),
    ],
)
def test_the_older_tables_go_both_ways(op, table):
    net, defaults = Net(), {"default_int64": 9, "default_string": "none"}
    numbers = net.node(op, net.input(strings("dög", "yak", "cat")), **table, **defaults, **ML)
    check(net, numbers, net.node(op, net.input(i64(1, 5, 4)), **table, **defaults, **ML))


def test_a_column_of_strings_is_encoded():
    net = Net()
    x = net.input(strings(["cat", "b"], ["yak", "a"], ["dög", "cat"]))
    hot = [
        net.OneHotEncoder(net.Gather(x, i64(n), axis=1), cats_strings=words, **ML)
        for n, words in enumerate([WORDS, ["a", "b"]])
    ]
    check(net, *hot)
    with pytest.raises(mlfc.InputError, match="takes only strings"):
        run(model_of(net), {x: np.zeros((3, 2), np.int64)})


def test_a_column_of_strings_may_go_unused():
    net = Net()
    net.input(strings("dropped"))
    net.Binarizer(net.input(ROWS), **ML)
    check(net)


def test_a_map_is_an_input():
    net = Net()
    net.DictVectorizer("x", string_vocabulary=WORDS, **ML)
    model, value = model_of(net), helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    described = helper.make_map_type_proto(TensorProto.STRING, value)
    model.graph.input.append(helper.make_value_info("x", described))
    feeds = {"x": {"dög": 2.5, "yak": 1.0}}
    assert_same(run(model, feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda net, x: net.Identity(x), "may hold any string"),
        (lambda net, x: net.Equal(x, net.Identity(x)), "computes with strings"),
        (lambda net, x: net.Cast(x, to=TensorProto.FLOAT), "computes with strings"),
        (lambda net, x: net.Unique(strings("b", "a")), "computes with strings"),
    ],
)
def test_what_positions_cannot_stand_for_is_refused(finish, message):
    net = Net(19)
    x = net.input(strings("cat", "yak"))
    model = model_of(net, net.OneHotEncoder(x, cats_strings=WORDS, **ML), finish(net, x))
    with pytest.raises(mlfc.UnsupportedError, match=message):
        mlfc.build(model)
