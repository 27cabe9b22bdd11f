"""Weights that are sparse, or in other files."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import mlfc
from tests.models import Net, i64, normal, run


def sparse_model(indices):
    net = Net()
    net.Add(net.input(np.zeros((2, 3), np.float32)), "w")
    model = net.model()
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    return model, net.feeds


@pytest.mark.parametrize("indices", [i64(1, 5), i64([0, 1], [1, 2])])
def test_a_sparse_initializer(indices):
    np.testing.assert_array_equal(run(*sparse_model(indices))["t0"], [[0, 5, 0], [0, 0, 7]])


@pytest.mark.parametrize("indices", [i64(1, 6), i64(-1, 2), i64([0, 3], [1, 2]), i64(1)])
def test_a_damaged_sparse_initializer(indices):
    with pytest.raises(mlfc.ModelError, match="'w' is damaged"):
        run(*sparse_model(indices))


def external_model(folder, array, **entries):
    """A model that gives, as floats, weights that it expects in another file."""
    net = Net(21)
    net.Cast(array, to=TensorProto.FLOAT)
    model = net.model()
    (tensor,) = model.graph.initializer
    data, tensor.data_location = tensor.raw_data, TensorProto.EXTERNAL
    tensor.ClearField("raw_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx", data


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_weights_past_two_gigabytes(tmp_path, dtype):
    array, offset = np.arange(-3, 4).astype(dtype), 2**31 + 5
    path, data = external_model(tmp_path, array, location="data", offset=offset)
    with (tmp_path / "data").open("wb") as file:
        file.seek(offset)  # A hole, which takes no room.
        file.write(data)
    np.testing.assert_array_equal(run(path, {})["t0"], np.arange(-3, 4))


def test_weights_stay_inside_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "data"
    for location in ("../data", outside, "link"):
        path, data = external_model(folder, normal(4), location=location)
        outside.write_bytes(data)
        if location == "link":
            (folder / "link").symlink_to(outside)
        with pytest.raises(mlfc.ModelError, match="outside the model's folder"):
            mlfc.build(path)


@pytest.mark.parametrize(
    "entries", [{"offset": 1}, {"offset": -1}, {"length": 12}, {"offset": "x"}]
)
def test_weights_that_the_file_does_not_hold(tmp_path, entries):
    path, data = external_model(tmp_path, normal(4), location="data", **entries)
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(mlfc.ModelError, match="'w0' is damaged"):
        mlfc.build(path)
