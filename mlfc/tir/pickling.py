"""Carries kernels and functions to another process, where their expressions are interned anew."""

import io
import pickle
from dataclasses import fields
from functools import partial
from typing import Any

from mlfc.tir import expr, stmt
from mlfc.tir.expr import Address, Buffer, Call, Const, Expr, Load, Op, String, Sum, Var
from mlfc.tir.stage import Stage

_GLOBALS: dict[Var | Buffer, str] = {stmt.SLOT: "SLOT", stmt.STATUS: "STATUS"}
"""What is known by its identity."""


def dumps(value: object) -> bytes:
    """Pickle anything that holds expressions."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def loads(data: bytes | memoryview) -> Any:
    """What `dumps` was given, with variables and buffers of its own."""
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def reducer_override(self, node: Any) -> Any:
        match node:
            case Op() | Call():
                return expr.intern, (type(node), node.name, node.args, node.dtype)
            case Sum(terms, constant):
                return expr.intern, (Sum, terms, constant)
            case Const(value):
                return expr.const, (value, node.dtype)
            case Load(buffer, indices):
                return expr.intern, (Load, buffer, indices, node.mask)
            case Var() | Buffer() if node in _GLOBALS:
                return _global, (_GLOBALS[node],)
            case Var():
                state = {k: v for k, v in vars(node).items() if k not in ("rank", "vars")}
                return _variable, (type(node), node.rank[1:]), state
            case Address(buffer, offset):
                return expr.address, (buffer, offset)
            case String(text):
                return expr.string, (text,)
            case Expr():
                raise TypeError(f"cannot pickle a {type(node).__name__}")
            case Stage():
                # This leaves out what the stage has cached.
                state = {x.name: getattr(node, x.name) for x in fields(node)}
                return partial(type(node), **state), ()
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return partial(_variable, now=Var("now").rank) if found is _variable else found


def _global(name: str) -> Any:
    return getattr(stmt, name)


def _variable(kind: type[Var], age: tuple[int, ...], now: tuple[int, ...]) -> Var:
    """A sum orders its variables by age, so these keep their order, and follow all that exist."""
    variable = kind.__new__(kind)
    variable.rank, variable.vars = (*now, *age), frozenset({variable})
    return variable
