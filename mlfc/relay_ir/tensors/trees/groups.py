"""A forest laid out for a CPU: a row descends several trees at once, and without branches.

A group of trees stays in the cache while a block of rows passes through it, and threads take the
blocks. Votes are combined in the order of the trees, so that threads change no result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.tensors.dim import capacity, greatest, least
from mlfc.relay_ir.tensors.parallel import offer_if
from mlfc.relay_ir.tensors.tensor import Tensor, constant, procedure
from mlfc.relay_ir.tensors.trees.forest import NO_VOTE, Forest, Votes, key_of
from mlfc.target import Cores
from mlfc.tir.dtype import INDEX, INT32, Array, DType
from mlfc.tir.expr import Expr, cast, const, op
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind

_GROUP = 6
"""Enough trees to hide the wait for a node, and few enough for x86's registers."""
_WORDS = 4
_START, _LENGTH, _FEATURE, _NEXT = range(_WORDS)
"""The words of a slot. A leaf has no length, and its two `_payloads` for a start and a feature."""
_MAX_BLOCK = 256
_MIN_SHARED_TESTS = 1 << 13
"""Fewer are done before another thread could have begun them."""


class _Layout(NamedTuple):
    slots: Tensor
    depths: Tensor
    """That of each group."""
    columns: Tensor
    """The features of which a row needs keys. A slot knows one by its place among these."""
    table: Tensor | None
    """Each leaf's votes, unless no leaf has more than one target."""


def scores_in_groups(
    x: Tensor, forest: Forest, votes: Votes, targets: int, reducer: str, cores: Cores
) -> Tensor:
    """What `scores` gives."""
    layout = _laid_out(forest, votes, targets, reducer, x.dtype)
    slots, depths, columns, _ = layout
    rows, width = x.shape[0], columns.shape[0]
    fitting = cores.machine.l2_bytes // 4 // (width * x.dtype.bytes)
    room = max(min(fitting, _MAX_BLOCK, capacity(rows)), 1)
    fewest = min(ceil_div(_MIN_SHARED_TESTS, int(forest.depths.sum()) + 1), room)
    # Two blocks for each thread, so that one which falls behind can be relieved.
    size = least(greatest(ceil_div(rows, 2 * cores.count), fewest), room)
    with (
        procedure(((rows, targets), x.dtype)) as (code, (totals,)),
        code.loop(ceil_div(rows, size), kind=offer_if(capacity(rows) > fewest)) as block,
    ):
        first = code.let(block * size, "first")
        count = op("min", rows - first, size)
        keys = code.array([room * width], slots.dtype, "keys")
        with code.loop(count) as n:
            with code.loop(width, kind=LoopKind.VECTORIZED) as k:
                code.store(keys[n * width + k], key_of(x[first + n, cast(columns[k], INDEX)]))
            with code.loop(targets, kind=LoopKind.VECTORIZED) as j:
                code.store(totals[first + n, j], NO_VOTE[reducer])
        with code.loop(depths.shape[0]) as group, code.loop(count) as n:
            row = code.let(n * width, "row")
            leaves = _descend(code, layout, group, lambda k: keys[row + k])
            _vote(code, layout, leaves, reducer, totals, first + n)
    return totals


def _descend(code: Writer, layout: _Layout, group: Expr, key: Callable[[Expr], Expr]) -> list[Expr]:
    """Where the slots are of the leaves that one row reaches in a group."""
    places = [code.variable((group * _GROUP + n) * _WORDS, "place") for n in range(_GROUP)]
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
    used, features = np.unique(forest.features, return_inverse=True)
    payloads, table = _payloads(votes, forest.leaves + 1, targets, reducer, dtype)
    depths = np.pad(forest.depths, (0, -len(forest.depths) % _GROUP)).reshape(-1, _GROUP)
    # A row that waits at a leaf reads the key whose number is that of the leaf's target.
    spare = max(int(payloads[:, 1].max()) + 1 - len(used), 0)
    return _Layout(
        constant(_slots(forest, features, payloads).ravel()),
        constant(depths.max(1), INT32),
        constant(np.pad(used, (0, spare)), INT32),
        table,
    )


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


def _slots(forest: Forest, features: Array, payloads: Array) -> Array:
    """The roots, and then the two children of each node side by side, so that a test picks one.

    A leaf's test fails, and leads back to the leaf. The last of `payloads` fills the last group.
    """
    roots = np.full(round_up(len(forest.roots), _GROUP), -len(payloads))
    roots[: len(forest.roots)] = forest.roots
    held = np.concatenate([roots, forest.children.ravel()])
    slots = np.zeros((len(held), _WORDS), payloads.dtype)
    at, ends = np.flatnonzero(held >= 0), np.flatnonzero(held < 0)
    nodes = held[at]
    slots[at, _START], slots[at, _LENGTH] = forest.starts[nodes], forest.lengths[nodes]
    slots[at, _FEATURE], slots[at, _NEXT] = features[nodes], (len(roots) + 2 * nodes) * _WORDS
    slots[ends, _START], slots[ends, _FEATURE] = payloads[~held[ends]].T
    slots[ends, _NEXT] = ends * _WORDS
    return slots
