"""Estimates the cycles of a tiled reduction on a CPU, from the machine's figures."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from mlfc.target import Machine
from mlfc.tir.analysis.caches import FAR_BYTES_PER_CYCLE, missed
from mlfc.tir.indexing import ceil_div
from mlfc.tuning.sketches.tiles import (
    MatmulShape,
    RegisterTiling,
    data_loads,
    tile_sizes,
    usual_steps,
)

# What cores of the last ten years have in common, roughly.
_FMA_LATENCY = 4
_INSTRUCTIONS_PER_CYCLE = 4
_L1_WAYS, _L1_WAY_BYTES = 8, 4096
_L2_WAYS = 16
_L2_BYTES_PER_CYCLE, _SCALAR_L2_BYTES_PER_CYCLE = 32, 24
_MEMORY_BYTES_PER_CYCLE = 4
"""A model's weights are read once in a run, so they come from main memory."""
_LOOP_COST = 0.08
"""What counting and prefetching add to one term's time."""
_PARTS_COST = 0.03
"""The epilogue of a sum in parts has no arithmetic to hide behind."""
_TILE_CYCLES = 25
_TASK_CYCLES = 100
_SMALLER_RUN = 4
_DRIFT = 0.04
"""How far apart threads get over equal work."""
_TOTAL_CYCLES = 2
"""For each vector of totals that lies in the second cache, each time that it is used."""


class _Cut(NamedTuple):
    """The pieces into which a tiling cuts one group's work."""

    part: MatmulShape
    """The work, with the depth of one part."""
    tiles: int
    """Along the rows, as with `blocks`."""
    blocks: float
    panels: int
    sections: int
    panel_bytes: int
    """Of one part, as with `block_bytes`."""
    block_bytes: float
    weight_bytes: int
    result_bytes: int


def estimate_cycles(
    work: MatmulShape, tiling: RegisterTiling, machine: Machine, threads: int
) -> float:
    """About how long the tiled work takes on `threads`, with its packing and cache misses."""
    cut = _cut(work, tiling)
    cycles = _core_cycles(work, tiling, cut, machine)
    if not work.cached:
        cycles += _far_bytes(work, tiling, cut, machine) / FAR_BYTES_PER_CYCLE
        cycles += _weight_cycles(work, tiling, cut, machine, cycles)
    cycles *= work.groups
    if threads == 1:
        return cycles
    # Where sizes vary, a smaller run should have work for every thread too.
    blocks = max(1, cut.blocks // _SMALLER_RUN) if work.open_blocks else cut.blocks
    tasks = work.groups * blocks * (cut.sections if tiling.parts > 1 else cut.panels)
    # The threads finish up to a task apart, but long tasks of one length end about together.
    rounds = math.ceil(tasks / threads)
    apart = min(0.25, _DRIFT * rounds)
    overhead = _TASK_CYCLES * bool(tiling.block) * (cut.blocks / blocks)
    return (cycles / tasks + overhead) * (rounds + apart)


def _cut(work: MatmulShape, tiling: RegisterTiling) -> _Cut:
    width, images, size = (
        tiling.vectors * work.lanes,
        math.prod(work.outer_rows),
        work.element_bytes,
    )
    part = work._replace(depth=ceil_div(work.depth, tiling.parts)) if tiling.parts > 1 else work
    if tiling.copies:
        part = part._replace(row_stride_bytes=part.depth * size)
    tiles = images * ceil_div(work.rows, tiling.rows)
    blocks: float = tiles
    share = 1 / tiles
    if tiling.block:
        *outer, units = work.outer_rows or [tiles]
        blocks = math.prod(outer) * ceil_div(units, tiling.block)
        share = 1 / blocks
        if work.open_blocks:
            # The last block is half empty, on average.
            blocks = math.prod(outer) * min(units / tiling.block + 0.5, units)
            share = tiling.block / units / math.prod(outer)
    panels = ceil_div(work.columns, width)
    panel_bytes = part.depth * min(width, work.columns) * size * work.weighted
    return _Cut(
        part=part,
        tiles=tiles,
        blocks=blocks,
        panels=panels,
        sections=ceil_div(panels, tiling.panels or panels),
        panel_bytes=panel_bytes,
        block_bytes=work.data_bytes * share / tiling.parts,
        weight_bytes=panel_bytes * panels * tiling.parts,
        result_bytes=images * work.rows * work.columns * size,
    )


def _core_cycles(work: MatmulShape, tiling: RegisterTiling, cut: _Cut, machine: Machine) -> float:
    """With all operands in the core's own caches."""
    room, width = machine.l1_bytes * 0.75, tiling.vectors * work.lanes
    cycling = cut.panel_bytes if cut.tiles > cut.blocks else cut.weight_bytes
    streamed = (
        cycling + tiling.rows * cut.part.depth * work.element_bytes > room,
        work.broadcasts and cut.block_bytes + cut.panel_bytes > room,
    )
    image = _image_cycles(cut.part, tiling.rows, width, streamed, machine)
    cycles = tiling.parts * math.prod(work.outer_rows) * image
    if work.broadcasts:
        cycles *= 1 + _LOOP_COST / usual_steps(work, tiling, machine)
    if work.packs:
        cycles += cut.blocks * cut.weight_bytes / work.element_bytes
    if tiling.parts > 1:
        cycles *= 1 + _PARTS_COST
        cycles += (tiling.parts + 2) * cut.result_bytes / machine.vector_bytes * _TOTAL_CYCLES
    return cycles


def _far_bytes(work: MatmulShape, tiling: RegisterTiling, cut: _Cut, machine: Machine) -> float:
    """What leaves the second cache between two uses, and is not prefetched."""
    room, results = machine.l2_bytes * 0.75, cut.result_bytes / cut.blocks / cut.sections
    crowding = _crowding(cut.part, machine) if tiling.parts > 1 else 1
    held = cut.block_bytes * crowding + 2 * cut.panel_bytes
    panels = missed(2 * cut.panel_bytes, machine.l2_bytes * 1.25)
    far = cut.weight_bytes * (cut.tiles - cut.blocks) * panels
    # A copy has no arithmetic to hide behind.
    far += work.data_bytes * (cut.sections - 1 + 2 * tiling.copies)
    if work.broadcasts:
        far += work.data_bytes * (cut.panels - 1) * missed(held, room)
    elif tiling.block:
        far += work.data_bytes
    if tiling.parts > 1:
        turnover = held + results + cut.weight_bytes / tiling.parts / cut.sections
        far += tiling.parts * cut.result_bytes * missed(turnover, room) / 2
    # A block's results are written a panel at a time, so they too should stay until it ends.
    if cut.panels > 1:
        far += cut.result_bytes * missed(results, room / 4) / 2
    return far


def _weight_cycles(
    work: MatmulShape, tiling: RegisterTiling, cut: _Cut, machine: Machine, busy: float
) -> float:
    """The wait for the weights, where all else keeps the core `busy` for so many cycles."""
    rate = _MEMORY_BYTES_PER_CYCLE if work.prefetches else FAR_BYTES_PER_CYCLE
    first, footprint = cut.weight_bytes / rate, cut.weight_bytes + cut.block_bytes
    again = first * missed(footprint, machine.l2_bytes * 0.75)
    if not (work.prefetches and tiling.block):
        return first + (cut.blocks - 1) * again
    block, start = busy / cut.blocks, cut.panel_bytes / rate / work.groups / 2
    return start + _stall(first, block) + (cut.blocks - 1) * _stall(again, block)


def _stall(fetching: float, arithmetic: float) -> float:
    """What prefetching adds to the arithmetic that it runs behind."""
    return max(0, fetching - arithmetic) + 0.2 * min(fetching, arithmetic)


def _crowding(part: MatmulShape, machine: Machine) -> float:
    """Short stretches that lie a power of two apart can use only some of a cache's sets."""
    period = math.gcd(part.row_stride_bytes, 1 << (machine.l2_bytes // _L2_WAYS).bit_length() - 1)
    return max(1, period / (part.depth * part.element_bytes))


@lru_cache(maxsize=64)
def _image_cycles(
    work: MatmulShape, height: int, width: int, streamed: tuple[bool, bool], machine: Machine
) -> float:
    """The same for most sizes of block, which are tried one after another."""
    down: Sequence[tuple[int, float]] = tile_sizes(work.rows, height)
    if work.open_rows:
        # On average the last tile is short, yet fetches all its weights.
        down = [(height, work.rows / height), (1, (height - 1) / height / 2)]
    return sum(
        row_count * column_count * tile_cycles(work, rows, columns, streamed, machine)
        for rows, row_count in down
        for columns, column_count in tile_sizes(work.columns, width)
    )


def tile_cycles(
    work: MatmulShape, rows: int, columns: int, streamed: tuple[bool, bool], machine: Machine
) -> float:
    """For one tile's whole sum. `streamed` says whether its weights and its data come from L2."""
    vectors = ceil_div(columns, work.lanes)
    products = rows * vectors
    loads = data_loads(work, rows, vectors) + vectors * work.weighted
    from_l2 = (columns * work.weighted * streamed[0] + rows * streamed[1]) * work.element_bytes
    limits = (
        products / machine.fma_per_cycle,
        loads / machine.loads_per_cycle,
        (products + loads + 2) / _INSTRUCTIONS_PER_CYCLE,
        from_l2 / (_L2_BYTES_PER_CYCLE if machine.vector_bytes else _SCALAR_L2_BYTES_PER_CYCLE),
        _FMA_LATENCY,
    )
    # The limits that do not bind still cost a little, since nothing overlaps perfectly.
    step = max(limits) + 0.1 * (sum(limits) - max(limits))
    if work.broadcasts and machine.vector_bytes:
        # Tall tiles fall short of the peak well before their loads fill the ports.
        step += 0.4 * max(0, limits[1] - 0.4 * limits[0]) - 0.07 * limits[3]
    sets = _L1_WAY_BYTES // math.gcd(work.row_stride_bytes or 1, _L1_WAY_BYTES)
    if ceil_div(rows, sets) >= _L1_WAYS:
        step *= 1.5
    return work.depth * step + 2 * products + _TILE_CYCLES
