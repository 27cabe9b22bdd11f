"""A real Dask scheduler and workers, which these tests start on loopback."""

import json
import logging
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import psutil
import pytest

import mlfc
from mlfc.cli.devices import list_devices
from mlfc.tuning import ClusterRunner, Job, JSONDatabase, LocalBuilder, RoundRobin
from mlfc.tuning.cluster import Cluster, serve, worker_command
from tests.external import tool
from tests.tuning.support import (
    FOREIGN,
    contexts_of,
    eventually,
    is_gone,
    listening,
    matmuls,
    sabotage,
)

pytestmark = pytest.mark.slow

_NODE = """
import asyncio, json, sys, distributed
async def main(kind, options):
    if python := options.pop("python", None):
        real = distributed.versions.get_package_info
        distributed.versions.get_package_info = lambda names: real(names) | {"python": python}
    async with getattr(distributed, kind)(**options) as node:
        print(json.dumps(node.address), flush=True)
        await node.finished()
asyncio.run(main(sys.argv[1], json.loads(sys.argv[2])))
"""


@contextmanager
def node(folder, kind, host="127.0.0.1", **options):
    options |= {"host": host, "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    command = [sys.executable, "-c", _NODE, kind, json.dumps(options)]
    settings = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(folder)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=settings) as process:
        try:
            started, address = psutil.Process(process.pid), json.loads(process.stdout.readline())
            assert listening(started) <= {"127.0.0.1", "::1"}
            yield started, address
        finally:
            process.kill()


def device(folder, address, name, key, **options):
    options |= {"name": name, "resources": {key: 1}, "nthreads": 2}
    return node(folder, "Worker", scheduler_ip=address, **options)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dask")
    with node(folder, "Scheduler") as (_, address), device(folder, address, "steady", "pi"):
        yield address


def module_of(context):
    with closing(LocalBuilder(1)) as builder:
        return builder.build(context, context.default.trace).result()


def test_devices_are_listed_and_checked(address, capsys):
    list_devices(address.replace("tcp://127.0.0.1", "localhost"))
    assert capsys.readouterr().out.splitlines()[1].split()[:4] == ["steady", "pi", "ok", "llvm"]


def test_an_unknown_key_and_an_unreachable_scheduler_say_which(address):
    with pytest.raises(mlfc.Error, match=r"no device .* has the key 'pie'; its keys are: pi\."):
        ClusterRunner(address, "pie")
    with pytest.raises(mlfc.Error, match="cannot read the scheduler's address"):
        ClusterRunner("tcp://:x", "pi")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(mlfc.Error, match="cannot reach the scheduler"):
            ClusterRunner(f"127.0.0.1:{silent.getsockname()[1]}", "pi")


def test_an_error_names_the_device_which_then_goes_on(address):
    tool("cc")
    module = module_of(*contexts_of(matmuls(8, 16), target="c"))
    with closing(ClusterRunner(address, "pi", priority=5)) as runner:
        with pytest.raises(mlfc.Error, match="device steady: crashed: Segmentation fault"):
            runner.run(Job(sabotage(module, "segfault"), module)).result()
        assert runner.run(Job(module, module)).result().cost > 0


@pytest.mark.parametrize("target", [FOREIGN, "c -mcpu=cortex-m4"])
def test_a_device_that_cannot_run_the_target_ends_tuning_at_once(address, tmp_path, target):
    path, message = tmp_path / "r.jsonl", "device steady: cannot run code for"
    with closing(ClusterRunner(address, "pi")) as runner, pytest.raises(mlfc.Error, match=message):
        mlfc.tune(matmuls(8, 16).model(), records=path, trials=9, target=target, runner=runner)
    assert not JSONDatabase(path).records()


def test_a_killed_workers_candidates_run_elsewhere(address, tmp_path):
    descendants = []

    class Killing(JSONDatabase):
        def commit(self, record):
            super().commit(record)
            if not descendants:
                descendants.extend(eventually(lambda: victim.children(recursive=True)))
                # Frozen, it keeps what it is given, so that it dies with work in hand.
                victim.suspend()
                assert eventually(lambda: watcher.client.processing()[at])
                victim.kill()

    with (
        device(tmp_path, address, "doomed", "pi") as (victim, at),
        closing(Cluster(address)) as watcher,
        closing(ClusterRunner(address, "pi")) as runner,
        closing(LocalBuilder(1)) as builder,
    ):
        scheduler = RoundRobin(builder, runner, Killing(tmp_path / "r.jsonl"), batch=10)
        scheduler.tune(contexts_of(matmuls(8, 16)), trials=12)
        eventually(lambda: all(map(is_gone, [victim, *descendants])))
    assert [x.error for x in JSONDatabase(tmp_path / "r.jsonl").records()] == [None] * 12


def test_losing_the_last_device_is_an_error(address, tmp_path, monkeypatch):
    monkeypatch.setattr("mlfc.tuning.cluster._GRACE_POLLS", 1)
    with device(tmp_path, address, "only", "rare"):
        runner = ClusterRunner(address, "rare")
    with closing(runner), closing(LocalBuilder(1)) as builder:
        scheduler = RoundRobin(builder, runner, JSONDatabase(tmp_path / "r.jsonl"))
        with pytest.raises(mlfc.Error, match="every device with the key 'rare' has left"):
            scheduler.tune(contexts_of(matmuls(8, 16)), trials=1)


def test_losing_the_scheduler_is_an_error_without_a_traceback(tmp_path, caplog, monkeypatch):
    with node(tmp_path, "Scheduler") as (_, address):
        cluster = Cluster(address)
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    eventually(lambda: cluster.client.status != "running")
    with closing(cluster), pytest.raises(mlfc.Error, match="lost the scheduler"):
        cluster.workers()
    assert "Traceback" not in caplog.text


def test_a_device_with_another_python_is_named(address, tmp_path, capsys):
    message = r"newer.* runs Python 3\.99, and this machine 3\.\d+;"
    module = module_of(*contexts_of(matmuls(8, 16)))
    with (
        closing(ClusterRunner(address, "pi")) as earlier,
        device(tmp_path, address, "newer", "pi", python="3.99.0.final.0"),
    ):
        with pytest.raises(mlfc.Error, match=message):
            earlier.run(Job(module, module)).result()
        for start in (lambda: ClusterRunner(address, "pi"), lambda: list_devices(address)):
            with pytest.warns(match="Mismatched"), pytest.raises(mlfc.Error, match=message):
                start()
    rows = [x.split()[:3] for x in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["newer", "pi", "FAILED"], ["steady", "pi", "ok"]]


def test_a_scheduler_with_another_python_is_refused(tmp_path):
    with (
        node(tmp_path, "Scheduler", python="3.99.0.final.0") as (_, address),
        pytest.warns(match="Mismatched"),
        pytest.raises(mlfc.Error, match=r"scheduler .* runs Python 3\.99"),
    ):
        Cluster(address)


def test_a_job_of_another_mlfc_is_the_devices_fault():
    _, error, fatal = serve(b"cmlfc.tuning.cluster\nabsent\n.", 1)
    assert fatal and error.endswith("install the same mlfc there")


def test_the_manuals_farm_listens_only_on_its_host(tmp_path):
    @contextmanager
    def started(line, *more):
        line = re.sub(r"192\.168\.1\.\d+|DEVICE_IP", "127.0.0.1", line).replace(":8787", ":0")
        # Checked first, so that a line which lacks them is never run.
        assert "--host 127.0.0.1" in line and "--dashboard-address 127.0.0.1:" in line
        command = [sys.executable, "-m", *shlex.split(line, comments=True), *more]
        with psutil.Popen(command, env=settings) as process:
            try:
                yield process
            finally:
                for member in [process, *process.children(recursive=True)]:
                    member.kill()

    manual = (Path(__file__).parents[2] / "docs/tuning.md").read_text()
    scheduler, worker = re.findall(r"(?m)^ +(dask .*)", manual.replace("\\\n", ""))
    settings, file = os.environ | {"DASK_TEMPORARY_DIRECTORY": str(tmp_path)}, tmp_path / "address"
    with ExitStack() as stack:
        farm = [stack.enter_context(started(scheduler, "--port", "0", "--scheduler-file", file))]
        address = json.loads(eventually(lambda: file.exists() and file.read_text()))["address"]
        for line in (worker.replace("192.168.1.2:8786", address), worker_command(address, "pi")):
            farm.append(stack.enter_context(started(line)))
        cluster = stack.enter_context(closing(Cluster(address)))
        eventually(lambda: len(cluster.workers()) == 2)
        children = [x for process in farm for x in process.children(recursive=True)]
        assert listening(*farm, *children) == {"127.0.0.1"}


def test_localhost_reaches_a_scheduler_on_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with node(tmp_path, "Scheduler", "[::1]") as (_, address):
        port = address.rpartition(":")[2]
        with closing(Cluster(f"localhost:{port}")) as cluster:
            assert cluster.workers() == {}


def test_dasks_tls_settings_apply(tmp_path):
    import dask
    from distributed import Security

    keys = Security.temporary()
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    cert.write_text(keys.tls_client_cert)
    key.write_text(keys.tls_client_key)
    files = {"tls_ca_file": cert, "tls_scheduler_cert": cert, "tls_scheduler_key": key}
    security = {name: str(path) for name, path in files.items()}
    ours = {"ca-file": str(cert), "client": {"cert": str(cert), "key": str(key)}}
    with node(tmp_path, "Scheduler", protocol="tls", security=security) as (_, address):
        before = set(threading.enumerate())
        with pytest.raises(mlfc.Error, match="TLS settings") as refusal:
            Cluster(address)
        assert refusal.traceback and "IO loop" not in {
            x.name for x in {*threading.enumerate()} - before
        }
        settings = {f"distributed.comm.tls.{name}": value for name, value in ours.items()}
        with dask.config.set(settings), closing(Cluster(address)) as cluster:
            assert cluster.workers() == {}
