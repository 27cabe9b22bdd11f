"""Estimates the cycles of a tiled reduction from the machine's figures."""

import math
from functools import lru_cache

from mlfc.target import Machine
from mlfc.tir.analysis.caches import FAR_BYTES_PER_CYCLE, missed
from mlfc.tir.indexing import ceil_div
from mlfc.tuning.sketches.tiles import (
    MatmulShape,
    RegisterTiling,
    data_loads,
    tile_sizes,
)

# What cores of the last ten years have in common, roughly.
_FMA_LATENCY = 4
_INSTRUCTIONS_PER_CYCLE = 4
_L1_WAYS, _L1_WAY_BYTES = 8, 4096
_L2_BYTES_PER_CYCLE = 24
_TILE_CYCLES = 25
_TASK_CYCLES = 100


def estimate_cycles(
    work: MatmulShape, tiling: RegisterTiling, machine: Machine, threads: int
) -> float:
    """About how long the tiled work takes on `threads`, with its packing and cache misses."""
    width = tiling.vectors * work.lanes
    panels = ceil_div(work.columns, width)
    images = math.prod(work.outer_rows)
    units = work.outer_rows[-1] if work.outer_rows else ceil_div(work.rows, tiling.rows)
    tiles = images * ceil_div(work.rows, tiling.rows)
    blocks = (
        math.prod(work.outer_rows[:-1]) * ceil_div(units, tiling.block) if tiling.block else tiles
    )

    # What has to stay in a cache from one use to the next.
    panel_bytes = work.depth * min(width, work.columns) * work.element_bytes * work.weighted
    weight_bytes = panel_bytes * panels
    block_bytes = work.data_bytes / blocks
    cycling = panel_bytes if tiles > blocks else weight_bytes
    tile_bytes = tiling.rows * work.depth * work.element_bytes
    streamed = (
        cycling + tile_bytes > machine.l1_bytes * 0.75,
        work.broadcasts and block_bytes + panel_bytes > machine.l1_bytes * 0.75,
    )

    cycles = images * _image_cycles(work, tiling.rows, width, streamed, machine)
    if work.packs:
        cycles += blocks * weight_bytes / work.element_bytes

    room = machine.l2_bytes * 0.75
    far_bytes = weight_bytes * (1 + (blocks - 1) * missed(weight_bytes + block_bytes, room))
    if work.broadcasts:
        far_bytes += work.data_bytes * (panels - 1) * missed(block_bytes + 2 * panel_bytes, room)
    elif tiling.block:
        far_bytes += work.data_bytes
    # A block's results are written a panel at a time, so they too should stay until it ends.
    result_bytes = images * work.rows * work.columns * work.element_bytes
    if panels > 1:
        far_bytes += result_bytes * missed(result_bytes / blocks, room / 4) / 2
    cycles += 0 if work.cached else far_bytes / FAR_BYTES_PER_CYCLE

    tasks = work.groups * blocks * panels
    cycles *= work.groups
    if threads == 1:
        return cycles
    # The threads finish up to a task apart.
    return (cycles / tasks + _TASK_CYCLES * bool(tiling.block)) * (ceil_div(tasks, threads) + 0.25)


@lru_cache(maxsize=16)
def _image_cycles(
    work: MatmulShape, height: int, width: int, streamed: tuple[bool, bool], machine: Machine
) -> float:
    """The same for most sizes of block, which are tried one after another."""
    return sum(
        row_count * column_count * _tile_cycles(work, rows, columns, streamed, machine)
        for rows, row_count in tile_sizes(work.rows, height)
        for columns, column_count in tile_sizes(work.columns, width)
    )


def _tile_cycles(
    work: MatmulShape, rows: int, columns: int, streamed: tuple[bool, bool], machine: Machine
) -> float:
    vectors = ceil_div(columns, work.lanes)
    products = rows * vectors
    loads = data_loads(work, rows, vectors) + vectors * work.weighted
    from_l2 = (columns * work.weighted * streamed[0] + rows * streamed[1]) * work.element_bytes
    limits = (
        products / machine.fma_per_cycle,
        loads / machine.loads_per_cycle,
        (products + loads + 2) / _INSTRUCTIONS_PER_CYCLE,
        from_l2 / _L2_BYTES_PER_CYCLE,
        _FMA_LATENCY,
    )
    # The limits that do not bind still cost a little, since nothing overlaps perfectly.
    step = max(limits) + 0.1 * (sum(limits) - max(limits))
    sets = _L1_WAY_BYTES // math.gcd(work.row_stride_bytes or 1, _L1_WAY_BYTES)
    if ceil_div(rows, sets) >= _L1_WAYS:
        step *= 1.5
    return work.depth * step + 2 * products + _TILE_CYCLES
