"""Recognises the stages that quantise, that dequantise, and that only move values about."""

from typing import NamedTuple

from mlfc.relay_ir.constants import Constants
from mlfc.tir.dtype import INT32
from mlfc.tir.expr import Const, Expr, Load, Op
from mlfc.tir.stage import Map, Reduce, Stage
from mlfc.tir.visit import walk


class Conversion(NamedTuple):
    """What a quantiser or a dequantiser converts, with its scale and its zero point."""

    operand: Expr
    scale: Expr
    zero: Expr


def as_quantize(stage: Stage) -> Conversion | None:
    """The parts of a map `round(x / scale) + zero` to at most 16 bits, if the stage is one."""
    match stage.values:
        case (Op("cast", (Op("add", (Op("round", (Op("div", (x, scale)),)), zero)),)) as result,):
            if isinstance(stage, Map) and result.dtype.kind in ("int", "uint"):
                return Conversion(x, scale, zero) if result.dtype.bits <= 16 else None
    return None


def as_dequantize(stage: Stage) -> Conversion | None:
    """The parts of a map `(x - zero) * scale` from integers to floats, if the stage is one."""
    match stage.values:
        case (Op("mul", (Op("cast", (Op("sub", (x, zero)),)), Load() as scale)),):
            if isinstance(stage, Map) and x.dtype == INT32 and scale.dtype.is_float:
                return Conversion(x, scale, zero)
    return None


def uniform_parameters(conversion: Conversion, known: Constants) -> tuple[float, int] | None:
    """The scale and zero point, if they are known and the whole tensor shares them."""
    scale, zero = (_uniform(x, known) for x in (conversion.scale, conversion.zero))
    return None if scale is None or zero is None else (float(scale), int(zero))


def _uniform(parameter: Expr, known: Constants) -> float | None:
    match parameter:
        case Const(value):
            return float(value)
        case Op("cast", (x,)):
            return _uniform(x, known)
        case Load(buffer) if buffer in known and buffer.size:
            values = known[buffer]
            return float(values.flat[0]) if values.min() == values.max() else None
    return None


def is_choice(value: Expr) -> bool:
    """Whether `value` is one of two others, by a test that looks at no float."""
    if not isinstance(value, Op) or value.name not in ("guard", "select"):
        return False
    return not any(x.dtype.is_float for x in walk(value.args[0]))


def picked_by(stage: Stage) -> list[Expr] | None:
    """For a stage such as a view, a concatenation or a max pool, the values that it picks among."""
    extreme = isinstance(stage, Reduce) and stage.reducer in ("min", "max")
    if len(stage.values) != 1 or not (extreme or isinstance(stage, Map)):
        return None
    picked, pending = [], [stage.value]
    while pending:
        if is_choice(value := pending.pop()):
            pending += value.args[1:]
        else:
            picked.append(value)
    return picked if all(isinstance(x, Load | Const) for x in picked) else None
