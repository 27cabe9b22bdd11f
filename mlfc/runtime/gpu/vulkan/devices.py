"""Finds Vulkan's devices, and what each allows."""

import functools
import os
from typing import Any

from mlfc.mlf.shaders import FEATURES, FLOAT_CONTROLS, MAX_RANGE
from mlfc.runtime.gpu.device import DeviceInfo, DriverError, named_device, refuse_fork
from mlfc.runtime.gpu.vulkan.api import INSTALL, VARIABLE, VK, Loader, new

LIBRARY = "libvulkan.so.1"
_BYTES_EXTENSION, _FLOATS_EXTENSION = b"VK_KHR_8bit_storage", b"VK_KHR_shader_float_controls"
_MAX_THREADS, _MAX_SHARED_BYTES = 256, 48 << 10
"""A device's target allows no more, since larger blocks leave few side by side."""
_MAX_DESCRIPTORS = 32


class PhysicalDevice:
    """One that has Vulkan 1.1."""

    def __init__(self, vk: Loader, handle: int) -> None:
        self.vk, self.handle = vk, handle
        listed = vk.listed(
            "VkExtensionProperties", "vkEnumerateDeviceExtensionProperties", handle, None
        )
        names = {x.extensionName for x in listed}
        self.extensions = [x for x in (_BYTES_EXTENSION, _FLOATS_EXTENSION) if x in names]

        floats = new("VkPhysicalDeviceFloatControlsProperties")
        subgroups = new(
            "VkPhysicalDeviceSubgroupProperties",
            pNext=floats if _FLOATS_EXTENSION in names else None,
        )
        memory = new("VkPhysicalDeviceMaintenance3Properties", pNext=subgroups)
        found = new("VkPhysicalDeviceProperties2", pNext=memory)
        vk("vkGetPhysicalDeviceProperties2", handle, found)
        self.properties, self.limits = found.properties, found.properties.limits
        self.max_allocation: int = memory.maxMemoryAllocationSize
        self.max_range: int = min(self.limits.maxStorageBufferRange, MAX_RANGE)
        self.subgroup_size: int = subgroups.subgroupSize
        self.max_threads: int = min(
            self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0]
        )

        chain, parts = self.feature_chain()
        vk("vkGetPhysicalDeviceFeatures2", handle, chain)
        self.features = [x for x, part in parts.items() if getattr(part, FEATURES[x].name)]
        """By their options."""
        widths = 32, *[64] * ("supports_float64" in self.features)
        self.float_controls = [
            x for x in FLOAT_CONTROLS if all(getattr(floats, f"{x.property}{n}") for n in widths)
        ]

    def feature_chain(self) -> tuple[Any, dict[str, Any]]:
        """Structs with every feature off, and the one that holds each of `FEATURES`."""
        octets = new("VkPhysicalDevice8BitStorageFeatures")
        following = octets if _BYTES_EXTENSION in self.extensions else None
        halves = new("VkPhysicalDevice16BitStorageFeatures", pNext=following)
        chain = new("VkPhysicalDeviceFeatures2", pNext=halves)
        return chain, dict(zip(FEATURES, [octets, halves, *[chain.features] * 2], strict=True))

    @property
    def target(self) -> str:
        limits = {
            "max_num_threads": min(self.max_threads, _MAX_THREADS),
            "max_shared_memory_per_block": min(
                self.limits.maxComputeSharedMemorySize, _MAX_SHARED_BYTES
            ),
            "max_per_stage_descriptor_storage_buffer": min(
                self.limits.maxPerStageDescriptorStorageBuffers, _MAX_DESCRIPTORS
            ),
            "max_storage_buffer_range": self.max_range,
            **dict.fromkeys(self.features, 1),
        }
        return " ".join(["vulkan", *(f"-{name}={value}" for name, value in limits.items())])


@functools.cache
def _open(path: str) -> tuple[int, list[PhysicalDevice]]:
    """The process that made the instance, which is kept for good, and its devices."""
    vk = Loader(path)
    application = new("VkApplicationInfo", apiVersion=VK.API_VERSION_1_1)
    request = new("VkInstanceCreateInfo", pApplicationInfo=application)
    instance = vk.filled("void*", "vkCreateInstance", request, None)

    def version(handle: int) -> Any:
        return vk.filled(
            "VkPhysicalDeviceProperties", "vkGetPhysicalDeviceProperties", handle
        ).apiVersion

    handles = vk.listed("void*", "vkEnumeratePhysicalDevices", instance)
    if not (found := [PhysicalDevice(vk, x) for x in handles if version(x) >= VK.API_VERSION_1_1]):
        raise DriverError(f"no device has Vulkan 1.1; {INSTALL}")
    return os.getpid(), found


def chosen_device() -> PhysicalDevice:
    """The one that the environment names, or else the first: a discrete GPU, if there is one."""
    process, found = _open(LIBRARY)
    refuse_fork(process)
    ranks = {VK.PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: 2, VK.PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: 1}
    usual = max(found, key=lambda x: ranks.get(x.properties.deviceType, 0))
    return named_device(VARIABLE, found, usual)


def devices() -> list[DeviceInfo]:
    """Vulkan reports neither a clock rate nor compute units."""
    return [
        DeviceInfo(
            name=x.properties.deviceName.decode(errors="replace"),
            driver="Vulkan {}.{}".format(*divmod(x.properties.apiVersion >> 12, 1 << 10)),
            clock_khz=0,
            compute_units=0,
            warp_size=x.subgroup_size,
            max_threads=x.max_threads,
            shared_bytes=x.limits.maxComputeSharedMemorySize,
            target=x.target,
        )
        for x in _open(LIBRARY)[1]
    ]
