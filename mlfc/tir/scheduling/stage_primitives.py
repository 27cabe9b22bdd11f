"""The schedule primitives that add a stage, or rewrite one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from mlfc.tir.dtype import INT32
from mlfc.tir.expr import op
from mlfc.tir.instructions import dot
from mlfc.tir.scheduling import (
    rewrites,
    tensorize,
)
from mlfc.tir.scheduling.nests import (
    Nest,
    Nests,
    ScheduleError,
    plain_loops,
    primitive,
)
from mlfc.tir.stage import Axis, Check, Map, Reduce, element_of, positions


class StagePrimitives(Nests):
    """They come before any stage is placed in another."""

    @primitive
    def cache_write(self, stage: str, /) -> str:
        """Compute into a new stage, which takes the old loops, and leave `stage` a copy of it."""
        nest = self._unplaced(stage)
        old = nest.stage
        if isinstance(old, Check):
            raise ScheduleError("a check writes nothing")
        local = tuple(replace(output, name=f"{output.name}_local") for output in old.outputs)
        cache = self._new_nest(f"{stage}_local", replace(old, outputs=local))
        cache.loops = nest.loops
        copies = tuple(x[positions(old.axes)] for x in local)
        nest.stage = Map(old.outputs, old.axes, copies, domain=old.domain)
        nest.loops = plain_loops(nest.stage)
        self.nests.insert(self.nests.index(nest), cache)
        return cache.name

    @primitive
    def cache_read(self, stage: str, read: int, layout: Sequence[tuple[str, int]], /) -> str:
        """Copy what the stage's `read`-th load reads, laid out as loops would visit it.

        `layout` lists dimensions, outermost first, as an axis and a step. `[(n, 16), (k, 1),
        (n, 1)]` packs a matrix in panels of 16 columns, with zeros after the last column.
        The copy of a constant is made when compiling.
        """
        nest = self._unplaced(stage)
        if not 0 <= read < len(nest.stage.loads):
            raise ScheduleError(f"{stage} has no load {read}")
        source = nest.stage.loads[read]
        if not rewrites.is_always_read(nest.stage, source):
            raise ScheduleError(f"a guard protects {source.buffer.name}")
        by_name = {axis.name: axis for axis in nest.stage.all_axes}
        dimensions = [(by_name[name], step) for name, step in layout if name in by_name]
        if len(dimensions) < len(layout) or not rewrites.is_layout(dimensions):
            raise ScheduleError(f"{layout} is not a layout over the axes of {stage}")
        if not source.vars <= {axis for axis, _ in dimensions}:
            raise ScheduleError(f"the layout of {source.buffer.name} leaves out an axis")
        name = self._unique(f"{stage}_{source.buffer.name}_packed")
        copy, nest.stage = rewrites.packed(nest.stage, source, dimensions, name)
        self._add_producer(copy, nest)
        return name

    @primitive
    def tensorize(self, stage: str, instruction: str, data_layout: str, /) -> str | None:
        """Sum words of packed operands along one new axis, `k`, with a dot-product instruction.

        `data_layout` is `rows` or `interleaved`, and the stage that packs the data so is returned.
        With `unpacked`, the words are put together where they are used.
        """
        nest, row = self._unplaced(stage), dot.INSTRUCTIONS.get(instruction)
        operands = tensorize.operands_of(nest.stage) if isinstance(nest.stage, Reduce) else None
        usable = row and operands and tensorize.fits(row, operands, self.kernel)
        if not (isinstance(nest.stage, Reduce) and row and operands and usable):
            raise ScheduleError(f"{instruction} cannot compute {stage}")
        if not (readers := self.readers(nest)) and row.shift:
            raise ScheduleError(f"{instruction} needs a stage that reads {stage}")
        nibbles = bool(readers) and tensorize.shares_words(row, operands, self.kernel)
        data, weights, total = tensorize.tensorized(
            nest.stage, row, interleaved=data_layout == "interleaved", nibbles=nibbles
        )
        (word,) = (x for x in total.loads if x.buffer is data.output)
        shift = row.shift + 4 * nibbles
        for reader in readers if shift else ():
            reader.stage = reader.stage.map_loads(
                lambda x: op("shr", x, shift) if x.buffer is total.output else x
            )
        nest.stage, nest.loops = total, plain_loops(total)
        self._add_producer(weights, nest)
        if operands.data.dtype == row.offset_type:
            correction, nest.stage = tensorize.with_offset_removed(total, word, weights, row)
            self._add_producer(correction, nest)
        if data_layout != "unpacked":
            return self._add_producer(data, nest)
        nest.stage = nest.stage.replacing(word, element_of(data, word.indices))
        return None

    @primitive
    def pair_taps(self, stage: str, axis: str, /) -> None:
        """Multiply two neighbours along a reduced axis at once, as words. That axis is halved."""
        nest = self._unplaced(stage)
        old = nest.stage
        if not (isinstance(old, Reduce) and tensorize.is_pairable(old)):
            raise ScheduleError(f"{stage} is no sum of products of 16 bits")
        if (taps := next((x for x in old.over if x.name == axis), None)) is None:
            raise ScheduleError(f"{stage} does not reduce over {axis}")
        weights, nest.stage = tensorize.paired(old, taps)
        nest.loops = plain_loops(nest.stage)
        self._add_producer(weights, nest)

    @primitive
    def start_from_bias(self, stage: str, /) -> bool:
        """Start a sum from what its reader adds to it, if there is such a thing."""
        nest, readers = self._unplaced(stage), self.readers(self[stage])
        if len(readers) != 1:
            return False
        found = rewrites.with_bias(nest.stage, readers[0].stage, self.kernel.inputs)
        if found:
            nest.stage, readers[0].stage = found
        return bool(found)

    @primitive
    def keep_wide(self, stage: str, /) -> None:
        """Leave in 32 bits each clamped integer that the stage would narrow and widen again."""
        nest = self._unplaced(stage)
        nest.stage = rewrites.kept_wide(nest.stage)

    @primitive
    def interleave(self, stages: Sequence[str], axis: str, lanes: int, /) -> None:
        """Put the constant words that the stages read along an axis alone in one table.

        They then share one pointer. The table has `lanes` of each in turn.
        """
        nests, constants = [self._unplaced(name) for name in stages], self._constants()
        along = {x for nest in nests for x in nest.stage.axes if x.name == axis}
        if len(along) != 1 or lanes < 1:
            raise ScheduleError(f"{', '.join(stages)} do not share an axis {axis}")
        found = (
            x
            for nest in nests
            for x in nest.stage.loads
            if x.vars == along and x.dtype == INT32 and x.buffers <= constants
            if rewrites.is_always_read(nest.stage, x)
        )
        if len(sources := list(dict.fromkeys(found))) > 1:
            table, loads = rewrites.interleaved(sources, along.pop(), lanes)
            self.packings.append(table)
            for nest, (old, new) in itertools.product(nests, zip(sources, loads, strict=True)):
                nest.stage = nest.stage.replacing(old, new)

    @primitive
    def rfactor(self, stage: str, axis: str, lanes: int, /) -> str:
        """Reduce first into `lanes` partial results, which take turns along `axis`.

        The new stage's last axis is `lane`, and `stage` is left to reduce over that.
        """
        nest = self._unplaced(stage)
        old = nest.stage
        if not isinstance(old, Reduce) or lanes < 1 or axis not in (x.name for x in old.over):
            raise ScheduleError(f"{stage} does not reduce over {axis}")
        if any(x.name == "lane" for x in old.all_axes):
            raise ScheduleError(f"{stage} has lanes already")
        return self._factor(nest, old, next(x for x in old.over if x.name == axis), lanes)

    @primitive
    def split_reduction(self, stage: str, axis: str, length: int, /) -> str:
        """Reduce each stretch of `length` along `axis` by itself first.

        The new stage's first axis is `part`, and `stage` is left to reduce over that.
        """
        nest = self._unplaced(stage)
        old = nest.stage
        if not isinstance(old, Reduce) or length < 1 or axis not in (x.name for x in old.over):
            raise ScheduleError(f"{stage} does not reduce over {axis}")
        if any(x.name == "part" for x in old.all_axes):
            raise ScheduleError(f"{stage} has parts already")
        whole = next(x for x in old.over if x.name == axis)
        partial, nest.stage = rewrites.in_parts(old, whole, length)
        first = self._new_nest(f"{stage}_parts", partial)
        nest.loops = plain_loops(nest.stage)
        self.nests.insert(self.nests.index(nest), first)
        return first.name

    @primitive
    def merge_lanes(self, stage: str, lanes: int, /) -> str:
        """Reduce the partial results of `rfactor` to `lanes` of them first, which makes a tree."""
        nest = self._unplaced(stage)
        old = nest.stage
        if not isinstance(old, Reduce) or lanes < 1 or [x.name for x in old.over] != ["lane"]:
            raise ScheduleError(f"{stage} does not reduce over lanes")
        (lane,) = old.over
        part = Axis("part", lane.extent)
        old = replace(old, over=(part,)).substituted({lane: part})
        return self._factor(nest, old, part, lanes)

    def _factor(self, nest: Nest, old: Reduce, whole: Axis, lanes: int) -> str:
        partial, nest.stage = rewrites.factored(old, whole, lanes)
        first = self._new_nest(f"{nest.name}_lanes", partial)
        first.loop(whole.name).cuts = (whole.extent // lanes,)
        nest.loops = plain_loops(nest.stage)
        self.nests.insert(self.nests.index(nest), first)
        return first.name
