"""The passes that prepare loop functions for a GPU. They follow the generic ones."""

from mlfc.target import Target
from mlfc.target.vulkan import VulkanLimits, vulkan_limits
from mlfc.tir.passes.check_loops import CheckLoops
from mlfc.tir.passes.device import LaunchOnOneThread, NarrowIndices, PlanDeviceScratch, VerifyLaunch
from mlfc.tir.passes.expand_casts import ExpandCasts
from mlfc.tir.passes.hoist_barriers import HoistBarriers
from mlfc.tir.passes.long_indices import ConfineIndices
from mlfc.tir.passes.lower_intrinsics import LowerIntrinsics
from mlfc.tir.passes.manager import FunctionPass, Pass
from mlfc.tir.passes.narrow_sizes import ClampBeforeCast
from mlfc.tir.passes.simplify import Simplify
from mlfc.tir.passes.split_longs import SplitLongs
from mlfc.tir.passes.split_vectors import SplitVectors

NATURAL_DIVISIONS = {"natural_div": "/", "natural_rem": "%"}
"""Unsigned, since a device's compiler cannot tell that a thread's number is not negative."""


def device_passes(target: Target) -> list[Pass]:
    """They leave every function with a `launch`."""
    gpu = target.machine.gpu
    assert gpu
    if target.kind == "vulkan":
        last = [CheckLoops(), ConfineIndices(), *spirv_passes(vulkan_limits(dict(target.options)))]
    else:
        last = [NarrowIndices(), LowerIntrinsics((target.kind, "default"), (*NATURAL_DIVISIONS,))]
    return [
        LaunchOnOneThread(),
        VerifyLaunch(gpu.max_threads, gpu.shared_bytes),
        *[HoistBarriers()] * (target.kind == "opencl"),
        PlanDeviceScratch(),
        SplitVectors(),
        Simplify(),
        ClampBeforeCast(),
        *last,
    ]


def spirv_passes(limits: VulkanLimits) -> list[FunctionPass]:
    """Those that leave only arithmetic that SPIR-V has. Routines go through them too."""
    return [
        ExpandCasts(),
        LowerIntrinsics(("routines", "default"), (*NATURAL_DIVISIONS,)),
        *[SplitLongs()] * ("supports_int64" not in limits.features),
    ]
