"""A profile as data: what `mlfc run` prints and saves, and `mlfc inspect` reads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlfc.errors import OptionError
from mlfc.mlf.records import decode, encode
from mlfc.support.files import replacing, writing

TIME_FIGURES = ("ms", "share", "of peak")
"""The titles of the columns that `Profile.figures` fills."""


@dataclass(frozen=True)
class KernelTime:
    """What one kernel takes, and how near that is to the machine's peak."""

    milliseconds: float
    """For all of its calls in one run."""
    peak_share: float | None
    """The time that its multiply-adds take at the peak, over its own. None if it has no count."""


@dataclass(frozen=True)
class Profile:
    """The time of each kernel of a module, with the peak of the machine that ran it."""

    module: str
    threads: int
    peaks: Mapping[str, float]
    """Multiply-adds a second on those threads, for `float32` and for `int8` if they are used."""
    kernels: Mapping[str, KernelTime]

    @cached_property
    def milliseconds(self) -> float:
        return sum(kernel.milliseconds for kernel in self.kernels.values())

    def figures(self, name: str) -> list[str]:
        """Those of one kernel, in the order of `TIME_FIGURES`."""
        kernel = self.kernels[name]
        share = kernel.milliseconds / (self.milliseconds or 1)
        of_peak = "" if kernel.peak_share is None else f"{kernel.peak_share:.0%}"
        return [f"{kernel.milliseconds:.4f}", f"{share:.1%}", of_peak]

    def summary(self) -> str:
        text = f"{self.milliseconds:.4f} ms on {self.threads} thread{'s' * (self.threads != 1)}"
        if peaks := ", ".join(f"{rate / 1e9:.1f} {kind}" for kind, rate in self.peaks.items()):
            text += f"; the peak, in billions of multiply-adds a second: {peaks}"
        return text


def write_profile(path: Path, profile: Profile) -> None:
    """Save a profile as JSON, whole or not at all."""
    with writing(path), replacing(path) as file:
        file.write(json.dumps(encode(profile), indent=2).encode())


def read_profile(path: Path) -> Profile:
    """The profile that `write_profile` saved. Raises `OptionError` for any other file."""
    try:
        profile: Profile = decode(Profile, json.loads(path.read_bytes()), "profile")
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}; check the path") from error
    except (RecursionError, ValueError) as error:
        raise OptionError(
            f"{path} is not a profile ({error}); write one with `mlfc run --save-profile`"
        ) from error
    return profile
