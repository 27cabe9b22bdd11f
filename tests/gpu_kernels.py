"""Runs GPU kernels on OpenCL and on CUDA, and compiles them with NVRTC, with no host code."""

import functools
import importlib

import numpy as np

from mlfc.codegen.gpu import compilers
from mlfc.codegen.gpu.passes import device_passes
from mlfc.codegen.gpu.source import (
    device_source,
    dynamic_shared_bytes,
    kernel_source,
)
from mlfc.mlf.device import BUFFER_ALIGNMENT, DeviceKernel, Launch
from mlfc.runtime.gpu import cuda, rocm
from mlfc.target import parse_target
from mlfc.testing import device_enabled
from mlfc.tir.indexing import round_up
from mlfc.tir.lowering.lower import lower
from mlfc.tir.lowering.threads import can_fail
from mlfc.tir.passes import generic_passes
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import STATUS, LoopModule
from tests.backends import garbage, with_packings
from tests.external import unavailable


def _imported(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return unavailable(f"{name} is not installed")


def for_device(functions, target):
    """The functions after all their passes, and their source."""
    target = parse_target(target)
    module = run_passes(LoopModule(tuple(functions)), [*generic_passes(), *device_passes(target)])
    return module.functions, device_source(
        [kernel_source(x, target) for x in module.functions], target
    )


def parameters(given, compiled):
    """The buffers that a launch takes, in the shapes that they had before the passes."""
    return [*given.params, *compiled.params[len(given.params) :], *[STATUS] * can_fail(compiled)]


def require_opencl():
    cl = _imported("pyopencl")
    if not device_enabled("opencl"):
        unavailable("no OpenCL device is enabled")
    return cl


@functools.cache
def opencl_queue():
    cl = require_opencl()
    devices = (x for platform in cl.get_platforms() for x in platform.get_devices())
    device = max(devices, key=lambda x: x.type & cl.device_type.GPU)
    return cl, cl.CommandQueue(cl.Context([device]))


def run_on_opencl(functions, arrays, target="opencl"):
    """For each function, what each parameter holds at the end, a status word included.

    Each buffer has an allocation of its own, so that Oclgrind sees any access past its end.
    """
    cl, queue = opencl_queue()
    compiled, source = for_device(functions, target)
    exact = queue.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt -DMLFC_DEVICE_ROUNDS"] * bool(exact)]
    program = cl.Program(queue.context, source).build(options, cache_dir=False)
    flags, lead = cl.mem_flags.COPY_HOST_PTR, np.zeros(BUFFER_ALIGNMENT, np.uint8)
    results = []
    for given, function in zip(functions, compiled, strict=True):
        params = parameters(given, function)
        held = {x: np.array(arrays[x], order="C") if x in arrays else garbage(x) for x in params}
        images = [np.concatenate([lead, held[x].reshape(-1).view(np.uint8)]) for x in params]
        buffers = [cl.Buffer(queue.context, flags, hostbuf=image) for image in images]
        args = [arg for buffer in buffers for arg in (buffer, np.uint64(lead.size))]
        grid, block = function.launch.grid, function.launch.block
        cl.Kernel(program, function.name)(queue, (grid * block,), (block,), *args)
        for param, image, buffer in zip(params, images, buffers, strict=True):
            cl.enqueue_copy(queue, image, buffer)
            assert not image[: lead.size].any()
            held[param] = image[lead.size :].view(param.dtype.numpy).reshape(param.shape)
        results.append(held)
    return results


def run_on_cuda(cases, target):
    """The outputs of each pair of a schedule and its inputs, on CUDA or HIP, compiled together."""
    given = [lower(schedule, f"kernel{n}") for n, (schedule, _) in enumerate(cases)]
    functions, source = for_device(given, target)
    if mcpu := parse_target(target).option("mcpu"):
        images, driver, kind = (
            compilers.compile_hip(source, mcpu)[:1],
            rocm.driver(),
            rocm.HipSession,
        )
    else:
        images = compilers.compile_cuda(source, parse_target(target).option("arch"))
        driver, kind = cuda.driver(), cuda.CudaSession
    shared = [dynamic_shared_bytes(x, parse_target(target)) for x in functions]
    kernels = [
        DeviceKernel(x.name, x.name, x.launch.grid, x.launch.block, 0, size)
        for x, size in zip(functions, shared, strict=True)
    ]
    lists = list(map(parameters, given, functions))
    room = [np.cumsum([0, *(round_up(x.nbytes, 16) for x in params)]).tolist() for params in lists]
    results, size = [], max(starts[-1] for starts in room)
    with driver.within(context := driver.primary_context):
        session = kind(driver, context, images, kernels, size)
        for n, (schedule, arrays) in enumerate(cases):
            arrays, offsets = (
                with_packings(schedule, arrays),
                dict(zip(lists[n], room[n][:-1], strict=True)),
            )
            held = {x: np.array(arrays.get(x, garbage(x)), order="C") for x in offsets}
            for x, array in held.items():
                session.write(offsets[x], array.ctypes.data, array.nbytes)
            session.launch(n, [Launch(n, tuple(offsets.values()))], {})
            for x in schedule.kernel.outputs:
                session.read(offsets[x], held[x].ctypes.data, x.nbytes)
            results.append([held[x] for x in schedule.kernel.outputs])
    return results


def run_schedules(schedules, arrays, target="opencl"):
    """The outputs of each schedule's kernel."""
    for schedule in schedules:
        arrays = with_packings(schedule, arrays)
    functions = [lower(schedule, f"kernel{n}") for n, schedule in enumerate(schedules)]
    results = zip(schedules, run_on_opencl(functions, arrays, target), strict=True)
    return [[held[x] for x in schedule.kernel.outputs] for schedule, held in results]


def compile_cuda(source, arch):
    """The PTX, and the assembler's report on registers and spills."""
    nvrtc = _imported("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    options = [f"--gpu-architecture={arch}".encode(), b"--ptxas-options=-v", b"--no-cache"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode(), log.decode()
