"""Maps that compute small blocks, each position of a block by its own formula.

Winograd's transforms are such maps. `by_position` writes the form, and `blocks_of` finds it again
after passes have renamed and merged the axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mlfc.tir.analysis.patterns import last_axis
from mlfc.tir.expr import Const, Expr, Op, op
from mlfc.tir.stage import Axis, Map, Stage
from mlfc.tir.visit import walk

_MAX_SIDE = 8
_MAX_AXES = 2


@dataclass(frozen=True)
class Blocks:
    """How a map is cut into blocks. It is false for a stage that has none."""

    sides: Mapping[Axis, int]

    def __bool__(self) -> bool:
        return bool(self.sides)

    def side(self, axis: Axis) -> int:
        return self.sides.get(axis, 1)


def by_position(axis: Axis, formulas: Sequence[Expr]) -> Expr:
    """The formulas in turn along `axis`. Unrolling a block makes the choice constant."""
    position = axis if axis.extent == len(formulas) else axis % len(formulas)
    *others, value = formulas
    for number, formula in reversed(list(enumerate(others))):
        value = op("select", op("eq", position, number), formula, value)
    return value


def blocks_of(stage: Stage) -> Blocks:
    """The blocks that `by_position` made in the stage, if they can be unrolled around a vector."""
    sides: dict[Axis, int] = {}
    for node in walk(stage.value) if isinstance(stage, Map) else ():
        match node:
            case Op("select", (Op("eq", (Axis() as axis, Const())), *_)):
                sides[axis] = axis.extent
            case Op("select", (Op("eq", (Op("mod", (Axis() as axis, Const(side))), Const())), *_)):
                sides[axis] = side
    small = len(sides) <= _MAX_AXES and all(side <= _MAX_SIDE for side in sides.values())
    return Blocks(sides if small and last_axis(stage) not in sides else {})
