"""Gives functions the packed signature, and the checks of their arguments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from mlfc.tir.dtype import INT32
from mlfc.tir.expr import (
    ZERO,
    Address,
    Buffer,
    Call,
    Expr,
    Load,
    Var,
    call,
    cast,
    const,
)
from mlfc.tir.passes import packed_abi as abi
from mlfc.tir.passes.packed_abi import read, write
from mlfc.tir.passes.packed_calls import packed_calls
from mlfc.tir.passes.packed_checks import ArgumentChecks
from mlfc.tir.stmt import (
    Allocate,
    Evaluate,
    Function,
    Let,
    LoopModule,
    Return,
    Stmt,
    all_expressions,
    map_children,
    map_exprs,
    seq,
    written,
)
from mlfc.tir.visit import AccessRewrite, walk

_RETURN = "packed.return"


def is_packed(function: Function) -> bool:
    """Whether the function has the packed signature, which `MakePackedAPI` gives."""
    return function.params is abi.SIGNATURE


def return_value(value: Expr) -> Stmt:
    """Ends a function that is to be packed, with success and with `value` for its caller."""
    return Evaluate(call(_RETURN, INT32, value))


@dataclass(frozen=True)
class MakePackedAPI:
    """Gives each function the packed signature, and code that unpacks its arguments.

    A buffer becomes a tensor argument, and a variable a scalar one.

    Without `checks`, a function reads nothing of a tensor but its data pointer.
    """

    device_type: int
    checks: bool
    labels: Mapping[Buffer, str] = field(default_factory=dict)
    """What messages call a buffer, if not by its name. It may be any text."""

    lenient: bool = False
    """Whether to accept a tensor that states nothing but its data, and to need no runtime.

    Such a tensor has rank 0, and either no dtype or a caller that gives no count or type codes.
    """

    def __call__(self, module: LoopModule) -> LoopModule:
        """The functions that check tensors come first, and are not packed themselves."""
        checks = ArgumentChecks(self.device_type, self.labels, self.lenient)
        packed = [self._pack(function, checks) for function in module.functions]
        return replace(module, functions=(*checks.functions, *packed))

    def _pack(self, function: Function, checks: ArgumentChecks) -> Function:
        data = {
            param: read("data", read("handle", abi.ARGS, number))
            for number, param in enumerate(function.params)
            if isinstance(param, Buffer)
        }
        body = _passed_on(_with_results(function.body), data)
        roots = all_expressions(body)
        used = written(body).union(*(root.buffers for root in roots))
        for number, param in reversed(list(enumerate(function.params))):
            if isinstance(param, Var):
                carrier, _ = abi.scalar_form(param.dtype)
                body = Let(param, cast(read(carrier, abi.ARGS, number), param.dtype), body)
            elif param in used:
                body = Allocate(param, body, data[param])
        guards = checks.of(function) if self.checks else ()
        return Function(function.name, abi.SIGNATURE, seq(*guards, body))


def _passed_on(body: Stmt, data: Mapping[Buffer, Expr]) -> Stmt:
    """A body that only calls takes the pointers directly: thousands of bindings nest too deep."""
    roots = list(all_expressions(body))
    if any(isinstance(x, Load) for x in walk(*roots)) or packed_calls(*roots):
        return body

    def pointer(place: Address) -> Expr:
        return data.get(place.buffer, place) if place.offset is ZERO else place

    return map_exprs(body, AccessRewrite(Address, pointer).apply)


def _with_results(stmt: Stmt) -> Stmt:
    match stmt:
        case Evaluate(Call(name, (value,))) if name == _RETURN:
            carrier, code = abi.scalar_form(value.dtype)
            stores = write(carrier, abi.RESULT, value), write("type_code", abi.RESULT_CODE, code)
            return seq(*stores, Return(const(0, INT32)))
    return map_children(stmt, _with_results)
