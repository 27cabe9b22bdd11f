"""Ends the tails of GELU and SiLU at zero, before they reach the subnormal floats.

Trained networks go that far below zero, and an Intel core takes over a hundred cycles for each
product with a subnormal operand or result. What is cut is under 1e-24.
"""

import functools
import math
from dataclasses import replace

from mlfc.relay_ir.graph import Graph
from mlfc.relay_ir.tensors.nn.activations import NORMAL_TAIL, normal_distribution
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import Const, Expr, Op, const, op
from mlfc.tir.instructions.approximations import exp_within_range
from mlfc.tir.stage import Map, Stage
from mlfc.tir.visit import walk

_GELU_END = 11.0
_SIGMOID_END = 64.0


def cut_tails(graph: Graph) -> Graph:
    """The graph with each gate of that kind in a form that is zero from some point on."""
    return replace(graph, nodes=tuple(x.with_stage(_without_tails(x.stage)) for x in graph.nodes))


def _without_tails(stage: Stage) -> Stage:
    # Outermost first, so that a replacement leaves the nodes that are still to come as they are.
    for node in reversed(list(walk(*stage.values))) if isinstance(stage, Map) else ():
        match node:
            case Op("mul", (x, gate)) if node.dtype == FLOAT32:
                if (cut := _cut(gate, x)) is not gate:
                    stage = stage.replacing(node, x * cut)
    return stage


def _cut(gate: Expr, x: Expr) -> Expr:
    match gate:
        case Op("select", (Op("lt", (y, _)), *_)) if y is x and gate is normal_distribution(x):
            return _normal_distribution(x)
        case Op("div", (Const(1) as one, Op("add", (Const(1), Op("exp", (y,)))))):
            return one / (one + op("exp", op("select", y > _SIGMOID_END, math.inf, y)))
    return gate


def _normal_distribution(x: Expr) -> Expr:
    """Within the cut, the exponential needs no test of its range."""
    size = op("min", op("abs", x), _GELU_END)
    t = 4 / (size + 4)
    terms = (const(n, FLOAT32) for n in reversed(NORMAL_TAIL))
    ratio = functools.reduce(lambda so_far, n: op("fma", so_far, t, n), terms) * t
    tail = op("select", size < _GELU_END, exp_within_range(size * size * -0.5) * ratio, 0)
    return op("select", x < 0, tail, 1 - tail)
