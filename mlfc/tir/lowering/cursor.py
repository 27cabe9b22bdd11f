"""Prefetching: a cursor starts at the next panel, and runs on while the current one is in use."""

from mlfc.tir.analysis.region import whole
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import ONE, Buffer, Expr, Var, op
from mlfc.tir.indexing import offset_of
from mlfc.tir.lowering.edges import least, upper_limit
from mlfc.tir.lowering.place import Place
from mlfc.tir.scheduling.nests import Prefetch
from mlfc.tir.stage import Stage
from mlfc.tir.stmt import Allocate, Let, Stmt, Store, branch, prefetch, seq
from mlfc.tir.visit import substitute

CACHE_LINE = 64


class Cursor:
    """The statements that carry out one `Prefetch`."""

    def __init__(self, plan: Prefetch) -> None:
        self._plan, self._ahead = plan, Buffer("ahead", (), INDEX)
        self._period, self._wait = Var("period"), Buffer("wait", (), INDEX)

    def around(self, body: Stmt, host: Stage, reader: Stage, place: Place) -> Stmt:
        """The work on one panel, with the cursor set to the next."""
        plan = self._plan
        starts: dict[Var, Expr] = {x: place.spans.get(x, whole(0)).start for x in reader.all_axes}
        first = Store(self._ahead, (), substitute(offset_of(plan.source), starts) + plan.size)
        body = Allocate(self._ahead, seq(first, body))
        if not plan.rows:
            return body
        body = Allocate(self._wait, seq(Store(self._wait, (), ONE), body))
        return Let(self._period, op("max", _rows_used(host, place), 0) // plan.rows, body)

    def requests(self) -> Stmt:
        """What one iteration asks for."""
        plan, ahead, wait = self._plan, self._ahead[()], self._wait[()]
        lines = (
            prefetch(plan.source.buffer, ahead + (stream * plan.size // plan.streams) + n)
            for stream in range(plan.streams)
            for n in range(0, plan.step, CACHE_LINE // plan.source.dtype.bytes)
        )
        asking = seq(*lines, Store(self._ahead, (), ahead + plan.step))
        if not plan.rows:
            return asking
        due = branch(wait <= 0, seq(asking, Store(self._wait, (), self._period)))
        return seq(Store(self._wait, (), wait - 1), due)


def _rows_used(stage: Stage, place: Place) -> Expr:
    """How many points of all axes but the last lie both in the place's spans and in the sizes."""
    count = ONE
    for axis in stage.axes[:-1]:
        start, extent = place.spans[axis]
        limits = (upper_limit(x, axis) for x in place.hints if x.vars == {axis})
        count *= least([extent, *(x - start for x in limits if x is not None)])
    return count
