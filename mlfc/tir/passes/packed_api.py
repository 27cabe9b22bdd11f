"""Gives functions the packed signature, and the checks of their arguments."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from mlfc.tir.dtype import INT32, POINTER
from mlfc.tir.expr import Buffer, Call, Expr, Var, call, cast, const, op, string
from mlfc.tir.passes import packed_abi as abi
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.passes.packed_abi import is_null, read, write
from mlfc.tir.stmt import (
    Allocate,
    Evaluate,
    Function,
    If,
    Let,
    Return,
    Stmt,
    all_expressions,
    map_children,
    seq,
    written,
)
from mlfc.tir.visit import conjunction

_ARGS, _CODES, _COUNT = Var("args", POINTER), Var("type_codes", POINTER), Var("num_args", INT32)
_RESULT, _RESULT_CODE = Var("result", POINTER), Var("result_code", POINTER)
_SIGNATURE = _ARGS, _CODES, _COUNT, _RESULT, _RESULT_CODE, Var("resource", POINTER)
_RETURN = "packed.return"


def return_value(value: Expr) -> Stmt:
    """Ends a function that is to be packed, with success and with `value` for its caller."""
    return Evaluate(call(_RETURN, INT32, value))


@dataclass(frozen=True)
class MakePackedAPI(FunctionPass):
    """A buffer becomes a tensor argument, and a variable a scalar one.

    Without `checks`, a function reads nothing of a tensor but its data pointer.
    """

    device_type: int
    checks: bool
    labels: Mapping[Buffer, str] = field(default_factory=dict)
    """What messages call a buffer, if not by its name. It may be any text."""

    def run(self, function: Function) -> Function:
        body = _with_results(function.body)
        roots = all_expressions(body)
        used = written(body).union(*(root.buffers for root in roots))
        for number, param in reversed(list(enumerate(function.params))):
            if isinstance(param, Var):
                carrier, _ = abi.scalar_form(param.dtype)
                body = Let(param, cast(read(carrier, _ARGS, number), param.dtype), body)
            elif param in used:
                body = Allocate(param, body, read("data", read("handle", _ARGS, number)))
        checks = self._checks(function) if self.checks else ()
        return Function(function.name, _SIGNATURE, seq(*checks, body))

    def _checks(self, function: Function) -> Iterator[Stmt]:
        count = len(function.params)
        yield _refuse(op("ne", _COUNT, count), f"{function.name} takes {count} arguments")
        if count:
            missing = is_null(_ARGS) | is_null(_CODES)
            yield _refuse(missing, f"{function.name} needs its arguments and their type codes")
        tensors = [n for n, param in enumerate(function.params) if isinstance(param, Buffer)]
        for number, param in enumerate(function.params):
            label = self.labels.get(param, param.name) if isinstance(param, Buffer) else param.name
            must = f"{function.name}: argument {number} ('{label}') must"
            code = read("type_code", _CODES, number)
            if isinstance(param, Var):
                _, wanted = abi.scalar_form(param.dtype)
                yield _refuse(op("ne", code, wanted), f"{must} have the type code {wanted}")
                continue
            others = [op("ne", code, x) for x in (abi.HANDLE, abi.NULL, abi.TENSOR, abi.NDARRAY)]
            yield _refuse(conjunction(others), f"{must} have the type code of a tensor")
            tensor, first = Var("tensor", POINTER), read("handle", _ARGS, tensors[0])
            checks = self._tensor_checks(
                param, tensor, first if number > tensors[0] else None, must
            )
            yield Let(tensor, read("handle", _ARGS, number), seq(*checks))

    def _tensor_checks(
        self, buffer: Buffer, tensor: Expr, first: Expr | None, must: str
    ) -> Iterator[Stmt]:
        """Each check reads only what those before it have shown to exist."""

        def differs(**wanted: int) -> Expr:
            return ~conjunction([op("eq", read(name, tensor), x) for name, x in wanted.items()])

        shape, dtype = buffer.shape, "uint8" if buffer.dtype.kind == "bool" else buffer.dtype.numpy
        yield _refuse(is_null(tensor), f"{must} not be null")
        yield _refuse(differs(rank=len(shape)), f"{must} have rank {len(shape)}")
        yield _refuse(differs(**abi.dtype_fields(buffer.dtype)), f"{must} have dtype {dtype}")
        if shape:
            extents, wrong = read("shape", tensor), f"{must} have shape {list(shape)}"
            yield _refuse(is_null(extents), wrong)
            yield _refuse(_differs(extents, dict(enumerate(shape))), wrong)
        # A stride is never applied along an axis of one element, so any will do there.
        dense = {axis: math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape) if n > 1}
        if dense and buffer.size:
            strides = read("strides", tensor)
            yield If(
                ~is_null(strides), _refuse(_differs(strides, dense), f"{must} have dense strides")
            )
        yield _refuse(differs(byte_offset=0), f"{must} have a byte offset of 0")
        device = self.device_type
        yield _refuse(differs(device_type=device), f"{must} have device type {device}")
        if first is not None:
            elsewhere = op("ne", read("device_id", tensor), read("device_id", first))
            yield _refuse(elsewhere, f"{must} have the device id of the other tensors")
        if buffer.size:
            yield _refuse(is_null(read("data", tensor)), f"{must} have data")


def _differs(array: Expr, wanted: Mapping[int, int]) -> Expr:
    return ~conjunction([op("eq", read("extent", array, at), x) for at, x in wanted.items()])


def _refuse(condition: Expr, message: str) -> Stmt:
    report = Evaluate(call("report_error", INT32, string(message)))
    return If(condition, seq(report, Return(const(-1, INT32))))


def _with_results(stmt: Stmt) -> Stmt:
    match stmt:
        case Evaluate(Call(name, (value,))) if name == _RETURN:
            carrier, code = abi.scalar_form(value.dtype)
            stores = write(carrier, _RESULT, value), write("type_code", _RESULT_CODE, code)
            return seq(*stores, Return(const(0, INT32)))
    return map_children(stmt, _with_results)
