"""What the executor needs of a GPU's driver."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from mlfc.errors import ArchiveError, OptionError
from mlfc.mlf.device import STATUS_BYTES, Launch

_Device = TypeVar("_Device")


class DriverError(ArchiveError):
    """A GPU's driver is missing, or one of its calls failed."""


def refuse_fork(owner: int) -> None:
    """Raise `DriverError` in any process but `owner`.

    `owner` is the process that started the driver. In another, a call may wait for ever.
    """
    if os.getpid() != owner:
        raise DriverError("a GPU's driver does not survive fork; start the process with spawn")


def named_device(variable: str, devices: Sequence[_Device], usual: _Device) -> _Device:
    """The one that a variable of the environment numbers, or else the usual one."""
    if not (choice := os.environ.get(variable)):
        return usual
    if choice not in map(str, range(len(devices))):
        raise OptionError(f"{variable} is {choice!r}; give a number that `mlfc devices` lists")
    return devices[int(choice)]


class DeviceInfo(NamedTuple):
    """What a driver reports of a device, and the target that suits it."""

    name: str
    driver: str
    clock_khz: int
    compute_units: int
    warp_size: int | None
    max_threads: int
    """Of a block, as is `shared_bytes`."""
    shared_bytes: int
    target: str


class Session(Protocol):
    """A module's kernels and its block of memory, on one device. Work runs in order."""

    def write(self, offset: int, address: int, size: int) -> None:
        """Copy from the host into the block. The host's memory must last until the next wait."""

    def read(self, offset: int, address: int, size: int) -> None:
        """Copy from the block to the host, and wait."""

    def launch(self, key: int, launches: Sequence[Launch], moved: Mapping[int, int]) -> None:
        """Start the launches that `key` stands for.

        `moved` gives the device addresses that take the place of some offsets.
        """

    def finish(self) -> None:
        """Wait for all work."""

    def first_failure(self) -> int | None:
        """Wait for all work. Returns the number of the first status word set, and clears all."""


def first_set(words: bytes) -> int | None:
    """The number of the first status word that is not zero."""
    rest = len(words.lstrip(b"\0"))
    return (len(words) - rest) // STATUS_BYTES if rest else None


class StatusWords:
    """The host's copy of status words that lie in a session's block, at `offsets`."""

    def __init__(self, session: Session, offsets: Sequence[int]) -> None:
        self._copy = ctypes.create_string_buffer(STATUS_BYTES * len(offsets))
        self._span = offsets[0] if offsets else 0, ctypes.addressof(self._copy), len(self._copy)
        session.write(*self._span)

    def first_failure(self, session: Session) -> int | None:
        if not len(self._copy):
            session.finish()
        session.read(*self._span)
        if (number := first_set(self._copy.raw)) is not None:
            self._copy.raw = bytes(len(self._copy))
            session.write(*self._span)
        return number
