"""Branches and loops, and which loops are unrolled. What a run does not reach, it skips."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial, reduce

from mlfc.errors import UnsupportedError
from mlfc.frontend.common.arguments import (
    UnknownConditionError,
    UnknownValueError,
    axis_in,
    ints,
    sizes,
)
from mlfc.frontend.onnx.choices import chosen, on_both_sides
from mlfc.frontend.onnx.extent import check_extent
from mlfc.frontend.onnx.ops.real_loop import RealLoop, as_declared
from mlfc.frontend.onnx.ops.sequence import item, stack
from mlfc.frontend.onnx.protos import element_type
from mlfc.frontend.onnx.registry import Results, onnx_op
from mlfc.frontend.onnx.scope import Subgraph
from mlfc.frontend.onnx.values import Value, as_condition, scanned_tensors
from mlfc.relay_ir.tensors.bounds import value_bounds
from mlfc.relay_ir.tensors.dim import Dim, bounded, capacity, is_dynamic
from mlfc.relay_ir.tensors.dynamic import only_if, resized
from mlfc.relay_ir.tensors.loop_procedure import Iteration
from mlfc.relay_ir.tensors.loops import RankChangeError, WhileLoop
from mlfc.relay_ir.tensors.operations import (
    MAX_OPERANDS,
    cast,
    concatenate,
    maximum,
    move_axis,
    reshape,
    scalar,
    strided,
    take,
    with_item,
)
from mlfc.relay_ir.tensors.sizes import sizes_in
from mlfc.relay_ir.tensors.tensor import (
    GraphBuilder,
    Tensor,
    constant,
    current_builder,
    expect,
    full,
    same_size,
)
from mlfc.tir.dtype import BOOL, INT64
from mlfc.tir.expr import TRUE, Expr, const

MAX_ITERATIONS = 4096
"""Of all a model's loops together. Each iteration is a copy of the loop's body."""
_MAX_SHORT = 32
"""A longer loop is a real one, which compiles in a time that does not grow with it."""
_MAX_COUNTING = 256
"""Up to so many trips, a loop is unrolled to know an integer that may be a later node's size."""
_MIN_HEAVY_POINTS, _MAX_HEAVY_STAGES = 1 << 25, 3000
"""A body with so much work is unrolled all the same, if its copies have no more stages."""


def _trips(count: Tensor) -> int:
    """A constant, or a size that varies."""
    if count.value is None and value_bounds(scalar(count)).high <= MAX_ITERATIONS:
        return (sizes_in(count) or sizes(maximum(count, 0), "trip count"))[0]
    found = sizes_in(count) if count.value is None else None
    return (found or ints(count, "trip count"))[0]


def _both(a: Tensor, b: Tensor) -> Tensor:
    """A condition that is known to be false stays known, and so ends the unrolling."""
    return b if _holds(a) is True or _holds(b) is False else a & b


def _holds(condition: Tensor) -> bool | Expr:
    """An expression, if only a run can tell."""
    return scalar(condition) if (value := condition.value) is None else bool(value.item())


def _check_unrolled(body: Subgraph, trips: int | None) -> None:
    if trips is not None and trips <= MAX_ITERATIONS:
        check_extent(f"its body, {trips} times over,", body.graph, body.scope.functions, trips)


def _iterate(body: Subgraph, *inputs: Value) -> list[Value]:
    if next(body.scope.iterations) >= MAX_ITERATIONS:
        raise UnsupportedError(
            f"the model's loops have more than {MAX_ITERATIONS} iterations, which is too many to "
            "unroll; export the body alone, and call it in a loop"
        )
    return body(*inputs)


def _unscanned(
    body: Subgraph, first: int, inputs: Callable[[GraphBuilder], Sequence[Value]]
) -> list[Tensor]:
    """Tensors like the body's outputs from `first` on, for a loop that never runs it."""
    types = [info.type.tensor_type for info in body.graph.output[first:]]
    shapes = [[dim.dim_value for dim in x.shape.dim] for x in types]
    if all(x.elem_type and x.HasField("shape") for x in types) and all(map(all, shapes)):
        pairs = zip(shapes, types, strict=True)
        return [full(shape, 0, element_type(x.elem_type)) for shape, x in pairs]
    trial = GraphBuilder()  # Its stages, and with them its checks, are thrown away.
    trial.constants, trial.origin = current_builder().constants, current_builder().origin
    with trial.active():
        likes = scanned_tensors(Subgraph(body.graph, body.scope)(*inputs(trial))[first:])
    return [full(x.shape, 0, x.dtype) for x in likes]


class _Stack:
    """A loop's output. Its rows are joined as they come, so that few are alive at once."""

    def __init__(self, axis: int = 0) -> None:
        self._axis, self._count = axis, 0
        self._parts: list[Tensor] = []

    def push(self, row: Tensor) -> None:
        self._axis = axis_in(self._axis, row.rank + 1)
        self._parts.append(stack([row], self._axis))
        self._count = carry = self._count + 1
        while carry % MAX_OPERANDS == 0:
            carry //= MAX_OPERANDS
            self._parts[-MAX_OPERANDS:] = [concatenate(self._parts[-MAX_OPERANDS:], self._axis)]

    def joined(self, *, backward: bool = False) -> Tensor:
        whole = concatenate(self._parts, self._axis)
        return take(whole, self._axis, range(self._count)[::-1]) if backward else whole


def _empty_stack(like: Tensor, axis: int) -> Tensor:
    axis = axis_in(axis, like.rank + 1)
    return full((*like.shape[:axis], 0, *like.shape[axis:]), 0, like.dtype)


@onnx_op("If")
def branch(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Value]:
    def side(holds: bool) -> list[Value]:
        return (then_branch if holds else else_branch).branch({})

    holds = _holds(as_condition(condition))
    return side(holds) if isinstance(holds, bool) else on_both_sides(condition, side, chosen)


@onnx_op("Loop")
def loop(
    trip_count: Tensor | None = None,
    condition: Tensor | None = None,
    *state: Value,
    body: Subgraph,
    results: Results,
) -> list[Value]:
    expect(trip_count is not None or condition is not None, "it never ends")
    expect(trip_count is None or trip_count.size == 1, "its trip count must be a scalar")
    expect(len(body.graph.output) > len(state), "its body has too few outputs")
    unrolled = partial(_unrolled, trip_count, condition, state, body)
    given = None if trip_count is None else trip_count.value
    is_short = given is not None and given.item() <= _MAX_SHORT
    is_skipped = condition is not None and _holds(as_condition(condition)) is False
    if (is_short or is_skipped) and (made := _attempt(partial(unrolled, surely=True))) is not None:
        return made
    try:
        real = RealLoop(trip_count, condition, state, body, results)
        if _is_better_unrolled(real.loop) and (made := _attempt(unrolled)) is not None:
            return made
        return real.finish()
    except UnsupportedError as error:
        peeled = partial(_peeled, trip_count, condition, state, body, results)
        for way in (peeled, unrolled) if isinstance(error, RankChangeError) else (unrolled,):
            if (made := _attempt(way)) is not None:
                return made
        if given is None and trip_count and isinstance(error, RankChangeError):
            what = f"body cannot repeat ({error}), so its trip count"
            raise UnknownValueError(what, trip_count) from error
        raise


def _peeled(
    trip_count: Tensor | None,
    condition: Tensor | None,
    state: Sequence[Value],
    body: Subgraph,
    results: Results,
) -> list[Value]:
    """The first iteration apart, as it may broadcast the values to the ranks that they keep."""
    yes = constant(True, BOOL)
    runs = (yes if trip_count is None else trip_count > 0) & (condition or yes)
    if sizes_in(runs) != [1]:
        raise UnknownConditionError("first condition", runs)
    going, *made = body.again()(as_declared(constant(0, INT64), body), yes, *state)
    count, again = len(state), condition and as_condition(going)
    rest = RealLoop(trip_count and trip_count - 1, again, made[:count], body, results, 1).finish()
    rows = zip(scanned_tensors(made[count:]), scanned_tensors(rest[count:]), strict=True)
    return [*rest[:count], *(concatenate([stack([x], 0), others], 0) for x, others in rows)]


def _attempt(unroll: Callable[[], list[Value]]) -> list[Value] | None:
    """The results, or None with the graph as it was."""
    builder = current_builder()
    with suppress(UnsupportedError, RecursionError):
        with builder.apart() as nodes:
            results = unroll()
        builder.adopt(nodes)
        return results
    return None


def _is_better_unrolled(real: WhileLoop) -> bool:
    """Whether copies would make more known, or gain from schedules and still compile quickly."""
    trips = real.most_trips
    if real.trips is None or is_dynamic(real.trips):
        if real.ends_by_constants() and (real.has_open_sizes() or real.is_constant()):
            return True
    elif trips <= _MAX_SHORT or (
        (trips <= MAX_ITERATIONS and (real.is_constant() or real.has_constant_sizes()))
        or (trips <= _MAX_COUNTING and real.has_constant_integers())
    ):
        return True
    is_heavy = real.points >= _MIN_HEAVY_POINTS and not current_builder().is_trial
    return is_heavy and trips * real.stages <= _MAX_HEAVY_STAGES


def _unrolled(
    trip_count: Tensor | None,
    condition: Tensor | None,
    state: Sequence[Value],
    body: Subgraph,
    *,
    surely: bool = False,
) -> list[Value]:
    """A copy of the body for each iteration. With `surely`, only if each is sure to run."""
    body = body.again()
    trips = None if trip_count is None else _trips(trip_count)
    limit = None if trips is None else capacity(trips)
    _check_unrolled(body, limit)
    going: Value = condition or constant(True, BOOL)
    stacks, count = [_Stack() for _ in body.graph.output[1 + len(state) :]], 0
    # Each iteration goes on from the last one's values, whether or not that ran, so that their
    # shapes stay as fixed as they can. Only `finals` holds those of the last that did run.
    reached, finals, runs = constant(0, INT64), list(state), constant(True, BOOL)
    while limit is None or count < limit:
        if condition is not None:
            runs = _both(runs, reshape(as_condition(going), ()))
        if isinstance(trips, Dim) and count >= trips.low:
            runs = _both(runs, constant(trips) > count)
        if (holds := _holds(runs)) is False:
            break
        if holds is not True and (surely or limit is None or limit > MAX_ITERATIONS):
            raise UnknownConditionError("condition", runs)
        with nullcontext() if isinstance(holds, bool) else only_if(holds):
            going, *made = _iterate(body, as_declared(constant(count, INT64), body), going, *state)
        state, rows, count = tuple(made[: len(state)]), made[len(state) :], count + 1
        reached += 1 if holds is True else cast(runs, INT64)
        pairs = zip(state, finals, strict=True)
        finals = [new if holds is True else chosen(runs, new, old) for new, old in pairs]
        for output, row in zip(stacks, scanned_tensors(rows), strict=True):
            output.push(row)
    if count:
        length = count if reached.value is not None else bounded(reached[()], 0, count)
        joined = [output.joined() for output in stacks]
        return [*finals, *(resized(x, (length, *x.shape[1:])) for x in joined)]
    likes = _unscanned(
        body, 1 + len(state), lambda x: [as_declared(x.input("", (), INT64), body), going, *state]
    )
    return [*state, *(_empty_stack(like, 0) for like in likes)]


@onnx_op("Scan")
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    directions: Sequence[int] | None = None,
    opset: int,
) -> list[Tensor]:
    if opset < 9:
        return _scan_batches(inputs[0], inputs[1:], body, num_scan_inputs, directions)
    expect(0 < num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} inputs")
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    produced = len(body.graph.output) - len(state)
    axes, backward = (_each(x, len(scanned)) for x in (scan_input_axes, scan_input_directions))
    out_axes, prepend = (_each(x, produced) for x in (scan_output_axes, scan_output_directions))
    axes = [axis_in(axis, x.rank) for axis, x in zip(axes, scanned, strict=True)]
    sources = list(zip(scanned, axes, backward, strict=True))
    lengths = [x.shape[axis] for x, axis, _ in sources]
    expect(is_dynamic(*lengths) or len({*lengths}) == 1, "its scanned inputs differ in length")
    length = reduce(same_size, lengths)

    def items(at: int) -> list[Tensor]:
        return [item(x, axis, length - 1 - at if back else at) for x, axis, back in sources]

    def iterate(number: Tensor, current: Sequence[Tensor]) -> Iteration:
        at = bounded(number[()], 0, capacity(length) - 1)
        made = scanned_tensors(body.again()(*current, *items(at)))
        return Iteration(TRUE, made[: len(state)], made[len(state) :])

    def room(at: int, axis: int, most: float) -> int:
        expect(at == len(state), f"its state {at} changes shape")
        return capacity(length)

    if is_dynamic(length) or length > _MAX_SHORT:
        made = WhileLoop(const(length, INT64), TRUE, state, iterate, room).finish()
        rows = zip(made[len(state) :], out_axes, prepend, strict=True)
        return [*made[: len(state)], *(_placed(x, length, axis, back) for x, axis, back in rows)]
    _check_unrolled(body, length)

    stacks = [_Stack(axis) for axis in out_axes]
    for at in range(length):
        results = scanned_tensors(_iterate(body, *state, *items(at)))
        state = results[: len(state)]
        for output, row in zip(stacks, results[len(state) :], strict=True):
            output.push(row)
    if length:
        outputs = zip(stacks, prepend, strict=True)
        return [*state, *(output.joined(backward=bool(back)) for output, back in outputs)]

    def placeholders(trial: GraphBuilder) -> list[Tensor]:
        likes = (trial.input("", with_item(x.shape, axis), x.dtype) for x, axis, _ in sources)
        return [*state, *likes]

    return [*state, *map(_empty_stack, _unscanned(body, len(state), placeholders), out_axes)]


def _placed(rows: Tensor, length: int, axis: int, backward: int) -> Tensor:
    rows = strided(rows, 0, length - 1, length, -1) if backward else strided(rows, 0, 0, length)
    return move_axis(rows, 0, axis_in(axis, rows.rank))


def _each(given: Sequence[int] | None, count: int) -> list[int]:
    expect(count >= 0, "its body has too few outputs")
    expect(given is None or len(given) == count, f"it needs {count} axes and directions")
    return list(given or [0] * count)


def _scan_batches(
    lengths: Tensor | None,
    inputs: Sequence[Tensor],
    body: Subgraph,
    count: int,
    directions: Sequence[int] | None,
) -> list[Tensor]:
    """Opset 8 scans axis 1 for each place on axis 0, and pads the shorter results with zeros."""
    expect(0 < count <= len(inputs) and inputs[-1].rank > 1, "it has no batch to scan")
    batch, longest = inputs[-1].shape[:2]
    expect(batch > 0 and all(x.shape[:1] == (batch,) for x in inputs), "its batches differ")
    counts = [longest] * batch if lengths is None else ints(lengths, "sequence_lens")
    expect(len(counts) == batch and 0 <= min(counts) <= max(counts) <= longest, "a length is wrong")
    rows, carried = [], len(inputs) - count
    for at, size in enumerate(counts):
        row = [item(x, 0, at) for x in inputs]
        row[carried:] = [take(x, 0, range(size)) for x in row[carried:]]
        row = scan(
            *row, body=body, num_scan_inputs=count, scan_input_directions=directions, opset=9
        )
        row[carried:] = [
            concatenate([x, full((longest - size, *x.shape[1:]), 0, x.dtype)], 0)
            for x in row[carried:]
        ]
        rows.append(row)
    return [stack(list(parts), 0) for parts in zip(*rows, strict=True)]
