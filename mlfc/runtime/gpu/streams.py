"""Keeps a module's memory and the order of its work in one context, on CUDA or HIP."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_uint32
from typing import Any, ClassVar, Generic, TypeVar

from mlfc.errors import InputError
from mlfc.mlf.device import STATUS_BYTES, DeviceKernel, Launch
from mlfc.runtime.gpu.arrays import DeviceArray
from mlfc.runtime.gpu.device import DriverError, first_set
from mlfc.runtime.gpu.driver_api import POINTER_DEVICE, Driver
from mlfc.runtime.gpu.kernels import Kernels

_D = TypeVar("_D", bound=Driver)
_K = TypeVar("_K", bound=Kernels)

NON_BLOCKING, NO_TIMING = 1, 2
_MAX_GRAPHS = 64
"""A graph holds its pointers, so each set of the caller's arrays needs one of its own."""


class StreamSession(ABC, Generic[_D, _K]):
    """The `Session` of a CUDA or HIP device. It is made and used with `context` current.

    The status words, whose offsets are `words`, lie in host memory that the device can write. So
    a run that passes its checks neither clears nor copies them.
    """

    mapped: ClassVar[int]
    """The flags that give such memory."""
    words_for: ClassVar[tuple[str, str]]
    """What messages call the platform, and a context."""

    def __init__(
        self,
        driver: _D,
        context: int,
        images: Sequence[bytes],
        kernels: Sequence[DeviceKernel],
        size: int,
        words: Sequence[int] = (),
    ) -> None:
        self._driver, self.context, self._id = driver, context, driver.context_id()
        self.device = driver.number("cuCtxGetDevice")
        self._graphs: dict[object, int] = {}
        self._owned = ExitStack()
        weakref.finalize(self, _release, driver, context, self._id, self._owned).atexit = False
        self._own_stream = self._own("cuStreamDestroy_v2", "cuStreamCreate", NON_BLOCKING)
        self._stream, self._capturing = self._own_stream, False
        self._block = self._own("cuMemFree_v2", "cuMemAlloc_v2", size)
        self._map_words(words)
        module = self._own_module(images) if kernels else 0
        self._kernels = self._find_kernels(module, kernels)
        self._owned.callback(_destroy_graphs, driver, self._graphs)
        self._ready = self._done = 0
        """Events. `_done` is at the end of the last run that was enqueued without a wait."""

    @abstractmethod
    def _find_kernels(self, module: int, kernels: Sequence[DeviceKernel]) -> _K: ...

    @abstractmethod
    def _reaches(self, address: int) -> bool | None:
        """Whether memory is the context's, or None if it is no device's."""

    @abstractmethod
    def _record(self, event: int, stream: int, external: bool) -> None: ...

    def _own(self, free: str, make: str, *args: object) -> int:
        handle = self._driver.handle(make, *args)
        self._owned.callback(self._driver, free, handle)
        return handle

    def _own_module(self, images: Sequence[bytes]) -> int:
        """The first that the driver accepts."""
        # HIP reads an image where it lies, for as long as it has the module.
        self._owned.callback(len, images)
        for image in images[:-1]:
            with suppress(DriverError):
                return self._own("cuModuleUnload", "cuModuleLoadData", image)
        return self._own("cuModuleUnload", "cuModuleLoadData", images[-1])

    def _map_words(self, offsets: Sequence[int]) -> None:
        self._clear = bytes(size := STATUS_BYTES * len(offsets))
        host = self._own("cuMemFreeHost", "cuMemHostAlloc", size, self.mapped) if size else 0
        start = self._driver.handle("cuMemHostGetDevicePointer_v2", host, 0) if size else 0
        self._mapped = {offset: start + STATUS_BYTES * n for n, offset in enumerate(offsets)}
        kind = ctypes.c_char * size
        self._words = kind.from_address(host) if size else kind()
        self._words.raw = self._clear

    def is_alive(self) -> bool:
        """Whether the context has been neither destroyed nor reset."""
        return self._driver.context_id(self.context) == self._id

    def check_reachable(self, arrays: Sequence[DeviceArray]) -> None:
        """Raise `InputError` for an array that kernels cannot use.

        No answer is kept, since memory that is freed may come back in another context.
        """
        platform, context = self.words_for
        for array in arrays:
            if (reaches := self._reaches(array.address)) is None:
                raise InputError(f"{array.label} is not in {platform} memory; pass a live array")
            if not reaches:
                raise InputError(
                    f"{array.label} belongs to another {platform} {context}; make that one current"
                )

    def _is_on_device(self, address: int) -> bool | None:
        if (ordinal := self._driver.pointer_attribute(POINTER_DEVICE, address)) is None:
            return None
        return self._driver.number("cuDeviceGet", ordinal) == self.device

    def follow(self, streams: Sequence[int]) -> None:
        """Send work to the first stream, after all that the others hold. With none, to our own."""
        self._stream = streams[0] if streams else self._own_stream
        for other in streams[1:]:
            self._ready = self._ready or self._own("cuEventDestroy_v2", "cuEventCreate", NO_TIMING)
            self._record(self._ready, other, False)
            self._driver("cuStreamWaitEvent", self._stream, self._ready, 0)

    def write(self, offset: int, address: int, size: int) -> None:
        self._driver("cuMemcpyHtoDAsync_v2", self._block + offset, address, size, self._stream)

    def write_now(self, offset: int, address: int, size: int) -> None:
        """Like `write` for a few words, which the host need not keep, even in a capture."""
        for number, word in enumerate((c_uint32 * (size // 4)).from_address(address)):
            self._driver(
                "cuMemsetD32Async", self._block + offset + 4 * number, word, 1, self._stream
            )

    def read(self, offset: int, address: int, size: int) -> None:
        self._driver("cuMemcpyDtoHAsync_v2", address, self._block + offset, size, self._stream)
        self.finish()

    def copy(self, offset: int, address: int, size: int) -> None:
        """Start a copy from the block to other memory on the device."""
        self._driver("cuMemcpyDtoDAsync_v2", address, self._block + offset, size, self._stream)

    def finish(self) -> None:
        self._driver("cuStreamSynchronize", self._stream)

    def first_failure(self) -> int | None:
        self._driver("cuStreamSynchronize", self._stream)
        return self._take_failure() if self._words.raw != self._clear else None

    def _take_failure(self) -> int | None:
        number, self._words.raw = first_set(self._words.raw), self._clear
        return number

    def launch(self, key: int, launches: Sequence[Launch], moved: Mapping[int, int]) -> None:
        whole = key, *moved.items()
        if not (graph := self._graphs.get(whole)):
            # The earlier graphs of this run do not count.
            if len(self._graphs) >= _MAX_GRAPHS + key:
                self._drop_graphs()
            graph = self._graphs[whole] = self._kernels.instantiate(self._placed(launches, moved))
        self._driver("cuGraphLaunch", graph, self._stream)

    def _drop_graphs(self) -> None:
        _destroy_graphs(self._driver, self._graphs)

    def _placed(self, launches: Sequence[Launch], moved: Mapping[int, int]) -> list[Launch]:
        moved = {**self._mapped, **moved}
        return [
            Launch(launch.kernel, tuple(moved.get(x, self._block + x) for x in launch.args))
            for launch in launches
        ]

    def is_capturing(self, stream: int) -> bool:
        self._driver("cuStreamIsCapturing", stream, byref(status := c_int()))
        return bool(status.value)

    def begin(self, streams: Sequence[int], capturing: bool) -> None:
        """Like `follow`, for a run that does not wait. It also follows the last such run.

        In a capture the event is an external one, so that each replay takes its turn too.
        """
        if not self._done:
            self._done = self._own("cuEventDestroy_v2", "cuEventCreate", NO_TIMING)
            self._owned.callback(self._driver, "cuEventSynchronize", self._done)
        self.follow(streams)
        self._driver("cuStreamWaitEvent", self._stream, self._done, capturing)
        self._capturing = capturing

    def end(self, streams: Sequence[int]) -> None:
        """Mark the end of the run, and hold back the other streams that `begin` had until then."""
        capturing, self._capturing = self._capturing, False
        self._record(self._done, self._stream, capturing)
        for other in streams[1:]:
            self._driver("cuStreamWaitEvent", other, self._done, 0)

    def has_failed(self) -> bool:
        """Whether a check has failed so far. It does not wait."""
        return self._words.raw != self._clear

    def settle(self) -> int | None:
        """Like `first_failure`, for all runs between `begin` and `end`."""
        if not self._done:
            return None
        self._driver("cuEventSynchronize", self._done)
        return self._take_failure() if self.has_failed() else None


AnySession = StreamSession[Any, Any]


def _destroy_graphs(driver: Callable[..., None], graphs: dict[object, int]) -> None:
    while graphs:
        driver("cuGraphExecDestroy", graphs.popitem()[1])


def _release(driver: Driver, context: int, identity: int | None, owned: ExitStack) -> None:
    # All that was in a destroyed context has gone, and its handles may now be another's.
    with suppress(DriverError):
        if driver.context_id(context) == identity:
            with driver.within(context):
                owned.close()
