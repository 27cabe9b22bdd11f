"""Finds what tests need from outside the project, which a user may lack but CI may not."""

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
