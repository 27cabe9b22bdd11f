"""A built wheel works away from the checkout, with its templates and C runtime."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.external import tool
from tests.models import Net, normal

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow

USE = """
import sys, numpy, mlfc, mlfc.cli
assert mlfc.__file__.startswith(sys.argv[1]), mlfc.__file__
for target, executor in (("llvm", "aot"), ("c", "graph"), ("c", "aot")):
    mlfc.build("m.onnx", target=target, executor=executor).export("m.tar")
    numpy.save(f"out-{target}-{executor}", mlfc.load("m.tar").run({"x": numpy.load("x.npy")})["t0"])
mlfc.cli.main(["project", "m.tar", "--board", "cortex-m4", "-o", "firmware"])
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A wheel of pure Python is installed by unpacking it."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("mlfc-*-py3-none-any.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_it_holds_every_file_of_the_package(installed):
    def files(root):
        paths = (x for x in (root / "mlfc").rglob("*") if x.is_file() and x.suffix != ".pyc")
        return {str(path.relative_to(root)) for path in paths}

    assert "mlfc/py.typed" in files(installed) and files(installed) == files(ROOT)
    (info,) = installed.glob("*.dist-info")
    assert "Apache License" in (info / "licenses/LICENSE").read_text()
    assert "mlfc = mlfc.cli:main" in (info / "entry_points.txt").read_text()


def test_it_compiles_runs_and_writes_a_project(installed, tmp_path):
    tool("cc")
    net, x, weights = Net(), normal(2, 8), normal(8, 4)
    net.MatMul(net.input(x, "x"), weights)
    onnx.save(net.model(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    subprocess.run(
        [sys.executable, "-c", USE, installed], cwd=tmp_path, env=environment, check=True
    )
    results = [np.load(path) for path in tmp_path.glob("out-*.npy")]
    np.testing.assert_allclose(results, [x @ weights] * 3, atol=1e-5)
    assert (tmp_path / "firmware/Makefile").is_file()
