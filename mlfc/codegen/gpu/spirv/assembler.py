"""Puts instructions in the sections of a SPIR-V module, and numbers their results."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

Id = int
Operand = int | str
"""An id, a literal number, or a literal string."""


def _numbered(text: str) -> dict[str, int]:
    words = text.split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


_OPCODES = _numbered("""
    Name 5  Extension 10  ExtInstImport 11  ExtInst 12  MemoryModel 14  EntryPoint 15
    ExecutionMode 16  Capability 17  TypeVoid 19  TypeBool 20  TypeInt 21  TypeFloat 22
    TypeVector 23  TypeArray 28  TypeRuntimeArray 29  TypeStruct 30  TypePointer 32
    TypeFunction 33  ConstantTrue 41  ConstantFalse 42  Constant 43  ConstantComposite 44
    SpecConstant 50  Function 54  FunctionParameter 55  FunctionEnd 56  FunctionCall 57
    Variable 59  Load 61  Store 62  AccessChain 65  Decorate 71  MemberDecorate 72
    CompositeConstruct 80  CompositeExtract 81  ConvertFToU 109  ConvertFToS 110  ConvertSToF 111
    ConvertUToF 112  UConvert 113  SConvert 114  FConvert 115  Bitcast 124  SNegate 126
    FNegate 127  IAdd 128  FAdd 129  ISub 130  FSub 131  IMul 132  FMul 133  UDiv 134  SDiv 135
    FDiv 136  UMod 137  UMulExtended 151  IsNan 156  LogicalEqual 164  LogicalNotEqual 165
    LogicalOr 166  LogicalAnd 167  LogicalNot 168  Select 169  IEqual 170  INotEqual 171
    ULessThan 176  SLessThan 177  ULessThanEqual 178  SLessThanEqual 179  FOrdEqual 180
    FUnordNotEqual 183  FOrdLessThan 184  FOrdLessThanEqual 188  ShiftRightLogical 194
    ShiftRightArithmetic 195  ShiftLeftLogical 196  BitwiseOr 197  BitwiseXor 198  BitwiseAnd 199
    Not 200  BitFieldSExtract 202  BitFieldUExtract 203  ControlBarrier 224  AtomicAnd 240
    AtomicOr 241  Phi 245  LoopMerge 246  SelectionMerge 247  Label 248  Branch 249
    BranchConditional 250  Return 253  ReturnValue 254
""")
_EXTENDED = _numbered("RoundEven 2  FAbs 4  Floor 8  Ceil 9  Sqrt 31  Fma 50  FindUMsb 75")
"""The instructions of GLSL.std.450."""
_DECORATIONS = _numbered("""
    SpecId 1  Block 2  ArrayStride 6  BuiltIn 11  Aliased 20  Coherent 23  NonWritable 24
    Binding 33  DescriptorSet 34  Offset 35  NoContraction 42
""")
STORAGE = _numbered("Input 1  Workgroup 4  Function 7  StorageBuffer 12")

_MAGIC, _VERSION = 0x07230203, 0x00010300
_SHADER, _LOGICAL, _GLSL450 = 1, 0, 1
_SECTIONS = (
    *("Capability", "Extension", "ExtInstImport", "MemoryModel", "EntryPoint", "ExecutionMode"),
    *("Name", "Decorate", "declarations", "functions"),
)


def _encoded(name: str, *operands: Operand) -> list[int]:
    words = [0]
    for operand in operands:
        if isinstance(operand, str):
            text = operand.encode()
            words += np.frombuffer(text + bytes(4 - len(text) % 4), "<u4").tolist()
        else:
            words.append(operand)
    words[0] = len(words) << 16 | _OPCODES[name]
    return words


class Assembler:
    """One module. Instructions go to the function that is open."""

    def __init__(self) -> None:
        self._sections: dict[str, list[int]] = {name: [] for name in _SECTIONS}
        self._ids = itertools.count(1)
        self._declared: dict[tuple[object, ...], Id] = {}
        self._body: list[int] = []
        self._variables: list[int] = []
        self._block = 0
        self.header("Capability", _SHADER)
        self._extended = self.new_id()
        self.header("ExtInstImport", self._extended, "GLSL.std.450")
        self.header("MemoryModel", _LOGICAL, _GLSL450)
        self.word = self.type("Int", 32, 0)

    def binary(self) -> bytes:
        head = [_MAGIC, _VERSION, 0, self.new_id(), 0]
        return np.array([*head, *itertools.chain(*self._sections.values())], "<u4").tobytes()

    def new_id(self) -> Id:
        return next(self._ids)

    # Outside functions

    def header(self, name: str, *operands: Operand, section: str = "") -> None:
        """An instruction of the section that has its name. A repeat adds nothing."""
        if (name, *operands) not in self._declared:
            self._declared[name, *operands] = 0
            self._sections[section or name] += _encoded(name, *operands)

    def decorate(self, target: Id, decoration: str, *values: int) -> None:
        self.header("Decorate", target, _DECORATIONS[decoration], *values)

    def block_of(self, element: Id, stride: int) -> Id:
        """The type of a storage buffer that is one array."""
        array = self.type("RuntimeArray", element)
        block = self.type("Struct", array)
        self.decorate(array, "ArrayStride", stride)
        self.decorate(block, "Block")
        self.header("MemberDecorate", block, 0, _DECORATIONS["Offset"], 0, section="Decorate")
        return block

    def type(self, kind: str, *operands: int) -> Id:
        if (key := (kind, *operands)) not in self._declared:
            self._declared[key] = result = self.new_id()
            self._sections["declarations"] += _encoded(f"Type{kind}", result, *operands)
        return self._declared[key]

    def words(self, count: int) -> Id:
        return self.word if count == 1 else self.type("Vector", self.word, count)

    def array(self, element: Id, length: int) -> Id:
        return self.type("Array", element, self.number(length))

    def declare(self, name: str, type: Id, *operands: int) -> Id:
        self._sections["declarations"] += _encoded(name, type, result := self.new_id(), *operands)
        return result

    def constant(self, name: str, type: Id, *operands: int) -> Id:
        if (key := (name, type, *operands)) not in self._declared:
            self._declared[key] = self.declare(name, type, *operands)
        return self._declared[key]

    def number(self, value: int) -> Id:
        """A word, which wraps."""
        return self.constant("Constant", self.word, value & 0xFFFFFFFF)

    def variable(self, storage: str, type: Id) -> Id:
        pointer = self.type("Pointer", STORAGE[storage], type)
        if storage != "Function":
            return self.declare("Variable", pointer, STORAGE[storage])
        self._variables += _encoded("Variable", pointer, result := self.new_id(), STORAGE[storage])
        return result

    # Inside functions

    @contextmanager
    def function(self, own: Id, result: Id, params: list[Id]) -> Iterator[list[Id]]:
        """Gives the ids of its parameters. Another function may be open, and is taken up again."""
        outer = self._body, self._variables, self._block
        self._body, self._variables = [], []
        self.add("Function", result, own, 0, self.type("Function", result, *params))
        values = [self.emit("FunctionParameter", type) for type in params]
        self._label(self.new_id())
        start = len(self._body)
        yield values
        self.add("FunctionEnd")
        self._body[start:start] = self._variables
        self._sections["functions"] += self._body
        self._body, self._variables, self._block = outer

    def add(self, name: str, *operands: int) -> None:
        self._body += _encoded(name, *operands)

    def emit(self, name: str, type: Id, *operands: int) -> Id:
        """An instruction that has a result."""
        if name in _EXTENDED:
            return self.emit("ExtInst", type, self._extended, _EXTENDED[name], *operands)
        self.add(name, type, result := self.new_id(), *operands)
        return result

    def on_word(self, name: str, value: Id, *numbers: int) -> Id:
        """An instruction on a word and constants."""
        return self.emit(name, self.word, value, *map(self.number, numbers))

    def element(self, storage: str, type: Id, variable: Id, *indices: Id) -> Id:
        """A pointer to a part of a variable."""
        pointer = self.type("Pointer", STORAGE[storage], type)
        return self.emit("AccessChain", pointer, variable, *indices)

    def _label(self, label: Id) -> None:
        self.add("Label", label)
        self._block = label

    def choose(self, condition: Id, type: Id | None, *sides: Callable[[], Id | None]) -> Id:
        """Branch to the code that the first side writes, or else the second's.

        With a `type`, each side gives a value, and the result is that of the one taken.
        """
        *labels, merge = (self.new_id() for _ in range(3))
        self.add("SelectionMerge", merge, 0)
        self.add("BranchConditional", condition, *labels)
        arrivals: list[int] = []
        for label, side in zip(labels, sides, strict=True):
            self._label(label)
            arrivals += side() or 0, self._block
            self.add("Branch", merge)
        self._label(merge)
        return self.emit("Phi", type, *arrivals) if type else 0

    @contextmanager
    def loop(self, start: Id, goes_on: Callable[[Id], Id]) -> Iterator[Id]:
        """Counts from `start` for as long as the condition that `goes_on` writes holds."""
        head, test, body, step, merge, following = (self.new_id() for _ in range(6))
        entry = self._block
        self.add("Branch", head)
        self._label(head)
        counter = self.emit("Phi", self.word, start, entry, following, step)
        self.add("LoopMerge", merge, step, 0)
        self.add("Branch", test)
        self._label(test)
        self.add("BranchConditional", goes_on(counter), body, merge)
        self._label(body)
        yield counter
        self.add("Branch", step)
        self._label(step)
        self.add("IAdd", self.word, following, counter, self.number(1))
        self.add("Branch", head)
        self._label(merge)
