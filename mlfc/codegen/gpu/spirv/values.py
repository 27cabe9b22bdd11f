"""How SPIR-V holds each type, and spells each primitive.

An integer of up to 32 bits is a word, extended as its type says, and so are the bits of a 16-bit
float. Narrow arithmetic then needs no feature of the device. A 64-bit integer is two words, unless
the target has the type.
"""

from collections.abc import Sequence

import numpy as np

from mlfc.codegen.gpu.spirv.assembler import Assembler, Id
from mlfc.errors import UnsupportedError
from mlfc.mlf.shaders import FEATURES
from mlfc.target.vulkan import VulkanLimits
from mlfc.tir.dtype import BOOL, FLOAT64, INDEX, INT64, UINT32, UINT64, DType
from mlfc.tir.passes.split_longs import HALVING_PRIMITIVES, is_long

_INSTRUCTIONS = {
    # Of floats, signed integers, unsigned ones and booleans.
    "add": ("FAdd", "IAdd", "IAdd", "LogicalOr"),
    "sub": ("FSub", "ISub", "ISub", ""),
    "mul": ("FMul", "IMul", "IMul", "LogicalAnd"),
    "neg": ("FNegate", "SNegate", "SNegate", ""),
    "raw_div": ("FDiv", "SDiv", "UDiv", ""),
    "natural_div": ("", "UDiv", "", ""),
    "natural_rem": ("", "UMod", "", ""),
    "raw_shl": ("", "ShiftLeftLogical", "ShiftLeftLogical", ""),
    "raw_shr": ("", "ShiftRightArithmetic", "ShiftRightLogical", ""),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "not": ("", "Not", "Not", "LogicalNot"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan", ""),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual", ""),
    "eq": ("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
    "select": ("Select",) * 4,
    "fma": ("Fma",),
    "abs": ("FAbs",),
    "floor": ("Floor",),
    "ceil": ("Ceil",),
    "round": ("RoundEven",),
    "raw_sqrt": ("Sqrt",),
    "top_bit": ("", "", "FindUMsb"),
}
PRIMITIVES = frozenset(
    {*_INSTRUCTIONS, *HALVING_PRIMITIVES, "raw_rem", "cast", "raw_cast", "bitcast", "guard", "ramp"}
)
_WRAPPING = ("add", "sub", "mul", "neg", "not", "raw_shl")
_ROUNDED = ("FAdd", "FSub", "FMul", "FDiv", "Fma")
"""Unless it is told not to, a driver may fuse these, or split them and reorder their terms."""


def _is_float(dtype: DType) -> bool:
    return dtype.is_float and not dtype.encoding


class Values:
    """The types, constants and arithmetic of one module."""

    def __init__(self, asm: Assembler, limits: VulkanLimits) -> None:
        self._asm, self.limits = asm, limits
        self.float_widths = {32}

    def may_use(self, option: str) -> bool:
        """Whether the target has a feature. If so, the module now needs it."""
        if option in self.limits.features:
            self._asm.header("Capability", FEATURES[option].capability)
        return option in self.limits.features

    def type(self, dtype: DType) -> Id:
        asm = self._asm
        if dtype == FLOAT64 and not self.may_use("supports_float64"):
            raise UnsupportedError(
                "the model computes in float64, which not every Vulkan device has; add "
                "-supports_float64=1 to the target if `mlfc devices` shows it, or use float32"
            )
        if _is_float(dtype):
            self.float_widths.add(dtype.bits)
            return asm.type("Float", dtype.bits)
        if is_long(dtype):
            return asm.type("Int", 64, 0) if self.may_use("supports_int64") else asm.words(2)
        return asm.type("Bool") if dtype == BOOL else asm.word

    def constant(self, value: float, dtype: DType) -> Id:
        asm, type = self._asm, self.type(dtype)
        if dtype == BOOL:
            return asm.constant(f"Constant{bool(value)}", type)
        if dtype.is_float:
            value = np.array(value, dtype.numpy).view(f"u{dtype.bytes}").item()
        words = [int(value) >> n & 0xFFFFFFFF for n in (0, 32)]
        if type == asm.words(2):
            return asm.constant("ConstantComposite", type, *map(asm.number, words))
        return asm.constant(
            "Constant", type, *words[: 2 if dtype != INDEX and dtype.bits > 32 else 1]
        )

    def apply(self, name: str, dtype: DType, operand: DType, args: Sequence[Id]) -> Id:
        """The primitive `name`, from values of type `operand` to one of type `dtype`."""
        asm, type = self._asm, self.type(dtype)
        match name:
            case "cast" | "raw_cast":
                return self._converted(args[0], operand, dtype)
            case "bitcast":
                return self._wrapped(self._retyped(args[0], self.type(operand), type), dtype)
            case "ne" if _is_float(operand) and args[0] == args[1]:
                return asm.emit("IsNan", type, args[0])
            case "lt" | "le" if operand == BOOL:
                words = [self._converted(x, BOOL, UINT32) for x in args]
                return self.apply(name, dtype, UINT32, words)
            case "lt" | "le" if operand == INT64:
                # Mesa 22.3 misjudges the signed comparison of a widened int32 with a constant.
                sign = self.constant(1 << 63, UINT64)
                flipped = [self.apply("xor", UINT64, UINT64, [x, sign]) for x in args]
                return self.apply(name, dtype, UINT64, flipped)
            case "raw_rem":
                # Vulkan leaves SRem undefined for negative operands.
                quotient = self.apply("raw_div", dtype, operand, args)
                return asm.emit("ISub", type, args[0], asm.emit("IMul", type, quotient, args[1]))
            case "join":
                return asm.emit("CompositeConstruct", type, *args)
            case "low_half" | "high_half":
                return asm.emit("CompositeExtract", type, args[0], int(name == "high_half"))
            case "upper_product":
                halves = asm.emit("UMulExtended", asm.type("Struct", type, type), *args)
                return asm.emit("CompositeExtract", type, halves, 1)
        column = 3 if operand == BOOL else 0 if _is_float(operand) else 2 - operand.is_signed
        result = asm.emit(instruction := _INSTRUCTIONS[name][column], type, *args)
        if instruction in _ROUNDED:
            asm.decorate(result, "NoContraction")
        return self._wrapped(result, dtype) if name in _WRAPPING else result

    def _retyped(self, value: Id, old: Id, new: Id) -> Id:
        return value if old == new else self._asm.emit("Bitcast", new, value)

    def _wrapped(self, word: Id, dtype: DType) -> Id:
        if dtype == BOOL or dtype.bits >= 32:
            return word
        extract = "BitFieldSExtract" if dtype.is_signed else "BitFieldUExtract"
        return self._asm.on_word(extract, word, 0, dtype.bits)

    def _converted(self, value: Id, old: DType, new: DType) -> Id:
        asm, type = self._asm, self.type(new)
        if new == BOOL:
            return self.apply("ne", BOOL, old, [value, self.constant(0, old)])
        if old == BOOL:
            return asm.emit("Select", type, value, self.constant(1, new), self.constant(0, new))
        before, after = ("F" if x.is_float else "S" if x.is_signed else "U" for x in (old, new))
        if (before == "F") != (after == "F"):
            return asm.emit(f"Convert{before}To{after}", type, value)
        if type != self.type(old):
            value = asm.emit(f"{before}Convert", type, value)
        is_kept = old.bits < new.bits and (new.is_signed or not old.is_signed)
        return value if is_kept else self._wrapped(value, new)

    def unpacked(self, words: Sequence[Id], dtype: DType, count: int) -> list[Id]:
        """The first `count` values in words of memory."""
        asm, type = self._asm, self.type(dtype)
        if dtype.bits == 64:
            pairs = zip(words[::2], words[1::2], strict=True)
            joined = (asm.emit("CompositeConstruct", asm.words(2), *pair) for pair in pairs)
            return [self._retyped(x, asm.words(2), type) for x in joined]
        if dtype.bits == 32:
            return [self._retyped(x, asm.word, type) for x in words]
        extract = "BitFieldSExtract" if dtype.is_signed else "BitFieldUExtract"
        places = (divmod(n * dtype.bits, 32) for n in range(count))
        fields = [asm.on_word(extract, words[n], bit, dtype.bits) for n, bit in places]
        return [self._converted(x, UINT32, BOOL) for x in fields] if dtype == BOOL else fields

    def packed(self, values: Sequence[Id], dtype: DType) -> list[Id]:
        """The words of memory that hold the values, and zeros after them."""
        asm, type = self._asm, self.type(dtype)
        if dtype.bits == 64:
            pairs = (self._retyped(x, type, asm.words(2)) for x in values)
            return [asm.emit("CompositeExtract", asm.word, x, n) for x in pairs for n in (0, 1)]
        if dtype.bits == 32:
            return [self._retyped(x, type, asm.word) for x in values]
        words: list[Id] = []
        for n, value in enumerate(values):
            unsigned = DType("uint", dtype.bits)
            field = value if dtype.kind == "float" else self._converted(value, dtype, unsigned)
            if bit := n * dtype.bits % 32:
                shifted = asm.on_word("ShiftLeftLogical", field, bit)
                words[-1] = asm.emit("BitwiseOr", asm.word, words[-1], shifted)
            else:
                words.append(field)
        return words
