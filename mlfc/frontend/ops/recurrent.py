"""Recurrent layers: one matrix product for all of the input, then a loop over time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from mlfc.frontend.arguments import expect, one_of
from mlfc.frontend.ops import activation
from mlfc.frontend.ops.operands import of_shape
from mlfc.frontend.registry import onnx_op
from mlfc.relay_ir.library import (
    concatenate,
    matmul,
    move_axis,
    reshape,
    strided,
    take,
    transpose,
    where,
)
from mlfc.relay_ir.tensor import (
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
from mlfc.tir.expr import Buffer, Expr, Load, as_expr, cast, op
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


def _packed(weights: Tensor, bias: Tensor) -> Tensor:
    """Transposed and cut into tiles of columns, each with its bias as a last row."""
    columns, depth = weights.shape
    tiles = ceil_div(columns, _MAX_TILE)
    width = round_up(ceil_div(columns, tiles), 8)

    def element(i: Index) -> Expr:
        row, column = i[1], i[0] * width + i[2]
        value = op("guard", row < depth, weights[column, row], bias[column])
        return op("guard", column < columns, value, 0)

    return compute((tiles, depth + 1, width), element)


def _product(code: Writer, vector: _Function, packed: Tensor) -> Buffer:
    tiles, rows, width = packed.shape
    result = code.array([tiles * width], packed.dtype, "product")
    with code.loop(tiles) as tile:
        sums = code.array([width], packed.dtype, "sums")
        code.fill(sums, [width], lambda i: packed[tile, rows - 1, i[0]])
        with code.loop(rows - 1) as k:
            code.fill(sums, [width], lambda i: op("fma", vector(k), packed[tile, k, i[0]], sums[i]))
        with code.loop(width, kind=LoopKind.VECTORIZED) as n:
            code.store(result[tile * width + n], sums[n])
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

    @property
    def size(self) -> int:
        return self.weights.shape[1]

    def packed(self, gates: range) -> Tensor:
        rows = range(gates.start * self.size, gates.stop * self.size)
        return _packed(take(self.weights, 0, rows), take(self.bias, 0, rows))

    def activate(self, which: int, value: Expr) -> Expr:
        if self.clip is not None:
            value = op("min", op("max", value, -self.clip), self.clip)
        return self.functions[which](value)


_Step = Callable[[Writer, _Function, Buffer], None]
"""Advances the state, whose first row is the output, given one step of the projected input."""


def _row(x: Tensor, n: int) -> Tensor:
    return compute(x.shape[1:], lambda i: x[(n, *i)])


def _recur(
    step: _Step, projected: Tensor, initial: Tensor, lengths: Tensor | None, *, reverse: bool
) -> Tensor:
    """The parts of the final state and then each step's output, in one tensor to save operands."""
    (steps, batch, _), (parts, _, size) = projected.shape, initial.shape
    with (
        procedure(((parts + steps, batch, size), initial.dtype)) as (code, (rows,)),
        code.loop(batch, kind=LoopKind.PARALLEL) as n,
    ):
        length = as_expr(steps)
        if lengths is not None:
            length = code.let(op("min", op("max", cast(lengths[n], INDEX), 0), length), "length")
        state = code.array((parts, size), initial.dtype, "state")
        code.fill(state, state.shape, lambda i: initial[i[0], n, i[1]])
        with code.loop(length) as count:
            time = length - 1 - count if reverse else count
            step(code, lambda column: projected[time, n, column], state)
            with code.loop(size, kind=LoopKind.VECTORIZED) as j:
                code.store(rows[parts + time, n, j], state[0, j])
        with code.loop(steps, start=length) as time, code.loop(size, kind=LoopKind.VECTORIZED) as j:
            code.store(rows[parts + time, n, j], 0)
        with code.loops(state.shape, LoopKind.VECTORIZED) as i:
            code.store(rows[i[0], n, i[1]], state[i])
    return rows


def _rnn_step(cell: _Cell) -> _Step:
    weights = cell.packed(range(1))

    def step(code: Writer, given: _Function, state: Buffer) -> None:
        fed_back = _product(code, lambda k: state[0, k], weights)
        code.fill(state, state.shape, lambda i: cell.activate(0, given(i[1]) + fed_back[i[1]]))

    return step


def _gru_step(cell: _Cell) -> _Step:
    size, weights = cell.size, cell.packed(range(3 if cell.linear_before_reset else 2))
    after_reset = None if cell.linear_before_reset else cell.packed(range(2, 3))

    def step(code: Writer, given: _Function, state: Buffer) -> None:
        fed_back = _product(code, lambda k: state[0, k], weights)
        code.fill(fed_back, [2 * size], lambda i: cell.activate(0, given(i[0]) + fed_back[i]))
        reset = after_reset and _product(
            code, lambda k: fed_back[size + k] * state[0, k], after_reset
        )
        with code.loop(size, kind=LoopKind.VECTORIZED) as j:
            memory = reset[j] if reset else fed_back[size + j] * fed_back[2 * size + j]
            new, update = cell.activate(1, given(2 * size + j) + memory), fed_back[j]
            code.store(state[0, j], (1 - update) * new + update * state[0, j])

    return step


def _lstm_step(cell: _Cell) -> _Step:
    size, weights = cell.size, cell.packed(range(4))

    def step(code: Writer, given: _Function, state: Buffer) -> None:
        fed_back = _product(code, lambda k: state[0, k], weights)
        with code.loop(size, kind=LoopKind.VECTORIZED) as j:
            i, o, f, c = (given(n * size + j) + fed_back[n * size + j] for n in range(4))
            memory = state[1, j]
            if cell.peepholes is not None:
                i, o, f = (
                    gate + cell.peepholes[n * size + j] * memory for n, gate in enumerate((i, o, f))
                )
            admit = cell.activate(0, i)
            keep = 1 - admit if cell.input_forget else cell.activate(0, f)
            code.store(memory, keep * memory + admit * cell.activate(1, c))
            # `memory` now reads the new cell. onnxruntime clips only the gates, and not it.
            code.store(state[0, j], cell.activate(0, o) * cell.functions[2](memory))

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
        step = kind.step(_Cell(*own, clip, input_forget, linear_before_reset))
        projected = matmul(x, transpose(_row(w, n), (1, 0))) + input_bias
        start = concatenate([take(state, 0, range(n, n + 1)) for state in states], 0)
        rows = _recur(step, projected, start, lengths, reverse=n == 1 or direction == "reverse")
        results.append(reshape(rows, (rows.shape[0], 1, batch, size)))
    y = concatenate([strided(rows, 0, len(states), steps) for rows in results], 1)
    finals = [concatenate([_row(rows, n) for rows in results], 0) for n in range(len(states))]
    return [move_axis(result, -2, 0) if layout else result for result in (y, *finals)]


onnx_op("RNN")(partial(_layer, _Kind(_rnn_step, 1, 1, ("Tanh",))))
onnx_op("GRU")(partial(_layer, _Kind(_gru_step, 3, 1, ("Sigmoid", "Tanh"))))
onnx_op("LSTM")(partial(_layer, _Kind(_lstm_step, 4, 2, ("Sigmoid", "Tanh", "Tanh"))))
