"""The text form of expressions, stages and functions."""

from collections import Counter
from collections.abc import Iterator

from mlfc.tir.expr import (
    TRUE,
    Address,
    Buffer,
    Call,
    Const,
    Expr,
    Load,
    Op,
    String,
    Sum,
    Terms,
    Var,
)
from mlfc.tir.procedure import Procedure
from mlfc.tir.stage import Axis, Check, Kernel, Reduce, Stage
from mlfc.tir.stmt import (
    NOTHING,
    Allocate,
    Barrier,
    Evaluate,
    For,
    Function,
    If,
    Let,
    LoopModule,
    Return,
    Seq,
    Stmt,
    Store,
    While,
)
from mlfc.tir.visit import walk

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "mod": "%",
    "lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|",
}  # fmt: skip


class Names:
    """Gives each variable and buffer a name that no other has."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._taken: set[str] = set()
        self._tries: Counter[str] = Counter()

    def __call__(self, thing: Var | Buffer) -> str:
        if thing not in self._given:
            self._given[thing] = self.fresh(thing.name)
        return self._given[thing]

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


def expr_text(root: Expr, names: Names | None = None) -> str:
    """A value that is used twice is named where it first appears, as in `(t0 := a + b) * t0`."""
    names = names or Names()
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

    def total(terms: Terms, constant: int) -> str:
        parts = [(operand(a) + (f"*{abs(f)}" if abs(f) != 1 else ""), f) for a, f in terms]
        parts += [(str(abs(constant)), constant)] if constant else []
        text = "".join(f" {'-' if sign < 0 else '+'} {part}" for part, sign in parts)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    def spell(node: Expr) -> str:
        match node:
            case Const(value):
                plain = node.dtype.kind in ("index", "bool")
                return str(value) if plain else f"{node.dtype}({node.dtype.numpy.type(value)!s})"
            case String(text):
                return repr(text)
            case Var():
                return names(node)
            case Sum(terms, constant):
                return total(terms, constant)
            case Load(buffer, indices):
                mask = "" if node.mask is None else f" if {show(node.mask)}"
                return f"{names(buffer)}[{', '.join(map(show, indices))}{mask}]"
            case Address(buffer, offset):
                return f"&{names(buffer)}[{show(offset)}]"
            case Op(name, (a, b)) if name in _INFIX:
                return f"{operand(a)} {_INFIX[name]} {operand(b)}"
            case Op("cast" | "bitcast" | "broadcast" | "ramp" as name, args):
                return f"{name}<{node.dtype}>({', '.join(map(show, args))})"
            case Op(name, args) | Call(name, args):
                return f"{name}({', '.join(map(show, args))})"
        raise TypeError(f"cannot print a {type(node).__name__}")

    return show(root)


def declaration(thing: Buffer | Var, names: Names) -> str:
    """A name with its type and any shape, such as `x: float32[2, 3]`."""
    shape = str(list(thing.shape)) if isinstance(thing, Buffer) else ""
    return f"{names(thing)}: {thing.dtype}{shape}"


def stage_text(stage: Stage, names: Names) -> str:
    """The stage's outputs, axes and values on one line, or a procedure's statements on several."""

    def ranges(axes: tuple[Axis, ...]) -> str:
        return ", ".join(f"{names(axis)} < {axis.extent}" for axis in axes)

    if isinstance(stage, Procedure):
        results = ", ".join(declaration(output, names) for output in stage.outputs)
        return "\n".join([f"{results} = procedure:", *_lines(stage.body, names, "    ")])
    needed = "" if stage.domain is TRUE else f" needed if {expr_text(stage.domain, names)}"
    domain = ranges(stage.axes) + needed
    values = ", ".join(expr_text(value, names) for value in stage.values)
    if isinstance(stage, Check):
        return f"check [{domain}] {values}"
    if isinstance(stage, Reduce):
        where = "" if stage.where is TRUE else f" if {expr_text(stage.where, names)}"
        values = f"{stage.reducer}({values} for {ranges(stage.over)}{where})"
    outputs = ", ".join(f"{names(output)}: {output.dtype}" for output in stage.outputs)
    return f"{outputs}[{domain}] = {values}"


def kernel_text(kernel: Kernel, name: str, names: Names) -> str:
    """A heading with the kernel's name and inputs, and then its stages."""
    params = (
        "small " * (buffer in kernel.small)
        + "const " * (buffer in kernel.constants)
        + declaration(buffer, names)
        for buffer in kernel.inputs
    )
    lines = [f"kernel {name}({', '.join(params)}):"]
    return "\n  ".join(lines + [stage_text(stage, names) for stage in kernel.stages])


def function_text(function: Function) -> str:
    """The function's loops and statements, in a form like Python's."""
    names = Names()
    params = ", ".join(declaration(param, names) for param in function.params)
    return "\n".join([f"def {function.name}({params}):", *_lines(function.body, names, "  ")])


def module_text(module: LoopModule) -> str:
    """The text of each function, with a blank line between them."""
    return "\n\n".join(map(function_text, module.functions)) + "\n"


def _lines(stmt: Stmt, names: Names, indent: str) -> Iterator[str]:
    def show(expr: Expr) -> str:
        return expr_text(expr, names)

    match stmt:
        case Store(buffer, indices, value, mask):
            where = "" if mask is None else f" if {show(mask)}"
            yield f"{indent}{names(buffer)}[{', '.join(map(show, indices))}{where}] = {show(value)}"
        case For(var, start, stop, body, kind):
            yield f"{indent}for {names(var)} in {kind.value}({show(start)}, {show(stop)}):"
            yield from _lines(body, names, indent + "  ")
        case While(condition, body):
            yield f"{indent}while {show(condition)}:"
            yield from _lines(body, names, indent + "  ")
        case Seq(stmts):
            for part in stmts:
                yield from _lines(part, names, indent)
        case If(condition, body, otherwise):
            yield f"{indent}if {show(condition)}:"
            yield from _lines(body, names, indent + "  ")
            if otherwise != NOTHING:
                yield f"{indent}else:"
                yield from _lines(otherwise, names, indent + "  ")
        case Let(var, value, body):
            yield f"{indent}{names(var)} = {show(value)}"
            yield from _lines(body, names, indent)
        case Allocate(buffer, body, pointer):
            place = "" if pointer is None else f" at {show(pointer)}"
            yield f"{indent}allocate {'shared ' * stmt.shared}{declaration(buffer, names)}{place}"
            yield from _lines(body, names, indent)
        case Barrier():
            yield f"{indent}barrier"
        case Evaluate(call):
            yield f"{indent}{show(call)}"
        case Return(status):
            yield f"{indent}return {show(status)}"
