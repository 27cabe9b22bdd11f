"""Compiles loop functions with each back end, and runs them between pages that fault."""

import ctypes
import mmap
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np

from mlfc.codegen.c.backend import CBackend
from mlfc.codegen.llvm.backend import LLVMBackend
from mlfc.codegen.llvm.objects import compile_object, thread_pool_object
from mlfc.codegen.options import Options
from mlfc.target import parse_target
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.lowering.lower import lower
from mlfc.tir.passes import generic_passes
from mlfc.tir.passes.manager import run_passes
from mlfc.tir.stmt import For, LoopKind, LoopModule, map_children
from tests.external import tool

STRICT_C = ["-std=c99", "-Wall", "-Wextra", "-Werror"]

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@contextmanager
def _llvm(module, target, threads):
    backend = LLVMBackend(Options(target, "test", threads))
    module = run_passes(module, [*generic_passes(), *backend.passes()])
    text = backend.print(module)
    llvm.parse_assembly(text, llvm.create_context()).verify()
    builder = llvm.JITLibraryBuilder().add_current_process()
    builder.add_object_img(compile_object([text], target))
    builder.add_object_img(thread_pool_object(target.triple))
    for symbol in (*(x.name for x in module.functions), "mlfc_pool_start", "mlfc_pool_stop"):
        builder.export_symbol(symbol)
    jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    library = builder.link(jit, "test")
    ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32)(library["mlfc_pool_start"])(threads)
    try:
        yield module, library
    finally:
        ctypes.CFUNCTYPE(None)(library["mlfc_pool_stop"])()


def _scalar(stmt):
    if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
        stmt = replace(stmt, kind=LoopKind.SERIAL)
    return map_children(stmt, _scalar)


@contextmanager
def _c(module, target, threads):
    """Plain C has no vectors and no threads, so those loops run one step at a time."""
    backend = CBackend(Options(target, "test", 1))
    module = LoopModule(tuple(replace(x, body=_scalar(x.body)) for x in module.functions))
    module = run_passes(module, [*generic_passes(), *backend.passes()])
    with tempfile.TemporaryDirectory() as folder:
        flags = [*STRICT_C, "-O1", "-shared", "-fPIC", "-o", f"{folder}/test.so"]
        source = backend.source({}, module.functions, {}).encode()
        subprocess.run([tool("gcc"), *flags, "-xc", "-", "-lm"], input=source, check=True)
        library = ctypes.CDLL(f"{folder}/test.so")
    names = (function.name for function in module.functions)
    yield module, {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in names}


# For each kind of target: gives the module after its passes, and its functions' addresses by name.
BACKENDS = {"llvm": _llvm, "c": _c}


def fenced(array, *, at_end):
    """A copy that ends just before a page that faults, or else starts just after one."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert _mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (room - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def garbage(buffer):
    return np.full(buffer.shape, 113).astype(buffer.dtype.numpy)


def run_functions(functions, arrays, target="llvm", threads=1):
    """Each function's status, and what every parameter holds at the end.

    Parameters that `arrays` lacks start as garbage. All runs twice, once against each fence.
    """
    target = parse_target(target)
    with BACKENDS[target.kind](LoopModule(tuple(functions)), target, threads) as (
        module,
        addresses,
    ):
        for at_end in (False, True):
            params = {x for function in functions for x in function.params}
            held = {
                x: fenced(np.asarray(arrays[x]) if x in arrays else garbage(x), at_end=at_end)
                for x in params
            }
            statuses = []
            for source, compiled in zip(functions, module.functions, strict=True):
                args = [held[x] for x in source.params]
                if compiled.scratch:
                    args.append(fenced(garbage(compiled.scratch), at_end=at_end))
                signature = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * len(args))
                statuses.append(signature(addresses[source.name])(*(x.ctypes.data for x in args)))
    return statuses, held


def with_packings(schedule, arrays):
    return {**arrays, **{x.output: evaluate_stage(x, arrays)[0] for x in schedule.packings}}


def run_schedule(schedule, arrays, target="llvm", threads=1):
    """The kernel's outputs."""
    function = lower(schedule, "kernel")
    statuses, held = run_functions([function], with_packings(schedule, arrays), target, threads)
    assert statuses == [0]
    return [held[x] for x in schedule.kernel.outputs]
