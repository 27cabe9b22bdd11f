"""Measures on a farm of devices, each a Dask worker with a resource for its key."""

import contextlib
import logging
import pickle
import platform
import socket
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mlfc.processes.pool import PopenPoolExecutor, settle
from mlfc.target import available_cores, parse_target
from mlfc.tuning.measuring.measure import DeviceError, Job, Measurement, TrialError, time_job
from mlfc.tuning.measuring.runner import TIMEOUT, timing_pool, why_cannot_run
from mlfc.tuning.measuring.trials import reason

_DEFAULT_PORT = 8786
_CONNECT_SECONDS = 4
_CHECK_SECONDS = 20
_GRACE_POLLS = 5
"""Of a second each. A nanny restarts a lost worker in less."""


class Device(NamedTuple):
    name: str
    keys: tuple[str, ...]
    description: str
    """Its target and cores, or what is wrong with it."""
    usable: bool


class Cluster:
    """A connection to a Dask scheduler. Without `security`, Dask's own TLS settings apply."""

    def __init__(self, address: str, security: Any = None) -> None:
        try:
            import distributed
        except ImportError as error:
            raise DeviceError("a cluster needs Dask; run: pip install 'mlfc[cluster]'") from error
        self.address, reachable = address, _reachable(address)
        self.client: Any = distributed.Client.__new__(distributed.Client)
        try:
            self.client.__init__(
                reachable, timeout=_CONNECT_SECONDS, security=security, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            # Left to the garbage collector, it can close while the next one starts, and deadlock.
            with contextlib.suppress(Exception):
                self.client.close()
            raise DeviceError(
                f"cannot reach the scheduler at {address}: the port is open, but {reason(error)}; "
                "check that it is a Dask scheduler, and that tls:// and the TLS settings match it"
            ) from error
        self._versions: dict[str, Any] = {}
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            if problem := _other_python(self._ask("versions")):
                raise DeviceError(f"cannot use the scheduler at {address}: {problem}")
            failure.pop_all()

    def workers(self) -> dict[str, Any]:
        return dict(self._ask("identity", n_workers=-1)["workers"])

    def mismatch(self, worker: str) -> str | None:
        """Why Dask cannot send tasks to the worker at that address, if it answers."""
        if worker not in self._versions:
            # One that is frozen or leaving must not pass for a lost scheduler.
            with contextlib.suppress(DeviceError):
                question = {"op": "versions"}
                self._versions |= self._ask(
                    "broadcast", msg=question, workers=[worker], on_error="ignore"
                )
        return _other_python(self._versions[worker]) if worker in self._versions else None

    def _ask(self, operation: str, **arguments: Any) -> Any:
        try:
            if self.client.status == "running":
                call = getattr(self.client.scheduler, operation)
                return self.client.sync(call, **arguments, callback_timeout=_CONNECT_SECONDS)
        except (OSError, AttributeError):
            pass
        raise DeviceError(f"lost the scheduler at {self.address}; restart it, and tune again")

    def devices(self) -> list[Device]:
        """Every worker, after a check that it can start a measuring process."""
        workers = self.workers()
        problems = {x: self.mismatch(x) for x in workers}
        able = (x for x in workers if not problems[x])
        checks = {x: self.submit(describe_machine, _CHECK_SECONDS, workers=[x]) for x in able}
        devices = []
        for address, worker in workers.items():
            description, error = "", problems[address]
            try:
                if not error:
                    _, description, error, _ = checks[address].result(_CHECK_SECONDS)
            except Exception as failure:
                error = f"no answer ({reason(failure)})"
            keys = tuple(worker["resources"])
            if not keys:
                error = "it has no key; start it with --resources KEY=1"
            devices.append(Device(str(worker["name"]), keys, error or description, not error))
        return sorted(devices)

    def submit(self, job: Callable[[], Any], timeout: float, **placement: Any) -> Any:
        """A Dask future of the device's name, and of what `serve` returns."""

        # A local function travels by value, so the scheduler needs no mlfc, and a device that
        # lacks it can say so.
        def measure(payload: bytes) -> tuple[Any, ...]:
            import importlib

            name = str(importlib.import_module("distributed").get_worker().name)
            try:
                serve = importlib.import_module("mlfc.tuning.cluster").serve
            except ImportError as error:
                return name, None, f"{error}; install mlfc there", True
            return name, *serve(payload, timeout)

        with warnings.catch_warnings():
            # Scattered data would be lost with its worker, so the code goes in the task itself.
            warnings.filterwarnings("ignore", "Sending large graph")
            return self.client.submit(measure, pickle.dumps(job), pure=False, **placement)

    def close(self) -> None:
        # Dask logs a traceback when this interrupts its attempts to reach a lost scheduler.
        log = logging.getLogger("distributed.client")
        log.addFilter(quiet := lambda entry: not entry.exc_info)
        try:
            with contextlib.suppress(OSError):
                self.client.close()
        finally:
            log.removeFilter(quiet)


class ClusterRunner:
    """Sends each job to a free device that has the key. A higher `priority` is served first."""

    def __init__(
        self,
        address: str,
        key: str,
        *,
        priority: int = 0,
        timeout: float | None = None,
        security: Any = None,
    ) -> None:
        self._cluster = Cluster(address, security)
        self._key, self._priority, self._timeout = key, priority, timeout or TIMEOUT
        with contextlib.ExitStack() as failure:
            failure.callback(self.close)
            if key not in (keys := self._keys()):
                raise DeviceError(
                    f"no device at {address} has the key {key!r}; its keys are: "
                    f"{', '.join(sorted(keys)) or 'none'}. Add one with "
                    f"`{worker_command(address, key)}`"
                )
            failure.pop_all()

    def _keys(self) -> set[str]:
        """Those of all devices. One may join at any time, so those with our key are checked too."""
        workers = self._cluster.workers()
        for address, worker in workers.items():
            if self._key in worker["resources"] and (problem := self._cluster.mismatch(address)):
                raise DeviceError(f"device {worker['name']}: {problem}")
        return {key for worker in workers.values() for key in worker["resources"]}

    def run(self, job: Job) -> Future[Measurement]:
        self._keys()
        remote = self._cluster.submit(
            partial(_time_on_device, job),
            self._timeout + job.seconds,
            resources={self._key: 1},
            priority=self._priority,
        )
        future: Future[Measurement] = Future()
        waiter = partial(self._await, remote, future)
        threading.Thread(target=settle, args=(future, waiter), daemon=True).start()
        return future

    def _await(self, remote: Any, future: Future[Measurement]) -> Measurement:
        """Dask runs a lost worker's task elsewhere, but would wait for ever if none were left."""
        deserted = 0
        while not future.cancelled():
            try:
                device, measurement, error, fatal = remote.result(1)
            except TimeoutError:
                deserted = 0 if self._key in self._keys() else deserted + 1
                if deserted >= _GRACE_POLLS:
                    raise DeviceError(
                        f"every device with the key {self._key!r} has left "
                        f"{self._cluster.address}; start one, and tune again to resume"
                    ) from None
            except Exception:
                self._keys()
                raise
            else:
                if error:
                    raise (DeviceError if fatal else TrialError)(f"device {device}: {error}")
                return Measurement(*measurement)
        raise CancelledError

    def close(self) -> None:
        self._cluster.close()


def worker_command(address: str, key: str) -> str:
    """The command line that makes a device a worker for `key`.

    Each of its two listening addresses would otherwise default to every interface.
    """
    listening = "--host DEVICE_IP --dashboard-address 127.0.0.1:0"
    return f"dask worker {address} --resources {key}=1 {listening}"


def _other_python(versions: dict[str, Any]) -> str | None:
    """A task is sent as bytecode, which changes with Python's minor version."""
    theirs, ours = versions["packages"]["python"], platform.python_version()
    theirs, ours = (".".join(x.split(".")[:2]) for x in (theirs, ours))
    if theirs == ours:
        return None
    return f"it runs Python {theirs}, and this machine {ours}; Dask needs the same on both"


def describe_machine() -> str:
    return f"{parse_target('llvm')}, {available_cores()} cores"


def _time_on_device(job: Job) -> Measurement:
    if problem := why_cannot_run(parse_target(job.default.target)):
        raise DeviceError(problem)
    return time_job(job)


@cache
def _device_pool() -> PopenPoolExecutor:
    return timing_pool()


def serve(payload: bytes, timeout: float) -> tuple[Any, str | None, bool]:
    """The job's result, the reason if it failed, and whether the device itself is at fault.

    Runs on a device. The job gets a process of its own, so that a crash spares the worker.
    """
    try:
        job = pickle.loads(payload)
    except Exception as error:
        return None, f"cannot read the job ({reason(error)}); install the same mlfc there", True
    try:
        return _device_pool().submit_within(timeout, job).result(), None, False
    except DeviceError as error:
        return None, str(error), True
    except Exception as error:
        return None, reason(error), False


def _reachable(address: str) -> str:
    """The address with a host that answers. `localhost` is both loopbacks, however it resolves."""
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        name, port = parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:
        name = None
    if not name:
        raise DeviceError(f"cannot read the scheduler's address {address!r}; write HOST:PORT")
    failures = []
    for host in ("127.0.0.1", "::1") if name == "localhost" else (name,):
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            failures.append(error)
        else:
            return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"
    raise DeviceError(
        f"cannot reach the scheduler at {address}: {failures[0]}; check the address, or start "
        "one with `dask scheduler --host HOST --dashboard-address 127.0.0.1:8787`"
    )
