"""Says what a legal stage, kernel and function are. A violation is a fault of the compiler."""

from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from mlfc.tir.dtype import BFLOAT16, BOOL, FLOAT16, INDEX, INT32
from mlfc.tir.expr import Buffer, Expr, Load, Op, Var
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Check, Kernel, Reduce, Stage, extents
from mlfc.tir.stmt import (
    SLOT,
    STATUS,
    Allocate,
    Barrier,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Return,
    Stmt,
    Store,
    While,
    all_expressions,
    children,
    expressions,
    statements,
)
from mlfc.tir.text import Names, function_text, kernel_text, stage_text
from mlfc.tir.visit import loads, walk

every_step = False
"""Whether kernels are verified once made, and functions after each pass. The tests set it."""


class InvalidIRError(AssertionError):
    """A step of the compiler made something that breaks a rule of this file."""


class Printable(NamedTuple):
    """What a back end's printer can spell."""

    loops: Container[LoopKind]
    primitives: Container[str]


def verify_stage(stage: Stage, defined: Collection[Buffer]) -> None:
    """Raise `InvalidIRError` unless the stage is legal once the `defined` buffers hold values."""
    for problem in _stage_problems(stage, defined):
        raise InvalidIRError(f"{problem}: {stage_text(stage, Names())}")


def verify_kernel(kernel: Kernel) -> None:
    """Raise `InvalidIRError` unless the stages are legal in turn, and the other fields agree."""
    defined = set(kernel.inputs)
    for stage in kernel.stages:
        verify_stage(stage, defined)
        defined.update(stage.outputs)
    for problem in _kernel_problems(kernel, defined):
        raise InvalidIRError(f"{problem}: {kernel_text(kernel, '', Names())}")


def verify_function(function: Function, outside: Collection[Buffer] = ()) -> None:
    """Raise `InvalidIRError` unless the function is legal. It may use buffers from `outside`."""
    scope: set[Var | Buffer] = {*function.params, *outside, *[STATUS] * bool(function.launch)}
    for problem in _Statements(scope, launched=bool(function.launch)).problems(function.body):
        raise InvalidIRError(f"{problem}: {function_text(function)}")


def verify_printable(function: Function, printable: Printable) -> None:
    """Raise `InvalidIRError` if the passes left a loop or a primitive that the printer lacks."""
    loops = (x.kind for x in statements(function.body) if isinstance(x, For))
    names = (x.name for x in walk(*all_expressions(function.body)) if isinstance(x, Op))
    for missing in (
        *(f"a {x.name.lower()} loop" for x in loops if x not in printable.loops),
        *(f"the primitive {x}" for x in names if x not in printable.primitives),
    ):
        raise InvalidIRError(f"the back end cannot print {missing}: {function_text(function)}")


def _stage_problems(stage: Stage, defined: Collection[Buffer]) -> Iterator[str]:
    if any(x not in defined for x in stage.inputs):
        yield "a buffer is read before it is defined"
    if any(x in defined for x in stage.outputs):
        yield "a buffer is defined twice"
    if isinstance(stage, Procedure):
        yield from _Statements({*stage.inputs, *stage.outputs}).problems(stage.body)
        return
    if any(not expr.vars.issubset(stage.all_axes) for expr in stage.exprs):
        yield "a variable is not an axis of the stage"
    if any(index.dtype != INDEX for load in stage.loads for index in load.indices):
        yield "an index has another type"
    if sum(axis.is_row for axis in stage.all_axes) > 1:
        yield "two axes are the row"
    if stage.domain.dtype != BOOL or (isinstance(stage, Reduce) and stage.where.dtype != BOOL):
        yield "a condition is not boolean"
    if isinstance(stage, Check):
        yield from ["a check is not boolean"] * (stage.value.dtype != BOOL)
        return
    expected = [(extents(stage.axes), value.dtype) for value in stage.values]
    if [(_used_shape(x, stage), x.dtype) for x in stage.outputs] != expected:
        yield "the outputs do not match the axes and the values"
    if any(output.dtype == INDEX for output in stage.outputs):
        yield "an index is stored without a cast"


def _kernel_problems(kernel: Kernel, buffers: Collection[Buffer]) -> Iterator[str]:
    if kernel.links and (sum(kernel.links) != len(kernel.stages) or min(kernel.links) < 1):
        yield "the links do not add up to the stages"
    if not kernel.small <= kernel.constants:
        yield "a small weight is no constant"
    if not kernel.constants.issubset(kernel.inputs):
        yield "a constant is no input"
    values = walk(*(expr for stage in kernel.stages for expr in stage.exprs))
    dtypes = {x.dtype for x in buffers} | {x.dtype for x in values}
    if any(x.encoding for x in dtypes - {FLOAT16, BFLOAT16}):
        yield "a type is left that no target stores"


class _Statements:
    """Walks a body, with the variables and buffers that are in scope."""

    def __init__(self, scope: set[Var | Buffer], *, launched: bool = False) -> None:
        self._scope, self._launched = scope, launched
        self._sound: set[Expr] = set()

    def problems(self, stmt: Stmt) -> Iterator[str]:
        for expr in expressions(stmt):
            if not expr.vars <= self._scope:
                yield "a variable is used outside its scope"
            if not expr.buffers <= self._scope:
                yield "a buffer is not declared"
            if expr not in self._sound:
                self._sound.add(expr)
                yield from (x for load in loads(expr) for x in _access_problems(load))
        yield from self._own_problems(stmt)
        # Unrolling repeats a binding in turn, but none may stand within itself.
        bound = _bound_by(stmt)
        if not self._scope.isdisjoint(bound[:1]):
            yield f"{bound[0].name} is bound twice"
        fresh = set(bound) - self._scope
        self._scope |= fresh
        for child in children(stmt):
            yield from self.problems(child)
        self._scope -= fresh

    def _own_problems(self, stmt: Stmt) -> Iterator[str]:
        match stmt:
            case Store(buffer, indices, value, mask):
                if buffer not in self._scope:
                    yield "a buffer is not declared"
                yield from _access_problems(target := Load(buffer, indices, mask))
                if value.dtype != target.dtype:
                    yield f"a {value.dtype} is stored in a {target.dtype}"
            case For(var, start, stop) if {var.dtype, start.dtype, stop.dtype} != {INDEX}:
                yield "a loop does not count in indices"
            case If(condition) | While(condition) if condition.dtype != BOOL:
                yield "a condition is not boolean"
            case Let(var, value) if var.dtype != value.dtype:
                yield f"{var.name} is given another type"
            case Return(status) if status.dtype != INT32:
                yield "a status is not an int32"
            case Barrier() if not self._launched:
                yield "a barrier stands outside a launch"


def _bound_by(stmt: Stmt) -> list[Var | Buffer]:
    match stmt:
        case For(var, kind=LoopKind.PARALLEL):
            return [var, SLOT]
        case For(var) | Let(var):
            return [var]
        case Allocate(buffer):
            return [buffer]
    return []


def _used_shape(output: Buffer, stage: Stage) -> tuple[int, ...]:
    """Along an axis that varies, an output may have room to spare."""
    if len(output.shape) != len(stage.axes):
        return output.shape
    pairs = zip(output.shape, stage.axes, strict=True)
    return tuple(min(n, x.extent) if x in stage.domain.vars else n for n, x in pairs)


def _access_problems(access: Load) -> Iterator[str]:
    if len(access.indices) != len(access.buffer.shape):
        yield f"{access.name} does not have one index for each dimension"
    if any(index.dtype.scalar != INDEX for index in access.indices):
        yield "an index has another type"
    if access.mask is not None and access.mask.dtype != BOOL.with_lanes(access.dtype.lanes):
        yield "a mask does not have one boolean for each lane"
