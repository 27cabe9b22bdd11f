"""The benchmark's arithmetic and its command. No test looks at how long anything takes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from apps.benchmarks import compile_time, networks, open_networks, pairs
from apps.benchmarks.compare import Comparison, Measurement, mean_speeds
from apps.benchmarks.engines import (
    JobError,
    direct_arithmetic,
    in_new_process,
    read_case,
    relative_error,
)
from apps.benchmarks.report import as_markdown
from tests.models import Net, normal, run
from tests.sampling import sample

ROOT = Path(__file__).parents[2]


def comparison(threads, failures=None, **latencies):
    engines = {name: Measurement(ms, (ms,), None, 0, 0, 0, 0) for name, ms in latencies.items()}
    return Comparison("model", threads, engines, failures or {})


def test_speed_is_against_the_faster_peer():
    results = [
        comparison(1, mlfc=1, onnxruntime=8, openvino=9),
        comparison(1, mlfc=4, onnxruntime=3, openvino=2),
        comparison(2, mlfc=2, onnxruntime=1),
    ]
    assert [result.speed for result in results] == [8, 0.5, 0.5]
    assert mean_speeds(results) == pytest.approx({1: 2, 2: 0.5})


def test_a_failure_shows_and_voids_the_mean():
    results = [comparison(1, mlfc=1, onnxruntime=2), comparison(1, {"mlfc": "no"}, onnxruntime=2)]
    report = as_markdown(results, ["mlfc", "onnxruntime"])
    assert "failed" in report
    assert "2.00x" in report
    assert "mean" not in report


def test_error_is_the_worst_relative_norm():
    expected = [np.array([3, 4], np.uint8), np.zeros(2)]
    assert relative_error([np.array([3, 3], np.uint8), np.zeros(2)], expected) == 0.2
    with pytest.raises(ValueError, match="not finite"):
        relative_error([expected[0], np.array([0, np.nan])], expected)
    with pytest.raises(ValueError, match="shape"):
        relative_error([expected[0], np.zeros((1, 2))], expected)


def test_an_engine_that_fails_leaves_the_benchmark_running():
    with pytest.raises(JobError, match="ValueError"):
        in_new_process(int, "one")
    with pytest.raises(JobError, match="crashed"):
        in_new_process(os._exit, 1)


def benchmark(folder, *arguments):
    command = [sys.executable, "-m", "apps.benchmarks", "digits", "--folder", folder, *arguments]
    command += ["--engines", "mlfc", "onnxruntime"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_missing_model_says_how_to_get_it(tmp_path):
    result = benchmark(tmp_path)
    assert result.returncode == 2
    assert "digits.onnx is missing. Run `make zoo`" in result.stderr


@pytest.mark.slow
def test_the_command(tmp_path):
    shutil.copy(ROOT / "apps/digits/digits.onnx", tmp_path)
    np.savez(tmp_path / "digits.npz", image=np.load(ROOT / "apps/digits/samples.npz")["images"][:1])
    file = tmp_path / "report.json"
    result = benchmark(tmp_path, "--threads=2", "--rounds=2", "--seconds=0", "--json", file)
    assert result.returncode == 0, result.stderr
    report = json.loads(file.read_text())
    (row,) = report["results"]
    assert row["engines"]["mlfc"]["error"] < 1e-4
    assert len(row["engines"]["onnxruntime"]["medians_ms"]) == 2
    assert report["mean_speed"] == {"2": pytest.approx(row["speed"])}
    assert f"{row['speed']:.2f}x" in result.stdout
    ours = row["engines"]["mlfc"]
    assert f" {row['ms_at_peak'] / ours['latency_ms']:.0%} |" in result.stdout
    assert ours["first_s"] >= ours["load_s"] and 10 < ours["memory_mb"] < 1000


def test_compile_times_are_set_against_the_other_checkout(monkeypatch, capsys, tmp_path):
    (tmp_path / "mlfc").mkdir()
    seconds = iter([2, 1, 4, 1, 0.5, 8])
    monkeypatch.setattr(compile_time, "compile_seconds", lambda *_: next(seconds))
    monkeypatch.setattr(compile_time.compileall, "compile_dir", lambda *_, quiet: None)
    compile_time.main(["a", "b", "--rounds=1", f"--against={tmp_path}"])
    assert capsys.readouterr().out.replace("|", "").split()[-2:] == ["4.00x", "8.00x"]


@pytest.mark.slow
def test_a_timed_compile_fills_a_cache_of_its_own(tmp_path):
    compile_time.compile_seconds(ROOT, [str(ROOT / "apps/digits/digits.onnx")], tmp_path)
    assert (tmp_path / "model.tar").is_file() and any((tmp_path / "cache").iterdir())


def saved(net, folder):
    onnx.save(net.model(), folder / "model.onnx")
    np.savez(folder / "model.npz", **net.feeds)
    return folder / "model.onnx"


def test_direct_arithmetic_is_the_textbook_count(tmp_path):
    net = Net()
    x = net.Conv(net.input(normal(1, 8, 6, 6)), normal(4, 4, 3, 3), pads=[1] * 4, group=2)
    net.MatMulInteger(net.Cast(x, to=onnx.TensorProto.UINT8), np.ones((6, 5), np.uint8))
    counts = direct_arithmetic(read_case(saved(net, tmp_path)))
    assert counts == {False: 4 * 6 * 6 * 4 * 3 * 3, True: 4 * 6 * 6 * 5}


@pytest.mark.slow
@pytest.mark.parametrize("name", networks.NETWORKS)
@pytest.mark.sampled(3)
def test_a_network_is_valid_and_gives_varied_results(tmp_path, name):
    networks.write(name, tmp_path, 2 if name == "transposed_conv" else 32)
    case = read_case(tmp_path / f"{name}.onnx")
    onnx.checker.check_model(case.path, full_check=True)
    assert 0.1 < case.expected[0].std() < 100
    if name in sample(list(networks.NETWORKS), 2):
        assert relative_error(list(run(case.path, case.inputs).values()), case.expected) < 1e-4


@pytest.mark.parametrize("name", open_networks.NETWORKS)
def test_a_network_with_open_sizes_runs_at_its_least(tmp_path, name):
    open_networks.write(name, tmp_path)
    ranges = json.loads((tmp_path / f"{name}.json").read_text())["dims"]
    least = {dim: low for dim, (low, _) in ranges.items()}
    case = read_case(tmp_path / f"{name}.onnx", least)
    assert case.dims == least and ranges.keys() == pairs.SIZES[name][0].keys()
    assert np.isfinite(case.expected[0]).all() and case.expected[0].std() > 0


@pytest.mark.slow
def test_the_pairs(tmp_path, capsys):
    net = Net()
    net.MatMul(net.input(normal(1, 5, 8), declared=[1, "rows", 8]), normal(8, 4))
    path = saved(net, tmp_path)
    path.with_suffix(".json").write_text(json.dumps({"dims": {"rows": [1, 9]}}))
    for pair in (
        *pairs.dynamic(1, {path: [{"rows": 2}, {"rows": 9}]}),
        *pairs.sparse(1, (64, 128), [2], [(1, 16)]),
    ):
        label, *figures, speed = pairs.measure(pair, rounds=2, seconds=0)
        assert "against" in label and len(figures) == 3 and speed.endswith("x")
    pairs.main(["--only", "overhead", "--threads", "1", "--rounds", "1", "--seconds", "0"])
    assert "against the native call" in capsys.readouterr().out
