"""Recurrent layers: one matrix product for all of the input, then a loop over time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlfc.frontend.common.arguments import expect, one_of
from mlfc.frontend.onnx.ops import activation
from mlfc.frontend.onnx.ops.operands import of_shape
from mlfc.frontend.onnx.registry import onnx_op
from mlfc.relay_ir.tensors.dim import is_dynamic
from mlfc.relay_ir.tensors.operations import (
    concatenate,
    matmul,
    move_axis,
    reshape,
    strided,
    take,
    transpose,
    where,
)
from mlfc.relay_ir.tensors.tensor import (
    GraphBuilder,
    Index,
    Tensor,
    compute,
    full,
    primitive,
    procedure,
    require,
)
from mlfc.tir.dtype import INDEX
from mlfc.tir.expr import Buffer, Expr, Load, as_expr, cast, const, op
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind
from mlfc.tir.visit import rewrite_loads

_MAX_TILE = 64
"""The sums that advance together: enough to hide their latency, and few enough for registers."""

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "relu": (activation.relu, ()),
    "tanh": (partial(primitive, "tanh"), ()),
    "sigmoid": (activation.sigmoid, ()),
    "affine": (lambda x, alpha=1.0, beta=0.0: x * alpha + beta, ("alpha", "beta")),
    "leakyrelu": (activation.leaky_relu, ("alpha",)),
    "thresholdedrelu": (activation.thresholded_relu, ("alpha",)),
    "scaledtanh": (
        lambda x, alpha=1.0, beta=1.0: primitive("tanh", x * beta) * alpha,
        ("alpha", "beta"),
    ),
    "hardsigmoid": (activation.hard_sigmoid, ("alpha", "beta")),
    "elu": (activation.elu, ("alpha",)),
    "softsign": (activation.softsign, ()),
    "softplus": (activation.softplus, ()),
}
"""Each with the parameters that it takes."""

_Function = Callable[[Expr], Expr]
_Matrix = Callable[[Expr, Expr], Expr]
"""It takes the number of a sequence among those that advance together, and a column."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Function]:
    """Those that take a parameter consume its values in order."""
    values = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function, takes = _ACTIVATIONS[one_of(name.lower(), "an activation", *_ACTIVATIONS)]
        given = {key: values[key].pop(0) for key in takes if values[key]}
        yield partial(_on_scalar, partial(function, **given))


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


def _sharers(batch: int, lengths: Tensor | None) -> int:
    """How many sequences advance together, and so load each weight once. Threads get two sets."""
    if lengths is not None or is_dynamic(batch):
        return 1
    return next((n for n in (4, 2) if batch % n == 0 and batch >= 2 * n), 1)


def _packed(weights: Tensor, bias: Tensor, sharers: int) -> Tensor:
    """Transposed and cut into tiles of columns, each with its bias as a last row."""
    columns, depth = weights.shape
    tiles = ceil_div(columns, _MAX_TILE // sharers)
    width = round_up(ceil_div(columns, tiles), 8)

    def element(i: Index) -> Expr:
        row, column = i[1], i[0] * width + i[2]
        value = op("guard", row < depth, weights[column, row], bias[column])
        return op("guard", column < columns, value, 0)

    return compute((tiles, depth + 1, width), element)


def _product(code: Writer, matrix: _Matrix, packed: Tensor, sharers: int) -> Buffer:
    tiles, rows, width = packed.shape
    result = code.array([sharers, tiles * width], packed.dtype, "product")
    with code.loop(tiles) as tile:
        sums = {const(n): code.array([width], packed.dtype, "sums") for n in range(sharers)}
        for own in sums.values():
            code.fill(own, [width], lambda i: packed[tile, rows - 1, i[0]])
        with code.loop(rows - 1) as k, code.loop(width, kind=LoopKind.VECTORIZED) as j:
            for n, own in sums.items():
                code.store(own[j], op("fma", matrix(n, k), packed[tile, k, j], own[j]))
        with code.loop(width, kind=LoopKind.VECTORIZED) as j:
            for n, own in sums.items():
                code.store(result[n, tile * width + j], own[j])
    return result


@dataclass(frozen=True)
class _Cell:
    """What one direction of a layer needs at each step."""

    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    functions: Sequence[_Function]
    clip: float | None
    input_forget: int
    linear_before_reset: int
    sharers: int

    @property
    def size(self) -> int:
        return self.weights.shape[1]

    def packed(self, gates: range) -> Tensor:
        rows = range(gates.start * self.size, gates.stop * self.size)
        return _packed(take(self.weights, 0, rows), take(self.bias, 0, rows), self.sharers)

    def feed_back(self, code: Writer, state: Buffer, weights: Tensor) -> Buffer:
        return _product(code, lambda n, k: state[0, n, k], weights, self.sharers)

    def units(self, code: Writer, gates: int = 1) -> AbstractContextManager[Index]:
        """Loops over the sequences, and over the units of that many gates."""
        return code.loops([self.sharers, gates * self.size], LoopKind.VECTORIZED)

    def activate(self, which: int, value: Expr) -> Expr:
        if self.clip is not None:
            value = op("min", op("max", value, -self.clip), self.clip)
        return self.functions[which](value)


_Step = Callable[[Writer, _Matrix, Buffer], None]
"""Advances the state, whose first part is the output, given one step of the projected input."""


def _row(x: Tensor, n: int) -> Tensor:
    return compute(x.shape[1:], lambda i: x[(n, *i)])


def _recur(
    cell: _Cell,
    step: _Step,
    projected: Tensor,
    initial: Tensor,
    lengths: Tensor | None,
    *,
    reverse: bool,
) -> Tensor:
    """The parts of the final state and then each step's output, in one tensor to save operands."""
    (steps, batch, _), (parts, _, size) = projected.shape, initial.shape
    sharers = cell.sharers
    with (
        procedure(((parts + steps, batch, size), initial.dtype)) as (code, (rows,)),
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
            time = length - 1 - count if reverse else count
            step(code, lambda n, column: projected[time, first + n, column], state)
            with cell.units(code) as (n, j):
                code.store(rows[parts + time, first + n, j], state[0, n, j])
        with code.loop(steps, start=length) as time, cell.units(code) as (n, j):
            code.store(rows[parts + time, first + n, j], 0)
        with code.loop(parts) as part, cell.units(code) as (n, j):
            code.store(rows[part, first + n, j], state[part, n, j])
    return rows


def _rnn_step(cell: _Cell) -> _Step:
    weights = cell.packed(range(1))

    def step(code: Writer, given: _Matrix, state: Buffer) -> None:
        fed_back = cell.feed_back(code, state, weights)
        with cell.units(code) as (n, j):
            code.store(state[0, n, j], cell.activate(0, given(n, j) + fed_back[n, j]))

    return step


def _gru_step(cell: _Cell) -> _Step:
    size, weights = cell.size, cell.packed(range(3 if cell.linear_before_reset else 2))
    after_reset = None if cell.linear_before_reset else cell.packed(range(2, 3))

    def step(code: Writer, given: _Matrix, state: Buffer) -> None:
        gates = cell.feed_back(code, state, weights)
        with cell.units(code, 2) as (n, j):
            code.store(gates[n, j], cell.activate(0, given(n, j) + gates[n, j]))
        reset = after_reset and _product(
            code, lambda n, k: gates[n, size + k] * state[0, n, k], after_reset, cell.sharers
        )
        with cell.units(code) as (n, j):
            memory = reset[n, j] if reset else gates[n, size + j] * gates[n, 2 * size + j]
            new, update = cell.activate(1, given(n, 2 * size + j) + memory), gates[n, j]
            code.store(state[0, n, j], (1 - update) * new + update * state[0, n, j])

    return step


def _lstm_step(cell: _Cell) -> _Step:
    size, weights = cell.size, cell.packed(range(4))

    def step(code: Writer, given: _Matrix, state: Buffer) -> None:
        fed_back = cell.feed_back(code, state, weights)
        with cell.units(code) as (n, j):
            i, o, f, c = (given(n, x * size + j) + fed_back[n, x * size + j] for x in range(4))
            memory = state[1, n, j]
            if cell.peepholes is not None:
                i, o, f = (
                    gate + cell.peepholes[x * size + j] * memory for x, gate in enumerate((i, o, f))
                )
            admit = cell.activate(0, i)
            keep = 1 - admit if cell.input_forget else cell.activate(0, f)
            code.store(memory, keep * memory + admit * cell.activate(1, c))
            # `memory` now reads the new cell. onnxruntime clips only the gates, and not it.
            code.store(state[0, n, j], cell.activate(0, o) * cell.functions[2](memory))

    return step


class _Kind(NamedTuple):
    step: Callable[[_Cell], _Step]
    gates: int
    states: int
    activations: tuple[str, ...]


def _layer(
    kind: _Kind,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    """The output at every step, then each part of the final state.

    Each operator's schema has refused the inputs and attributes that only the others take.
    """
    initial = [h, c][: kind.states]
    expect(x.rank == r.rank == 3, f"X {x.shape} and R {r.shape} must have three axes")
    one_of(direction, "direction", "forward", "reverse", "bidirectional")
    ways, size = 1 + (direction == "bidirectional"), hidden_size or r.shape[2]
    if one_of(layout, "layout", 0, 1):
        x = move_axis(x, 0, 1)
        initial = [state and move_axis(state, 0, 1) for state in initial]
    steps, batch, depth = x.shape
    columns, state_shape = kind.gates * size, (ways, batch, size)
    w, r = of_shape(w, (ways, columns, depth), "W"), of_shape(r, (ways, columns, size), "R")
    b = of_shape(b or full((ways, 2 * columns), 0, x.dtype), (ways, 2 * columns), "B")
    states = [
        of_shape(state or full(state_shape, 0, x.dtype), state_shape, "an initial state")
        for state in initial
    ]
    if lengths is not None:
        lengths = of_shape(lengths, (batch,), "sequence_lens")
        require((lengths >= 0) & (lengths <= steps), f"a length is outside 0 to {steps}")
        # As in onnxruntime, an empty sequence ends in a state of zeros.
        states = [where(reshape(lengths > 0, (batch, 1)), state, 0) for state in states]
    peepholes = peepholes and of_shape(peepholes, (ways, 3 * size), "P")
    names, count = activations or kind.activations * 2, len(kind.activations)
    functions = list(_activations(names, activation_alpha, activation_beta))
    expect(len(functions) in (ways * count, 2 * count), f"it needs {ways * count} activations")

    results = []
    for n in range(ways):
        input_bias, bias = (_row(reshape(_row(b, n), (2, columns)), half) for half in range(2))
        own = _row(r, n), bias, peepholes and _row(peepholes, n), functions[n * count :]
        cell = _Cell(*own, clip, input_forget, linear_before_reset, _sharers(batch, lengths))
        step = kind.step(cell)
        projected = matmul(x, transpose(_row(w, n), (1, 0))) + input_bias
        start = concatenate([take(state, 0, range(n, n + 1)) for state in states], 0)
        reverse = n == 1 or direction == "reverse"
        rows = _recur(cell, step, projected, start, lengths, reverse=reverse)
        results.append(reshape(rows, (rows.shape[0], 1, batch, size)))
    y = concatenate([strided(rows, 0, len(states), steps) for rows in results], 1)
    finals = [concatenate([_row(rows, n) for rows in results], 0) for n in range(len(states))]
    return [move_axis(result, -2, 0) if layout else result for result in (y, *finals)]


onnx_op("RNN")(partial(_layer, _Kind(_rnn_step, 1, 1, ("Tanh",))))
onnx_op("GRU")(partial(_layer, _Kind(_gru_step, 3, 1, ("Sigmoid", "Tanh"))))
onnx_op("LSTM")(partial(_layer, _Kind(_lstm_step, 4, 2, ("Sigmoid", "Tanh", "Tanh"))))
