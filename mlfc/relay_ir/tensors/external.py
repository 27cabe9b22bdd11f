"""Stages that call a packed function which the user links in."""

import re
from collections.abc import Sequence

from mlfc.errors import ModelError, UnsupportedError
from mlfc.relay_ir.tensors.dim import is_dynamic
from mlfc.relay_ir.tensors.tensor import Tensor, current_builder, primitive, require
from mlfc.tir.dtype import FLOAT64, INT32, INT64, DType
from mlfc.tir.expr import Buffer, Expr, address, const
from mlfc.tir.passes.packed_calls import LowerPackedCalls, call_packed
from mlfc.tir.procedure import Procedure, Writer
from mlfc.tir.stmt import Function, Return, Stmt, Store, branch, map_children

_CPU = 1
"""DLPack's code for the device."""


def call_external(name: str, args: Sequence[Tensor | int | float], dtype: DType) -> Tensor:
    """The scalar that the function returns. If the function fails, so does the run."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ModelError(f"{name!r} cannot name a packed function; give its symbol in C")
    builder, code = current_builder(), Writer()
    value, status = builder.new_outputs((), [const(0, _plain(dtype)), const(0, INT32)])
    for output in (value, status):
        code.store(output[()], 0)
    code.store(value[()], call_packed(name, dtype, *(_argument(code, x) for x in args)))
    lowered = LowerPackedCalls(_CPU).run(Function(name, (), code.finish()))
    body = branch(builder.predicate, _recording(lowered.body, status))
    result, outcome = builder.add(Procedure((value, status), (), (), body))
    require(primitive("eq", outcome, 0), f"the packed function {name} failed")
    return result


def _plain(dtype: DType) -> DType:
    if dtype.encoding or (dtype.is_float and dtype.bits < 32):
        raise UnsupportedError(f"a packed function cannot take or give {dtype}; convert with cast")
    return dtype


def _argument(code: Writer, x: Tensor | int | float) -> Expr:
    """A tensor is copied, so that passes stay free to lay it out, or not to store it at all."""
    if isinstance(x, int | float):
        return const(x, FLOAT64 if isinstance(x, float) else INT64)
    if not isinstance(x, Tensor) or is_dynamic(*x.shape) or not x.size:
        raise UnsupportedError(
            "a packed function takes numbers, and tensors of a fixed size above 0"
        )
    copy = code.array(x.shape, _plain(x.dtype), "argument")
    code.fill(copy, x.shape, lambda i: x[i])
    return address(copy)


def _recording(stmt: Stmt, status: Buffer) -> Stmt:
    """Only a check may fail a run, so the status is left for one to read."""
    if isinstance(stmt, Return):
        return Store(status, (), stmt.status)
    return map_children(stmt, lambda child: _recording(child, status))
