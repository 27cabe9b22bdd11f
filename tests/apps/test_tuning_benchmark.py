"""The tuning benchmark's commands run, on a small model and a small budget."""

import numpy as np
import pytest

from apps.benchmarks.tuning import main
from tests.tuning.support import matmuls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("gain --seconds 2 --points 1 --plot plot.svg", "| small | "),
        ("poor --seconds 2", "of the normal untuned build's"),
        ("search --tasks 0 --sample 3 --trials 2", "| 0_matmul_relu | 3 | "),
    ],
)
def test_a_command_prints_its_figures(tmp_path, monkeypatch, capsys, arguments, expected):
    net = matmuls(32, 48)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.onnx").write_bytes(net.model().SerializeToString())
    np.savez("small.npz", **net.feeds)
    command, *rest = arguments.split()
    main([command, "small", *rest, "--folder", ".", "--threads", "1", "--timing", "0.01"])
    assert expected in capsys.readouterr().out
    assert (tmp_path / "plot.svg").exists() == (command == "gain")
