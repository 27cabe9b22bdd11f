"""The schedule primitives that write all of a kernel's loops at once, as one procedure."""

from __future__ import annotations

from collections.abc import Sequence

from mlfc.tir.analysis.attention import as_attention
from mlfc.tir.instructions.matrix import MATRIX_PRODUCTS
from mlfc.tir.instructions.warp import WARP
from mlfc.tir.scheduling import (
    block_tiles,
    key_blocks,
    matrix_tiles,
    panel_tiles,
    thread_attention,
    warp_attention,
    warp_rows,
    warp_tiles,
)
from mlfc.tir.scheduling.matmul import as_matmul
from mlfc.tir.scheduling.nests import (
    Nest,
    Nests,
    ScheduleError,
    primitive,
)
from mlfc.tir.scheduling.running_softmax import KeyTiling


class KernelPrimitives(Nests):
    """They serve kernels whose loops are no rearrangement of their stages' own."""

    @primitive
    def tile_for_blocks(self, sizes: Sequence[int], /) -> None:
        """Run a contraction and its epilogue on a GPU, in tiles of `BlockTiling(*sizes)`."""
        stages = [self._unplaced(nest.name).stage for nest in self.nests]
        matmul = as_matmul(stages, self._constants())
        tiling = block_tiles.BlockTiling(*sizes)
        if matmul is None or min(tiling) < 1 or tiling.depth % tiling.slices:
            raise ScheduleError(f"cannot compute the kernel as a matmul with {tiling}")
        self.nests = [Nest(self.nests[-1].name, block_tiles.tiled(matmul, tiling), [])]
        self.threads = tiling.threads

    @primitive
    def tile_for_warps(self, sizes: Sequence[int], /) -> None:
        """Run a contraction and its epilogue on tensor cores, in tiles of `WarpTiling(*sizes)`."""
        stages, constants = [self._unplaced(x.name).stage for x in self.nests], self._constants()
        matmul, tiling = as_matmul(stages, constants), warp_tiles.WarpTiling(*sizes)
        operands = (matmul.data, matmul.weights) if matmul else ()
        fetches = [warp_tiles.fetch_of(matmul, x, constants) for x in operands if matmul]
        if matmul is None or not warp_tiles.fits(matmul, tiling, fetches):
            raise ScheduleError(f"cannot compute the kernel on tensor cores with {tiling}")
        procedure, packings = warp_tiles.tiled(matmul, tiling, constants)
        self.nests, self.threads = [Nest(self.nests[-1].name, procedure, [])], tiling.threads
        self.packings += packings

    @primitive
    def rows_for_warps(self, sizes: Sequence[int], /) -> None:
        """Run a kernel of rows in the registers of CUDA's warps, as `RowTiling(*sizes)` says."""
        rows = warp_rows.as_rows([self._unplaced(nest.name).stage for nest in self.nests])
        tiling = warp_rows.RowTiling(*sizes)
        if rows is None or not warp_rows.fits(rows, tiling):
            raise ScheduleError(f"cannot compute the kernel as rows with {tiling}")
        self.nests = [Nest(self.nests[-1].name, warp_rows.in_registers(rows, tiling), [])]
        self.threads = tiling.threads

    @primitive
    def tile_for_panels(self, sizes: Sequence[int], /) -> None:
        """Run a product with weights in panels, and its epilogue, as `PanelTiling(*sizes)` says."""
        product = panel_tiles.as_product([self._unplaced(nest.name).stage for nest in self.nests])
        tiling = panel_tiles.PanelTiling(*sizes)
        if product is None or not panel_tiles.fits(product, tiling):
            raise ScheduleError(f"cannot compute the kernel by panels with {tiling}")
        self.nests = [Nest(self.nests[-1].name, panel_tiles.tiled(product, tiling), [])]

    @primitive
    def tile_for_matrices(self, instruction: str, sizes: Sequence[int], /) -> None:
        """Run a product and its epilogue on a matrix instruction, by `MatrixTiling(*sizes)`."""
        stages, constants = [self._unplaced(x.name).stage for x in self.nests], self._constants()
        matmul, tiling = as_matmul(stages, constants), matrix_tiles.MatrixTiling(*sizes)
        row = MATRIX_PRODUCTS[instruction]
        if not (
            matmul and matrix_tiles.takes(row, matmul, constants) and matrix_tiles.fits(row, tiling)
        ):
            raise ScheduleError(f"cannot compute the kernel on {instruction} with {tiling}")
        procedure, packing = matrix_tiles.tiled(matmul, instruction, tiling)
        self.nests = [Nest(self.nests[-1].name, procedure, [])]
        self.packings.append(packing)

    @primitive
    def walk_keys(self, sizes: Sequence[int], /) -> None:
        """Run attention on a CPU with a running softmax, as `KeyTiling(*sizes)` says."""
        attention = as_attention([self._unplaced(nest.name).stage for nest in self.nests])
        tiling = KeyTiling(*sizes)
        if attention is None or not key_blocks.fits(tiling):
            raise ScheduleError(f"cannot compute the kernel as attention with {tiling}")
        self.nests = [Nest(self.nests[-1].name, key_blocks.in_blocks(attention, tiling), [])]

    @primitive
    def keys_for_warps(self, sizes: Sequence[int], /) -> None:
        """Run attention on tensor cores with a running softmax, by `AttentionTiling(*sizes)`."""
        attention = as_attention([self._unplaced(nest.name).stage for nest in self.nests])
        tiling = warp_attention.AttentionTiling(*sizes)
        if attention is None or not warp_attention.fits(attention, tiling):
            raise ScheduleError(f"cannot compute the kernel as attention with {tiling}")
        self.nests = [Nest(self.nests[-1].name, warp_attention.in_blocks(attention, tiling), [])]
        self.threads = tiling.warps * WARP

    @primitive
    def keys_for_threads(self) -> None:
        """Run attention on a GPU with a running softmax, and a thread for each row."""
        attention = as_attention([self._unplaced(nest.name).stage for nest in self.nests])
        if attention is None or self.threads is None:
            raise ScheduleError("the kernel must be attention, and have the size of a block")
        self.nests = [Nest(self.nests[-1].name, thread_attention.by_threads(attention), [])]
