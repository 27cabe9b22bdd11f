"""Spells the instructions of `tir/instructions/matrix.py`, as functions that LLVM inlines."""

import re
from collections.abc import Iterable, Sequence

from mlfc.codegen.llvm.instructions import Instruction, Value, call
from mlfc.target import Target
from mlfc.target.cpus import MATRIX_FEATURES, with_implied
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS

_BYTES, _SUMS = "<16 x i8>", "<4 x i32>"
_IN_VECTORS = {
    "smmla": ("aarch64.neon.smmla.v4i32.v16i8", _SUMS, _BYTES),
    "usmmla": ("aarch64.neon.usmmla.v4i32.v16i8", _SUMS, _BYTES),
    "bfmmla": ("aarch64.neon.bfmmla", "<4 x float>", "<8 x bfloat>"),
    "vdpbf16ps": ("x86.avx512bf16.dpbf16ps.512", "<16 x float>", "<32 x bfloat>"),
}
"""For each, LLVM's intrinsic, and the types of its sums and of its operands."""

_ROW_BYTES = Value("i64", "64")
_CONFIGURATION = bytes([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
"""The palette, and then the bytes in a row and the rows of each tile."""


def matrix_definition(name: str) -> str | None:
    """The function of that name, if it is one of these."""
    if name in _IN_VECTORS:
        return _defined(name, ["sums", "data", "weights"], _in_vectors(name))
    if not (found := re.fullmatch(r"([a-z_\d]+?)((?:_\d)*)", name)):
        return None
    tiles, place = [Value("i8", x) for x in found[2].split("_")[1:]], Value("ptr", "%place")
    match found[1]:
        case "tile_configure":
            text = "".join(f"\\{byte:02x}" for byte in _CONFIGURATION)
            lines = ["%place = alloca [64 x i8], align 64", f'store [64 x i8] c"{text}", {place}']
            return _defined(name, [], [*lines, _x86("ldtilecfg", place)])
        case "tile_release":
            return _defined(name, [], [_x86("tilerelease")])
        case "tile_zero":
            return _defined(name, [], [_x86("tilezero", *tiles)])
        case "tile_load":
            return _defined(name, ["place"], [_x86("tileloadd64", *tiles, place, _ROW_BYTES)])
        case "tile_store":
            return _defined(name, ["place"], [_x86("tilestored64", *tiles, place, _ROW_BYTES)])
        case product if product in MATRIX_PRODUCTS:
            return _defined(name, [], [_x86(product, *tiles)])
    return None


def needed_features(target: Target, texts: Iterable[str]) -> tuple[str, ...]:
    """The target's features, less those of the matrix instructions that the code lacks."""
    called = {name for text in texts for name in re.findall(r"call i32 @([a-z\d]+)", text)}
    used = [x for x in target.features if called.intersection(MATRIX_FEATURES.get(x, ()))]
    plain = (x for x in target.features if x not in MATRIX_FEATURES)
    return tuple(sorted({*plain, *(with_implied(target.arch or "", used) if used else ())}))


def _x86(intrinsic: str, *args: Value) -> Instruction:
    return call("void", f"llvm.x86.{intrinsic}", args)


def _in_vectors(name: str) -> list[str | Instruction]:
    intrinsic, sums, operand = _IN_VECTORS[name]
    data = [f"%a = load {operand}, ptr %data, align 1"]
    if MATRIX_PRODUCTS[name].shape.rows == 1:
        words = f"<{MATRIX_PRODUCTS[name].shape.columns} x i32>"
        data = [
            "%word = load <1 x i32>, ptr %data, align 1",
            f"%words = shufflevector <1 x i32> %word, <1 x i32> poison, {words} zeroinitializer",
            f"%a = bitcast {words} %words to {operand}",
        ]
    args = [Value(sums, "%old"), Value(operand, "%a"), Value(operand, "%b")]
    text, declaration = call(sums, f"llvm.{intrinsic}", args)
    return [
        *data,
        f"%b = load {operand}, ptr %weights, align 1",
        f"%old = load {sums}, ptr %sums",
        Instruction(f"%new = {text}", declaration),
        f"store {sums} %new, ptr %sums",
    ]


def _defined(name: str, pointers: Sequence[str], lines: Sequence[str | Instruction]) -> str:
    body = [x if isinstance(x, Instruction) else Instruction(x) for x in (*lines, "ret i32 0")]
    head = f"define internal i32 @{name}({', '.join(f'ptr %{x}' for x in pointers)})"
    text = [f"{head} alwaysinline #0 {{", *(f"  {x.text}" for x in body), "}"]
    return "\n".join([*text, *(x.declaration for x in body if x.declaration)])
