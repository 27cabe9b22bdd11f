"""Computes 3x3 convolutions by Winograd's method, where that is expected to be faster.

F(m, 3) gives an m x m tile from (m + 2)**2 products instead of 9 m**2. A convolution becomes a map
that transforms tiles of the image, a batch of matrix products, and a map that transforms back.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce

import numpy as np

from mlfc.relay_ir.graph import Graph, Node, merge_origins
from mlfc.relay_ir.library import MAX_OPERANDS
from mlfc.target import Machine
from mlfc.tir.dtype import FLOAT32, Array
from mlfc.tir.evaluate import evaluate_stage
from mlfc.tir.expr import TRUE, ZERO, Buffer, Expr, Load, Op, Var, op
from mlfc.tir.indexing import ceil_div, coefficient, round_up
from mlfc.tir.patterns import as_contraction, last_axis, reads_in_place, stride_along
from mlfc.tir.stage import Axis, Map, Reduce, Stage, element_of, extents, make_map, positions
from mlfc.tir.visit import conjuncts, substitute

_TAPS = 3
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 2, -2), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}
"""Where the polynomials are evaluated, besides infinity. Larger tiles lose too much precision."""

_MEMORY_BYTES_PER_CYCLE = 8
_TRANSFORM_CYCLES = {2: 4.5, 4: 5.5, 6: 7.5}
"""For each 64 bytes of a transformed tile, with writing it and reading it back."""
_MIN_GAIN = 1.1


@dataclass(frozen=True)
class _Convolution:
    stage: Reduce
    data: Load
    weights: Load
    window: tuple[tuple[Axis, Axis], ...]
    """Twice: an axis of the image, and the tap that slides along it."""
    batch: tuple[Axis, ...]
    channel: Axis
    filter: Axis


def use_winograd(graph: Graph, machine: Machine) -> Graph:
    constants = dict(graph.constants)
    reductions = (node for node in graph.nodes if isinstance(node.stage, Reduce))
    reduced = {node.stage.output for node in reductions if len(graph.readers_of(node)) == 1}
    changed: dict[Node, list[Node]] = {}
    for node in graph.nodes if machine.vector_bytes else ():
        convolution = _recognize(node.stage, graph)
        size = convolution and _best_size(convolution, machine)
        if not convolution or not size:
            continue
        *stages, result = _transformed(convolution, size, constants)
        changed[node] = [node.with_stage(stage) for stage in stages]
        reader, *others = graph.readers_of(node) or [node]
        if others or result.output in graph.results or not _absorbs(reader.stage, result, reduced):
            changed[node].append(node.with_stage(result))
        else:
            (load,) = (x for x in reader.stage.loads if x.buffer is result.output)
            inlined = reader.stage.replacing(load, element_of(result, load.indices))
            changed[reader] = [Node(inlined, merge_origins([node, reader]))]
    nodes = tuple(new for node in graph.nodes for new in changed.get(node, [node]))
    return replace(graph, constants=constants, nodes=nodes)


def _absorbs(reader: Stage, result: Stage, reduced: set[Buffer]) -> bool:
    """Whether the reader is an epilogue, and of no other reduction."""
    return (
        isinstance(reader, Map)
        and len(reader.inputs) <= MAX_OPERANDS
        and reduced.intersection(reader.inputs) == {result.output}
        and all(reads_in_place(reader, x) for x in reader.loads if x.buffer is result.output)
    )


def _recognize(stage: Stage, graph: Graph) -> _Convolution | None:
    contraction, filter_axis = as_contraction(stage), last_axis(stage)
    if not (contraction and isinstance(stage, Reduce) and filter_axis is not None):
        return None
    data, weights = contraction
    if stage.value.dtype != FLOAT32 or {data, weights} != set(stage.value.args):
        return None
    if weights.buffer not in graph.constants or stage.where.buffers or stage.domain is not TRUE:
        return None
    bounds = [x.args[1] for x in conjuncts(stage.where) if isinstance(x, Op) and x.name == "le"]
    indices = [*data.indices, *bounds]
    shared = [x for x in stage.axes if x.extent > 1 and x is not filter_axis]
    window = tuple(
        (axis, tap)
        for axis in shared
        for tap in stage.over
        if tap.extent == _TAPS and axis in data.vars
        if all(coefficient(x, axis) == coefficient(x, tap) is not None for x in indices)
    )
    sliding = Counter(axis for pair in window for axis in pair)
    channels = [x for x in stage.over if x.extent > 1 and x not in sliding]
    if len(window) != 2 or len(sliding) != 4 or len(channels) != 1:
        return None
    if len(bounds) != len(conjuncts(stage.where)) or not stage.where.vars <= sliding.keys():
        return None
    if filter_axis in data.vars or not weights.vars.isdisjoint(shared):
        return None
    if stride_along(stage, data, channels[0]) != 1:
        return None
    batch = tuple(x for x in shared if x not in sliding)
    return _Convolution(stage, data, weights, window, batch, channels[0], filter_axis)


def _best_size(conv: _Convolution, machine: Machine) -> int | None:
    lanes = machine.vector_bytes // 4
    images, image = math.prod(extents(conv.batch)), [axis.extent for axis, _ in conv.window]
    channels, filters = conv.channel.extent, round_up(conv.filter.extent, lanes)

    def product_cycles(rows: float, matrices: int) -> float:
        weights = matrices * channels * filters
        arithmetic = rows * weights / (lanes * machine.fma_per_cycle)
        # Weights come from main memory, behind the arithmetic as far as prefetching manages.
        longer, shorter = sorted([arithmetic, 4 * weights / _MEMORY_BYTES_PER_CYCLE], reverse=True)
        return longer + 0.3 * shorter

    def cycles(size: int) -> float:
        tiles, matrices = images * math.prod(ceil_div(n, size) for n in image), (size + 2) ** 2
        lines = tiles * matrices * (round_up(channels, lanes) + filters) / 16
        narrow = max(1, 16 / lanes / 1.5)
        return product_cycles(tiles, matrices) + lines * _TRANSFORM_CYCLES[size] * narrow

    # A tap in the padding is skipped, which is a third of the work along each edge.
    direct = product_cycles(images * math.prod(n - 2 / 3 for n in image), _TAPS**2)
    best = min(_POINTS, key=cycles)
    return best if cycles(best) * _MIN_GAIN < direct else None


@cache
def _matrices(size: int) -> tuple[Array, Array, Array]:
    """The transforms of the image, of the weights and of the result, by Toom and Cook's method."""
    points = np.array(_POINTS[size], np.float64)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]])
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return image, evaluation(_TAPS) / np.array([*scales, 1])[:, None], evaluation(size).T


def _weighted_sum(terms: Sequence[tuple[float, Expr]]) -> tuple[float, Expr]:
    """The sum, as a factor and a value whose first term has weight 1. Multiples so share code."""
    (scale, total), *rest = terms
    for weight, value in rest:
        ratio = weight / scale
        if abs(ratio) == 1:
            total = total + value if ratio > 0 else total - value
        else:
            total = op("fma", value, ratio, total)
    return scale, total


def _apply(matrix: Array, values: Sequence[Expr], row: Expr, *, by_parity: bool) -> Expr:
    """One row of `matrix @ values`, picked by an index that the schedule will make constant.

    The points come in pairs of opposite sign. Grouping the terms by parity, or else by pairs, lets
    the rows share most of their additions.
    """

    def group(column: int) -> int:
        return column % 2 if by_parity else (column + 1) // 2

    results = []
    for weights in matrix:
        used = [n for n, weight in enumerate(weights) if weight]
        parts = [
            _weighted_sum([(weights[n], values[n]) for n in used if group(n) == key])
            for key in dict.fromkeys(map(group, used))
        ]
        scale, total = _weighted_sum(sorted(parts, key=lambda part: part[0] != 1))
        results.append(total * scale)
    *others, last = results
    choices = reversed(list(enumerate(others)))
    return reduce(lambda rest, x: op("select", op("eq", row, x[0]), x[1], rest), choices, last)


def _apply_twice(
    matrix: Array, tile: Sequence[Sequence[Expr]], row: Expr, column: Expr, *, by_parity: bool
) -> Expr:
    columns = [_apply(matrix, x, row, by_parity=by_parity) for x in zip(*tile, strict=True)]
    return _apply(matrix, columns, column, by_parity=by_parity)


def _transformed(conv: _Convolution, size: int, constants: dict[Buffer, Array]) -> list[Stage]:
    stage, span = conv.stage, range(size + 2)
    for_image, for_weights, for_result = _matrices(size)
    (height, down), (width, across) = conv.window
    point = Axis("a", len(span)), Axis("b", len(span))
    tiles = [Axis(f"{x.name}t", ceil_div(x.extent, size)) for x in (height, width)]

    def pixel(*offsets: int) -> Expr:
        at: dict[Var, Expr] = {down: ZERO, across: ZERO}
        inside = stage.where
        for axis, tile, offset in zip((height, width), positions(tiles), offsets, strict=True):
            at[axis] = tile * size + offset
            inside &= axis < axis.extent + _TAPS - 1
        return substitute(op("guard", inside, conv.data, 0), at)

    pixels = [[pixel(i, j) for j in span] for i in span]
    spectrum = _apply_twice(for_image, pixels, *point, by_parity=True)
    image = make_map("tiles", [*point, *conv.batch, *tiles, conv.channel], spectrum).simplified()

    taps = make_map("taps", [down, across, conv.channel, conv.filter], conv.weights)
    (values,) = evaluate_stage(taps, constants)
    weights = Buffer("constant", (*extents(point), *values.shape[2:]), FLOAT32)
    both = np.kron(for_weights, for_weights).astype(np.float32)
    constants[weights] = (both @ values.reshape(_TAPS**2, -1)).reshape(weights.shape)

    axes = (*point, *conv.batch, *tiles, conv.filter)
    term = image.output[positions(image.axes)] * weights[(*point, conv.channel, conv.filter)]
    sums = Buffer("products", extents(axes), FLOAT32)
    products = Reduce((sums,), axes, (term,), (conv.channel,), "add")

    own = (*conv.batch, height // size, width // size, conv.filter)
    gathered = [[sums[(a, b, *own)] for b in span] for a in span]
    value = _apply_twice(for_result, gathered, height % size, width % size, by_parity=False)
    return [image, products, Map(stage.outputs, stage.axes, (value,)).simplified()]
