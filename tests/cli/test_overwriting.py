"""No result is written over a file that it is made from."""

import os
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.tuning import JSONDatabase
from tests.models import Net, normal

X = normal(1, 4)


@pytest.fixture(autouse=True)
def files(cli):
    net = Net()
    # A file of zeros passes for empty tuning records.
    net.MatMul(net.input(X, "x"), np.zeros((4, 300), np.float32))
    onnx.save(net.model(), "m.onnx", save_as_external_data=True, location="w.c")
    os.symlink("w.c", "soft")
    os.link("w.c", "hard.relay")
    np.savez("x.npz", x=X)
    Path("x.json").write_text('{"x": [[1, 2, 3, 4]]}')
    Path("t.json").write_text('{"kind": "llvm"}')
    Path("records").mkdir()
    Path("records/a.jsonl").write_text("# mine\n")


@pytest.fixture
def unpacked():
    mlfc.build("m.onnx").export("m.tar")
    with tarfile.open("m.tar") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := Path("m", member.name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())


def contents():
    return {x: x.read_bytes() for x in Path().rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    "line",
    [
        "compile m.onnx -o w.c",
        "compile m.onnx -o soft",
        "compile m.onnx -o records/../w.c",
        "compile m.onnx -o w --target c --dump-code c",
        "compile m.onnx -o hard --dump-code relay",
        "compile m.onnx -o t.json --target t.json",
        "compile m.onnx -o records/a.jsonl --tuning-records records",
        "compile m.onnx -o records/a.jsonl --tuning-records records/a.jsonl",
        "quantize m.onnx --calibration x.npz -o w.c",
        "tune m.onnx --trials 1 -o soft",
        "tune m.onnx --trials 1 -o t.json --target t.json",
        "tune m.onnx --trials 1 -o x.json --constants x.json",
        "run m -o m/metadata.json",
        "run m --save-profile m/codegen/host/lib/default_lib1.o",
        "run m.tar -o new --save-profile ./new",
        "inspect m --html m/src/default.relay",
    ],
)
def test_a_command_spares_its_inputs(cli, unpacked, line):
    before = contents()
    assert "name another file" in cli(line, status=1).err
    assert contents() == before


def test_other_files_in_the_same_folders_are_replaced(cli, unpacked):
    for _ in range(2):
        cli("run m -o m/out.npz")
        cli("compile m.onnx -o records/m.tar --tuning-records records")
    assert not np.load("m/out.npz")["t0"].any()


def test_python_spares_them_too_from_any_folder():
    library, other = mlfc.build("m.onnx", records="records"), mlfc.build("m.onnx", name="other")
    result, before = mlfc.quantize("m.onnx", calibration=X), contents()
    writers = [
        library.export,
        result.export,
        lambda path: mlfc.export([other, library], path),
        lambda path: mlfc.tune("../m.onnx", records=path, trials=1),
    ]
    os.chdir("records")
    cases = [(x, path) for x in writers for path in ("../m.onnx", "../w.c", "../soft")]
    cases += [(library.export, "a.jsonl"), (writers[-1], JSONDatabase("../w.c"))]
    for write, path in cases:
        with pytest.raises(mlfc.OptionError, match="name another file"):
            write(path)
    os.chdir("..")
    assert contents() == before
