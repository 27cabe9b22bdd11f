"""Prints what can be counted in a model's CUDA code. It needs no GPU, and gives no speed.

Accesses are followed for a few blocks of each launch, in the first turn of each serial loop.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from cuda.bindings import nvrtc

from mlfc.build import to_kernels
from mlfc.codegen.gpu.passes import device_passes
from mlfc.codegen.gpu.source import device_source, kernel_source
from mlfc.codegen.options import settle_options
from mlfc.frontend import Binding
from mlfc.tir.analysis.patterns import as_contraction, iteration_count
from mlfc.tir.evaluate import evaluate
from mlfc.tir.expr import Address, Buffer, Call, Expr, Load, Op
from mlfc.tir.instructions.warp import CHUNK, WARP
from mlfc.tir.lowering.lower import arguments_of, lower
from mlfc.tir.passes import generic_passes
from mlfc.tir.passes.lower_intrinsics import LowerIntrinsics
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import (
    Allocate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    LoopModule,
    Stmt,
    Store,
    children,
    expressions,
    statements,
)
from mlfc.tir.visit import walk
from mlfc.tuning.sketches.default import default_schedule
from mlfc.tuning.sketches.sketch import SketchInput

SECTOR = 32
BANKS = 32
_BLOCKS = 3


def accesses(
    stmt: Stmt, values: Mapping[Expr, np.ndarray], active: np.ndarray, block: int
) -> Iterator[tuple[Buffer, bool, np.ndarray, int]]:
    """Each buffer, whether it is written, each thread's first byte or -1, and how many it takes."""

    def is_known(expr: Expr) -> bool:
        return not expr.buffers and expr.vars <= values.keys()

    found = [(x, False) for x in walk(*expressions(stmt)) if isinstance(x, Load)]
    found += [(stmt.buffer[stmt.indices], True)] if isinstance(stmt, Store) else []
    places = [(x.buffer, writes, x.indices[0], x.dtype.bytes) for x, writes in found]
    for call in (x for x in expressions(stmt) if isinstance(x, Call)):
        chunks = (x for x in call.args if isinstance(x, Address))
        places += [(x.buffer, False, x.offset, CHUNK) for x in chunks]
    for buffer, writes, index, width in places:
        start = index.args[0] if isinstance(index, Op) and index.name == "ramp" else index
        if is_known(start):
            first = np.where(active, evaluate(start, values) * buffer.dtype.bytes, -1)
            yield buffer, writes, first, width
    match stmt:
        case For(var, start, kind=kind) if is_known(start):
            numbers = {LoopKind.BLOCK: np.array(block), LoopKind.THREAD: np.arange(active.size)}
            values = {**values, var: numbers.get(kind, evaluate(start, values))}
        case Let(var, value) if is_known(value) and not isinstance(value, Call):
            values = {**values, var: evaluate(value, values)}
        case If(condition, body, otherwise) if is_known(condition):
            taken = evaluate(condition, values)
            yield from accesses(body, values, active & taken, block)
            yield from accesses(otherwise, values, active & ~taken, block)
            return
    for child in children(stmt):
        yield from accesses(child, values, active, block)


def traffic(function: Function) -> Counter[str]:
    """The sectors that stores touch and the passes through shared memory, and the least of each."""
    counts, launch = Counter(), function.launch
    arrays = (x for x in statements(function.body) if isinstance(x, Allocate))
    shared = {x.buffer for x in arrays if x.shared or x.pointer is not None}
    blocks = np.unique(np.linspace(0, launch.grid - 1, _BLOCKS, dtype=int))
    for block in blocks:
        everyone = np.ones(launch.block, bool)
        for buffer, writes, firsts, width in accesses(function.body, {}, everyone, block):
            if buffer in shared:
                # A pass serves as many threads as a word from each bank would.
                kind, unit, group = "passes", 4, WARP * 4 // max(width, 4)
            elif writes and buffer in function.params:
                kind, unit, group = "sectors", SECTOR, WARP
            else:
                continue
            for part in np.split(firsts, range(group, firsts.size, group)):
                touched = np.unique(part[part >= 0, None] + np.arange(width))
                units = np.unique(touched // unit)
                if kind == "passes":
                    taken, least = np.bincount(units % BANKS, minlength=1).max(), min(1, units.size)
                else:
                    taken, least = units.size, -(-touched.size // SECTOR)
                counts[kind] += taken * launch.grid / blocks.size
                counts[f"least {kind}"] += least * launch.grid / blocks.size
    return counts


def spilled_bytes(source: str, arch: str) -> int:
    """What the assembler keeps in local memory, of all kernels together."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    flags = [f"--gpu-architecture={arch}", "--fmad=false", "--ptxas-options=-v", "--no-cache"]
    nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    frames = re.findall(rb"(\d+) bytes stack frame", log)
    if not frames:
        raise RuntimeError(log.decode())
    return sum(map(int, frames))


def count(model: object, target: str) -> dict[str, float]:
    """The figures of a model's default schedules, by their headings."""
    options = settle_options(target)
    target, graph = options.target, to_kernels(model, Binding(), options)
    passes = [*generic_passes(), *device_passes(target)]
    total, codes = Counter(), []
    for number, (kernel, calls) in enumerate(Counter(x.kernel for x in graph.calls).items()):
        schedule = default_schedule(SketchInput(kernel, target.machine, 1))
        module = LoopModule((lower(schedule, f"kernel{number}"),))
        module = run_passes(module, [x for x in passes if not isinstance(x, LowerIntrinsics)])
        codes.append(kernel_source(*run_passes(module, passes[-1:]).functions, target))
        own = traffic(*module.functions)
        own["weights"] = sum(x.nbytes for x in arguments_of(schedule) if x not in kernel.inputs)
        own["weights"] += sum(x.nbytes for x in arguments_of(schedule) if x in kernel.constants)
        own["products"] = sum(iteration_count(x) for x in kernel.stages if as_contraction(x))
        own["on tensor cores"] = own["products"] * ("mma_" in codes[-1].text)
        total.update({name: value * calls for name, value in own.items()})
    return {
        "launches": len(graph.calls),
        "weights, MB": total["weights"] / 1e6,
        "multiply-adds on tensor cores, %": 100 * total["on tensor cores"] / total["products"],
        "spilled bytes": spilled_bytes(device_source(codes, target), target.option("arch")),
        "sectors stored, over the least": total["sectors"] / total["least sectors"],
        "shared passes, over the least": total["passes"] / total["least passes"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m apps.benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="ONNX files of fixed sizes")
    parser.add_argument("--target", default="cuda -arch=sm_90")
    options = parser.parse_args()
    for number, model in enumerate(options.models):
        figures = count(model, options.target)
        if not number:
            print(f"| model | {' | '.join(figures)} |\n|---|{'--:|' * len(figures)}")
        print(f"| {model.stem} | {' | '.join(f'{x:.4g}' for x in figures.values())} |", flush=True)


if __name__ == "__main__":
    main()
