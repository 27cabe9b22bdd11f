"""Estimates what a tiled reduction costs on a microcontroller, or wherever code is plain C."""

import math

from mlfc.target import Machine
from mlfc.tir.analysis.caches import FAR_BYTES_PER_CYCLE, missed
from mlfc.tir.indexing import ceil_div
from mlfc.tuning.sketches.cost import tile_cycles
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


def estimate_cycles(work: MatmulShape, tiling: RegisterTiling, machine: Machine) -> float:
    """About how long the tiled work takes on a core that overlaps instructions, and has caches."""
    width, room = tiling.vectors * work.lanes, machine.l2_bytes * 0.75
    panels, images = ceil_div(work.columns, width), math.prod(work.outer_rows)
    tiles = images * ceil_div(work.rows, tiling.rows)
    blocks = images if tiling.block and work.outer_rows else tiles
    panel_bytes = work.depth * min(width, work.columns) * work.element_bytes * work.weighted
    weight_bytes, block_bytes = panel_bytes * panels, work.data_bytes / blocks
    cycling = panel_bytes if tiles > blocks else weight_bytes
    streamed = (
        cycling + tiling.rows * work.depth * work.element_bytes > machine.l1_bytes * 0.75,
        work.broadcasts and block_bytes + panel_bytes > machine.l1_bytes * 0.75,
    )
    cycles = images * sum(
        m * n * tile_cycles(work, rows, columns, streamed, machine)
        for rows, m in tile_sizes(work.rows, tiling.rows)
        for columns, n in tile_sizes(work.columns, width)
    )
    far_bytes = weight_bytes * (1 + (blocks - 1) * missed(weight_bytes + block_bytes, room))
    if work.broadcasts:
        far_bytes += work.data_bytes * (panels - 1) * missed(block_bytes + 2 * panel_bytes, room)
    elif tiling.block:
        far_bytes += work.data_bytes
    if panels > 1:
        result_bytes = images * work.rows * work.columns * work.element_bytes
        far_bytes += result_bytes * missed(result_bytes / blocks, room / 4) / 2
    return work.groups * (cycles + far_bytes / FAR_BYTES_PER_CYCLE)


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
