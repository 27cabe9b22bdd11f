"""What lowering knows at one point of the function that it builds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from mlfc.tir.analysis.region import (
    Spans,
)
from mlfc.tir.analysis.skipping import may_hold_in
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import ONE, Buffer, Expr, Load
from mlfc.tir.scheduling.nests import Nest
from mlfc.tir.stage import Axis
from mlfc.tir.stmt import (
    Stmt,
)
from mlfc.tir.visit import rewrite_loads, substitute


@dataclass(frozen=True)
class Place:
    """A point in the function being built."""

    analyzer: Analyzer
    spans: Spans
    windows: Mapping[Buffer, tuple[Buffer, tuple[Expr, ...]]]
    """For a buffer of which only a part is kept: that part, and where it starts."""
    limits: Mapping[Nest, Spans]
    """For a stage placed further in: how much of it those parts were computed to serve."""
    conditions: tuple[Expr, ...] = ()
    """What a reduction's `where` requires, and no enclosing statement has yet ensured."""
    hints: tuple[Expr, ...] = ()
    """Conditions on sizes that are read at run time. A tile that nowhere meets one is skipped."""
    hoistable: tuple[Expr, ...] = ()
    """The conditions that read only the kernel's inputs, and never outside them."""
    tested: Axis | None = None
    """An axis along which the hints are tested in unrolled loops too."""
    unswitches: bool = False
    """Whether the conditions on that axis have yet to be tested for a whole tile."""

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> Load:
        if buffer not in self.windows:
            return buffer[indices]
        part, origin = self.windows[buffer]
        return part[[index - start for index, start in zip(indices, origin, strict=True)]]

    def resolve(self, expr: Expr) -> Expr:
        expr = substitute(expr, {axis: span.start for axis, span in self.spans.items()})
        return rewrite_loads(expr, lambda load: self.element(load.buffer, load.indices))

    def take_ready(self) -> tuple[list[Expr], Place]:
        """The conditions that can be tested here, and this place without them."""
        moving = {axis for axis, span in self.spans.items() if span.extent is not ONE}
        # Memory that a condition reads may be computed further in, or guarded by another one.
        unsafe = [x for x in self.conditions if x.buffers and x not in self.hoistable]
        waiting = tuple(x for x in self.conditions if x in unsafe or moving & x.vars)
        ready = [self.resolve(x) for x in self.conditions if x not in waiting]
        return ready, replace(self, conditions=waiting)

    def worth_entering(self, axis: Axis) -> list[Expr]:
        return [may_hold_in(hint, self.spans) for hint in self.hints if axis in hint.vars]


Body = Callable[[Place], Stmt]
"""Makes the statements for a place."""
