"""Lowers calls of packed functions to stores into an argument stack and a plain call."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlfc.tir.dtype import INT32, INT64, DType
from mlfc.tir.expr import (
    Address,
    Buffer,
    Call,
    Const,
    Expr,
    Op,
    Var,
    address,
    call,
    cast,
    const,
    op,
)
from mlfc.tir.passes import packed_abi as abi
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.packed_abi import read, write
from mlfc.tir.stmt import (
    Allocate,
    Evaluate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Return,
    Stmt,
    Store,
    all_expressions,
    expressions,
    map_children,
    map_own_exprs,
    seq,
)
from mlfc.tir.visit import replace_node, walk

_PREFIX = "packed.call."


def call_packed(name: str, dtype: DType, *args: Expr) -> Expr:
    """The value that the packed function `name` returns. If it fails, so does the caller.

    The address of a whole buffer is passed as a tensor.
    """
    return call(_PREFIX + name, dtype, *args)


def packed_callees(body: Stmt) -> list[str]:
    """The functions that lowered calls name. Only such a call ends in a null resource."""
    roots = all_expressions(body)
    calls = (x for x in walk(*roots) if isinstance(x, Call))
    return sorted({x.name for x in calls if x.args[5:] and x.args[-1] is abi.NULL_POINTER})


@dataclass(frozen=True)
class LowerPackedCalls(FunctionPass):
    """Replaces each `call_packed` by stores of its arguments and a plain call.

    Each call has a stack of its own, and its value a variable, so calls nest freely.
    """

    device_type: int

    def run(self, function: Function) -> Function:
        return replace(function, body=self._stmt(function.body))

    def _stmt(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is not LoopKind.SERIAL:
            inside = all_expressions(stmt.body)
            assert not packed_calls(*inside), "only a serial loop can leave on a failure"
        return self._hoist(map_children(stmt, self._stmt))

    def _hoist(self, stmt: Stmt) -> Stmt:
        """Make the statement's own packed calls ahead of it, innermost first."""
        calls = packed_calls(*expressions(stmt))
        if not calls:
            return stmt
        guards = (x for x in walk(*expressions(stmt)) if isinstance(x, Op) and x.name == "guard")
        assert not any(packed_calls(*x.args[1:]) for x in guards), "use If for a conditional call"
        node, value = calls[0], Var("returned", calls[0].dtype)
        if stmt == Evaluate(node):
            return self._call(node, None, seq())
        rest = map_own_exprs(stmt, lambda root: replace_node(root, node, value))
        return self._call(node, value, self._hoist(rest))

    def _call(self, node: Call, value: Var | None, then: Stmt) -> Stmt:
        count = len(node.args)
        values, codes = Buffer("values", (count + 1,), INT64), Buffer("codes", (count + 1,), INT32)
        stack = [values, codes]
        steps: list[Stmt] = []
        for number, arg in enumerate(node.args):
            carrier, code = abi.scalar_form(arg.dtype)
            match arg:
                case Address(buffer, Const(0)):
                    words = abi.TENSOR_BYTES // INT64.bytes
                    stack.append(tensor := Buffer("tensor", (words + len(buffer.shape),), INT64))
                    steps += self._describe(buffer, tensor, words)
                    arg, code = address(tensor), abi.TENSOR
            steps.append(write(carrier, address(values), arg, number))
            steps.append(write("type_code", address(codes), code, number))
        status = Var("status", INT32)
        passed = address(values), address(codes), const(count, INT32)
        results = address(values, count), address(codes, count)
        made = call(node.name.removeprefix(_PREFIX), INT32, *passed, *results, abi.NULL_POINTER)
        if value is not None:
            carrier, _ = abi.scalar_form(value.dtype)
            then = Let(value, cast(read(carrier, address(values), count), value.dtype), then)
        body = seq(*steps, Let(status, made, seq(If(op("ne", status, 0), Return(status)), then)))
        for buffer in reversed(stack):
            body = Allocate(buffer, body)
        return body

    def _describe(self, buffer: Buffer, tensor: Buffer, shape_at: int) -> Iterator[Stmt]:
        """Fill in a tensor, whose shape follows it in memory."""
        for axis, extent in enumerate(buffer.shape):
            yield Store(tensor, (const(shape_at + axis),), const(extent, INT64))
        fields: dict[str, Expr | int] = {
            "data": address(buffer),
            "device_type": self.device_type,
            "device_id": 0,
            "rank": len(buffer.shape),
            **abi.dtype_fields(buffer.dtype),
            "shape": address(tensor, shape_at),
            "strides": abi.NULL_POINTER,
            "byte_offset": 0,
        }
        yield from (write(name, address(tensor), value) for name, value in fields.items())


def packed_calls(*roots: Expr) -> list[Call]:
    """The calls under `roots` that `call_packed` made, if not yet lowered, innermost first."""
    return [x for x in walk(*roots) if isinstance(x, Call) and x.name.startswith(_PREFIX)]
