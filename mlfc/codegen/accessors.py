"""Defines the accessors that packed functions call, in C and in LLVM text."""

import re
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import NamedTuple

from mlfc.codegen.c import literals as c
from mlfc.codegen.llvm import instructions as llvm
from mlfc.mlf import AFTER_CALL
from mlfc.tir.dtype import POINTER
from mlfc.tir.expr import Call, call
from mlfc.tir.passes.packed_abi import FIELDS, Field
from mlfc.tir.stmt import Function, all_expressions
from mlfc.tir.visit import walk

STATIC_WORKSPACE = call("static_workspace", POINTER)
"""The address of the workspace that the file's template defines."""


class _Accessor(NamedTuple):
    c_head: str
    c_body: str
    llvm_head: str
    llvm_body: tuple[str, ...]


def _of_field(name: str, field: Field) -> Iterator[tuple[str, _Accessor]]:
    c_type, kind = c.type_of(field.dtype), llvm.type_of(field.dtype)
    member = f".{name}" if field.record.startswith("mlfc_") else ""
    place = f"(({field.record}*)records)[index]{member}"
    locate = (
        f"%place = getelementptr [{field.stride} x i8], ptr %records, i64 %index, "
        f"i64 {field.offset}"
    )
    reader = _Accessor(
        f"{c_type} read_{name}(void* records, ptrdiff_t index)",
        f"return {place};",
        f"{kind} @read_{name}(ptr %records, i64 %index)",
        (locate, f"%value = load {kind}, ptr %place", f"ret {kind} %value"),
    )
    writer = _Accessor(
        f"void write_{name}(void* records, ptrdiff_t index, {c_type} value)",
        f"{place} = value;",
        f"i32 @write_{name}(ptr %records, i64 %index, {kind} %value)",
        (locate, f"store {kind} %value, ptr %place", "ret i32 0"),
    )
    yield from ((f"read_{name}", reader), (f"write_{name}", writer))


_ACCESSORS = dict(pair for name, field in FIELDS.items() for pair in _of_field(name, field)) | {
    "is_null": _Accessor(
        "int is_null(void* pointer)",
        "return pointer == NULL;",
        "i1 @is_null(ptr %pointer)",
        ("%null = icmp eq ptr %pointer, null", "ret i1 %null"),
    ),
    "is_misaligned": _Accessor(
        "int is_misaligned(void* pointer, size_t size)",
        "return (uintptr_t)pointer % (size < sizeof pointer ? size : sizeof pointer) != 0;",
        "i1 @is_misaligned(ptr %pointer, i64 %size)",
        # x86-64 and AArch64 load from any address.
        ("ret i1 false",),
    ),
    "null_pointer": _Accessor(
        "void* null_pointer(void)", "return NULL;", "ptr @null_pointer()", ("ret ptr null",)
    ),
    "static_workspace": _Accessor(
        "void* static_workspace(void)",
        "return workspace.bytes;",
        "ptr @static_workspace()",
        ("ret ptr @workspace",),
    ),
    "report_error": _Accessor(
        "void report_error(const char* message)",
        "TVMAPISetLastError(message);",
        "i32 @report_error(ptr %message)",
        ("call void @TVMAPISetLastError(ptr %message)", "ret i32 0"),
    ),
    # Only in C. A program need not define the function, so the reference to it is weak.
    "offer_error": _Accessor(
        "void offer_error(const char* message)",
        """#if defined(__GNUC__) && defined(__ELF__)
  extern void TVMAPISetLastError(const char*) __attribute__((weak));
  if (TVMAPISetLastError) TVMAPISetLastError(message);
  #endif
  (void)message;""",
        "",
        (),
    ),
}


def packed_header() -> str:
    """The text of `mlfc_packed.h`. Generated C carries a copy, and so needs no include path."""
    return (resources.files("mlfc.runtime") / "include" / "mlfc_packed.h").read_text("utf-8")


def c_accessors(functions: Iterable[Function]) -> list[str]:
    """The definitions of those that the functions call, since an unused one draws a warning."""
    roots = (x for function in functions for x in all_expressions(function.body))
    called = {node.name for node in walk(*roots) if isinstance(node, Call)}
    used = (accessor for name, accessor in _ACCESSORS.items() if name in called)
    return [f"static inline {x.c_head} {{\n  {x.c_body}\n}}" for x in used]


def with_llvm_accessors(text: str) -> str:
    """A printed module, with definitions in place of the declarations of accessors and hooks."""

    def define(declaration: re.Match[str]) -> str:
        if declaration[1] == AFTER_CALL:
            return f"define weak i32 @{AFTER_CALL}(i64 %number) #0 {{\n  ret i32 0\n}}"
        accessor = _ACCESSORS.get(declaration[1])
        if accessor is None:
            return declaration[0]
        lines = [f"define internal {accessor.llvm_head} alwaysinline #0 {{"]
        lines += [*(f"  {line}" for line in accessor.llvm_body), "}"]
        if declaration[1] == "report_error":
            lines.append("declare void @TVMAPISetLastError(ptr)")
        return "\n".join(lines)

    return re.sub(r"^declare \w+ @(\w+)\(.*", define, text, flags=re.MULTILINE)
