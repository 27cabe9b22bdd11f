"""What the tuner's measuring process does about a device that cannot go on, or cannot start."""

import pickle
from contextlib import closing
from functools import partial

import pytest

import mlfc
from mlfc.codegen.options import Options
from mlfc.target.gpus import arch_runs_on
from mlfc.tuning import Database, Job, LocalRunner, cluster
from mlfc.tuning.measuring.builder import build_kernel
from tests.tuning.support import contexts_of, matmuls

NET = matmuls(8, 16)


def job_for(target):
    (context,) = contexts_of(NET, target=target)
    options = Options(context.target, "default", 1)
    module = build_kernel(context.workload.kernel, {}, context.default.trace, options)
    return Job(module, module, seconds=0)


@pytest.fixture
def fault(double, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_CUDA_FAULT", str(tmp_path / "fault"))
    return tmp_path / "fault"


@pytest.fixture(params=["here", "on a farm"])
def measure(fault, request):
    def on_a_farm(job):
        result, error, _ = cluster.serve(pickle.dumps(partial(cluster._time_on_device, job)), 60)
        if error:
            raise mlfc.Error(error)
        return result

    if request.param == "here":
        with closing(LocalRunner(60)) as runner:
            yield lambda job: runner.run(job).result()
    else:
        yield on_a_farm
        cluster._device_pool().shutdown()
        cluster._device_pool.cache_clear()


@pytest.mark.slow
def test_a_sticky_error_costs_only_its_own_trial(fault, measure):
    job = job_for("cuda")
    for status in (700, 702):
        fault.write_text(str(status))
        with pytest.raises(mlfc.Error, match=rf"\({status}\); CUDA cannot recover"):
            measure(job)
    assert measure(job).cost > 0


@pytest.mark.slow
def test_a_job_for_a_later_architecture_is_refused(measure):
    with pytest.raises(mlfc.Error, match="its own target is 'cuda -arch=sm_86'"):
        measure(job_for("cuda -arch=sm_89"))


def test_tuning_for_a_later_architecture_does_not_start(double):
    with pytest.raises(mlfc.OptionError, match="its own target is 'cuda -arch=sm_86'"):
        mlfc.tune(NET.model(), records=Database(), trials=1, target="cuda -arch=sm_100")


@pytest.mark.parametrize(
    ("arch", "devices"),
    [("89", [89, 90, 100, 103, 120]), ("90a", [90]), ("100f", [100, 103]), ("103f", [103])],
)
def test_the_devices_that_run_an_architecture(arch, devices):
    known = [75, 86, 89, 90, 100, 103, 120]
    assert [x for x in known if arch_runs_on(f"sm_{arch}", f"sm_{x}")] == devices
