"""Defines the accessors that packed functions call, in C."""

from collections.abc import Iterable, Iterator
from importlib import resources

from mlfc.codegen.c.literals import type_of
from mlfc.tir.expr import Call
from mlfc.tir.passes.packed_abi import FIELDS, Field
from mlfc.tir.stmt import Function, all_expressions
from mlfc.tir.visit import walk


def _of_field(name: str, field: Field) -> Iterator[tuple[str, tuple[str, str]]]:
    kind, params = type_of(field.dtype), "void* records, ptrdiff_t index"
    member = f".{name}" if field.record.startswith("mlfc_") else ""
    place = f"(({field.record}*)records)[index]{member}"
    yield f"read_{name}", (f"{kind} read_{name}({params})", f"return {place};")
    yield f"write_{name}", (f"void write_{name}({params}, {kind} value)", f"{place} = value;")


_ACCESSORS = dict(pair for name, field in FIELDS.items() for pair in _of_field(name, field)) | {
    "is_null": ("int is_null(void* pointer)", "return pointer == NULL;"),
    "is_misaligned": (
        "int is_misaligned(void* pointer, size_t size)",
        "return (uintptr_t)pointer % (size < sizeof pointer ? size : sizeof pointer) != 0;",
    ),
    "null_pointer": ("void* null_pointer(void)", "return NULL;"),
    "report_error": ("void report_error(const char* message)", "TVMAPISetLastError(message);"),
    # A program need not define the function, so the reference to it is weak.
    "offer_error": (
        "void offer_error(const char* message)",
        """#if defined(__GNUC__) && defined(__ELF__)
  extern void TVMAPISetLastError(const char*) __attribute__((weak));
  if (TVMAPISetLastError) TVMAPISetLastError(message);
  #endif
  (void)message;""",
    ),
}
"""The head and the body of each."""


def packed_header() -> str:
    """The text of `mlfc_packed.h`. Generated C carries a copy, and so needs no include path."""
    return (resources.files("mlfc.runtime") / "include" / "mlfc_packed.h").read_text("utf-8")


def c_accessors(functions: Iterable[Function]) -> list[str]:
    """The C of each accessor that the functions call. An unused one would draw a warning."""
    roots = (x for function in functions for x in all_expressions(function.body))
    called = {node.name for node in walk(*roots) if isinstance(node, Call)}
    used = (accessor for name, accessor in _ACCESSORS.items() if name in called)
    return [f"static inline {head} {{\n  {body}\n}}" for head, body in used]
