"""Keeps a module's code off a CPU that lacks its instructions, and picks among several targets."""

from collections.abc import Sequence
from dataclasses import replace

from mlfc.codegen.render import render
from mlfc.mlf.module import UNSUPPORTED_CPU
from mlfc.mlf.names import choice_symbol, symbol_prefix
from mlfc.target import Target, parse_target
from mlfc.target.probes import probe_for
from mlfc.target.triples import system_of
from mlfc.tir.dtype import INT32, POINTER
from mlfc.tir.expr import call, const, op
from mlfc.tir.passes.packed_api import is_packed
from mlfc.tir.stmt import Evaluate, Function, If, Return, seq


def plainest(target: Target) -> Target:
    """The target for code that must run before the CPU is known to support `target`."""
    if not probe_for(target.triple, target.features):
        return target
    return parse_target(f"llvm -mtriple={target.triple} -mcpu={target.base_cpu}")


def check_text(name: str, triple: str, features: Sequence[Sequence[str]]) -> str:
    """LLVM text that chooses among targets with these features, the best first.

    It takes the attributes of the printed module that follows it.
    """
    probes = [probe_for(triple, x) or {} for x in features]
    system = system_of(triple)
    return render(
        "cpu.ll",
        prefix=symbol_prefix(name),
        probes=probes,
        queries=list(dict.fromkeys(query for probe in probes for query in probe)),
        message=f"the model '{name}' needs a CPU with {', '.join(features[-1])}, which this one "
        "is not; compile it for an older CPU with -mcpu, or for several targets",
        write="_write" if system == "windows" else system and "write",
    )


def guarded(function: Function, name: str) -> Function:
    """The function, which now first returns `UNSUPPORTED_CPU` unless one of the targets can run."""
    message = call(f"{symbol_prefix(name)}_error", POINTER)
    report = [Evaluate(call("report_error", INT32, message))] if is_packed(function) else []
    refusal = seq(*report, Return(const(UNSUPPORTED_CPU, INT32)))
    check = If(op("lt", call(choice_symbol(name), INT32), 0), refusal)
    return replace(function, body=seq(check, function.body))
