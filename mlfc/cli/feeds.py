"""The inputs that a command runs a model on: those in a file, and made-up ones for the rest."""

import logging
from collections.abc import Sequence
from enum import StrEnum, auto
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from typer import Option

from mlfc.errors import InputError
from mlfc.mlf import TensorInfo
from mlfc.mlf.module import Quantization
from mlfc.runtime.inputs import fits
from mlfc.runtime.labels import as_tensor
from mlfc.support.arrays import Arrays, converted, named, rows_of, unstacked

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
        help="Arrays by input name: .npz, .npy or .json. Stack frames to run each in turn.",
    ),
]
"""`--inputs`, the file that holds them."""
FillMode = Annotated[Fill, Option(help="What goes into inputs not given.")]
"""The flag that chooses a `Fill`."""


def frames_in(given: Arrays, tensors: Sequence[TensorInfo], *, are_samples: bool) -> list[Arrays]:
    """The arrays of each run, if any are stacked. One that is not goes to every run.

    A first axis that varies may be time, so it is cut only if it is known to count samples.
    """
    arrays, columns = named(given, [x.name for x in tensors]), {}
    for x in tensors:
        if x.name not in arrays:
            continue
        found = arrays[x.name].shape
        if not fits(found, x) or (are_samples and found[:1] > x.shape[:1]):
            shape = [None if name else n for n, name in zip_longest(x.shape, x.dims)]
            # An array that is no stack either is left for the run to refuse.
            if parts := unstacked(arrays[x.name], shape):
                columns[x.name] = parts
    return [arrays | row for row in rows_of(columns)]


def feeds_for(tensors: Sequence[TensorInfo], frames: Sequence[Arrays], mode: Fill) -> list[Arrays]:
    """Each frame's arrays in the model's types, with made-up ones for the inputs that they lack.

    A name that the model lacks is kept, for the run to refuse.
    """
    names = [x.name for x in tensors]
    feeds = [named(frame, names) for frame in frames]
    if (missing := [x for x in names if x not in feeds[0]]) and feeds[0].keys() <= set(names):
        values = "random values" if mode is Fill.random else mode
        log.warning("filled %s with %s; --inputs gives your own", ", ".join(missing), values)
    # Seeded, so that runs of two archives can be compared.
    rng = np.random.default_rng(0)
    for x in tensors:
        if x.name in missing:
            for frame in feeds:
                frame[x.name] = _fill(x, mode, rng)
            continue
        if x.quantization and x.dtype.kind in "iu":
            _quantize(feeds, x, x.quantization)
        for frame in feeds:
            array = frame[x.name]
            if x.labels and array.dtype.kind == "U":
                array = as_tensor(array, x)
            frame[x.name] = converted(array, x.dtype, x.name)
        # An image's bytes fit in floats, but most models want them scaled.
        if array.dtype.kind in "iu" and array.itemsize <= 2 and x.dtype.kind == "f":
            log.warning("converted %s from %s to %s, unscaled", x.name, array.dtype, x.dtype)
    return feeds


def _quantize(feeds: Sequence[Arrays], port: TensorInfo, grid: Quantization) -> None:
    """Floats are real values, which become steps of the port's scale. Integers are steps."""
    given, limits = feeds[0][port.name].dtype, np.iinfo(port.dtype)
    if given.kind in "iu" and given != port.dtype:
        log.warning(
            "took the %s values of %s as %s steps, unscaled; save floats to have them quantised",
            *(given, port.name, port.dtype),
        )
    if given.kind != "f":
        return
    clipped = 0
    for frame in feeds:
        if np.isnan(frame[port.name]).any():
            raise InputError(f"the input {port.name!r} holds NaN, which no step is; remove it")
        # In float32, as QuantizeLinear divides.
        with np.errstate(over="ignore"):
            steps = np.rint(frame[port.name].astype(np.float32) / np.float32(grid.scale))
        steps = steps.astype(np.float64) + grid.zero_point
        clipped += int(np.sum((steps < limits.min - 1) | (steps > limits.max + 1)))
        frame[port.name] = np.asarray(np.clip(steps, limits.min, limits.max), port.dtype)
    low, high = ((x - grid.zero_point) * grid.scale for x in (limits.min, limits.max))
    share = clipped / max(sum(frame[port.name].size for frame in feeds), 1)
    log.warning(
        "quantised %s to %s, with scale %.6g and zero point %d%s",
        *(port.name, port.dtype, grid.scale, grid.zero_point),
        f"; {100 * share:.3g}% of its values lie outside {low:.4g} to {high:.4g}" * bool(clipped),
    )


def _fill(tensor: TensorInfo, mode: Fill, rng: np.random.Generator) -> NDArray[Any]:
    if tensor.labels:
        count = len(tensor.labels) if mode is Fill.random else 1
        return np.asarray(rng.integers(0, count, tensor.shape), tensor.dtype)
    if mode is not Fill.random:
        return np.full(tensor.shape, mode is Fill.ones, tensor.dtype)
    if tensor.dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, tensor.shape), tensor.dtype)
    if tensor.dtype == np.int16 or (tensor.quantization and tensor.dtype.kind in "iu"):
        # Steps of a scale, or samples of audio.
        limits = np.iinfo(tensor.dtype)
        return rng.integers(limits.min, limits.max, tensor.shape, tensor.dtype, endpoint=True)
    # Other integers are mostly indices or masks, for which larger values may be out of range.
    return np.asarray(rng.integers(0, 2, tensor.shape), tensor.dtype)
