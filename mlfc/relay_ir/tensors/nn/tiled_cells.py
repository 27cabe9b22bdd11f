"""A recurrent cell for a CPU, whose products are tiled for its registers, caches and threads.

Every step reads all of the weights, so one sequence runs at the speed of the cache that holds them.
Each thread therefore keeps to its own panels, and takes them in the opposite order from the last
step: what it read last is still in its cache, even if the whole does not fit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlfc.relay_ir.tensors.nn.cells import Cell, Matrix, multiply_panel
from mlfc.relay_ir.tensors.parallel import offer_if
from mlfc.relay_ir.tensors.tensor import Index
from mlfc.target import Machine
from mlfc.tir.expr import Buffer, Expr, op
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.procedure import Writer
from mlfc.tir.stmt import LoopKind

_LINE = 16
"""The floats in a line of the cache."""
_MAX_VECTORS = 8
"""Enough sums to hide their latency."""
_MIN_SHARED_SEQUENCES = 8
"""The gates of fewer take less time than starting another thread does."""


@dataclass(frozen=True)
class TiledCell(Cell):
    """For one step of `sequences`, which are at most `sharers`."""

    machine: Machine
    threads: int
    """How many share each product."""
    sequences: Expr
    step: Expr

    @contextmanager
    def units(self, code: Writer, gates: int = 1) -> Iterator[Index]:
        offer = offer_if(self.threads > 1 and self.sharers >= _MIN_SHARED_SEQUENCES)
        with (
            code.loop(self.sequences, kind=offer) as n,
            code.loop(gates * self.size, kind=LoopKind.VECTORIZED) as j,
        ):
            yield n, j

    def product(self, code: Writer, matrix: Matrix, gates: range) -> Buffer:
        lanes = self.machine.vector_bytes // self.weights.dtype.bytes
        vectors = ceil_div(len(gates) * self.size, lanes * self.threads)
        # Besides its sums, a tile holds an element of each sequence and a vector of the weights.
        most = min((self.machine.registers - 1) // self._height - 1, _MAX_VECTORS, vectors)
        width = min(range(most, most * 2 // 3, -1), key=lambda x: round_up(vectors, x))
        share = ceil_div(vectors, width)
        panels = self.panels(gates, share * self.threads, width * lanes)
        shape = self.sharers, panels.shape[0] * panels.shape[2]
        result = code.array(shape, panels.dtype, "product")
        is_cached = panels.buffer.nbytes <= self.threads * self.machine.l2_bytes * 3 // 4
        offer = offer_if(self.threads > 1)
        with code.loop(self.threads, kind=offer) as thread, code.loop(share) as turn:
            is_even = op("eq", self.step % 2, 0)
            panel, following = (
                code.let(thread * share + op("select", is_even, n, share - 1 - n), "panel")
                for n in (turn, op("min", turn + 1, share - 1))
            )
            for tile, rows in self._tiles(code):
                # Each tile fetches one line of every row. A lone sequence has no time to spare.
                ahead = None
                if len(rows) > 1 and not is_cached:
                    ahead = following, code.let(tile * _LINE % panels.shape[2], "column")
                multiply_panel(code, matrix, rows, panels, panel, result, ahead)
        return result

    @property
    def _height(self) -> int:
        """The sequences in a tile, such that the last tile is not much lower than the others."""
        tiles = ceil_div(self.sharers, 6 if self.machine.registers >= 32 else 3)
        return ceil_div(self.sharers, tiles)

    def _tiles(self, code: Writer) -> Iterator[tuple[Expr, list[Expr]]]:
        """Writes the loop over whole tiles, and then a branch for each height of the last one."""
        height = self._height
        whole = self.sequences // height
        with code.loop(whole) as tile:
            yield tile, [tile * height + n for n in range(height)]
        for left in range(1, height):
            with code.when(op("eq", self.sequences % height, left)):
                yield whole, [whole * height + n for n in range(left)]
