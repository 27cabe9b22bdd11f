"""Prints loop functions as C."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from mlfc.codegen.available import Available, mentioned
from mlfc.codegen.c.instructions import MATH, Text, instruction
from mlfc.codegen.c.literals import bits_of, literal, type_of
from mlfc.mlf import c_names, c_string
from mlfc.tir.dtype import INT32, DType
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
    terms_of,
)
from mlfc.tir.stmt import (
    NOTHING,
    Allocate,
    Evaluate,
    For,
    Function,
    If,
    Let,
    Return,
    Seq,
    Stmt,
    Store,
    While,
    all_expressions,
    escaping_buffers,
    expressions,
    written,
)
from mlfc.tir.text import Names
from mlfc.tir.visit import walk

_MAX_EXPRESSION = 72
"""Characters. A longer expression gets a name, so that lines stay readable."""


class Printer:
    """Prints the functions of one file. `globals` gives the C for each buffer defined outside."""

    def __init__(
        self, globals: Mapping[Buffer, str], body: Callable[[Printer], Body] | None = None
    ) -> None:
        self.globals, self._body = globals, body or Body
        self.helpers: dict[str, None] = {}
        """What must precede the functions that have been printed."""

    def function(self, function: Function) -> str:
        body = self._body(self)
        roots = all_expressions(function.body)
        # A variable is named after its operator, and must not hide a function of that name.
        for name in {*MATH.values(), *(x.name for x in walk(*roots) if isinstance(x, Call))}:
            body.names.fresh(name)
        changed = written(function.body)
        params = [body.declare(x, writable=x in changed) for x in function.params]
        body.prologue(function)
        body.stmt(function.body)
        if not isinstance(function.body, Return):
            body.line("return 0;")
        head = f"int32_t {function.name}({', '.join(params) or 'void'}) {{"
        return "\n".join([head, *body.lines, "}\n"])


class _Identifiers(Names):
    """Names that are no keywords, as that of an If node's result would be."""

    def fresh(self, stem: str) -> str:
        return super().fresh(c_names([stem])[0])


class Body:
    """The lines of one function."""

    def __init__(self, printer: Printer) -> None:
        self.lines: list[str] = []
        self.names = _Identifiers()
        self._printer = printer
        self._depth = 1
        self._temporaries = itertools.count()
        self._available: Available[Text] = Available()
        self._shared: set[Expr] = set()
        self._always_read: set[Expr] = set()

    def prologue(self, function: Function) -> None:
        used = mentioned(function.body)
        for param in function.params:
            if param not in used:
                self.line(f"(void){self.names(param)};")

    def declare(self, thing: Buffer | Var, *, writable: bool = True) -> str:
        if isinstance(thing, Var):
            return f"{self._type(thing.dtype)} {self.names(thing)}"
        return f"{'' if writable else 'const '}{self._pointee(thing.dtype)}* {self.names(thing)}"

    def _pointee(self, dtype: DType) -> str:
        return type_of(dtype)

    def _type(self, dtype: DType) -> str:
        """The type of a variable."""
        return type_of(dtype)

    def _array(self, buffer: Buffer) -> str:
        return f"{type_of(buffer.dtype)} {self.names(buffer)}[{max(buffer.size, 1)}]"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def _indented(self) -> Iterator[None]:
        self._depth += 1
        with self._available.block():
            yield
        self._depth -= 1

    def _block(self, head: str, body: Stmt, tail: str | None = "}") -> None:
        self.line(f"{head} {{".lstrip())
        with self._indented():
            self.stmt(body)
        if tail:
            self.line(tail)

    # Statements

    def stmt(self, stmt: Stmt) -> None:
        parts = stmt.stmts if isinstance(stmt, Seq) else (stmt,)
        for are_stores, run in itertools.groupby(parts, lambda part: isinstance(part, Store)):
            for group in [list(run)] if are_stores else ([part] for part in run):
                self._shared = _shared_values(group)
                self._always_read = self._shared if is_unguarded(group) else set()
                if are_stores:
                    self._stores([x for x in group if isinstance(x, Store)])
                elif isinstance(group[0], Let | Allocate) and len(parts) > 1:
                    self._block("", group[0])
                else:
                    self._single(group[0])

    def _stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            self._single(store)

    def _single(self, stmt: Stmt) -> None:
        match stmt:
            case Store(buffer, (index,)):
                text = self._stored(stmt).code
                self.line(f"{self._buffer(buffer)}[{self._value(index).code}] = {text};")
                self._available.overwrite([buffer])
            case For(var, start, stop, body):
                first, end = self._value(start).code, self._held(stop).code
                self._available.overwrite(written(body))
                name = self.names(var)
                self._block(f"for ({self.declare(var)} = {first}; {name} < {end}; ++{name})", body)
            case While(condition, body):
                # Spelling the condition may take lines of its own.
                self._available.overwrite(written(body))
                self.line("for (;;) {")
                with self._indented():
                    self.line(f"if (!{self._value(condition).operand}) break;")
                    self.stmt(body)
                self.line("}")
            case If(condition, body, otherwise):
                self._block(f"if ({self._value(condition).code})", body, None)
                if otherwise != NOTHING:
                    self._block("} else", otherwise, None)
                self.line("}")
            case Let(var, value, body):
                if var in mentioned(body):
                    self.line(f"{self.declare(var)} = {self._spell(value).code};")
                elif isinstance(value, Call):
                    self._single(Evaluate(value))
                self.stmt(body)
            case Allocate(buffer, body, pointer):
                if buffer in mentioned(body):
                    self._allocate(buffer, pointer, body)
                self.stmt(body)
            case Evaluate(call):
                self.line(f"{self._spell(call).code};")
            case Return(status):
                self.line(f"return {self._value(status).code};")
            case _:
                raise TypeError(f"cannot print this {type(stmt).__name__}")

    def _stored(self, store: Store) -> Text:
        return self._value(store.value)

    def _allocate(self, buffer: Buffer, pointer: Expr | None, body: Stmt) -> None:
        if pointer is not None:
            self.line(f"{self.declare(buffer)} = (void*){self._value(pointer).operand};")
            return
        self.line(f"{self._array(buffer)};")
        if not any(buffer in x.buffers for x in all_expressions(body)):
            self.line(f"(void){self.names(buffer)};")

    # Expressions

    def _buffer(self, buffer: Buffer) -> str:
        return self._printer.globals.get(buffer) or self.names(buffer)

    def _value(self, expr: Expr) -> Text:
        if known := self._available.get(expr):
            return known
        if isinstance(expr, Load) and expr in self._shared:
            return self._hold_with_neighbour(expr)
        text = self._spell(expr)
        is_long = len(text.code) > _MAX_EXPRESSION and not isinstance(expr, Call | Address)
        return self._hold(expr, text) if expr in self._shared or is_long else text

    def _hold_with_neighbour(self, load: Load) -> Text:
        """Loads of two neighbouring words can become one instruction if they stand together."""
        text, index = self._hold(load, self._spell(load)), load.indices[0]
        if load.dtype == INT32 and terms_of(index)[1] % 2 == 0:
            neighbour = load.buffer[index + 1]
            if neighbour in self._always_read and not self._available.get(neighbour):
                self._hold(neighbour, self._spell(neighbour))
        return text

    def _held(self, expr: Expr) -> Text:
        text = self._value(expr)
        return text if text.code.isalnum() else self._hold(expr, text)

    def _hold(self, expr: Expr, text: Text) -> Text:
        name = Text(self.names.fresh(f"t{next(self._temporaries)}"))
        self.line(f"{self._type(expr.dtype)} const {name.code} = {text.code};")
        self._available.add(expr, name)
        return name

    def _apply(self, name: str, dtype: DType, operand: DType, args: Sequence[Text]) -> Text:
        return self._use(instruction(name, dtype, operand, args))

    def _use(self, text: Text) -> Text:
        self._printer.helpers |= dict.fromkeys(text.helpers)
        return text

    def _spell(self, expr: Expr) -> Text:
        dtype = expr.dtype
        match expr:
            case Const(value) if math.isnan(value):
                return self._from_bits(expr)
            case Const(value):
                return Text(literal(value, dtype))
            case Var():
                return Text(self.names(expr))
            case Sum():
                return self._sum(expr)
            case String(text):
                return Text(c_string(text))
            case Load(buffer, (index,)):
                element = f"{self._buffer(buffer)}[{self._value(index).code}]"
                return Text(f"{element} != 0", True) if dtype.kind == "bool" else Text(element)
            case Address(buffer, Const(0)):
                return Text(self._buffer(buffer))
            case Address(buffer, offset):
                return Text(f"{self._buffer(buffer)} + {self._value(offset).operand}", True)
            case Call(name, args):
                self._available.overwrite(escaping_buffers(expr))
                return Text(f"{name}({', '.join(map(self._argument, args))})")
            case Op("guard", (condition, then, otherwise)):
                return self._guard(condition, then, otherwise)
            case Op(name, args):
                return self._apply(name, dtype, args[-1].dtype, [self._value(x) for x in args])
        raise TypeError(f"cannot print a {type(expr).__name__}")

    def _from_bits(self, number: Const) -> Text:
        bits = bits_of(number.dtype)
        pattern = np.array(number.value, number.dtype.numpy).view(bits.numpy).item()
        return self._apply("bitcast", number.dtype, bits, [Text(f"{pattern:#x}u")])

    def _argument(self, arg: Expr) -> str:
        """A place in a pool of bytes may be passed for a pointer to any type."""
        text = self._value(arg)
        in_pool = isinstance(arg, Address) and arg.buffer.dtype.bytes == 1
        return f"(void*){text.operand}" if in_pool else text.code

    def _sum(self, index: Sum) -> Text:
        parts = [
            (self._value(atom).operand + (f" * {abs(factor)}" if abs(factor) != 1 else ""), factor)
            for atom, factor in index.terms
        ]
        parts += [(str(abs(index.constant)), index.constant)] if index.constant else []
        code = "".join(f" {'-' if sign < 0 else '+'} {part}" for part, sign in parts)
        return Text(code[3:] if code[1] == "+" else f"-{code[3:]}", compound=True)

    def _guard(self, condition: Expr, *arms: Expr) -> Text:
        """An arm's loads must stay inside it, so one that needs statements becomes an `if`."""
        test, outer = self._value(condition), self.lines
        results, blocks = [], []
        for arm in arms:
            self.lines = []
            with self._indented():
                results.append(self._value(arm))
            blocks.append(self.lines)
        self.lines = outer
        if not any(blocks) and arms[0].dtype.lanes == 1:
            return self._apply("select", arms[0].dtype, arms[0].dtype, [test, *results])
        name = self.names.fresh(f"t{next(self._temporaries)}")
        self.line(f"{self._type(arms[0].dtype)} {name};")
        heads = f"if ({test.code}) {{", "} else {"
        for head, block, result in zip(heads, blocks, results, strict=True):
            self.line(head)
            self.lines += block
            self.line(f"  {name} = {result.code};")
        self.line("}")
        return Text(name)


def is_unguarded(stmts: Sequence[Stmt]) -> bool:
    """Whether the statements make every load that they name."""
    nodes = walk(*(expr for stmt in stmts for expr in expressions(stmt)))
    return not any(isinstance(node, Op) and node.name == "guard" for node in nodes)


def _shared_values(stmts: Sequence[Stmt]) -> set[Expr]:
    """The values that the statements use more than once, and could keep in a variable."""
    roots = [expr for stmt in stmts for expr in expressions(stmt)]
    uses = Counter(roots) + Counter(arg for node in walk(*roots) for arg in node.args)
    stored = {stmt.buffer for stmt in stmts if isinstance(stmt, Store)}
    return {
        node
        for node, count in uses.items()
        if count > 1
        and isinstance(node, Load | Op | Call)
        and (node.dtype.kind != "index" or node.buffers or (len(stmts) == node.dtype.lanes == 1))
        and not (isinstance(node, Load) and node.buffer in stored)
    }
