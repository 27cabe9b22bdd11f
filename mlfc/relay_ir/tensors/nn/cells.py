"""What a recurrent layer does in one step of time."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlfc.relay_ir.tensors.operations import take
from mlfc.relay_ir.tensors.parallel import each
from mlfc.relay_ir.tensors.tensor import GraphBuilder, Index, Tensor, compute, current_builder
from mlfc.tir.expr import Buffer, Expr, Load, const, op
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import rewrite_loads

_MAX_TILE = 64
"""The sums that advance together: enough to hide their latency, and few enough for registers."""

Activation = Callable[[Tensor], Tensor]
"""An elementwise function."""
Matrix = Callable[[Expr, Expr], Expr]
"""It takes the number of a sequence among those that advance together, and a column."""


def _on_scalar(function: Callable[[Tensor], Tensor], value: Expr) -> Expr:
    """An elementwise function of tensors, as one expression."""
    with GraphBuilder().active() as builder:
        x = builder.input("x", (), value.dtype)
        y = function(x)

    def expand(load: Load) -> Expr:
        if load.buffer is x.buffer:
            return value
        return rewrite_loads(builder.producers[load.buffer].value, expand)

    return rewrite_loads(y[()], expand)


def multiply_panel(
    code: Writer,
    matrix: Matrix,
    rows: Sequence[Expr],
    panels: Tensor,
    panel: Expr,
    result: Buffer,
    ahead: tuple[Expr, Expr] | None = None,
) -> None:
    """Some rows of the matrix times one of a cell's `panels`, with the sums in registers.

    `ahead` is another panel, and a column of it to prefetch meanwhile.
    """
    depth, width = panels.shape[1] - 1, panels.shape[2]
    sums = {n: code.array([width], panels.dtype, "sums") for n in rows}
    for own in sums.values():
        code.fill(own, [width], lambda i: panels[panel, depth, i[0]])
    with code.loop(depth) as k:
        if ahead:
            code.prefetch(panels[ahead[0], k, ahead[1]])
        with code.loop(width, kind=LoopKind.VECTORIZED) as j:
            for n, own in sums.items():
                code.store(own[j], op("fma", matrix(n, k), panels[panel, k, j], own[j]))
    with code.loop(width, kind=LoopKind.VECTORIZED) as j:
        for n, own in sums.items():
            code.store(result[n, panel * width + j], own[j])


@dataclass(frozen=True)
class Cell:
    """The weights of one direction of a layer, for `sharers` sequences that advance together."""

    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None
    sharers: int

    @property
    def size(self) -> int:
        return self.weights.shape[1]

    def panels(self, gates: range, count: int, width: int) -> Tensor:
        """The weights of those gates, transposed and cut up, each with its bias as a last row."""
        rows = range(gates.start * self.size, gates.stop * self.size)
        weights, bias = take(self.weights, 0, rows), take(self.bias, 0, rows)

        def element(i: Index) -> Expr:
            row, column = i[1], i[0] * width + i[2]
            value = op("guard", row < self.size, weights[column, row], bias[column])
            return op("guard", column < len(rows), value, 0)

        return compute((count, self.size + 1, width), element)

    def product(self, code: Writer, matrix: Matrix, gates: range) -> Buffer:
        """The matrix times the weights of those gates, with their bias.

        A GPU has one panel, since each of its threads sums a column.
        """
        columns, for_gpu = len(gates) * self.size, current_builder().for_gpu
        count = 1 if for_gpu else ceil_div(columns, _MAX_TILE // self.sharers)
        width = round_up(ceil_div(columns, count), 8)
        panels = self.panels(gates, count, width)
        result = code.array([self.sharers, count * width], panels.dtype, "product")
        if for_gpu:
            with each(code, result.shape) as (row, column):
                total = code.variable(panels[0, self.size, column], "total")
                with code.loop(self.size) as k:
                    code.store(total, op("fma", matrix(row, k), panels[0, k, column], total))
                code.store(result[row, column], total)
        else:
            with code.loop(count) as panel:
                rows = [const(n) for n in range(self.sharers)]
                multiply_panel(code, matrix, rows, panels, panel, result)
        return result

    def feed_back(self, code: Writer, state: Buffer, gates: int) -> Buffer:
        return self.product(code, lambda n, k: state[0, n, k], range(gates))

    def units(self, code: Writer, gates: int = 1) -> AbstractContextManager[Index]:
        """Loops over the sequences, and over the units of that many gates."""
        return code.loops([self.sharers, gates * self.size], LoopKind.VECTORIZED)

    def activate(self, which: int, value: Expr) -> Expr:
        if self.clip is not None:
            value = op("min", op("max", value, -self.clip), self.clip)
        return self.apply(which, value)

    def apply(self, which: int, value: Expr) -> Expr:
        """An activation, with no clip."""
        return _on_scalar(self.activations[which], value)

    def times(self, gate: Expr, value: Expr) -> Expr:
        return gate * value

    def complement(self, gate: Expr) -> Expr:
        return 1 - gate


Step = Callable[[Cell, Writer, Matrix, Buffer], None]
"""Advances the state, whose first part is the output, given one step of the projected input."""


def _rnn_step(cell: Cell, code: Writer, given: Matrix, state: Buffer) -> None:
    """Its one activation counts as the last, since the first is that of gates."""
    fed_back = cell.feed_back(code, state, 1)
    with cell.units(code) as (n, j):
        code.store(state[0, n, j], cell.activate(-1, given(n, j) + fed_back[n, j]))


def _gru_step(
    cell: Cell, code: Writer, given: Matrix, state: Buffer, *, reset_after: bool = False
) -> None:
    size, times, reset = cell.size, cell.times, None
    gates = cell.feed_back(code, state, 3 if reset_after else 2)
    with cell.units(code, 2) as (n, j):
        code.store(gates[n, j], cell.activate(0, given(n, j) + gates[n, j]))
    if not reset_after:
        reset = cell.product(
            code, lambda n, k: times(gates[n, size + k], state[0, n, k]), range(2, 3)
        )
    with cell.units(code) as (n, j):
        memory = reset[n, j] if reset else times(gates[n, size + j], gates[n, 2 * size + j])
        new, update = cell.activate(1, given(n, 2 * size + j) + memory), gates[n, j]
        output = state[0, n, j]
        code.store(output, times(cell.complement(update), new) + times(update, output))


def _lstm_step(
    cell: Cell, code: Writer, given: Matrix, state: Buffer, *, coupled: bool = False
) -> None:
    size, times, fed_back = cell.size, cell.times, cell.feed_back(code, state, 4)
    with cell.units(code) as (n, j):
        i, o, f, c = (given(n, x * size + j) + fed_back[n, x * size + j] for x in range(4))
        memory = state[1, n, j]
        if (peepholes := cell.peepholes) is not None:
            i, o, f = (
                gate + times(peepholes[x * size + j], memory) for x, gate in enumerate((i, o, f))
            )
        admit = cell.activate(0, i)
        keep = cell.complement(admit) if coupled else cell.activate(0, f)
        code.store(memory, times(keep, memory) + times(admit, cell.activate(1, c)))
        # `memory` now reads the new cell. onnxruntime clips only the gates, and not it.
        code.store(state[0, n, j], times(cell.activate(0, o), cell.apply(2, memory)))


class CellKind(NamedTuple):
    """A step, with the number of gates in its weights and the number of parts in its state."""

    step: Step
    gates: int
    states: int


RNN = CellKind(_rnn_step, 1, 1)
"""It has one gate and one activation."""
GRU = CellKind(_gru_step, 3, 1)
"""Its gates are update, reset and new. One activation serves the first two, and one the last."""
RESET_AFTER_GRU = CellKind(partial(_gru_step, reset_after=True), 3, 1)
"""Its reset gate scales the state's product with the weights, instead of the state."""
LSTM = CellKind(_lstm_step, 4, 2)
"""Its gates are input, output, forget and new, and its state is the output and the memory.

One activation serves the first three gates, one the last, and one the memory.
"""
COUPLED_LSTM = CellKind(partial(_lstm_step, coupled=True), 4, 2)
"""It forgets as much as its input gate admits, and so ignores its forget gate."""
