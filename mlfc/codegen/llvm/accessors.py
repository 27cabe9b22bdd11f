"""Defines the accessors that packed functions call, in LLVM text."""

import re
from collections.abc import Iterator

from mlfc.codegen.llvm.instructions import type_of
from mlfc.mlf import AFTER_CALL
from mlfc.tir.passes.packed_abi import FIELDS, Field


def _of_field(name: str, field: Field) -> Iterator[tuple[str, tuple[str, ...]]]:
    kind = type_of(field.dtype)
    locate = (
        f"%place = getelementptr [{field.stride} x i8], ptr %records, i64 %index, "
        f"i64 {field.offset}"
    )
    head = f"{kind} @read_{name}(ptr %records, i64 %index)"
    yield f"read_{name}", (head, locate, f"%value = load {kind}, ptr %place", f"ret {kind} %value")
    head = f"i32 @write_{name}(ptr %records, i64 %index, {kind} %value)"
    yield f"write_{name}", (head, locate, f"store {kind} %value, ptr %place", "ret i32 0")


_ACCESSORS = dict(pair for name, field in FIELDS.items() for pair in _of_field(name, field)) | {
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


def with_llvm_accessors(text: str) -> str:
    """A printed module, with definitions in place of the declarations of accessors and hooks."""

    def define(declaration: re.Match[str]) -> str:
        if declaration[1] == AFTER_CALL:
            return f"define weak i32 @{AFTER_CALL}(i64 %number) #0 {{\n  ret i32 0\n}}"
        if declaration[1] not in _ACCESSORS:
            return declaration[0]
        head, *body = _ACCESSORS[declaration[1]]
        lines = [f"define internal {head} alwaysinline #0 {{", *(f"  {x}" for x in body), "}"]
        if declaration[1] == "report_error":
            lines.append("declare void @TVMAPISetLastError(ptr)")
        return "\n".join(lines)

    return re.sub(r"^declare \w+ @(\w+)\(.*", define, text, flags=re.MULTILINE)
