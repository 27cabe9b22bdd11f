"""`run` and `verify` take stacked samples and their labels, and print the accuracy."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from mlfc.frontend.onnx import registry
from tests.external import tool
from tests.frontend.onnx.open_sizes import parsed
from tests.frontend.onnx.test_labels import ML, model_of
from tests.models import Net

CHOSEN = np.arange(20) % 3
SAMPLES = (np.eye(3)[CHOSEN] * 3 - 1).astype(np.float32)
LABELS = np.concatenate([CHOSEN[:15], (CHOSEN[15:] + 1) % 3])
INT8 = """(int8[1,3] q) => (int8[1,3] r) <float s = {0.02}, int8 z = {-20}, float t = {0.01}> {
    x = DequantizeLinear(q, s, z)  y = Softmax(x)  r = QuantizeLinear(y, t, z) }"""


@pytest.fixture(autouse=True)
def files(cli):
    np.save("x.npy", SAMPLES)
    np.save("y.npy", LABELS)


def check(cli, model, build="", flags="--labels y.npy"):
    onnx.save(model, "m.onnx")
    cli(f"compile m.onnx {build}")
    assert cli(f"run module.tar -i x.npy {flags}").out == "accuracy: 75.00%\n"
    out = cli(f"verify m.onnx -i x.npy {build} {flags}").out
    assert out.endswith("accuracy: 75.00% by mlfc, 75.00% by onnxruntime\n")


def softmax(batch):
    return parsed(f"(float[{batch},3] x) => (y) {{ y = Softmax(x) }}")


@pytest.mark.parametrize(
    ("batch", "build"), [(1, ""), (4, ""), ("n", "--dim n=1:32"), ("n", "--dim n=1:8")]
)
def test_fixed_and_open_batches(cli, batch, build):
    check(cli, softmax(batch), build)


def test_one_hot_rows_among_other_arrays(cli):
    np.savez("y.npz", names=["a"], labels=np.eye(3)[LABELS])
    check(cli, softmax(1), flags="--labels y.npz")


@pytest.mark.parametrize("zipped", [False, True])
def test_classes_that_are_strings(cli, zipped):
    net, names = Net(), {"classlabels_strings": ["yak", "cat", "dög"]}
    line = {"coefficients": np.eye(3).ravel().tolist(), "intercepts": [0.0] * 3}
    net.LinearClassifier(net.input(SAMPLES[:1], "x"), outputs=2, **line, **names, **ML)
    net.nodes[-1].output[:] = "label", "scores"
    if zipped:
        net.ZipMap("scores", **names, **ML)
        net.nodes[-1].output[0] = "odds"
    Path("y.json").write_text(json.dumps([names["classlabels_strings"][x] for x in LABELS]))
    check(cli, model_of(net, "label", "odds" if zipped else "scores"), flags="--labels y.json")
    assert "'yak'" in cli("run module.tar -i x.npy --labels y.npy", 1).err
    np.save("y.npy", np.eye(3)[LABELS])
    assert "75.00%" in cli("run module.tar -i x.npy --labels y.npy").out


def test_floats_are_quantised_by_the_scale_of_the_port(cli):
    check(cli, parsed(INT8))
    assert "quantised q to int8" in cli("run module.tar -i x.npy -o real.npz").err
    np.save("steps.npy", (SAMPLES * 50 - 20).astype(np.int8))
    assert not cli("run module.tar -i steps.npy -o steps.npz").err
    np.testing.assert_array_equal(np.load("real.npz")["r"], np.load("steps.npz")["r"])
    for samples, status, text in [
        (SAMPLES * 2, 0, "33.3% of its values lie outside -2.16 to 2.94"),
        (SAMPLES.astype(int), 0, "as int8 steps, unscaled"),
        (SAMPLES * np.nan, 1, "holds NaN"),
    ]:
        np.save("x.npy", samples)
        assert text in cli("run module.tar -i x.npy", status).err


def test_a_quantised_lone_score_is_judged_by_its_real_value(cli):
    text = """(float[1,1] x) => (int8[1,1] r) <float s = {0.1}, int8 z = {50}> {
        r = QuantizeLinear(x, s, z) }"""
    np.save("x.npy", [[-1.0], [2.0], [-0.3], [0.3]])
    np.save("y.npy", [0, 1, 0, 0])
    check(cli, parsed(text))


def test_on_a_board(cli):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    onnx.save(parsed(INT8), "m.onnx")
    cli("compile m.onnx --target c")
    flags = "-i x.npy --labels y.npy --board cortex-m4"
    assert "accuracy: 75.00%\nframes: 20" in cli(f"run module.tar {flags}").out
    assert "accuracy: 75.00% by mlfc, 75.00% by" in cli(f"verify m.onnx {flags}").out


def test_a_build_that_differs_has_its_own_accuracy(cli, monkeypatch):
    onnx.save(softmax(1), "m.onnx")
    monkeypatch.setenv("MLFC_CACHE", "off")
    monkeypatch.setitem(registry._DEFINITIONS, ("", "Softmax"), lambda x: x * 0.0)
    result = cli("verify m.onnx -i x.npy --labels y.npy", 1)
    assert "accuracy: 30.00% by mlfc, 75.00% by onnxruntime" in result.out
    assert "on frame 0, first at the Softmax" in result.err


def test_labels_that_are_of_no_use(cli):
    onnx.save(softmax(1), "m.onnx")
    cli("compile m.onnx")
    np.save("few.npy", LABELS[:7])
    np.savez("two.npz", a=LABELS, b=LABELS)
    for flags, text in [
        ("--labels y.npy", "give those as --inputs"),
        ("-i x.npy --labels few.npy", "there are 7 labels, but the model chose 20"),
        ("-i x.npy --labels two.npz", "call them 'labels'"),
        ("-i x.npy --labels y.npy -o y.npy", "reads it"),
    ]:
        assert text in cli(f"run module.tar {flags}", 1).err
