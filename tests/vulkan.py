"""Runs Vulkan kernels with no executor, and checks their SPIR-V."""

import subprocess

import numpy as np

from mlfc.codegen.gpu.passes import device_passes
from mlfc.codegen.gpu.spirv.compiler import SpirvCompiler
from mlfc.codegen.options import Options
from mlfc.mlf.device import DeviceCode, DeviceKernel, Launch
from mlfc.runtime.gpu.vulkan.session import VulkanSession
from mlfc.target import parse_target
from mlfc.tir.indexing import round_up
from mlfc.tir.lowering.lower import lower
from mlfc.tir.passes import generic_passes
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import LoopModule
from tests.backends import garbage, with_packings
from tests.external import tool
from tests.gpu_kernels import parameters


def assert_valid(files):
    for name, data in files.items():
        if name.endswith(".spv"):
            command = [tool("spirv-val"), "--target-env", "vulkan1.1", "-"]
            done = subprocess.run(command, input=bytes(data), capture_output=True, check=False)
            assert (done.returncode, done.stderr) == (0, b""), f"{name}: {done.stderr.decode()}"


def run_on_vulkan(schedule, arrays, target="vulkan"):
    """The outputs of the schedule's kernel."""
    target, given = parse_target(target), lower(schedule, "kernel")
    passes = [*generic_passes(), *device_passes(target)]
    (function,) = run_passes(LoopModule((given,)), passes).functions
    compiler = SpirvCompiler(Options(target, "default", 1), None)
    files, images, shaders = compiler.link({function: compiler.compile_kernel(function)})
    assert_valid(files)
    kernel = DeviceKernel("kernel", "kernel", function.launch.grid, function.launch.block, 0)
    code = DeviceCode("vulkan", images, (kernel,), None, shaders=shaders)
    params, arrays = parameters(given, function), with_packings(schedule, arrays)
    starts = np.cumsum([0, *(round_up(x.nbytes, 16) for x in params)]).tolist()
    launch, offsets = Launch(0, tuple(starts[:-1])), dict(zip(params, starts, strict=False))
    session = VulkanSession(list(files.values()), code, [launch], starts)
    held = {x: np.array(arrays.get(x, garbage(x)), order="C") for x in params}
    for x, array in held.items():
        session.write(offsets[x], array.ctypes.data, array.nbytes)
    session.launch(0, [launch], {})
    for x in schedule.kernel.outputs:
        session.read(offsets[x], held[x].ctypes.data, x.nbytes)
    return [held[x] for x in schedule.kernel.outputs]
