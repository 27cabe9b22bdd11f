"""The types of values."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Kind = Literal["bool", "int", "uint", "float", "index", "pointer"]


class DType(NamedTuple):
    """A scalar type, or a vector of `lanes` of it.

    `index` is the type of positions and extents. It is assumed never to overflow, which is what
    lets its arithmetic be rearranged. The other integer types wrap.
    """

    kind: Kind
    bits: int
    lanes: int = 1

    @staticmethod
    def of(dtype: DTypeLike) -> DType:
        kinds: dict[str, Kind] = {"b": "bool", "i": "int", "u": "uint", "f": "float"}
        described = np.dtype(dtype)
        return DType(kinds[described.kind], described.itemsize * 8)

    @property
    def numpy(self) -> np.dtype[Any]:
        letter = {"bool": "b", "uint": "u", "float": "f"}.get(self.kind, "i")
        return np.dtype(f"{letter}{self.bits // 8}")

    @property
    def bytes(self) -> int:
        return self.bits // 8 * self.lanes

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.kind in ("int", "index")

    @property
    def scalar(self) -> DType:
        return self.with_lanes(1)

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.is_float:
            return -np.inf, np.inf
        if self.kind == "bool":
            return False, True
        info = np.iinfo(self.numpy)
        return int(info.min), int(info.max)

    def with_lanes(self, lanes: int) -> DType:
        return DType(self.kind, self.bits, lanes)

    def __str__(self) -> str:
        sized = self.kind in ("int", "uint", "float")
        name = f"{self.kind}{self.bits}" if sized else self.kind
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


BOOL = DType("bool", 8)
INT8 = DType("int", 8)
INT16 = DType("int", 16)
INT32 = DType("int", 32)
INT64 = DType("int", 64)
UINT8 = DType("uint", 8)
FLOAT32 = DType("float", 32)
FLOAT64 = DType("float", 64)
INDEX = DType("index", 64)
POINTER = DType("pointer", 64)
