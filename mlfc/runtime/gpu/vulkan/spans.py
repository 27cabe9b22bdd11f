"""What follows from the bytes that each launch touches: its descriptors, and the barriers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlfc.mlf.device import Launch
from mlfc.mlf.shaders import Shader
from mlfc.runtime.gpu.plans import part_at


class ByteSpan(NamedTuple):
    """Bytes of the block."""

    start: int
    stop: int
    writes: bool = False


def spans_of(launch: Launch, shader: Shader) -> list[ByteSpan]:
    """That of each binding."""
    starts = (launch.args[x.argument] + x.start for x in shader.bindings)
    return [
        ByteSpan(at, at + x.size, x.writes) for at, x in zip(starts, shader.bindings, strict=True)
    ]


def barriers(launches: Sequence[Sequence[ByteSpan]]) -> Iterator[bool]:
    """Whether each launch must wait for those before it. Others may run side by side."""
    running: list[ByteSpan] = []
    for spans in launches:
        waits = any(
            (x.writes or y.writes) and x.start < y.stop and y.start < x.stop
            for x in spans
            for y in running
        )
        running = [*spans] if waits else [*running, *spans]
        yield waits


class Descriptors(NamedTuple):
    """How a launch reaches its bindings."""

    ranges: list[ByteSpan]
    constants: tuple[int, ...]
    """The kernel's specialisation constants."""


def descriptors_of(
    spans: Sequence[ByteSpan], cuts: Sequence[int], alignment: int, most: int, *, share: bool
) -> Descriptors:
    """Each lies in one allocation. If they `share`, they are the fewest of at most `most` bytes."""
    ranges: list[ByteSpan] = []
    constants = [0] * (2 * len(spans))
    order = range(len(spans))
    for number in sorted(order, key=lambda n: spans[n].start) if share else order:
        start, stop, _ = spans[number]
        first = cuts[part_at(cuts, start)]
        if share and ranges and ranges[-1].start >= first and stop - ranges[-1].start <= most:
            ranges[-1] = ByteSpan(ranges[-1].start, max(stop, ranges[-1].stop))
        else:
            ranges.append(ByteSpan(start - (start - first) % alignment, stop))
        constants[2 * number : 2 * number + 2] = start - ranges[-1].start, len(ranges) - 1
    return Descriptors(ranges, tuple(constants))
