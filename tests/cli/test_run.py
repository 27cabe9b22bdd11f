"""What `mlfc run` feeds a model, and how it shows the results."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mlfc
from tests.mlf.modules import tensor


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Stands in for the runtime, and records the inputs of each run."""
    seen = []

    def run(arrays):
        seen.append(arrays)
        return {"file": np.float32([[0.25, np.nan, 0.5], [3, 2, 1]]), "a/b:0": np.array(True)}

    inputs = tensor("x", (50,)), tensor("ids", (), "int64")
    outputs = tensor("file", (2, 3)), tensor("a/b:0", (), "bool")
    model = SimpleNamespace(inputs=inputs, outputs=outputs, run_tensors=run)
    monkeypatch.setitem(vars(mlfc), "load", lambda path, threads, name: model)
    return seen


def test_arrays_go_in_and_out_by_name(cli, calls):
    np.savez_compressed("in.npz", x=np.ones(50, np.float32), ids=7)
    result = cli("run m.tar -i in.npz -o results")
    assert (result.out, result.err, calls[0]["ids"]) == ("", "", 7)
    with np.load("results") as saved:
        assert list(saved) == ["file", "a/b:0"] and saved["file"][1].tolist() == [3, 2, 1]


def test_missing_inputs_are_filled(cli, calls):
    np.savez("in.npz", ids=7)
    assert "filled x with ones" in cli("run m.tar -i in.npz --fill-mode ones").err
    assert "file: float32 [2, 3]" in cli("run m.tar").out
    cli("run m.tar")
    ones, random, again = calls
    assert ones["x"].tolist() == [1] * 50 and ones["ids"] == 7
    assert (random["x"].dtype, random["ids"].dtype) == (np.float32, np.int64)
    assert random["x"].std() > 0.3 and np.array_equal(random["x"], again["x"])


def test_top_values_of_each_row(cli):
    assert [line.split() for line in cli("run m.tar --print-top 2").out.splitlines()] == [
        ["file[0]:", "index", "and", "value"],
        ["2", "0.5"],
        ["0", "0.25"],
        ["file[1]:", "index", "and", "value"],
        ["0", "3.0"],
        ["1", "2.0"],
    ]


def test_timing_follows_one_warm_up(cli, calls):
    assert re.match(r"median [\d.]+ ms", cli("run m.tar --print-time --repeat 3 --number 2").out)
    assert len(calls) == 7


def test_files_that_are_not_plain_arrays(cli):
    Path("text.npy").write_text("1 2 3")
    Path("ragged.json").write_text("[[1], [2, 3]]")
    np.savez("objects.npz", x=np.array([{}]))
    Path("cut.npz").write_bytes(Path("objects.npz").read_bytes()[:100])
    for name in ("text.npy", "ragged.json", "objects.npz", "cut.npz"):
        assert "numpy.savez" in cli(f"run m.tar -i {name}", status=1).err
