"""Orders the calls that replace states, each of which writes over the value that the run found.

Such a call goes after every check, and after every other call that reads the old value. Where it
cannot, it writes to the workspace, and one more call copies that.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from heapq import heapify, heappop, heappush

from mlfc.relay_ir.graph import FusedGraph, KernelCall, Origin, Port
from mlfc.tir.analysis.patterns import offset_in
from mlfc.tir.dtype import DType
from mlfc.tir.expr import Buffer
from mlfc.tir.indexing import offset_of
from mlfc.tir.stage import Kernel, Map, make_axes, make_map, positions


def order_commits(graph: FusedGraph, *, in_place: bool) -> FusedGraph:
    """The graph, in which the input and the output of each state can be the same memory.

    `in_place` is whether a kernel may be given one memory as an argument and as its result.
    """
    if not any(port.state for port in graph.outputs):
        return graph
    calls, outputs = list(graph.calls), list(graph.outputs)
    writers = {x: number for number, call in enumerate(calls) for x in call.results}
    checks = [number for number, call in enumerate(calls) if call.fault]
    followers = _followers(calls)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for number, call in enumerate(calls):
        for buffer in call.args:
            readers[buffer].append(number)
    held: dict[str | None, list[Buffer]] = defaultdict(list)
    for port in (*graph.inputs, *(x for x in outputs if x.appends)):
        held[port.state].append(port.buffer)

    copies: dict[tuple[int, DType], Kernel] = {}
    for at, port in enumerate(outputs):
        if not port.state or port.appends or port.buffer not in writers:
            continue
        writer, (old, *_) = writers[port.buffer], held[port.state]
        earlier = {*checks, *(number for x in held[port.state] for number in readers[x])}
        spoils = old in calls[writer].args and not (
            in_place and old in in_place_args(calls[writer])
        )
        if spoils or calls[writer].fault or not earlier.isdisjoint(_after(writer, followers)):
            followers[writer].add(len(calls))
            writer = len(calls)
            calls.append(_copy(port, copies))
            outputs[at] = port._replace(buffer=calls[-1].results[0])
        for number in earlier - {writer}:
            followers[number].add(writer)
    return replace(graph, outputs=tuple(outputs), calls=_in_order(calls, followers))


def in_place_args(call: KernelCall) -> set[Buffer]:
    """The arguments of which an element is read only to compute the result's at the same place.

    A map stores each element once, so this holds in whatever order its loops run.
    """
    *others, last = call.kernel.stages
    if not isinstance(last, Map) or len(last.outputs) > 1:
        return set()
    own = offset_of(last.output[positions(last.axes)])
    elsewhere = {x for stage in others for x in stage.inputs}
    elsewhere |= {load.buffer for load in last.loads if offset_in(last, load) is not own}
    return {
        arg
        for param, arg in zip(call.kernel.inputs, call.args, strict=True)
        if param not in elsewhere and arg.dtype.bytes == last.output.dtype.bytes
    }


def _followers(calls: Sequence[KernelCall]) -> dict[int, set[int]]:
    """A call follows those that write its arguments, and the check that may be guarding it."""
    followers: dict[int, set[int]] = defaultdict(set)
    writers: dict[Buffer, int] = {}
    checks: list[int] = []
    for number, call in enumerate(calls):
        for other in (*(writers[x] for x in call.args if x in writers), *checks[-1:]):
            followers[other].add(number)
        writers |= dict.fromkeys(call.results, number)
        checks += [number] if call.fault else []
    return followers


def _after(number: int, followers: dict[int, set[int]]) -> set[int]:
    found, pending = set[int](), [number]
    while pending:
        new = followers[pending.pop()] - found
        found |= new
        pending += new
    return found


def _copy(port: Port, kernels: dict[tuple[int, DType], Kernel]) -> KernelCall:
    size, dtype = key = port.buffer.size, port.buffer.dtype
    if key not in kernels:
        source, axes = Buffer("in0", (size,), dtype), make_axes([size])
        kernels[key] = Kernel((source,), (make_map("out", axes, source[positions(axes)]),))
    result = replace(port.buffer, name="state")
    return KernelCall(kernels[key], (port.buffer,), (result,), (Origin("State", port.name),), None)


def _in_order(
    calls: Sequence[KernelCall], followers: dict[int, set[int]]
) -> tuple[KernelCall, ...]:
    """As near to their own order as `followers` allows."""
    waiting = [0] * len(calls)
    for number in (x for group in followers.values() for x in group):
        waiting[number] += 1
    ready, order = [number for number, count in enumerate(waiting) if not count], []
    heapify(ready)
    while ready:
        order.append(calls[number := heappop(ready)])
        for other in followers[number]:
            waiting[other] -= 1
            if not waiting[other]:
                heappush(ready, other)
    assert len(order) == len(calls)
    return tuple(order)
