"""Prints loops and addresses for machines whose pointers have 32 bits.

An index has 64 bits in the IR. Only its low half reaches an address, and the low half of a sum of
products needs only those of its operands, so that arithmetic is exact in 32 bits.
"""

from mlfc.codegen.llvm.instructions import Value
from mlfc.codegen.llvm.printer import FunctionBody, ModulePrinter
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Const, Expr, terms_of
from mlfc.tir.stmt import For, written

_LIMIT = 1 << 31


def _low_half(number: int) -> Value:
    return Value("i32", str((number + _LIMIT) % (2 * _LIMIT) - _LIMIT))


class NarrowBody(FunctionBody):
    """A function's instructions, with counters and offsets in 32 bits."""

    def __init__(self, module: ModulePrinter, name: str) -> None:
        super().__init__(module, name)
        self._counters: dict[Expr, Value] = {}

    def _loop(self, loop: For) -> None:
        match loop.start, loop.stop:
            case Const(start), Const(stop) if -_LIMIT <= start < stop < _LIMIT:
                self._narrow_loop(loop, int(start), int(stop))
            case _:
                super()._loop(loop)

    def _narrow_loop(self, loop: For, start: int, stop: int) -> None:
        head, latch, done, counter = map(self._fresh, ("loop", "latch", "done", "%i"))
        self._do(f"br label %{head}")
        self._available.overwrite(written(loop.body))
        entry = f"[{start}, %{self._label}]"
        with self._arm(head, latch):
            self._do(f"{counter} = phi i32 {entry}, [{counter}.next, %{latch}]")
            self._counters[loop.var] = Value("i32", counter)
            with self._binding(loop.var, self._compute("i64", f"sext i32 {counter} to i64")):
                self.stmt(loop.body)
            del self._counters[loop.var]
        self._start(latch)
        self._do(f"{counter}.next = add nsw i32 {counter}, 1")
        again = self._compute("i1", f"icmp ne i32 {counter}.next, {stop}")
        self._do(f"br {again}, label %{head}, label %{done}")
        self._start(done)

    def _offset(self, index: Expr) -> Value:
        if index.dtype != INDEX:
            return self._value(index)
        terms, constant = terms_of(index)
        total = _low_half(constant)
        for atom, factor in terms:
            low = self._counters.get(atom) or self._compute(
                "i32", f"trunc {self._value(atom)} to i32"
            )
            term = self._compute("i32", f"mul {low}, {_low_half(factor).name}")
            total = self._compute("i32", f"add {total}, {term.name}")
        return total
