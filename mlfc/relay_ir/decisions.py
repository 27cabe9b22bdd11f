"""The choices that decide which kernels a graph has, such as the tile of Winograd's method.

A pass gives its own estimate's choice first. Tuning records may prefer another.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from mlfc.tir.stage import Stage, extents


class Decision(NamedTuple):
    """A kind of choice, for all the stages that have these extents."""

    kind: str
    sizes: tuple[int, ...]


Decided = Mapping[Decision, int]
Asked = dict[Decision, tuple[int, ...]]
"""The options of each, with the estimate's first."""

_ACTIVE: ContextVar[tuple[Decided, Asked] | None] = ContextVar("decisions", default=None)


@contextmanager
def deciding(decided: Decided) -> Iterator[Asked]:
    """Within the block, passes take those choices. It gives what they have asked for."""
    asked: Asked = {}
    token = _ACTIVE.set((decided, asked))
    try:
        yield asked
    finally:
        _ACTIVE.reset(token)


def decide(kind: str, stages: Iterable[Stage], options: Sequence[int]) -> int:
    """One of the options, which must all be correct. By default it is the first."""
    decided, asked = _ACTIVE.get() or ({}, {})
    decision = Decision(kind, tuple(n for stage in stages for n in extents(stage.all_axes)))
    asked.setdefault(decision, tuple(dict.fromkeys(options)))
    return decided[decision] if decided.get(decision) in options else options[0]
