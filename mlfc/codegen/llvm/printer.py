"""Prints a module of loop functions as LLVM text."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlfc.codegen.available import Available, mentioned
from mlfc.codegen.llvm.instructions import (
    PRIMITIVES,
    Instruction,
    Value,
    call,
    instruction,
    literal,
    suffix_of,
    type_of,
)
from mlfc.codegen.llvm.matrices import matrix_definition
from mlfc.tir.dtype import BOOL, INDEX, INT32, UINT8, DType
from mlfc.tir.expr import (
    Address,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Op,
    String,
    Sum,
    Var,
    address,
    broadcast,
    linear,
    terms_of,
)
from mlfc.tir.stmt import (
    SLOT,
    Allocate,
    Evaluate,
    For,
    Function,
    If,
    Let,
    LoopKind,
    LoopModule,
    Return,
    Seq,
    Stmt,
    Store,
    While,
    escaping_buffers,
    written,
)
from mlfc.tir.verify import Printable

PRINTABLE = Printable(
    {LoopKind.SERIAL, LoopKind.PARALLEL},
    {*PRIMITIVES, "broadcast", "ramp", "vector", "pick", "guard", "prefetch"},
)

_STACK_ALIGNMENT = 64
_ANY_NUMBER_OF_THREADS = 1 << 30


class ModulePrinter:
    """Makes the LLVM text of one module, and collects the declarations that it needs.

    `attributes` go on every function. `threads` is how many copies of scratch memory exist.
    `body` prints each function.
    """

    def __init__(
        self, attributes: str, threads: int, body: type[FunctionBody] | None = None
    ) -> None:
        self._body = body or FunctionBody
        self.threads = threads
        self.globals: dict[Buffer, Value] = {}
        self._attributes = attributes
        self._strings: dict[bytes, str] = {}
        self._definitions: dict[str, str] = {}
        self._declarations: dict[str, None] = {}

    def print(self, module: LoopModule) -> str:
        self.globals = {buffer: Value("ptr", f"@{buffer.name}") for buffer in module.globals}
        for value in self.globals.values():
            self.declare(f"{value.name} = external constant i8")
        for function in module.functions:
            self._function(function)
        declarations = (
            line
            for line in self._declarations
            if line.partition("@")[2].partition("(")[0] not in self._definitions
        )
        attributes = f"attributes #0 = {{ nounwind {self._attributes} }}"
        return "\n".join([*self._definitions.values(), *declarations, attributes, ""])

    def declare(self, text: str) -> None:
        """A definition may end with declarations, which others repeat."""
        self._declarations |= dict.fromkeys(re.split(r"\n(?=declare )", text.rstrip()))

    def string(self, text: str) -> Value:
        data = text.encode(errors="replace") + b"\0"
        name = self._strings.setdefault(data, f"@text.{len(self._strings)}")
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.declare(f'{name} = private unnamed_addr constant [{len(data)} x i8] c"{escaped}"')
        return Value("ptr", name)

    def define(self, name: str, signature: str, body: Sequence[str]) -> None:
        self._definitions[name] = "\n".join([f"define {signature} #0 {{", *body, "}\n"])

    def _function(self, function: Function) -> None:
        body = self._body(self, function.name)
        params = [body.parameter(param) for param in function.params]
        body.stmt(function.body)
        signature = f"i32 @{function.name}({', '.join(map(str, params))})"
        self.define(function.name, signature, body.finish("ret i32 0"))


class FunctionBody:
    """The instructions of one LLVM function."""

    def __init__(self, module: ModulePrinter, name: str) -> None:
        self._module, self._name = module, name
        self._numbers = itertools.count()
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self._label = "entry"
        self._bound: dict[Var | Buffer, Value] = dict(module.globals.items())
        self._available: Available[Value] = Available()

    def parameter(self, param: Var | Buffer) -> Value:
        kind = "ptr" if isinstance(param, Buffer) else type_of(param.dtype)
        self._bound[param] = Value(kind, f"%{self._fresh('arg')}")
        return self._bound[param]

    def finish(self, terminator: str) -> list[str]:
        return ["entry:", *self._allocas, *self._lines, f"  {terminator}"]

    def _fresh(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def _do(self, what: str | Instruction, assignment: str = "") -> None:
        if isinstance(what, Instruction):
            if what.declaration:
                self._module.declare(what.declaration)
            what = what.text
        self._lines.append(f"  {assignment}{what}")

    def _compute(self, kind: str, what: str | Instruction) -> Value:
        name = self._fresh("%v")
        self._do(what, f"{name} = ")
        return Value(kind, name)

    def _alloca(self, kind: str) -> Value:
        result = Value("ptr", f"%{self._fresh('stack')}")
        self._allocas.append(f"  {result.name} = alloca {kind}, align {_STACK_ALIGNMENT}")
        return result

    def _start(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label

    @contextmanager
    def _arm(self, label: str, then: str) -> Iterator[None]:
        self._start(label)
        with self._available.block():
            yield
        self._do(f"br label %{then}")

    @contextmanager
    def _binding(self, name: Var | Buffer, value: Value) -> Iterator[None]:
        self._bound[name] = value
        with self._available.block():
            yield
        del self._bound[name]

    # Statements

    def stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Store():
                self._store(stmt)
            case Seq(stmts):
                for part in stmts:
                    self.stmt(part)
            case For(kind=LoopKind.PARALLEL):
                self._parallel(stmt)
            case For():
                self._loop(stmt)
            case While():
                self._while(stmt)
            case If(condition, body, otherwise):
                yes, no, done = self._branch(condition)
                for label, arm in ((yes, body), (no, otherwise)):
                    with self._arm(label, done):
                        self.stmt(arm)
                self._start(done)
            case Let(var, value, body):
                with self._binding(var, self._evaluate(value)):
                    self.stmt(body)
            case Allocate(buffer, body, pointer):
                kind = f"[{buffer.size} x {type_of(buffer.dtype, in_memory=True)}]"
                start = self._alloca(kind) if pointer is None else self._value(pointer)
                with self._binding(buffer, start):
                    self.stmt(body)
            case Evaluate(Op("prefetch", (place,))):
                # For reading, into the second-level cache, as data.
                hints = [literal(n, INT32) for n in (0, 2, 1)]
                self._do(call("void", "llvm.prefetch.p0", [self._value(place), *hints]))
            case Evaluate(effect):
                self._evaluate(effect)
            case Return(status):
                self._do(f"ret {self._value(status)}")
                self._start(self._fresh("unreached"))

    def _branch(self, condition: Expr) -> tuple[str, str, str]:
        yes, no, done = map(self._fresh, ("then", "else", "join"))
        self._do(f"br {self._value(condition)}, label %{yes}, label %{no}")
        return yes, no, done

    def _loop(self, loop: For) -> None:
        head, latch, done, counter = map(self._fresh, ("loop", "latch", "done", "%i"))
        start, stop = self._value(loop.start), self._value(loop.stop)
        runs = self._compute("i1", f"icmp slt {start}, {stop.name}")
        self._do(f"br {runs}, label %{head}, label %{done}")
        self._available.overwrite(written(loop.body))
        entry = f"[{start.name}, %{self._label}]"
        with self._arm(head, latch), self._binding(loop.var, Value("i64", counter)):
            self._do(f"{counter} = phi i64 {entry}, [{counter}.next, %{latch}]")
            self.stmt(loop.body)
        self._start(latch)
        self._do(f"{counter}.next = add nsw i64 {counter}, 1")
        again = self._compute("i1", f"icmp slt i64 {counter}.next, {stop.name}")
        self._do(f"br {again}, label %{head}, label %{done}")
        self._start(done)

    def _while(self, loop: While) -> None:
        head = self._fresh("while")
        self._do(f"br label %{head}")
        self._start(head)
        self._available.overwrite(written(loop.body))
        with self._available.block():
            yes, no, _ = self._branch(loop.condition)
            with self._arm(yes, head):
                self.stmt(loop.body)
        self._start(no)

    def _parallel(self, loop: For) -> None:
        """The body becomes a function of its own, which finds what it needs in a record."""
        used = mentioned(loop)
        captured = {name: value for name, value in self._bound.items() if name in used}
        record = f"{{{', '.join(value.type for value in captured.values())}}}"
        context = self._alloca(record)
        name = self._fresh(f"{self._name}.task")
        task = type(self)(self._module, name)
        for field, (key, value) in enumerate(captured.items()):
            there = self._compute("ptr", f"getelementptr {record}, {context}, i32 0, i32 {field}")
            self._do(f"store {value}, {there}")
            there = task._compute(
                "ptr", f"getelementptr {record}, ptr %context, i32 0, i32 {field}"
            )
            task._bound[key] = task._compute(value.type, f"load {value.type}, {there}")
        iteration = Var("iteration")
        task._bound |= {iteration: Value("i64", "%iteration"), SLOT: Value("i64", "%slot")}
        task.stmt(Let(loop.var, loop.start + iteration, loop.body))
        signature = f"internal void @{name}(ptr %context, i64 %iteration, i64 %slot)"
        self._module.define(name, signature, task.finish("ret void"))

        slots = self._module.threads if SLOT in used else _ANY_NUMBER_OF_THREADS
        count = self._value(loop.stop - loop.start)
        args = [Value("ptr", f"@{name}"), context, count, literal(slots, INDEX)]
        self._do(call("void", "mlfc_parallel_for", args))
        self._available.overwrite(written(loop.body))

    # Memory

    def _address(self, buffer: Buffer, offset: Expr) -> Value:
        """The constant part comes last, so that it can become an instruction's displacement."""
        terms, constant = terms_of(offset) if offset.dtype == INDEX else ((), 0)
        if isinstance(offset, Const) and not constant:
            return self._bound[buffer]
        if constant:
            base, step = self._value(address(buffer, linear(terms))), literal(constant, INDEX)
        else:
            base, step = self._bound[buffer], self._offset(offset)
        element = type_of(buffer.dtype, in_memory=True)
        lanes = offset.dtype.lanes
        kind = "ptr" if lanes == 1 else f"<{lanes} x ptr>"
        return self._compute(kind, f"getelementptr {element}, {base}, {step}")

    def _offset(self, index: Expr) -> Value:
        return self._value(index)

    def _locate(self, buffer: Buffer, index: Expr) -> tuple[Value, bool]:
        """A pointer to consecutive elements, or else a vector of pointers, and which it is."""
        match index:
            case Op("ramp", (base, Const(1))):
                index = base
        return self._value(address(buffer, index)), index.dtype.lanes == 1

    def _masked(
        self, verb: str, dtype: DType, where: Value, mask: Expr | None
    ) -> tuple[str, Value, Value]:
        """The intrinsic, the pointer and the mask of an access that is not a plain one."""
        pointers = "p0" if where.type == "ptr" else f"v{dtype.lanes}p0"
        symbol = f"llvm.masked.{verb}.{suffix_of(dtype, in_memory=True)}.{pointers}"
        lanes = literal(1, BOOL.with_lanes(dtype.lanes)) if mask is None else self._value(mask)
        return symbol, Value(f"{where.type} align {dtype.scalar.bytes}", where.name), lanes

    def _load(self, load: Load) -> Value:
        dtype = load.dtype
        kind = type_of(dtype, in_memory=True)
        where, dense = self._locate(load.buffer, load.indices[0])
        if dense and load.mask is None:
            value = self._compute(kind, f"load {kind}, {where}, align {dtype.scalar.bytes}")
        else:
            symbol, *args = self._masked("load" if dense else "gather", dtype, where, load.mask)
            value = self._compute(kind, call(kind, symbol, [*args, Value(kind, "zeroinitializer")]))
        if dtype.kind == "bool":
            byte = UINT8.with_lanes(dtype.lanes)
            return self._compute(type_of(dtype), instruction("cast", dtype, byte, [value]))
        return value

    def _store(self, store: Store) -> None:
        dtype, value = store.value.dtype, self._value(store.value)
        if dtype.kind == "bool":
            byte = UINT8.with_lanes(dtype.lanes)
            value = self._compute(type_of(byte), instruction("cast", byte, dtype, [value]))
        where, dense = self._locate(store.buffer, store.indices[0])
        if dense and store.mask is None:
            self._do(f"store {value}, {where}, align {dtype.scalar.bytes}")
        else:
            symbol, *args = self._masked("store" if dense else "scatter", dtype, where, store.mask)
            self._do(call("void", symbol, [value, *args]))
        self._available.overwrite([store.buffer])

    # Expressions

    def _value(self, expr: Expr) -> Value:
        value = self._available.get(expr)
        if value is None:
            value = self._evaluate(expr)
            self._available.add(expr, value)
        return value

    def _evaluate(self, expr: Expr) -> Value:
        dtype = expr.dtype
        kind = type_of(dtype)
        match expr:
            case Const(value) | Op("broadcast", (Const(value),)):
                return literal(value, dtype)
            case Var():
                return self._bound[expr]
            case String(text):
                return self._module.string(text)
            case Sum():
                return self._sum(expr)
            case Load():
                return self._load(expr)
            case Address(buffer, offset):
                return self._address(buffer, offset)
            case Call():
                return self._call(expr)
            case Op("broadcast", (x,)):
                first = self._compute(kind, f"insertelement {kind} poison, {self._value(x)}, i32 0")
                order = f"<{dtype.lanes} x i32> zeroinitializer"
                return self._compute(kind, f"shufflevector {first}, {kind} poison, {order}")
            case Op("ramp", (base, Const(stride))):
                steps = ", ".join(f"i64 {lane * stride}" for lane in range(dtype.lanes))
                return self._compute(
                    kind, f"add {self._value(broadcast(base, dtype.lanes))}, <{steps}>"
                )
            case Op("vector", lanes):
                return Value(kind, f"<{', '.join(str(self._value(x)) for x in lanes)}>")
            case Op("pick", (source, *picks)):
                whole = self._value(source)
                numbers = ", ".join(f"i32 {self._value(x).name}" for x in picks)
                mask = f"<{len(picks)} x i32> <{numbers}>"
                return self._compute(kind, f"shufflevector {whole}, {whole.type} poison, {mask}")
            case Op("guard", (condition, *arms)):
                *labels, done = self._branch(condition)
                incoming = []
                for label, arm in zip(labels, arms, strict=True):
                    with self._arm(label, done):
                        incoming.append(f"[{self._value(arm).name}, %{self._label}]")
                self._start(done)
                return self._compute(kind, f"phi {kind} {', '.join(incoming)}")
            case Op(name, args):
                operands = [self._value(arg) for arg in args]
                return self._compute(kind, instruction(name, dtype, args[-1].dtype, operands))
        raise TypeError(f"cannot print a {type(expr).__name__}")

    def _sum(self, index: Sum) -> Value:
        """Terms are added outermost variable first, so that partial sums are loop invariants."""
        *others, (atom, factor) = index.terms
        if index.constant:
            a, b = self._value(linear(index.terms)), literal(index.constant, INDEX)
        elif others:
            a, b = self._value(linear(others)), self._value(atom * factor)
        else:
            return self._compute("i64", f"mul nsw {self._value(atom)}, {factor}")
        return self._compute("i64", f"add nsw {a}, {b.name}")

    def _call(self, node: Call) -> Value:
        """A function of scalars is called on vectors once for each lane."""
        args = [self._value(arg) for arg in node.args]
        scalar = type_of(node.dtype.scalar)
        if node.dtype.lanes == 1:
            self._available.overwrite(escaping_buffers(node))
            text, declaration = call(scalar, node.name, args)
            return self._compute(
                scalar, Instruction(text, matrix_definition(node.name) or declaration)
            )
        result = Value(type_of(node.dtype), "poison")
        for lane in range(node.dtype.lanes):
            picked = [self._compute(scalar, f"extractelement {arg}, i32 {lane}") for arg in args]
            value = self._compute(scalar, call(scalar, node.name, picked))
            result = self._compute(result.type, f"insertelement {result}, {value}, i32 {lane}")
        return result
