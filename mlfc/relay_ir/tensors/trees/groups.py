"""A forest laid out for a CPU: a row descends several trees at once, and without branches.

A group of trees stays in the cache while a block of rows passes through it, and threads take the
blocks. Votes are combined in the order of the trees, so that threads change no result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.tensors.dim import capacity, greatest, least
from mlfc.relay_ir.tensors.dynamic import in_place
from mlfc.relay_ir.tensors.parallel import offer_if
from mlfc.relay_ir.tensors.tensor import Tensor, constant, procedure
from mlfc.relay_ir.tensors.trees.forest import NO_VOTE, Forest, Votes, key_of
from mlfc.target import Cores
from mlfc.tir.dtype import INDEX, INT32, Array, DType
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind

_MAX_GROUP = 6
"""Enough trees to hide the wait for a node, and few enough for x86's registers."""
_WORDS = 4
_START, _LENGTH, _FEATURE, _NEXT = range(_WORDS)
"""The words of a slot. A leaf has no length, and its two `_payloads` for a start and a feature."""
_MAX_BLOCK = 256
_KEYS_FOR_A_TEST = 2
"""With more features than that, a test makes its own key, since most would never be read."""
_MIN_SHARED_TESTS = 1 << 13
"""Fewer are done before another thread could have begun them."""


class _Layout(NamedTuple):
    slots: Tensor
    depths: Tensor
    """That of each group."""
    group: int
    width: int
    """The keys that a row needs. At a leaf it reads the one whose number is the leaf's target."""
    table: Tensor | None
    """Each leaf's votes, unless no leaf has more than one target."""


def scores_in_groups(
    x: Tensor, forest: Forest, votes: Votes, targets: int, reducer: str, cores: Cores
) -> Tensor:
    """What `scores` gives."""
    layout = _laid_out(forest, votes, targets, reducer, x.dtype)
    rows, width, tests = x.shape[0], layout.width, int(forest.depths.sum())
    fitting = cores.machine.l2_bytes // 4 // (width * x.dtype.bytes)
    room = max(min(fitting, _MAX_BLOCK, capacity(rows)), 1)
    fewest = min(ceil_div(_MIN_SHARED_TESTS, tests + 1), room)
    # Two blocks for each thread, so that one which falls behind can be relieved.
    size = least(greatest(ceil_div(rows, 2 * cores.count), fewest), room)

    with (
        procedure(((rows, targets), x.dtype)) as (code, (totals,)),
        code.loop(ceil_div(rows, size), kind=offer_if(capacity(rows) > fewest)) as block,
    ):
        first = code.let(block * size, "first")
        count = op("min", rows - first, size)
        keys = None
        if width <= _KEYS_FOR_A_TEST * tests:
            keys = code.array([room * width], layout.slots.dtype, "keys")
            with code.loops((count, width), LoopKind.VECTORIZED) as (n, k):
                code.store(keys[n * width + k], _key(x, width, first + n, k))
        with code.loops((count, targets), LoopKind.VECTORIZED) as (n, j):
            code.store(totals[first + n, j], NO_VOTE[reducer])
        with code.loops((layout.depths.shape[0], count)) as (group, n):
            at = code.let(n * width, "at")

            def key(k: Expr) -> Expr:
                return keys[at + k] if keys else _key(x, width, first + n, k)

            leaves = _descend(code, layout, group, key)
            _vote(code, layout, leaves, reducer, totals, first + n)
    return totals


def _key(x: Tensor, width: int, row: Expr, feature: Expr) -> Expr:
    value, features = in_place(x, (row, feature)), capacity(x.shape[1])
    return key_of(op("guard", feature < features, value, 0) if width > features else value)


def _descend(code: Writer, layout: _Layout, group: Expr, key: Callable[[Expr], Expr]) -> list[Expr]:
    """Where the slots are of the leaves that one row reaches in a group."""
    roots = (group * layout.group + n for n in range(layout.group))
    places = [code.variable(root * _WORDS, "place") for root in roots]
    levels = code.variable(layout.depths[group], "levels")
    with code.as_long_as(levels > 0):
        moved = code.variable(const(0, layout.slots.dtype), "moved")
        for place in places:
            start, length, feature, pair = (layout.slots[place + word] for word in range(_WORDS))
            holds = key(cast(feature, INDEX)) - start < length
            code.store(moved, moved | length)
            code.store(place, cast(pair, INDEX) + cast(holds, INDEX) * _WORDS)
        code.store(levels, op("select", op("eq", moved, 0), 0, levels - 1))
    return [*places]


def _vote(
    code: Writer, layout: _Layout, leaves: Sequence[Expr], reducer: str, totals: Tensor, row: Expr
) -> None:
    slots, table, targets = layout.slots, layout.table, totals.shape[1]

    def weight(leaf: Expr, target: Expr) -> Expr:
        word = slots[leaf + _START]
        return (
            table[cast(word, INDEX), target] if table else op("bitcast", word, dtype=totals.dtype)
        )

    if table or targets == 1:
        with code.loop(targets, kind=LoopKind.VECTORIZED) as j:
            terms = totals[row, j], *(weight(leaf, j) for leaf in leaves)
            code.store(totals[row, j], functools.reduce(functools.partial(op, reducer), terms))
    else:
        for leaf in leaves:
            own = cast(slots[leaf + _FEATURE], INDEX)
            code.store(totals[row, own], op(reducer, totals[row, own], weight(leaf, own)))


def _laid_out(forest: Forest, votes: Votes, targets: int, reducer: str, dtype: DType) -> _Layout:
    trees = len(forest.roots)
    group = ceil_div(trees, ceil_div(trees, _MAX_GROUP))
    payloads, table = _payloads(votes, forest.leaves + 1, targets, reducer, dtype)
    # A leaf with no vote fills the last group, and keeps each pair of slots in one cache line.
    roots = np.full(round_up(round_up(trees, group), 2), -len(payloads))
    roots[:trees] = forest.roots
    depths = np.pad(forest.depths, (0, -trees % group)).reshape(-1, group).max(1)
    slots = _slots(roots, forest, payloads)
    width = int(slots[:, _FEATURE].max()) + 1
    return _Layout(constant(slots.ravel()), constant(depths, INT32), group, width, table)


def _payloads(
    votes: Votes, leaves: int, targets: int, reducer: str, dtype: DType
) -> tuple[Array, Tensor | None]:
    """Two words for each leaf: its weight and its target, or else its row in a table, and zero."""
    payloads = np.zeros((leaves, 2), f"u{dtype.bytes}")
    payloads[votes.leaves, 1] = votes.targets
    if np.array_equal(payloads[votes.leaves, 1], votes.targets):
        weights = votes._replace(targets=0 * votes.targets).table(leaves, 1, reducer)
        payloads[:, :1] = weights.astype(dtype.numpy).view(payloads.dtype)
        return payloads, None
    payloads[:, 0], payloads[:, 1] = range(leaves), 0
    return payloads, constant(votes.table(leaves, targets, reducer), dtype)


def _slots(roots: Array, forest: Forest, payloads: Array) -> Array:
    """The roots, and then the two children of each node side by side, so that a test picks one.

    A leaf's test fails, and leads back to the leaf.
    """
    held = np.concatenate([roots, forest.children.ravel()])
    slots = np.zeros((len(held), _WORDS), payloads.dtype)
    at, ends = np.flatnonzero(held >= 0), np.flatnonzero(held < 0)
    nodes = held[at]
    slots[at, _START], slots[at, _LENGTH] = forest.starts[nodes], forest.lengths[nodes]
    slots[at, _FEATURE], slots[at, _NEXT] = (
        forest.features[nodes],
        (len(roots) + 2 * nodes) * _WORDS,
    )
    slots[ends, _START], slots[ends, _FEATURE] = payloads[~held[ends]].T
    slots[ends, _NEXT] = ends * _WORDS
    return slots
