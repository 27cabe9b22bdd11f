"""A stage that is given as statements, for work that is no map or reduction: a sort, a scan."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import DType
from mlfc.tir.expr import Buffer, Expr, Load, Operand, Var, as_expr
from mlfc.tir.stage import Stage
from mlfc.tir.stmt import (
    Allocate,
    For,
    If,
    Let,
    LoopKind,
    Stmt,
    Store,
    expressions,
    map_children,
    map_exprs,
    seq,
    statements,
    written,
)
from mlfc.tir.visit import loads, rewrite_loads


@dataclass(frozen=True, eq=False)
class Procedure(Stage):
    """It has no axes and no values, so passes change only how it reads its inputs."""

    body: Stmt

    @cached_property
    def exprs(self) -> tuple[Expr, ...]:
        return tuple(expr for stmt in statements(self.body) for expr in expressions(stmt))

    @cached_property
    def loads(self) -> list[Load]:
        own = written(self.body)
        return [load for load in loads(*self.exprs) if load.buffer not in own]

    def map_exprs(self, function: Callable[[Expr], Expr]) -> Self:
        return replace(self, body=map_exprs(self.body, function))

    def with_outputs(self, outputs: Sequence[Buffer]) -> Self:
        body = _retarget(self.body, dict(zip(self.outputs, outputs, strict=True)))
        return replace(self, outputs=tuple(outputs), body=body)


def _retarget(body: Stmt, buffers: Mapping[Buffer, Buffer]) -> Stmt:
    def stores(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store):
            return replace(stmt, buffer=buffers.get(stmt.buffer, stmt.buffer))
        return map_children(stmt, stores)

    def read(load: Load) -> Expr:
        return buffers.get(load.buffer, load.buffer)[load.indices]

    return map_exprs(stores(body), lambda expr: rewrite_loads(expr, read))


class Writer:
    """Writes statements in the order in which Python meets them.

    An expression that holds a load means the memory as it is when a statement uses it. `let` keeps
    a value for the rest of the block.
    """

    def __init__(self) -> None:
        # Each entry puts a statement before, or around, all that follows it in its block.
        self._entries: list[Callable[[Stmt], Stmt]] = []

    def finish(self) -> Stmt:
        body = seq()
        for entry in reversed(self._entries):
            body = entry(body)
        return body

    def _add(self, stmt: Stmt) -> None:
        self._entries.append(lambda rest: seq(stmt, rest))

    @contextmanager
    def _block(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        outer, self._entries = self._entries, []
        yield
        body, self._entries = self.finish(), outer
        self._add(wrap(body))

    def store(self, element: Expr, value: Operand) -> None:
        assert isinstance(element, Load)
        self._add(Store(element.buffer, element.indices, as_expr(value, element.dtype)))

    def let(self, value: Expr, name: str = "value") -> Var:
        var = Var(name, value.dtype)
        self._entries.append(lambda rest: Let(var, value, rest))
        return var

    def array(self, shape: Sequence[int], dtype: DType, name: str = "local") -> Buffer:
        """Memory that lasts for the rest of the block. It starts with no value."""
        greatest = (int(Analyzer().bounds(as_expr(size)).high) for size in shape)
        buffer = Buffer(name, tuple(greatest), dtype)
        self._entries.append(lambda rest: Allocate(buffer, rest))
        return buffer

    def variable(self, value: Expr, name: str = "state") -> Load:
        element = self.array((), value.dtype, name)[()]
        self.store(element, value)
        return element

    @contextmanager
    def loop(
        self, stop: Operand, *, start: Operand = 0, kind: LoopKind = LoopKind.SERIAL
    ) -> Iterator[Var]:
        """The bounds are evaluated once. Any `kind` but serial claims independent iterations."""
        var = Var("i")
        with self._block(lambda body: For(var, as_expr(start), as_expr(stop), body, kind)):
            yield var

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self._block(lambda body: If(condition, body)):
            yield
