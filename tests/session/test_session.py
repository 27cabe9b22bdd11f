"""`mlfc.InferenceSession`, beside onnxruntime's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import mlfc
from tests.models import Net, assert_same, i64, normal, reference


def check(session, model, feeds):
    names = [x.name for x in session.get_outputs()]
    assert_same(dict(zip(names, session.run(None, feeds), strict=True)), reference(model, feeds))


@pytest.fixture
def compiled(caplog):
    """What each build so far was for."""
    return lambda: [x.split(" for ", 1)[1] for x in caplog.messages if "is compiling" in x]


@pytest.fixture(scope="module")
def model():
    net = Net()
    product = net.MatMul(net.input(normal(2, 4), "x", ["rows", 4]), normal(4, 3))
    return net.model(net.Mul(product, net.input(normal(2, 1), "mask", ["rows", 1])), product)


def rows(count):
    return {"x": normal(count, 4, seed=count), "mask": normal(count, 1)}


def classifier():
    net = Net()
    word = net.input(np.array(["b", "a"], object), "word", [-1])
    ml = {"domain": "ai.onnx.ml"}
    codes = net.LabelEncoder(word, keys_strings=["a", "b"], values_floats=[0.5, 2.0], **ml)
    scores = net.Mul(net.Unsqueeze(codes, i64(1)), net.input(normal(2), "weights"))
    names = net.LabelEncoder(codes, keys_floats=[0.5], values_strings=["half"], **ml)
    model = net.model(net.ZipMap(scores, classlabels_strings=["no", "yes"], **ml), names, scores)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(2, seed=5), "weights"))
    helper.set_model_props(model, {"labels": "no\nyes"})
    model.producer_name, model.doc_string = "maker", "what it does"
    return model, net.feeds


def test_it_describes_a_model_as_onnxruntime_does(model):
    for data in model.SerializeToString(), classifier()[0].SerializeToString():
        ours, theirs = mlfc.InferenceSession(data), onnxruntime.InferenceSession(data)
        for method in "get_inputs", "get_outputs", "get_overridable_initializers":
            ports = (getattr(session, method)() for session in (ours, theirs))
            mine, wanted = ([(x.name, x.type, x.shape) for x in found] for found in ports)
            assert mine == wanted
        meta = theirs.get_modelmeta()
        assert all(getattr(meta, k) == x for k, x in vars(ours.get_modelmeta()).items())
        assert ours.get_provider_options() == theirs.get_provider_options()
        assert ours.get_providers() == theirs.get_providers()
        ours.get_inputs()[0].shape[0] = 7
        assert ours.get_inputs()[0].shape[0] != 7


def test_strings_maps_and_an_overridden_initializer():
    model, feeds = classifier()
    session = mlfc.InferenceSession(model.SerializeToString())
    for given in {"word": feeds["word"]}, feeds, {**feeds, "weights": normal(2, seed=9)}:
        check(session, model, given)
    assert session.run(["t3"], {"word": ["a", "c"]})[0].tolist() == ["half", "_Unused"]


def test_it_widens_from_several_threads_and_a_second_process_starts_from_there(
    model, compiled, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path / "cache"))
    onnx.save(model, tmp_path / "m.onnx")
    session = mlfc.InferenceSession(tmp_path / "m.onnx")
    assert compiled() == []
    check(session, model, rows(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(session, model, rows(n)), [*range(1, 9)] * 3))
    assert compiled() == ["x:[2,4], mask:[2,1]", "x:[1:32,4], mask:[1:32,1]"]
    np.savez(tmp_path / "feeds.npz", **rows(2))
    script = f"""
import sys; sys.path.insert(0, {str(Path(mlfc.__file__).parents[1])!r})
import numpy, mlfc
session = mlfc.InferenceSession("m.onnx")
numpy.save("y.npy", session.run(["t0"], dict(numpy.load("feeds.npz")))[0])
assert [x.model.inputs[0].shape for x in session._builds._loaded] == [(32, 4)]
assert not {{"onnx", "onnxruntime", "mlfc.tir", "mlfc.relay_ir"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), reference(model, rows(2))["t0"], 1e-5)
    # Sizes of one name need not agree.
    check(session, model, {**rows(5), "mask": normal(1, 1)})
    check(session, model, rows(6))
    assert len(compiled()) == 3


def test_an_axis_that_cannot_take_a_range_is_compiled_for_each_size(compiled):
    net = Net()
    net.DFT(net.input(normal(1, 4, 1), "x", ["batch", "length", 1]))
    session = mlfc.InferenceSession(net.model().SerializeToString())
    for batch, length in (1, 4), (2, 6), (3, 6), (5, 8), (1, 4), (9, 6):
        check(session, net.model(), {"x": normal(batch, length, 1)})
    assert compiled()[-2:] == ["x:[1:32,6,1]", "x:[1:32,8,1]"]


def test_a_size_of_one_that_changes_a_rank_leaves_the_others_a_range(compiled):
    net = Net()
    net.Squeeze(net.input(normal(2, 3), "x", ["n", 3]))
    session = mlfc.InferenceSession(net.model().SerializeToString())
    for size in 2, 1, 4, 5, 1, 8:
        check(session, net.model(), {"x": normal(size, 3)})
    assert compiled()[-1] == "x:[2:8,3]"


def test_inputs_whose_values_decide_shapes(compiled):
    net = Net(18)
    net.ReduceSum(net.input(normal(2, 3), "x"), net.input(i64(0), "axes"), keepdims=0)
    session = mlfc.InferenceSession(net.model().SerializeToString())
    for axis in 0, 1, 0, 1:
        check(session, net.model(), {"x": normal(2, 3, seed=axis), "axes": i64(axis)})
    assert compiled()[1:] == ["x:[2,3], this value of 'axes'"] * 2


def test_the_limit_of_a_size_that_data_decides_grows_unless_it_is_given(
    compiled, tmp_path, monkeypatch
):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path))
    net = Net()
    total = net.ReduceSum(net.input(i64(2, 3), "x"), keepdims=0)
    net.Range(np.int64(0), total, np.int64(1))
    for _ in range(2):
        session = mlfc.InferenceSession(net.model().SerializeToString())
        for size in 2, 900, 3000, -7:
            check(session, net.model(), {"x": i64(size, 3)})
        assert compiled()[1:] == [
            f"x:[2], sizes up to {n} where data decides" for n in (1024, 4096)
        ]
    session = mlfc.InferenceSession(net.model().SerializeToString(), bounds={"t1": (9,)})
    check(session, net.model(), net.feeds)
    with pytest.raises(mlfc.InputError, match="exceeds the bounds"):
        session.run(None, {"x": i64(5, 5)})


def test_the_usual_arguments_and_a_file_that_goes(model, tmp_path, caplog):
    options, path = onnxruntime.SessionOptions(), tmp_path / "m.onnx"
    options.intra_op_num_threads = 1
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    onnx.save(model, path)
    session = mlfc.InferenceSession(str(path), options, providers, disabled_optimizers=[])
    assert "no CUDAExecutionProvider" in caplog.text and session.get_session_options() is options
    path.unlink()
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(normal(1, 4)), "mask": [[2]]}
    product, result = session.run(["t0", "t1"], feeds, onnxruntime.RunOptions())
    np.testing.assert_array_equal(result, 2 * product)
    onnx.save(model, path)
    session = mlfc.InferenceSession(path)
    path.write_bytes(b"another")
    with pytest.raises(mlfc.ModelError, match="written over"):
        session.run(None, rows(1))


def test_wrong_calls_compile_nothing(model, compiled):
    session = mlfc.InferenceSession(model.SerializeToString())
    for message, arguments in {
        "'mask' is missing": (None, {"x": normal(1, 4)}),
        "no input 'y'": (None, {**rows(1), "y": normal(1)}),
        "has dtype float64": (None, {**rows(1), "x": np.ones((1, 4))}),
        r"declares \('rows', 4\)": (None, {**rows(1), "x": normal(1, 5)}),
        r"has shape \(4,\)": (None, {**rows(1), "x": normal(4)}),
        "give a dict": (None, [normal(1, 4)]),
        "some of": (["y"], rows(1)),
        "output_names is 't0'": ("t0", rows(1)),
    }.items():
        with pytest.raises(mlfc.InputError, match=message):
            session.run(*arguments)
    with pytest.raises(mlfc.UnsupportedError, match="call run"):
        session.io_binding()
    assert compiled() == []


def test_what_no_build_could_run_is_refused_at_once(tmp_path):
    unknown, listed = Net(), Net()
    unknown.StringSplit(unknown.input(normal(2)))
    listed.SequenceConstruct(listed.input(normal(2)))
    for message, net in {"StringSplit": unknown, r"seq\(tensor\(float\)\)": listed}.items():
        with pytest.raises(mlfc.UnsupportedError, match=message):
            mlfc.InferenceSession(net.model().SerializeToString())
    for source in tmp_path / "missing.onnx", tmp_path, b"text":
        with pytest.raises(mlfc.ModelError):
            mlfc.InferenceSession(source)
