"""What differs between releases of the dependencies. `make test-lowest` runs it on the oldest."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import mlfc
from mlfc.cli import app, main
from tests.models import Net, run

COMMANDS = [command.name for command in app.registered_commands]

# The bytes are as ONNX's description of each type gives them, so no release of onnx has a say.
NARROW = {
    "FLOAT16": (np.float16, "003c00c10038", [1, -2.5, 0.5]),
    "BFLOAT16": (ml_dtypes.bfloat16, "803f20c0003f", [1, -2.5, 0.5]),
    "FLOAT8E4M3FN": (ml_dtypes.float8_e4m3fn, "38c230", [1, -2.5, 0.5]),
    "FLOAT8E4M3FNUZ": (ml_dtypes.float8_e4m3fnuz, "40ca38", [1, -2.5, 0.5]),
    "FLOAT8E5M2": (ml_dtypes.float8_e5m2, "3cc138", [1, -2.5, 0.5]),
    "FLOAT8E5M2FNUZ": (ml_dtypes.float8_e5m2fnuz, "40c53c", [1, -2.5, 0.5]),
    "FLOAT8E8M0": (ml_dtypes.float8_e8m0fnu, "7f817e", [1, 4, 0.5]),
    "FLOAT4E2M1": (ml_dtypes.float4_e2m1fn, "d201", [1, -3, 0.5]),
    "INT4": (ml_dtypes.int4, "8107", [1, -8, 7]),
    "UINT4": (ml_dtypes.uint4, "810f", [1, 8, 15]),
}


@pytest.mark.parametrize("name", NARROW)
def test_narrow_constants_in_every_form(name, tmp_path):
    dtype, text, values = NARROW[name]
    code, data = getattr(TensorProto, name), bytes.fromhex(text)
    words = np.frombuffer(data, f"<u{np.dtype(dtype).itemsize}").tolist()
    (tmp_path / "weights").write_bytes(data)
    outside = {
        "data_location": "EXTERNAL",
        "external_data": [{"key": "location", "value": "weights"}],
    }
    forms = {"raw": {"raw_data": data}, "listed": {"int32_data": words}, "external": outside}
    tensors = [TensorProto(name=x, data_type=code, dims=[3], **forms[x]) for x in forms]

    net = Net(24)
    x = net.input(np.float32([10, 20, 30]))
    sources = [*forms, net.Constant(value=tensors[0]), net.Cast(np.float32(values), to=code)]
    sums = [net.Add(x, net.Cast(source, to=TensorProto.FLOAT)) for source in sources]
    model = net.model(*sums, "raw")
    model.graph.initializer.extend(tensors)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    *results, same = run(tmp_path / "model.onnx", net.feeds).values()
    np.testing.assert_array_equal(results, [net.feeds[x] + values] * len(sums))
    np.testing.assert_array_equal(same, np.array(values, dtype), strict=True)


def test_an_onnx_that_takes_one_type_for_another_is_refused(monkeypatch):
    """As 1.18 does, which a later install of some other package may bring back."""
    net = Net(21)
    net.Cast(net.input(np.float32([1.001])), to=TensorProto.BFLOAT16)
    monkeypatch.setattr(helper, "tensor_dtype_to_np_dtype", lambda code: np.dtype("float32"))
    with pytest.raises(mlfc.Error, match=f"onnx {onnx.__version__} .* bfloat16; upgrade onnx"):
        mlfc.build(net.model())


@pytest.fixture
def says(capsys):
    def run(*words, status):
        with pytest.raises(SystemExit) as stop:
            main(words)
        assert stop.value.code == status
        return "".join(capsys.readouterr())

    return run


def test_the_command_alone(says):
    for words, status in ((), 2), (("--help",), 0):
        assert set(COMMANDS) <= set(says(*words, status=status).split())
    assert re.fullmatch(r"mlfc \d\S+\n", says("--version", status=0))
    assert "No such command" in says("nothing", status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_wrong_usage(says, command):
    for flag in "-h", "--help":
        text = says(command, flag, status=0)
        assert text.startswith(f"Usage: mlfc {command} ") and "Options:" in text
        assert "\\[" not in text
    assert "No such option" in says(command, "--nothing", status=2)
    if command not in ("devices", "cache"):
        assert "Missing argument" in says(command, status=2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize m.onnx -o q.onnx", "Missing option '--calibration'"),
        ("project m.tar -o firmware", "Missing option '--board'"),
        ("compile m.onnx --threads many", "Invalid value for '--threads'"),
        ("compile m.onnx --max-ram much", "Invalid value for"),
        ("compile m.onnx --target", "requires an argument"),
        ("inspect a.tar b.tar", "unexpected extra argument"),
    ],
)
def test_wrong_options(says, line, message):
    assert message in says(*line.split(), status=2)
