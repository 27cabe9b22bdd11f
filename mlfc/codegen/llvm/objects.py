"""Makes object files of LLVM text, and of the constants."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from mlfc.codegen.llvm import elf
from mlfc.codegen.llvm.thread_pool import thread_pool_ir
from mlfc.mlf import ALIGNMENT
from mlfc.target import Target, parse_target
from mlfc.target.cpus import BASE_CPUS
from mlfc.target.triples import arch_of, has_threads, is_elf64
from mlfc.tir.dtype import Array

_MARKER = b"mlfc: the constants start here."


def function_attributes(target: Target) -> str:
    """The LLVM attributes that give a function the target's CPU, tuning and features."""
    values = {"target-cpu": target.base_cpu, "tune-cpu": target.tune_cpu}
    values["target-features"] = _features(target)
    return " ".join(f'"{key}"="{value}"' for key, value in values.items())


def _features(target: Target) -> str:
    shares_memory = target.arch == "wasm32" and has_threads(target.triple)
    return ",".join(f"+{feature}" for feature in (*target.features, *["atomics"] * shares_memory))


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.base_cpu, features=_features(target), opt=2, reloc="pic", codemodel="small"
    )


def _optimized(texts: Sequence[str], target: Target) -> Any:
    """Loops arrive tiled, unrolled and vectorised, so little is left for LLVM but registers."""
    machine = _machine(target)
    context = llvm.create_context()
    module, *others = (llvm.parse_assembly(text, context) for text in texts)
    for other in others:
        module.link_in(other)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(texts: Sequence[str], target: Target) -> bytes:
    """One object file of the modules that the texts are."""
    return bytes(_machine(target).emit_object(_optimized(texts, target)))


@cache
def thread_pool_object(triple: str) -> bytes:
    """The thread pool, compiled for the triple's plainest CPU.

    It uses no optional instruction, so that all modules for one triple can share it.
    """
    baseline = parse_target(f"llvm -mtriple={triple} -mcpu={BASE_CPUS[arch_of(triple)]}")
    return compile_object([thread_pool_ir(triple)], baseline)


def assembly(text: str, target: Target) -> str:
    """The assembly that a module of LLVM text becomes for the target, once optimised."""
    return str(_machine(target).emit_assembly(_optimized([text], target)))


def blank_constants_object(symbol: str, size: int, target: Target) -> tuple[Array, int]:
    """An object with a pool of zeros to fill in, and where that starts.

    As text, the weights would take minutes.
    """
    if is_elf64(target.triple):
        small = _marked_object(symbol, 0, target)
        return elf.with_longer_section(small, small.index(_MARKER), size, ALIGNMENT)
    marked = _marked_object(symbol, size, target)
    data, start = np.frombuffer(marked, np.uint8).copy(), marked.index(_MARKER)
    data[start : start + len(_MARKER)] = 0
    return data, start


def _marked_object(symbol: str, size: int, target: Target) -> bytes:
    marker, rest = f"[{len(_MARKER)} x i8]", f"[{max(size - len(_MARKER), 0)} x i8]"
    value = f'{{{marker} c"{_MARKER.decode()}", {rest} zeroinitializer}}'
    text = f"@{symbol} = constant {{{marker}, {rest}}} {value}, align {ALIGNMENT}"
    return compile_object([text], target)
