"""Cuts a region of calls into bands of steps, and finds what must be held between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlfc.codegen.memory.accesses import Touched, Use
from mlfc.codegen.memory.footprints import AccessPatterns, bindings
from mlfc.codegen.program import ByteRange, ProgramCall
from mlfc.tir.dtype import Array
from mlfc.tir.expr import Buffer
from mlfc.tir.indexing import ceil_div, round_up


@dataclass(frozen=True, eq=False)
class Layer:
    """A call, and what each of its steps touches."""

    call: ProgramCall
    marks: Sequence[int]
    touched: Mapping[Use, Touched]

    @staticmethod
    def of(call: ProgramCall, patterns: AccessPatterns) -> "Layer":
        pattern, buffers = patterns[call.function.name], bindings(call)
        touched = {Use(buffers[x], writes): at for (x, writes), at in pattern.touched.items()}
        return Layer(call, pattern.marks, touched)

    @property
    def steps(self) -> int:
        return len(self.marks) - 1


class Band(NamedTuple):
    """The steps of one layer from `first` up to `stop`, which run as one call."""

    layer: Layer
    first: int
    stop: int

    def spans(self) -> Iterator[tuple[Use, ByteRange]]:
        for use, touched in self.layer.touched.items():
            if span := touched.span(self.first, self.stop):
                yield use, span


def interleave(layers: Sequence[Layer], inner: set[Buffer], count: int) -> list[Band]:
    """Each layer in about `count` bands. `inner` has the results that only these layers read.

    The layers whose results are wanted outside advance together, and the others when they must.
    """
    done = dict.fromkeys(layers, 0)
    sources: dict[Buffer, tuple[Layer, Array]] = {}
    for layer in layers:
        for (buffer, writes), touched in layer.touched.items():
            if writes:
                # The bytes below this are final before each step.
                sources[buffer] = layer, np.minimum.accumulate(touched.start[::-1])[::-1]
    bands: list[Band] = []

    def advance(layer: Layer, goal: int) -> None:
        while done[layer] < goal:
            stop = min(goal, done[layer] + ceil_div(layer.steps, count))
            band = Band(layer, done[layer], stop)
            for (buffer, _), span in band.spans():
                source, final = sources.get(buffer, (layer, None))
                if final is not None and source is not layer:
                    advance(source, int(np.searchsorted(final, span.stop)))
            done[layer] = stop
            bands.append(band)

    sinks = [layer for layer in layers if not inner.issuperset(layer.call.results)]
    for turn in range(1, count + 1):
        for layer in sinks:
            advance(layer, ceil_div(layer.steps * turn, count))
    return bands


def held_spans(
    bands: Sequence[Band], inner: set[Buffer], alignment: int
) -> list[dict[Buffer, ByteRange]]:
    """For each band, what the windows of its buffers must hold. The ends are aligned."""
    held: list[dict[Buffer, ByteRange]] = []
    stops: dict[Buffer, int] = {}
    for band in bands:
        held.append({})
        for (buffer, _), span in band.spans():
            if buffer in inner:
                stops[buffer] = max(stops.get(buffer, 0), round_up(span.stop, alignment))
                span = ByteRange(span.start - span.start % alignment, stops[buffer])
                held[-1][buffer] = held[-1].get(buffer, span).hull(span)
    starts: dict[Buffer, int] = {}
    for spans in reversed(held):
        for buffer, (start, stop) in spans.items():
            starts[buffer] = min(starts.get(buffer, start), start)
            spans[buffer] = ByteRange(starts[buffer], stop)
    return held


def window_sizes(held: Sequence[Mapping[Buffer, ByteRange]]) -> dict[Buffer, int]:
    """The bytes of each buffer's window, where that is smaller than the whole buffer."""
    sizes: dict[Buffer, int] = {}
    for spans in held:
        for buffer, span in spans.items():
            sizes[buffer] = max(sizes.get(buffer, 0), span.length)
    return {buffer: size for buffer, size in sizes.items() if size < buffer.nbytes}
