"""The C examples build as their README says, and classify."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.external import tool
from tests.models import assert_same, reference

APPS = Path(__file__).parents[2] / "apps"


@pytest.mark.slow
def test_examples(tmp_path):
    settings = f"BUILD={tmp_path}", f"MLFC={sys.executable} -m mlfc"
    subprocess.run([tool("make"), "-C", APPS / "standalone", *settings], check=True)
    for name in ("firmware", "threads"):
        assert subprocess.check_output([tmp_path / name / "main"]) == b"3\n"

    with np.load(APPS / "digits" / "samples.npz") as samples:
        image = samples["images"][:1]
    command = "./main", "executor-config/graph/digits.graph", "parameters/digits.params"
    output = subprocess.check_output(command, input=image.tobytes(), cwd=tmp_path / "graph")
    expected = reference(onnx.load(APPS / "digits" / "digits.onnx"), {"image": image})
    assert_same({"probabilities": np.frombuffer(output, np.float32)[None]}, expected)
