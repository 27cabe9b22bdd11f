"""Takes every row down every tree of a forest, and combines the votes of the leaves it reaches."""

from typing import NamedTuple

import numpy as np

from mlfc.relay_ir.tensors.nn.integer_products import narrowest_type
from mlfc.relay_ir.tensors.parallel import each
from mlfc.relay_ir.tensors.tensor import Index, Tensor, constant, current_builder, procedure, reduce
from mlfc.relay_ir.tensors.trees.forest import NO_VOTE, Forest, Votes, key_of
from mlfc.relay_ir.tensors.trees.groups import scores_in_groups
from mlfc.tir.dtype import INDEX, INT32
from mlfc.tir.expr import Expr, cast, op
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind


def scores(x: Tensor, forest: Forest, votes: Votes, targets: int, reducer: str) -> Tensor:
    """For each row of `x` and each target, the `reducer` of its votes.

    A GPU has a thread for each row and tree, and a microcontroller takes one tree at a time.
    """
    reachable = votes.leaves < forest.leaves
    counted = reachable & (votes.weights != NO_VOTE[reducer])
    votes = Votes(*(column[counted] for column in votes))
    builder = current_builder()
    if builder.cores and x.buffer not in builder.constants:
        return scores_in_groups(x, forest, votes, targets, reducer, builder.cores)
    table = constant(votes.table(forest.leaves, targets, reducer), x.dtype)
    tables, rows, trees = _Tables.of(forest), x.shape[0], len(forest.roots)
    if builder.for_gpu:
        with procedure(((rows, trees), INT32)) as (code, (leaves,)), each(code, leaves.shape) as i:
            code.store(leaves[i], cast(tables.leaf(code, x, *i), INT32))

        def vote(i: Index, r: Index) -> Expr:
            return table[cast(leaves[i[0], r[0]], INDEX), i[1]]

        return reduce(reducer, (rows, targets), [trees], vote)
    with procedure(((rows, targets), x.dtype)) as (code, (totals,)):
        code.fill(totals.buffer, totals.shape, lambda _: NO_VOTE[reducer])
        with code.loops((rows, trees)) as (row, tree):
            leaf = tables.leaf(code, x, row, tree)
            with code.loop(targets, kind=LoopKind.VECTORIZED) as j:
                code.store(totals[row, j], op(reducer, totals[row, j], table[leaf, j]))
    return totals


class _Tables(NamedTuple):
    """A forest in the least memory."""

    roots: Tensor
    children: Tensor
    features: Tensor
    starts: Tensor
    lengths: Tensor
    depth: int

    @staticmethod
    def of(forest: Forest) -> "_Tables":
        number = narrowest_type(np.array([-forest.leaves, len(forest.children)]))
        return _Tables(
            constant(forest.roots, number),
            constant(forest.children, number),
            constant(forest.features, narrowest_type(forest.features)),
            constant(forest.starts),
            constant(forest.lengths),
            int(forest.depths.max()),
        )

    def leaf(self, code: Writer, x: Tensor, row: Expr, tree: Expr) -> Expr:
        """Writes the row's descent, and gives the number of the leaf at which it ends."""
        place = code.variable(self.roots[tree], "place")
        if self.depth:
            with code.loop(self.depth), code.when(place >= 0):
                node = cast(place, INDEX)
                key = key_of(x[row, cast(self.features[node], INDEX)])
                holds = key - self.starts[node] < self.lengths[node]
                code.store(place, self.children[node, cast(holds, INDEX)])
        return -1 - cast(place, INDEX)
