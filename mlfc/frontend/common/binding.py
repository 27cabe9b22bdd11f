"""What a user fixes about a model's inputs and sizes when compiling it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

Shapes = Mapping[str, Sequence[int | range]]
"""By the name of an input, the size of each axis or the range in which it varies."""


class BlanketBound(dict[str, Sequence[int]]):
    """As `bounds`, it names no tensor, and gives one limit to every size that has none."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


class Binding(NamedTuple):
    """The arguments of `mlfc.build` that have these names, as they were given."""

    shapes: Shapes | None = None
    dims: Mapping[str, int | range] | None = None
    constants: Mapping[str, ArrayLike] | None = None
    bounds: Mapping[str, Sequence[int]] | None = None
    state: Mapping[str, str] | None = None
