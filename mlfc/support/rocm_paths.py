"""Where ROCm's libraries may be. `device_probe.py` runs this file, so it imports none of mlfc."""

import os

_SUFFIXES = (".7", ".6"), ("",)
"""A name with no version may be of any release, even a distribution's old one, so it comes last."""
INSTALL = (
    "install ROCm 6 or later, or conda-forge's hip-runtime-amd 6.3, and set ROCM_PATH to its "
    "folder if that is not /opt/rocm"
)
"""The remedy where a library is missing."""


def rocm_libraries(name: str) -> list[str]:
    """What to give the loader, in order, for a library such as `hiprtc`.

    Bare names are for the loader's own path. The rest are files that exist.
    """
    roots = os.environ.get("ROCM_PATH"), "/opt/rocm", os.environ.get("CONDA_PREFIX")
    found = []
    for suffixes in _SUFFIXES:
        names = [f"lib{name}.so{suffix}" for suffix in suffixes]
        files = (os.path.abspath(f"{root}/lib/{x}") for root in roots if root for x in names)
        found += [*names, *filter(os.path.exists, files)]
    return found
