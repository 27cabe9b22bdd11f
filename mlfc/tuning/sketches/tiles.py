"""The shape of a tiled reduction, and of its tiles."""

from typing import NamedTuple

from mlfc.target import Machine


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
    decoding: int = 0
    """The instructions that make a loaded weight a float."""


class RegisterTiling(NamedTuple):
    """A tile of `rows` by `vectors` in registers, and the size of a block of such tiles.

    A `block` counts positions of the last outer axis of rows, or else tiles. Zero means no blocks.
    """

    rows: int
    vectors: int
    block: int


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


def data_loads(work: MatmulShape, rows: int, vectors: int) -> float:
    """Those of a tile, in one step of the sum."""
    return rows if work.broadcasts else vectors * (rows + work.window - 1) / work.window


def tile_sizes(extent: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles along an axis, and how many there are of each."""
    return [part for part in ((size, extent // size), (extent % size, 1)) if all(part)]
