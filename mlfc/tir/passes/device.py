"""The passes that make a function ready to be launched on a GPU."""

from dataclasses import dataclass, replace

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX, UINT8
from mlfc.tir.expr import ZERO, Buffer, Expr, address, const, terms_of
from mlfc.tir.indexing import round_up
from mlfc.tir.lowering.threads import SHARED_ALIGNMENT, distribute
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.narrow_sizes import knowing_clamps
from mlfc.tir.passes.plan_scratch import spilled_bytes
from mlfc.tir.passes.simplify import Simplify, map_children_knowing
from mlfc.tir.scheduling.nests import ScheduleError
from mlfc.tir.stmt import (
    Allocate,
    For,
    Function,
    LoopKind,
    Return,
    Stmt,
    children,
    expressions,
    map_children,
    statements,
)
from mlfc.tir.visit import walk

_MAX_BLOCKS = 2**31 - 1
_MAX_PRIVATE_BYTES = 1024
"""Room for a register tile. Anything larger goes in the workspace, where it is accounted for."""


class LaunchOnOneThread(FunctionPass):
    """Gives a launch of one thread to each function whose schedule said nothing of threads."""

    def run(self, function: Function) -> Function:
        if function.launch:
            return function
        checks = any(isinstance(stmt, Return) for stmt in statements(function.body))
        return Simplify().run(distribute(function, 1, checks=checks))


class PlanDeviceScratch(FunctionPass):
    """Gives each block of the launch its own stretch of the scratch parameter, and each thread."""

    def run(self, function: Function) -> Function:
        assert function.launch
        # No barrier parts one of a block's buffers from the next, so they may not overlap.
        starts, common = {}, 0
        for x in statements(function.body):
            if isinstance(x, Allocate) and x.in_scratch:
                starts[x.buffer] = common
                common += round_up(max(x.buffer.nbytes, 1), SHARED_ALIGNMENT)
        each = _peak(function.body)
        if not (stretch := common + each * function.launch.block):
            return function
        scratch = Buffer("scratch", (stretch * function.launch.grid,), UINT8)

        def place(stmt: Stmt, block: Expr, own: Expr) -> Stmt:
            match stmt:
                case For(var, kind=LoopKind.BLOCK):
                    block = var * stretch
                case For(var, kind=LoopKind.THREAD):
                    own += var * each
                case Allocate(buffer, body, in_scratch=True):
                    stmt = Allocate(buffer, body, address(scratch, block + starts[buffer]))
                case Allocate() if size := _own_bytes(stmt):
                    stmt = replace(stmt, pointer=address(scratch, block + own))
                    own += size
            return map_children(stmt, lambda child: place(child, block, own))

        body = place(function.body, ZERO, const(common))
        return replace(function, params=(*function.params, scratch), body=body, scratch=scratch)


def _own_bytes(stmt: Stmt) -> int:
    return spilled_bytes(stmt, _MAX_PRIVATE_BYTES, SHARED_ALIGNMENT)


def _peak(stmt: Stmt) -> int:
    return _own_bytes(stmt) + max(map(_peak, children(stmt)), default=0)


class NarrowIndices(FunctionPass):
    """Gives a function 32-bit indices, if they all provably fit.

    A GPU takes several instructions over 64-bit arithmetic, so it is kept for where needed.
    """

    def run(self, function: Function) -> Function:
        fits = True

        def visit(stmt: Stmt, known: Analyzer) -> Stmt:
            nonlocal fits
            indices = (x for x in walk(*expressions(stmt)) if x.dtype == INDEX)
            fits = fits and all(_reach(index, known) < 2**31 for index in indices)
            return map_children_knowing(stmt, known, visit) if fits else stmt

        visit(function.body, knowing_clamps(function))
        return replace(function, index_bits=32) if fits else function


def _reach(index: Expr, known: Analyzer) -> float:
    """A bound on the size of every partial sum, in whatever order the terms are added."""
    terms, constant = terms_of(index)
    return abs(constant) + sum(max(map(abs, known.bounds(x))) * abs(n) for x, n in terms)


@dataclass(frozen=True)
class VerifyLaunch(FunctionPass):
    """Refuses a kernel that the device could not launch."""

    max_threads: int
    shared_bytes: int

    def run(self, function: Function) -> Function:
        launch = function.launch
        assert launch
        for needed, limit, what in (
            (launch.block, self.max_threads, "threads in a block"),
            (launch.shared_bytes, self.shared_bytes, "bytes of shared memory"),
            (launch.grid, _MAX_BLOCKS, "blocks"),
        ):
            if needed > limit:
                raise ScheduleError(
                    f"{function.name} needs {needed:,} {what}, and the target allows {limit:,}"
                )
        return function
