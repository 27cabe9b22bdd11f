"""Walking and rewriting expressions. Each shared node is visited once."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from mlfc.tir.expr import TRUE, Address, Expr, Load, Op, Var

_Access = TypeVar("_Access", Load, Address)


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every node under `roots`, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))


def node_count(*roots: Expr) -> int:
    return sum(1 for _ in walk(*roots))


def loads(*roots: Expr) -> list[Load]:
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
    return _rewrite(
        root,
        lambda old, new: values[old] if isinstance(old, Var) else new,
        lambda node: not node.vars.isdisjoint(values),
    )


def replace_node(root: Expr, node: Expr, replacement: Expr) -> Expr:
    return _rewrite(root, lambda old, new: replacement if old is node else new, lambda _: True)


def rewrite_accesses(root: Expr, kind: type[_Access], rule: Callable[[_Access], Expr]) -> Expr:
    """Replace each load, or each address, after those in its indices."""
    return _rewrite(
        root,
        lambda old, new: rule(new) if isinstance(old, kind) and isinstance(new, kind) else new,
        lambda node: bool(node.buffers),
    )


def rewrite_loads(root: Expr, rule: Callable[[Load], Expr]) -> Expr:
    return rewrite_accesses(root, Load, rule)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name == "and":
        return [part for arg in condition.args for part in conjuncts(arg)]
    return [] if condition is TRUE else [condition]


def conjunction(conditions: list[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result
