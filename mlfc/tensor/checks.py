"""Holds a user's stage to what compiled code assumes: indices in range, and no zero divisor."""

from functools import cache

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors.operations import DIVISION_BY_ZERO
from mlfc.relay_ir.tensors.tensor import Index, Tensor, compute, current_builder, require
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.expr import TRUE, Buffer, Expr, Load, Op, op
from mlfc.tir.stage import Reduce, extents
from mlfc.tir.visit import conjunction, substitute

_DIVISIONS = ("div", "floordiv", "mod")


def checked(result: Tensor) -> Tensor:
    """Refuse a read that may be out of range, and make a run fail that divides an integer by 0."""
    require_defined(where_defined(result))
    return result


def require_defined(defined: Tensor | None) -> None:
    """Make the run fail unless what `where_defined` gave holds everywhere."""
    if defined is not None:
        require(defined, DIVISION_BY_ZERO)


def where_defined(result: Tensor) -> Tensor | None:
    """Check the reads of its stage, and give the points that divide no integer by 0, if not all."""
    stage = current_builder().producers[result.buffer]
    if not all(x.vars.issubset(stage.all_axes) for x in stage.exprs):
        raise ModelError("an index is used outside its own compute or reduce; index each tensor")
    if not all(axis.extent for axis in stage.all_axes):
        return None
    value = op("guard", stage.where, stage.value, 0) if isinstance(stage, Reduce) else stage.value
    _check_reads(value, stage.analyzer, set())
    defined = stage.analyzer.simplify(op("guard", stage.domain, _is_defined(value), TRUE))

    def defined_at(index: Index) -> Expr:
        return substitute(defined, dict(zip(stage.all_axes, index, strict=True)))

    shape = (*result.shape, *extents(stage.all_axes[result.rank :]))
    return None if defined is TRUE else compute(shape, defined_at)


def check_index(buffer: Buffer, axis: int, index: Expr, analyzer: Analyzer) -> None:
    """Refuse an index that may lie outside that axis."""
    if not analyzer.proves((index >= 0) & (index < buffer.shape[axis])):
        raise ModelError(
            f"an index on axis {axis} of a tensor of shape {buffer.shape} may be out of range; "
            "guard it with where, or clamp it with position"
        )


def _negated(condition: Expr) -> Expr:
    match condition:
        case Op("or", (a, b)):
            return _negated(a) & _negated(b)
    return ~condition


def _check_reads(value: Expr, analyzer: Analyzer, seen: set[Expr]) -> None:
    if value in seen or not value.buffers:
        return
    seen.add(value)
    if isinstance(value, Op) and value.name == "guard":
        test, then, otherwise = value.args
        _check_reads(test, analyzer, seen)
        _check_reads(then, analyzer.assuming(test), set())
        _check_reads(otherwise, analyzer.assuming(_negated(test)), set())
        return
    if isinstance(value, Load):
        for axis, index in enumerate(value.indices):
            check_index(value.buffer, axis, index, analyzer)
    for arg in value.args:
        _check_reads(arg, analyzer, seen)


def _is_defined(root: Expr) -> Expr:
    """The condition that no integer is divided by zero, in the parts that are evaluated."""

    @cache
    def visit(value: Expr) -> Expr:
        parts = [visit(arg) for arg in value.args]
        match value:
            case Op("guard", (test, *_)):
                return parts[0] & op("guard", test, *parts[1:])
            case Op(name, (_, divisor)) if name in _DIVISIONS and not value.dtype.is_float:
                parts.append(op("ne", divisor, 0))
        return conjunction(parts)

    return visit(root)
