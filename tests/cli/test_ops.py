"""`--ops FILE.py`."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.models import Net, normal

X = normal(4, 8)
DEFINITION = """\
import mlfc
from gains import GAIN

@mlfc.register_op("Gain", domain="cli.example")
def gain(x):
    return x * GAIN
"""


@pytest.fixture(autouse=True)
def files(cli, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    net = Net()
    net.Gain(net.input(X), domain="cli.example")
    model = net.model()
    model.opset_import.append(helper.make_opsetid("cli.example", 1))
    onnx.save(model, "model.onnx")
    np.save("x.npy", X)
    Path("mine").mkdir()
    Path("mine/ops.py").write_text(DEFINITION)
    Path("mine/gains.py").write_text("GAIN = 2.0")


def computed(cli, flags="--ops mine/ops.py"):
    cli(f"compile model.onnx {flags}")
    cli("run module.tar -i x.npy -o y.npz")
    (y,) = np.load("y.npz").values()
    return y


def test_an_edit_takes_effect_in_spite_of_the_cache(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFC_CACHE", str(tmp_path / "cache"))
    np.testing.assert_array_equal(computed(cli), X * 2)
    Path("mine/gains.py").write_text("GAIN = 3.0")
    np.testing.assert_array_equal(computed(cli), X * 3)
    Path("mine/ops.py").write_text(DEFINITION.replace("*", "+"), "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(computed(cli), X + 3)


def test_each_file_has_its_own_neighbours_and_the_last_wins(cli):
    Path("ops.py").write_text(DEFINITION)
    Path("gains.py").write_text("GAIN = 5.0")
    np.testing.assert_array_equal(computed(cli, "--ops mine/ops.py --ops ops.py"), X * 5)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("ops", b"x = 1\ndef f(:\n", "mine/ops.py, line 2: SyntaxError: "),
        ("ops", b"\n\nimport absent\n", "mine/ops.py, line 3: ModuleNotFoundError: No module"),
        ("ops", b"import json\njson.loads('')", "mine/ops.py, line 2: JSONDecodeError"),
        ("ops", b"raise SystemExit(0)", "mine/ops.py, line 1: SystemExit"),
        ("ops", b"import mlfc\nmlfc.register_op('Relu')", "line 2: Relu is built in"),
        ("ops", "x = 1".encode("utf-16"), "is not Python in UTF-8"),
        ("ops", b"", "it is empty"),
        ("gains", b"\nGAIN = 1 / 0", "gains.py, line 2: ZeroDivisionError"),
        ("gains", b"GAIN = [1]", "make it a tensor with constant (mine/ops.py, line 6)"),
        ("ops", DEFINITION.replace("x * GAIN", "y").encode(), "defined (mine/ops.py, line 6)"),
        ("gains", b"\nGAIN = = 0", "gains.py, line 2: SyntaxError"),
    ],
)
def test_an_error_names_its_file_and_line(cli, file, text, message):
    Path(f"mine/{file}.py").write_bytes(text)
    assert message in cli("compile model.onnx --ops mine/ops.py", 1).err


@pytest.mark.parametrize("command", ["compile", "verify", "tune --tasks list"])
def test_a_missing_file(cli, command):
    assert "cannot read absent.py" in cli(f"{command} model.onnx --ops absent.py", 1).err


@pytest.mark.parametrize("command", ["compile", "tune"])
@pytest.mark.parametrize("file", ["mine/ops.py", "mine/gains.py"])
def test_no_output_overwrites_the_files(cli, command, file):
    before = Path(file).read_text()
    assert "reads it" in cli(f"{command} model.onnx --ops mine/ops.py -o {file}", 1).err
    assert Path(file).read_text() == before


def test_tuning_measures_the_operator(cli):
    assert "1 trials;" in cli("tune model.onnx --ops mine/ops.py -o r.jsonl --trials 1").out
    flags = "--ops mine/ops.py --tuning-records r.jsonl"
    np.testing.assert_array_equal(computed(cli, flags), X * 2)


def test_an_unknown_operator_names_the_flag(cli):
    model = onnx.load("model.onnx")
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, "model.onnx")
    assert "--ops" in cli("compile model.onnx", 1).err
