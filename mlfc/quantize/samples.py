"""Turns a user's arrays into one set of inputs for each run, and holds some of those out."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlfc.errors import InputError
from mlfc.frontend.onnx.inputs import array_type
from mlfc.frontend.onnx.reference import Model
from mlfc.support.arrays import UNNAMED, Arrays, as_array, converted, named, rows_of, unstacked

log = logging.getLogger("mlfc")

Samples = Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]] | ArrayLike
"""Inputs by name, stacked along the first axis; a bare array; or a list of such dicts."""

_HELD_OUT_SHARE = 0.2
_FLAT_ELEMENTS = 16
"""An input of as many values, all equal, is no accident."""


@dataclass(frozen=True)
class Data:
    """The inputs of each run, by what they are for."""

    calibration: Sequence[Arrays]
    evaluation: Sequence[Arrays]
    labels: ArrayLike | None
    """Of the evaluation samples, or while there are none of the calibration samples."""


def samples_in(model: Model, data: Samples | None, purpose: str) -> list[Arrays]:
    """One set of inputs for each run. `purpose` names the data in messages."""
    if data is None:
        return []
    batches: list[Any] = [data]
    if isinstance(data, Iterator | list | tuple):
        items = list(data)
        batches = items if all(isinstance(x, Mapping) for x in items) else [items]
    samples = [sample for batch in batches for sample in _split(model, batch, purpose)]
    if not samples:
        raise InputError(f"the {purpose} data is empty; give some typical inputs")
    if cause := _sameness(samples):
        raise InputError(
            f"the {purpose} samples cannot be typical, since {cause}; give real inputs, prepared "
            "as the model will get them"
        )
    return samples


def _split(model: Model, batch: Any, purpose: str) -> list[Arrays]:
    names = [info.name for info in model.graph.input]
    given = _by_input(batch, names)
    imputes = any(node.op_type == "Imputer" for node in model.graph.node)
    columns = {}
    for info in model.graph.input:
        name, declared, dtype = info.name, info.type.tensor_type, array_type(info)
        if name not in given:
            raise InputError(
                f"the {purpose} data has {list(given)}, but not the input {name!r}; save its "
                "samples under that name"
            )
        if dtype.kind == "O":
            array = as_array(given[name], name).astype(str).astype(object)
        else:
            array = converted(given[name], dtype, name)
            if (np.isinf(array) if imputes else ~np.isfinite(array)).any():
                raise InputError(
                    f"the {purpose} samples of {name!r} hold NaN or infinity; leave those out"
                )
        shape = [dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim]
        if not declared.HasField("shape"):
            shape = [None] * array.ndim
        if (parts := unstacked(array, shape)) is None:
            wanted = ", ".join(str(extent or "?") for extent in shape)
            raise InputError(
                f"the {purpose} samples of {name!r} have the shape {list(array.shape)}, but the "
                f"model takes [{wanted}]; stack them along the first axis"
            )
        columns[name] = parts
    return rows_of(columns)


def _by_input(batch: Any, names: Sequence[str]) -> Mapping[str, Any]:
    """skl2onnx makes an input of each column of a DataFrame."""
    if hasattr(batch, "columns") and {*names} <= {*batch.columns}:
        return {name: as_array(batch[name], name).reshape(-1, 1) for name in names}
    return named(batch if isinstance(batch, Mapping) else {UNNAMED: batch}, names)


def _sameness(samples: Sequence[Arrays]) -> str | None:
    """Beside an input that varies, another may well be constant, as a mask or a state is."""
    arrays = [x for sample in samples for x in sample.values() if x.size]
    is_few = max((x.size for x in arrays), default=0) < _FLAT_ELEMENTS
    if not is_few and all((x == x.flat[0]).all() for x in arrays):
        return f"each is constant (the first is all {arrays[0].flat[0]})"
    if len(samples) > 1 and len(set(map(_content, samples))) == 1:
        return "they are constant: all are the same"
    return None


def _content(sample: Arrays) -> tuple[object, ...]:
    return tuple(tuple(x.flat) if x.dtype == object else x.tobytes() for x in sample.values())


def warn_of_overlap(data: Data) -> None:
    """Says so if the figures will come from samples that calibration has seen."""
    seen = set(map(_content, data.calibration))
    if count := sum(_content(x) in seen for x in data.evaluation):
        log.warning(
            "calibration has seen %d of the %d samples that are measured, so the errors may be too "
            "low; give others for evaluation",
            count,
            len(data.evaluation),
        )


def held_out(numbers: Sequence[int]) -> list[int]:
    """A fifth of them, and at least one. They are drawn by lot, since data is often sorted."""
    count = max(1, round(len(numbers) * _HELD_OUT_SHARE))
    return sorted(np.random.default_rng(0).choice(numbers, count, replace=False).tolist())


def labels_of(labels: ArrayLike | None, numbers: Sequence[int], total: int) -> NDArray[Any] | None:
    """The labels of some among `total` runs, each of which may take a batch."""
    if labels is None:
        return None
    array = np.atleast_1d(as_array(labels, "labels"))
    if len(array) % total:
        raise InputError(
            f"there are {len(array):,} labels for {total:,} calibration samples; give one for "
            "each, or give the evaluation samples that they belong to"
        )
    runs = np.split(array, total)
    return np.concatenate([runs[number] for number in numbers])
