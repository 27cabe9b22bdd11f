"""The vocabulary in which `mlfc.register_op` takes an operator's computation.

The functions of values take whole tensors, which broadcast, or elements, which indexing a tensor
gives within `compute` and `reduce`. docs/custom-operators.md describes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mlfc.errors import ModelError
from mlfc.relay_ir import library, tensor
from mlfc.relay_ir.external import call_external
from mlfc.relay_ir.library import matmul, reshape, transpose
from mlfc.relay_ir.tensor import Tensor
from mlfc.tir import expr
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import FLOAT32, INDEX, INT64, DType
from mlfc.tir.expr import TRUE, Expr, Load, Op, Operand
from mlfc.tir.stage import Reduce

__all__ = [
    "Tensor", "TensorType", "call_packed", "cast", "compute", "constant", "equal", "erf", "exp",
    "floor", "log", "matmul", "maximum", "minimum", "position", "reduce", "reshape", "sqrt", "tanh",
    "transpose", "where",
]  # fmt: skip

_REDUCERS = {"sum": "add", "product": "mul", "min": "min", "max": "max"}


class TensorType(NamedTuple):
    """What a type relation takes and returns. `dtype` is a name, such as "float32"."""

    shape: tuple[int, ...]
    dtype: str


def compute(shape: Sequence[int], element: Callable[..., Expr]) -> Tensor:
    """The tensor whose element at `i, j, ...` is `element(i, j, ...)`."""
    return _checked(tensor.compute(shape, lambda i: _storable(element(*i))))


def reduce(
    reducer: str,
    shape: Sequence[int],
    over: Sequence[int],
    term: Callable[..., Expr],
    where: Callable[..., Expr] = lambda *_: TRUE,
) -> Tensor:
    """Combine terms. `term` and `where` get the indices of `shape`, then those of `over`."""
    if reducer not in _REDUCERS:
        raise ModelError(f"the reducer is {reducer!r}; choose one of {', '.join(_REDUCERS)}")
    return _checked(
        tensor.reduce(
            _REDUCERS[reducer],
            shape,
            over,
            lambda i, r: _storable(term(*i, *r)),
            lambda i, r: where(*i, *r),
        )
    )


def call_packed(name: str, *args: Tensor | int | float, returns: Any) -> Tensor:
    """The scalar, of the type `returns`, that an external packed function gives."""
    return call_external(name, args, _dtype(returns))


def constant(value: Any, dtype: Any = None) -> Tensor:
    return tensor.constant(np.array(value), None if dtype is None else _dtype(dtype))


def cast(x: Any, dtype: Any) -> Any:
    convert = library.cast if isinstance(x, Tensor) else expr.cast
    return convert(x, _dtype(dtype))


def position(value: Expr, extent: int) -> Expr:
    """An integer element as an index, clamped to an axis of `extent`."""
    return expr.op("min", expr.op("max", expr.cast(value, INDEX), 0), extent - 1)


def where(condition: Any, a: Any, b: Any) -> Any:
    """Of elements, only the chosen one is read, so the other may be outside its tensor."""
    if not isinstance(a, Tensor | Expr) and not isinstance(b, Tensor | Expr):
        dtype = FLOAT32 if isinstance(a + b, float) else INT64
        a = tensor.constant(a, dtype) if isinstance(condition, Tensor) else expr.const(a, dtype)
    return _apply("select" if isinstance(condition, Tensor) else "guard", condition, a, b)


def _apply(name: str, *operands: Any) -> Any:
    is_whole = any(isinstance(x, Tensor) for x in operands)
    return (tensor.primitive if is_whole else expr.op)(name, *operands)


def _of_floats(name: str, x: Any) -> Any:
    if not x.dtype.is_float:
        raise ModelError(f"{name} takes floats, not {x.dtype}; convert with cast")
    return _apply(name, x)


maximum, minimum, equal = (partial(_apply, name) for name in ("max", "min", "eq"))
exp, log, sqrt, tanh, erf, floor = (
    partial(_of_floats, name) for name in ("exp", "log", "sqrt", "tanh", "erf", "floor")
)


def _dtype(dtype: Any) -> DType:
    return dtype if isinstance(dtype, DType) else DType.of(dtype)


def _storable(value: Operand) -> Expr:
    if not isinstance(value, Expr):
        raise ModelError(f"an element is a {type(value).__name__}; index a tensor to get one")
    return expr.cast(value, INT64) if value.dtype == INDEX else value


def _checked(result: Tensor) -> Tensor:
    """Compiled code trusts its indices, so one that may be out of range is refused here."""
    stage = tensor.current_builder().producers[result.buffer]
    if all(axis.extent for axis in stage.all_axes):
        counted = stage.where if isinstance(stage, Reduce) else TRUE
        _check_reads(counted, stage.analyzer, set())
        _check_reads(stage.value, stage.analyzer.assuming(counted), set())
    return result


def _check_reads(value: Expr, analyzer: Analyzer, seen: set[Expr]) -> None:
    if value in seen or not value.buffers:
        return
    seen.add(value)
    if isinstance(value, Op) and value.name == "guard":
        test, then, otherwise = value.args
        _check_reads(test, analyzer, seen)
        _check_reads(then, analyzer.assuming(test), set())
        _check_reads(otherwise, analyzer.assuming(~test), set())
        return
    if isinstance(value, Load):
        for axis, (index, extent) in enumerate(zip(value.indices, value.buffer.shape, strict=True)):
            if index.dtype != INDEX or not analyzer.proves((index >= 0) & (index < extent)):
                raise ModelError(
                    f"an index on axis {axis} of a tensor of shape {value.buffer.shape} may be out "
                    "of range; guard it with where, or clamp it with position"
                )
    for arg in value.args:
        _check_reads(arg, analyzer, seen)
