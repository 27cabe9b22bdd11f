"""Building and simplifying keep an index's value, and what the analyzer claims is true."""

import itertools
import operator
import random

import pytest

from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import Const, Expr, Sum, Var, as_expr, const, op
from mlfc.tir.indexing import ravel, unravel
from tests.sampling import seeds

MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "eq", "ne")},
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "select": lambda c, a, b: a if c else b,
    "guard": lambda c, a, b: a if c else b,
}


def value(node, at):
    """Of an expression, or of a tree of tuples that no rule has touched."""
    if isinstance(node, tuple):
        return MEANINGS[node[0]](*(value(arg, at) for arg in node[1:]))
    if isinstance(node, Sum):
        return node.constant + sum(value(atom, at) * factor for atom, factor in node.terms)
    if isinstance(node, Var):
        return at[node]
    if isinstance(node, Const):
        return node.value
    return value((node.name, *node.args), at) if isinstance(node, Expr) else node


def build(tree):
    return op(tree[0], *map(build, tree[1:])) if isinstance(tree, tuple) else as_expr(tree)


def index(rng, names, depth):
    if depth <= 0:
        return rng.choice(names) if names and rng.random() < 0.8 else rng.randint(-6, 9)
    a, b = (index(rng, names, depth - rng.randint(1, 2)) for _ in range(2))
    k, j = rng.choice([2, 3, 4, 4, 6, 8, 12, 1, -1, -2, 0]), rng.choice([2, 3, 4])
    if rng.random() < 0.1:
        return rng.choice(["select", "guard"]), condition(rng, names, depth - 1), a, b
    digits = ("floordiv", a, k), ("mod", ("add", ("floordiv", a, k), rng.choice([0, b])), j)
    return rng.choice(
        [
            (rng.choice(["add", "sub"]), a, b),
            ("add", ("mul", a, k), b),
            (rng.choice(["floordiv", "mod"]), a, k),
            (rng.choice(["floordiv", "mod"]), ("add", ("mul", a, j), b), k),
            (rng.choice(["min", "max"]), a, b),
            (rng.choice(["mul", "floordiv", "mod"]), a, b),
            ("add", ("mul", rng.choice(digits), k), ("mod", a, k)),
        ]
    )


def condition(rng, names, depth):
    if depth > 0 and rng.random() < 0.3:
        a, b = (condition(rng, names, depth - 1) for _ in range(2))
        return rng.choice([("and", a, b), ("or", a, b), ("not", a)])
    sides = (index(rng, names, rng.randint(0, depth)) for _ in range(2))
    return rng.choice(["lt", "le", "lt", "le", "eq", "ne"]), *sides


def knowledge(rng):
    """An analyzer, its variables, and the points at which all that it knows holds."""
    analyzer, names, points = Analyzer(), [], [{}]
    for name in "abc":
        var = Var(name)
        start = index(rng, names, 1) if rng.random() < 0.4 else rng.choice([0, 0, -3, 2])
        stop = index(rng, names, 1) if rng.random() < 0.3 else ("add", start, rng.randint(1, 6))
        if rng.random() < 0.9:
            analyzer = analyzer.within(var, build(start), build(stop))
        else:
            start, stop = -5, 6
        points = [{**at, var: n} for at in points for n in range(value(start, at), value(stop, at))]
        points = rng.sample(points, min(len(points), 60))
        names.append(var)
    for _ in range(rng.randint(0, 2)):
        fact = condition(rng, names, 1)
        analyzer = analyzer.assuming(build(fact))
        points = [at for at in points if value(fact, at)]
    return analyzer, names, points


@pytest.mark.parametrize("seed", seeds(100, 5000))
def test_indices(seed):
    rng = random.Random(seed)
    analyzer, names, points = knowledge(rng)
    for _ in range(5):
        tree, modulus = index(rng, names, rng.randint(1, 3)), rng.randint(1, 8)
        built = build(tree)
        simple, residues = analyzer.simplify(built), analyzer.residues(built, modulus)
        low, high = analyzer.bounds(built)
        values = [value(tree, at) for at in points]
        assert [value(built, at) for at in points] == values
        assert [value(simple, at) for at in points] == values
        assert all(low <= n <= high and n % modulus in residues for n in values)
        if values:
            assert not analyzer.proves(built > min(values))
            assert not analyzer.proves(built < max(values))


@pytest.mark.parametrize("seed", seeds(100, 5000))
def test_conditions(seed):
    rng = random.Random(seed)
    analyzer, names, points = knowledge(rng)
    for _ in range(5):
        tree = condition(rng, names, 2)
        built = build(tree)
        simple = analyzer.simplify(built)
        assert all(value(tree, at) == value(built, at) == value(simple, at) for at in points)
        assert not analyzer.proves(built) or all(value(tree, at) for at in points)


def test_proofs_under_symbolic_limits():
    n, i, j = Var("n"), Var("i"), Var("j")
    analyzer = Analyzer().within(i, 0, n).within(j, 0, op("min", n - i, 4))
    assert analyzer.proves(i + j < n)
    assert not analyzer.proves(i + j + 1 < n)
    assert analyzer.assuming(i >= 3).proves(n > 3)


@pytest.mark.parametrize("shape", list(itertools.permutations((1, 4, 6))))
def test_ravel_undoes_unravel(shape):
    offset = Var("offset")
    assert Analyzer().within(offset, 0, 24).simplify(ravel(unravel(offset, shape), shape)) is offset


def test_float_constants_are_keyed_by_bits():
    x = Var("x", FLOAT32)
    assert const(0.0, FLOAT32) is not const(-0.0, FLOAT32)
    assert const(float("nan"), FLOAT32) is const(float("nan"), FLOAT32)
    assert x + -0.0 is x
    assert x + 0.0 is not x
