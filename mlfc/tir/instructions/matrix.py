"""The instructions of CPUs that add a product of small matrices to a matrix of sums.

Each is a call on the addresses of its operands, which `codegen/llvm/matrices.py` spells. The data
and the sums lie row by row. The weights lie as `[depth // group][columns][group]`.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlfc.tir.dtype import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from mlfc.tir.expr import Expr, Load, Op, address, call
from mlfc.tir.indexing import offset_of
from mlfc.tir.stmt import Evaluate, Stmt

ROUNDINGS = {"round_bfloat16": BFLOAT16, "round_float16": FLOAT16}
"""The primitives that let an operand of float32 be one of these instructions'."""


class Shape(NamedTuple):
    """What one instruction multiplies, and how a schedule should use it."""

    rows: int
    columns: int
    depth_bytes: int
    group_bytes: int
    tiles: tuple[tuple[int, int], ...]
    """How many instructions' sums fit in registers, down and across."""
    speedup: int
    """Over the core's plain vectors, when all of its products count."""
    has_tiles: bool = False
    """Whether its operands lie in numbered registers of their own, which must be configured."""


class MatrixProduct(NamedTuple):
    """An instruction's types and shape."""

    data: DType
    weights: DType
    shape: Shape

    @property
    def sums(self) -> DType:
        return FLOAT32 if self.data.is_float else INT32

    @property
    def depth(self) -> int:
        return self.shape.depth_bytes // self.data.bytes


# AMX's peak is 8 to 16 times that of the vectors, but its operands come from L2.
_AMX = Shape(16, 16, 64, 4, ((2, 2), (1, 2), (2, 1)), 4, has_tiles=True)
_AVX512 = Shape(1, 16, 4, 4, ((6, 4), (8, 3), (12, 2)), 2)
_NEON = Shape(2, 2, 8, 8, ((4, 4), (2, 8), (6, 4), (4, 6)), 2)

MATRIX_PRODUCTS = {
    "tdpbssd": MatrixProduct(INT8, INT8, _AMX),
    "tdpbusd": MatrixProduct(UINT8, INT8, _AMX),
    "tdpbf16ps": MatrixProduct(BFLOAT16, BFLOAT16, _AMX),
    "tdpfp16ps": MatrixProduct(FLOAT16, FLOAT16, _AMX),
    "vdpbf16ps": MatrixProduct(BFLOAT16, BFLOAT16, _AVX512),
    "smmla": MatrixProduct(INT8, INT8, _NEON),
    "usmmla": MatrixProduct(UINT8, INT8, _NEON),
    "bfmmla": MatrixProduct(BFLOAT16, BFLOAT16, _NEON),
}

_FIRST_DATA_TILE, _FIRST_WEIGHTS_TILE = 4, 6


def operand_type(factor: Expr) -> DType | None:
    """The type that a factor of a product is widened from, or has been rounded to."""
    match factor:
        case Op("cast", (narrow,)):
            return narrow.dtype
        case Op(name):
            return ROUNDINGS.get(name)
    return None


def products(
    name: str, sums: Sequence[Load], data: Sequence[Load], weights: Sequence[Load]
) -> Iterator[Stmt]:
    """Adds each product of data and weights to its sums. Each is given by its first element.

    With tiles, the sums stay in those until `store_tile`.
    """
    has_tiles = MATRIX_PRODUCTS[name].shape.has_tiles
    for row, left in enumerate(data):
        if has_tiles:
            yield _invoke(f"tile_load_{_FIRST_DATA_TILE + row}", left)
        for column, right in enumerate(weights):
            number = row * len(weights) + column
            if not has_tiles:
                yield _invoke(name, sums[number], left, right)
                continue
            if not row:
                yield _invoke(f"tile_load_{_FIRST_WEIGHTS_TILE + column}", right)
            yield _invoke(
                f"{name}_{number}_{_FIRST_DATA_TILE + row}_{_FIRST_WEIGHTS_TILE + column}"
            )


def configure_tiles() -> Stmt:
    """Gives this thread eight tiles of 16 rows of 64 bytes."""
    return _invoke("tile_configure")


def release_tiles() -> Stmt:
    """Spares the system the saving of the tiles whenever it switches threads."""
    return _invoke("tile_release")


def zero_tile(number: int) -> Stmt:
    """Clears a tile of sums."""
    return _invoke(f"tile_zero_{number}")


def store_tile(number: int, first: Load) -> Stmt:
    """Writes a tile of sums to memory."""
    return _invoke(f"tile_store_{number}", first)


def _invoke(name: str, *elements: Load) -> Stmt:
    return Evaluate(call(name, INT32, *(address(x.buffer, offset_of(x)) for x in elements)))
