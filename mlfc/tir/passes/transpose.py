"""Turns the gathers of a square block's columns into loads of its rows, and shuffles."""

from collections import defaultdict
from dataclasses import replace

from mlfc.tir.expr import Const, Expr, Load, Op, linear, load, op, terms_of
from mlfc.tir.passes.manager import FunctionPass
from mlfc.tir.stmt import Function, Seq, Stmt, Store, map_children, map_own_exprs
from mlfc.tir.visit import loads, rewrite_loads, walk


class TransposeGathers(FunctionPass):
    """Reads a square block by rows and transposes it, where its columns were gathered.

    A gather costs a cycle or two for each element, and a shuffle one for a whole vector.
    """

    def run(self, function: Function) -> Function:
        return replace(function, body=_visit(function.body))


def _visit(stmt: Stmt) -> Stmt:
    if not (isinstance(stmt, Seq) and all(isinstance(x, Store) for x in stmt.stmts)):
        return map_children(stmt, _visit)
    stores = [x for x in stmt.stmts if isinstance(x, Store)]
    columns = _columns(stores)
    if not columns:
        return stmt

    def shuffled(expr: Expr) -> Expr:
        return rewrite_loads(expr, lambda load: columns.get(load, load))

    return map_children(stmt, lambda store: map_own_exprs(store, shuffled))


def _columns(stores: list[Store]) -> dict[Load, Expr]:
    """Each gather that is one column of a block which the stores read in full, made anew."""
    values, written = [x.value for x in stores], {x.buffer for x in stores}
    blocks: dict[object, dict[int, Load]] = defaultdict(dict)
    for found in loads(*values):
        match found:
            case Load(buffer, (Op("ramp", (base, Const(stride))),), mask=None) if stride != 1:
                terms, offset = terms_of(base)
                if buffer not in written and not base.buffers:
                    blocks[buffer, linear(terms), stride, found.dtype][offset] = found
    if not blocks or any(isinstance(x, Op) and x.name == "guard" for x in walk(*values)):
        return {}
    columns: dict[Load, Expr] = {}
    for gathers in blocks.values():
        for offset, first in sorted(gathers.items()):
            side = first.dtype.lanes
            block = [gathers[x] for x in range(offset, offset + side) if x in gathers]
            if first not in columns and len(block) == side and side.bit_count() == 1:
                columns |= zip(block, _transposed(first), strict=True)
    return columns


def _transposed(first: Load) -> list[Expr]:
    """As many riffles of the two halves of the rows as it takes bits to number them."""
    (ramp,) = first.indices
    (base, stride), half = ramp.args, first.dtype.lanes // 2
    rows: list[Expr] = [
        load(first.buffer, [op("ramp", base + stride * n, 1, dtype=ramp.dtype)])
        for n in range(2 * half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [op(name, a, b) for a, b in pairs for name in ("zip_low", "zip_high")]
    return rows
