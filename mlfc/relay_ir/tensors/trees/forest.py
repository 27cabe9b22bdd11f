"""A forest in which every node makes the same test, whatever its model asked for.

A float's *key* is an unsigned integer that sorts as it does, and is zero for NaN. Since keys wrap
around, NaN lies next to both infinities. So each comparison, with either way for a missing value,
asks whether a key is in one range: `key - start < length`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mlfc.errors import ModelError
from mlfc.tir.dtype import Array, DType
from mlfc.tir.expr import Expr, op

LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(7)
"""What a node may ask of a value and its split, as ONNX numbers them."""
NO_VOTE = {"add": 0.0, "min": np.inf, "max": -np.inf}
"""For each way to combine votes, the score of a target that has none."""

_NAN, _NO_VALUE = 0, 1
"""The key of NaN, and one that nothing has."""


class Splits(NamedTuple):
    """The nodes as a model gives them. A leaf is known by the complement of its number."""

    children: Array
    """For each node, where a row goes if its test fails, and where if it holds."""
    features: Array
    modes: Array
    values: Array
    missing: Array
    """Whether the test holds of NaN."""
    members: Sequence[Array] = ()
    """The set of each node of the mode `MEMBER`, in order."""


class Votes(NamedTuple):
    """What the leaves give to the targets. A leaf may have any number of entries."""

    leaves: Array
    targets: Array
    weights: Array

    def table(self, leaves: int, targets: int, reducer: str) -> Array:
        """What each leaf gives to each target."""
        table = np.full((leaves, targets), NO_VOTE[reducer])
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}[reducer]
        combine.at(table, (self.leaves, self.targets), self.weights)
        return table


@dataclass(frozen=True)
class Forest:
    """Nodes that each test whether a feature's key is in a range, which is never empty."""

    roots: Array
    children: Array
    features: Array
    starts: Array
    lengths: Array
    depths: Array
    """For each tree, the most tests on the way to a leaf."""

    @property
    def leaves(self) -> int:
        """One more than the greatest number of a leaf."""
        return int(-min(self.roots.min(), self.children.min(initial=0)))


def key_of(value: Expr) -> Expr:
    """The key of a float32 or a float64."""
    unsigned = DType.of(np.dtype(f"u{value.dtype.bytes}"))
    middle, infinity = _landmarks(value.dtype.numpy)
    bits = op("bitcast", value, dtype=unsigned)
    size = bits & middle - 1
    return op("select", size > infinity, _NAN, op("select", bits < middle, size, 0 - size) + middle)


def _keys(values: Array) -> Array:
    middle, infinity = _landmarks(values.dtype)
    bits = values.view(f"u{values.itemsize}")
    size = bits & middle - 1
    return np.where(size > infinity, _NAN, np.where(bits < middle, size, -size) + middle)


def _landmarks(dtype: np.dtype) -> tuple[int, int]:
    """The bit of the sign, which is also the key of zero, and the bits of infinity."""
    return 1 << 8 * dtype.itemsize - 1, int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))


def as_forest(roots: Array, splits: Splits) -> Forest:
    """A node that asks for one of several keys becomes a chain of nodes."""
    children, features, modes, values, missing, members = splits
    keys, is_upper = _keys(values), np.isin(modes, (GTE, GT))
    bound = keys + np.isin(modes, (LEQ, GT))
    starts = np.where(is_upper, bound, ~missing)
    lengths = np.where(is_upper, missing, bound) - starts
    children = np.where((modes == NEQ)[:, None], children[:, ::-1], children)

    sets = dict(zip(np.flatnonzero(modes == MEMBER), members, strict=False))
    links: list[tuple[int, int, int]] = []
    added: list[int] = []
    for node in np.flatnonzero((modes >= EQ) | (keys == _NAN)):
        own = _keys(sets[node].astype(values.dtype)) if node in sets else keys[node : node + 1]
        wanted = own[own != _NAN].tolist() + [_NAN] * bool(missing[node] != (modes[node] == NEQ))
        starts[node], *others = wanted or [_NO_VALUE]
        lengths[node] = 1
        for key in others:
            links.append((*children[node], features[node]))
            children[node, 0] = len(children) + len(added)
            added.append(key)

    chains = np.array(links, np.int64).reshape(-1, 3)
    children = np.concatenate([children, chains[:, :2]])
    return Forest(
        roots,
        children,
        np.concatenate([features, chains[:, 2]]),
        np.concatenate([starts, np.array(added, keys.dtype)]),
        np.concatenate([lengths, np.ones(len(added), keys.dtype)]),
        _heights(children)[np.maximum(roots, -1)],
    )


def _heights(children: Array) -> Array:
    """That of each node, and then that of any leaf."""
    heights, below = np.append(np.full(len(children), -1), 0), np.maximum(children, -1)
    waiting = np.arange(len(children))
    while waiting.size:
        first, second = heights[below[waiting]].T
        is_ready = (first >= 0) & (second >= 0)
        if not is_ready.any():
            raise ModelError("a tree has a cycle")
        heights[waiting[is_ready]] = np.maximum(first, second)[is_ready] + 1
        waiting = waiting[~is_ready]
    return heights
