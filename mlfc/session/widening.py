"""Chooses the sizes to compile for, so that few builds serve all the shapes that a session meets.

The first build is for one shape. An axis whose size then changes gets a range with room to grow.
Memory is laid out for the top of every range at once, so that room has a budget.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mlfc.frontend.common.signature import Parameter

Feeds = Mapping[str, Any]
Axis = tuple[str, int]
"""An input's name, and one of its axes."""
Ranges = Mapping[Axis, range]

BUDGET = 512 << 20
"""Bytes of workspace and outputs that a build may have, if its run needs under a quarter."""
_HEADROOMS = (4, 2, 1)
_MAX_SHOWN = 3
_LEAST_SIZE = 8
"""A smaller size gets the room of this one, which costs little."""


@dataclass(frozen=True)
class Specialisation:
    """The feeds that one build takes."""

    ranks: Mapping[str, int]
    """Of the tensors that a run passes."""
    ranges: Ranges
    values: Mapping[str, str]
    """A hash of each input that is compiled in."""
    tied: Mapping[str, tuple[Axis, ...]]
    """The axes that have one of the model's names, if their sizes have always agreed."""
    pinned: frozenset[Axis] = frozenset()
    """Those on which the model could not take a range."""
    limit: int = 0
    """That of the sizes which data decides, if the model gives them none."""
    memory: int = field(default=0, compare=False)
    """The bytes of its workspace and outputs, once it is built."""

    def takes(self, feeds: Feeds) -> bool:
        return (
            self.has_form_of(feeds)
            and all(feeds[name].shape[n] in sizes for (name, n), sizes in self.ranges.items())
            and all(_agree(axes, feeds) for axes in self.tied.values())
            and all(_digest(feeds[name]) == digest for name, digest in self.values.items())
        )

    def has_form_of(self, feeds: Feeds) -> bool:
        """Whether it is for the same inputs, with the same ranks."""
        ranks = {k: x.ndim for k, x in _tensors(feeds).items() if k not in self.values}
        return ranks == self.ranks and self.values.keys() <= feeds.keys()

    def includes(self, other: Self) -> bool:
        """Whether it takes all that the other does."""
        return (
            (self.ranks, self.values) == (other.ranks, other.values)
            and self.limit >= other.limit
            and self.tied.keys() <= other.tied.keys()
            and all(_hull(x, other.ranges[axis]) == x for axis, x in self.ranges.items())
        )

    def with_values(self, names: Collection[str], feeds: Feeds) -> Self:
        """The same, with these inputs compiled in too."""
        tied = {k: tuple(x for x in axes if x[0] not in names) for k, axes in self.tied.items()}
        return replace(
            self,
            ranks={name: rank for name, rank in self.ranks.items() if name not in names},
            ranges={axis: x for axis, x in self.ranges.items() if axis[0] not in names},
            values={**self.values, **{name: _digest(feeds[name]) for name in names}},
            tied={name: axes for name, axes in tied.items() if len(axes) > 1},
        )

    @property
    def shapes(self) -> dict[str, tuple[range, ...]]:
        """The argument of `mlfc.build`."""
        return {k: tuple(self.ranges[k, n] for n in range(rank)) for k, rank in self.ranks.items()}

    @property
    def dims(self) -> dict[str, range]:
        """The argument of `mlfc.build`, which makes one size of each set of tied axes."""
        ranges = {name: self.ranges[axes[0]] for name, axes in self.tied.items()}
        return {name: x for name, x in ranges.items() if len(x) > 1}

    @property
    def breadth(self) -> int:
        """How many sets of sizes its ranges hold."""
        return math.prod(map(len, self.ranges.values()))

    def __str__(self) -> str:
        def text(sizes: range) -> str:
            return f"{sizes[0]}:{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])

        shapes = [f"{name}:[{','.join(map(text, x))}]" for name, x in self.shapes.items()]
        if len(shapes) > _MAX_SHOWN + 1:
            shapes[_MAX_SHOWN:] = [f"{len(shapes) - _MAX_SHOWN} more inputs"]
        values = [f"this value of {name!r}" for name in self.values]
        limit = [f"sizes up to {self.limit} where data decides"] * bool(self.limit)
        return ", ".join(shapes + values + limit) or "its one shape"


def exactly(feeds: Feeds, parameters: Mapping[str, Parameter]) -> Specialisation:
    """For these shapes alone. An input that overrides an initializer is compiled in."""
    tensors, named = _tensors(feeds), defaultdict[str, list[Axis]](list)
    for name in tensors:
        for n, dim in enumerate(parameters[name].shape or ()):
            if isinstance(dim, str):
                named[dim].append((name, n))
    # A name that one input has twice, as in [N, 3, ?, ?], may only mean that sizes vary.
    tied = {
        dim: tuple(axes)
        for dim, axes in named.items()
        if len(dict(axes)) == len(axes) and _agree(axes, feeds)
    }
    ranges = {(k, n): _only(size) for k, x in tensors.items() for n, size in enumerate(x.shape)}
    plain = Specialisation({name: x.ndim for name, x in tensors.items()}, ranges, {}, tied)
    return plain.with_values([name for name in feeds if parameters[name].has_default], feeds)


def widenings(last: Specialisation, feeds: Feeds) -> Iterator[Specialisation]:
    """What to compile for feeds that `last` does not take, from the widest to their sizes alone.

    Each is to be tried if the model refuses the one before.
    """
    now = _sizes(last, feeds)
    tied = {name: axes for name, axes in last.tied.items() if _agree(axes, feeds)}
    base = replace(last, tied=tied).with_values(last.values, feeds)
    # An empty tensor means something else to Reshape and to reductions, so 0 is in no range.
    fixed = {axis: x for axis, x in now.items() if axis in last.pinned or x[0] == 0}
    kept = {**last.ranges, **fixed}
    changed = [axis for axis, x in now.items() if x[0] not in kept[axis]]
    widest = _within_budget(last, feeds, kept, changed)
    yield replace(base, ranges=widest)

    def modest(axis: Axis) -> range:
        """Without 1 if it can be, since Squeeze and broadcasts treat that size apart."""
        size = now[axis][0]
        low = min(size, max(min(size, kept[axis][0]) // 2, 2))
        return range(low, min(_room(max(size, kept[axis][-1]), 1).stop, widest[axis].stop))

    def pinning(axes: Collection[Axis], ranges: Ranges) -> Specialisation:
        """For the same reason, a refusal at the size 1 tells nothing of the other sizes."""
        pinned = last.pinned.union(axis for axis in axes if now[axis][0] > 1)
        return replace(base, ranges={**ranges, **{x: now[x] for x in axes}}, pinned=pinned)

    yield replace(base, ranges={**widest, **{axis: modest(axis) for axis in changed}})
    together = {axis: axes for axes in tied.values() for axis in axes}
    for axes in [*(together.get(axis, [axis]) for axis in changed), changed]:
        yield pinning(axes, widest)
    yield pinning(changed, now)


def budget(last: Specialisation, feeds: Feeds) -> float:
    """The memory that the next build may have."""
    return max(BUDGET, 4 * _estimate(last, _sizes(last, feeds)))


def _within_budget(
    last: Specialisation, feeds: Feeds, kept: Ranges, changed: Collection[Axis]
) -> Ranges:
    """`kept`, with as much room on the axes that changed as the budget allows."""
    now, allowed = _sizes(last, feeds), budget(last, feeds)
    varying = [axis for axis, x in kept.items() if len(x) > 1 or axis in changed]
    for headroom in _HEADROOMS:
        tops = {axis: max(now[axis][0], kept[axis][-1]) for axis in changed}
        ranges = {**kept, **{axis: _room(top, headroom) for axis, top in tops.items()}}
        if _estimate(last, ranges) <= allowed:
            return ranges
    # All the sizes together are too much, as those of many short rows and of one long row are. So
    # this build is for what is near these feeds, and the last one stays beside it.
    for headroom in _HEADROOMS:
        ranges = {**kept, **{axis: _room(now[axis][0], headroom) for axis in varying}}
        if _estimate(last, ranges) <= allowed:
            return ranges
    growth = 4 ** (1 / max(len(varying), 1))
    return {**kept, **{axis: range(1, int(now[axis][0] * growth) + 1) for axis in varying}}


def _estimate(last: Specialisation, ranges: Ranges) -> float:
    """The memory of a build, if that grows as the input that grows most does."""
    growth = defaultdict[str, float](lambda: 1.0)
    for axis, sizes in ranges.items():
        growth[axis[0]] *= max(sizes[-1], 1) / max(last.ranges[axis][-1], 1)
    return last.memory * max(growth.values(), default=1.0)


def _room(size: int, headroom: int) -> range:
    """From 1 to a power of two."""
    return range(1, (1 << (max(size, _LEAST_SIZE) * headroom - 1).bit_length()) + 1)


def _sizes(last: Specialisation, feeds: Feeds) -> Ranges:
    return {(name, n): _only(feeds[name].shape[n]) for name, n in last.ranges}


def _only(size: int) -> range:
    return range(size, size + 1)


def _hull(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop))


def _agree(axes: Collection[Axis], feeds: Feeds) -> bool:
    return len({feeds[name].shape[n] for name, n in axes}) == 1


def _tensors(feeds: Feeds) -> Feeds:
    return {name: x for name, x in feeds.items() if isinstance(x, np.ndarray)}


def _digest(array: Any) -> str:
    data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return hashlib.sha256(repr(array.shape).encode() + data).hexdigest()
