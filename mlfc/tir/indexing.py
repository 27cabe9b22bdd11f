"""Row-major offsets, and the affine structure of an index."""

import math
from collections.abc import Sequence

from mlfc.tir.expr import ZERO, Const, Expr, Load, Var, linear, terms_of


def strides(shape: Sequence[int]) -> list[int]:
    """How many elements a step along each axis moves, in row-major order."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ravel(indices: Sequence[Expr], shape: Sequence[int]) -> Expr:
    """The row-major offset of `indices` in `shape`. A size may be known only at run time."""
    pairs = zip(indices, strides(shape), strict=True)
    return linear((i, n) if type(n) is int else (i * n, 1) for i, n in pairs)


def unravel(offset: Expr, shape: Sequence[int]) -> tuple[Expr, ...]:
    """The indices of an offset that lies inside `shape`."""
    size = math.prod(shape)
    indices: list[Expr] = []
    for extent, stride in zip(shape, strides(shape), strict=True):
        if extent == 1 or size == 0:
            indices.append(ZERO)
        else:
            indices.append(
                offset // stride if extent * stride == size else offset // stride % extent
            )
    return tuple(indices)


def offset_of(load: Load) -> Expr:
    """The row-major offset, in elements, that a load reads in its buffer."""
    return ravel(load.indices, load.buffer.shape)


def fixed_position(load: Load) -> tuple[int, ...] | None:
    """The load's indices, if they are constants in range. Under a guard they may be outside it."""
    pairs = zip(load.indices, load.buffer.shape, strict=True)
    at = tuple(x.value for x, extent in pairs if isinstance(x, Const) and 0 <= x.value < extent)
    return at if len(at) == len(load.indices) else None


def coefficient(index: Expr, var: Var) -> int | None:
    """How far `index` moves when `var` grows by one, or None if that is not a constant."""
    found = 0
    for atom, factor in terms_of(index)[0]:
        if atom is var:
            found = factor
        elif var in atom.vars:
            return None
    return found


def is_affine(index: Expr) -> bool:
    """Whether the index is a constant plus multiples of variables."""
    return all(isinstance(atom, Var) for atom, _ in terms_of(index)[0])


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up to an integer."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `a`."""
    return ceil_div(a, multiple) * multiple
