"""Files and flags as people give them: each is understood, or gets one clear message."""

import errno
import io
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.arrays import converted
from mlfc.cli.shapes import parse_shapes
from mlfc.frontend import reader
from tests.models import Net, normal, run

X, WEIGHTS = normal(1, 4), normal(4, 300)


def product():
    net = Net()
    net.MatMul(net.input(X, "x"), WEIGHTS)
    return net.model()


def zipped(member):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as file:
        file.writestr(member, pickle.dumps({}))
    return data.getvalue()


WRONG_FILES = {
    "empty": b"",
    "cut short": product().SerializeToString()[:999],
    "web page": b"\n\n<!DOCTYPE html>\n<html><title>model.onnx</title></html>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "tf2onnx": b"\x1c\0\0\0TFL3" + bytes(40),
    "torch.onnx.export": zipped("model/data.pkl"),
    "pickle": pickle.dumps({"weight": 1}, 2),
    "Keras": b"\x89HDF\r\n\x1a\n" + bytes(40),
    "safetensors": b'\x08\0\0\0\0\0\0\0{"a":{}}',
    "unpack": zipped("model.onnx"),
}


@pytest.mark.parametrize("message", WRONG_FILES)
def test_a_file_that_is_no_model(cli, message):
    Path("m.onnx").write_bytes(WRONG_FILES[message])
    Path("m.tar").write_text("earlier")
    (line,) = cli("compile m.onnx -o m.tar", status=1).err.splitlines()
    assert line.startswith("error: m.onnx") and message in line
    assert Path("m.tar").read_text() == "earlier"


def test_external_data_in_a_cache_of_links(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    path = snapshot / "m.onnx"
    onnx.save(product(), path, save_as_external_data=True, location="m.data")
    for name, blob in (("m.onnx", "1f"), ("m.data", "2e")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    np.testing.assert_allclose(run(path, {"x": X})["t0"], X @ WEIGHTS, atol=1e-5)
    assert mlfc.quantize(path, calibration=X).float_bytes > WEIGHTS.nbytes

    (blobs / "2e").rename(tmp_path / "elsewhere")
    with pytest.raises(mlfc.ModelError, match="there is no file"):
        mlfc.build(path)
    (blobs / "2e").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(mlfc.ModelError, match="outside the model's folder"):
        mlfc.build(path)


def test_a_huge_input_or_result_is_refused():
    huge = (1 << 25, 1 << 25)
    net = Net()
    net.Relu(net.input(X, "x", ("n", "m")))
    with pytest.raises(mlfc.UnsupportedError, match=r"the input 'x' .* limit of 64 GiB"):
        mlfc.build(net.model(), shapes={"x": huge})
    net = Net()
    net.ConstantOfShape(np.array(huge), name="fill")
    with pytest.raises(mlfc.UnsupportedError, match=r"node 'fill': .* limit of 64 GiB"):
        mlfc.build(net.model())


def test_limits(monkeypatch):
    model = product()
    model.graph.initializer[0].dims[:] = [1 << 25, 1 << 25]
    with pytest.raises(mlfc.UnsupportedError, match=r"'w0' .* limit of 64 GiB"):
        mlfc.build(model)
    monkeypatch.setattr(reader, "MAX_NODES", 0)
    with pytest.raises(mlfc.UnsupportedError, match="1 nodes, past the limit"):
        mlfc.build(product())


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "free some space"),
        (MemoryError, "memory"),
    ],
)
def test_running_out_leaves_the_earlier_output(cli, monkeypatch, error, message):
    def fail(*arguments, **options):
        raise error

    mlfc.build(product()).export("m.tar")
    Path("out.npz").write_text("earlier")
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    assert message in cli("run m.tar -o out.npz", status=1).err
    assert Path("out.npz").read_text() == "earlier" and len(os.listdir()) == 2


def test_inputs_as_people_save_them(cli):
    mlfc.build(product()).export("m.tar")
    np.save("a.npy", X.astype(">f8"))
    np.savez("b.npz", X.tolist())
    Path("c.json").write_text(f'{{"x": {X.tolist()}}}', encoding="utf-16")
    Path("d.json").write_text(str(X.tolist()), encoding="utf-8-sig")
    for name in ("a.npy", "b.npz", "c.json", "d.json"):
        assert not cli(f"run m.tar -i {name} -o out.npz").err
        np.testing.assert_allclose(np.load("out.npz")["t0"], X @ WEIGHTS, atol=1e-5)
    np.save("pixels.npy", np.ones((1, 4), np.uint8))
    assert "unscaled" in cli("run m.tar -i pixels.npy").err
    np.savez("typo.npz", X=X)
    assert cli("run m.tar -i typo.npz", status=1).err.startswith("error: the model has no input")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1e39, "f4"),
        (0.5, "i1"),
        (np.nan, "i8"),
        (200, "i1"),
        (-1, "u8"),
        (2, "?"),
        (2**24 + 1, "f4"),
    ],
)
def test_a_conversion_that_would_change_a_value(value, dtype):
    assert converted([0.0, 1.0], np.dtype(dtype), "x").dtype == dtype
    with pytest.raises(mlfc.InputError, match="cannot hold its value"):
        converted([0, value], np.dtype(dtype), "x")


@pytest.mark.parametrize(
    "shape", ["[1,3,24]", "1x3x24", "1,3,24", " 1 X 3 X 24", "(1, 3, 24)", "[1 3 24]", "[1x3x24]"]
)
@pytest.mark.parametrize("name", ["x", "a/b:0", "input 1"])
def test_shapes_as_people_type_them(name, shape):
    expected = {name: (1, 3, 24), "x:1": (2,), "y": ()}
    assert parse_shapes([f"{name}:{shape} x:1:2, y:[]"]) == expected


@pytest.mark.parametrize(
    "text", ["x:1x3x", "x:-1x3", "x:1x?", "x:1.5", "x:1 3 24", "1x3", "x:[1x]"]
)
def test_shapes_that_cannot_be_read(cli, text):
    assert "cannot read" in cli(f"compile m.onnx --input-shapes '{text}'", status=2).err
