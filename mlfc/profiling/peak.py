"""Measures how many multiply-adds a second this machine does when it does nothing else."""

import ctypes
import timeit
from functools import partial

import numpy as np

from mlfc.codegen.llvm.backend import LLVMBackend
from mlfc.codegen.llvm.objects import compile_object
from mlfc.codegen.options import Options
from mlfc.runtime.loader import link
from mlfc.support.threads import side_by_side
from mlfc.target import Machine, available_cores, parse_target
from mlfc.tir.dtype import FLOAT32, INT32
from mlfc.tir.expr import ZERO, Buffer, Expr, Var, const, op
from mlfc.tir.instructions.dot import INSTRUCTIONS
from mlfc.tir.passes import generic_passes
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import Allocate, For, Function, LoopKind, LoopModule, Stmt, Store, seq

_STEPS = 1 << 16
"""A fraction of a millisecond, so that most rounds escape being interrupted."""
_ROUNDS = 2000
"""Long enough for a scheduler to move apart two threads that woke on one core."""
_SPARE_REGISTERS = 4


def measure_peak(threads: int, *, integer: bool) -> float:
    """The most multiply-adds a second that this machine does.

    For float32, or else for the best dot product of bytes, with the threads side by side.
    """
    target = parse_target("llvm")
    backend = LLVMBackend(Options(target, "peak", 1))
    function, products = _chains(target.machine, integer)
    module = run_passes(LoopModule((function,)), [*generic_passes(), *backend.passes()])
    library = link([compile_object([backend.print(module)], target)], {}, [function.name])
    kernel = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library[function.name])

    def rate() -> float:
        data = np.zeros(target.machine.registers * target.machine.vector_bytes, np.uint8)
        rounds = timeit.repeat(partial(kernel, data.ctypes.data), repeat=_ROUNDS, number=1)
        # The very best may have had a core to itself, before a sibling thread started.
        return products / float(np.quantile(rounds, 0.1))

    return sum(side_by_side([rate] * min(threads, available_cores())))


def _chains(machine: Machine, integer: bool) -> tuple[Function, int]:
    """A function that keeps the registers full of independent sums, and its multiply-adds.

    Each sum is also an operand of its next product, which therefore cannot leave the loop.
    """
    instruction = INSTRUCTIONS[machine.dot_products[0]]
    count, lanes = machine.registers - _SPARE_REGISTERS, machine.vector_bytes // 4
    data = Buffer("data", (count + 1, lanes), INT32 if integer else FLOAT32)
    sums = Buffer("sums", data.shape, data.dtype)
    row, lane = Var("row"), Var("lane")

    def fill(buffer: Buffer, rows: int, value: Expr) -> Stmt:
        store = Store(buffer, (row, lane), value)
        vector = For(lane, ZERO, const(lanes), store, LoopKind.VECTORIZED)
        return For(row, ZERO, const(rows), vector, LoopKind.UNROLLED)

    total, factor = sums[row, lane], sums[count, lane]
    grown = (
        total + instruction.product(total, factor) if integer else op("fma", total, factor, total)
    )
    body = seq(
        fill(sums, count + 1, data[row, lane]),
        For(Var("step"), ZERO, const(_STEPS), fill(sums, count, grown)),
        fill(data, count, total),
    )
    products = _STEPS * count * lanes * (instruction.depth if integer else 1)
    return Function("peak", (data,), Allocate(sums, body)), products
