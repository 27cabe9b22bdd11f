"""The shape of a tiled reduction, and of its tiles."""

import math
from typing import NamedTuple

from mlfc.target import Machine

SPARE_REGISTERS = 3
"""Those that a tile must leave if its loop is unrolled, since LLVM loads the next term early."""
_FEW_REGISTERS = 16


class MatmulShape(NamedTuple):
    """For each of `groups`: results of `outer_rows` by `rows` by `columns`, of `depth` terms."""

    groups: int
    outer_rows: tuple[int, ...]
    rows: int
    columns: int
    depth: int
    lanes: int
    element_bytes: int
    data_bytes: int
    """Of one group."""
    row_stride_bytes: int
    broadcasts: bool
    """Whether all columns share each element of the data, as in a matmul."""
    weighted: bool
    packs: bool
    """Whether each panel of weights is copied when the kernel runs."""
    cached: bool
    """Whether it is one block of a chain, which counts the traffic with memory itself."""
    window: int
    inner_terms: int
    """Of a product: those of the sum's innermost loop, unless that is the window. Else 1."""
    prefetches: bool
    """Whether the weights are constants, of which the next panel can be fetched ahead."""
    decoding: int = 0
    """The instructions that make a loaded weight a float."""
    open_rows: bool = False
    """Whether `rows` is only typical, so that no tile can be expected to divide it."""
    open_blocks: bool = False
    """Likewise for the axis that is cut into blocks."""


class RegisterTiling(NamedTuple):
    """A tile of `rows` by `vectors` in registers, and the size of a block of such tiles.

    A `block` counts positions of the last outer axis of rows, or else tiles. Zero means no blocks.
    """

    rows: int
    vectors: int
    block: int
    parts: int = 1
    """Those of a long sum. A section of a block adds up each in turn, with its totals in cache."""
    panels: int = 0
    """With several parts: the width of a section."""
    copies: int = 0
    """With several parts: 1 if a block's data for each is first copied to one stretch of memory."""
    steps: int = 0
    """How many terms an iteration of the sum's innermost loop adds, if not the usual number."""

    @property
    def choices(self) -> dict[str, int]:
        """Without those that are at their defaults, and which records need not name."""
        return {k: v for k, v in self._asdict().items() if v != self._field_defaults.get(k)}


def fits_registers(work: MatmulShape, rows: int, vectors: int, machine: Machine) -> bool:
    """Whether a tile's sums and the operands of one step all fit in the machine's registers."""
    if work.broadcasts:
        # Helium multiplies by a scalar where that is, in a register of the core.
        data = not (machine.float_vectors and work.lanes > 1)
        operands = (vectors if rows > 1 else 1) + data + (not machine.fma)
        operands += work.decoding > 0 and work.lanes == 1
    else:
        # A sliding window keeps what it has loaded for its next position.
        operands = vectors * (rows + 1 if work.window > 1 else 1) + 1
    return rows * vectors + operands <= machine.registers


def usual_steps(work: MatmulShape, tiling: RegisterTiling, machine: Machine) -> int:
    """How many terms an iteration adds on a CPU, which share its counting and its prefetching.

    LLVM would spill where vectors of two lengths share their broadcasts.
    """
    spare = machine.registers - (tiling.rows + 1) * tiling.vectors - 1
    is_small = machine.registers <= _FEW_REGISTERS and work.window == 1
    is_ragged = work.columns % work.lanes and work.columns < 2 * tiling.vectors * work.lanes
    if tiling.rows == 1 or is_ragged or spare < (1 if is_small else SPARE_REGISTERS):
        return 1
    most = 2 if is_small or work.window > 1 or tiling.vectors > 3 else 4
    return math.gcd(work.inner_terms, most)


def data_loads(work: MatmulShape, rows: int, vectors: int) -> float:
    """Those of a tile, in one step of the sum."""
    return rows if work.broadcasts else vectors * (rows + work.window - 1) / work.window


def tile_sizes(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles along an axis, and how many there are of each."""
    return [part for part in ((size, extent // size), (extent % size, 1)) if all(part)]
