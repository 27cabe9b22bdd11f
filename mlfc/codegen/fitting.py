"""Arranges a program to need little RAM, and no more than a given amount."""

from collections.abc import Callable, Iterator
from numbers import Integral

from mlfc.codegen.memory import lifetimes, plan_memory
from mlfc.codegen.memory.footprints import Traces, trace_kernels, with_footprints
from mlfc.codegen.memory.liveness import demands
from mlfc.codegen.memory.ordering import reorder_calls
from mlfc.codegen.memory.regions import proposals
from mlfc.codegen.memory.streaming import Streamer
from mlfc.codegen.memory.views import elide_copies
from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.errors import OptionError
from mlfc.relay_ir.graph import FusedGraph, Graph
from mlfc.relay_ir.passes import optimize
from mlfc.tir.passes.manager import Observer

_NEAR_PEAK = 0.95
_MAX_NAMED = 6


def fit_in_ram(
    graph: Graph,
    to_program: Callable[[FusedGraph], Program],
    options: Options,
    max_ram: int | None,
    observe: Observer | None,
) -> Program:
    """`max_ram` bounds the bytes of the workspace, the inputs and the outputs together."""
    if max_ram is not None:
        if isinstance(max_ram, bool) or not isinstance(max_ram, Integral) or max_ram <= 0:
            raise OptionError(f"max_ram is {max_ram!r}; give a positive whole number of bytes")
        if options.executor != "aot":
            raise OptionError("max_ram needs the AOT executor; choose that, or leave max_ram out")
    program = to_program(optimize(graph, observe))
    if options.executor != "aot":
        return program

    def size(candidate: Program) -> int:
        ports = () if options.io_in_workspace else (*candidate.inputs, *candidate.outputs)
        return plan_memory(candidate, options).size + sum(port.buffer.nbytes for port in ports)

    def with_views(candidate: Program) -> Program:
        return elide_copies(candidate, options.workspace_alignment)

    # Where there is RAM to spare, it is not worth the time that tracing takes.
    traces = trace_kernels(program) if options.target.kind == "c" or max_ram else {}
    program = with_footprints(program, traces)
    orders = [program]
    reordered = reorder_calls(program, with_ports=options.io_in_workspace)
    if any(a is not b for a, b in zip(program.calls, reordered.calls, strict=True)):
        orders.append(reordered)
    plain = list(map(with_views, orders))
    best = min(plain, key=size) if len(plain) > 1 else plain[0]
    if max_ram is None or (least := size(best)) <= max_ram:
        return best
    for candidate in map(with_views, _streamed(program, traces, options)):
        needed = size(candidate)
        if needed <= max_ram:
            return candidate
        if needed < least:
            best, least = candidate, needed
    raise OptionError(_refusal(best, least, max_ram, options))


def _streamed(program: Program, traces: Traces, options: Options) -> Iterator[Program]:
    """They do not depend on the limit, so the least size that an error reports can be had."""
    alignment = options.workspace_alignment
    streamer = Streamer(program, traces, options.prefix, alignment)
    ways = proposals(program, traces, alignment, with_ports=options.io_in_workspace)
    return map(streamer.stream, ways)


def _refusal(program: Program, least: int, max_ram: int, options: Options) -> str:
    needs = demands(program, lifetimes(program, with_ports=True))
    peak = max(needs, default=0) * _NEAR_PEAK
    calls = (call for call, need in zip(program.calls, needs, strict=True) if need >= peak)
    names = list(dict.fromkeys(f"{x.op} {x.name!r}" for call in calls for x in call.origins[:1]))
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED:] = [f"{len(names) - _MAX_NAMED} more"]
    remedy = "raise max_ram (--max-ram) to that, or make those layers smaller"
    if not options.io_in_workspace:
        remedy += "; io_in_workspace (--io-in-workspace) may also help"
    return (
        f"the model does not fit in {max_ram:,} bytes of RAM. The least reached is {least:,}, "
        f"set by {', '.join(names) or 'its inputs and outputs'}; {remedy}"
    )
