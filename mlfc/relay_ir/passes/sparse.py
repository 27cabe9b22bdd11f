"""Skips the zero blocks of a pruned matrix, where that is expected to be faster.

The columns are cut into blocks about a vector wide. Each block keeps a list of the rows in which it
has a weight, and its sum runs over that list alone.
"""

import math
from dataclasses import replace

import numpy as np

from mlfc.relay_ir.graph import Graph
from mlfc.relay_ir.passes.layout import assign_layouts
from mlfc.target import Machine
from mlfc.tir.dtype import INDEX, INT32, Array, DType
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import TRUE, ZERO, Buffer, cast
from mlfc.tir.patterns import as_contraction, last_axis
from mlfc.tir.stage import Axis, Reduce, Stage, make_map
from mlfc.tir.visit import substitute

_MIN_WEIGHTS = 1 << 12
_MAX_COST = 0.55
"""As a share of the dense kernel's multiplications. The sparse kernel loads more for each."""


def use_sparsity(graph: Graph, machine: Machine) -> Graph:
    constants, lanes = dict(graph.constants), max(1, machine.vector_bytes // 4)
    nodes = tuple(x.with_stage(_sparse(x.stage, lanes, constants) or x.stage) for x in graph.nodes)
    if nodes == graph.nodes:
        return graph
    # This gives the blocks an axis of their own, in each product and in its epilogue.
    return assign_layouts(replace(graph, constants=constants, nodes=nodes))


def _sparse(stage: Stage, lanes: int, constants: dict[Buffer, Array]) -> Reduce | None:
    contraction, column = as_contraction(stage), last_axis(stage)
    if not (contraction and isinstance(stage, Reduce) and stage.where is TRUE):
        return None
    data, weights = contraction
    depths = [axis for axis in stage.over if axis.extent > 1]
    if column is None or len(depths) != 1 or weights.vars != {column, *depths}:
        return None
    if set(stage.value.args) != {data, weights} or column in data.vars:
        return None
    stored = constants.get(weights.buffer)
    if stored is None or stored.size < _MIN_WEIGHTS:
        return None
    if np.count_nonzero(stored) > _MAX_COST * stored.size:
        return None
    (matrix,) = evaluate_stage(make_map("matrix", [column, *depths], weights), constants)

    def kept(width: int) -> Array:
        return np.asarray(matrix.reshape(-1, width, matrix.shape[1]).any(axis=1))

    def cost(width: int) -> float:
        # Each row of a block also loads its index and its data.
        return float(kept(width).mean() * (max(width, lanes) + lanes / 8) / width)

    widths = {math.gcd(column.extent, max(1, lanes * n // 4)) for n in (1, 2, 4, 8, 16)} - {1}
    width = min(sorted(widths), key=cost, default=None)
    if width is None or cost(width) > _MAX_COST:
        return None

    counts = kept(width).sum(axis=1)
    entry = Axis("entry", max(2, int(counts.max())))
    rows = np.argsort(~kept(width), axis=1, kind="stable")[:, : entry.extent]
    blocks = matrix.reshape(-1, width, matrix.shape[1]).transpose(0, 2, 1)

    def table(values: Array, dtype: DType) -> Buffer:
        buffer = Buffer("constant", values.shape, dtype)
        constants[buffer] = np.ascontiguousarray(values, dtype.numpy)
        return buffer

    block = column // width
    packed = table(np.take_along_axis(blocks, rows[..., None], axis=1), weights.dtype)
    row = cast(table(rows, INT32)[block, entry], INDEX)
    picked = substitute(data, {**dict.fromkeys(stage.over, ZERO), depths[0]: row})
    value = picked * packed[block, entry, column % width]
    present = entry < cast(table(counts, INT32)[block], INDEX)
    return replace(stage, values=(value,), over=(entry,), where=present)
