"""Prints kernels as CUDA, HIP or OpenCL C, through the C printer.

A kernel is exactly one launch, of `launch.grid` blocks of `launch.block` threads, in one dimension.
It declares its own shared memory, unless that is so much that the launch must ask for it.

It takes its buffers in the order of `Function.params`: what it reads, what it writes, and then its
`scratch`, if any. In CUDA and HIP each is a plain pointer. In OpenCL each is two arguments, a
`__global char*` and a `ulong` offset in bytes, since buffers live in a few large allocations.
Every buffer must start on a multiple of `mlf.device.BUFFER_ALIGNMENT` bytes.

A kernel that `can_fail` takes `STATUS` after them. A thread that fails stores a non-zero value in
it, and nothing else writes it.

Results need IEEE division and square roots. CUDA and HIP have them unless fast math is asked for.
OpenCL source brings its own, in `rounding.py`, for the devices that lack them.
"""

from collections.abc import Collection

import numpy as np

from mlfc.codegen.c.instructions import Text
from mlfc.codegen.c.literals import type_of
from mlfc.codegen.c.printer import Body, Printer
from mlfc.codegen.gpu.dialects import DIALECTS
from mlfc.codegen.gpu.passes import NATURAL_DIVISIONS
from mlfc.codegen.program import KernelCode
from mlfc.target import Target
from mlfc.tir.dtype import INDEX, DType
from mlfc.tir.expr import Buffer, Call, Const, Expr, Load, Op, address
from mlfc.tir.indexing import round_up
from mlfc.tir.instructions.warp import AWAIT_LAUNCH
from mlfc.tir.lowering.threads import SHARED_ALIGNMENT, can_fail
from mlfc.tir.stmt import (
    STATUS,
    Allocate,
    Barrier,
    Evaluate,
    For,
    Function,
    LoopKind,
    Stmt,
    Store,
    While,
    all_expressions,
    has_barrier,
    statements,
    written,
)


def kernel_source(function: Function, target: Target) -> KernelCode:
    """The function as a kernel of the same name."""
    printer = Printer({})
    text = _Kernel(printer, target, function).text()
    return KernelCode(text, tuple(printer.helpers))


def dynamic_shared_bytes(function: Function, target: Target) -> int:
    """The shared memory that a launch of the function must ask for."""
    assert function.launch
    size = function.launch.shared_bytes
    return size if size > DIALECTS[target.kind].static_shared_bytes else 0


def device_source(kernels: Collection[KernelCode], target: Target) -> str:
    """One file that holds the kernels."""
    dialect = DIALECTS[target.kind]
    needed = dict.fromkeys(x for kernel in kernels for x in kernel.helpers)
    functions = "\n".join(dialect.functions[x] for x in needed if x in dialect.functions)
    helpers = (dialect.helper.format(x) + "\n" for x in needed if x not in dialect.functions)
    definitions = [dialect.definitions.format(functions)] * bool(functions)
    return "\n".join([dialect.prelude, *definitions, *helpers, *(x.text for x in kernels)])


def _exchanged(function: Function) -> set[Buffer]:
    """Where threads may pass values. Under `restrict`, a load could move across their barrier."""
    if not has_barrier(function.body):
        return set()
    return written(function.body) & {y for x in all_expressions(function.body) for y in x.buffers}


class _Kernel(Body):
    def __init__(self, printer: Printer, target: Target, function: Function) -> None:
        super().__init__(printer)
        self._target, self._dialect, self._function = target, DIALECTS[target.kind], function
        for word in (*self._dialect.reserved, *self._dialect.functions):
            self.names.fresh(word)

    def text(self) -> str:
        function, dialect = self._function, self._dialect
        assert function.launch
        changed, params = written(function.body) | {function.scratch}, []
        exchanged = _exchanged(function)
        for param in (*function.params, *[STATUS] * can_fail(function)):
            assert isinstance(param, Buffer)
            parts = {"name": self.names(param), "pointer": self._pointer(param, param in changed)}
            parts["restrict"] = "" if param in exchanged else dialect.restrict
            params.append(dialect.param.format(**parts))
            if dialect.unpack:
                self.line(dialect.unpack.format(**parts))
        # OpenCL allows shared memory only at a kernel's outermost level.
        shared = (x for x in statements(function.body) if isinstance(x, Allocate) and x.shared)
        offset = 0
        for buffer in dict.fromkeys(x.buffer for x in shared):
            if dynamic_shared_bytes(function, self._target):
                kind = self._pointer(buffer, writable=True)
                self.line(f"{kind} {self.names(buffer)} = ({kind})(shared_memory + {offset});")
                offset += round_up(max(buffer.nbytes, 1), SHARED_ALIGNMENT)
            else:
                self.line(dialect.shared.format(self._array(buffer)))
        if AWAIT_LAUNCH not in statements(function.body):
            self._single(AWAIT_LAUNCH)
        self.stmt(function.body)
        head = dialect.kernel.format(name=function.name, threads=function.launch.block)
        loops = (x for x in statements(function.body) if isinstance(x, While))
        if any(map(has_barrier, loops)):
            head = dialect.waits_in_while + head
        return "\n".join([f"{head}({', '.join(params) or 'void'}) {{", *self.lines, "}\n"])

    def _pointer(self, buffer: Buffer, writable: bool) -> str:
        return self._dialect.pointer.format(("" if writable else "const ") + type_of(buffer.dtype))

    def _array(self, buffer: Buffer) -> str:
        return f"{super()._array(buffer)} __attribute__((aligned({SHARED_ALIGNMENT})))"

    def _call(self, name: str, *args: str) -> Text:
        """Of one of the dialect's own functions."""
        return self._use(Text(f"{name}({', '.join(args)})", helpers=(name,)))

    def _spell(self, expr: Expr) -> Text:
        match expr:
            case Const(value) if expr.dtype.encoding:
                return Text(hex(np.array(value, expr.dtype.numpy).view(np.uint16).item()))
            case Op("cast", (x,)) if expr.dtype.encoding or x.dtype.encoding:
                name = f"from_{x.dtype}" if x.dtype.encoding else f"to_{expr.dtype}"
                return self._call(name, self._value(x).code)
            case Op(name, (a, Const(divisor))) if name in NATURAL_DIVISIONS:
                unsigned = f"(uint{self._function.index_bits}_t){self._value(a).operand}"
                return Text(
                    f"({self._type(INDEX)})({unsigned} {NATURAL_DIVISIONS[name]} {divisor})"
                )
            case Call(name) if (function := name.partition("<")[0]) in self._dialect.functions:
                self._use(Text(name, helpers=(function,)))
        return super()._spell(expr)

    def _type(self, dtype: DType) -> str:
        return "int" if dtype == INDEX and self._function.index_bits == 32 else type_of(dtype)

    def _single(self, stmt: Stmt) -> None:
        match stmt:
            case For(var, _, _, body, kind) if kind in self._dialect.ids:
                meets = kind is LoopKind.THREAD and has_barrier(body)
                qualifier = self._dialect.synchronized_id if meets else "const"
                self.line(f"{qualifier} {self.declare(var)} = {self._dialect.ids[kind]};")
                self.stmt(body)
            case Evaluate() if stmt == AWAIT_LAUNCH:
                if self._target.machine.gpu and self._target.machine.gpu.starts_early:
                    tensors = map(self.names, self._function.params)
                    self.line(f"{self._call('await_launch', *tensors).code};")
            case Barrier():
                self.line(self._dialect.barrier)
            case Allocate(shared=True):
                self.stmt(stmt.body)
            case Store(buffer, (Op("ramp", (start, _)),), Load(origin, (Op("ramp", (base, _)),))):
                to, source = self._value(address(buffer, start)), self._value(address(origin, base))
                self.line(
                    self._dialect.copy.format(
                        lanes=stmt.value.dtype.lanes, to=to.code, source=source.code
                    )
                )
                self._available.overwrite([buffer])
            case _:
                super()._single(stmt)

    def _allocate(self, buffer: Buffer, pointer: Expr | None, body: Stmt) -> None:
        if pointer is None:
            super()._allocate(buffer, pointer, body)
        else:
            kind = self._pointer(buffer, writable=True)
            self.line(f"{kind} {self.names(buffer)} = ({kind}){self._value(pointer).operand};")
