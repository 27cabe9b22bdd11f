"""Random kernels with their right answers, and random schedules of them.

Each stage is a function that runs both on expressions and on Python numbers. All values are small
whole numbers, so that floats give the same bits in any order.
"""

import contextlib
import math

import numpy as np

from mlfc.tir.dtype import FLOAT32, INT32, INT64
from mlfc.tir.expr import TRUE, Buffer, Expr, as_expr, cast, op
from mlfc.tir.scheduling.nests import ScheduleError
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.stage import Kernel, Reduce, make_axes, make_map


class _Symbols:
    true = TRUE

    def __init__(self, dtype):
        self.dtype = dtype

    def load(self, buffer, indices):
        return cast(buffer[indices], self.dtype)

    def number(self, index):
        return cast(as_expr(index), self.dtype)

    def index(self, value):
        return cast(value, as_expr(0).dtype)

    def clamp(self, x, low, high):
        return op("min", op("max", x, low), high)

    def guard(self, condition, then, otherwise):
        condition = TRUE & condition if isinstance(condition, Expr) else as_expr(condition) > 0
        return op("guard", condition, as_expr(then(), self.dtype), as_expr(otherwise(), self.dtype))


class _Numbers:
    true = True

    def __init__(self, arrays):
        self.arrays = arrays

    def load(self, buffer, indices):
        assert min(indices, default=0) >= 0
        return self.arrays[buffer][tuple(indices)].item()

    number = index = staticmethod(int)

    def clamp(self, x, low, high):
        return min(max(x, low), high)

    def guard(self, condition, then, otherwise):
        return then() if condition else otherwise()


def _index(rng, extents):
    """A function of the axes, mostly of the kinds that operators use."""
    if not extents or rng.random() < 0.05:
        return lambda at: 0
    a, b = (rng.randrange(len(extents)) for _ in range(2))
    k, shift = rng.choice([2, 2, 3]), rng.randint(-2, 2)
    plain = [lambda at: at[a], lambda at: at[a] + shift, lambda at: at[a] + at[b] + shift]
    return rng.choice(
        [
            *plain * 3,
            lambda at: at[a] * k + at[b] + shift,
            lambda at: extents[a] - 1 - at[a],
            lambda at: at[a] - at[b] + shift,
            lambda at: (at[a] + shift) // k,
            lambda at: at[a] % k,
            lambda at: (at[a] * extents[b] + at[b]) // k,
        ]
    )


def _read(rng, extents, buffers, where):
    """A load that some means keeps inside its buffer, such as a condition added to `where`."""
    buffer = rng.choice(buffers + buffers[-1:] * 3)
    indices = [_index(rng, extents) for _ in buffer.shape]
    limits = list(zip(indices, buffer.shape, strict=True))
    safe = all(0 <= f(at) < size for at in np.ndindex(*extents) for f, size in limits)
    how = "plain" if safe else rng.choice(["guard", "guard", "clamp", "wrap", "where", "where"])
    if buffer.shape and rng.random() < 0.06:
        how, table = "gather", _read(rng, extents, buffers, None)

    def inside(m, at):
        condition = m.true
        for f, size in limits:
            index = f(at) if m.true is True else as_expr(f(at))
            condition = condition & (index >= 0) & (index < size)
        return condition

    if how == "where" and where is not None:
        where.append(inside)
        how = "plain"

    def read(m, at):
        places = [f(at) for f in indices]
        if how == "gather":
            places[0] = m.index(table(m, at))
        if how in ("clamp", "gather"):
            places = [m.clamp(x, 0, size - 1) for x, size in zip(places, buffer.shape, strict=True)]
        elif how == "wrap":
            places = [x % size for x, size in zip(places, buffer.shape, strict=True)]
        elif how != "plain":
            return m.guard(inside(m, at), lambda: m.load(buffer, places), lambda: 1)
        return m.load(buffer, places)

    # Inputs are small already. Clamping the rest keeps every sum exact.
    return read if buffer.name.startswith("x") else lambda m, at: m.clamp(read(m, at), -50, 50)


def _value(rng, extents, buffers, where):
    a = _read(rng, extents, buffers, where)
    if rng.random() < 0.3:
        return a
    b, position = _read(rng, extents, buffers, where), _index(rng, extents)
    return rng.choice(
        [
            lambda m, at: a(m, at) * b(m, at),
            lambda m, at: a(m, at) - b(m, at),
            lambda m, at: a(m, at) + b(m, at) + m.number(position(at)),
            lambda m, at: m.guard(a(m, at) > 0, lambda: b(m, at), lambda: m.number(position(at))),
        ]
    )


def _extents(rng, rank, most):
    while True:
        extents = [rng.choice([1, 2, 3, 4, 5, 7, 8, 9, 13]) for _ in range(rank)]
        if math.prod(extents) <= most:
            return tuple(extents)


def _map(rng, name, dtype, arrays):
    shape = _extents(rng, rng.choice([0, 1, 1, 2, 2, 2, 3]), 70)
    value, axes = _value(rng, shape, list(arrays), None), make_axes(shape)
    stage = make_map(name, axes, value(_Symbols(dtype), axes))
    return stage, [[value(_Numbers(arrays), at) for at in np.ndindex(*shape)]]


def _reduce(rng, name, dtype, arrays):
    shape = _extents(rng, rng.choice([0, 1, 1, 2, 2]), 24)
    over = _extents(rng, rng.choice([1, 1, 2]), 13)
    reducer = rng.choice(["add", "add", "add", "mul", "min", "max", "argmin", "argmax"])
    where = []
    term = _value(rng, shape + over, list(arrays), where)
    if rng.random() < 0.2:
        test = _read(rng, shape + over, list(arrays), None)
        where.append(lambda m, at: test(m, at) > -2)

    def value(m, at):
        return m.guard(term(m, at) > 0, lambda: 1, lambda: -1) if reducer == "mul" else term(m, at)

    axes, inner, symbols = make_axes(shape), make_axes(over, "k"), _Symbols(dtype)
    values, condition = [value(symbols, axes + inner)], TRUE
    for part in where:
        condition &= part(symbols, axes + inner)
    if reducer.startswith("arg"):
        values.append(cast(inner[0], INT64))
    outputs = tuple(Buffer(f"{name}{'_at' * n}", shape, x.dtype) for n, x in enumerate(values))
    stage = Reduce(outputs, axes, tuple(values), inner, reducer, condition)

    numbers, results = _Numbers(arrays), []
    least, greatest = dtype.limits
    for at in np.ndindex(*shape):
        points = [k for k in np.ndindex(*over) if all(part(numbers, at + k) for part in where)]
        pairs = [(value(numbers, at + k), k[0]) for k in points]
        found, nowhere = [x for x, _ in pairs], INT64.limits[1]
        answers = {
            "add": [sum(found)],
            "mul": [math.prod(found) if reducer == "mul" else None],
            "min": [min(found, default=greatest)],
            "max": [max(found, default=least)],
            "argmin": min(pairs, default=(greatest, nowhere)),
            "argmax": min(pairs, key=lambda x: (-x[0], x[1]), default=(least, nowhere)),
        }
        results.append(answers[reducer])
    return stage, list(zip(*results, strict=True))


def random_kernel(rng):
    """A kernel, and what each of its buffers should hold."""
    dtype = rng.choice([FLOAT32, FLOAT32, INT32])
    arrays = {}
    for n in range(rng.randint(1, 2)):
        buffer = Buffer(f"x{n}", _extents(rng, rng.randint(1, 3), 200), dtype)
        numbers = [rng.randint(-4, 4) for _ in range(buffer.size)]
        arrays[buffer] = np.array(numbers, dtype.numpy).reshape(buffer.shape)
    inputs, stages, wide = tuple(arrays), [], {}
    for n in range(rng.choice([1, 2, 2, 3, 3, 4])):
        stage, results = rng.choice([_map, _reduce])(rng, f"s{n}", dtype, arrays)
        stages.append(stage.simplified() if rng.random() < 0.7 else stage)
        for output, result in zip(stage.outputs, results, strict=True):
            wide[output] = np.array(result, output.dtype.numpy).reshape(output.shape)
            # Casting the position of an empty reduction would wrap.
            if np.all(wide[output] != INT64.limits[1]):
                arrays[output] = wide[output]
    constants = frozenset(x for x in inputs if rng.random() < 0.5)
    return Kernel(inputs, tuple(stages), constants), arrays | wide


def random_schedule(rng, kernel, rewrites=("cache_write", "cache_read", "rfactor")):
    """Primitives drawn blindly, of which the schedule keeps those that it does not refuse."""
    schedule = Schedule(kernel)
    shapes = ["split", "split", "split", "reorder", "reorder", "partition", "fuse"]
    marks = ["vectorize", "vectorize", "unroll", "parallel", "compute_at", "compute_at"]
    # The rounds follow the order in which most primitives are legal.
    for choices, most in ((rewrites, 2), (shapes, 8), (["compute_at"], 8), (marks, 6)):
        for _ in range(rng.randint(0, most)):
            name = rng.choice(choices if rng.random() < 0.85 else [*rewrites, *shapes, *marks])
            nest = rng.choice(schedule.nests)
            with contextlib.suppress(ScheduleError):
                if (args := _arguments(rng, name, schedule, nest)) is not None:
                    getattr(schedule, name)(nest.name, *args)
    return schedule


def _arguments(rng, primitive, schedule, nest):
    loops, stage = [loop.name for loop in nest.loops], nest.stage
    match primitive:
        case "cache_write":
            return ()
        case "cache_read" if stage.loads:
            read = rng.randrange(len(stage.loads))
            used = [x.name for x in stage.all_axes if x in stage.loads[read].vars]
            panels = [(name, rng.choice([2, 4])) for name in used if rng.random() < 0.4]
            return read, panels + [(name, 1) for name in rng.sample(used, len(used))]
        case "rfactor" | "split_reduction" if loops:
            return rng.choice(stage.all_axes[-2:]).name, rng.choice([1, 2, 4])
        case "compute_at":
            host = rng.choice(schedule.readers(nest) * 3 + schedule.nests[-1:])
            return (host.name, rng.choice(host.loops).name) if host.loops else None
        case "split" if loops:
            return rng.choice(loops), rng.choice([1, 2, 2, 3, 4, 4, 8])
        case "reorder":
            return (rng.sample(loops, rng.randint(0, len(loops))),)
        case "fuse" if loops:
            return (loops[rng.randrange(len(loops)) :][: rng.randint(2, 3)],)
        case "partition" if loops:
            return rng.choice(loops), [rng.randint(-1, 9) for _ in range(rng.randint(1, 2))]
        case "vectorize" if loops:
            return (rng.choice(loops + loops[-1:] * 3),)
        case "unroll" | "parallel" if loops:
            return (rng.choice(loops),)
    return None
