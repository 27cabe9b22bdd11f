"""The largest models that mlfc accepts. Past these it refuses, before it allocates anything."""

import math
from collections.abc import Sequence

from mlfc.errors import UnsupportedError

MAX_TENSOR_BYTES = 1 << 36
MAX_RANK = 32
MAX_NODES = 1_000_000
MAX_NESTING = 30
"""Of subgraphs and function calls together. Protobuf reads subgraphs little deeper than this."""
FOLDED_ALLOWANCE = 1 << 31
FOLDED_GROWTH = 64
"""Weights of 4 bits pass through several tensors of 32 on their way to floats."""


def check_tensor_size(what: str, shape: Sequence[int], itemsize: int) -> None:
    """Refuse a tensor of too many dimensions or bytes."""
    if len(shape) > MAX_RANK:
        raise UnsupportedError(
            f"{what} has {len(shape)} dimensions, past the limit of {MAX_RANK}; merge some"
        )
    # An empty tensor still has strides, and they must fit in an index.
    if math.prod(filter(None, shape)) * itemsize > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"{what} has the shape {list(shape)}, which is past the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB for one tensor; check the model's shapes and those given"
        )


def check_folded(what: str, computed: int, stored: int = 0) -> None:
    """`computed` bytes of constants are to be made from the `stored` bytes that the model holds."""
    if computed > FOLDED_ALLOWANCE + FOLDED_GROWTH * stored:
        raise UnsupportedError(
            f"with {what}, the constants to compute when compiling take {computed:,} bytes, past "
            f"the limit of {FOLDED_ALLOWANCE >> 30} GiB plus {FOLDED_GROWTH} times the weights; "
            "check the model's shapes, or make that tensor an input"
        )


def check_node_count(what: str, count: int) -> None:
    """Refuse a graph of more than `MAX_NODES` nodes."""
    if count > MAX_NODES:
        raise UnsupportedError(
            f"{what} comes to {count:,} nodes, past the limit of {MAX_NODES:,}; export it in parts"
        )


def check_nesting(depth: int) -> None:
    """Refuse subgraphs and functions that lie deeper than `MAX_NESTING`."""
    if depth > MAX_NESTING:
        raise UnsupportedError(
            f"the model nests subgraphs and functions past the limit of {MAX_NESTING} levels; "
            "export it with fewer, as onnx.inliner does for functions"
        )
