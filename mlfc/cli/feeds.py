"""The inputs that a command runs a model on: those in a file, and made-up ones for the rest."""

import logging
from collections.abc import Sequence
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

from mlfc.mlf import TensorInfo
from mlfc.runtime.labels import as_tensor
from mlfc.support.arrays import Arrays, converted, named

log = logging.getLogger("mlfc")


class Fill(StrEnum):
    """What made-up inputs hold."""

    zeros = auto()
    ones = auto()
    random = auto()


Inputs = Annotated[
    Path | None,
    Option(
        "--inputs",
        "--input",
        "-i",
        metavar="IN.npz",
        help="Arrays by input name: .npz, .npy or .json.",
    ),
]
"""`--inputs`, the file that holds them."""
FillMode = Annotated[Fill, Option(help="What goes into inputs not given.")]
"""The flag that chooses a `Fill`."""


def feeds_for(tensors: Sequence[TensorInfo], given: Arrays, mode: Fill) -> Arrays:
    """The given arrays in the model's types, with made-up ones for the inputs that they lack.

    A name that the model lacks is kept, for the run to refuse.
    """
    names = [x.name for x in tensors]
    feeds = named(given, names)
    if (missing := [x for x in names if x not in feeds]) and feeds.keys() <= set(names):
        values = "random values" if mode is Fill.random else mode
        log.warning("filled %s with %s; --inputs gives your own", ", ".join(missing), values)
    # Seeded, so that runs of two archives can be compared.
    rng = np.random.default_rng(0)
    for x in tensors:
        if x.name in missing:
            feeds[x.name] = _fill(x, mode, rng)
            continue
        array = feeds[x.name]
        if x.labels and array.dtype.kind == "U":
            array = as_tensor(array, x)
        feeds[x.name] = converted(array, x.dtype, x.name)
        # An image's bytes fit in floats, but most models want them scaled.
        if array.dtype.kind in "iu" and array.itemsize <= 2 and x.dtype.kind == "f":
            log.warning("converted %s from %s to %s, unscaled", x.name, array.dtype, x.dtype)
    return feeds


def _fill(tensor: TensorInfo, mode: Fill, rng: np.random.Generator) -> NDArray[Any]:
    if tensor.labels:
        count = len(tensor.labels) if mode is Fill.random else 1
        return np.asarray(rng.integers(0, count, tensor.shape), tensor.dtype)
    if mode is not Fill.random:
        return np.full(tensor.shape, mode is Fill.ones, tensor.dtype)
    if tensor.dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)
    # Integers are mostly indices or masks, for which larger values may be out of range.
    return np.asarray(rng.integers(0, 2, tensor.shape), tensor.dtype)
