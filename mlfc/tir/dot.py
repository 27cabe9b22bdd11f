"""Integer dot-product instructions, and the rewriting of a contraction in terms of one.

Such an instruction multiplies words that each hold several narrow operands. The operands are put
in words by ordinary maps, which run when compiling for the weights, and a tile at a time for the
data. For a convolution that is im2col.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from mlfc.tir.dtype import INT8, INT16, INT32, INT64, UINT8, DType
from mlfc.tir.expr import FALSE, ZERO, Buffer, Expr, Op, Var, cast, const, op
from mlfc.tir.indexing import ceil_div, round_up, unravel
from mlfc.tir.patterns import as_contraction, stride_along
from mlfc.tir.stage import Axis, Kernel, Map, Reduce, analyzer_over, extents, make_map
from mlfc.tir.visit import conjunction, conjuncts, substitute

MAX_UNROLLED_DEPTH = 64
"""Up to this many terms, words may straddle taps, since the packing can be written out."""

SMALL_WEIGHT = 64
"""Two products of such a weight with an unsigned byte still fit 16 bits."""

Packer = Callable[[Sequence[Expr]], Expr]


@dataclass(frozen=True)
class DotInstruction:
    data_types: tuple[DType, ...]
    weight_types: tuple[DType, ...]
    depth: int
    """The terms in one word of each operand."""
    pack_data: Packer
    pack_weights: Packer
    product: Callable[[Expr, Expr], Expr]
    """The sum of a step's products, from a word of data and one of weights."""
    lanes: int = 1
    """How many words along the reduction the instruction takes at once."""
    widens: bool = False
    """Whether packing the data takes work, even where it is consecutive in memory."""
    operations: int = 1
    """The instructions in `product`, besides those that unpack the weights."""
    unpacking: int = 0
    accumulators: int = 32
    offset_type: DType | None = None
    """The type of data that `pack_data` moves by 128, since the instruction takes the other."""
    clips: bool = False
    """Whether it is exact only for weights within `SMALL_WEIGHT` of zero."""
    temporaries: int = 1
    """The vector registers that it takes, besides those of its operands and sums."""


def _bytes(elements: Sequence[Expr]) -> Expr:
    return op("pack8", *(cast(x, INT32) for x in elements))


def _halves(elements: Sequence[Expr]) -> Expr:
    return op("pack16", *(cast(x, INT32) for x in elements))


def _even_then_odd(elements: Sequence[Expr]) -> Expr:
    """Elements 0 and 2 in one word and 1 and 3 in the next, as unpacking bytes leaves them."""
    if elements[0].dtype.bits > 8:
        return _double_word(_halves(elements[0::2]), _halves(elements[1::2]))
    word = _bytes(elements)
    if elements[0].dtype.is_signed:
        even, odd = op("even_bytes", word), op("odd_bytes", word)
    else:
        even, odd = word & 0x00FF00FF, op("shr", word, 8) & 0x00FF00FF
    return _double_word(even, odd)


def _double_word(low: Expr, high: Expr) -> Expr:
    return cast(cast(low, DType("uint", 32)), INT64) | op("shl", cast(high, INT64), 32)


def _both_words(double: Expr) -> tuple[Expr, Expr]:
    return cast(double, INT32), cast(op("shr", double, 32), INT32)


def _unpack_and_multiply(data: Expr, weights: Expr) -> Expr:
    even, odd = _both_words(data)
    return op("dot2", even, op("even_bytes", weights)) + op("dot2", odd, op("odd_bytes", weights))


def _multiply_halves(data: Expr, weights: Expr) -> Expr:
    even, odd = (op("dot2", *x) for x in zip(_both_words(data), _both_words(weights), strict=True))
    return even + odd


def _bytes_as(dtype: DType, elements: Sequence[Expr]) -> Expr:
    word = _bytes(elements)
    return word if elements[0].dtype == dtype else op("xor", word, -0x7F7F7F80)


_NARROW = (INT8, UINT8, INT16)

INSTRUCTIONS = {
    "multiply": DotInstruction(
        _NARROW, _NARROW, 1, lambda x: x[0], lambda x: x[0],
        lambda a, b: cast(a, INT32) * cast(b, INT32),
    ),
    "pmaddwd": DotInstruction(
        _NARROW, _NARROW, 2, _halves, _halves, lambda a, b: op("dot2", a, b), widens=True
    ),
    "vpdpbusd": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, UINT8), _bytes, partial(op, "dot4u"),
        offset_type=INT8,
    ),
    "pmaddubsw": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, UINT8), _bytes, partial(op, "dot4u_clipped"),
        offset_type=INT8, clips=True, temporaries=2,
    ),
    "sdot": DotInstruction((INT8,), (INT8,), 4, _bytes, _bytes, lambda a, b: op("dot4", a, b)),
    "smlad": DotInstruction(
        (INT8, UINT8), (INT8,), 4, _even_then_odd, _bytes, _unpack_and_multiply,
        widens=True, operations=2, unpacking=2,
    ),
    # For operands of 16 bits, such as uint8 weights less their zero point.
    "smlad16": DotInstruction(
        _NARROW, _NARROW, 4, _even_then_odd, _even_then_odd, _multiply_halves,
        widens=True, operations=2, unpacking=1,
    ),
    # Helium accumulates only into even-numbered registers.
    "vmladava": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, INT8), _bytes, partial(op, "dot4"),
        lanes=4, accumulators=6, offset_type=UINT8,
    ),
}  # fmt: skip


class Operands(NamedTuple):
    data: Expr
    weights: Expr
    taps: tuple[Axis, ...]
    """The reduced axes, in the order that reads the data most nearly in sequence."""


def operands_of(stage: Reduce) -> Operands | None:
    """For a sum of products of narrow integers, in which all columns share the data."""
    contraction = as_contraction(stage)
    if contraction is None or not stage.over or not stage.axes or conjuncts(stage.where):
        return None
    match stage.value:
        case Op("mul", (Op("cast", (a,)), Op("cast", (b,)))) if stage.value.dtype == INT32:
            data, weights = (a, b) if b is contraction.weights else (b, a)
            if weights is contraction.weights and stage.axes[-1] not in data.vars:
                strides = {x: stride_along(stage, contraction.data, x) for x in stage.over}
                taps = sorted(stage.over, key=lambda axis: -abs(strides[axis] or 0))
                return Operands(data, weights, tuple(taps))
    return None


def fits(instruction: DotInstruction, operands: Operands, kernel: Kernel) -> bool:
    return (
        (not instruction.clips or operands.weights.buffers <= kernel.small)
        and operands.data.dtype in instruction.data_types
        and operands.weights.dtype in instruction.weight_types
    )


def padded_taps(instruction: DotInstruction, operands: Operands) -> tuple[int, ...]:
    """The extents of the reduced axes, with the innermost filled up to whole words if need be."""
    *outer, inner = extents(operands.taps)
    if math.prod(outer) * inner <= MAX_UNROLLED_DEPTH:
        return (*outer, inner)
    return (*outer, round_up(inner, instruction.depth))


def step_count(instruction: DotInstruction, operands: Operands) -> int:
    words = ceil_div(math.prod(padded_taps(instruction, operands)), instruction.depth)
    return round_up(words, instruction.lanes)


def tensorized(
    stage: Reduce, instruction: DotInstruction, *, interleaved: bool
) -> tuple[Map, Map, Reduce]:
    """The data in words, the weights in words, and the reduction over those, whose axis is `k`.

    `interleaved` stores the rows' words of one step side by side, so that their offsets stay small.
    """
    operands = operands_of(stage)
    assert operands is not None
    shape = padded_taps(instruction, operands)
    step = Axis("k", step_count(instruction, operands))
    analyzer = analyzer_over((*stage.axes, step))

    def element(operand: Expr, position: Expr) -> Expr:
        taps = dict(zip(operands.taps, unravel(position, shape), strict=True))
        exists = (position < math.prod(shape)) & (
            taps[operands.taps[-1]] < operands.taps[-1].extent
        )
        values: dict[Var, Expr] = dict(taps.items())
        return analyzer.simplify(op("guard", exists, substitute(operand, values), 0))

    def word(operand: Expr, pack: Packer) -> Expr:
        depth = instruction.depth
        return _packed([element(operand, step * depth + n) for n in range(depth)], pack)

    def words(name: str, value: Expr, operand: Expr, *, inner: bool = False) -> Map:
        axes = [axis for axis in stage.axes if axis in operand.vars]
        return make_map(name, [*axes[:-1], step, *axes[-1:]] if inner else [*axes, step], value)

    data = word(operands.data, instruction.pack_data)
    match operands.data:
        case Op("guard", (inside, unpadded, _)):
            always = _for_all(inside, stage)
            data = op("guard", always, word(unpadded, instruction.pack_data), data)
    packed_data = words("data", data, operands.data, inner=interleaved)
    weights = words("weights", word(operands.weights, instruction.pack_weights), operands.weights)
    value = instruction.product(*(x.output[x.axes] for x in (packed_data, weights)))
    return packed_data, weights, replace(stage, values=(value,), over=(step,))


def corrected(total: Reduce, weights: Map, instruction: DotInstruction) -> tuple[Reduce, Reduce]:
    """What the offset of the data adds to each sum, and the sum that starts by taking that off."""
    *axes, step = weights.axes
    assert instruction.offset_type
    zeros = instruction.pack_data([const(0, instruction.offset_type)] * instruction.depth)
    share = instruction.product(zeros, weights.output[weights.axes])
    output = Buffer("correction", extents(axes), INT32)
    correction = Reduce((output,), tuple(axes), (-share,), (step,), "add")
    return correction, replace(total, initial=(output[axes],))


def _packed(elements: Sequence[Expr], pack: Packer) -> Expr:
    """Elements under one guard are packed under that guard, so that their loads can merge."""
    guards = [x for x in elements if isinstance(x, Op) and x.name == "guard"]
    if len(guards) < len(elements) or len({x.args[0] for x in guards}) > 1:
        return pack(elements)
    then, otherwise = (_packed([x.args[arm] for x in guards], pack) for arm in (1, 2))
    return op("guard", guards[0].args[0], then, otherwise)


def _for_all(condition: Expr, stage: Reduce) -> Expr:
    """A condition on the stage's own axes under which `condition` holds at every tap."""
    parts = []
    for part in conjuncts(condition):
        match part:
            case Op("le", (zero, index)) if zero is ZERO:
                at_origin = substitute(index, dict.fromkeys(stage.over, ZERO))
                least = stage.analyzer.bounds(index - at_origin).low
                parts.append(FALSE if math.isinf(least) else at_origin + int(least) >= 0)
            case _:
                parts.append(FALSE)
    return conjunction(parts)
