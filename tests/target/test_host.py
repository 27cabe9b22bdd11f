"""What is found out about this machine."""

import os
import subprocess
import sys
from ctypes.util import find_library

import pytest

from mlfc.codegen.options import settle_options
from mlfc.support.cores import cpu_quotas
from mlfc.target import available_cores, host, missing_features, runs_here


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_missing_features_are_named():
    assert missing_features(["neon", "sse2"]) in (["neon"], ["sse2"])
    assert missing_features(["from-the-future"]) == ["from-the-future"]


def test_runs_here_compares_architecture_and_system(monkeypatch):
    monkeypatch.setattr(host, "host_triple", lambda: "arm64-apple-darwin24.1.0")
    assert runs_here("aarch64-apple-macosx14.0")
    assert not runs_here("x86_64-apple-darwin")
    assert not runs_here("aarch64-linux-gnu")
    assert not runs_here("")


def test_a_shared_cache_is_divided_among_cores_but_not_threads(tmp_path, monkeypatch):
    """Of the big cores that the process may use. The first that it may is a little one."""
    monkeypatch.setattr(host, "process_cpus", lambda: {1, 2})
    write_tree(tmp_path, {f"cpu{n}/cpu_capacity": x for n, x in enumerate([1024, 400, 900])})
    caches = [(1, "Data", "48K", "0,8"), (1, "Instruction", "32K", "0,8")]
    caches.append((2, "Unified", "4096K", "0-3,8-11"))
    write_tree(tmp_path, {"cpu2/topology/thread_siblings_list": "0,8"})
    for index, row in enumerate(caches):
        files = dict(zip(["level", "type", "size", "shared_cpu_list"], row, strict=True))
        write_tree(tmp_path / f"cpu2/cache/index{index}", files)
    assert host.cache_sizes(tmp_path) == {1: 48 << 10, 2: 1 << 20}
    assert host.cache_sizes(tmp_path / "absent") == {}


@pytest.mark.parametrize(
    ("files", "quotas"),
    [
        ({}, []),
        ({"own": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2.5]),
        ({"own": "0::/", "cpu.max": "50000 100000"}, [0.5]),
        (
            {
                "own": "3:cpuset:/\n2:cpu,cpuacct:/docker/unmounted",
                "cpu/cpu.cfs_quota_us": 300000,
                "cpu/cpu.cfs_period_us": 100000,
            },
            [3],
        ),
        ({"own": "1:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, []),
    ],
)
def test_quotas_of_both_cgroup_versions(tmp_path, files, quotas):
    write_tree(tmp_path, files)
    assert list(cpu_quotas(tmp_path / "own", tmp_path)) == quotas


@pytest.mark.parametrize(("quotas", "cores"), [([], 8), ([16], 8), ([6, 2.5], 2), ([0.5], 1)])
def test_cores_are_the_least_of_affinity_and_quota(monkeypatch, quotas, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("mlfc.support.cores.cpu_quotas", lambda *_: quotas)
    assert available_cores() == cores


def test_siblings_share_a_core_only_once_every_core_has_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "process_cpus", lambda: {0, 1, 4, 5})
    lists = {f"cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    write_tree(tmp_path, lists)
    assert [host.threads_on_a_core(n, tmp_path) for n in (1, 2, 3, 4, 16)] == [1, 1, 2, 2, 2]
    assert host.threads_on_a_core(4, tmp_path / "absent") == 1


def test_a_build_for_siblings_has_half_of_each_cache(monkeypatch):
    monkeypatch.setattr(host, "cache_sizes", lambda: {1: 1000, 2: 8000})
    monkeypatch.setattr(host, "threads_on_a_core", lambda threads: threads)
    machines = (settle_options("llvm", threads=n).target.machine for n in (1, 2))
    assert [(x.l1_bytes, x.l2_bytes) for x in machines] == [(1000, 8000), (500, 4000)]


BOUND_BY_OPENMP = """
import ctypes, os
before = os.sched_getaffinity(0)
ctypes.CDLL("libgomp.so.1")
assert len(own := os.sched_getaffinity(0)) == 1
from mlfc.support.affinity import process_cpus
from mlfc.support.threads import side_by_side
assert process_cpus() == before
assert side_by_side([lambda: os.sched_getaffinity(0)] * 2) == [own, before]
"""


@pytest.mark.skipif(
    available_cores() < 2 or not find_library("gomp"), reason="needs two cores and libgomp"
)
def test_openmp_binds_a_thread_and_not_the_process():
    settings = os.environ | {"OMP_PROC_BIND": "true", "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", BOUND_BY_OPENMP], env=settings, check=True)
