"""Loads and stores, in a thread's own arrays, in a block's shared memory and in storage buffers.

The last two are arrays of words. A storage buffer is declared again for each size of access.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlfc.codegen.available import mentioned
from mlfc.codegen.gpu.spirv.assembler import Assembler, Id
from mlfc.codegen.gpu.spirv.values import Values
from mlfc.errors import UnsupportedError
from mlfc.mlf.shaders import MAX_DESCRIPTOR_ALIGNMENT, MAX_RANGE, ShaderBinding
from mlfc.target.vulkan import VulkanLimits
from mlfc.tir.expr import Buffer
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.lowering.threads import can_fail
from mlfc.tir.passes.split_vectors import VECTOR_BYTES
from mlfc.tir.stmt import STATUS, Function, written

_WORD = 4
_DEVICE_SCOPE, _WORKGROUP_SCOPE, _RELAXED = 1, 2, 0


def bindings_of(function: Function, limits: VulkanLimits) -> dict[Buffer, list[ShaderBinding]]:
    """Those of each buffer that a kernel uses. One that no descriptor could span has several."""
    used, changed = mentioned(function.body), written(function.body) | {function.scratch}
    room = min(limits.buffer_range, MAX_RANGE) - MAX_DESCRIPTOR_ALIGNMENT
    most = room // VECTOR_BYTES * VECTOR_BYTES
    found = {}
    for number, param in enumerate((*function.params, *[STATUS] * can_fail(function))):
        assert isinstance(param, Buffer)
        if (size := round_up(max(param.nbytes, 1), _WORD)) > MAX_RANGE:
            raise UnsupportedError(
                f"{function.name} uses a tensor of {size:,} bytes, and a Vulkan kernel addresses "
                "at most 2 GiB; compile for a smaller batch"
            )
        if param in used:
            starts, writes = range(0, size, most), param in changed
            found[param] = [
                ShaderBinding(number, at, min(most, size - at), writes) for at in starts
            ]
    return found


class _Place(NamedTuple):
    """Where a buffer lies within a parameter or a shared array."""

    root: Buffer
    offset: Id | None = None
    """In bytes."""


class _Unit(NamedTuple):
    """What one instruction reads or writes."""

    pointer: Id
    type: Id


class Memory:
    """The buffers of one module."""

    def __init__(self, asm: Assembler, values: Values, function: Function) -> None:
        self._asm, self._values = asm, values
        self._bindings = bindings_of(function, values.limits)
        self._order = [x for parts in self._bindings.values() for x in parts]
        self._private: dict[Buffer, Id] = {}
        self._shared: dict[Buffer, Id] = {}
        self._places = {x: _Place(x) for x in self._bindings}
        self._views: dict[ShaderBinding, dict[int, Id]] = defaultdict(dict)
        self._read: set[Buffer] = set()
        self._atomic: set[Buffer] = set()
        self._handed_on: set[Buffer] = set()
        self._specialized = functools.cache(self._specialization)

    def allocate_private(self, buffer: Buffer) -> None:
        array = self._asm.array(self._values.type(buffer.dtype), max(buffer.size, 1))
        self._private[buffer] = self._asm.variable("Function", array)

    def allocate_shared(self, buffer: Buffer) -> None:
        if buffer not in self._shared:
            array = self._asm.array(self._asm.word, ceil_div(max(buffer.nbytes, 1), _WORD))
            self._shared[buffer] = self._asm.variable("Workgroup", array)
            self._places[buffer] = _Place(buffer)

    def place(self, buffer: Buffer, root: Buffer, offset: Id) -> None:
        """Put a buffer in a parameter of bytes."""
        assert root.dtype.bytes == 1 and root in self._bindings
        self._places[buffer] = _Place(root, offset)

    def note_barrier(self) -> None:
        """Other threads may take up whatever has been read or written so far."""
        self._handed_on |= {x for x, parts in self._bindings.items() if self._views[parts[0]]}

    def finish(self) -> None:
        """Say what a driver may not assume, now that every access is known."""
        for buffer, parts in self._bindings.items():
            passes_values = buffer in self._handed_on or buffer in self._read & self._atomic
            for binding in parts:
                for view in (views := self._views[binding]).values():
                    if not binding.writes:
                        self._asm.decorate(view, "NonWritable")
                    if binding.writes and len(views) > 1:
                        self._asm.decorate(view, "Aliased")
                    if binding.writes and passes_values:
                        self._asm.decorate(view, "Coherent")

    def load(self, buffer: Buffer, index: Id, count: int = 1) -> list[Id]:
        """Neighbouring elements, of which the first is a multiple of their count."""
        asm = self._asm
        if buffer in self._private:
            return [asm.emit("Load", x.type, x.pointer) for x in self._own(buffer, index, count)]
        root, size = self._places[buffer].root, count * buffer.dtype.bytes
        length = ceil_div(size, _WORD)
        self._read.add(root)

        def read(units: list[_Unit], bit: Id | None) -> Id:
            parts = [asm.emit("Load", x.type, x.pointer) for x in units]
            if bit is not None:
                return asm.emit("ShiftRightLogical", asm.word, parts[0], bit)
            if len(parts) > 1:
                return asm.emit("CompositeConstruct", asm.words(length), *parts)
            return asm.emit("UConvert", asm.word, parts[0]) if size < _WORD else parts[0]

        data = self._access(buffer, index, count, asm.words(length), read)
        parts = (asm.emit("CompositeExtract", asm.word, data, n) for n in range(length))
        return self._values.unpacked(list(parts) if length > 1 else [data], buffer.dtype, count)

    def store(self, buffer: Buffer, index: Id, values: Sequence[Id]) -> None:
        asm, count = self._asm, len(values)
        if buffer in self._private:
            for unit, value in zip(self._own(buffer, index, count), values, strict=True):
                asm.add("Store", unit.pointer, value)
            return
        root, size = self._places[buffer].root, count * buffer.dtype.bytes
        words = self._values.packed(values, buffer.dtype)

        def write(units: list[_Unit], bit: Id | None) -> None:
            parts = words
            if bit is not None:
                self._store_field(root, units[0].pointer, words[0], bit, size)
                return
            if size < _WORD:
                parts = [asm.emit("UConvert", units[0].type, *words)]
            elif len(units) < len(words):
                parts = [asm.emit("CompositeConstruct", units[0].type, *words)]
            for unit, part in zip(units, parts, strict=True):
                asm.add("Store", unit.pointer, part)

        self._access(buffer, index, count, None, write)

    def _store_field(self, root: Buffer, pointer: Id, field: Id, bit: Id, size: int) -> None:
        """Other threads may be writing the rest of the word."""
        asm, word = self._asm, self._asm.word
        scope = _WORKGROUP_SCOPE if root in self._shared else _DEVICE_SCOPE
        ordering = asm.number(scope), asm.number(_RELAXED)
        mask = asm.emit("ShiftLeftLogical", word, asm.number((1 << 8 * size) - 1), bit)
        asm.emit("AtomicAnd", word, pointer, *ordering, asm.emit("Not", word, mask))
        asm.emit(
            "AtomicOr", word, pointer, *ordering, asm.emit("ShiftLeftLogical", word, field, bit)
        )
        self._atomic.add(root)

    def _own(self, buffer: Buffer, index: Id, count: int) -> list[_Unit]:
        type = self._values.type(buffer.dtype)
        return self._run("Function", type, self._private[buffer], index, count)

    def _run(self, storage: str, type: Id, array: Id, first: Id, count: int) -> list[_Unit]:
        indices = (self._asm.on_word("IAdd", first, n) if n else first for n in range(count))
        return [_Unit(self._asm.element(storage, type, array, x), type) for x in indices]

    def _over(self, value: Id, divisor: int) -> Id:
        places = divisor.bit_length() - 1
        return self._asm.on_word("ShiftRightLogical", value, places) if places else value

    def _past(self, position: Id, offset: Id | None, size: int) -> Id:
        if offset is None:
            return position
        return self._asm.emit("IAdd", self._asm.word, position, self._over(offset, size))

    def _access(
        self,
        buffer: Buffer,
        index: Id,
        count: int,
        result: Id | None,
        act: Callable[[list[_Unit], Id | None], Id | None],
    ) -> Id:
        """`act` gets the units that hold the elements, and their bit if they are part of one."""
        asm, (root, offset), size = self._asm, self._places[buffer], count * buffer.dtype.bytes
        # A position counts accesses of this size.
        position = self._past(self._over(index, count), offset, size)

        def in_words(position: Id) -> tuple[Id, Id | None]:
            if size >= _WORD:
                return asm.on_word("IMul", position, size // _WORD), None
            bit = asm.on_word("BitwiseAnd", asm.on_word("IMul", position, 8 * size), 31)
            return self._over(position, _WORD // size), bit

        def among(parts: Sequence[ShaderBinding]) -> Id:
            if len(parts) == 1:
                return bound(parts[0])
            low, high = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            border = asm.number(high[0].start // size)
            is_low = asm.emit("ULessThan", asm.type("Bool"), position, border)
            return asm.choose(is_low, result, lambda: among(low), lambda: among(high))

        def bound(binding: ShaderBinding) -> Id:
            own = (
                asm.on_word("ISub", position, binding.start // size) if binding.start else position
            )
            own = self._past(own, self._specialized(2 * self._order.index(binding)), size)
            if size >= _WORD or self._values.may_use(f"supports_{8 * size}bit_buffer"):
                return act([self._unit(binding, size, own)], None) or 0
            word, bit = in_words(own)
            return act([self._unit(binding, _WORD, word)], bit) or 0

        if root not in self._shared:
            return among(self._bindings[root])
        word, bit = in_words(position)
        units = self._run("Workgroup", asm.word, self._shared[root], word, ceil_div(size, _WORD))
        return act(units, bit) or 0

    def _specialization(self, number: int) -> Id:
        constant = self._asm.declare("SpecConstant", self._asm.word, 0)
        self._asm.decorate(constant, "SpecId", number)
        return constant

    def _unit(self, binding: ShaderBinding, size: int, position: Id) -> _Unit:
        asm, number, most = self._asm, self._order.index(binding), self._values.limits.descriptors
        type = asm.words(size // _WORD) if size >= _WORD else asm.type("Int", 8 * size, 0)
        shares = len(self._order) > most
        if size not in (views := self._views[binding]):
            if size == 1:
                asm.header("Extension", "SPV_KHR_8bit_storage")
            block = asm.block_of(type, size)
            views[size] = asm.variable("StorageBuffer", asm.array(block, most) if shares else block)
            asm.decorate(views[size], "DescriptorSet", 0)
            asm.decorate(views[size], "Binding", 0 if shares else number)
        descriptor = [self._specialized(2 * number + 1)] if shares else []
        indices = *descriptor, asm.number(0), position
        return _Unit(asm.element("StorageBuffer", type, views[size], *indices), type)
