"""Proposes which calls to stream, and in how many bands."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mlfc.codegen.memory.accesses import Use
from mlfc.codegen.memory.bands import Layer, held_spans, interleave, window_sizes
from mlfc.codegen.memory.footprints import Traces
from mlfc.codegen.memory.liveness import Lifetime, demands, lifetimes
from mlfc.codegen.program import Call, Program
from mlfc.tir.expr import Buffer
from mlfc.tir.stmt import all_expressions, passed

_BANDS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MAX_LAYERS = 40
_GAIN = 0.95
"""Each proposal for a number of bands must need at most this share of what the last one did."""


class Streaming(NamedTuple):
    regions: tuple[range, ...]
    """Of positions in the list of calls."""
    bands: int

    @property
    def calls(self) -> int:
        """About how many calls it makes, which is what it costs in code and in time."""
        return self.bands * sum(map(len, self.regions))


def inner_results(program: Program, region: range) -> set[Buffer]:
    """What the calls of the region write, and they alone read."""
    calls = program.calls[region.start : region.stop]
    outside = {x for call in program.calls[region.stop :] for x in call.args}
    outside |= {port.buffer for port in program.outputs}
    read = {x for call in calls for x in call.args}
    return {x for call in calls for x in call.results if x in read} - outside


def proposals(
    program: Program, traces: Traces, alignment: int, *, with_ports: bool
) -> list[Streaming]:
    """The cheapest first. They rest on estimates, so each must be planned to know its size."""
    spans = lifetimes(program, with_ports=with_ports)
    alone = demands(program, spans)
    runs = list(_streamable_runs(program, traces))
    found: set[Streaming] = set()
    for bands in _BANDS:
        windows: dict[Buffer, int] = {}
        for run in runs:
            layers = [Layer.of(program.calls[number], traces) for number in run]
            inner = inner_results(program, run)
            windows |= window_sizes(held_spans(interleave(layers, inner, bands), inner, alignment))
        estimates = {x: _estimate(program, spans, windows, x) for run in runs for x in _parts(run)}
        for hope in (0, 1):
            sizes = {region: both[hope] for region, both in estimates.items()}
            found |= {Streaming(regions, bands) for regions in _ever_smaller(alone, sizes)}
    return sorted(found, key=lambda x: (x.calls, x.bands, [(y.start, y.stop) for y in x.regions]))


def _streamable_runs(program: Program, traces: Traces) -> Iterator[range]:
    def can_stream(call: Call) -> bool:
        """A check must be complete before later calls, and an address cannot be followed."""
        traced, body = traces[call.function.name], call.function.body
        lent = {x for expr in all_expressions(body) for x in passed(expr)}
        is_lent = any(Use(x, True) in traced.touched for x in lent)
        return not call.status and not is_lent and any(use.writes for use in traced.touched)

    verdicts = {call.function.name: call for call in program.calls}
    streamable = {name for name, call in verdicts.items() if can_stream(call)}
    start = 0
    for able, run in itertools.groupby(call.function.name in streamable for call in program.calls):
        stop = start + len(list(run))
        if able:
            yield range(start, stop)
        start = stop


def _parts(run: range) -> Iterator[range]:
    for start in run:
        for stop in range(start + 2, min(run.stop, start + _MAX_LAYERS) + 1):
            yield range(start, stop)


def _estimate(
    program: Program, spans: Mapping[Buffer, Lifetime], windows: Mapping[Buffer, int], region: range
) -> tuple[int, int]:
    """The bytes in use while the region streams: if its results cannot take the room of what it
    has consumed, and if they can.
    """
    scratch = {call.scratch for call in program.calls[region.start : region.stop] if call.scratch}
    held, consumed, produced = max((x.nbytes for x in scratch), default=0), 0, 0
    for buffer, (first, last) in spans.items():
        if first >= region.stop or last < region.start or buffer in scratch:
            continue
        if first in region and last in region:
            held += windows.get(buffer, buffer.nbytes)
        elif first in region:
            produced += buffer.nbytes
        elif last in region:
            consumed += buffer.nbytes
        else:
            held += buffer.nbytes
    return held + consumed + produced, held + max(consumed, produced)


def _ever_smaller(alone: Sequence[int], sizes: Mapping[range, int]) -> Iterator[tuple[range, ...]]:
    """Sets of regions that lower the peak further and further, each with the fewest layers."""
    ending: list[list[range]] = [[] for _ in alone]
    for region in sizes:
        ending[region[-1]].append(region)
    peak, goal = max(alone, default=0) + 1, max(alone, default=0)
    while True:
        # For each prefix of the calls: its peak if above the goal, its streamed layers, its peak.
        best: list[tuple[int, int, int, tuple[range, ...]]] = [(goal, 0, 0, ())]
        for number, size in enumerate(alone):
            excess, layers, top, regions = best[number]
            options = [(max(excess, size), layers, max(top, size), regions)]
            for region in ending[number]:
                excess, layers, top, regions = best[region.start]
                excess, top = max(excess, sizes[region]), max(top, sizes[region])
                options.append((excess, layers + len(region), top, (*regions, region)))
            best.append(min(options, key=lambda option: option[:3]))
        _, _, top, regions = best[-1]
        if top >= peak:
            return
        if regions:
            yield regions
        peak, goal = top, int(top * _GAIN)
