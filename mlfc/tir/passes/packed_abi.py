"""The packed calling convention as TIR sees it: type codes, and calls of small accessors.

A field's offset depends on the width of a pointer, which only the C compiler knows. So TIR never
computes one, and each back end defines the accessors from `FIELDS`.
"""

from typing import NamedTuple

from mlfc.tir.dtype import BOOL, FLOAT64, INT32, INT64, POINTER, UINT8, DType
from mlfc.tir.expr import Expr, Operand, Var, as_expr, call, cast
from mlfc.tir.stmt import Evaluate, Stmt

INTEGER, REAL, HANDLE, NULL, TENSOR, NDARRAY = 0, 2, 3, 4, 7, 13
TENSOR_BYTES = 48
"""The size of an `mlfc_tensor` where pointers have 64 bits."""

ARGS, CODES, COUNT = Var("args", POINTER), Var("type_codes", POINTER), Var("num_args", INT32)
RESULT, RESULT_CODE = Var("result", POINTER), Var("result_code", POINTER)
SIGNATURE = ARGS, CODES, COUNT, RESULT, RESULT_CODE, Var("resource", POINTER)
"""The parameters of every packed function."""


class Field(NamedTuple):
    """A member of the records in an array. `stride` and `offset` hold for 64-bit pointers."""

    dtype: DType
    record: str
    """The type of the array's elements, in C. `mlfc_packed.h` defines those that are not plain."""
    stride: int
    offset: int


def _of_tensor(dtype: DType, offset: int) -> Field:
    return Field(dtype, "mlfc_tensor", TENSOR_BYTES, offset)


FIELDS = {
    "integer": Field(INT64, "mlfc_value", 8, 0),
    "real": Field(FLOAT64, "mlfc_value", 8, 0),
    "handle": Field(POINTER, "mlfc_value", 8, 0),
    "type_code": Field(INT32, "int", 4, 0),
    "extent": Field(INT64, "int64_t", 8, 0),
    "data": _of_tensor(POINTER, 0),
    "device_type": _of_tensor(INT32, 8),
    "device_id": _of_tensor(INT32, 12),
    "rank": _of_tensor(INT32, 16),
    "code": _of_tensor(UINT8, 20),
    "bits": _of_tensor(UINT8, 21),
    "lanes": _of_tensor(DType("uint", 16), 22),
    "shape": _of_tensor(POINTER, 24),
    "strides": _of_tensor(POINTER, 32),
    "byte_offset": _of_tensor(DType("uint", 64), 40),
}

NULL_POINTER = call("null_pointer", POINTER)


def read(field: str, records: Expr, index: Operand = 0) -> Expr:
    """The member `field` of one record in an array, through that member's accessor."""
    return call(f"read_{field}", FIELDS[field].dtype, records, as_expr(index))


def write(field: str, records: Expr, value: Operand, index: int = 0) -> Stmt:
    """A statement that sets the member `field` of one record in an array, cast to its type."""
    dtype = FIELDS[field].dtype
    stored = cast(as_expr(value, dtype), dtype)
    return Evaluate(call(f"write_{field}", INT32, records, as_expr(index), stored))


def is_null(pointer: Expr) -> Expr:
    """The condition that a pointer is null, as a call of an accessor."""
    return call("is_null", BOOL, pointer)


def is_misaligned(pointer: Expr, dtype: DType) -> Expr:
    """The condition that an address is no multiple of the size of `dtype`."""
    return call("is_misaligned", BOOL, pointer, as_expr(dtype.bytes))


def scalar_form(dtype: DType) -> tuple[str, int]:
    """The field that carries a value which is not a tensor, and its type code."""
    if dtype == POINTER:
        return "handle", HANDLE
    return ("real", REAL) if dtype.is_float else ("integer", INTEGER)


def dtype_fields(dtype: DType) -> dict[str, int]:
    """A tensor's element type. `bool` travels as `uint8`: TVM's C runtime mishandles its own."""
    code = 2 if dtype.is_float else 0 if dtype.is_signed else 1
    return {"code": code, "bits": dtype.bits, "lanes": 1}
