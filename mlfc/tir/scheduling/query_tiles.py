"""Attention for many queries on a CPU, with a query in each lane.

A task takes a tile of queries through the keys, a block at a time. Its queries, scores and sums are
kept transposed, so both products broadcast an element of the keys or the values from wherever those
lie, and the softmax never combines lanes.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlfc.tir.dtype import BOOL, FLOAT32, INDEX, INT32
from mlfc.tir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Load, Op, Operand, Var, cast, const, op
from mlfc.tir.indexing import round_up
from mlfc.tir.scheduling.running_softmax import (
    LOWEST,
    NO_SCORE,
    NOUGHT,
    Place,
    SoftmaxWriter,
    higher,
    steps,
)
from mlfc.tir.stage import Axis
from mlfc.tir.visit import loads, replace_node, rewrite_loads, substitute

_UNDERFLOW = -105
"""The exponential of anything lower is zero."""
_LINE_TERMS = 16
"""The floats of a cache line."""


def write_query_tiles(code: SoftmaxWriter) -> None:
    """Write the whole attention."""
    it, lanes, vectors = code.attention, code.tiling.lanes, code.tiling.vectors
    *outer, query = it.batch + (it.queries or (Axis("query", 1),))
    count, width = it.size(query), lanes * vectors
    with code.tasks([*map(it.size, outer), steps(count, width)]) as (*at, tile):
        row: Place = dict(zip(outer, at, strict=True))
        first = tile * width
        rest = count - first
        is_wide = rest * 2 > width if vectors > 1 and lanes > 1 else TRUE
        if not _is_never(is_wide, tile, count, width):
            with code.when(is_wide):
                _Tile(code, row, query, first, op("min", rest, width), vectors).write()
        if not _is_never(~is_wide, tile, count, width):
            with code.when(~is_wide), code.loop(steps(rest, lanes)) as part:
                length = op("min", rest - part * lanes, lanes)
                _Tile(code, row, query, first + part * lanes, length, 1).write()


def _is_never(condition: Expr, tile: Expr, count: Expr, width: int) -> bool:
    """Whether it fails for the first tile and for the last, and so for all."""
    if not isinstance(tile, Var):
        return condition is FALSE
    return all(substitute(condition, {tile: x}) is FALSE for x in (ZERO, (count - 1) // width))


class _Tile:
    """The code for `count` queries from `first` on. Spare lanes repeat the last of them."""

    def __init__(
        self, code: SoftmaxWriter, row: Place, query: Axis, first: Expr, count: Expr, vectors: int
    ) -> None:
        self._code, self._it, self._row, self._query = code, code.attention, row, query
        self._first, self._count = code.let(first, "first"), code.let(count, "queries")
        self._lanes, self._vectors = code.tiling.lanes, vectors
        self._width = self._lanes * vectors
        # A narrow tile has as many sums under way as keeps the multipliers busy.
        self._step = code.tiling.step * (2 if vectors == 1 < self._lanes else 1)
        block, it = code.tiling.block, self._it
        longest = round_up(max(it.depth.extent, it.feature.extent, block), self._lanes)
        self._rows = code.array((self._width, longest), FLOAT32, "rows")
        self._queries = self._columns(it.depth.extent, "queries")
        self._sums = self._columns(it.feature.extent, "sums")
        self._scores = self._columns(round_up(block, self._step), "scores")
        self._peaks, self._totals, self._scales = (
            code.array((self._width,), FLOAT32, name) for name in ("peaks", "totals", "scales")
        )
        self._is_ragged = any(query in x.vars for x in it.key_range())
        self._ends = code.array((2, self._width), INT32, "ends")

    def _columns(self, length: int, name: str) -> Buffer:
        return self._code.array((round_up(length, self._lanes), self._width), FLOAT32, name)

    def _place(self, lane: Expr) -> dict[Var, Expr]:
        return {**self._row, self._query: self._first + op("min", lane, self._count - 1)}

    @contextmanager
    def _across(self) -> Iterator[Expr]:
        with self._code.vectors(self._vectors, self._lanes) as lane:
            yield lane

    def write(self) -> None:
        code, it = self._code, self._it
        with code.loop(self._width) as lane, code.along(it.depth) as depth:
            value = substitute(it.q, self._place(lane) | {it.depth: depth})
            code.store(self._rows[lane, depth], value)
        self._transpose(self._rows, self._queries, self._width, it.depth.extent)
        with code.loop(self._sums.shape[0]) as feature, self._across() as lane:
            code.store(self._sums[feature, lane], 0)
        with self._across() as lane:
            code.store(self._peaks[lane], LOWEST)
            code.store(self._totals[lane], 0)
        with self._stretches() as (first, stop, inner), code.blocks(first, stop) as (start, keys):
            self._score(start, keys)
            self._weigh(keys)
            is_whole = (start >= inner[0]) & (start + keys <= inner[1]) if self._is_ragged else TRUE
            with code.when(is_whole):
                self._add_values(start, keys, masked=False)
            with code.when(~is_whole):
                self._add_values(start, keys, masked=True)
        self._transpose(self._sums, self._rows, it.feature.extent, self._width)
        with code.loop(self._count) as lane:
            row = {**self._row, self._query: self._first + lane}
            code.end_row(row, self._peaks[lane], self._totals[lane], lambda x: self._rows[lane, x])

    def _transpose(self, source: Buffer, target: Buffer, rows: Operand, columns: Operand) -> None:
        """In squares, whose gathers become shuffles."""
        code, side = self._code, self._lanes
        with (
            code.loops((steps(rows, side), steps(columns, side))) as (down, across),
            code.unrolled(side) as column,
            code.vector(side) as lane,
        ):
            at = down * side + lane, across * side + column
            code.store(target[at[::-1]], source[at])

    def _extreme(self, name: str, value: Expr) -> Expr:
        """The least or the greatest that an index of the row is in this tile."""
        code = self._code
        if self._query not in value.vars:
            return code.let(substitute(value, self._row), name)
        best = code.variable(cast(substitute(value, self._place(ZERO)), INT32), name)
        with code.loop(self._count) as lane:
            code.store(best, op(name, best, cast(substitute(value, self._place(lane)), INT32)))
        return code.let(op("min", op("max", cast(best, INDEX), 0), self._it.key.extent), name)

    @contextmanager
    def _stretches(self) -> Iterator[tuple[Expr, Expr, tuple[Expr, Expr]]]:
        """The ends of each stretch of keys to walk, and of the keys that count for every query.

        Keys that a mask hides from the whole tile come last, and only if they can matter.
        """
        code, it = self._code, self._it
        ends = it.key_range()
        first, stop = self._extreme("min", ends[0]), self._extreme("max", ends[1])
        inner = self._extreme("max", ends[0]), self._extreme("min", ends[1])
        if self._is_ragged:
            with code.loop(self._width) as lane:
                for side, end in enumerate(ends):
                    value = cast(substitute(end, self._place(lane)), INT32)
                    code.store(self._ends[side, lane], value)
        masks = it.masks()
        if not masks or it.key.extent <= self._width:
            yield first, stop, inner
            return
        seen = it.key_range(*(x.visible for x in masks))
        low = code.let(op("min", self._extreme("min", seen[0]), op("max", stop, first)), "low")
        high = code.let(op("max", self._extreme("max", seen[1]), low), "high")
        with code.loop(3) as turn:
            start = code.let(op("select", turn < 1, low, op("select", turn < 2, first, high)))
            end = code.let(op("select", turn < 1, high, op("select", turn < 2, low, stop)))
            matters = code.variable(turn < 1, "matters")
            with code.when((turn >= 1) & (start < end)):
                self._test_hidden(start, end, [x.hidden for x in masks], matters)
            yield start, code.let(op("select", matters, end, start), "stop"), inner

    def _test_hidden(self, first: Expr, stop: Expr, scores: list[Expr], matters: Load) -> None:
        """Set `matters` unless these keys, which have one of `scores`, surely add nothing."""
        code, it = self._code, self._it
        sizes = code.array((3, self._lanes), FLOAT32, "sizes")
        with code.unrolled(3) as turn, code.vector(self._lanes) as lane:
            code.store(sizes[turn, lane], 0)

        def grow(which: int, value: Expr, lane: Expr) -> None:
            size = sizes[which, lane % self._lanes]
            code.store(size, op("max", size, op("abs", value)))

        with code.loop(it.depth.extent) as depth, self._across() as query:
            grow(0, self._queries[depth, query], query)
        with code.loop(stop, start=first) as key:
            for which, operand, axis in ((1, it.k, it.depth), (2, it.v, it.feature)):
                lanes = math.gcd(axis.extent, self._lanes)
                with code.loop(axis.extent // lanes) as turn, code.vector(lanes) as lane:
                    place = {**self._row, it.key: key, axis: turn * lanes + lane}
                    grow(which, substitute(operand, place), lane)
        q, k, v = (code.variable(NOUGHT, "size") for _ in range(3))
        for which, size in enumerate((q, k, v)):
            with code.vector(self._lanes) as lane:
                code.store(size, op("max", size, sizes[which, lane]))
        reach = code.let(q * k * it.depth.extent + v * 0, "reach")
        bounds = (substitute(x, {it.product: y}) for x in scores for y in (reach, -reach))
        highest = code.let(functools.reduce(functools.partial(op, "max"), bounds) + reach * 0)
        with code.loop(self._count) as lane:
            code.store(matters, matters | ~(highest - self._peaks[lane] < _UNDERFLOW))

    def _counts(self, key: Expr, lane: Expr) -> Expr:
        at = cast(key, INT32)
        return (self._ends[0, lane] <= at) & (at < self._ends[1, lane])

    def _score_in_lanes(self, start: Expr, keys: Expr) -> Callable[[Expr, Expr, Expr], Expr]:
        """The score for a product, a key and a lane. Stored masks are transposed for it."""
        code, it, score = self._code, self._it, self._code.score
        key, lane = Var("key"), Var("lane")
        for part in _stored_parts(score, it.product, {it.key, self._query}) * (self._lanes > 1):
            held = self._columns(code.tiling.block, "mask")
            with (
                code.loop(self._width) as row,
                code.loop(steps(keys, self._lanes)) as turn,
                code.vector(self._lanes) as within,
            ):
                at = turn * self._lanes + within
                value = substitute(part, self._place(row) | {it.key: start + at})
                value = op("guard", at < keys, cast(value, FLOAT32), 0)
                code.store(self._rows[row, at], value)
            self._transpose(self._rows, held, self._width, keys)
            element = held[key - start, lane]
            score = replace_node(score, part, element > 0 if part.dtype == BOOL else element)

        def inside(load: Load) -> Expr:
            is_inside = self._query < it.size(self._query)
            return op("guard", is_inside, load, 0) if self._query in load.vars else load

        score = rewrite_loads(score, inside)
        score = substitute(score, {**self._row, self._query: self._first + lane, it.key: key})
        return lambda *at: substitute(score, dict(zip((it.product, key, lane), at, strict=True)))

    def _score(self, start: Expr, keys: Expr) -> None:
        """Store a block's scores, and bring the peaks up to date."""
        code, step = self._code, self._step
        score_at = self._score_in_lanes(start, keys)
        peaks = code.array((self._width,), FLOAT32, "peak")
        with self._across() as lane:
            code.store(peaks[lane], self._peaks[lane])
        with code.loop(steps(keys, step)) as turn:
            own = [code.let(start + op("min", turn * step + n, keys - 1)) for n in range(step)]
            products = code.array((step, self._width), FLOAT32, "products")
            with code.unrolled(step) as n, self._across() as lane:
                code.store(products[n, lane], 0)
            self._multiply(own, products)
            for at, key in enumerate(own):
                with self._across() as lane:
                    score = score_at(products[at, lane], key, lane)
                    if self._is_ragged:
                        score = op("select", self._counts(key, lane), score, NO_SCORE)
                    code.store(products[at, lane], score)
                    code.store(self._scores[turn * step + at, lane], products[at, lane])
                    code.store(peaks[lane], higher(peaks[lane], products[at, lane]))
        with self._across() as lane:
            code.store(self._scales[lane], code.weight(self._peaks[lane] - peaks[lane]))
            code.store(self._peaks[lane], peaks[lane])

    def _multiply(self, keys: Sequence[Expr], products: Buffer) -> None:
        """Add up the keys' products with the queries, and meanwhile fetch what comes next.

        A core has room for about a dozen requests, so they are spread over the depth.
        """
        code, it = self._code, self._it
        is_spread = self._lanes > 1 and it.depth.extent % _LINE_TERMS == 0
        parts = it.depth.extent // _LINE_TERMS if is_spread else 1
        length = it.depth.extent // parts
        with code.loop(parts) as part:
            for key in keys:
                code.fetch(it.v, it.feature, {**self._row, it.key: key}, part, parts)
                ahead = {**self._row, it.key: key + code.tiling.block}
                code.fetch(it.k, it.depth, ahead, part, parts)

            def add(term: Expr) -> None:
                depth = part * length + term
                for at, key in enumerate(keys):
                    k = substitute(it.k, {**self._row, it.key: key, it.depth: depth})
                    with self._across() as lane:
                        total = products[at, lane]
                        code.store(total, op("fma", k, self._queries[depth, lane], total))

            code.repeat(length, add)

    def _weigh(self, keys: Expr) -> None:
        """Turn the scores into weights, and bring the totals up to date."""
        code = self._code
        totals, peaks = (code.array((self._width,), FLOAT32, x) for x in ("total", "peak"))
        with self._across() as lane:
            code.store(totals[lane], 0)
            code.store(peaks[lane], self._peaks[lane])
        with code.loop(keys) as key, self._across() as lane:
            score = self._scores[key, lane]
            code.store(score, code.weight(score - peaks[lane]))
            code.store(totals[lane], totals[lane] + score)
        with self._across() as lane:
            total = self._totals[lane]
            code.store(total, op("fma", total, self._scales[lane], totals[lane]))

    def _add_values(self, start: Expr, keys: Expr, *, masked: bool) -> None:
        code, features = self._code, self._it.feature.extent
        whole, rest = divmod(features, self._step)
        with code.loop(whole) as turn:
            self._add_features(start, keys, turn * self._step, self._step, masked)
        if rest:
            with code.scope():
                self._add_features(start, keys, const(features - rest), rest, masked)

    def _add_features(self, start: Expr, keys: Expr, first: Expr, count: int, masked: bool) -> None:
        code, it = self._code, self._it
        sums = code.array((count, self._width), FLOAT32, "sum")
        with code.unrolled(count) as n, self._across() as lane:
            code.store(sums[n, lane], 0)

        def add(key: Expr) -> None:
            with code.unrolled(count) as n, self._across() as lane:
                v = substitute(it.v, {**self._row, it.key: start + key, it.feature: first + n})
                total = op("fma", v, self._scores[key, lane], sums[n, lane])
                counts = self._counts(start + key, lane) if masked else TRUE
                code.store(sums[n, lane], op("select", counts, total, sums[n, lane]))

        code.repeat(keys, add)
        with code.unrolled(count) as n, self._across() as lane:
            total = self._sums[first + n, lane]
            code.store(total, op("fma", total, self._scales[lane], sums[n, lane]))


def _stored_parts(score: Expr, product: Var, axes: set[Var]) -> list[Expr]:
    """The largest parts of a score, apart from the product, that read memory along both axes."""
    if not any(axes <= x.vars for x in loads(score)):
        return []
    if product not in score.vars and score.dtype in (FLOAT32, BOOL):
        return [score]
    if not isinstance(score, Op) or score.name == "guard":
        return []
    return list(dict.fromkeys(x for y in score.args for x in _stored_parts(y, product, axes)))
