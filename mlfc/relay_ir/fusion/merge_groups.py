"""Fills each vector with several groups of a convolution, where one group has too few filters.

The axes of the groups and of their filters become one. A vector of results then reads neighbouring
elements of the data in a fixed pattern, which is one load and one shuffle.
"""

from dataclasses import replace

from mlfc.target import Machine
from mlfc.tir.analysis.patterns import as_contraction, stride_along
from mlfc.tir.expr import Expr, Load, Var
from mlfc.tir.stage import Axis, Kernel

_MIN_LANES = 8
"""Machines with fewer have no masked load."""


def merge_groups(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel with its groups and their filters on one axis, if its groups are too narrow."""
    if machine.gpu or kernel.links or not _has_narrow_groups(kernel, machine):
        return kernel
    first, *epilogues = kernel.stages
    *outer, group, column = first.axes
    merged = Axis(group.name, group.extent * column.extent)
    axes = (*outer, merged)
    old: dict[Var, Expr] = {group: merged // column.extent, column: merged % column.extent}
    total = first.reindexed(axes, old)

    def in_place(load: Load) -> Expr:
        return total.output[axes] if load.buffer is first.output else load

    rest = (x.map_loads(in_place).reindexed(axes, old) for x in epilogues)
    return replace(kernel, stages=(total, *rest))


def _has_narrow_groups(kernel: Kernel, machine: Machine) -> bool:
    stage = kernel.stages[0]
    contraction = as_contraction(stage)
    if contraction is None or len(stage.axes) < 3 or not stage.value.dtype.is_float:
        return False
    (data, weights), (group, column) = contraction, stage.axes[-2:]
    lanes = machine.vector_bytes // stage.value.dtype.bytes
    return (
        lanes >= max(_MIN_LANES, 2 * column.extent)
        and lanes % column.extent == 0
        and weights.buffer in kernel.constants
        and group in weights.vars
        and column not in data.vars
        and 0 < (stride_along(stage, data, group) or 0) <= 2 * column.extent
        and all(x.axes == stage.axes for x in kernel.stages)
    )
