"""Chains: kernels that run as one, a block at a time, so that what they pass on stays in cache.

A convolution with its pooling is one, and so are Winograd's three steps. A block is a stretch of
one axis of the result, at one position of each axis before that. The other links compute what the
block reads, so the rows that a window shares with the next block are made twice.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from mlfc.tir.analysis.blocks import blocks_of
from mlfc.tir.analysis.caches import FAR_BYTES_PER_CYCLE, missed
from mlfc.tir.analysis.patterns import as_contraction
from mlfc.tir.analysis.region import Span, Spans, greatest_extents, spans_needed, whole_spans
from mlfc.tir.analysis.skipping import typical_extents
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import ONE, Var, const
from mlfc.tir.stage import Axis, Kernel, Reduce, Stage
from mlfc.tir.visit import conjuncts

_SIZES = (1, 2, 4, 6, 8, 12, 16, 24, 48, 64, 96, 128, 192, 384, 768, 1536)
"""Most are multiples of the usual register tiles."""
_ALIGNED = 12
"""A size that every Winograd tile divides. If it cannot be followed, no larger one can."""
_MAX_DIVISOR = 32
_TRIPS = 3
"""A result is fetched before it is written, is written back, and is fetched to be read."""
_LINK_CYCLES = 200
_MIN_TILE_ROWS = 12
_HEADROOM = 2


@dataclass(frozen=True)
class Blocking:
    """One way to cut a chain into blocks, with what it costs in traffic and in repeated work."""

    depth: int
    """Which axis of the result the blocks are stretches of."""
    size: int
    extents: Mapping[Axis, int]
    """For each axis of each stage, how much of it one block computes."""
    count: int
    """Of blocks, in a typical run."""
    traffic_cycles: float
    repeated_points: float


def links_of(chain: Kernel) -> list[Kernel]:
    """Each link of a chain as a kernel of its own, in order."""
    links = []
    for start, stop in pairwise(accumulate(chain.links, initial=0)):
        stages = chain.stages[start:stop]
        own = {x for stage in stages for x in stage.outputs}
        inputs = tuple(dict.fromkeys(x for stage in stages for x in stage.inputs if x not in own))
        links.append(Kernel(inputs, stages, chain.constants.intersection(inputs)))
    return links


def typical_bytes(stage: Stage, limits: Mapping[Axis, int] | None = None) -> int:
    """The bytes of the stage's result in a typical run, or of as much as `limits` allows."""
    return _count(stage, stage.axes, limits or {}) * stage.output.dtype.bytes


def ample_bytes(stage: Stage, limits: Mapping[Axis, int] | None = None) -> int:
    """Likewise in a larger run, which a chain should serve too: it costs small ones little."""
    typical, limits = typical_extents(stage), limits or {}
    used = (min(limits.get(x, x.extent), _HEADROOM * typical[x]) for x in stage.axes)
    return math.prod(used) * stage.output.dtype.bytes


def passing_cycles(links: list[Kernel]) -> float:
    """What it costs the links to pass on their results, if those leave the cache."""
    return _TRIPS * sum(typical_bytes(x.stages[-1]) for x in links[:-1]) / FAR_BYTES_PER_CYCLE


def blockings(chain: Kernel, cache_bytes: int) -> Iterator[Blocking]:
    """The ways to cut the chain into blocks that about fit the cache."""
    links, axes = links_of(chain), chain.stages[-1].axes
    passed = [link.stages[-1] for link in links[:-1]]
    for depth, axis in enumerate(axes[:-1]):
        divisors = (n for n in range(1, _MAX_DIVISOR + 1) if axis.extent % n == 0)
        least = _MIN_TILE_ROWS if depth == len(axes) - 2 else 1
        # A block of the whole axis is a block of one position of the axis before.
        sizes = sorted(n for n in {*_SIZES, *divisors} if least <= n < axis.extent)
        for size in (n for n in sizes if n % blocks_of(chain.stages[-1]).side(axis) == 0):
            extents = _block_extents(chain, links, depth, size)
            if extents is None and size % _ALIGNED:
                continue
            if extents is None or sum(ample_bytes(x, extents) for x in passed) > cache_bytes:
                break
            yield _blocking(links, depth, size, extents, cache_bytes)


def _count(stage: Stage, axes: Iterable[Axis], limits: Mapping[Axis, int]) -> int:
    typical = typical_extents(stage, limits)
    return math.prod(typical[x] for x in axes)


def _blocking(
    links: list[Kernel], depth: int, size: int, extents: Mapping[Axis, int], cache_bytes: int
) -> Blocking:
    root = links[-1].stages[-1]
    typical = typical_extents(root)
    stretches = typical[root.axes[depth]] / size
    outer = math.prod(typical[x] for x in root.axes[:depth])
    count, weight_bytes, repeated = outer * math.ceil(stretches), 0, 0.0
    for stage in (stage for link in links for stage in link.stages):
        in_blocks = _count(stage, stage.all_axes, extents) * outer * stretches
        repeated += max(0, in_blocks - _count(stage, stage.all_axes, {}))
        if contraction := as_contraction(stage):
            axes = (x for x in stage.all_axes if x in contraction.weights.vars)
            weight_bytes += _count(stage, axes, extents) * contraction.weights.dtype.bytes
    # The chain's input and result pass through the cache too.
    footprint = sum(typical_bytes(x.stages[-1], extents) for x in (*links, links[-1]))
    room = cache_bytes * 0.75
    cycles = passing_cycles(links) * missed(footprint, room) + count * len(links) * _LINK_CYCLES
    cycles += count * weight_bytes * missed(footprint + weight_bytes, room) / FAR_BYTES_PER_CYCLE
    return Blocking(depth, size, extents, count, cycles, repeated)


def _block_extents(
    chain: Kernel, links: list[Kernel], depth: int, size: int
) -> dict[Axis, int] | None:
    """None if some link would be cut where its own schedule cannot follow."""
    *others, root = chain.stages
    analyzer, spans = Analyzer(), whole_spans(root)
    for axis, step in zip(root.axes, [1] * depth + [size], strict=False):
        number = Var(axis.name)
        analyzer = analyzer.within(number, 0, axis.extent // step)
        spans[axis] = block = Span(analyzer.simplify(number * step), const(step))
    needed: dict[Stage, Spans] = {root: spans}
    for stage in reversed(others):
        needed[stage] = spans_needed(stage, needed.items(), analyzer)
    if not all(_can_follow(link, needed[link.stages[-1]], block, analyzer) for link in links):
        return None
    return {
        axis: extent
        for stage, spans in needed.items()
        for axis, extent in greatest_extents(stage, spans, analyzer).items()
    }


def _can_follow(link: Kernel, spans: Spans, block: Span, analyzer: Analyzer) -> bool:
    """Vectors and register tiles need code for each length that a span can have."""
    first, last = link.stages[0], link.stages[-1]
    partial = [x for x in last.axes if spans[x] != whole_spans(last)[x]]
    if any(x is last.axes[-1] and not x.is_row for x in partial):
        return False
    if any(analyzer.residues(spans[x].start, n) != {0} for x, n in blocks_of(last).sides.items()):
        return False
    if not isinstance(first, Reduce):
        return True
    borders = {x for part in conjuncts(first.where) if not part.buffers for x in part.vars}
    if any(x in partial for x in [x for x in last.axes if x in borders][-1:]):
        return False
    return all(
        spans[x] == block and block.extent is not ONE for x in last.axes[-2:-1] if x in partial
    )
