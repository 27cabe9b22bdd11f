"""Checks the shapes of operands, whether their sizes are fixed or vary from run to run."""

from mlfc.relay_ir.tensors.dim import is_dynamic
from mlfc.relay_ir.tensors.dynamic import resized
from mlfc.relay_ir.tensors.tensor import Shape, Tensor, compute, expect, require, same_size
from mlfc.tir.expr import as_expr


def of_shape(x: Tensor, shape: Shape, what: str) -> Tensor:
    """The operand, which must have `shape`. Where only a run can tell, that run checks."""
    pairs = zip(x.shape, shape, strict=False)
    fits = x.rank == len(shape) and all(a == b or is_dynamic(a, b) for a, b in pairs)
    expect(fits, f"{what} has the shape {x.shape}, not {shape}")
    return resized(x, tuple(map(same_size, x.shape, shape)))


def expect_at_most(size: int, limit: int, problem: str) -> None:
    """Refuse a size that exceeds the limit. Where only a run can tell, that run checks."""
    if is_dynamic(size, limit) or size > limit:
        require(compute((), lambda _: as_expr(size) <= as_expr(limit)), problem)
