"""Makes a kernel fail, and not go wrong, on a driver that cuts its loops short."""

import math
from dataclasses import replace

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, INT32
from mlfc.tir.expr import ZERO, Expr, Op, cast, op
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.simplify import map_children_knowing
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import (
    BOUND,
    STATUS,
    For,
    Function,
    Stmt,
    While,
    all_expressions,
    expressions,
    seq,
)
from mlfc.tir.visit import walk

LOOPS_CUT = (
    "the Vulkan driver ended a loop early, as older releases of lavapipe do after 65,535 turns; "
    "update it, or use another device"
)
_SAFE_TURNS = 30_000
"""A thread has 65,535 for all its loops, some of which routines take."""


class CheckLoops(FunctionPass):
    """Ends each kernel that may run long with a short loop, and checks that it took every turn.

    Once such a driver has ended one of a thread's loops, it ends every later one.
    """

    def run(self, function: Function) -> Function:
        if _turns(function.body, Analyzer()) <= _SAFE_TURNS:
            return function
        return replace(function, body=seq(function.body, _check()))


def checks_loops(function: Function) -> bool:
    """Whether `CheckLoops` has added to it. Nothing else reads the status word."""
    return bool(function.launch) and any(
        STATUS in x.buffers for x in all_expressions(function.body)
    )


def _turns(stmt: Stmt, known: Analyzer) -> float:
    if isinstance(stmt, While) or any(map(_is_looping_routine, walk(*expressions(stmt)))):
        return math.inf
    inside = []

    def count(child: Stmt, known: Analyzer) -> Stmt:
        inside.append(_turns(child, known))
        return child

    map_children_knowing(stmt, known, count)
    if not isinstance(stmt, For) or stmt.kind in BOUND:
        return sum(inside)
    return max(known.bounds(stmt.stop - stmt.start).high, 1) * (1 + sum(inside))


def _is_looping_routine(node: Expr) -> bool:
    if not isinstance(node, Op) or node.dtype == INDEX:
        return False
    is_remainder = node.name in ("rem", "mod")
    if node.dtype.bits == 64:
        return is_remainder or node.name in ("div", "floordiv", "erf")
    return is_remainder and node.dtype.is_float


def _check() -> Stmt:
    code = Writer()
    # No compiler can tell this length, and so unroll the loop.
    length, taken = code.let((STATUS[ZERO] & 1) + 2), code.array([1], INT32)[0]
    code.store(taken, 0)
    with code.loop(cast(length, INDEX)):
        code.store(taken, taken + 1)
    with code.when(op("ne", taken, length)):
        code.store(STATUS[ZERO], 1)
    return code.finish()
