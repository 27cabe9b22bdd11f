"""A pytest plugin that chooses the devices under test, from MLFC_TEST_DEVICES or by looking."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlfc.errors import OptionError

__all__ = ["device_enabled", "enabled_devices", "requires_gpu", "uses_gpu"]

_VARIABLE = "MLFC_TEST_DEVICES"
_GPUS = ("cuda", "opencl", "rocm", "vulkan")
_DEVICES = ("llvm", "c", *_GPUS)
_PROBE_SECONDS = 60

uses_gpu = pytest.mark.uses_gpu
requires_gpu = pytest.mark.requires_gpu


def enabled_devices() -> tuple[str, ...]:
    """The devices that MLFC_TEST_DEVICES names or, without it, all that this machine has."""
    return tuple(device for device in _DEVICES if device_enabled(device))


def device_enabled(device: str) -> bool:
    """Whether to test on a device, given by name ("cuda") or by target ("cuda -arch=sm_90")."""
    return _why_disabled(device) is None


def _why_disabled(device: str) -> str | None:
    name = _known(device.strip().partition(" ")[0])
    named = _named_devices()
    if named:
        return None if name in named else f"{_VARIABLE} does not name it"
    return _why_missing(name)


def _known(name: str) -> str:
    if name not in _DEVICES:
        raise OptionError(f"{name!r} is not a device. Choose from {', '.join(_DEVICES)}.")
    return name


def _named_devices() -> list[str]:
    """The devices in MLFC_TEST_DEVICES. A missing one is an error, so that CI cannot skip it."""
    names = re.findall(r"[^,;\s]+", os.environ.get(_VARIABLE, ""))
    for name in names:
        try:
            reason = _why_missing(_known(name))
        except OptionError as error:
            raise OptionError(f"{_VARIABLE}: {error}") from None
        if reason:
            raise OptionError(
                f"{_VARIABLE} names {name}, but {reason}. "
                f"Install what is missing, or take {name} out of {_VARIABLE}."
            )
    return names


def _why_missing(name: str) -> str | None:
    if name in _GPUS:
        return _probe_driver(name)
    if name == "c":
        compiler = (os.environ.get("CC", "").split() or ["cc"])[0]
        return None if shutil.which(compiler) else f"the C compiler {compiler!r} is not installed"
    return None


@functools.cache
def _probe_driver(name: str) -> str | None:
    command = [
        sys.executable,
        "-I",
        str(Path(__file__).parent / "support" / "device_probe.py"),
        name,
    ]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"its driver gave no answer in {_PROBE_SECONDS} seconds"
    if probe.returncode == 0:
        return None
    if probe.returncode < 0:
        return f"its driver crashed with signal {-probe.returncode}"
    # A driver may print warnings of its own before the probe's last word.
    return probe.stderr.strip().rpartition("\n")[2] or "its driver failed"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "uses_gpu: runs on a GPU too, where one is enabled")
    config.addinivalue_line(
        "markers",
        "requires_gpu(*devices): skipped unless one of the devices (default: any GPU) is enabled",
    )


def pytest_sessionstart() -> None:
    try:
        _named_devices()
    except OptionError as error:
        raise pytest.UsageError(str(error)) from None


# First, so that `-m uses_gpu` sees the marks added here.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("requires_gpu"):
            item.add_marker("uses_gpu")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers("requires_gpu"):
        reasons = {device: _why_disabled(device) for device in mark.args or _GPUS}
        if all(reasons.values()):
            pytest.skip("; ".join(f"{device}: {reason}" for device, reason in reasons.items()))
