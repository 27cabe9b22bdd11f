"""What a name in a model stands for. Sequences and optionals exist only while importing."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from mlfc.errors import ModelError
from mlfc.frontend.onnx.protos import type_code
from mlfc.relay_ir.tensors.dim import capacity, is_dynamic
from mlfc.relay_ir.tensors.ragged import Ragged, packed
from mlfc.relay_ir.tensors.tensor import Tensor, expect
from mlfc.support.limits import check_node_count
from mlfc.tir.dtype import BOOL, DType
from mlfc.tir.expr import const


@dataclass(frozen=True)
class TensorSequence:
    """A list of tensors of one type: every item that a run could have, or else all in one."""

    dtype: DType
    stored: tuple[Tensor, ...] | Ragged
    varying_length: int | None = None
    """Where only a run can tell how many of the listed items it has."""

    @property
    def ragged(self) -> Ragged | None:
        return self.stored if isinstance(self.stored, Ragged) else None

    @property
    def length(self) -> int:
        if isinstance(self.stored, Ragged):
            return self.stored.length
        return len(self.stored) if self.varying_length is None else self.varying_length

    @property
    def items(self) -> tuple[Tensor, ...]:
        """Taking them out of a `Ragged` adds stages for each."""
        if not isinstance(self.stored, Ragged):
            return self.stored
        check_node_count("a slice for each of its parts", capacity(self.length))
        return tuple(self.stored.item(const(n)) for n in range(capacity(self.length)))

    def packed_like(self, other: Ragged) -> Ragged:
        """All in one, with the items stored as those of `other` are."""
        if (own := self.ragged) and own.shape.outer == other.shape.outer:
            return own
        return packed(self.items, self.length, other)


def sequence_of(dtype: DType, items: Sequence[Tensor], length: int) -> TensorSequence:
    """The first `length` of the items, where that length may be a `Dim`."""
    kept = tuple(items[: capacity(length)])
    return TensorSequence(dtype, kept, length if is_dynamic(length) else None)


@dataclass(frozen=True)
class Absent:
    """An optional that is empty. One that is not is simply its content."""

    content: onnx.TypeProto


@dataclass(frozen=True)
class Choice:
    """One of two values that cannot become one, such as tensors of different ranks.

    An operator may give one. It is never given one: see `choices.py`.
    """

    condition: Tensor
    taken: "Value"
    other: "Value"


Value = Tensor | TensorSequence | Absent | Choice
"""What a node takes or gives."""


def as_condition(condition: Value) -> Tensor:
    """The value, which must be one boolean."""
    if not isinstance(condition, Tensor) or (condition.dtype, condition.buffer.size) != (BOOL, 1):
        raise ModelError("its condition must be one boolean")
    return condition


def scanned_tensors(values: Sequence[Value]) -> list[Tensor]:
    """The values, which a loop can stack only if they are tensors."""
    expect(all(isinstance(x, Tensor) for x in values), "it can scan only tensors")
    return [x for x in values if isinstance(x, Tensor)]


def type_of(value: Value) -> onnx.TypeProto:
    """The value's type as ONNX describes it, with sizes that vary left unknown."""
    assert not isinstance(value, Choice)
    if isinstance(value, Absent):
        return helper.make_optional_type_proto(value.content)
    if isinstance(value, TensorSequence):
        item = helper.make_tensor_type_proto(type_code(value.dtype), None)
        return helper.make_sequence_type_proto(item)
    shape = [None if is_dynamic(size) else int(size) for size in value.shape]
    return helper.make_tensor_type_proto(type_code(value.dtype), shape)


def spelling(described: onnx.TypeProto) -> str:
    """A type as operators' schemas write it."""
    if described.HasField("optional_type"):
        return f"optional({spelling(described.optional_type.elem_type)})"
    if described.HasField("sequence_type"):
        return f"seq({spelling(described.sequence_type.elem_type)})"
    return f"tensor({onnx.TensorProto.DataType.Name(described.tensor_type.elem_type).lower()})"


def describe(value: Value) -> str:
    """A type as messages write it."""
    assert not isinstance(value, Choice)
    if isinstance(value, Absent):
        return "an empty optional"
    return str(value.dtype) if isinstance(value, Tensor) else f"a sequence of {value.dtype}"
