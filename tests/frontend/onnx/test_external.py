"""Where a model's external data may be, and which tensors may have some."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlfc
from mlfc.cli import main
from mlfc.frontend import read_model
from tests.frontend.onnx.test_weights import sparse_model
from tests.models import Net, i64, normal, run

X, FIRST, SECOND = normal(1, 4), normal(4, 300), normal(300, 2)


def link(path, target):
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def cached(cache, shared):
    """A model as huggingface_hub 2.8 keeps it, with these files in the store of the whole cache."""
    net = Net()
    net.MatMul(net.MatMul(net.input(X, "x"), FIRST), SECOND)
    blobs, folder = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/main/onnx"
    blobs.mkdir(parents=True)
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(net.model(), path, save_as_external_data=True, all_tensors_to_one_file=False)
    for number, name in enumerate(("model.onnx", "w0", "w1")):
        etag, digest = str(number) * 64, f"{number}f" * 32
        (folder / name).rename(blobs / etag)
        link(folder / name, f"../../../blobs/{etag}")
        if name in shared:
            (cache / "blobs" / digest[:2]).mkdir(parents=True)
            (blobs / etag).rename(cache / "blobs" / digest[:2] / digest)
            link(blobs / etag, f"../../blobs/{digest[:2]}/{digest}")
    return path


@pytest.mark.parametrize("shared", ["model.onnx w0 w1", "model.onnx", "w0 w1", "w1"])
def test_a_model_in_a_hugging_face_cache(tmp_path, shared):
    link(tmp_path / "moved", tmp_path)
    path = cached(tmp_path / "moved/hub", shared)
    (output,) = run(path, {"x": X}).values()
    np.testing.assert_allclose(output, X @ FIRST @ SECOND, atol=1e-4)
    with pytest.raises(mlfc.OptionError, match="name another file"):
        mlfc.quantize(path, calibration=X).export(path.with_name("w1"))
    for command in (["verify"], ["tune", "--tasks", "list"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([*command, str(path)])


@pytest.mark.parametrize("hop", ["snapshots/main/onnx/w0", f"blobs/{'1' * 64}"])
@pytest.mark.parametrize(
    "name", ["token", "blobs/ab/cd", "hub/x", "hub/models--c--d/blobs/x", "hub/models--a--b/refs/x"]
)
def test_a_link_to_an_unrelated_file_is_refused(tmp_path, hop, name):
    path, unrelated = cached(tmp_path / "hub", "model.onnx w0 w1"), tmp_path / name
    unrelated.parent.mkdir(parents=True, exist_ok=True)
    unrelated.write_bytes(FIRST.tobytes())
    link(tmp_path / "hub/models--a--b" / hop, unrelated)
    with pytest.raises(mlfc.ModelError, match="outside the model's folder"):
        mlfc.build(path)


def test_a_model_cannot_name_a_file_of_the_store(tmp_path):
    path = cached(tmp_path, "model.onnx w0 w1")
    model, blob = onnx.load(path, load_external_data=False), path.with_name("w0").resolve()
    for location in (blob, f"../../../../{blob.relative_to(tmp_path)}"):
        model.graph.initializer[0].external_data[0].value = str(location)
        path.write_bytes(model.SerializeToString())
        with pytest.raises(mlfc.ModelError, match="outside the model's folder"):
            mlfc.build(path)


def test_the_sources_include_the_data_of_every_kind_of_tensor(tmp_path):
    names = []

    def dense():
        names.append(f"data{len(names)}")
        tensor = TensorProto(data_location=TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=names[-1])
        return tensor

    def sparse():
        return helper.make_sparse_tensor(dense(), dense(), [1])

    def graph(*nodes):
        outputs = [onnx.ValueInfoProto(name="y")]
        return helper.make_graph(nodes, "g", [], outputs, [dense()], sparse_initializer=[sparse()])

    def node():
        held = {"a": dense(), "b": [dense()], "c": sparse(), "d": [sparse()]}
        return helper.make_node("Any", [], [], e=graph(), f=[graph()], **held)

    default = helper.make_attribute("value", dense())
    function = onnx.FunctionProto(node=[node()], attribute_proto=[default])
    model = helper.make_model(graph(node()), functions=[function])
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert read_model(path).sources == {path, *(tmp_path / name for name in names)}


def test_verify_takes_sparse_weights_from_another_file(tmp_path):
    model, _ = sparse_model(i64(1, 5))
    values = model.graph.sparse_initializer[0].values
    numpy_helper.to_array(values).tofile(tmp_path / "values")
    values.ClearField("raw_data")
    values.data_location = TensorProto.EXTERNAL
    values.external_data.add(key="location", value="values")
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["verify", str(path)])
