"""Walking and rewriting expressions. Each shared node is visited once."""

from collections.abc import Callable, Iterator, Mapping
from itertools import repeat
from typing import Generic, TypeVar

from mlfc.tir.expr import TRUE, Address, Const, Expr, Load, Op, Var

_Access = TypeVar("_Access", Load, Address)


def walk(*roots: Expr, reading: bool = False) -> Iterator[Expr]:
    """Every node under `roots`, operands first. With `reading`, only those that name a buffer."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if (node.buffers or not reading) and node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(node.args))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()


def node_count(*roots: Expr) -> int:
    """How many distinct nodes are under `roots`."""
    return sum(1 for _ in walk(*roots))


def loads(*roots: Expr) -> list[Load]:
    """The distinct loads under `roots`, each after those in its indices."""
    return [node for node in walk(*roots, reading=True) if isinstance(node, Load)]


class Substitution:
    """Puts values for variables, and leaves out the side of each choice that is not taken."""

    def __init__(self, values: Mapping[Var, Expr]) -> None:
        self._replaced = set(values)
        self._done: dict[Expr, Expr] = dict(values.items())

    def apply(self, node: Expr) -> Expr:
        if node.vars.isdisjoint(self._replaced):
            return node
        if (new := self._done.get(node)) is None:
            if _is_choice(node) and type(condition := self.apply(node.args[0])) is Const:
                new = self.apply(node.args[1 if condition.value else 2])
            else:
                new = node.with_args(tuple(map(self.apply, node.args)))
            self._done[node] = new
        return new


def substitute(root: Expr, values: Mapping[Var, Expr]) -> Expr:
    """`root` after a `Substitution` of `values`."""
    return Substitution(values).apply(root)


def _is_choice(node: Expr) -> bool:
    return type(node) is Op and node.name in ("select", "guard")


def replace_node(root: Expr, node: Expr, replacement: Expr) -> Expr:
    """`root` with `replacement` wherever it has `node`."""
    return _replaced(root, node, {node: replacement})


def _replaced(root: Expr, node: Expr, done: dict[Expr, Expr]) -> Expr:
    if not (node.vars <= root.vars and node.buffers <= root.buffers):
        return root
    if root not in done:
        args = tuple(map(_replaced, root.args, repeat(node), repeat(done)))
        done[root] = root if args == root.args else root.with_args(args)
    return done[root]


class AccessRewrite(Generic[_Access]):
    """Replaces each load, or each address, by what `rule` gives, after those in its indices."""

    def __init__(self, kind: type[_Access], rule: Callable[[_Access], Expr]) -> None:
        self._kind: type[_Access] = kind
        self._rule: Callable[[_Access], Expr] = rule
        self._done: dict[Expr, Expr] = {}

    def apply(self, node: Expr) -> Expr:
        if not node.buffers:
            return node
        if (new := self._done.get(node)) is None:
            args = tuple(map(self.apply, node.args))
            new = node if args == node.args else node.with_args(args)
            if isinstance(node, self._kind) and isinstance(new, self._kind):
                new = self._rule(new)
            self._done[node] = new
        return new


def rewrite_loads(root: Expr, rule: Callable[[Load], Expr]) -> Expr:
    """`root` with what `rule` gives for each load, after those in its indices."""
    return AccessRewrite(Load, rule).apply(root)


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `condition` joins with `and`: none if it is `TRUE`."""
    if isinstance(condition, Op) and condition.name == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def conjunction(conditions: list[Expr]) -> Expr:
    """The condition that all of `conditions` hold: `TRUE` if there are none."""
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces each node by what `rule` gives for it, after its operands."""
    done: dict[Expr, Expr] = {}

    def rewritten(root: Expr) -> Expr:
        for node in walk(root):
            if node not in done:
                args = tuple(done[arg] for arg in node.args)
                done[node] = rule(node if args == node.args else node.with_args(args))
        return done[root]

    return rewritten
