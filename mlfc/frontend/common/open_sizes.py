"""Works out the limit of a size that depends on data, from the bounds of the tensors after it.

A trial import gives each such size far too much room, which costs nothing because no memory is
laid out. The shapes of the bounded tensors are then expressions in it, or in later sizes that the
model computes from it, as a Resize does in floats. Both grow with it, and can be solved.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from mlfc.relay_ir.graph import Origin
from mlfc.relay_ir.tensors.bounds import formula_bounds, in_sizes
from mlfc.relay_ir.tensors.dim import Dim
from mlfc.relay_ir.tensors.tensor import current_builder
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Expr, cast

MAX_OPEN_SIZE = 1 << 24
"""The greatest size that a float32 still counts to."""

_current: ContextVar["OpenSizes | None"] = ContextVar("open_sizes", default=None)


class OpenSizes:
    """The sizes of one import that have no bound of their own. Without `limits`, it is a trial."""

    def __init__(
        self, limits: Mapping[Hashable, int | None] | None = None, default: int | None = None
    ) -> None:
        self._limits, self._default = limits, default
        self._values: dict[Hashable, list[Expr]] = defaultdict(list)
        """By node. A loop's body may be traced several times, and only the last trace is kept."""
        self._formulas: dict[Expr, Expr] = {}
        """For the values that are computed from earlier sizes alone, in order."""
        self._last: tuple[Origin | None, int] = None, 0
        self._held: list[tuple[Expr, int]] = []
        """Indices that may not exceed a number."""

    @contextmanager
    def active(self) -> Iterator["OpenSizes"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    def solved(self) -> dict[Hashable, int | None]:
        """For each size, the greatest value at which the bounds can hold."""
        found = {key: map(self._greatest, set(values)) for key, values in self._values.items()}
        return {key: min((n for n in x if n is not None), default=None) for key, x in found.items()}

    def _next_key(self) -> Hashable:
        origin, (last, count) = current_builder().origin, self._last
        self._last = origin, count + 1 if origin is last else 0
        return origin.name, self._last[1]

    def _note_formula(self, value: Expr) -> None:
        if (formula := in_sizes(value)) is not None:
            self._formulas[value] = formula

    def _greatest(self, value: Expr) -> int | None:
        sources, later = set(value.buffers), dict[Expr, Expr]()
        for other, formula in self._formulas.items():
            if other is not value and not sources.isdisjoint(formula.buffers):
                sources |= other.buffers
                later[other] = formula
        held = [x for x in self._held if not sources.isdisjoint(x[0].buffers)]

        def exceeds(n: int) -> bool:
            known = {cast(value, INDEX): Bounds(n, n)}
            for other, formula in later.items():
                known[cast(other, INDEX)] = formula_bounds(formula, known)
            return any(Analyzer(known).bounds(size).low > limit for size, limit in held)

        first = bisect_left(range(MAX_OPEN_SIZE + 1), True, key=exceeds)
        return first - 1 if 0 < first <= MAX_OPEN_SIZE else None


def limit_of(value: Expr, most: float, key: Hashable = None) -> int | None:
    """The limit of an open size, which is read from `value` and cannot exceed `most`.

    `key` tells it from others in each import. The default is its node, and its place among that's.
    """
    derived = int(max(most, 0)) if most < MAX_OPEN_SIZE else None
    if (sizes := _current.get()) is None:
        return derived
    key = key or sizes._next_key()
    sizes._values[key].append(value)
    if sizes._limits is None:
        current_builder().is_trial = True
        sizes._note_formula(value)
        return MAX_OPEN_SIZE if derived is None else derived
    limits = (n for n in (derived, sizes._limits.get(key)) if n is not None)
    return min(limits, default=sizes._default)


def note_bound(shape: Sequence[int], bound: Sequence[int]) -> None:
    """Tell the active import that a shape must stay within `bound`, to solve for its open sizes."""
    if (sizes := _current.get()) is not None:
        pairs = zip(shape, bound, strict=False)
        sizes._held += [(n.expr, b) for n, b in pairs if isinstance(n, Dim)]


def note_limit(value: Expr, limit: int) -> None:
    """Likewise for a size that is read from `value`, before a clamp hides how it grows."""
    if (sizes := _current.get()) is not None:
        sizes._note_formula(value)
        sizes._held.append((cast(value, INDEX), limit))
