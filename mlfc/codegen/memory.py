"""Gives every buffer a fixed place, so that a run allocates nothing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlfc.codegen.options import Options
from mlfc.codegen.program import Program
from mlfc.tir.expr import Buffer
from mlfc.tir.indexing import round_up


class Lifetime(NamedTuple):
    """The first and the last call during which a buffer must hold its value."""

    first: int
    last: int

    def meets(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


@dataclass(frozen=True)
class Pool:
    offsets: Mapping[Buffer, int]
    size: int


def lifetimes(program: Program, *, with_ports: bool) -> dict[Buffer, Lifetime]:
    """Of the buffers that calls write, and with `with_ports` of the inputs and outputs too."""
    spans = {port.buffer: Lifetime(-1, -1) for port in program.inputs}
    for step, call in enumerate(program.calls):
        for buffer in call.buffers:
            if buffer not in program.constants:
                spans[buffer] = Lifetime(spans[buffer].first if buffer in spans else step, step)
    for port in program.outputs:
        spans[port.buffer] = spans[port.buffer]._replace(last=len(program.calls))
    if not with_ports:
        for port in (*program.inputs, *program.outputs):
            del spans[port.buffer]
    return spans


def plan_memory(program: Program, options: Options) -> Pool:
    """The workspace of the AOT executor."""
    spans = lifetimes(program, with_ports=options.io_in_workspace)
    return plan_workspace(spans, options.workspace_alignment)


def plan_workspace(spans: Mapping[Buffer, Lifetime], alignment: int) -> Pool:
    """The best of a few greedy plans. Finding the smallest is NP-hard, but one usually does."""
    orders: list[Callable[[Buffer], tuple[int, ...]]] = [
        lambda x: (-x.nbytes, spans[x].first),
        lambda x: (spans[x].first, -x.nbytes),
        lambda x: (-spans[x].last, -x.nbytes),
        lambda x: (-x.nbytes * (spans[x].last - spans[x].first + 1),),
    ]
    plans = (_first_fit(sorted(spans, key=order), spans, alignment) for order in orders)
    return min(plans, key=lambda pool: pool.size)


def _first_fit(order: Sequence[Buffer], spans: Mapping[Buffer, Lifetime], alignment: int) -> Pool:
    offsets: dict[Buffer, int] = {}
    alive: dict[int, list[Buffer]] = {}
    for buffer in order:
        steps = range(spans[buffer].first, spans[buffer].last + 1)
        rivals = {other for step in steps for other in alive.get(step, ())}
        offset = 0
        for start, size in sorted((offsets[other], other.nbytes) for other in rivals):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, round_up(start + size, alignment))
        offsets[buffer] = offset
        for step in steps:
            alive.setdefault(step, []).append(buffer)
    return Pool(offsets, max((at + buffer.nbytes for buffer, at in offsets.items()), default=0))


def plan_constants(buffers: Iterable[Buffer], alignment: int) -> Pool:
    offsets, size = {}, 0
    for buffer in buffers:
        offsets[buffer] = size
        size = round_up(size + buffer.nbytes, alignment)
    return Pool(offsets, size)
