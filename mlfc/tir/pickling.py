"""Carries a kernel to another process, where its expressions must be interned anew."""

import io
import pickle
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

from mlfc.tir import expr
from mlfc.tir.expr import Address, Call, Const, Expr, Load, Op, String, Sum, Var
from mlfc.tir.stage import Kernel, Stage


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.variables: list[Var] = []

    def reducer_override(self, node: Any) -> Any:
        match node:
            case Var():
                self.variables.append(node)
                state = {k: v for k, v in vars(node).items() if k not in ("rank", "vars")}
                return _variable, (type(node), node.name), state
            case Const(value):
                return expr.const, (value, node.dtype)
            case Sum(terms, constant):
                return expr.linear, (terms, constant)
            case Op(name, args):
                return partial(expr.op, dtype=node.dtype), (name, *args)
            case Load(buffer, indices):
                return expr.load, (buffer, indices, node.mask)
            case Address(buffer, offset):
                return expr.address, (buffer, offset)
            case Call(name, args):
                return expr.call, (name, node.dtype, *args)
            case String(text):
                return expr.string, (text,)
            case Expr():
                raise TypeError(f"cannot pickle a {type(node).__name__}")
            case Stage():
                # This leaves out what the stage has cached.
                return partial(
                    type(node), **{x.name: getattr(node, x.name) for x in fields(node)}
                ), ()
        return NotImplemented


def _variable(kind: type[Var], name: str) -> Var:
    variable = kind.__new__(kind)
    Var.__init__(variable, name)
    return variable


def pack_kernel(kernel: Kernel) -> bytes:
    survey, file = _Pickler(io.BytesIO()), io.BytesIO()
    survey.dump(kernel)
    # A sum orders its variables by age, so they are made again in the same order.
    _Pickler(file).dump((sorted(survey.variables, key=lambda x: x.rank), kernel))
    return file.getvalue()


@lru_cache(maxsize=16)
def unpack_kernel(data: bytes) -> Kernel:
    kernel: Kernel = pickle.loads(data)[1]
    return kernel
