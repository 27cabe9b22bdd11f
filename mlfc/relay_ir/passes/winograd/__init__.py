"""Computes 3x3 convolutions by Winograd's method, where that is expected to be faster.

F(m, 3) gives an m x m tile from (m + 2)**2 products instead of 9 m**2. A convolution becomes a map
that transforms tiles of the image, a batch of matrix products, and a map that transforms back.
That map takes the direct result for the few tiles that `outliers` finds unfit, and for all of
a run whose sizes are `too_small`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.decisions import decide
from mlfc.relay_ir.graph import Graph, Node, merge_origins
from mlfc.relay_ir.passes.winograd.convolution import TAPS, Convolution, recognize
from mlfc.relay_ir.passes.winograd.cost import best_size, too_small, weights_stay_cached
from mlfc.relay_ir.passes.winograd.outliers import Outliers, find_outliers, importances_of
from mlfc.relay_ir.tensors.dim import greatest
from mlfc.relay_ir.tensors.operations import MAX_OPERANDS
from mlfc.target import Machine
from mlfc.tir.analysis.blocks import by_position
from mlfc.tir.analysis.patterns import reads_in_place
from mlfc.tir.dtype import FLOAT32, Array
from mlfc.tir.expr import FALSE, Buffer, Expr, Var, op
from mlfc.tir.indexing import ravel
from mlfc.tir.stage import Axis, Map, Reduce, Stage, extents, make_map, positions
from mlfc.tir.visit import replace_node, substitute

_POINTS = {2: (0, 1, -1), 3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -2), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}
"""Where the polynomials are evaluated, besides infinity. Larger tiles lose too much precision."""


def use_winograd(graph: Graph, machine: Machine) -> Graph:
    """The graph with Winograd's three steps for each 3x3 convolution where that should pay."""
    constants = dict(graph.constants)
    reductions = (node for node in graph.nodes if isinstance(node.stage, Reduce))
    reduced = {node.stage.output for node in reductions if len(graph.readers_of(node)) == 1}
    changed: dict[Node, list[Node]] = {}
    for node in graph.nodes if machine.vector_bytes else ():
        conv = recognize(node.stage, graph)
        size = conv and decide("winograd", [conv.stage], _sides_from(best_size(conv, machine)))
        if not conv or not size:
            continue
        if (importances := importances_of(taps := conv.taps(constants))) is None:
            continue
        small = too_small(conv, size, machine)
        conv = replace(conv, taken=conv.taken & ~small)
        image, products, result = _transformed(conv, size, taps, constants, machine)
        outliers = find_outliers(
            conv, size, taps, importances, machine.vector_bytes // 4, constants
        )
        if small is not FALSE:
            outliers = _or_direct(outliers, conv.stage, small)
        changed[node] = [node.with_stage(x) for x in (*outliers.stages, image, products)]
        reader, *others = graph.readers_of(node) or [node]
        operands = {*reader.stage.inputs, *outliers.found.buffers, *outliers.value.buffers}
        alone = not others and result.output not in graph.results and len(operands) <= MAX_OPERANDS
        if not (alone and _absorbs(reader.stage, result, reduced)):
            copy = replace(result, values=(result.output[positions(result.axes)],))
            changed[node].append(node.with_stage(_finished(copy, result, outliers)))
        else:
            stage = _finished(reader.stage, result, outliers)
            changed[reader] = [Node(stage, merge_origins([node, reader]))]
    nodes = tuple(new for node in graph.nodes for new in changed.get(node, [node]))
    return replace(graph, constants=constants, nodes=nodes)


def _sides_from(best: int | None) -> list[int]:
    """The estimate's side of a tile, and the next on either hand. Zero is the direct method."""
    sides = [0, *sorted(_POINTS)]
    at = sides.index(best or 0)
    return [sides[at], *sides[at + 1 : at + 2], *sides[:at][-1:]]


def _or_direct(outliers: Outliers, conv: Stage, small: Expr) -> Outliers:
    """In a small run every result comes from the convolution as it was."""
    plain = replace(conv, outputs=(replace(conv.output),), domain=small & conv.domain)
    value = op("select", small, plain.output[positions(conv.axes)], outliers.value)
    return Outliers([plain, *outliers.stages], small | outliers.found, value)


def _absorbs(reader: Stage, result: Stage, reduced: set[Buffer]) -> bool:
    """Whether the reader is an epilogue, and of no other reduction."""
    return (
        isinstance(reader, Map)
        and reduced.intersection(reader.inputs) == {result.output}
        and all(reads_in_place(reader, x) for x in reader.loads if x.buffer is result.output)
    )


def _finished(epilogue: Stage, result: Stage, outliers: Outliers) -> Stage:
    """The choice stands around the whole value, so that it is made once for each tile."""
    (load,) = (x for x in epilogue.loads if x.buffer is result.output)
    at: dict[Var, Expr] = dict(zip(result.axes, load.indices, strict=True))
    found, direct, usual = (
        substitute(x, at) for x in (outliers.found, outliers.value, result.value)
    )
    arms = ([replace_node(x, load, y) for y in (direct, usual)] for x in epilogue.values)
    return replace(epilogue, values=tuple(op("guard", found, *x) for x in arms))


@cache
def _matrices(size: int) -> tuple[Array, Array, Array]:
    """The transforms of the image, of the weights and of the result, by Toom and Cook's method."""
    points = np.array(_POINTS[size], np.float64)
    others = [np.delete(points, n) for n in range(len(points))]
    image = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]])
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluation(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return image, evaluation(TAPS) / np.array([*scales, 1])[:, None], evaluation(size).T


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


def _apply(matrix: Array, values: Sequence[Expr], row: Axis, *, by_parity: bool) -> Expr:
    """One row of `matrix @ values`, picked by the position along `row`.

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
    return by_position(row, results)


def _apply_twice(
    matrix: Array, tile: Sequence[Sequence[Expr]], row: Axis, column: Axis, *, by_parity: bool
) -> Expr:
    columns = [_apply(matrix, x, row, by_parity=by_parity) for x in zip(*tile, strict=True)]
    return _apply(matrix, columns, column, by_parity=by_parity)


class _Tiles(NamedTuple):
    """The axes along which the transformed tiles are stored."""

    axes: Sequence[Axis]
    domain: Expr
    place: Sequence[Expr]
    """In terms of those axes: which image of the batch a tile is in, and its row and column."""
    own: Sequence[Expr]
    """In terms of the convolution's axes: the position of the tile that holds a result."""


def _arrange_tiles(conv: Convolution, size: int, machine: Machine) -> _Tiles:
    """By image, row and column, which lets a chain take some rows at a time.

    But where sizes vary, `fuse` cannot merge those axes, and each short row would fetch all the
    weights. So unless these stay in cache, a run's tiles lie end to end along one axis.
    """
    axes, counts = (*conv.batch, *conv.tiles(size)), conv.tile_counts(size)
    own = (*conv.batch, *(x // size for x, _ in conv.window))
    if not conv.varies or weights_stay_cached(conv, size, machine):
        return _Tiles(axes, conv.domain(axes, counts), positions(axes), own)
    tile = Axis("tile", math.prod(extents(axes)))
    rest, place = positions([tile])[0], list[Expr]()
    for axis, count in zip(reversed(axes), reversed(counts), strict=True):
        divisor = greatest(count, 1)
        place.insert(0, op("min", op("max", rest % divisor, 0), axis.extent - 1))
        rest //= divisor
    return _Tiles([tile], conv.domain([tile], [math.prod(counts)]), place, [ravel(own, counts)])


def _transformed(
    conv: Convolution, size: int, taps: Array, constants: dict[Buffer, Array], machine: Machine
) -> tuple[Stage, Stage, Stage]:
    stage, span = conv.stage, range(size + 2)
    for_image, for_weights, for_result = _matrices(size)
    (height, _), (width, _) = conv.window
    point = Axis("a", len(span)), Axis("b", len(span))
    tiles = _arrange_tiles(conv, size, machine)
    *batch, row, column = tiles.place
    top, left = row * size, column * size

    pixels = [[op("guard", *conv.pixel(top + i, left + j), 0) for j in span] for i in span]
    spectrum = _apply_twice(for_image, pixels, *point, by_parity=True)
    spectrum = substitute(spectrum, dict(zip(conv.batch, batch, strict=True)))
    image = make_map("tiles", [*point, *tiles.axes, conv.channel], spectrum)
    image = replace(image, domain=tiles.domain).simplified()

    weights = Buffer("constant", (*extents(point), *taps.shape[2:]), FLOAT32)
    both = np.kron(for_weights, for_weights).astype(np.float32)
    constants[weights] = (both @ taps.reshape(TAPS**2, -1)).reshape(weights.shape)

    axes = (*point, *tiles.axes, conv.filter)
    term = image.output[positions(image.axes)] * weights[(*point, conv.channel, conv.filter)]
    sums = Buffer("products", extents(axes), FLOAT32)
    products = Reduce((sums,), axes, (term,), (conv.channel,), "add", domain=tiles.domain)

    gathered = [[sums[(a, b, *tiles.own, conv.filter)] for b in span] for a in span]
    value = _apply_twice(for_result, gathered, height, width, by_parity=False)
    return (
        image,
        products,
        Map(stage.outputs, stage.axes, (value,), domain=stage.domain).simplified(),
    )
