"""Prints accesses to memory so that WebAssembly's instructions can hold their offsets.

Such an offset does not wrap around, so LLVM uses one only for a sum that is known not to.
"""

from mlfc.codegen.llvm.instructions import Value, type_of
from mlfc.codegen.llvm.narrow import NarrowBody
from mlfc.codegen.llvm.printer import ModulePrinter
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Buffer, Const, Expr, Load, Op, address, linear, terms_of
from mlfc.tir.stmt import Store


class WasmBody(NarrowBody):
    """An address that was accessed lies in memory, so a later one is that plus an offset."""

    def __init__(self, module: ModulePrinter, name: str) -> None:
        super().__init__(module, name)
        self._anchors: dict[tuple[Buffer, Expr], tuple[int, Value]] = {}
        """For the variable part of an index: the constant of an earlier access, and its pointer."""

    def _load(self, load: Load) -> Value:
        self._prepare(load)
        return super()._load(load)

    def _store(self, store: Store) -> None:
        self._value(store.value)
        self._prepare(store)
        super()._store(store)

    def _prepare(self, access: Load | Store) -> None:
        """Make the address available, if it is sure to be accessed."""
        buffer, (index,) = access.buffer, access.indices
        match index:
            case Op("ramp", (base, Const(1))):
                index = base
        place = address(buffer, index)
        if access.mask is not None or index.dtype != INDEX or self._available.get(place):
            return
        terms, constant = terms_of(index)
        variable = linear(terms)
        first, anchor = self._anchors.get((buffer, variable), (0, self._bound[buffer]))
        is_anchored = not terms or self._available.get(address(buffer, variable + first)) == anchor
        if is_anchored and constant >= first:
            element = type_of(buffer.dtype, in_memory=True)
            step = f"getelementptr inbounds nuw {element}, {anchor}, i32 {constant - first}"
            pointer = self._compute("ptr", step)
        else:
            # Strength reduction would rewrite the sums that follow, and forget that they are safe.
            pointer = self._compute("ptr", f"freeze {self._address(buffer, index)}")
            self._anchors[buffer, variable] = constant, pointer
        self._available.add(place, pointer)
