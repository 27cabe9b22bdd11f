"""Statements and functions: what schedules lower to, and what printers print."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum

from mlfc.tir.dtype import INT32
from mlfc.tir.expr import Address, Buffer, Const, Expr, Load, Op, Var, address, load, op
from mlfc.tir.visit import rewrite_loads, walk

SLOT = Var("slot")
"""In a parallel loop, a number that is unique among the threads running it, counted from zero."""
STATUS = Buffer("status", (1,), INT32)
"""Stands in for a function's result, which a launch lacks. A thread that fails sets it."""


class LoopKind(Enum):
    """How the iterations of a loop are run. Each value is its word in the text form."""

    SERIAL = "range"
    UNROLLED = "unrolled"
    VECTORIZED = "vectorized"
    PARALLEL = "parallel"
    BLOCK = "block"
    """On a GPU, each iteration has a block of threads."""
    THREAD = "thread"
    """The threads of one block take the iterations in turn."""
    GRID = "grid"
    """Each iteration has a thread, in as many blocks as that takes."""


BOUND = (LoopKind.BLOCK, LoopKind.THREAD, LoopKind.GRID)
"""The kinds of loop whose iterations go to a GPU's blocks or threads."""


@dataclass(frozen=True)
class Store:
    """Writes an element of a buffer. Lanes that `mask` turns off write nothing."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    mask: Expr | None = None


@dataclass(frozen=True)
class For:
    """Runs `body` for each `var` from `start` up to `stop`, in steps of one."""

    var: Var
    start: Expr
    stop: Expr
    body: Stmt
    kind: LoopKind = LoopKind.SERIAL


@dataclass(frozen=True)
class While:
    """Runs `body` for as long as the condition holds, which is evaluated before each turn."""

    condition: Expr
    body: Stmt


@dataclass(frozen=True)
class Seq:
    """Statements that run in order. With none, it does nothing."""

    stmts: tuple[Stmt, ...] = ()


@dataclass(frozen=True)
class If:
    """Runs `body` if the condition holds, and `otherwise` if it does not."""

    condition: Expr
    body: Stmt
    otherwise: Stmt = Seq()


@dataclass(frozen=True)
class Let:
    """Computes `value` once, and calls it `var` within `body`."""

    var: Var
    value: Expr
    body: Stmt


@dataclass(frozen=True)
class Allocate:
    """A buffer that lives as long as `body` runs: at `pointer`, or else on the stack."""

    buffer: Buffer
    body: Stmt
    pointer: Expr | None = None
    shared: bool = False
    """Whether the threads of a block have one copy between them."""
    in_scratch: bool = False
    """Whether that copy lies in the kernel's scratch, for want of shared memory."""


@dataclass(frozen=True)
class Barrier:
    """The threads of a block wait for one another, and then see what the others wrote."""


@dataclass(frozen=True)
class Evaluate:
    """A call that is made for its effects, or the primitive `prefetch` of any address."""

    call: Expr


@dataclass(frozen=True)
class Return:
    """Leaves the function with a status, which is zero for success."""

    status: Expr


Stmt = Store | For | While | Seq | If | Let | Allocate | Barrier | Evaluate | Return
NOTHING = Seq()


@dataclass(frozen=True)
class LaunchShape:
    """How a GPU runs a function: as `grid` blocks, each of `block` threads."""

    grid: int
    block: int
    shared_bytes: int


@dataclass(frozen=True, eq=False)
class Function:
    """A function of buffers that do not overlap. It returns an int32 status, zero at its end."""

    name: str
    params: tuple[Buffer | Var, ...]
    body: Stmt
    scratch: Buffer | None = None
    """The parameter, if any, that is only working memory."""
    launch: LaunchShape | None = None
    """None on a CPU."""
    index_bits: int = 64
    """A width in which all of its arithmetic on indices is known to fit."""


@dataclass(frozen=True)
class LoopModule:
    """The loop functions that go through the passes and are printed together."""

    functions: tuple[Function, ...]
    globals: tuple[Buffer, ...] = ()
    """Read-only buffers that are defined elsewhere, under their names."""


def seq(*stmts: Stmt) -> Stmt:
    """The statements in order as one, with sequences spliced in. A lone one stays as it is."""
    flat = tuple(s for stmt in stmts for s in (stmt.stmts if isinstance(stmt, Seq) else (stmt,)))
    return flat[0] if len(flat) == 1 else Seq(flat)


def branch(condition: Expr, body: Stmt, otherwise: Stmt = NOTHING) -> Stmt:
    """An `If`, or the side that a constant condition takes, or nothing if both are empty."""
    if isinstance(condition, Const):
        return body if condition.value else otherwise
    return NOTHING if body == otherwise == NOTHING else If(condition, body, otherwise)


def children(stmt: Stmt) -> tuple[Stmt, ...]:
    """The statements directly inside `stmt`."""
    match stmt:
        case Seq(stmts):
            return stmts
        case If(_, body, otherwise):
            return body, otherwise
        case For() | While() | Let() | Allocate():
            return (stmt.body,)
    return ()


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that the statement itself evaluates."""
    match stmt:
        case Store(_, indices, value, mask):
            return (*indices, value) if mask is None else (*indices, value, mask)
        case For(_, start, stop):
            return start, stop
        case If(value) | While(value) | Let(_, value) | Evaluate(value) | Return(value):
            return (value,)
        case Allocate(_, _, Expr() as pointer):
            return (pointer,)
    return ()


def statements(root: Stmt) -> Iterator[Stmt]:
    """Every statement under `root`, outermost first."""
    stack = [root]
    while stack:
        stmt = stack.pop()
        yield stmt
        stack.extend(reversed(children(stmt)))


def has_barrier(stmt: Stmt) -> bool:
    """Whether a block's threads meet anywhere in the statement."""
    return any(isinstance(x, Barrier) for x in statements(stmt))


def all_expressions(root: Stmt) -> Iterator[Expr]:
    """The expressions of every statement under `root`."""
    return (expr for stmt in statements(root) for expr in expressions(stmt))


def prefetch(buffer: Buffer, offset: Expr) -> Stmt:
    """A hint to bring an element into the cache.

    It neither reads nor writes, so the offset may lie outside the buffer.
    """
    return Evaluate(op("prefetch", address(buffer, offset)))


def written(stmt: Stmt) -> set[Buffer]:
    """The buffers that a statement may change."""
    found: set[Buffer] = set()
    for inner in statements(stmt):
        if isinstance(inner, Store):
            found.add(inner.buffer)
        else:
            found.update(*map(escaping_buffers, expressions(inner)))
    return found


def escaping_buffers(expr: Expr) -> set[Buffer]:
    """The buffers whose addresses a call receives, and which it may therefore write."""
    if isinstance(expr, Op) and expr.name == "prefetch":
        return set()
    return {node.buffer for node in walk(expr, reading=True) if isinstance(node, Address)}


def map_children(stmt: Stmt, function: Callable[[Stmt], Stmt]) -> Stmt:
    """The statement with `function` applied to each statement directly inside it."""
    match stmt:
        case Seq(stmts):
            return seq(*map(function, stmts))
        case If(condition, body, otherwise):
            return branch(condition, function(body), function(otherwise))
        case For(var, start, stop, body, kind):
            return For(var, start, stop, function(body), kind)
        case While() | Let() | Allocate():
            return replace(stmt, body=function(stmt.body))
    return stmt


def map_own_exprs(stmt: Stmt, function: Callable[[Expr], Expr]) -> Stmt:
    """The statement with `function` applied to its own expressions, but not to its children's."""
    match stmt:
        case Store(buffer, indices, value, mask):
            mask = None if mask is None else function(mask)
            return Store(buffer, tuple(map(function, indices)), function(value), mask)
        case For(var, start, stop, body, kind):
            return For(var, function(start), function(stop), body, kind)
        case If(condition, body, otherwise):
            return If(function(condition), body, otherwise)
        case While(condition, body):
            return While(function(condition), body)
        case Let(var, value, body):
            return Let(var, function(value), body)
        case Allocate(buffer, body, Expr() as pointer):
            return Allocate(buffer, body, function(pointer))
        case Evaluate(call):
            return Evaluate(function(call))
        case Return(status):
            return Return(function(status))
    return stmt


def map_exprs(stmt: Stmt, function: Callable[[Expr], Expr]) -> Stmt:
    """Rewrite every expression under `stmt`."""
    return map_children(map_own_exprs(stmt, function), lambda child: map_exprs(child, function))


def map_elements(stmt: Stmt, rule: Callable[[Load], Load]) -> Stmt:
    """Move every access under `stmt`. `rule` sees a store's target as a load of it."""
    stmt = map_own_exprs(stmt, lambda expr: rewrite_loads(expr, rule))
    if isinstance(stmt, Store):
        target = rule(load(stmt.buffer, stmt.indices, stmt.mask))
        return Store(target.buffer, target.indices, stmt.value, target.mask)
    return map_children(stmt, lambda child: map_elements(child, rule))
