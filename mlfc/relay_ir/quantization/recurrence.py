"""A recurrent layer's loop over time in integers, where its input and its weights are quantised."""

import math
from dataclasses import replace

import numpy as np

from mlfc.relay_ir.quantization.conversions import is_choice
from mlfc.relay_ir.quantization.rewritten import FixedTensor, Rewritten
from mlfc.relay_ir.quantization.scaled_sums import INT32_LIMIT, ScaledSumParser
from mlfc.relay_ir.tensors.dim import capacity
from mlfc.relay_ir.tensors.fixed_point import Multiplier, multiply
from mlfc.relay_ir.tensors.nn.cells import Cell
from mlfc.relay_ir.tensors.nn.fixed_cells import MAX_FACTOR, ONE, FixedCell
from mlfc.relay_ir.tensors.nn.integer_products import narrowest_type
from mlfc.relay_ir.tensors.nn.recurrent import Recurrence
from mlfc.relay_ir.tensors.tensor import Tensor, constant, current_builder
from mlfc.tir.dtype import INT32, Array
from mlfc.tir.expr import Expr, op

# With `MAX_FACTOR`, these keep the sum that enters a gate within 32 bits.
_MAX_INPUT, _MAX_PEEPHOLE = 2**14, 4


def integer_recurrence(layer: Recurrence, graph: Rewritten) -> FixedTensor | None:
    """Adds the loop to the active builder, unless an operand is no integer or is out of range."""
    given = [_converted(x, graph) for x in (layer.projected, *layer.states)]
    found = [x for x in given if x and x[1] < _MAX_INPUT]
    if len(found) < len(given) or not layer.direction.is_usual:
        return None
    (projected, *states), (_, *bounds) = zip(*found, strict=True)
    if max(bounds) >= MAX_FACTOR or not (cell := _cell(layer.cell, max(bounds[0], 1), graph)):
        return None
    rows = layer._replace(cell=cell, projected=projected, states=states).over_time()
    # Each step adds at most 1 to the memory.
    bound = min(max(bounds) + capacity(layer.steps), MAX_FACTOR) + 2
    return FixedTensor(rows.buffer, 1 / ONE, math.ceil(bound * ONE))


def _converted(x: Tensor, graph: Rewritten) -> tuple[Tensor, float] | None:
    """The tensor in a cell's fixed point, and a bound on its real values."""
    node = graph.inlined.get(x.buffer)
    if not (node and (found := _fixed(node.stage.value, graph.reader(node.stage)))):
        return None
    output = replace(x.buffer, dtype=INT32)
    current_builder().add(replace(node.stage, outputs=(output,), values=(found[0],)))
    return Tensor(output, x.dynamic_shape), found[1]


def _fixed(value: Expr, reader: ScaledSumParser) -> tuple[Expr, float] | None:
    if is_choice(value):
        a, b = (_fixed(arm, reader) for arm in value.args[1:])
        return a and b and (op("guard", value.args[0], a[0], b[0]), max(a[1], b[1]))
    scope, real = reader.scope, reader.fixed(value)
    if not (real and real.is_finite):
        return None
    if any(x.count is not None or x.scale.min() < 0 for x in real.terms):
        return None
    total = scope.expr(np.rint(real.offset * ONE).astype(np.int64), INT32)
    for term in real.terms:
        by = Multiplier.of(term.scale * ONE)
        total = multiply(term.centred(scope), by, scope.expr, reach=term.reach) + total
    return total, np.abs(real.offset).max() + sum(x.reach * x.scale.max() for x in real.terms)


def _values(x: Tensor, graph: Rewritten) -> Array | None:
    """Those of a constant."""
    node = graph.inlined.get(x.buffer)
    real = node and graph.reader(node.stage).fixed(node.stage.value)
    return np.broadcast_to(real.offset, x.shape) if real and not real.terms else None


def _cell(cell: Cell, bound: float, graph: Rewritten) -> FixedCell | None:
    """`bound` is that of the state which the weights multiply."""
    if not (node := graph.inlined.get(cell.weights.buffer)):
        return None
    reader, bias = graph.reader(node.stage), _values(cell.bias, graph)
    peepholes = _values(cell.peepholes, graph) if cell.peepholes else np.zeros(1)
    term = reader.term(node.stage.value)
    if not (term and reader.scope.is_constant(term.steps)) or bias is None or peepholes is None:
        return None
    weights = reader.scope.array(term.steps).astype(np.int64) - term.zero
    weights, scales = (np.broadcast_to(x, cell.weights.shape) for x in (weights, term.scale))
    sizes, scales = np.abs(weights).sum(1), scales[:, 0]
    if not (
        math.prod(term.scale.shape[1:]) == 1
        and scales.min() >= 0
        and (sizes * scales * bound + np.abs(bias)).max() < MAX_FACTOR
        and np.abs(peepholes).max() <= _MAX_PEEPHOLE
        and abs(cell.clip or 0) <= _MAX_INPUT
    ):
        return None
    # The state must fit 16 bits, and its sums 32.
    most = min(2**15, INT32_LIMIT / (sizes.max() + 1) - 2)
    if most < 2**10:
        return None

    def fixed(values: Array) -> Tensor:
        return constant(np.rint(values * ONE), INT32)

    return FixedCell(
        constant(np.array(weights, narrowest_type(weights).numpy, order="C")),
        fixed(bias),
        cell.peepholes and fixed(peepholes),
        (),
        None if cell.clip is None else round(cell.clip * ONE),
        1,
        scales,
        math.ceil(math.log2(bound * ONE / most)),
    )
