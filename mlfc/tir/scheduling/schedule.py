"""Schedules: how a kernel's stages become loops. A schedule changes speed, never results.

Each loop walks one axis of its stage in strides of `step`, and hands the stretch that it is on to
the next loop of that axis. So a split is just one more loop, and need not divide anything.

Stages and loops are addressed by name, which lets a trace of the primitives be replayed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from mlfc.tir.expr import Var
from mlfc.tir.indexing import offset_of
from mlfc.tir.procedure import Procedure
from mlfc.tir.scheduling import (
    offers,
)
from mlfc.tir.scheduling.inner_products import emptied, inner_products
from mlfc.tir.scheduling.kernel_primitives import KernelPrimitives
from mlfc.tir.scheduling.nests import (
    PRIMITIVES,
    Loop,
    Prefetch,
    ScheduleError,
    primitive,
    unused,
)
from mlfc.tir.scheduling.stage_primitives import StagePrimitives
from mlfc.tir.stage import Check, Kernel, Map
from mlfc.tir.stmt import BOUND, LoopKind


class Schedule(StagePrimitives, KernelPrimitives):
    """The loops of a kernel. With no primitive applied, each stage is a plain loop nest."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.inner: dict[Var, Schedule] = {}
        """Those of a procedure's products, by the variable of the loop that each replaces."""

    @classmethod
    def replay(cls, kernel: Kernel, trace: Iterable[Sequence[Any]]) -> Schedule:
        schedule = cls(kernel)
        schedule.apply(trace)
        return schedule

    def apply(self, trace: Iterable[Sequence[Any]]) -> None:
        for name, args in trace:
            if name not in PRIMITIVES:
                raise ScheduleError(f"there is no primitive {name}")
            getattr(self, name)(*args)

    @primitive
    def split(self, stage: str, loop: str, factor: int, /) -> tuple[str, str]:
        """Make two loops of one. The inner has at most `factor` iterations."""
        nest = self[stage]
        old = nest.loop(loop)
        if factor < 1 or old.kind is not LoopKind.SERIAL or self._is_pinned(nest, old):
            raise ScheduleError(f"cannot split {loop} by {factor}")
        taken = {x.name for x in nest.loops}
        outer = Loop(unused(f"{loop}o", taken), old.axis, old.step * factor, cuts=old.cuts)
        inner = Loop(unused(f"{loop}i", taken), old.axis, old.step)
        at = nest.loops.index(old)
        nest.loops[at : at + 1] = [outer, inner]
        return outer.name, inner.name

    @primitive
    def enclose(self, stage: str, axis: str, step: int, /) -> str:
        """Put a loop around all the others, which then walk `step` positions of `axis` at a time.

        A shorter last stretch gets code of its own.
        """
        nest = self[stage]
        found = next((x for x in nest.stage.axes if x.name == axis), None)
        if found is None or step < 1:
            raise ScheduleError(f"cannot walk {axis} of {stage} in steps of {step}")
        name = unused(f"{axis}b", {x.name for x in nest.loops})
        nest.loops.insert(0, Loop(name, found, step, cuts=(found.extent // step * step,)))
        return name

    @primitive
    def reorder(self, stage: str, loops: Sequence[str], /) -> None:
        """Put the named loops in this order, in the places that they hold between them."""
        nest = self[stage]
        moved = [nest.loop(name) for name in loops]
        if len(set(moved)) != len(moved) or any(self._is_pinned(nest, loop) for loop in moved):
            raise ScheduleError(f"cannot reorder {', '.join(loops)}")
        incoming = iter(moved)
        order = [next(incoming) if loop in moved else loop for loop in nest.loops]
        for axis in nest.stage.all_axes:
            if [x for x in order if x.axis is axis] != [x for x in nest.loops if x.axis is axis]:
                raise ScheduleError(f"the loops of {axis.name} must stay in order")
        nest.loops = order

    @primitive
    def fuse(self, stage: str, loops: Sequence[str], /) -> str:
        """Run neighbouring loops, of different axes, as one that goes by the first's name."""
        nest = self[stage]
        group = [nest.loop(name) for name in loops]
        if not group:
            raise ScheduleError("there are no loops to fuse")
        at = nest.loops.index(group[0])
        if (
            nest.loops[at : at + len(group)] != group
            or len({loop.axis for loop in group}) != len(group)
            or any(nest.reduces(x) or self._is_pinned(nest, x) for x in group)
            or any(loop.kind is not LoopKind.SERIAL for loop in group)
        ):
            raise ScheduleError(f"cannot fuse {', '.join(loops)}")
        for loop in group[:-1]:
            loop.fused = True
        return loops[0]

    @primitive
    def partition(self, stage: str, loop: str, cuts: Sequence[int], /) -> None:
        """Give each stretch between cuts its own code, in which a guard may prove constant."""
        self[stage].loop(loop).cuts = tuple(sorted(set(cuts)))

    @primitive
    def unroll(self, stage: str, loop: str, /) -> None:
        self[stage].loop(loop).kind = LoopKind.UNROLLED

    @primitive
    def stop_at_size(self, stage: str, axis: str, /) -> None:
        """Skip the unrolled positions of an axis that lie beyond the size that a run gives it.

        A reduction's loops are unswitched, so that only the tiles at an edge test each position.
        """
        nest = self[stage]
        nest.tested = next((x for x in nest.stage.axes if x.name == axis), None)
        if nest.tested is None:
            raise ScheduleError(f"{stage} has no axis {axis}")

    @primitive
    def vectorize(self, stage: str, loop: str, /) -> None:
        self[stage].loop(loop).kind = LoopKind.VECTORIZED

    @primitive
    def parallel(self, stage: str, loop: str, /) -> None:
        nest = self[stage]
        if nest.reduces(nest.loop(loop)) or isinstance(nest.stage, Check):
            raise ScheduleError(f"the iterations of {loop} are not independent")
        nest.loop(loop).kind = LoopKind.PARALLEL

    @primitive
    def take_offers(self, stage: str, vector_bytes: int, threads: int, /) -> None:
        """Give vectors and threads the loops that a procedure offers them."""
        nest = self[stage]
        if not isinstance(nest.stage, Procedure):
            raise ScheduleError(f"{stage} is not a procedure")
        nest.stage = nest.stage.scheduled(vector_bytes, threads)

    @primitive
    def schedule_product(self, number: int, trace: Sequence[Sequence[Any]], /) -> None:
        """Compute one of the products in a procedure's loops as a kernel with that trace."""
        nest, products = self.nests[-1], list(inner_products(self.kernel).items())
        if not (isinstance(nest.stage, Procedure) and 0 <= number < len(products)):
            raise ScheduleError(f"{nest.name} has no product {number}")
        var, kernel = products[number]
        self.inner[var] = Schedule.replay(kernel, trace)
        self.packings += self.inner[var].packings
        nest.stage = replace(nest.stage, body=emptied(nest.stage.body, var))

    @primitive
    def bind_offers(self, stage: str, shared_bytes: int, /) -> None:
        """Give a GPU's blocks and threads the loops that a procedure offers."""
        nest = self[stage]
        if self.threads is None or not isinstance(nest.stage, Procedure):
            raise ScheduleError(f"{stage} is not a procedure on a GPU")
        nest.stage = replace(nest.stage, body=offers.bound(nest.stage.body, shared_bytes))

    @primitive
    def block_size(self, threads: int, /) -> None:
        """Make the kernel one launch on a GPU, with this many threads in each block."""
        if threads < 1:
            raise ScheduleError(f"a block cannot have {threads} threads")
        self.threads = threads

    @primitive
    def bind(self, stage: str, loop: str, level: str, /) -> None:
        """Give the iterations each a `block`, a `thread` of one block, or a thread of the `grid`.

        A stage that is placed in a block, but outside its threads, is kept in shared memory.
        """
        nest, kinds = self[stage], {kind.value: kind for kind in BOUND}
        if self.threads is None or level not in kinds:
            raise ScheduleError(f"set the block's size, and then bind to one of {', '.join(kinds)}")
        if nest.reduces(nest.loop(loop)):
            raise ScheduleError(f"the iterations of {loop} are not independent")
        nest.loop(loop).kind = kinds[level]

    @primitive
    def compute_at(self, stage: str, consumer: str, loop: str, /) -> None:
        """Compute, in each iteration of a consumer's loop, just what that iteration reads."""
        nest, host = self[stage], self[consumer]
        if self.nests.index(nest) >= self.nests.index(host):
            raise ScheduleError(f"{consumer} does not come after {stage}")
        if isinstance(nest.stage, Check):
            raise ScheduleError("nothing reads a check, so it has no place in another stage")
        site = host, self._innermost(host, loop)
        for reader in self.readers(nest):
            if reader is not host and not self.is_inside(reader, site):
                raise ScheduleError(f"{reader.name} reads {stage} outside {loop}")
        if nest.site is not None or any(
            x.site and nest in self.readers(x) and x.site[0] is not nest for x in self.nests
        ):
            raise ScheduleError(f"{stage} must be placed once, and before what it reads")
        nest.site = site

    @primitive
    def prefetch(
        self,
        stage: str,
        read: int,
        loop: str,
        panels: str,
        size: int,
        step: int,
        streams: int = 1,
        rows: int = 0,
        /,
    ) -> None:
        """While one panel of an operand is in use, fetch the next from memory.

        `panels` is the loop of the stage's consumer in which the `read`-th load stays within `size`
        elements. Each iteration of the stage's own `loop` asks for the next `step` elements, in
        each of `streams` equal stretches, since memory serves several streams faster than one.
        That suits so many `rows` of the consumer, if given: a run with more asks less often.
        What the kernel itself computes is taken to be in cache, and is not asked for.
        """
        nest = self[stage]
        if nest.site is None or not 0 <= read < len(nest.stage.loads):
            raise ScheduleError(f"{stage} must be placed, and have a load {read}")
        host, source = nest.site[0], nest.stage.loads[read]
        site = host, self._innermost(host, panels)
        if not self.is_inside(nest, site) or offset_of(source).buffers:
            raise ScheduleError(f"{stage} does not walk through {source.buffer.name} in {panels}")
        if source.buffer in {*self.kernel.inputs, *self._constants()}:
            plan = Prefetch(source, site[1], nest.loop(loop), size, step, streams, rows)
            nest.prefetches += (plan,)

    @primitive
    def prefetch_tile(self, stage: str, loop: str, /) -> None:
        """Start each iteration of `loop` by asking for the memory that it writes and reads.

        It then arrives while the stages that are placed in the loop are computed.
        """
        nest = self[stage]
        if not isinstance(nest.stage, Map):
            raise ScheduleError(f"{stage} is not a map")
        nest.fetches_at = self._innermost(nest, loop)
