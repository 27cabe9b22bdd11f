"""Moves the buffers that are too large for the stack into one scratch parameter."""

from dataclasses import dataclass, replace

from mlfc.tir.dtype import UINT8
from mlfc.tir.expr import ZERO, Buffer, Expr, address
from mlfc.tir.indexing import round_up
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import SLOT, Allocate, For, Function, LoopKind, Stmt, children, map_children


@dataclass(frozen=True)
class PlanScratch(FunctionPass):
    """Places each large allocation in a scratch buffer, which becomes the last parameter.

    Each thread has its own copy of what is allocated in a parallel loop.

    A parallel loop inside another becomes serial.
    """

    threads: int
    alignment: int
    stack_limit: int
    """The size in bytes of the largest buffer that stays on the stack."""

    def run(self, function: Function) -> Function:
        size = self._peak(function.body, in_parallel=False)
        scratch = Buffer("scratch", (size,), UINT8)
        body = self._place(function.body, scratch, ZERO, in_parallel=False)
        if not size:
            return replace(function, body=body)
        return Function(function.name, (*function.params, scratch), body, scratch)

    def _own_bytes(self, stmt: Stmt) -> int:
        return spilled_bytes(stmt, self.stack_limit, self.alignment)

    def _peak(self, stmt: Stmt, *, in_parallel: bool) -> int:
        forks = _is_parallel(stmt) and not in_parallel
        peaks = (self._peak(child, in_parallel=in_parallel or forks) for child in children(stmt))
        return self._own_bytes(stmt) + max(peaks, default=0) * (self.threads if forks else 1)

    def _place(self, stmt: Stmt, scratch: Buffer, offset: Expr, *, in_parallel: bool) -> Stmt:
        size = self._own_bytes(stmt)
        if isinstance(stmt, Allocate) and size:
            stmt, offset = replace(stmt, pointer=address(scratch, offset)), offset + size
        elif isinstance(stmt, For) and _is_parallel(stmt):
            if in_parallel or self.threads == 1:
                stmt = replace(stmt, kind=LoopKind.SERIAL)
            else:
                offset += SLOT * self._peak(stmt.body, in_parallel=True)
                in_parallel = True
        return map_children(
            stmt, lambda x: self._place(x, scratch, offset, in_parallel=in_parallel)
        )


def spilled_bytes(stmt: Stmt, limit: int, alignment: int) -> int:
    """The scratch memory that the statement itself takes, if it allocates more than `limit`."""
    match stmt:
        case Allocate(buffer, pointer=None, shared=False) if buffer.nbytes > limit:
            return round_up(buffer.nbytes, alignment)
    return 0


def _is_parallel(stmt: Stmt) -> bool:
    return isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL
