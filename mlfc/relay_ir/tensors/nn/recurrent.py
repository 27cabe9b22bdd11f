"""Recurrent layers: one matrix product for all of the input, then a loop over time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from mlfc.relay_ir.tensors.dim import capacity, greatest, is_dynamic, least
from mlfc.relay_ir.tensors.nn.cells import Activation, Cell, CellKind
from mlfc.relay_ir.tensors.nn.tiled_cells import TiledCell
from mlfc.relay_ir.tensors.operations import concatenate, matmul, reshape, strided, take, transpose
from mlfc.relay_ir.tensors.parallel import offer_if
from mlfc.relay_ir.tensors.tensor import Tensor, compute, current_builder, procedure
from mlfc.target import Cores
from mlfc.tir.dtype import FLOAT32, INDEX
from mlfc.tir.expr import ZERO, Buffer, Expr, as_expr, cast, op
from mlfc.tir.indexing import ceil_div
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind

_MAX_BLOCK = 96
"""With this many sequences in a block, fetching the weights takes little of a step's time."""
_MIN_SHARE = 1 << 16
"""The fewest multiply-adds of one sequence's step that repay passing the state to another core."""


class Direction(NamedTuple):
    """One pass over the sequences, with the activations that its `CellKind` asks for."""

    activations: Sequence[Activation]
    reverse: bool = False
    is_usual: bool = False
    """Whether gates take the logistic function, and all else tanh."""


class Weights(NamedTuple):
    """A layer's parameters. Each has an axis of directions, then one of the units, gate by gate."""

    input: Tensor
    recurrent: Tensor
    bias: Tensor
    """That of the input's product, followed by that of the state's."""
    peepholes: Tensor | None = None
    """For the first three gates of an LSTM."""


def recur(
    kind: CellKind,
    directions: Sequence[Direction],
    weights: Weights,
    x: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
    clip: float | None = None,
) -> list[Tensor]:
    """The output at every step, then each part of the final state. The caller checks the shapes.

    `x` has the axes (time, batch, feature), a part of the state (direction, batch, unit), and the
    output (time, direction, batch, unit), with zeros beyond each of `lengths`. `clip` bounds the
    magnitude of each gate before its activation.
    """
    (w, r, b, peepholes), (steps, batch, depth) = weights, x.shape
    (_, columns, size), cores, results = r.shape, current_builder().cores, []
    if cores and is_dynamic(batch):
        # With the steps end to end, a batch that is smaller than its room wastes no tile.
        x = reshape(x, (steps * batch, depth))
    for n, direction in enumerate(directions):
        input_bias, bias = (_row(reshape(_row(b, n), (2, columns)), half) for half in range(2))
        own = _row(r, n), bias, peepholes and _row(peepholes, n)
        cell = Cell(*own, direction.activations, clip, _sharers(batch, lengths))
        projected = matmul(x, transpose(_row(w, n), (1, 0))) + input_bias
        start = [take(state, 0, range(n, n + 1)) for state in states]
        layer = Recurrence(kind, direction, cell, projected, start, lengths, steps)
        is_tiled = x.dtype == FLOAT32 and projected.buffer.size
        rows = layer.in_blocks(cores) if cores and is_tiled else layer.over_time()
        results.append(reshape(rows, (rows.shape[0], 1, batch, size)))
    y = concatenate([strided(rows, 0, len(states), steps) for rows in results], 1)
    finals = [concatenate([_row(rows, n) for rows in results], 0) for n in range(len(states))]
    return [y, *finals]


def _sharers(batch: int, lengths: Tensor | None) -> int:
    """How many sequences advance together, and so load each weight once. Threads get two sets.

    On a GPU each sequence has a block of its own.
    """
    if lengths is not None or is_dynamic(batch) or current_builder().for_gpu:
        return 1
    return next((n for n in (4, 2) if batch % n == 0 and batch >= 2 * n), 1)


def _row(x: Tensor, n: int) -> Tensor:
    return compute(x.shape[1:], lambda i: x[(n, *i)])


class Recurrence(NamedTuple):
    """The loop of one direction. It is its node's `meaning`, so that a pass can write it again."""

    kind: CellKind
    direction: Direction
    cell: Cell
    projected: Tensor
    """The input times its weights. Time and batch may be one axis."""
    states: Sequence[Tensor]
    lengths: Tensor | None
    steps: int

    def given(self, time: Expr, sequence: Expr, column: Expr) -> Expr:
        """An element of `projected`."""
        if self.projected.rank == 3:
            return self.projected[time, sequence, column]
        return self.projected[time * self.states[0].shape[1] + sequence, column]

    def over_time(self) -> Tensor:
        """The parts of the final state, then each step's output: one tensor, to save operands."""
        kind, direction, cell, _, states, lengths, steps = self
        initial, sharers = concatenate(states, 0), cell.sharers
        parts, batch, size = initial.shape
        result = (parts + steps, batch, size), initial.dtype
        with (
            procedure(result, meaning=self) as (code, (rows,)),
            code.loop(batch // sharers, kind=LoopKind.PARALLEL) as number,
        ):
            first, length = number * sharers, as_expr(steps)
            if lengths is not None:
                length = code.let(
                    op("min", op("max", cast(lengths[first], INDEX), 0), length), "length"
                )
            state = code.array((parts, sharers, size), initial.dtype, "state")
            code.fill(state, state.shape, lambda i: initial[i[0], first + i[1], i[2]])
            with code.loop(length) as count:
                time = length - 1 - count if direction.reverse else count
                kind.step(cell, code, lambda n, column: self.given(time, first + n, column), state)
                with cell.units(code) as (n, j):
                    code.store(rows[parts + time, first + n, j], state[0, n, j])
            with code.loop(steps, start=length) as time, cell.units(code) as (n, j):
                code.store(rows[parts + time, first + n, j], 0)
            with code.loop(parts) as part, cell.units(code) as (n, j):
                code.store(rows[part, first + n, j], state[part, n, j])
        return rows

    def in_blocks(self, cores: Cores) -> Tensor:
        """What `over_time` gives, for a CPU. Threads take a block each, or share every step."""
        initial, steps, batch = concatenate(self.states, 0), self.steps, self.states[0].shape[1]
        sharing = _threads_in_a_step(self.cell.weights, batch, cores)
        apart = cores.count if sharing == 1 and capacity(batch) > 1 else 1
        room = min(ceil_div(capacity(batch), apart), _MAX_BLOCK)
        wanted = greatest(ceil_div(batch, room * apart), 1) * apart
        size = least(greatest(ceil_div(batch, wanted), 1), room)
        cell = replace(self.cell, sharers=room)
        tiled = partial(TiledCell, **vars(cell), machine=cores.machine, threads=sharing)
        result = (len(self.states) + steps, batch, cell.size), initial.dtype
        with (
            procedure(result, meaning=self) as (code, (rows,)),
            code.loop(ceil_div(batch, size), kind=offer_if(apart > 1)) as number,
        ):
            first = number * size
            state = code.array((len(self.states), room, cell.size), initial.dtype, "state")
            block = _Block(self, code, first, op("min", batch - first, size), state, rows)
            block.advance(initial, tiled)
        return rows


class _Block(NamedTuple):
    """Sequences that advance together until the longest ends."""

    layer: Recurrence
    code: Writer
    first: Expr
    sequences: Expr
    state: Buffer
    rows: Tensor

    def advance(self, initial: Tensor, tiled: partial[TiledCell]) -> None:
        layer, code, first, count, state, rows = self
        (kind, direction, *_, steps), (parts, _, size) = layer, state.shape
        with code.loops((parts, count, size), LoopKind.VECTORIZED) as (part, n, j):
            code.store(state[part, n, j], initial[part, first + n, j])
        longest = code.variable(ZERO, "longest")
        with code.loop(count) as n:
            code.store(longest, op("max", longest, self._length(n)))
            with (
                code.loop(steps, start=self._length(n)) as late,
                code.loops([size], LoopKind.VECTORIZED) as (j,),
            ):
                code.store(rows[parts + late, first + n, j], 0)
        self._finish(ZERO)
        with code.loop(op("min", longest, steps)) as step:

            def time(n: Expr) -> Expr:
                return op("max", self._length(n) - 1 - step, 0) if direction.reverse else step

            cell = tiled(sequences=self._going(step), step=step)
            kind.step(cell, code, lambda n, j: layer.given(time(n), first + n, j), state)
            with code.loop(count) as n, code.when(step < self._length(n)):
                self._put(parts + time(n), n, ZERO)
            self._finish(step + 1)

    def _length(self, n: Expr) -> Expr:
        lengths, steps = self.layer.lengths, as_expr(self.layer.steps)
        if lengths is None:
            return steps
        return op("min", op("max", cast(lengths[self.first + n], INDEX), 0), steps)

    def _going(self, step: Expr) -> Expr:
        """How many reach to the last that has not ended. PyTorch puts the longest first."""
        if self.layer.lengths is None:
            return self.sequences
        going = self.code.variable(ZERO, "going")
        with self.code.loop(self.sequences) as n, self.code.when(step < self._length(n)):
            self.code.store(going, n + 1)
        return op("min", op("max", self.code.let(going, "going"), 0), self.sequences)

    def _finish(self, length: Expr) -> None:
        """Writes the final states of the sequences of that length."""
        code, parts = self.code, self.state.shape[0]
        with (
            code.loop(self.sequences) as n,
            code.when(op("eq", self._length(n), length)),
            code.loop(parts) as part,
        ):
            self._put(part, n, part)

    def _put(self, row: Expr, n: Expr, part: Expr) -> None:
        with self.code.loop(self.state.shape[2], kind=LoopKind.VECTORIZED) as j:
            self.code.store(self.rows[row, self.first + n, j], self.state[part, n, j])


def _threads_in_a_step(weights: Tensor, batch: int, cores: Cores) -> int:
    """One, if each thread can have sequences of its own, and all of the weights in its cache."""
    is_cached = weights.buffer.nbytes <= cores.machine.l2_bytes
    if is_cached and not is_dynamic(batch) and batch >= 2 * cores.count:
        return 1
    return max(min(cores.count, weights.size // _MIN_SHARE), 1)
