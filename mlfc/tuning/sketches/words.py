"""Says which kernels a microcontroller's integer vectors can run, four channels at a time."""

from collections.abc import Container

from mlfc.tir.analysis.patterns import as_contraction, stride_along
from mlfc.tir.dtype import INT8, INT32, UINT8
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op
from mlfc.tir.stage import Kernel, Map, Reduce, Stage

_OPERATIONS = ("add", "sub", "mul", "and", "min", "max", "mul_high")


def runs_in_words(kernel: Kernel) -> bool:
    """Whether it is a map, or a sum with an epilogue, of int32 arithmetic on dense channels."""
    first, last = kernel.stages[0], kernel.stages[-1]
    sums = isinstance(first, Reduce) and first.reducer == "add"
    if not (sums or isinstance(first, Map)) or len(kernel.stages) > 1 + sums:
        return False
    if not first.axes or first.axes != last.axes:
        return False
    if isinstance(first, Reduce) and first.axes[-1] in first.where.vars:
        return False
    return all(_is_stored_from_words(stage, kernel.constants) for stage in kernel.stages)


def _is_stored_from_words(stage: Stage, constants: Container[Buffer]) -> bool:
    column, contraction = stage.axes[-1], as_contraction(stage)

    def is_dense(load: Load) -> bool:
        packed = contraction and load is contraction.weights and load.buffer in constants
        return bool(packed) or stride_along(stage, load, column) == 1

    def is_word(expr: Expr) -> bool:
        match expr:
            case _ if expr.dtype != INT32 or column not in expr.vars:
                return expr.dtype == INT32
            case Load() as load:
                return is_dense(load)
            case Op("cast", (Load() as load,)):
                return load.dtype in (INT8, UINT8) and is_dense(load)
            case Op("shr", (a, Const(count))):
                return 0 <= count < 32 and is_word(a)
            case Op(name, args):
                return name in _OPERATIONS and all(map(is_word, args))
        return False

    match stage.value:
        case Op("cast", (value,)) if stage.value.dtype in (INT8, UINT8) and column in value.vars:
            return isinstance(stage, Map) and is_word(value)
    return is_word(stage.value)
