"""Moves between a stage's constant expressions and NumPy arrays that broadcast over its axes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mlfc.relay_ir.constants import Constants
from mlfc.tir.dtype import Array, DType
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import Buffer, Expr, const
from mlfc.tir.stage import Axis, make_map


@dataclass(frozen=True)
class StageConstants:
    """Turns the constant expressions over a stage's axes into arrays, and back."""

    axes: Sequence[Axis]
    known: Constants
    made: dict[Buffer, Array]
    """Receives each constant that is made here."""

    def is_constant(self, expr: Expr) -> bool:
        return all(buffer in self.known for buffer in expr.buffers)

    def array(self, expr: Expr) -> Array:
        """The values of a constant expression, with extent 1 wherever they do not change."""
        stage = make_map("constant", [axis for axis in self.axes if axis in expr.vars], expr)
        (values,) = evaluate_stage(stage, {x: self.known[x] for x in stage.inputs})
        return _compact(values.reshape([x.extent if x in expr.vars else 1 for x in self.axes]))

    def expr(self, values: ArrayLike, dtype: DType) -> Expr:
        """Integers wrap to `dtype`, as the sums that they are part of do."""
        array = _compact(np.asarray(values))
        if array.size == 1:
            return const(array.astype(dtype.numpy).item(), dtype)
        axes = [axis for axis, extent in zip(self.axes, array.shape, strict=True) if extent > 1]
        return self.table(array.squeeze(), dtype)[axes]

    def table(self, values: Array, dtype: DType) -> Buffer:
        buffer = Buffer("constant", values.shape, dtype)
        self.made[buffer] = self.known[buffer] = np.asarray(values, dtype.numpy, order="C")
        return buffer


def _compact(array: Array) -> Array:
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if array.shape[axis] > 1 and np.all(array == first):
            array = first
    return array
