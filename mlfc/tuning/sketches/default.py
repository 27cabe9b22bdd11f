"""Picks the sketch for a task, and the schedule to use when nothing has been measured."""

from mlfc.tir.analysis.attention import as_attention
from mlfc.tir.analysis.blocks import blocks_of
from mlfc.tir.analysis.patterns import iteration_count, row_axis
from mlfc.tir.scheduling.inner_products import inner_products
from mlfc.tir.scheduling.matmul import as_matmul
from mlfc.tir.scheduling.panel_tiles import as_product
from mlfc.tir.scheduling.schedule import Schedule
from mlfc.tir.scheduling.warp_rows import as_rows
from mlfc.tir.stage import Map, Reduce
from mlfc.tuning.sketches.attention import AttentionSketch
from mlfc.tuning.sketches.blocked import BlockedSketch
from mlfc.tuning.sketches.chained import ChainSketch
from mlfc.tuning.sketches.dot import DotSketch, instruction_for
from mlfc.tuning.sketches.gpu import ThreadSketch
from mlfc.tuning.sketches.gpu_attention import ThreadAttentionSketch, WarpAttentionSketch
from mlfc.tuning.sketches.gpu_rows import RowSketch
from mlfc.tuning.sketches.gpu_tensor import TensorCoreSketch
from mlfc.tuning.sketches.gpu_tiled import BlockTileSketch
from mlfc.tuning.sketches.gpu_warp_rows import WarpRowSketch
from mlfc.tuning.sketches.lanes import LaneSketch, lane_operands
from mlfc.tuning.sketches.matrices import MatrixSketch, matrix_product_for
from mlfc.tuning.sketches.panels import PanelSketch
from mlfc.tuning.sketches.recurrent import RecurrentSketch
from mlfc.tuning.sketches.scalar_tiled import ScalarTiledSketch
from mlfc.tuning.sketches.sketch import Sketch, SketchInput
from mlfc.tuning.sketches.streaming import StreamingSketch
from mlfc.tuning.sketches.tiled import TiledSketch

SKETCH_NAMES: dict[type, str] = {
    AttentionSketch: "attention",
    BlockedSketch: "blocked",
    ChainSketch: "chained",
    DotSketch: "dot",
    LaneSketch: "lanes",
    MatrixSketch: "matrices",
    PanelSketch: "panels",
    RecurrentSketch: "recurrent",
    ScalarTiledSketch: "tiled",
    StreamingSketch: "streaming",
    TiledSketch: "tiled",
    BlockTileSketch: "gpu-tiled",
    TensorCoreSketch: "gpu-tensor-cores",
    WarpAttentionSketch: "gpu-attention",
    ThreadAttentionSketch: "gpu-attention-threads",
    WarpRowSketch: "gpu-warp-rows",
    RowSketch: "gpu-rows",
    ThreadSketch: "gpu-threads",
}
"""As records have them. A name changes only if its sketch's choices take another meaning."""


def sketch_for(task: SketchInput) -> Sketch:
    """The sketch that suits the kernel's structure and the machine."""
    if task.machine.gpu:
        return _gpu_sketch(task)
    if task.kernel.links:
        return ChainSketch(task, sketch_for)
    if inner_products(task.kernel):
        return RecurrentSketch(task, sketch_for)
    if attention := as_attention(task.kernel.stages):
        return AttentionSketch(task, attention)
    if product := as_product(task.kernel.stages):
        return PanelSketch(task, product)
    if found := matrix_product_for(task):
        return MatrixSketch(task, *found)
    first, *rest = task.kernel.stages
    tiled = (
        isinstance(first, Reduce)
        and len(first.values) == 1
        and iteration_count(first) > 0
        and (not first.axes or row_axis(first, task.kernel.constants) is None)
        and not any(axis.is_row for axis in first.axes)
        and len(rest) <= 1
        and all(isinstance(x, Map) and x.axes == first.axes for x in rest)
    )
    if not rest and blocks_of(first):
        return BlockedSketch(task)
    if tiled and (operands := lane_operands(task)):
        return LaneSketch(task, operands)
    if tiled and (instruction := instruction_for(task)):
        return DotSketch(task, instruction)
    if tiled and first.axes:
        return TiledSketch(task) if task.machine.vector_bytes else ScalarTiledSketch(task)
    return StreamingSketch(task)


def _gpu_sketch(task: SketchInput) -> Sketch:
    """The first that has a schedule within the device's limits."""
    if attention := as_attention(task.kernel.stages):
        warps = WarpAttentionSketch(task, attention)
        return warps if next(warps.candidates(), None) else ThreadAttentionSketch(task)
    matmul = as_matmul(task.kernel.stages, task.kernel.constants)
    special: list[Sketch] = []
    if matmul:
        special += [TensorCoreSketch(task, matmul), BlockTileSketch(task, matmul)]
    if rows := as_rows(task.kernel.stages):
        special.append(WarpRowSketch(task, rows))
    usable = (x for x in (*special, RowSketch(task)) if next(x.candidates(), None))
    return next(usable, ThreadSketch(task))


def default_schedule(task: SketchInput) -> Schedule:
    """The schedule of the candidate with the best estimate, which an untuned build uses."""
    sketch = sketch_for(task)
    return sketch.schedule(min(sketch.candidates(), key=lambda x: x.cycles).choices)
