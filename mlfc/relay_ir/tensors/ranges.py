"""Questions about sizes that are answered by trying the ranges of those that they are made from."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from mlfc.tir.analysis.skipping import free_sizes
from mlfc.tir.analyzer import Analyzer, Bounds
from mlfc.tir.expr import FALSE, TRUE, Const, Expr
from mlfc.tir.visit import conjunction

_MAX_BOXES = 400


def is_possible(condition: Expr, facts: Iterable[Expr] = ()) -> bool:
    """Whether a condition on sizes may hold together with `facts`. False is a proof."""
    condition = Analyzer().simplify(condition)
    if isinstance(condition, Const):
        return condition is TRUE
    own = free_sizes(condition).keys()
    related = [fact for fact in facts if free_sizes(fact).keys() <= own]
    return _search(conjunction([condition, *related]))


@lru_cache(maxsize=1 << 8)
def _search(condition: Expr) -> bool:
    """Halves the ranges, until intervals settle the condition in every box."""
    pending = [free_sizes(condition)]
    for _ in range(_MAX_BOXES):
        box = pending.pop()
        if (rest := Analyzer(box).simplify(condition)) is not FALSE:
            if not (halves := _halves(box, list(free_sizes(rest)))):
                return True
            pending += halves
        if not pending:
            return False
    return True


def _halves(box: dict[Expr, Bounds], sizes: Sequence[Expr]) -> list[dict[Expr, Bounds]]:
    """Small values are cut finest, and come last, since the questions are about 0 and 1."""
    if not (wide := [x for x in sizes if x in box and box[x].low < box[x].high]):
        return []
    size = min(wide, key=lambda x: max(box[x].low, 0))
    low, high = box[size]
    middle = min((low + high) // 2, 2 * max(low, 0))
    return [box | {size: Bounds(middle + 1, high)}, box | {size: Bounds(low, middle)}]
