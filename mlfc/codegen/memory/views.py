"""Drops the calls that only slice or concatenate, by placing each part inside the whole."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from mlfc.codegen.program import Program, View
from mlfc.relay_ir.graph import KernelCall
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op
from mlfc.tir.indexing import offset_of
from mlfc.tir.stage import Map, positions


def elide_copies(program: Program, alignment: int) -> Program:
    """The program with views in place of the calls that only copy aligned parts.

    Ports, states and constants lie where the planner has no say, so copies of those stay.
    """
    ports = (port.buffer for port in (*program.inputs, *program.outputs))
    fixed = {*program.constants, *program.state_of, *ports}
    views, calls = dict(program.views), []
    for call in program.calls:
        parts = _parts(call.source) if call.source and fixed.isdisjoint(call.buffers) else {}
        if parts and not any(x in views or view.offset % alignment for x, view in parts.items()):
            views |= parts
        else:
            calls.append(call)
    return replace(program, views=_flattened(views)).with_calls(calls)


def _flattened(views: Mapping[Buffer, View]) -> dict[Buffer, View]:
    """The same places, in bases that are not views themselves."""
    flat: dict[Buffer, View] = {}
    for buffer in views:
        chain = []
        while buffer in views and buffer not in flat:
            chain.append(buffer)
            buffer = views[buffer].base
        for link in reversed(chain):
            flat[link] = views[link].within(flat)
    return flat


def _parts(call: KernelCall) -> dict[Buffer, View]:
    """For a slice its result, and for a concatenation its arguments, as views of the whole."""
    stage, *others = call.kernel.stages
    if others or not isinstance(stage, Map) or len(stage.values) > 1:
        return {}
    own = offset_of(stage.output[positions(stage.axes)])
    args, (result,) = dict(zip(call.kernel.inputs, call.args, strict=True)), call.results
    sources = []
    for value, analyzer in _arms(stage.value, stage.analyzer):
        if not isinstance(value, Load):
            return {}
        shift = analyzer.simplify(own - offset_of(value))
        if not isinstance(shift, Const):
            return {}
        sources.append((args[value.buffer], shift.value * result.dtype.bytes))
    if len(sources) == 1:
        ((whole, shift),) = sources
        inside = 0 <= -shift <= whole.nbytes - result.nbytes
        return {result: View(whole, -shift)} if inside else {}
    # If the arguments tile the result, an element can have come only from the one that covers it.
    parts, end = {}, 0
    for part, offset in sorted(sources, key=lambda source: source[1]):
        if offset != end or part in parts:
            return {}
        parts[part], end = View(result, offset), end + part.nbytes
    return parts if end == result.nbytes else {}


def _arms(value: Expr, analyzer: Analyzer) -> Iterator[tuple[Expr, Analyzer]]:
    match value:
        case Op("guard", (condition, then, otherwise)) if not condition.buffers:
            yield from _arms(then, analyzer.assuming(condition))
            yield from _arms(otherwise, analyzer.assuming(~condition))
        case _:
            yield value, analyzer
