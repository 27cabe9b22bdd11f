"""Sequences and optionals, whose lengths and presence are known when compiling."""

from itertools import accumulate, pairwise

import onnx

from mlfc.frontend.arguments import axis_in, expect, ints
from mlfc.frontend.reader import element_type
from mlfc.frontend.registry import onnx_op
from mlfc.frontend.values import Absent, TensorSequence, Value
from mlfc.limits import check_node_count
from mlfc.relay_ir.dim import capacity
from mlfc.relay_ir.library import concatenate, reshape, take, with_item
from mlfc.relay_ir.tensor import Tensor, constant
from mlfc.tir.dtype import BOOL, INT64


def stack(parts: list[Tensor], axis: int) -> Tensor:
    axis = axis_in(axis, parts[0].rank + 1)
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def item(x: Tensor, axis: int, at: int) -> Tensor:
    return reshape(take(x, axis, range(at, at + 1)), with_item(x.shape, axis))


def _position(position: Tensor | None, length: int, last: int) -> int:
    """Counted from the start. It may be `last` at most, which is also its default."""
    expect(position is None or position.size == 1, "its position must be a scalar")
    at = last if position is None else ints(position, "position")[0]
    expect(-length <= at <= last, f"a sequence of length {length} has no position {at}")
    return at + length if at < 0 else at


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = onnx.TensorProto.FLOAT) -> TensorSequence:
    return TensorSequence(element_type(dtype), ())


@onnx_op("SequenceConstruct")
def sequence_construct(*items: Tensor) -> TensorSequence:
    return TensorSequence(items[0].dtype, items)


@onnx_op("SequenceLength")
def sequence_length(sequence: TensorSequence) -> Tensor:
    return constant(len(sequence.items), INT64)


@onnx_op("SequenceAt")
def sequence_at(sequence: TensorSequence, position: Tensor) -> Tensor:
    length = len(sequence.items)
    return sequence.items[_position(position, length, length - 1)]


@onnx_op("SequenceInsert")
def sequence_insert(
    sequence: TensorSequence, x: Tensor, position: Tensor | None = None
) -> TensorSequence:
    expect(x.dtype == sequence.dtype, f"a sequence of {sequence.dtype} cannot hold {x.dtype}")
    items = sequence.items
    at = _position(position, len(items), len(items))
    return TensorSequence(x.dtype, (*items[:at], x, *items[at:]))


@onnx_op("SequenceErase")
def sequence_erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    length = len(sequence.items)
    at = _position(position, length, length - 1)
    return TensorSequence(sequence.dtype, with_item(sequence.items, at))


@onnx_op("ConcatFromSequence")
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Tensor:
    parts = list(sequence.items)
    expect(bool(parts), "the sequence is empty")
    return stack(parts, axis) if new_axis else concatenate(parts, axis_in(axis, parts[0].rank))


@onnx_op("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = axis_in(axis, x.rank)
    extent = x.shape[axis]
    sizes = [1] if split is None else ints(split, "split")
    if split is None or split.rank == 0:
        expect(sizes[0] > 0, "its split must be positive")
        check_node_count("a slice for each of its parts", capacity(extent) // sizes[0])
        sizes = [min(sizes[0], extent - start) for start in range(0, extent, sizes[0])]
    if split is None and not keepdims:
        return TensorSequence(x.dtype, tuple(item(x, axis, at) for at in range(extent)))
    expect(sum(sizes) == extent and min(sizes, default=0) >= 0, f"{sizes} do not split {extent}")
    spans = pairwise(accumulate(sizes, initial=0))
    return TensorSequence(x.dtype, tuple(take(x, axis, range(*span)) for span in spans))


@onnx_op("Optional")
def optional(content: Value | None = None, *, type: onnx.TypeProto | None = None) -> Value:
    expect(content is not None or type is not None, "it needs an input or a type")
    return content or Absent(type or onnx.TypeProto())


@onnx_op("OptionalHasElement")
def optional_has_element(value: Value | None = None) -> Tensor:
    return constant(isinstance(value, Tensor | TensorSequence), BOOL)


@onnx_op("OptionalGetElement")
def optional_get_element(value: Value) -> Value:
    expect(not isinstance(value, Absent), "the optional is empty")
    return value
