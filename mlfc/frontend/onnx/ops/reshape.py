"""Reshape, in whose shape 0 and -1 stand for other sizes, even where only a run gives them."""

import math
from collections.abc import Sequence

from mlfc.errors import ModelError
from mlfc.frontend.common.arguments import sizes
from mlfc.frontend.common.open_sizes import note_bound
from mlfc.frontend.onnx.ops.operands import expect_at_most
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors import operations
from mlfc.relay_ir.tensors.dim import Dim, greatest, is_dynamic, least, size_of
from mlfc.relay_ir.tensors.dynamic import either_size, only_if
from mlfc.relay_ir.tensors.operations import with_item
from mlfc.relay_ir.tensors.tensor import Shape, Tensor, can_happen, constant, expect, require
from mlfc.tir.dtype import INT64
from mlfc.tir.expr import FALSE, TRUE, ZERO, Expr, Op, as_expr, op
from mlfc.tir.visit import replace_node


@onnx_op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0, bound: Shape | None) -> Tensor:
    wanted = _by_cases(x.shape, sizes(shape, "shape", bound, floor=-1), bool(allowzero))
    if bound is not None and len(bound) == len(wanted):
        note_bound(wanted, bound)
        # The sizes that a run infers could otherwise ask for more room than a tensor may have.
        held = [least(n, b) if is_dynamic(n) else n for n, b in zip(wanted, bound, strict=True)]
        for size, limit in zip(wanted, held, strict=True):
            expect_at_most(size, limit, f"a result exceeds the bounds {bound}")
        wanted = held
    return operations.reshape(x, wanted)


def _by_cases(old: Shape, wanted: Sequence[int], allow_zero: bool) -> list[int]:
    """Takes apart a choice of shapes, so that a size has only the room that one of them needs."""
    flag = next((x for x in map(_choice_of_special, wanted) if x is not None), None)
    if flag is None:
        return _resolved(old, wanted, allow_zero)
    cases = []
    for value, test in ((TRUE, flag), (FALSE, ~flag)):
        chosen = [size_of(replace_node(as_expr(n), flag, value)) for n in wanted]
        with only_if(test):
            try:
                cases.append(_by_cases(old, chosen, allow_zero))
            except ModelError as error:
                require(constant(False), str(error))
                cases.append([0] * len(wanted))
    return [either_size(flag, a, b) for a, b in zip(*cases, strict=True)]


def _choice_of_special(size: int) -> Expr | None:
    """The condition, if the size is a choice of which one side may be 0 or -1."""
    match as_expr(size):
        case Op("select", (test, a, b)) if isinstance(size, Dim):
            return test if size.low < 0 or ZERO in (a, b) else None
    return None


def _resolved(old: Shape, wanted: Sequence[int], allow_zero: bool) -> list[int]:
    """The shape with the input's size for each 0, and for a -1 what the others leave."""
    total, problem = math.prod(old), f"a tensor of shape {old} cannot take the shape {wanted}"
    if not allow_zero:
        expect(0 not in wanted[len(old) :], problem)
        copied = (_copying(n, m, total) for n, m in zip(wanted, old, strict=False))
        wanted = [*copied, *wanted[len(old) :]]
    negative = [at for at, n in enumerate(wanted) if can_happen(as_expr(n) < 0)]
    expect_at_most(-sum(least(wanted[at], 0) for at in negative), 1, problem)
    given = [greatest(n, 0) if at in negative else n for at, n in enumerate(wanted)]
    shape = list(given)
    for at in [wanted.index(-1)] if -1 in wanted else negative:
        others = math.prod(with_item(given, at))
        expect(others != 0 and (is_dynamic(total, others) or total % others == 0), problem)
        shape[at] = either_size(as_expr(wanted[at]) < 0, total // others, given[at])
    return shape


def _copying(size: int, old: int, total: int) -> int:
    """The size, or `old` in the runs in which it is 0."""
    is_zero = op("eq", as_expr(size), 0)
    if not is_dynamic(size):
        return old if size == 0 else size
    if size == old or not can_happen(is_zero & (as_expr(old) > 0)):
        return size
    if can_happen(is_zero & (as_expr(total) > 0)):
        return either_size(is_zero, old, size)
    # One that is 0 only for an empty tensor is a real size, and later nodes must know it for that.
    sound = (constant(size, INT64) > 0) | (constant(old, INT64) <= 0)
    require(sound, "a size of 0 cannot copy the size of an empty input's axis")
    return size
