"""The commands over the real compiler and runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from mlfc.mlf import read_archive

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
dense (float[batch, 2] x) => (float[batch, 3] y) <float[2, 3] w = {1, 2, -3, 4, 5, -6}> {
    product = MatMul(x, w)
    y = Relu(product)
}
"""


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")


@pytest.mark.parametrize("flags", ["--dim batch=2", "--input-shapes x:[2,2] --executor graph"])
def test_compile_then_run(cli, flags):
    np.savez("in.npz", x=np.float32([[1, 1], [-1, 0]]))
    assert not cli(f"compile m.onnx -o m.tar {flags}").err
    cli("run m.tar --inputs in.npz --outputs out.npz --threads 2")
    with np.load("out.npz") as outputs:
        assert outputs["y"].tolist() == [[5, 7, 0], [0, 0, 3]]


def test_an_unfixed_batch_gets_one_note(cli):
    (note,) = cli("compile m.onnx").err.splitlines()
    assert note.startswith("note: ") and "batch" in note


def test_tvmcs_line_gives_what_firmware_expects(cli):
    cli(
        "compile m.onnx --target=c --runtime=crt --executor=aot --executor-aot-interface-api=c "
        "--executor-aot-unpacked-api=1 --pass-config tir.disable_vectorize=1 "
        "--output-format=mlf -o m.tar"
    )
    assert set(read_archive("m.tar")[0].files) >= {
        "codegen/host/include/tvmgen_default.h",
        "codegen/host/src/default_lib0.c",
        "codegen/host/src/default_lib1.c",
        "parameters/default.params",
        "src/default.relay",
    }


def test_dumped_code(cli):
    cli("compile m.onnx -o m.tar --dump-code relay,tir,ll,asm")
    assert "def @main(" in Path("m.tar.relay").read_text()
    assert "define " in Path("m.tar.ll").read_text()
    assert Path("m.tar.tir").stat().st_size and Path("m.tar.asm").stat().st_size


def test_users_errors_are_messages(cli):
    np.savez("wrong.npz", x=np.zeros((5, 5), np.float32))
    cli("compile m.onnx -o m.tar")
    for line in ("compile absent.onnx", "compile m.tar", "run m.onnx", "run m.tar -i wrong.npz"):
        assert cli(line, status=1).err.startswith("error: ")


def test_running_never_imports_onnx(cli):
    cli("compile m.onnx -o m.tar")
    command = [sys.executable, "-X", "importtime", "-m", "mlfc", "run", "m.tar", "--print-top", "1"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and "onnx" not in imported
    assert result.stdout.startswith("y: index and value")
