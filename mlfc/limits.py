"""The largest models that mlfc accepts. Past these it refuses, before it allocates anything."""

import math
from collections.abc import Sequence

from mlfc.errors import UnsupportedError

MAX_TENSOR_BYTES = 1 << 36
MAX_NODES = 1_000_000


def check_tensor_size(what: str, shape: Sequence[int], itemsize: int) -> None:
    if math.prod(shape) * itemsize > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"{what} has the shape {list(shape)}, which is past the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB for one tensor; check the model's shapes and those given"
        )
