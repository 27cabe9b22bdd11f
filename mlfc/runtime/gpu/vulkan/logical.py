"""A logical device: its queue, its memory, and the objects that it must destroy."""

import ctypes
from contextlib import ExitStack
from typing import Any

from mlfc.mlf.shaders import FEATURES
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.gpu.vulkan.api import VARIABLE, VK, array, new
from mlfc.runtime.gpu.vulkan.devices import PhysicalDevice

_TRANSFERS = VK.BUFFER_USAGE_TRANSFER_SRC_BIT | VK.BUFFER_USAGE_TRANSFER_DST_BIT
_MAPPABLE = VK.MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK.MEMORY_PROPERTY_HOST_COHERENT_BIT
_STAGES = VK.PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK.PIPELINE_STAGE_TRANSFER_BIT
_WRITES = VK.ACCESS_SHADER_WRITE_BIT | VK.ACCESS_TRANSFER_WRITE_BIT
_READS = VK.ACCESS_SHADER_READ_BIT | VK.ACCESS_TRANSFER_READ_BIT


class LogicalDevice:
    """It has every one of `FEATURES` that it can. `owned` destroys it, and all that it makes."""

    def __init__(self, physical: PhysicalDevice, owned: ExitStack) -> None:
        self.physical, self._owned = physical, owned
        self.vk = vk = physical.vk
        families = vk.listed(
            "VkQueueFamilyProperties", "vkGetPhysicalDeviceQueueFamilyProperties", physical.handle
        )
        able = [n for n, x in enumerate(families) if x.queueFlags & VK.QUEUE_COMPUTE_BIT]
        if not able:
            raise DriverError(
                f"the device has no queue for computing; choose another with {VARIABLE}"
            )
        self.handle: int = self._open(able[0])
        owned.callback(vk, "vkDestroyDevice", self.handle, None)
        self._queue = vk.filled("void*", "vkGetDeviceQueue", self.handle, able[0], 0)
        resets = VK.COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        self._pool = self.create("CommandPool", flags=resets, queueFamilyIndex=able[0])

    def _open(self, family: int) -> Any:
        chain, parts = self.physical.feature_chain()
        for option in self.physical.features:
            setattr(parts[option], FEATURES[option].name, 1)
        queue = new(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=family,
            queueCount=1,
            pQueuePriorities=ctypes.c_float(1),
        )
        names = self.physical.extensions
        request = new(
            "VkDeviceCreateInfo",
            pNext=chain,
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=(ctypes.c_char_p * len(names))(*names),
        )
        return self.vk.filled("void*", "vkCreateDevice", self.physical.handle, request, None)

    def own(self, destroy: str, name: str, *args: object) -> int:
        handle: int = self.vk.filled("uint64_t", name, self.handle, *args, None)
        self._owned.callback(self.vk, destroy, self.handle, handle, None)
        return handle

    def create(self, kind: str, **members: object) -> int:
        return self.own(
            f"vkDestroy{kind}", f"vkCreate{kind}", new(f"Vk{kind}CreateInfo", **members)
        )

    def storage(self, size: int) -> int:
        """A buffer for kernels."""
        usage = _TRANSFERS | VK.BUFFER_USAGE_STORAGE_BUFFER_BIT
        return self._buffer(size, usage, VK.MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)[0]

    def staging(self, size: int) -> tuple[int, int]:
        """A buffer for copies, and its address on the host."""
        cached = _MAPPABLE | VK.MEMORY_PROPERTY_HOST_CACHED_BIT
        buffer, memory = self._buffer(size, _TRANSFERS, cached, _MAPPABLE)
        return buffer, self.vk.filled("void*", "vkMapMemory", self.handle, memory, 0, size, 0)

    def _buffer(self, size: int, usage: int, *wishes: int) -> tuple[int, int]:
        """Vulkan promises a type of memory that has the last of the `wishes`."""
        vk, buffer = self.vk, self.create("Buffer", size=size, usage=usage)
        needs = vk.filled(
            "VkMemoryRequirements", "vkGetBufferMemoryRequirements", self.handle, buffer
        )
        has = vk.filled(
            "VkPhysicalDeviceMemoryProperties",
            "vkGetPhysicalDeviceMemoryProperties",
            self.physical.handle,
        )
        number = next(
            n
            for wish in wishes
            for n in range(has.memoryTypeCount)
            if needs.memoryTypeBits >> n & 1 and has.memoryTypes[n].propertyFlags & wish == wish
        )
        request = new("VkMemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=number)
        memory = self.own("vkFreeMemory", "vkAllocateMemory", request)
        vk("vkBindBufferMemory", self.handle, buffer, memory, 0)
        return buffer, memory

    def command_buffer(self) -> int:
        request = new("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        return int(self.vk.filled("void*", "vkAllocateCommandBuffers", self.handle, request))

    def begin(self, commands: int) -> None:
        """Start afresh, even if an interrupt cut the last recording short."""
        self.vk("vkResetCommandBuffer", commands, 0)
        self.vk("vkBeginCommandBuffer", commands, new("VkCommandBufferBeginInfo"))

    def barrier(self, commands: int, *, for_host: bool = False) -> None:
        """What follows in the queue waits for all that came before."""
        stages, accesses = (
            (VK.PIPELINE_STAGE_HOST_BIT, VK.ACCESS_HOST_READ_BIT)
            if for_host
            else (_STAGES, _READS | _WRITES)
        )
        barrier = new("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=accesses)
        self.vk("vkCmdPipelineBarrier", commands, _STAGES, stages, 0, 1, barrier, 0, None, 0, None)

    def run(self, buffers: list[int]) -> None:
        """Submit command buffers, and wait for them."""
        work = new(
            "VkSubmitInfo", commandBufferCount=len(buffers), pCommandBuffers=array("void*", buffers)
        )
        try:
            self.vk("vkQueueSubmit", self._queue, 1, work, 0)
        finally:
            # Not even an interrupt leaves work under way, so anything may then be destroyed.
            self.vk("vkQueueWaitIdle", self._queue)
