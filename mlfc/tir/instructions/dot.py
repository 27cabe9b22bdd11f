"""Integer dot-product instructions. Each multiplies words that hold several narrow operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlfc.tir.dtype import INT8, INT16, INT32, INT64, UINT8, UINT16, Array, DType
from mlfc.tir.expr import Expr, cast, op

Packer = Callable[[Sequence[Expr]], Expr]
"""Makes one word of an instruction's operand from the elements that it holds."""


@dataclass(frozen=True)
class DotInstruction:
    """An instruction that sums products of narrow integers: its operands, its form and its cost."""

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
    """The type of data that `pack_data` moves by a constant, whose share each sum must lose."""
    max_weight: int | None = None
    """How far from zero a weight may lie, if the instruction is not exact for all."""
    temporaries: int = 1
    """The vector registers that it takes, besides those of its operands and sums."""
    reach: int | None = None
    """How many loads of an operand can share an address, if offsets have only a few bits."""
    sums: DType = INT32
    overwrites: bool = False
    """Whether it overwrites its first operand, so that a tile can reuse only the other."""
    shift: int = 0
    """Its sums come out shifted left by so many bits, which the weights must leave room for."""
    takes_nibbles: bool = False
    """Whether weights of four bits may share a word, and come out of it multiplied by 16."""


def _multiply(data: Expr, weight: Expr) -> Expr:
    return cast(data, INT32) * cast(weight, INT32)


def _unsigned(elements: Sequence[Expr]) -> Expr:
    (x,) = elements
    return x if x.dtype == UINT8 else op("xor", cast(x, UINT8), 0x80)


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


def _unpack_and_multiply(data: Expr, weights: Expr, sums: DType = INT32) -> Expr:
    halves = zip(_both_words(data), ("even_bytes", "odd_bytes"), strict=True)
    even, odd = (cast(op("dot2", x, op(unpack, weights)), sums) for x, unpack in halves)
    return even + odd


def _multiply_halves(data: Expr, weights: Expr) -> Expr:
    even, odd = (op("dot2", *x) for x in zip(_both_words(data), _both_words(weights), strict=True))
    return even + odd


def _even_then_whole(elements: Sequence[Expr]) -> Expr:
    """Elements 0 and 2 in one word. In the next, `256 * odd + 127 - even` for each pair."""
    word = _bytes(elements)
    return _double_word(op("even_bytes", word), op("xor", word, 0x007F007F))


def _in_pairs(elements: Sequence[Expr]) -> Expr:
    """`256 * even + odd` for each pair, so that one unpacking gives the odd ones."""
    a, b, c, d = (cast(x, INT32) for x in elements)
    return op("pack16", a * 256 + b, c * 256 + d)


def _multiply_whole(data: Expr, weights: Expr) -> Expr:
    """Each product of an even element with an odd weight cancels, and 256 times the sum is left."""
    even, whole = _both_words(data)
    return op("dot2", even, weights) + op("dot2", whole, op("even_bytes", weights))


def _signed_halves(elements: Sequence[Expr]) -> Expr:
    word = _halves(elements)
    return word if elements[0].dtype.is_signed else op("xor", word, -0x7FFF8000)


def _in_order(elements: Sequence[Expr]) -> Expr:
    return _double_word(_signed_halves(elements[:2]), _signed_halves(elements[2:]))


def _for_unpacking(elements: Sequence[Expr]) -> Expr:
    """Bytes whose even ones are the first two elements."""
    return _bytes([elements[n] for n in (0, 2, 1, 3)])


def _two_bytes(elements: Sequence[Expr]) -> Expr:
    return cast(_bytes([*elements, *elements]), INT16)


def _widen_and_multiply(data: Expr, weights: Expr, sums: DType = INT32) -> Expr:
    return cast(op("dot2", data, op("both_bytes", weights, dtype=INT32)), sums)


def _bytes_as(dtype: DType, elements: Sequence[Expr]) -> Expr:
    word = _bytes(elements)
    return word if elements[0].dtype == dtype else op("xor", word, -0x7F7F7F80)


_NARROW = (INT8, UINT8, INT16)

INSTRUCTIONS = {
    "multiply": DotInstruction(
        _NARROW, _NARROW, 1, lambda x: x[0], lambda x: x[0], _multiply, takes_nibbles=True,
    ),
    # In Thumb-1 only an unsigned load has an offset.
    "muls": DotInstruction(
        (INT8, UINT8), (INT8,), 1, _unsigned, lambda x: x[0], _multiply,
        widens=True, unpacking=1, accumulators=4, offset_type=INT8, reach=32, overwrites=True,
        takes_nibbles=True,
    ),
    # RISC-V's takes a column in each lane, and so is a plain product.
    "vmacc": DotInstruction(
        _NARROW, _NARROW, 1, lambda x: x[0], lambda x: x[0],
        lambda a, b: cast(a, INT32) * cast(b, INT32),
    ),
    "pmaddwd": DotInstruction(
        _NARROW, _NARROW, 2, _halves, _halves, lambda a, b: op("dot2", a, b), widens=True
    ),
    # The same, where a load widens the weights, which then take half the room.
    "dot_i16x8": DotInstruction(
        _NARROW, (INT8,), 2, _halves, _two_bytes, _widen_and_multiply, widens=True
    ),
    "vpdpbusd": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, UINT8), _bytes, partial(op, "dot4u"),
        offset_type=INT8, takes_nibbles=True,
    ),
    # It adds two products with unsigned bytes in 16 bits, and saturates.
    "pmaddubsw": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, UINT8), _bytes, partial(op, "dot4u_clipped"),
        offset_type=INT8, max_weight=64, temporaries=2,
    ),
    "sdot": DotInstruction(
        (INT8,), (INT8,), 4, _bytes, _bytes, lambda a, b: op("dot4", a, b), takes_nibbles=True
    ),
    "smlad": DotInstruction(
        (INT8, UINT8), (INT8,), 4, _even_then_odd, _bytes, _unpack_and_multiply,
        widens=True, operations=2, unpacking=2, takes_nibbles=True,
    ),
    # Half of the weights need no unpacking.
    "smlad_whole": DotInstruction(
        (INT8,), (INT8,), 4, _even_then_whole, _in_pairs, _multiply_whole,
        widens=True, operations=2, unpacking=1, offset_type=INT8, shift=8,
    ),
    "smlad16x8": DotInstruction(
        (INT16, UINT16), (INT8,), 4, _in_order, _for_unpacking, _unpack_and_multiply,
        operations=2, unpacking=2, offset_type=UINT16,
    ),
    # For operands of 16 bits, such as uint8 weights less their zero point.
    "smlad16": DotInstruction(
        _NARROW, _NARROW, 4, _even_then_odd, _even_then_odd, _multiply_halves,
        widens=True, operations=2, unpacking=1,
    ),
    # Helium accumulates only into even-numbered registers.
    "vmladava": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, INT8), _bytes, partial(op, "dot4"),
        lanes=4, accumulators=6, offset_type=UINT8, reach=32, takes_nibbles=True,
    ),
    "vmladava16x8": DotInstruction(
        (INT16, UINT16), (INT8,), 2, _signed_halves, _two_bytes, _widen_and_multiply,
        lanes=4, accumulators=6, offset_type=UINT16, reach=16,
    ),
    # For sums that could overflow 32 bits.
    "smlald": DotInstruction(
        (INT16,), (INT8,), 4, _in_order, _for_unpacking, partial(_unpack_and_multiply, sums=INT64),
        operations=2, unpacking=2, sums=INT64,
    ),
    "vmlaldava": DotInstruction(
        (INT16,), (INT8,), 2, _halves, _two_bytes, partial(_widen_and_multiply, sums=INT64),
        lanes=4, accumulators=4, reach=16, sums=INT64,
    ),
}  # fmt: skip


def is_small(weights: Array, instructions: Sequence[str]) -> bool:
    """Whether some of the instructions have a `max_weight`, and the weights keep to all those."""
    limits = [limit for name in instructions if (limit := INSTRUCTIONS[name].max_weight)]
    if not limits or weights.dtype != INT8.numpy:
        return False
    return bool(-min(limits) <= weights.min(initial=0) and weights.max(initial=0) <= min(limits))
