"""Integer dot-product instructions. Each multiplies words that hold several narrow operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlfc.tir.dtype import INT8, INT16, INT32, INT64, UINT8, Array, DType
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
    """The type of data that `pack_data` moves by 128, since the instruction takes the other."""
    max_weight: int | None = None
    """How far from zero a weight may lie, if the instruction is not exact for all."""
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
    # It adds two products with unsigned bytes in 16 bits, and saturates.
    "pmaddubsw": DotInstruction(
        (INT8, UINT8), (INT8,), 4, partial(_bytes_as, UINT8), _bytes, partial(op, "dot4u_clipped"),
        offset_type=INT8, max_weight=64, temporaries=2,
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


def is_small(weights: Array, instructions: Sequence[str]) -> bool:
    """Whether some of the instructions have a `max_weight`, and the weights keep to all those."""
    limits = [limit for name in instructions if (limit := INSTRUCTIONS[name].max_weight)]
    if not limits or weights.dtype != INT8.numpy:
        return False
    return bool(-min(limits) <= weights.min(initial=0) and weights.max(initial=0) <= min(limits))
