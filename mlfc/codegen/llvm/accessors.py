"""Defines the accessors that packed functions call, in LLVM text."""

import re
from collections.abc import Iterator
from functools import cache

from mlfc.codegen.llvm.instructions import type_of
from mlfc.mlf import AFTER_CALL
from mlfc.tir.dtype import POINTER
from mlfc.tir.indexing import round_up
from mlfc.tir.passes.packed_abi import FIELDS, Field


def _place(field: Field, pointer_bytes: int) -> tuple[int, int]:
    """The stride and the offset. Those of `FIELDS` hold where pointers have 8 bytes."""
    if pointer_bytes == 8 or field.record != "mlfc_tensor":
        return field.stride, field.offset
    earlier = (x for x in FIELDS.values() if x.record == field.record and x.offset < field.offset)
    saved = 4 * sum(x.dtype == POINTER for x in earlier)
    size = 4 if field.dtype == POINTER else field.dtype.bytes
    return field.stride - 8, round_up(field.offset - saved, size)


def _of_field(name: str, field: Field, pointer_bytes: int) -> Iterator[tuple[str, tuple[str, ...]]]:
    kind, (stride, offset) = type_of(field.dtype), _place(field, pointer_bytes)
    locate = f"%place = getelementptr [{stride} x i8], ptr %records, i64 %index, i64 {offset}"
    head = f"{kind} @read_{name}(ptr %records, i64 %index)"
    yield f"read_{name}", (head, locate, f"%value = load {kind}, ptr %place", f"ret {kind} %value")
    head = f"i32 @write_{name}(ptr %records, i64 %index, {kind} %value)"
    yield f"write_{name}", (head, locate, f"store {kind} %value, ptr %place", "ret i32 0")


_HOOKS = {
    "is_null": ("i1 @is_null(ptr %pointer)", "%null = icmp eq ptr %pointer, null", "ret i1 %null"),
    # x86-64 and AArch64 load from any address.
    "is_misaligned": ("i1 @is_misaligned(ptr %pointer, i64 %size)", "ret i1 false"),
    "null_pointer": ("ptr @null_pointer()", "ret ptr null"),
    "report_error": (
        "i32 @report_error(ptr %message)",
        "call void @TVMAPISetLastError(ptr %message)",
        "ret i32 0",
    ),
}
"""The head of each, and then its instructions."""
# 32-bit Arm faults on a float that is not aligned.
_IS_MISALIGNED = (
    "i1 @is_misaligned(ptr %pointer, i64 %size)",
    "%address = ptrtoint ptr %pointer to i64",
    "%rest = urem i64 %address, %size",
    "%misaligned = icmp ne i64 %rest, 0",
    "ret i1 %misaligned",
)


@cache
def _accessors(pointer_bytes: int) -> dict[str, tuple[str, ...]]:
    fields = dict(x for name in FIELDS for x in _of_field(name, FIELDS[name], pointer_bytes))
    return fields | _HOOKS | ({"is_misaligned": _IS_MISALIGNED} if pointer_bytes == 4 else {})


def with_llvm_accessors(text: str, pointer_bytes: int = 8) -> str:
    """A printed module, with definitions in place of the declarations of accessors and hooks."""
    accessors = _accessors(pointer_bytes)

    def define(declaration: re.Match[str]) -> str:
        if declaration[1] == AFTER_CALL:
            return f"define weak i32 @{AFTER_CALL}(i64 %number) #0 {{\n  ret i32 0\n}}"
        if declaration[1] not in accessors:
            return declaration[0]
        head, *body = accessors[declaration[1]]
        lines = [f"define internal {head} alwaysinline #0 {{", *(f"  {x}" for x in body), "}"]
        if declaration[1] == "report_error":
            lines.append("declare void @TVMAPISetLastError(ptr)")
        return "\n".join(lines)

    return re.sub(r"^declare \w+ @(\w+)\(.*", define, text, flags=re.MULTILINE)
