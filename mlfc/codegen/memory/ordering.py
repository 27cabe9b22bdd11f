"""Orders independent calls so that less is in memory at once."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from mlfc.codegen.memory.liveness import extra_bytes, lifetimes
from mlfc.codegen.program import Program, Span
from mlfc.tir.expr import Buffer

_BEAM = 16


class _Prefix(NamedTuple):
    """The start of an order. Of two that are as good, the one nearer the model's own is less."""

    peak: int
    live: int
    order: tuple[int, ...]
    ready: frozenset[int]


def reorder_calls(program: Program, *, with_ports: bool) -> Program:
    """A beam search over the sets of calls made so far. Each buffer must have one writer."""
    calls, counted = program.calls, lifetimes(program, with_ports=with_ports)
    readers: dict[Buffer, int] = defaultdict(int)
    for number, call in enumerate(calls):
        for buffer in call.touches.reads:
            readers[buffer] |= 1 << number
    for port in program.outputs:
        readers[port.buffer] |= 1 << len(calls)
    before = _prerequisites(program)
    unlocks: dict[int, list[int]] = defaultdict(list)
    for number, earlier in enumerate(before):
        for other in earlier:
            unlocks[other].append(number)

    def extend(prefix: _Prefix, number: int, done: int) -> _Prefix:
        footprint = calls[number].touches
        born = sum(x.nbytes for x in footprint.writes if x in counted)
        ending = {
            x: Span.of(x)
            for x in {**footprint.reads, **footprint.writes}
            if x in counted and not readers[x] & ~done
        }
        live = prefix.live + born - sum(x.nbytes for x in ending)
        ready = {x for x in unlocks[number] if all(done >> other & 1 for other in before[x])}
        peak = max(prefix.peak, live + extra_bytes(footprint, ending))
        return _Prefix(peak, live, (*prefix.order, number), prefix.ready - {number} | ready)

    held = sum(port.buffer.nbytes for port in program.inputs if port.buffer in counted)
    beam = {0: _Prefix(held, held, (), frozenset(n for n, x in enumerate(before) if not x))}
    for _ in calls:
        longer: dict[int, _Prefix] = {}
        for done, prefix in beam.items():
            for number in sorted(prefix.ready)[:_BEAM]:
                key = done | 1 << number
                extended = extend(prefix, number, key)
                longer[key] = min(longer.get(key, extended), extended)
        beam = dict(sorted(longer.items(), key=lambda item: item[1])[:_BEAM])
    (best,) = beam.values()
    return replace(program, calls=tuple(calls[number] for number in best.order))


def _prerequisites(program: Program) -> list[set[int]]:
    """A call follows those that write its arguments, and the checks that may be guarding it."""
    writers: dict[Buffer, int] = {}
    checks: list[int] = []
    found = []
    for number, call in enumerate(program.calls):
        found.append({writers[x] for x in call.args if x in writers} | {*checks[-1:]})
        writers |= dict.fromkeys(call.results, number)
        checks += [number] if call.status else []
    return found
