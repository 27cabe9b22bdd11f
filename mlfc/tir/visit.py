"""Walking and rewriting expressions. Each shared node is visited once."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from mlfc.tir.expr import TRUE, Address, Const, Expr, Load, Op, Var

_Access = TypeVar("_Access", Load, Address)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node under `roots`, operands first."""
    seen: set[Expr] = set()
    path: list[Expr] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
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
    return [node for node in walk(*roots) if isinstance(node, Load)]


def _rewrite(
    root: Expr, rule: Callable[[Expr, Expr], Expr], affects: Callable[[Expr], bool]
) -> Expr:
    """`rule` gets each node as it was, and as rebuilt from its rewritten operands."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            if not affects(node):
                return node
            args = tuple(map(visit, node.args))
            done[node] = rule(node, node if args == node.args else node.with_args(args))
        return done[node]

    return visit(root)


def substitute(root: Expr, values: Mapping[Var, Expr]) -> Expr:
    """`root` with `values` for its variables, less the side of each choice that is not taken."""
    done: dict[Expr, Expr] = dict(values.items())

    def visit(node: Expr) -> Expr:
        if (new := done.get(node)) is not None:
            return new
        if node.vars.isdisjoint(replaced):
            return node
        if _is_choice(node) and type(condition := visit(node.args[0])) is Const:
            new = visit(node.args[1 if condition.value else 2])
        else:
            new = node.with_args(tuple(map(visit, node.args)))
        done[node] = new
        return new

    replaced = set(values)
    return visit(root)


def _is_choice(node: Expr) -> bool:
    return type(node) is Op and node.name in ("select", "guard")


def replace_node(root: Expr, node: Expr, replacement: Expr) -> Expr:
    """`root` with `replacement` wherever it has `node`."""
    return _rewrite(root, lambda old, new: replacement if old is node else new, lambda _: True)


def rewrite_accesses(root: Expr, kind: type[_Access], rule: Callable[[_Access], Expr]) -> Expr:
    """Replace each load, or each address, after those in its indices."""
    return _rewrite(
        root,
        lambda old, new: rule(new) if isinstance(old, kind) and isinstance(new, kind) else new,
        lambda node: bool(node.buffers),
    )


def rewrite_loads(root: Expr, rule: Callable[[Load], Expr]) -> Expr:
    """`root` with what `rule` gives for each load, after those in its indices."""
    return rewrite_accesses(root, Load, rule)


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
