"""Maps a large file, and keeps what was mapped as it is when the file is written over.

A mapping shows every change to its file, and reading past a truncation kills the process. On Linux
a file's owner can take a lease, which makes whoever opens the file for writing wait. A thread that
sleeps until then puts a copy at the mapping's address, and lets the writer go on.
"""

import _thread
import ctypes
import mmap
import os
import queue
import signal
import stat
import struct
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mlfc.support.forking import at_fork

try:
    import fcntl
except ImportError:
    _HAS_LEASES = False
else:
    _HAS_LEASES = sys.platform == "linux"

LARGE = 4 << 20
"""From this many bytes, weights are used where they lie. Fewer are copied."""

_HUGE_PAGE = 2 << 20
_F_SETOWN_EX, _F_OWNER_TID, _MREMAP_TO = 15, 0, 3


class MappedFile(mmap.mmap):
    """A whole file, read-only, in pages that other processes share."""

    path: Path
    _stamp: tuple[int, int]
    _file = -1
    _is_own = _leased = _copied = False
    _process = 0
    """The one that last asked for a lease."""

    def __new__(cls, path: Path) -> Self:
        with path.open("rb") as file:
            stamp = _stamp(file.fileno())
            self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
            self.path, self._stamp, self._file = path, stamp, os.dup(file.fileno())
        _advise_huge_pages(self)
        with _lock:
            _mapped.add(self)
            self._reopen()
            self._lease()
        return self

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._file >= 0:
            close(self._file)

    @property
    def is_guarded(self) -> bool:
        """Whether a write to the file would have to wait for a copy, or is not allowed at all."""
        writable = os.fstat(self._file).st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
        fixed = hasattr(os, "fstatvfs") and os.fstatvfs(self._file).f_flag & os.ST_RDONLY
        return bool(self._leased or self._copied or fixed or not writable)

    def is_intact(self) -> bool:
        """Whether it still holds what the file held. Without a lease, a write may end that."""
        if self._process == os.getpid() and _stamp(self._file) == self._stamp:
            return True
        with _lock:
            if self._process != os.getpid() and not self._copied:
                self._lease()
            elif self._holds_lease():
                self._stamp = _stamp(self._file)  # Only its time was set.
            return self._copied or _stamp(self._file) == self._stamp

    def release(self) -> None:
        """Give back the pages. They return when they are read again."""
        with _lock, suppress(AttributeError, OSError):  # Windows lacks the call.
            if not self._copied:
                self.madvise(mmap.MADV_DONTNEED)

    def _reopen(self) -> None:
        """A lease lasts as long as its open file, which no mapping or other process may share."""
        self._is_own = self._leased = False
        with suppress(OSError):
            self._file, shared = os.open(f"/proc/self/fd/{self._file}", os.O_RDONLY), self._file
            os.close(shared)
            self._is_own = True

    def _lease(self) -> None:
        self._process = os.getpid()
        if not (_HAS_LEASES and self._is_own):
            return
        try:
            # It goes to one thread and is ignored by default, so handlers are left alone.
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._file, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, _watcher()))
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self._leased = True
        except BlockingIOError:
            self._copy()  # It is open for writing already.
        except (OSError, RuntimeError):
            pass  # It is another user's, or the system has no leases or no thread to spare.

    def _holds_lease(self) -> bool:
        return self._leased and fcntl.fcntl(self._file, fcntl.F_GETLEASE) == fcntl.F_RDLCK

    def _make_way(self) -> None:
        if self._leased and not self._holds_lease():
            self._copy()
            self._leased = False
            with suppress(OSError):
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _copy(self) -> None:
        """The pages change in one step, so a run that is reading them notices nothing."""
        libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(self))
        libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        if (start := libc.mmap(None, size, access, flags, -1, ctypes.c_int64(0))) == -1:
            return
        source = ctypes.c_void_p(start)
        target = ctypes.c_void_p(np.frombuffer(self, np.uint8).ctypes.data)
        libc.madvise(source, size, mmap.MADV_HUGEPAGE)
        copy, done = memoryview((ctypes.c_char * len(self)).from_address(start)).cast("B"), 0
        with suppress(OSError):
            while done < len(self) and (count := os.preadv(self._file, [copy[done:]], done)):
                done += count
            if done == len(self) and _stamp(self._file) == self._stamp:
                self._copied = libc.mremap(source, size, size, _MREMAP_TO, target) != -1
        if not self._copied:
            libc.munmap(source, size)


def file_under(data: object) -> MappedFile | None:
    """The mapping that an array or a memoryview is a view of, if any."""
    while data is not None and not isinstance(data, MappedFile):
        data = data.obj if isinstance(data, memoryview) else getattr(data, "base", None)
    return data


def private_pages(size: int, *, sparse: bool = False) -> mmap.mmap:
    """New zeros, in huge pages where the system gives them. Those spare the TLB.

    A block is `sparse` if little of it may ever be used, and then its pages are small.
    """
    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= _HUGE_PAGE:
        _advise_huge_pages(block, not sparse)
    return block


def aligned_zeros(size: int, *, sparse: bool = False) -> NDArray[np.uint8]:
    """`size` bytes that start on a page, and if they are many, on a huge page."""
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else mmap.PAGESIZE
    data = np.frombuffer(private_pages(size + 2 * alignment, sparse=sparse), np.uint8)
    return data[-data.ctypes.data % alignment :][:size]


def _advise_huge_pages(block: mmap.mmap, wanted: bool = True) -> None:
    with suppress(AttributeError, OSError):  # Only Linux has them.
        block.madvise(mmap.MADV_HUGEPAGE if wanted else mmap.MADV_NOHUGEPAGE)


def _stamp(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


@cache
def _watcher() -> int:
    """The id of the thread that is told of writers.

    `threading` does not list it, so that it keeps neither a build from forking nor Python alive.
    """
    started = queue.SimpleQueue[int]()

    def make_way() -> None:
        with _lock:
            for file in list(_mapped):
                file._make_way()

    def watch() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        started.put(threading.get_native_id())
        while signal.sigwait([signal.SIGURG]):
            make_way()

    _thread.start_new_thread(watch, ())
    return started.get()


def _after_fork() -> None:
    """The leases and the thread stay the parent's. A child gets its own in `is_intact`."""
    global _lock
    _lock = threading.RLock()
    _watcher.cache_clear()
    for file in list(_mapped):
        file._reopen()


_lock = threading.RLock()
_mapped = weakref.WeakSet[MappedFile]()
at_fork(after_in_child=_after_fork)
