"""Orders independent calls so that less is in memory at once."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlfc.codegen.memory.liveness import extra_bytes, lifetimes
from mlfc.codegen.program import Program, Span
from mlfc.tir.expr import Buffer

_BEAM = 16


@dataclass(frozen=True)
class _Done:
    """A set of calls: all before `gap`, and a bit for each from there. So it stays small."""

    gap: int = 0
    bits: int = 0

    def __contains__(self, number: int) -> bool:
        return number < self.gap or bool(self.bits >> number - self.gap & 1)

    def adding(self, number: int) -> "_Done":
        bits = self.bits | 1 << number - self.gap
        filled = (~bits & bits + 1).bit_length() - 1
        return _Done(self.gap + filled, bits >> filled)


class _Prefix(NamedTuple):
    """The start of an order. Of two that are as good, the one nearer the model's own is less."""

    peak: int
    live: int
    step: tuple[int, int]
    """The place of the prefix that it extends, among those kept, and the call that it adds."""
    ready: frozenset[int]


def reorder_calls(program: Program, *, with_ports: bool) -> Program:
    """A beam search over the sets of calls made so far. Each buffer must have one writer."""
    calls, counted = program.calls, lifetimes(program, with_ports=with_ports)
    readers: dict[Buffer, list[int]] = defaultdict(list)
    for number, call in enumerate(calls):
        for buffer in call.touches.reads:
            readers[buffer].append(number)
    for port in program.outputs:
        readers[port.buffer].append(len(calls))
    before = _prerequisites(program)
    unlocks: dict[int, list[int]] = defaultdict(list)
    for number, earlier in enumerate(before):
        for other in earlier:
            unlocks[other].append(number)

    def extend(prefix: _Prefix, place: int, number: int, done: _Done) -> _Prefix:
        footprint = calls[number].touches
        born = sum(x.nbytes for x in footprint.writes if x in counted)
        ending = {
            x: Span.of(x)
            for x in {**footprint.reads, **footprint.writes}
            if x in counted and all(reader in done for reader in reversed(readers[x]))
        }
        live = prefix.live + born - sum(x.nbytes for x in ending)
        ready = {x for x in unlocks[number] if all(other in done for other in before[x])}
        peak = max(prefix.peak, live + extra_bytes(footprint, ending))
        return _Prefix(peak, live, (place, number), prefix.ready - {number} | ready)

    held = sum(port.buffer.nbytes for port in program.inputs if port.buffer in counted)
    first = frozenset(n for n, x in enumerate(before) if not x)
    beam = [(_Done(), _Prefix(held, held, (0, 0), first))]
    history = []
    for _ in calls:
        longer: dict[_Done, _Prefix] = {}
        for place, (done, prefix) in enumerate(beam):
            for number in sorted(prefix.ready)[:_BEAM]:
                key = done.adding(number)
                extended = extend(prefix, place, number, key)
                longer[key] = min(longer.get(key, extended), extended)
        beam = sorted(longer.items(), key=lambda item: item[1])[:_BEAM]
        beam.sort(key=lambda item: item[1].step)
        history.append([prefix.step for _, prefix in beam])
    backwards, place = [], 0
    for steps in reversed(history):
        place, number = steps[place]
        backwards.append(calls[number])
    return replace(program, calls=tuple(reversed(backwards)))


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
