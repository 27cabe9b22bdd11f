"""Estimates where Winograd's method pays, and with which tile."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import replace

from mlfc.relay_ir.passes.winograd.convolution import TAPS, Convolution
from mlfc.relay_ir.tensors.dim import is_dynamic
from mlfc.target import Machine
from mlfc.tir.analysis.skipping import typical_extents
from mlfc.tir.analyzer import Analyzer
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import FALSE, Expr, as_expr
from mlfc.tir.indexing import ceil_div, round_up
from mlfc.tir.stage import Axis

_MEMORY_BYTES_PER_CYCLE = 8
_MESH_BYTES_PER_CYCLE = 4.5
"""The same where the last cache is slow, since the way to memory leads through it."""
_TRANSFORM_CYCLES = {2: 4.5, 3: 5, 4: 5.5, 6: 7.5}
"""For each 64 bytes of a transformed tile, with writing it and reading it back."""
_MIN_GAIN = 1.1
_MAX_OPEN_SIDE = 4
"""Where sizes vary. A larger tile wastes much of a small image, and a large one's rows spill."""
_CACHED_WEIGHTS = 0.75
"""The share of the second cache that weights can take, and stay there."""


def best_size(conv: Convolution, machine: Machine) -> int | None:
    """Where sizes vary, the tile that does best over a small, a typical and a large run."""
    shares = [_shares_of_direct(conv, _scaled(conv, work), machine) for work in (1 / 4, 1, 4)]

    def mean(size: int) -> float:
        most = 1 if conv.varies and not weights_stay_cached(conv, size, machine) else math.inf
        return statistics.geometric_mean(min(x[size], most) for x in shares)

    sides = [n for n in _TRANSFORM_CYCLES if n <= _MAX_OPEN_SIDE or not conv.varies]
    # A side of 3 serves where memory sets the pace. Elsewhere it would only enlarge the weights.
    best = min((n for n in sides if n != 3 or _spares_memory(conv, machine)), key=mean)
    return best if mean(best) * _MIN_GAIN < 1 else None


def _spares_memory(conv: Convolution, machine: Machine) -> bool:
    """Where sizes vary, a small run takes the direct method instead (see `too_small`)."""
    return machine.slow_last_cache and not conv.varies


def weights_stay_cached(conv: Convolution, size: int, machine: Machine) -> bool:
    """Whether the transformed weights can be read again and again at little cost."""
    weights = (size + 2) ** 2 * conv.channel.extent * conv.filter.extent
    return weights * FLOAT32.bytes <= machine.l2_bytes * _CACHED_WEIGHTS


def too_small(conv: Convolution, size: int, machine: Machine) -> Expr:
    """Whether a run has too few pixels to repay the fetching of so many more weights."""
    if not conv.varies or weights_stay_cached(conv, size, machine):
        return FALSE
    axes = [*conv.batch, *(x for x, _ in conv.window)]
    # Both kinds of weights are in the archive by now, whichever a run takes.
    machine = replace(machine, weight_price=0)
    for used in (_scaled(conv, 2 ** (-n / 2)) for n in range(-4, 20)):
        if _shares_of_direct(conv, used, machine)[size] > _MIN_GAIN:
            pixels = math.prod(conv.sizes[x] for x in axes)
            return Analyzer().simplify(as_expr(pixels) <= math.prod(used[x] for x in axes))
    return FALSE


def _scaled(conv: Convolution, work: float) -> dict[Axis, int]:
    """The extents of a run that has `work` times as many pixels as a typical one."""
    typical = typical_extents(conv.stage)
    varying = [x for x, n in conv.sizes.items() if is_dynamic(n)]
    scale = work ** (1 / max(len(varying), 1))
    return typical | {x: min(math.ceil(typical[x] * scale), x.extent) for x in varying}


def _shares_of_direct(
    conv: Convolution, used: Mapping[Axis, int], machine: Machine
) -> dict[int, float]:
    """By the side of a tile, the method's time over that of the direct one."""
    lanes = machine.vector_bytes // 4
    images, image = math.prod(used[x] for x in conv.batch), [used[x] for x, _ in conv.window]
    channels, filters = conv.channel.extent, round_up(conv.filter.extent, lanes)
    rate = _MESH_BYTES_PER_CYCLE if _spares_memory(conv, machine) else _MEMORY_BYTES_PER_CYCLE

    def product_cycles(rows: float, matrices: int) -> float:
        weights = matrices * channels * filters
        arithmetic = rows * weights / (lanes * machine.fma_per_cycle)
        # Weights come from main memory, behind the arithmetic as far as prefetching manages.
        longer, shorter = sorted([arithmetic, 4 * weights / rate], reverse=True)
        return longer + 0.3 * shorter

    def cycles(size: int) -> float:
        tiles, matrices = images * math.prod(ceil_div(n, size) for n in image), (size + 2) ** 2
        lines = tiles * matrices * (round_up(channels, lanes) + filters) / 16
        narrow = max(1, 16 / lanes / 1.5)
        # The plain weights stay, for the outliers.
        price = 4 * matrices * channels * filters * machine.weight_price
        return product_cycles(tiles, matrices) + lines * _TRANSFORM_CYCLES[size] * narrow + price

    # A tap in the padding is skipped, which is a third of the work along each edge.
    direct = product_cycles(images * math.prod(n - 2 / 3 for n in image), TAPS**2)
    return {size: cycles(size) / direct for size in _TRANSFORM_CYCLES}
