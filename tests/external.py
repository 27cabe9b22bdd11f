"""Finds what tests need from outside the project, which a user may lack but CI may not."""

import importlib.metadata
import os
import shutil

import pytest


def unavailable(reason):
    """Skip the test, or fail it in CI, where a skip would go unnoticed."""
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and CI must run this test", pytrace=False)
    pytest.skip(reason)


def tool(name):
    """The path of an external program, such as gcc or qemu-aarch64."""
    return shutil.which(name) or unavailable(f"{name} is not installed")


def packaged(package, name):
    """The path of a file that a Python package installs, such as NVIDIA's ptxas."""
    try:
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        unavailable(f"the package {package} is not installed")
    return next(x.locate() for x in files if x.name == name)
