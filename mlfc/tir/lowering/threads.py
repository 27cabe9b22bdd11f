"""Turns loops that are bound to blocks and threads into the code that each thread of a GPU runs.

Before, a function reads as a sequential program. Within a block, a loop bound to threads is shared
out among them, and any other store is made by the first thread. After, the function is one loop
over blocks around one loop over threads, with a barrier wherever threads pass values.
"""

from dataclasses import replace
from typing import NamedTuple

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import ZERO, Buffer, Const, Expr, Var, const
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.scheduling.nests import ScheduleError
from mlfc.tir.stmt import (
    BOUND,
    STATUS,
    Allocate,
    Barrier,
    For,
    Function,
    LaunchShape,
    Let,
    LoopKind,
    Return,
    Stmt,
    Store,
    While,
    all_expressions,
    branch,
    children,
    expressions,
    map_children,
    map_elements,
    seq,
    statements,
    written,
)
from mlfc.tir.visit import loads

SHARED_ALIGNMENT = 16
_MAX_UNROLLED_TURNS = 8


def can_fail(function: Function) -> bool:
    """Whether a GPU's function may report a failed check, by writing `STATUS`."""
    return STATUS in written(function.body)


def distribute(function: Function, threads: int, *, checks: bool) -> Function:
    """The function as one launch of blocks of `threads`. If it `checks`, it may set `STATUS`."""
    body = _reporting(function.body) if checks else function.body
    block, thread = Var("block"), Var("thread")
    grid = _count_blocks(body, threads)
    body = _ThreadBlock(block, thread, threads).stmt(body, _Accesses(), Analyzer())[0]
    shared = sum(
        round_up(max(x.buffer.nbytes, 1), SHARED_ALIGNMENT)
        for x in statements(body)
        if isinstance(x, Allocate) and x.shared and not x.in_scratch
    )
    body = For(thread, ZERO, const(threads), body, LoopKind.THREAD)
    body = For(block, ZERO, const(grid), body, LoopKind.BLOCK)
    return replace(function, body=body, launch=LaunchShape(grid, threads, shared))


def _reporting(stmt: Stmt) -> Stmt:
    if isinstance(stmt, Return):
        return Store(STATUS, (ZERO,), stmt.status)
    return map_children(stmt, _reporting)


def _loops(stmt: Stmt, *kinds: LoopKind) -> list[For]:
    return [x for x in statements(stmt) if isinstance(x, For) and x.kind in kinds]


def _count_blocks(body: Stmt, threads: int) -> int:
    """Blocks cannot wait for one another, so the loop over them must hold all of the work."""
    loops = _loops(body, LoopKind.BLOCK, LoopKind.GRID)
    if not loops:
        return 1
    while body is not loops[0] and not isinstance(body, For | Allocate):
        busy = [child for child in children(body) if written(child)]
        if len(busy) != 1:
            break
        body = busy[0]
    if len(loops) > 1 or body is not loops[0] or not isinstance(loops[0].stop, Const):
        raise ScheduleError("one loop may be bound to blocks, and every stage must lie inside it")
    count: int = loops[0].stop.value
    return max(1, count if loops[0].kind is LoopKind.BLOCK else ceil_div(count, threads))


class _Accesses(NamedTuple):
    """What threads have read and written since they last met."""

    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()
    by_many: bool = False
    """Whether any was made by another thread than the first, which needs no barrier for itself."""

    def union(self, other: "_Accesses") -> "_Accesses":
        by_many = self.by_many or other.by_many
        return _Accesses(self.reads | other.reads, self.writes | other.writes, by_many)

    def clashes(self, later: "_Accesses") -> bool:
        overlap = later.writes & (self.reads | self.writes) or later.reads & self.writes
        return bool(overlap) and (self.by_many or later.by_many)


class _ThreadBlock:
    def __init__(self, block: Var, thread: Var, threads: int) -> None:
        self._block, self._thread, self._threads = block, thread, threads
        self._private: set[Buffer] = set()

    def stmt(self, stmt: Stmt, pending: _Accesses, known: Analyzer) -> tuple[Stmt, _Accesses]:
        """For a statement that all of a block's threads reach together."""
        bound = _loops(stmt, *BOUND)
        if not bound or (stmt is bound[0] and bound[0].kind is not LoopKind.BLOCK):
            return self._step(stmt, bound, pending, known)
        # Every thread evaluates what leads to a bound loop, and all must see the same memory.
        read = frozenset(y for x in expressions(stmt) for y in x.buffers)
        tested = _Accesses(read, by_many=bool(read))
        if pending.clashes(tested):
            stmt, pending = self.stmt(stmt, _Accesses(), known)
            return seq(Barrier(), stmt), pending
        pending = pending.union(tested)
        match stmt:
            case While(condition, body):
                return While(condition, seq(self.stmt(body, pending, known)[0], Barrier())), pending
            case For(var, _, stop, body, LoopKind.BLOCK):
                body, pending = self.stmt(body, pending, known.within(var, 0, stop))
                return branch(self._block < stop, Let(var, self._block, body)), pending
            case For(var, start, stop, body):
                # An iteration follows either what came before the loop, or the one before it.
                known = known.within(var, start, stop)
                # More barriers early in the body can mean fewer late in it, so this must settle.
                while True:
                    shared_out, after = self.stmt(body, pending, known)
                    assumed, pending = pending, pending.union(after)
                    if pending == assumed or known.bounds(stop - start).high <= 1:
                        return replace(stmt, body=shared_out), pending
            case Allocate(buffer, body) if self._is_private(buffer, body):
                own = replace(buffer, shape=(1, *buffer.shape[1:]))
                self._private.add(own)
                body, pending = self.stmt(_own_row(body, buffer, own), pending, known)
                return Allocate(own, body), pending
            case Allocate():
                stmt = replace(stmt, shared=True)
            case Let(var, value):
                known = known.within(var, value, value + 1) if var.dtype.kind == "index" else known

        in_turn = len(children(stmt)) == 1 or not expressions(stmt)
        before = pending

        def child(inner: Stmt) -> Stmt:
            nonlocal pending
            inner, after = self.stmt(inner, pending if in_turn else before, known)
            pending = after if in_turn else pending.union(after)
            return inner

        result = map_children(stmt, child)
        return result, pending

    def _step(
        self, stmt: Stmt, bound: list[For], pending: _Accesses, known: Analyzer
    ) -> tuple[Stmt, _Accesses]:
        """Work in which no thread needs another's results."""
        if len(bound) > 1:
            raise ScheduleError("a loop that is bound to threads holds another bound loop")
        read = (y for expr in all_expressions(stmt) for y in expr.buffers)
        own = _Accesses(frozenset(read) - self._private, frozenset(written(stmt)) - self._private)
        own = own._replace(by_many=bool(bound))
        work = self._share_out(bound[0], known) if bound else branch(self._thread < 1, stmt)
        if pending.clashes(own):
            return seq(Barrier(), work), own
        return work, pending.union(own)

    def _share_out(self, loop: For, known: Analyzer) -> Stmt:
        def iteration(number: Expr) -> Stmt:
            index = loop.start + number
            return branch(index < loop.stop, Let(loop.var, index, loop.body))

        if loop.kind is LoopKind.GRID:
            return iteration(self._block * self._threads + self._thread)
        turns = ceil_div(int(known.bounds(loop.stop - loop.start).high), self._threads)
        turn = Var("turn")
        kind = LoopKind.UNROLLED if turns <= _MAX_UNROLLED_TURNS else LoopKind.SERIAL
        return For(turn, ZERO, const(turns), iteration(turn * self._threads + self._thread), kind)

    def _is_private(self, buffer: Buffer, body: Stmt) -> bool:
        """Whether each thread touches only the row that has its number, and so can hold it."""

        def keeps_to(stmt: Stmt, row: Expr | None) -> bool:
            if isinstance(stmt, For) and stmt.kind is LoopKind.THREAD and stmt.start is ZERO:
                row = stmt.var
            used = [x.indices for x in loads(*expressions(stmt)) if x.buffer is buffer]
            if isinstance(stmt, Store) and stmt.buffer is buffer:
                used.append(stmt.indices)
            return all(x[0] is row for x in used) and all(keeps_to(x, row) for x in children(stmt))

        return buffer.shape[:1] == (self._threads,) and keeps_to(body, None)


def _own_row(stmt: Stmt, buffer: Buffer, own: Buffer) -> Stmt:
    return map_elements(stmt, lambda x: own[(ZERO, *x.indices[1:])] if x.buffer is buffer else x)
