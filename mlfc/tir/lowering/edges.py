"""Tiles along an axis whose size a run decides: those inside it, and those at its edges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from mlfc.tir.analysis.skipping import holds_in
from mlfc.tir.dtype import INT64
from mlfc.tir.expr import FALSE, ONE, ZERO, Expr, Op, Var, cast, const, op
from mlfc.tir.indexing import coefficient
from mlfc.tir.lowering.place import Body, Place
from mlfc.tir.scheduling.nests import Loop, Nest
from mlfc.tir.stmt import (
    Let,
    LoopKind,
    Stmt,
    branch,
    seq,
)
from mlfc.tir.visit import conjunction, substitute


def edge_tests(nest: Nest, loops: Sequence[Loop], place: Place) -> dict[Expr, Expr] | None:
    """The conditions on the tested axis, each with the test that it holds in all of the tile.

    None while a serial loop that is still to come changes one of them.
    """
    own = [x for x in place.conditions if nest.tested in x.vars]
    if any(x.kind is LoopKind.SERIAL and x.axis in y.vars for x in loops for y in own):
        return None
    early = (x for x in own if x in place.hoistable or not x.buffers)
    tests = {x: place.analyzer.simplify(holds_in(x, place.spans)) for x in early}
    return {x: test for x, test in tests.items() if test is not FALSE}


def unswitched(nest: Nest, edges: Mapping[Expr, Expr], place: Place, body: Body) -> Stmt:
    """The body without those conditions where they hold throughout, and with them at an edge."""
    axis = nest.tested
    assert axis is not None
    inside = replace(place, conditions=tuple(x for x in place.conditions if x not in edges))
    # What ends the tile is worked out once, and not in each step of the sum.
    start, count, limits = place.spans[axis].start, Var("count"), dict[Expr, Expr]()
    still: dict[Var, Expr] = {x: y.start for x, y in place.spans.items() if y.extent is ONE}
    for condition in (x for x in edges if x.vars <= {axis, *still}):
        if (limit := upper_limit(substitute(condition, still), axis)) is not None:
            limits[condition] = limit - start
    conditions = [x for x in place.conditions if x not in limits]
    conditions += [axis - start < count] * bool(limits)
    hints = tuple(x for x in place.hints if x not in limits)
    edge = body(replace(place, conditions=tuple(conditions), hints=hints, tested=axis))
    if limits:
        edge = Let(count, least(limits.values()), edge)
    return branch(conjunction([*edges.values()]), body(inside), edge)


def upper_limit(condition: Expr, var: Var) -> Expr | None:
    """If the condition holds for just the values of `var` below some limit, that."""
    match condition:
        case Op("le", (zero, index)) if (
            zero is ZERO and (slope := coefficient(index, var) or 0) < 0
        ):
            return (index - var * slope) // -slope + 1
    return None


def least(values: Iterable[Expr]) -> Expr:
    """The minimum of the indices."""
    return reduce(partial(op, "min"), values)


def unrolled_until(var: Var, length: int, count: Expr, body: Stmt) -> Stmt:
    """An unrolled loop that ends after `count` turns.

    Each lies in the branch of the last, and so shares its loads, and one jump skips all the rest.
    """
    # An analyzer would move a comparison of indices to zero, at an instruction more for each.
    turns, rest = Var("turns", INT64), seq()
    for turn in reversed(range(length)):
        rest = branch(turns > turn, seq(Let(var, const(turn), body), rest))
    return Let(turns, cast(count, INT64), rest)
