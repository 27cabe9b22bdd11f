"""Lets products of float32 take their operands in 16 bits, where the user has allowed that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from mlfc.relay_ir.graph import Graph, Node
from mlfc.tir import primitives
from mlfc.tir.analysis.patterns import as_contraction
from mlfc.tir.dtype import FLOAT32, Array, DType
from mlfc.tir.expr import Buffer, cast, op
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS, ROUNDINGS
from mlfc.tir.scheduling.matmul import as_matmul
from mlfc.tir.scheduling.matrix_tiles import best_product
from mlfc.tir.stage import Stage, make_axes, make_map, positions


def narrow_products(graph: Graph, dtype: DType) -> Graph:
    """The graph with each contraction reading rounded copies. Its sums are still float32."""
    constants, nodes = dict(graph.constants), list[Node]()
    narrow: dict[Buffer, Buffer] = {}
    producers = {x: node for node in graph.nodes for x in node.stage.outputs}
    for node in graph.nodes:
        stage = node.stage
        operands = as_contraction(stage) if _can_narrow(stage, dtype, graph.constants) else None
        for load in dict.fromkeys(operands or ()):
            if (wide := load.buffer) not in narrow:
                axes = make_axes(wide.shape)
                copy = make_map(wide.name, axes, cast(wide[positions(axes)], dtype))
                narrow[wide] = copy.output
                if wide in constants:
                    constants[copy.output] = primitives.apply("cast", dtype, constants[wide])
                else:
                    nodes.append(Node(copy, producers.get(wide, node).origins))
            stage = stage.replacing(load, cast(narrow[wide][load.indices], FLOAT32))
        nodes.append(node.with_stage(stage))
    return replace(graph, constants=constants, nodes=tuple(nodes))


def round_operands(graph: Graph, instructions: Sequence[str]) -> Graph:
    """The graph with rounded factors in each product that a CPU's instructions would speed up.

    Its kernel packs both factors anyway, so no tensor changes its type.
    """
    dtype = MATRIX_PRODUCTS[instructions[0]].data
    rounding = next(name for name, x in ROUNDINGS.items() if x == dtype)

    def rounded(node: Node) -> Node:
        if not _can_narrow(stage := node.stage, dtype, graph.constants):
            return node
        stage = replace(stage, values=(op("mul", *(op(rounding, x) for x in stage.value.args)),))
        matmul = as_matmul([stage], graph.constants)
        pays = matmul and best_product(instructions, matmul, graph.constants)
        return node.with_stage(stage) if pays else node

    return replace(graph, nodes=tuple(map(rounded, graph.nodes)))


def _can_narrow(stage: Stage, dtype: DType, constants: Mapping[Buffer, Array]) -> bool:
    """Not if weights would overflow, or are so small that they would lose more than rounding."""
    operands = as_contraction(stage)
    if not operands or stage.value.dtype != FLOAT32 or {*stage.value.args} != {*operands}:
        return False
    arrays = (constants[x.buffer] for x in operands if x.buffer in constants)
    least, greatest = float(ml_dtypes.finfo(dtype.numpy).smallest_normal), dtype.finite_limits[1]
    return all(x.size and least <= np.abs(x).mean() and np.abs(x).max() <= greatest for x in arrays)
