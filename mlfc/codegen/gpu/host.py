"""Lays a program out in one block of device memory, and prints the C that describes it."""

from collections.abc import Mapping
from importlib import resources
from pathlib import PurePosixPath

import numpy as np

from mlfc.codegen.constants import write_constants
from mlfc.codegen.gpu.source import dynamic_shared_bytes
from mlfc.codegen.memory import plan_constants, plan_memory
from mlfc.codegen.options import Options
from mlfc.codegen.ports import size_infos, tensor_infos
from mlfc.codegen.program import Program, ProgramCall
from mlfc.codegen.render import render
from mlfc.mlf import Blob
from mlfc.mlf.device import (
    STATUS_BYTES,
    DeviceCode,
    DeviceKernel,
    Launch,
    Plan,
    constants_member,
    first_state_member,
)
from mlfc.mlf.module import first_state
from mlfc.mlf.shaders import workgroups
from mlfc.target import Target
from mlfc.tir.indexing import round_up
from mlfc.tir.lowering.threads import can_fail

_DRIVER_FILES = {
    "cuda": ["streams.h", "cuda.c"],
    "rocm": ["streams.h", "rocm.c"],
    "opencl": ["opencl.c"],
    "vulkan": [f"vulkan{x}" for x in ("_api.h", "_device.h", "_device.c", "_launches.c", ".c")],
}


def device_kernel(step: ProgramCall, name: str, target: Target) -> DeviceKernel:
    """How to launch a call's function under `name`, and the status to give if it fails."""
    function, gpu = step.function, target.machine.gpu
    assert function.launch and gpu
    # A kernel that the tuner builds on its own has no fault to name.
    status = (step.status or 1) if can_fail(step.function) else 0
    grid, block = function.launch.grid, function.launch.block
    shared = 0 if target.kind == "vulkan" else dynamic_shared_bytes(function, target)
    return DeviceKernel(name, function.name, grid, block, status, shared, gpu.starts_early)


def plan_block(program: Program, options: Options) -> tuple[Plan, list[DeviceKernel], Blob]:
    """The block holds the constants, the state, the workspace, the ports and the status words.

    They lie in that order. Also gives the kernels that the launches number, and the bytes of the
    constants.
    """
    alignment = options.workspace_alignment
    constants = plan_constants(program.constants, alignment)
    data = np.zeros(constants.size, np.uint8)
    write_constants(program.constants, constants.offsets, data)

    workspace = plan_memory(program, options)
    offsets = {**constants.offsets}
    offsets |= {buffer: constants.size + x.offset for buffer, x in program.state_of.items()}
    start = constants.size + program.state_bytes
    offsets |= {buffer: start + at for buffer, at in workspace.offsets.items()}
    # One byte more, so that not even an empty buffer has the offset of a port.
    end, ports = round_up(start + workspace.size + 1, alignment), []
    for port in (*program.inputs, *program.outputs):
        offsets[port.buffer] = end
        ports.append(end)
        end += round_up(max(port.buffer.nbytes, 1), alignment)

    numbers: dict[DeviceKernel, int] = {}
    launches, word = [], end
    for step in program.calls:
        kernel = device_kernel(step, step.function.name, options.target)
        args = (*(offsets[buffer] for buffer in step.buffers), *[word] * bool(kernel.status))
        word += STATUS_BYTES * bool(kernel.status)
        launches.append(Launch(numbers.setdefault(kernel, len(numbers)), args))
    plan = Plan(max(word, end + STATUS_BYTES), tuple(ports), end, tuple(launches))
    return plan, list(numbers), data.data


def host_files(
    program: Program,
    code: DeviceCode,
    files: Mapping[str, Blob],
    constants_bytes: int,
    options: Options,
) -> Mapping[str, Blob]:
    """The generated C, and the part of the runtime that it needs. `files` has the images."""
    images = {f"{options.prefix}_image{n}": member for n, member in enumerate(code.images)}
    weights = {f"{options.prefix}_constants": constants_member(options.name)} if code.plan else {}
    first = first_state(state.info for state in program.states)
    starts = {f"{options.prefix}_first_state": first_state_member(options.name)} if first else {}
    ports = (*program.inputs, *program.outputs)
    placed = list(zip(ports, code.plan.ports, strict=True)) if code.plan else []
    sizes = size_infos(ports)
    numbers = {size.name: number for number, size in enumerate(sizes)}
    tensors = [
        (offset, info, [numbers[name] for name in info.dims if name])
        for port, offset in placed
        for info in tensor_infos([port])
    ]
    grids = {x.name: x.launch.grid for x in program.kernels if x.launch}
    text = render(
        "gpu.c",
        name=options.name,
        prefix=options.prefix,
        code=code,
        plan=code.plan,
        images=list(images),
        shaders={
            shader.symbol: (symbol, len(files[member]), *workgroups(grids[shader.symbol]), shader)
            for (symbol, member), shader in zip(images.items(), code.shaders, strict=False)
        },
        embedded={
            symbol: PurePosixPath(x).name for symbol, x in (images | weights | starts).items()
        },
        num_inputs=len(tensor_infos(program.inputs)),
        tensors=tensors,
        sizes=sizes,
        num_given=len(size_infos(program.inputs)),
        size_ports=[offset for port, offset in placed if port.sizes],
        constants_size=constants_bytes,
        first_state_size=len(first),
    )
    runtime = "gpu.h", "gpu.c", *_DRIVER_FILES[code.kind], *["gpu_graph.c"] * (not code.plan)
    return {
        f"codegen/host/src/{options.file_stem}0.c": text.encode(),
        **dict.fromkeys(starts.values(), first),
        **dict(_runtime_member(f"mlfc_{name}") for name in runtime),
    }


def _runtime_member(name: str) -> tuple[str, Blob]:
    data = (resources.files("mlfc.runtime.gpu") / "c" / name).read_bytes()
    return f"runtime/{'include' if name.endswith('.h') else 'src'}/{name}", data
