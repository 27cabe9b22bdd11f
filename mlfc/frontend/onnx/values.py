"""What a name in a model stands for. Sequences and optionals exist only while importing."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
from onnx import helper

from mlfc.frontend.onnx.protos import type_code
from mlfc.relay_ir.tensors.dim import capacity, is_dynamic
from mlfc.relay_ir.tensors.tensor import Tensor
from mlfc.tir.dtype import DType


@dataclass(frozen=True)
class TensorSequence:
    """A list of tensors of one type, which holds every item that a run could have."""

    dtype: DType
    items: tuple[Tensor, ...]
    varying_length: int | None = None
    """Where only a run can tell how many of the items it has."""

    @property
    def length(self) -> int:
        return len(self.items) if self.varying_length is None else self.varying_length


def sequence_of(dtype: DType, items: Sequence[Tensor], length: int) -> TensorSequence:
    """The first `length` of the items, where that length may be a `Dim`."""
    kept = tuple(items[: capacity(length)])
    return TensorSequence(dtype, kept, length if is_dynamic(length) else None)


@dataclass(frozen=True)
class Absent:
    """An optional that is empty. One that is not is simply its content."""

    content: onnx.TypeProto


Value = Tensor | TensorSequence | Absent
"""What a node takes or gives."""


def type_of(value: Value) -> onnx.TypeProto:
    """The value's type as ONNX describes it, with sizes that vary left unknown."""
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
    if isinstance(value, Absent):
        return "an empty optional"
    return str(value.dtype) if isinstance(value, Tensor) else f"a sequence of {value.dtype}"
