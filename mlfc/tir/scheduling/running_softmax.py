"""What the forms of attention without tensor cores share: loops, weights, and a row's end."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from mlfc.tir.analysis.attention import Attention
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import FALSE, ONE, ZERO, Const, Expr, Op, Operand, Var, as_expr, const, op
from mlfc.tir.indexing import ceil_div, coefficient, offset_of
from mlfc.tir.instructions.approximations import exp_within_range
from mlfc.tir.scheduling.thread_code import ThreadWriter
from mlfc.tir.stage import Axis
from mlfc.tir.stmt import For, LoopKind, prefetch
from mlfc.tir.visit import conjunction, conjuncts, loads, replace_node, substitute, walk

Place = Mapping[Var, Expr]
"""A value for some of an attention's axes and variables."""

LOWEST = const(FLOAT32.finite_limits[0], FLOAT32)
"""Where a running peak starts. From -inf, a score of -inf would give NaN."""
NO_SCORE = const(-math.inf, FLOAT32)
NOUGHT = const(0, FLOAT32)

_CACHE_LINE = 64


class KeyTiling(NamedTuple):
    """How a CPU walks the keys."""

    lanes: int
    """Of a vector. 1 where code is scalar."""
    vectors: int
    """Of queries, in a tile of registers."""
    step: int
    """The keys, or the features, in that tile."""
    block: int
    """The keys between two updates of the peak. A multiple of `step` and of `lanes`."""
    threads: int
    terms: int = 1
    """Those that an iteration adds to the sums of a tile of queries."""


class SoftmaxWriter(ThreadWriter):
    """Writes the loops of one attention."""

    def __init__(self, attention: Attention, tiling: KeyTiling) -> None:
        super().__init__()
        self.attention, self.tiling = attention, tiling
        self.score = _without_division(attention.score, attention.product)
        self.wanted = conjunction([x for x in conjuncts(attention.domain) if not x.vars])

    @contextmanager
    def tasks(self, sizes: Sequence[Expr]) -> Iterator[list[Expr]]:
        """A loop for the threads over all the points within `sizes`."""
        kind, task = LoopKind.PARALLEL if self.tiling.threads > 1 else LoopKind.SERIAL, Var("task")
        with self._block(lambda body: For(task, ZERO, math.prod(sizes, start=ONE), body, kind)):
            yield self.digits(task, sizes)

    def digits(self, number: Expr, sizes: Sequence[Expr]) -> list[Expr]:
        """The point within `sizes` that has this number in row-major order."""
        found: list[Expr] = []
        for size in reversed(sizes[1:]):
            found.insert(0, self.let(number % size, "at"))
            number = self.let(number // size, "rest")
        return [number, *found][: len(sizes)]

    def vector(self, lanes: int) -> AbstractContextManager[Var]:
        return self.bound(lanes, LoopKind.VECTORIZED)

    @contextmanager
    def vectors(self, count: int, lanes: int) -> Iterator[Expr]:
        """Unrolled over `count` vectors, so that arrays which this indexes stay in registers."""
        with self.unrolled(count) as turn, self.vector(lanes) as lane:
            yield turn * lanes + lane

    @contextmanager
    def along(self, axis: Axis) -> Iterator[Expr]:
        """Over all of an axis, in the longest vectors that divide it."""
        lanes = math.gcd(axis.extent, self.tiling.lanes)
        with self.loop(axis.extent // lanes) as turn, self.vector(lanes) as lane:
            yield turn * lanes + lane

    @contextmanager
    def blocks(self, first: Expr, stop: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The start and the length of each block of the keys from `first` to `stop`."""
        block = self.tiling.block
        with self.loop(steps(op("max", stop - first, 0), block)) as turn:
            start = self.let(first + turn * block, "start")
            yield start, self.let(op("min", stop - start, block), "keys")

    def repeat(self, count: Operand, body: Callable[[Expr], None]) -> None:
        """A loop of `body` over the terms of a sum, which takes the tiling's `terms` at a time."""
        count, terms = as_expr(count), self.tiling.terms
        with self.loop(count // terms) as turn:
            for n in range(terms):
                body(turn * terms + n)
        if count % terms is not ZERO:
            with self.loop(count, start=count // terms * terms) as term:
                body(term)

    def weight(self, gap: Expr) -> Expr:
        """The exponential of what is NaN or not positive. Below the normal floats it is zero."""
        if self.tiling.lanes == 1:
            return op("exp", gap)
        return exp_within_range(op("max", gap, -88))

    def fetch(
        self, operand: Expr, along: Axis, place: Place, part: Expr = ZERO, parts: int = 1
    ) -> None:
        """Ask for one row's elements if they lie side by side, or for one of several `parts`."""
        load = loads(operand)[-1]
        if self.tiling.lanes > 1 and is_dense(operand, along):
            start = substitute(offset_of(load), {**place, along: ZERO})
            length = ceil_div(along.extent, parts)
            for at in range(0, length, _CACHE_LINE // load.dtype.bytes):
                self.add(prefetch(load.buffer, start + part * length + at))

    def end_row(self, row: Place, peak: Expr, total: Expr, sums: Callable[[Expr], Expr]) -> None:
        """Write a row's results, from the sums of its weights and of its weighted values.

        `sums` gives the memory that holds the latter for a feature.
        """
        it = self.attention
        first, stop = (self.let(substitute(x, row), "key") for x in it.key_range())
        is_regular = self.let(total > 0, "regular")
        state = {**row, it.peak: peak, it.total: op("select", is_regular, total, math.nan)}
        dropped = substitute(it.dropped, state)
        if dropped is not FALSE:
            dropped = self.let(dropped, "dropped")
            with self.when(dropped & op("ne", total, total)):
                # Weights of NaN have spoilt the sums, which only values may do here.
                with self.along(it.feature) as feature:
                    self.store(sums(feature), 0)
                with (
                    self.loop(op("max", stop, first), start=first) as key,
                    self.along(it.feature) as feature,
                ):
                    value = substitute(it.v, {**row, it.key: key, it.feature: feature})
                    self.store(sums(feature), sums(feature) + value * 0)
        factor = op("select", is_regular, substitute(it.factor, state), math.nan)
        factor = self.let(op("select", dropped | (stop <= first), 0, factor), "factor")
        with self.along(it.feature) as feature:
            place = {**row, it.feature: feature, it.mean: sums(feature) * factor}
            self.store(substitute(it.output, place), substitute(it.epilogue, place))


def steps(count: Operand, step: int) -> Expr:
    """How many steps cover `count`."""
    return (as_expr(count) + step - 1) // step


def higher(peak: Expr, score: Expr) -> Expr:
    """One instruction, which passes over a NaN. That reaches the total by its weight."""
    return op("select", score > peak, score, peak)


def is_dense(operand: Expr, along: Axis) -> bool:
    """Whether an operand's elements along the axis lie side by side."""
    return coefficient(offset_of(loads(operand)[-1]), along) == 1


def _without_division(score: Expr, product: Var) -> Expr:
    for node in reversed(list(walk(score))):
        match node:
            case Op("div", (x, Const(divisor))) if product in x.vars and 1e-9 < abs(divisor) < 1e9:
                score = replace_node(score, node, x * (1 / divisor))
    return score
