"""Makes the pipeline and the descriptor set of each launch."""

import ctypes
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mlfc.errors import ArchiveError
from mlfc.mlf.device import BUFFER_ALIGNMENT
from mlfc.mlf.shaders import ENTRY_POINT, FEATURES, FLOAT_CONTROLS, FLOAT_EXTENSION, Shader
from mlfc.runtime.gpu.device import DriverError
from mlfc.runtime.gpu.plans import part_at
from mlfc.runtime.gpu.vulkan.api import VK, array, new
from mlfc.runtime.gpu.vulkan.devices import PhysicalDevice
from mlfc.runtime.gpu.vulkan.logical import LogicalDevice
from mlfc.runtime.gpu.vulkan.spans import ByteSpan, descriptors_of

_HEADER_WORDS = 5
_EXTENSION, _EXECUTION_MODE, _CAPABILITY, _NAME = 10, 16, 17, 5
_STORAGE = VK.DESCRIPTOR_TYPE_STORAGE_BUFFER
_Words = NDArray[np.uint32]


def _preamble(words: _Words) -> Iterator[tuple[int, _Words]]:
    """The opcode and the words of each instruction before the first name."""
    start = _HEADER_WORDS
    while start < len(words) and (opcode := int(words[start]) & 0xFFFF) != _NAME:
        if not (length := int(words[start]) >> 16):
            break
        yield opcode, words[start : start + length]
        start += length


def adapted(image: bytes, shader: Shader, device: PhysicalDevice) -> _Words:
    """A kernel's SPIR-V, without the float controls that the device lacks."""
    if zlib.crc32(image) != shader.checksum:
        raise ArchiveError(f"the SPIR-V of {shader.symbol} is damaged; build the archive again")
    words = np.frombuffer(image, np.uint32)
    preamble = list(_preamble(words))
    kept = (x for opcode, x in preamble if not _is_lacking(opcode, x, device))
    end = _HEADER_WORDS + sum(len(x) for _, x in preamble)
    return np.concatenate([words[:_HEADER_WORDS], *kept, words[end:]])


def _is_lacking(opcode: int, words: _Words, device: PhysicalDevice) -> bool:
    if opcode == _EXTENSION and not device.float_controls:
        return words[1:].tobytes().rstrip(b"\0") == FLOAT_EXTENSION.encode()
    return any(
        (opcode == _CAPABILITY and words[1] == x.capability)
        or (opcode == _EXECUTION_MODE and words[2] == x.mode)
        for x in FLOAT_CONTROLS
        if x not in device.float_controls
    )


def check_device(
    device: PhysicalDevice, images: Sequence[_Words], shaders: Sequence[Shader], threads: int
) -> None:
    """Raise `DriverError`, naming all that the kernels need and the device lacks."""
    declared = {int(x[-1]) for words in images for op, x in _preamble(words) if op == _CAPABILITY}
    lacking = [
        feature.name
        for option, feature in FEATURES.items()
        if feature.capability in declared and option not in device.features
    ]
    bindings = [x.size for shader in shaders for x in shader.bindings]
    limits = device.limits
    for needed, limit, name in (
        (threads, device.max_threads, "maxComputeWorkGroupInvocations"),
        (
            max((x.shared_bytes for x in shaders), default=0),
            limits.maxComputeSharedMemorySize,
            "maxComputeSharedMemorySize",
        ),
        (
            max((x.descriptors for x in shaders), default=0),
            limits.maxPerStageDescriptorStorageBuffers,
            "maxPerStageDescriptorStorageBuffers",
        ),
        (max(bindings, default=0) + _alignment(device), device.max_range, "maxStorageBufferRange"),
    ):
        lacking += [f"a {name} of {needed}"] * (needed > limit)
    if lacking:
        raise DriverError(
            f"the model needs {', '.join(lacking)}, which the device lacks; compile it with the "
            f"target '{device.target}'"
        )


def _alignment(device: PhysicalDevice) -> int:
    return max(int(device.limits.minStorageBufferOffsetAlignment), BUFFER_ALIGNMENT)


class Dispatch(NamedTuple):
    """What a launch binds."""

    pipeline: int
    layout: int
    descriptors: int


class Pipelines:
    """Launches of a kernel share a pipeline, if their buffers lie alike in their descriptors."""

    def __init__(
        self,
        device: LogicalDevice,
        cuts: Sequence[int],
        parts: Sequence[int],
        launched: Sequence[Shader],
    ) -> None:
        self._device, self._cuts, self._parts = device, cuts, parts
        self._layouts: dict[Shader, tuple[int, int, int]] = {}
        self._pipelines: dict[tuple[Shader, tuple[int, ...]], int] = {}
        count = 1 + sum(x.descriptors for x in launched)
        sizes = new("VkDescriptorPoolSize", type=_STORAGE, descriptorCount=count)
        self._pool = device.create(
            "DescriptorPool", maxSets=1 + len(launched), poolSizeCount=1, pPoolSizes=sizes
        )

    def dispatch(self, shader: Shader, code: _Words, spans: Sequence[ByteSpan]) -> Dispatch:
        physical, share = self._device.physical, len(spans) > shader.descriptors
        ranges, constants = descriptors_of(
            spans, self._cuts, _alignment(physical), physical.max_range, share=share
        )
        if len(ranges) > shader.descriptors:
            raise DriverError(
                f"a kernel's buffers lie too far apart for its {shader.descriptors} descriptors; "
                f"compile the model with the target '{physical.target}', or for a smaller batch"
            )
        if shader not in self._layouts:
            self._layouts[shader] = self._lay_out(shader, code, share)
        module, set_layout, layout = self._layouts[shader]
        if (shader, constants) not in self._pipelines:
            self._pipelines[shader, constants] = self._pipeline(module, layout, constants)
        ranges += ranges[:1] * (shader.descriptors - len(ranges))
        return Dispatch(self._pipelines[shader, constants], layout, self._set(set_layout, ranges))

    def _lay_out(self, shader: Shader, code: _Words, share: bool) -> tuple[int, int, int]:
        create = self._device.create
        module = create("ShaderModule", codeSize=code.nbytes, pCode=np.ctypeslib.as_ctypes(code))
        counts = [shader.descriptors] if share else [1] * shader.descriptors
        kind, stage = "VkDescriptorSetLayoutBinding", VK.SHADER_STAGE_COMPUTE_BIT
        bindings = [
            new(kind, binding=n, descriptorType=_STORAGE, descriptorCount=count, stageFlags=stage)
            for n, count in enumerate(counts)
        ]
        set_layout = create(
            "DescriptorSetLayout", bindingCount=len(counts), pBindings=array(kind, bindings)
        )
        layout = create("PipelineLayout", setLayoutCount=1, pSetLayouts=ctypes.c_uint64(set_layout))
        return module, set_layout, layout

    def _pipeline(self, module: int, layout: int, constants: tuple[int, ...]) -> int:
        entries = [(n, 4 * n, 4) for n in range(len(constants))]
        values = new(
            "VkSpecializationInfo",
            mapEntryCount=len(entries),
            pMapEntries=array("VkSpecializationMapEntry", entries),
            dataSize=4 * len(constants),
            pData=array("uint32_t", constants),
        )
        stage = new(
            "VkPipelineShaderStageCreateInfo",
            stage=VK.SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=ctypes.create_string_buffer(ENTRY_POINT.encode()),
            pSpecializationInfo=values,
        )
        request = new("VkComputePipelineCreateInfo", stage=stage, layout=layout)
        return self._device.own("vkDestroyPipeline", "vkCreateComputePipelines", 0, 1, request)

    def _set(self, layout: int, ranges: Sequence[ByteSpan]) -> int:
        device, buffers = self._device, []
        request = new(
            "VkDescriptorSetAllocateInfo",
            descriptorPool=self._pool,
            descriptorSetCount=1,
            pSetLayouts=ctypes.c_uint64(layout),
        )
        handle: int = device.vk.filled(
            "uint64_t", "vkAllocateDescriptorSets", device.handle, request
        )
        for start, stop, _ in ranges:
            part = part_at(self._cuts, start)
            size = min(stop, self._cuts[part + 1]) - start
            buffers.append((self._parts[part], start - self._cuts[part], size))
        # A write goes on into the bindings that follow.
        write = new(
            "VkWriteDescriptorSet",
            dstSet=handle,
            descriptorCount=len(buffers),
            descriptorType=_STORAGE,
            pBufferInfo=array("VkDescriptorBufferInfo", buffers),
        )
        device.vk("vkUpdateDescriptorSets", device.handle, int(bool(buffers)), write, 0, None)
        return handle
