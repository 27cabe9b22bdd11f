"""Counts the instructions of a tiled reduction on a microcontroller."""

import math

from mlfc.target import Machine
from mlfc.tir.indexing import ceil_div
from mlfc.tuning.sketches.tiles import (
    MatmulShape,
    RegisterTiling,
    data_loads,
    tile_sizes,
)

# What a microcontroller executes besides the products and their loads.
_LOOP_INSTRUCTIONS = 4
_POINTER_REACH = 1024
"""The bytes past a pointer that a load of a float can address."""
_RESULT_INSTRUCTIONS = 6
_TILE_INSTRUCTIONS = 20
_UNROLLED_INSTRUCTIONS = 256
"""With a longer body a loop would gain little, and no longer fit in a small cache."""
_TAIL_COST = 0.005
"""Each other size of tile is another copy of the code."""
_PADDING_COST = 1.5
"""The last panel of weights is stored whole."""


def count_instructions(work: MatmulShape, tiling: RegisterTiling, machine: Machine) -> float:
    """About how many the tiled work takes, which is its time on a core that overlaps none."""
    down = tile_sizes(work.rows, tiling.rows)
    across = tile_sizes(ceil_div(work.columns, work.lanes), tiling.vectors)
    pointers = min(tiling.rows, tiling.rows * work.row_stride_bytes // _POINTER_REACH)
    loop = (_LOOP_INSTRUCTIONS + 2 * pointers) / unrolled_steps(work, tiling, machine)
    image = sum(
        (work.depth * (_step_instructions(work, rows, vectors, machine) + loop)
         + _RESULT_INSTRUCTIONS * rows * vectors + vectors + _TILE_INSTRUCTIONS) * m * n
        for rows, m in down
        for vectors, n in across
    )  # fmt: skip
    padding = -work.columns % (tiling.vectors * work.lanes) / work.columns * (len(across) > 1)
    flash = _TAIL_COST * (len(down) * len(across) - 1) + _PADDING_COST * padding * work.weighted
    return work.groups * math.prod(work.outer_rows) * image * (1 + flash)


def unrolled_steps(work: MatmulShape, tiling: RegisterTiling, machine: Machine) -> int:
    """How many steps of the sum an iteration should take on such a core: a power of two."""
    step = _step_instructions(work, tiling.rows, tiling.vectors, machine)
    length = min(_UNROLLED_INSTRUCTIONS, machine.loop_bytes // 4)
    # A vector's load reaches half as far.
    most = min(length / step, _POINTER_REACH / 8 / tiling.vectors / work.lanes)
    return 1 << int(math.log2(max(1, most)))


def _step_instructions(work: MatmulShape, rows: int, vectors: int, machine: Machine) -> float:
    arithmetic = rows * vectors * (1 + (work.weighted and not machine.fma))
    weights = vectors * work.weighted * (1 + work.decoding)
    return arithmetic + weights + data_loads(work, rows, vectors)
