"""The sketch for products with constant weights on a CPU's matrix instructions, such as AMX."""

import math
from collections.abc import Iterator

from mlfc.tir.analysis.patterns import iteration_count
from mlfc.tir.indexing import ceil_div
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS
from mlfc.tir.scheduling.matmul import Matmul, as_matmul, size
from mlfc.tir.scheduling.matrix_tiles import MatrixTiling, best_product, layout_of
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tuning.sketches.sketch import Candidate, Choices, SketchInput

_CACHE_SHARES = 3, 6, 2, 12
"""A block of packed rows takes one in so many bytes of L2. The best is first."""
_BYTES_PER_CYCLE = 8
"""From beyond L2, and of packing."""


def matrix_product_for(task: SketchInput) -> tuple[str, Matmul] | None:
    """The instruction for the kernel, if one pays. Weights of four bits are better kept so."""
    kernel, names = task.kernel, task.machine.matrix_products
    matmul = as_matmul(kernel.stages, kernel.constants) if names and not task.block else None
    if not matmul or matmul.weights.load.buffer in kernel.nibbles:
        return None
    name = best_product(names, matmul, kernel.constants)
    return (name, matmul) if name else None


class MatrixSketch:
    """Schedules for a `Matmul` on one instruction. Its choices are the fields of `MatrixTiling`."""

    def __init__(self, task: SketchInput, instruction: str, matmul: Matmul) -> None:
        self._task, self._name, self._matmul = task, instruction, matmul
        self._row = row = MATRIX_PRODUCTS[instruction]
        self._row_bytes = layout_of(matmul, row).depth * row.data.bytes
        typical = task.extents(matmul.stage)
        self._rows = math.prod(typical[axis] for axis in matmul.data.axes)
        self._lanes = task.machine.vector_bytes // row.sums.bytes
        cycles = iteration_count(matmul.stage) / self._lanes / row.shape.speedup
        self._threads = task.threads_for(cycles)

    def candidates(self) -> Iterator[Candidate]:
        for rank, tiling in enumerate(dict.fromkeys(self._tilings())):
            yield Candidate(self._cycles(tiling) * (1 + rank / 1000), tiling._asdict())

    def _tilings(self) -> Iterator[MatrixTiling]:
        shape, threads = self._row.shape, self._threads
        for down, across in shape.tiles:
            height, width = down * shape.rows, across * shape.columns
            tiles = ceil_div(self._rows, height)
            panels = ceil_div(size(self._matmul.weights.axes), width)
            for share in _CACHE_SHARES:
                most = max(1, self._task.machine.l2_bytes // share // (height * self._row_bytes))
                blocks = ceil_div(tiles, most)
                # Threads divide the rows or the columns.
                for parts, groups in ((threads, 1), (1, threads)):
                    block = ceil_div(tiles, ceil_div(blocks, parts) * parts)
                    rest = block, ceil_div(panels, groups), self._lanes, int(threads > 1)
                    yield MatrixTiling(down, across, *rest)

    def _cycles(self, tiling: MatrixTiling) -> float:
        """Of the busiest thread. Each task packs its rows, and reads its weights."""
        shape, columns = self._row.shape, size(self._matmul.weights.axes)
        height = tiling.block * tiling.down * shape.rows
        width = tiling.panels * tiling.across * shape.columns
        tasks = ceil_div(self._rows, height) * ceil_div(columns, width)
        rate = self._task.machine.vector_bytes * self._task.machine.fma_per_cycle * shape.speedup
        loads = 1 / tiling.down + 1 / tiling.across
        products = height * width * self._row_bytes / rate * (1 + loads / 2)
        traffic = (height + width) * self._row_bytes / _BYTES_PER_CYCLE
        return ceil_div(tasks, self._threads) * (products + traffic)

    def schedule(self, choices: Choices) -> Schedule:
        schedule = Schedule(self._task.kernel)
        schedule.tile_for_matrices(self._name, [choices[field] for field in MatrixTiling._fields])
        return schedule
