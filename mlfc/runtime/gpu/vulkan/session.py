"""Runs a module on a Vulkan device."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise

from mlfc.mlf.device import DeviceCode, Launch
from mlfc.mlf.shaders import workgroups
from mlfc.runtime.gpu.device import StatusWords
from mlfc.runtime.gpu.plans import allocations, pieces
from mlfc.runtime.gpu.vulkan.api import VK, new
from mlfc.runtime.gpu.vulkan.devices import chosen_device
from mlfc.runtime.gpu.vulkan.logical import LogicalDevice
from mlfc.runtime.gpu.vulkan.pipelines import Pipelines, adapted, check_device
from mlfc.runtime.gpu.vulkan.spans import barriers, spans_of

_STAGING_BYTES = 16 << 20


def _destroy(owned: ExitStack, process: int) -> None:
    """In a fork, the driver would hang, or free what the parent still uses."""
    if os.getpid() == process:
        owned.close()


class VulkanSession:
    """A module's pipelines and its block of memory, on a logical device of its own.

    Copies pass through a staging buffer. Work is only recorded until something waits, so the
    uploads, the launches and the first download of a run are one submission.
    """

    def __init__(
        self,
        images: Sequence[bytes],
        code: DeviceCode,
        launches: Sequence[Launch],
        boundaries: Sequence[int],
        words: Sequence[int] = (),
    ) -> None:
        physical, self._kernels = chosen_device(), code.kernels
        binaries = {
            x.symbol: adapted(y, x, physical) for x, y in zip(code.shaders, images, strict=True)
        }
        threads = max((x.block for x in code.kernels), default=0)
        check_device(physical, list(binaries.values()), code.shaders, threads)
        self._cuts = allocations(boundaries, physical.max_allocation, "maxMemoryAllocationSize")

        owned = ExitStack()
        weakref.finalize(self, _destroy, owned, os.getpid()).atexit = False
        self._device = device = LogicalDevice(physical, owned)
        self._parts = [device.storage(stop - start) for start, stop in pairwise(self._cuts)]
        self._room, self._staged = min(self._cuts[-1], physical.max_allocation, _STAGING_BYTES), 0
        self._staging, self._mapped = device.staging(self._room)
        self._uploads, self._download = device.command_buffer(), device.command_buffer()
        self._recorded: dict[int, int] = {}
        self._launched: list[int] = []

        by_symbol = {x.symbol: x for x in code.shaders}
        shaders = {x: by_symbol[code.kernels[x.kernel].symbol] for x in launches}
        self._spans = {launch: spans_of(launch, shader) for launch, shader in shaders.items()}
        pipelines = Pipelines(device, self._cuts, self._parts, list(shaders.values()))
        self._dispatches = {
            launch: pipelines.dispatch(shader, binaries[shader.symbol], self._spans[launch])
            for launch, shader in shaders.items()
        }
        self._words = StatusWords(self, words)

    def _chunks(self, offset: int, size: int) -> Iterator[tuple[int, int, int, int]]:
        """Each has a buffer, its offset there and in the copy, and a size that can be staged."""
        for part, start, done, count in pieces(self._cuts, offset, size):
            for at in range(0, count, self._room):
                yield self._parts[part], start + at, done + at, min(count - at, self._room)

    def _copy(self, commands: int, source: int, to: int, **region: int) -> None:
        self._device.barrier(commands)
        self._device.vk("vkCmdCopyBuffer", commands, source, to, 1, new("VkBufferCopy", **region))

    def write(self, offset: int, address: int, size: int) -> None:
        for buffer, start, done, count in self._chunks(offset, size):
            if self._launched or self._staged + count > self._room:
                self.finish()
            if not self._staged:
                self._device.begin(self._uploads)
            at, self._staged = self._staged, self._staged + count
            ctypes.memmove(self._mapped + at, address + done, count)
            self._copy(
                self._uploads, self._staging, buffer, srcOffset=at, dstOffset=start, size=count
            )

    def read(self, offset: int, address: int, size: int) -> None:
        device = self._device
        for buffer, start, done, count in self._chunks(offset, size):
            device.begin(self._download)
            self._copy(self._download, buffer, self._staging, srcOffset=start, size=count)
            device.barrier(self._download, for_host=True)
            device.vk("vkEndCommandBuffer", self._download)
            self._submit(self._download)
            ctypes.memmove(address + done, self._mapped, count)

    def launch(self, key: int, launches: Sequence[Launch], moved: Mapping[int, int]) -> None:
        assert not moved
        if key not in self._recorded:
            self._recorded[key] = self._record(launches)
        if self._launched:
            self.finish()
        self._launched = [self._recorded[key]]

    def _record(self, launches: Sequence[Launch]) -> int:
        device, point = self._device, VK.PIPELINE_BIND_POINT_COMPUTE
        device.begin(commands := device.command_buffer())
        device.barrier(commands)
        for launch, waits in zip(
            launches, barriers([self._spans[x] for x in launches]), strict=True
        ):
            if waits:
                device.barrier(commands)
            pipeline, layout, descriptors = self._dispatches[launch]
            device.vk("vkCmdBindPipeline", commands, point, pipeline)
            sets = 1, ctypes.c_uint64(descriptors)
            device.vk("vkCmdBindDescriptorSets", commands, point, layout, 0, *sets, 0, None)
            device.vk("vkCmdDispatch", commands, *workgroups(self._kernels[launch.kernel].grid), 1)
        device.vk("vkEndCommandBuffer", commands)
        return commands

    def _submit(self, *last: int) -> None:
        uploads, launched = [self._uploads] * bool(self._staged), self._launched
        self._staged, self._launched = 0, []
        for commands in uploads:
            self._device.vk("vkEndCommandBuffer", commands)
        if buffers := [*uploads, *launched, *last]:
            self._device.run(buffers)

    def finish(self) -> None:
        self._submit()

    def first_failure(self) -> int | None:
        return self._words.first_failure(self)
