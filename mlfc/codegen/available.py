"""Remembers which expressions a printer has already computed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from mlfc.tir.expr import Address, Buffer, Call, Expr
from mlfc.tir.stmt import Stmt, escaping_buffers, expressions, statements, written

_Value = TypeVar("_Value")


class Available(Generic[_Value]):
    """A value is forgotten when its block ends, or when a buffer that it read is written."""

    def __init__(self) -> None:
        self._values: dict[Expr, _Value] = {}
        self._readers: dict[Buffer, list[Expr]] = defaultdict(list)
        self._blocks: list[list[Expr]] = [[]]

    def get(self, expr: Expr) -> _Value | None:
        return self._values.get(expr)

    def add(self, expr: Expr, value: _Value) -> None:
        nodes = expr, *expr.args
        if Call in map(type, nodes) and any(type(x) is Call and escaping_buffers(x) for x in nodes):
            return
        self._values[expr] = value
        self._blocks[-1].append(expr)
        for buffer in expr.offset.buffers if isinstance(expr, Address) else expr.buffers:
            self._readers[buffer].append(expr)

    def overwrite(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            for expr in self._readers.pop(buffer, ()):
                self._values.pop(expr, None)

    @contextmanager
    def block(self) -> Iterator[None]:
        self._blocks.append([])
        yield
        for expr in self._blocks.pop():
            self._values.pop(expr, None)


def mentioned(stmt: Stmt) -> set[Expr | Buffer]:
    """Every variable and buffer that appears in a statement."""
    found: set[Expr | Buffer] = set(written(stmt))
    for inner in statements(stmt):
        for expr in expressions(inner):
            found |= expr.vars | expr.buffers
    return found
