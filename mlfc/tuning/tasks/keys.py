"""The keys under which tuning records are found. Users' records hold them, so none may change.

A kernel's key is a hash of the text that this file prints. It looks like that of `tir/text.py`, but
is frozen, so that dumps can change. A new construct may add to it only what no older kernel has.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlfc.target import Target
from mlfc.target.cpus import MATRIX_FEATURES
from mlfc.tir.expr import TRUE, Address, Buffer, Call, Const, Expr, Load, Op, String, Sum, Var
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Axis, Check, Kernel, Reduce, Stage
from mlfc.tir.stmt import NOTHING, Allocate, Evaluate, For, If, Let, Seq, Stmt, Store, While
from mlfc.tir.visit import walk

_NUMBER = re.compile(r"(?<![\w.])\d[\d.]*(e[-+]?\d+)?")
_NOT_OF_THE_MACHINE = ("num-cores", "workspace-byte-alignment", "constants-byte-alignment")
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|",
}  # fmt: skip
_NOT_IN_KEYS = MATRIX_FEATURES.keys() - {"i8mm"}
"""Features that change only which sketch a kernel has, which its record names. Released keys have
i8mm."""


def kernel_key(kernel: Kernel) -> str:
    """A hash of the kernel's structure."""
    return hashlib.sha256(_Text().kernel(kernel).encode()).hexdigest()[:32]


def family_key(kernel: Kernel) -> str:
    """A hash that kernels share if they differ only in their numbers."""
    return hashlib.sha256(_NUMBER.sub("#", _Text().kernel(kernel)).encode()).hexdigest()[:16]


def target_key(target: Target) -> str:
    """The target's text, without the options that do not bear on a schedule."""
    options = {name: x for name, x in target.options if name not in _NOT_OF_THE_MACHINE}
    changes = options.get("mattr", "").split(",")
    options["mattr"] = ",".join(x for x in changes if x[1:] not in _NOT_IN_KEYS)
    return str(replace(target, options=tuple(pair for pair in options.items() if pair[1])))


class _Text:
    """Things are named as they are first printed, so the order of the calls here matters too."""

    def __init__(self) -> None:
        self._names: dict[Var | Buffer, str] = {}
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def kernel(self, kernel: Kernel) -> str:
        params = (
            "small " * (x in kernel.small) + "const " * (x in kernel.constants) + self._buffer(x)
            for x in kernel.inputs
        )
        return "\n  ".join([f"kernel ({', '.join(params)}):", *map(self._stage, kernel.stages)])

    def _name(self, thing: Var | Buffer) -> str:
        if thing not in self._names:
            name = thing.name
            while name in self._taken:
                self._tries[thing.name] += 1
                name = f"{thing.name}_{self._tries[thing.name]}"
            self._taken.add(name)
            self._names[thing] = name
        return self._names[thing]

    def _buffer(self, buffer: Buffer) -> str:
        return f"{self._name(buffer)}: {buffer.dtype}{list(buffer.shape)}"

    def _ranges(self, axes: Iterable[Axis]) -> str:
        return ", ".join(f"{self._name(axis)} < {axis.extent}" for axis in axes)

    def _stage(self, stage: Stage) -> str:
        if isinstance(stage, Procedure):
            results = ", ".join(map(self._buffer, stage.outputs))
            return "\n".join([f"{results} = procedure:", *self._lines(stage.body, "    ")])
        needed = "" if stage.domain is TRUE else f" needed if {self._expr(stage.domain)}"
        domain = self._ranges(stage.axes) + needed
        values = ", ".join(map(self._expr, stage.values))
        if isinstance(stage, Check):
            return f"check [{domain}] {values}"
        if isinstance(stage, Reduce):
            where = "" if stage.where is TRUE else f" if {self._expr(stage.where)}"
            values = f"{stage.reducer}({values} for {self._ranges(stage.over)}{where})"
        outputs = ", ".join(f"{self._name(x)}: {x.dtype}" for x in stage.outputs)
        return f"{outputs}[{domain}] = {values}"

    def _lines(self, stmt: Stmt, indent: str) -> Iterator[str]:
        show, name, inner = self._expr, self._name, indent + "  "
        match stmt:
            case Store(buffer, indices, value, None):
                yield f"{indent}{name(buffer)}[{', '.join(map(show, indices))}] = {show(value)}"
            case For(var, start, stop, body, kind):
                yield f"{indent}for {name(var)} in {kind.value}({show(start)}, {show(stop)}):"
                yield from self._lines(body, inner)
            case While(condition, body):
                yield f"{indent}while {show(condition)}:"
                yield from self._lines(body, inner)
            case Seq(stmts):
                for part in stmts:
                    yield from self._lines(part, indent)
            case If(condition, body, otherwise):
                yield f"{indent}if {show(condition)}:"
                yield from self._lines(body, inner)
                if otherwise != NOTHING:
                    yield f"{indent}else:"
                    yield from self._lines(otherwise, inner)
            case Let(var, value, body):
                yield f"{indent}{name(var)} = {show(value)}"
                yield from self._lines(body, indent)
            case Allocate(buffer, body, None, False):
                yield f"{indent}allocate {self._buffer(buffer)}"
                yield from self._lines(body, indent)
            case Evaluate(call):
                yield f"{indent}{show(call)}"
            case _:
                raise TypeError(f"a kernel's key has no text for this {type(stmt).__name__}")

    def _expr(self, root: Expr) -> str:
        uses = Counter(arg for node in walk(root) for arg in node.args)
        shared: dict[Expr, str] = {}

        def operand(node: Expr) -> str:
            text = show(node)
            compound = isinstance(node, Sum) or (isinstance(node, Op) and node.name in _INFIX)
            return f"({text})" if compound and node not in shared else text

        def show(node: Expr) -> str:
            if node in shared:
                return shared[node]
            text = spell(node)
            if uses[node] > 1 and isinstance(node, Op) and node.buffers:
                shared[node] = f"t{len(shared)}"
                return f"({shared[node]} := {text})"
            return text

        def spell(node: Expr) -> str:
            match node:
                case Const(value) if node.dtype.kind in ("index", "bool"):
                    return str(value)
                case Const(value):
                    return f"{node.dtype}({node.dtype.numpy.type(value)!s})"
                case String(text):
                    return repr(text)
                case Var():
                    return self._name(node)
                case Sum(terms, constant):
                    parts = [(operand(x) + f"*{abs(n)}" * (abs(n) != 1), n) for x, n in terms]
                    parts += [(str(abs(constant)), constant)] if constant else []
                    text = "".join(f" {'-' if n < 0 else '+'} {part}" for part, n in parts)
                    return text[3:] if text[1] == "+" else f"-{text[3:]}"
                case Load(buffer, indices) if node.mask is None:
                    return f"{self._name(buffer)}[{', '.join(map(show, indices))}]"
                case Address(buffer, offset):
                    return f"&{self._name(buffer)}[{show(offset)}]"
                case Op(name, (a, b)) if name in _INFIX:
                    return f"{operand(a)} {_INFIX[name]} {operand(b)}"
                case Op("cast" | "bitcast" as name, (a,)):
                    return f"{name}<{node.dtype}>({show(a)})"
                case Op(name, args) | Call(name, args):
                    return f"{name}({', '.join(map(show, args))})"
            raise TypeError(f"a kernel's key has no text for this {type(node).__name__}")

        return show(root)
