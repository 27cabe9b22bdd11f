"""What a module says that it was made from, and the commands that write and show it."""

import hashlib
import importlib.metadata
import io
import os
import zipfile

import numpy as np
import onnx

import mlfc
from tests.models import Net, normal


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_each_form_names_the_model_and_the_options_but_no_path(tmp_path, cli):
    net = Net()
    product = net.MatMul(net.input(normal(2, 8), "x", ["n", 8]), normal(8, 40))
    net.Mul(product, net.input(np.float32(2), "gain"))
    model, source = net.model(), tmp_path / "My-net.onnx"
    onnx.helper.set_model_props(model, {"labels": "cat\n\x1b[2Jdog"})
    onnx.save(model, source, save_as_external_data=True, location="weights.bin")
    np.savez(tmp_path / "gain.npz", gain=np.float32(2))
    for output in ("m.tar", "m.so", "m.so.1 -f so", "dist -f wheel"):
        cli(f"compile {source} --dim n=1:4 --constants {tmp_path}/gain.npz -o {output}")
    (wheel,) = tmp_path.glob("dist/my_net-0.1.0-*.whl")
    with zipfile.ZipFile(wheel) as file:
        (tmp_path / "from_wheel.so").write_bytes(file.read("my_net/lib-model.so"))

    for path in (tmp_path / x for x in ("m.tar", "m.so", "m.so.1", "from_wheel.so")):
        provenance = mlfc.load(path).provenance
        assert provenance.mlfc_version == importlib.metadata.version("mlfc")
        assert provenance.model_sha256 == sha256(source)
        assert provenance.data_sha256 == {"weights.bin": sha256(tmp_path / "weights.bin")}
        assert provenance.model_metadata == {"labels": "cat\n\x1b[2Jdog"}
        assert provenance.options["dims"] == {"n": "1:4"}
        assert provenance.options["constants"]["gain"].startswith("sha256:")
        assert os.fsencode(tmp_path) not in path.read_bytes()
        shown = cli(f"inspect {path}").out
        assert sha256(source) in shown and "labels: cat" in shown and "\x1b" not in shown


def test_the_labels_that_are_packed_with_a_tflite_file(shared):
    content = io.BytesIO(min(shared.rglob("*.tflite"), key=os.path.getsize).read_bytes())
    with zipfile.ZipFile(content, "a") as packed:
        packed.writestr("labels.txt", "yes\nno\n")
        packed.writestr("binary", b"\xff\0\1")
    annotations = mlfc.frontend.read_model(content.getvalue()).annotations
    assert annotations["labels.txt"] == "yes\nno\n"
    assert "binary" not in annotations


def test_targets_repeat_and_a_library_runs(cli):
    net = Net()
    net.Relu(net.input(normal(8), "x"))
    onnx.save(net.model(), "m.onnx")
    targets = "--target llvm --target 'llvm -mcpu=generic'"
    assert "header: m.h" in cli(f"compile m.onnx -o m.so {targets}").out
    assert "float32 [8]" in cli("run m.so").out
    assert "agrees" in cli(f"verify m.onnx {targets}").out
    assert "needs an archive" in cli("run m.so --profile", 1).err
