"""What stands between a tensor's brackets, with the meaning that it has in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors.dim import Dim, capacity, greatest, least, size_of
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, require
from mlfc.tensor.checks import check_index
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Expr, as_expr, op


def subscript(x: Tensor, key: Sequence[Any]) -> Tensor | Expr:
    """The element, if the key has an index for each axis and nothing else, and otherwise a view."""
    picks = _for_each_axis(key, x.rank)
    pairs = list(zip((pick for pick in picks if pick is not None), x.shape, strict=True))
    fixed = {n: _index(*pair) for n, pair in enumerate(pairs) if not isinstance(pair[0], slice)}
    if len(key) == len(fixed) == x.rank:
        return x[list(fixed.values())]
    if any(index.vars for index in fixed.values()):
        raise ModelError(
            f"a tensor of rank {x.rank} is sliced at an index of compute or reduce; give it an "
            "index for each axis, or slice it outside"
        )
    for axis, index in fixed.items():
        check_index(x.buffer, axis, index, Analyzer())
    spans = {n: _span(*pair) for n, pair in enumerate(pairs) if n not in fixed}
    kept = iter(spans)
    # The axis of `x` that each axis of the result walks. A new one walks none.
    walked = [None if y is None else next(kept) for y in picks if isinstance(y, slice | None)]

    def element(i: Index) -> Expr:
        at = {n: i[walked.index(n)] * step + first for n, (first, step, _) in spans.items()}
        return x[[(at | fixed)[n] for n in range(x.rank)]]

    return compute([1 if n is None else spans[n][2] for n in walked], element)


def _for_each_axis(key: Sequence[Any], rank: int) -> list[Any]:
    """The key with whole slices for its `...`, or else for the axes that it leaves out."""
    dots = [n for n, pick in enumerate(key) if pick is ...]
    given = sum(pick is not None for pick in key) - len(dots)
    if len(dots) > 1:
        raise ModelError("a tensor's brackets hold ... more than once; keep one")
    if given > rank:
        raise ModelError(f"a tensor of rank {rank} is given {given} indices")
    at = dots[0] if dots else len(key)
    return [*key[:at], *[slice(None)] * (rank - given), *key[at + 1 :]]


def _is_whole(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _index(pick: Any, extent: int) -> Expr:
    if isinstance(pick, Dim) or (isinstance(pick, Expr) and pick.dtype == INDEX):
        return as_expr(pick)
    if not _is_whole(pick):
        raise ModelError(
            "a tensor takes whole numbers and indices, slices, ... and None in its brackets; make "
            "an index of an element with position, and pick by a list or a mask with compute"
        )
    number = int(pick)
    needed = max(number + 1, -number)
    if needed > capacity(extent):
        raise ModelError(f"the index {number} is out of range for an axis of {extent}")
    if isinstance(extent, Dim) and needed > extent.low:
        is_inside = as_expr(extent) >= needed
        require(compute((), lambda _: is_inside), f"the index {number} is out of range")
    return as_expr(number if number >= 0 else greatest(extent + number, 0))


def _span(part: slice, extent: int) -> tuple[int, int, int]:
    """The first position, the step and the count, as `slice.indices` has them for a fixed size."""
    ends = part.start, part.stop
    if not all(x is None or isinstance(x, Dim) or _is_whole(x) for x in ends):
        raise ModelError(
            "a slice's ends must be whole numbers or sizes; where an element gives one, use "
            "compute and position"
        )
    if not (part.step is None or (_is_whole(part.step) and part.step != 0)):
        raise ModelError("a slice's step must be a fixed whole number, and not 0")
    # Larger numbers mean the same, and might overflow an index.
    reach = capacity(extent) + 1
    step = max(-reach, min(int(part.step or 1), reach))
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def position(end: Any, default: int) -> int:
        if end is None:
            return default
        at = as_expr(end if isinstance(end, Dim) else max(-reach, min(int(end), reach)))
        return least(greatest(size_of(op("select", at < 0, at + extent, at)), low), high)

    first, stop = map(position, ends, (low, high) if step > 0 else (high, low))
    length = stop - first if step > 0 else first - stop
    return first, step, least(greatest((length + abs(step) - 1) // abs(step), 0), extent)
