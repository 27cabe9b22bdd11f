"""Prints a kernel as a module of its own, with the routines that it calls."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from mlfc.codegen.available import Available
from mlfc.codegen.gpu.passes import spirv_passes
from mlfc.codegen.gpu.spirv.assembler import Assembler, Id
from mlfc.codegen.gpu.spirv.memory import Memory
from mlfc.codegen.gpu.spirv.values import Values
from mlfc.mlf.shaders import ENTRY_POINT, FLOAT_CONTROLS, FLOAT_EXTENSION, workgroups
from mlfc.target.vulkan import VulkanLimits
from mlfc.tir.dtype import INDEX, DType
from mlfc.tir.expr import Address, Buffer, Call, Const, Expr, Load, Op, Sum, Var
from mlfc.tir.instructions.warp import AWAIT_LAUNCH
from mlfc.tir.passes.check_loops import checks_loops
from mlfc.tir.passes.flatten import FlattenBuffers
from mlfc.tir.routines import routine
from mlfc.tir.stmt import (
    Allocate,
    Barrier,
    Evaluate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    Return,
    Seq,
    Stmt,
    Store,
    While,
    has_barrier,
    written,
)

_COMPUTE, _LOCAL_SIZE = 5, 17
_WORKGROUP_ID, _LOCAL_ID = 26, 27
_WORKGROUP_SCOPE = 2
_ALL_MEMORY = 0x8 | 0x40 | 0x100
"""To acquire and release both storage buffers and shared memory."""


@functools.cache
def _lowered_routine(name: str, dtype: DType, limits: VulkanLimits) -> Function:
    function = routine(name, dtype)
    for step in (FlattenBuffers(), *spirv_passes(limits)):
        function = step.run(function)
    return function


def kernel_module(function: Function, limits: VulkanLimits) -> bytes:
    """The SPIR-V of a function that has been through its passes."""
    return _Printer(function, limits).module()


class _Printer:
    def __init__(self, kernel: Function, limits: VulkanLimits) -> None:
        self._kernel, self._asm = kernel, Assembler()
        self._values = Values(self._asm, limits)
        self._memory = Memory(self._asm, self._values, kernel)
        self._available: Available[Id] = Available()
        self._inputs: dict[int, Id] = {}
        self._routines: dict[str, Id] = {}

    def module(self) -> bytes:
        asm, kernel, main = self._asm, self._kernel, self._asm.new_id()
        assert kernel.launch
        thread, body, threads = Var("thread"), kernel.body, kernel.launch.block
        if checks_loops(kernel):
            # lavapipe's lanes that have no thread would spin, and use up the others' turns. It
            # keeps this test only in a block of several.
            body, threads = If(thread < threads, body), max(threads, 2 - has_barrier(body))
        with asm.function(main, asm.type("Void"), []):
            with self._with(thread, self._coordinates(_LOCAL_ID)[0]):
                self._stmt(body)
            asm.add("Return")
        self._memory.finish()
        asm.header("EntryPoint", _COMPUTE, main, ENTRY_POINT, *self._inputs.values())
        asm.header("ExecutionMode", main, _LOCAL_SIZE, threads, 1, 1)
        asm.header("Extension", FLOAT_EXTENSION)
        for control in FLOAT_CONTROLS:
            asm.header("Capability", control.capability)
            for width in sorted(self._values.float_widths):
                asm.header("ExecutionMode", main, control.mode, width)
        asm.header("Name", main, kernel.name)
        return asm.binary()

    def _routine(self, name: str, dtype: DType) -> Id:
        if name not in self._routines:
            asm, type = self._asm, self._values.type(dtype)
            function = _lowered_routine(name, dtype, self._values.limits)
            self._routines[name] = asm.new_id()
            asm.header("Name", self._routines[name], name)
            outer, self._available = self._available, Available()
            with asm.function(self._routines[name], type, [type] * len(function.params)) as ids:
                for param, value in zip(function.params, ids, strict=True):
                    assert isinstance(param, Var)
                    self._available.add(param, value)
                self._stmt(function.body)
            self._available = outer
        return self._routines[name]

    # Statements

    @contextmanager
    def _with(self, var: Var, value: Id) -> Iterator[None]:
        with self._available.block():
            self._available.add(var, value)
            yield

    def _block(self, stmt: Stmt) -> None:
        with self._available.block():
            self._stmt(stmt)

    def _turn(self, body: Stmt) -> None:
        """All of it comes before a barrier of the next turn."""
        self._stmt(body)
        if has_barrier(body):
            self._memory.note_barrier()

    def _stmt(self, stmt: Stmt) -> None:
        asm = self._asm
        match stmt:
            case Seq(stmts):
                for part in stmts:
                    self._stmt(part)
            case Store(buffer, (Op("ramp", (start, _)),), Load(origin, (Op("ramp", (base, _)),))):
                lanes = self._memory.load(origin, self._value(base), stmt.value.dtype.lanes)
                self._store(buffer, start, lanes)
            case Store(buffer, (index,), value, None):
                self._store(buffer, index, [self._value(value)])
            case For(var, _, _, body, LoopKind.THREAD):
                with self._with(var, self._coordinates(_LOCAL_ID)[0]):
                    self._stmt(body)
            case For(var, _, _, body, LoopKind.BLOCK):
                self._blocks(var, body)
            case For(var, start, stop, body):
                first, end = self._value(start), self._value(stop)
                self._available.overwrite(written(body))
                loop = asm.loop(first, lambda x: asm.emit("SLessThan", asm.type("Bool"), x, end))
                with loop as counter, self._with(var, counter):
                    self._turn(body)
            case While(condition, body):
                self._available.overwrite(written(body))
                with (
                    self._available.block(),
                    asm.loop(asm.number(0), lambda _: self._value(condition)),
                ):
                    self._turn(body)
            case If(condition, body, otherwise):
                sides = (functools.partial(self._block, x) for x in (body, otherwise))
                asm.choose(self._value(condition), None, *sides)
            case Let(var, value, body):
                with self._with(var, self._value(value)):
                    self._stmt(body)
            case Allocate():
                self._allocate(stmt)
                self._stmt(stmt.body)
            case Barrier():
                scope = asm.number(_WORKGROUP_SCOPE)
                asm.add("ControlBarrier", scope, scope, asm.number(_ALL_MEMORY))
                self._memory.note_barrier()
            case Return(value):
                asm.add("ReturnValue", self._value(value))
            case Evaluate() if stmt == AWAIT_LAUNCH:
                pass
            case _:
                raise TypeError(f"cannot print this {type(stmt).__name__}")

    def _store(self, buffer: Buffer, index: Expr, values: list[Id]) -> None:
        self._memory.store(buffer, self._value(index), values)
        self._available.overwrite([buffer])

    def _allocate(self, stmt: Allocate) -> None:
        if isinstance(stmt.pointer, Address):
            self._memory.place(stmt.buffer, stmt.pointer.buffer, self._value(stmt.pointer.offset))
        elif stmt.shared:
            self._memory.allocate_shared(stmt.buffer)
        else:
            self._memory.allocate_private(stmt.buffer)
        self._available.overwrite([stmt.buffer])

    def _coordinates(self, built_in: int) -> list[Id]:
        asm = self._asm
        if built_in not in self._inputs:
            self._inputs[built_in] = asm.variable("Input", asm.words(3))
            asm.decorate(self._inputs[built_in], "BuiltIn", built_in)
        loaded = asm.emit("Load", asm.words(3), self._inputs[built_in])
        return [asm.emit("CompositeExtract", asm.word, loaded, n) for n in (0, 1)]

    def _blocks(self, var: Var, body: Stmt) -> None:
        assert self._kernel.launch
        asm, grid = self._asm, self._kernel.launch.grid
        (number, row), (columns, rows) = self._coordinates(_WORKGROUP_ID), workgroups(grid)
        if rows > 1:
            number = asm.emit("IAdd", asm.word, number, asm.on_word("IMul", row, columns))
        with self._with(var, number):
            self._stmt(body if columns * rows == grid else If(var < grid, body))

    # Expressions

    def _value(self, expr: Expr) -> Id:
        if (known := self._available.get(expr)) is None:
            self._available.add(expr, known := self._compute(expr))
        return known

    def _arm(self, expr: Expr) -> Id:
        with self._available.block():
            return self._value(expr)

    def _compute(self, expr: Expr) -> Id:
        asm, values, dtype = self._asm, self._values, expr.dtype
        match expr:
            case Const(value):
                return values.constant(value, dtype)
            case Sum(terms, constant):
                parts = [
                    self._value(x) if n == 1 else asm.on_word("IMul", self._value(x), n)
                    for x, n in terms
                ]
                parts += [asm.number(constant)] * bool(constant)
                return functools.reduce(lambda *x: values.apply("add", INDEX, INDEX, x), parts)
            case Load(buffer, (index,)):
                return self._memory.load(buffer, self._value(index))[0]
            case Call(name, args):
                operands = self._routine(name, dtype), *map(self._value, args)
                return asm.emit("FunctionCall", values.type(dtype), *operands)
            case Op("guard", (condition, *arms)):
                sides = (functools.partial(self._arm, x) for x in arms)
                return asm.choose(self._value(condition), values.type(dtype), *sides)
            case Op(name, args):
                return values.apply(name, dtype, args[-1].dtype, list(map(self._value, args)))
        raise TypeError(f"cannot print a {type(expr).__name__}")
