"""Which classes a classifier's outputs choose, and how often those are the right ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mlfc.errors import InputError
from mlfc.support.wording import first_few

Outputs = Mapping[str, Any]
"""One run's arrays by name. As from onnxruntime, an output may also be a dict for each row."""

_NO_CLASS = -1
"""What scores with a NaN choose."""
_CLASSES_SHOWN = 12


class _Choices(NamedTuple):
    chosen: NDArray[Any]
    classes: Sequence[Any] | None
    """All that the model has, in the order of its scores, if that is known."""
    class_count: int | None


def choices(outputs: Outputs) -> NDArray[Any] | None:
    """The classes that one run chooses, flat, or None if these are no classifier's outputs."""
    return all_choices([outputs])


def all_choices(runs: Sequence[Outputs]) -> NDArray[Any] | None:
    """The classes that the runs choose, end to end.

    They are those of an output of labels, or else the places of the highest scores. A lone score
    chooses 1 if it is over 0.5, or over 0 if any of the runs shows that it is no probability.
    """
    found = _choices(runs)
    return found.chosen if found else None


def accuracy(
    runs: Sequence[Outputs], labels: ArrayLike, classes: Sequence[Any] | None = None
) -> float:
    """The share of the runs' choices that are the labels, which may also be one-hot rows.

    `classes` are those that an output of labels can hold, if the caller knows them.
    """
    given = _as_labels(labels)
    if not (found := _choices(runs, given.size)):
        raise InputError(
            "the model has no output of labels or of scores, so it has no accuracy; leave the "
            "labels out"
        )
    found = found._replace(classes=found.classes or classes or None)
    if given.size != found.chosen.size:
        given = _from_one_hot(given, found)
    given = given.ravel()
    _check_classes(given, found)
    return float(np.mean(found.chosen == given))


def _choices(runs: Sequence[Outputs], expected: int | None = None) -> _Choices | None:
    """A vector of scores is one row, unless a choice is `expected` for each of its elements."""
    if not runs:
        return None
    first, keys, scores = runs[0], None, None
    if maps := next((x for x in first if _is_maps(first[x])), None):
        keys = list(first[maps][0])
        scores = np.array([[row[key] for key in keys] for run in runs for row in run[maps]])
    arrays = [name for name, x in first.items() if isinstance(x, np.ndarray | np.generic)]
    labelled = [name for name in arrays if _holds_labels(first[name])]
    scored = [name for name in arrays if name not in labelled and first[name].size]
    if scores is None and scored:
        scores = _rows([np.asarray(run[scored[0]]) for run in runs], expected)
    count = None if scores is None else max(scores.shape[1], 2)
    for name in labelled:
        chosen = _as_labels(np.concatenate([np.ravel(run[name]) for run in runs]))
        has_rows = scores is not None and len(scores) == len(chosen)
        # Integers that follow the scores and do not match their rows are something else.
        if chosen.size and (has_rows or name == arrays[0]):
            # Each class may have an output of its own.
            is_whole = has_rows and (maps or len(scored) == 1)
            return _Choices(chosen, keys, count if is_whole else None)
    if scores is None or count is None:
        return None
    best = _best(scores)
    return _Choices(_as_labels(keys)[best] if keys else best, keys or range(count), count)


def _is_maps(output: object) -> bool:
    return isinstance(output, list) and bool(output) and isinstance(output[0], Mapping)


def _holds_labels(array: NDArray[Any]) -> bool:
    """Narrow integers are quantised scores, and rows of int32 are their sums."""
    if array.dtype.kind not in "iu":
        return array.dtype.kind in "OUSb"
    is_column = array.ndim < 2 or array.shape[-1] == 1
    return array.itemsize == 8 or (array.itemsize == 4 and is_column)


def _rows(arrays: Sequence[NDArray[Any]], expected: int | None) -> NDArray[np.float64] | None:
    """The scores, with a row for each choice. None if their number varies."""
    if all(x.ndim < 2 for x in arrays) and sum(x.size for x in arrays) == expected:
        widths = {1}
    else:
        # A convolutional head leaves axes of 1 after the classes.
        widths = {_width(x.shape) for x in arrays}
    if len(widths) > 1 or 0 in widths:
        return None
    scores = np.concatenate([x.reshape(-1, *widths) for x in arrays])
    if scores.dtype.kind in "iu" and widths == {1}:
        # A quantised probability spans its type.
        limits = np.iinfo(scores.dtype)
        return (scores.astype(np.float64) - limits.min) / (limits.max - limits.min + 1)
    return scores.astype(np.float64)


def _width(shape: tuple[int, ...]) -> int:
    if len(shape) > 2 and set(shape[2:]) == {1}:
        return shape[1]
    return shape[-1] if shape else 1


def _best(scores: NDArray[Any]) -> NDArray[Any]:
    if scores.shape[1] > 1:
        best = scores.argmax(axis=1)
    else:
        are_logits = ((scores < 0) | (scores > 1)).any()
        best = (scores[:, 0] > (0 if are_logits else 0.5)).astype(np.int64)
    return np.where(np.isnan(scores).any(axis=1), _NO_CLASS, best)


def _as_labels(labels: ArrayLike) -> NDArray[Any]:
    """As int64, or as strings."""
    try:
        array = np.asarray(labels)
        array = np.array(array.tolist()) if array.dtype == object else array
        if array.dtype.kind in "US":
            return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    except (TypeError, ValueError) as error:
        raise InputError(f"the labels are no array ({error}); give a class a sample") from error
    remedy = "give each sample's class as an integer, a string or a one-hot row"
    if array.dtype.kind not in "biuf":
        raise InputError(f"the labels are neither numbers nor strings; {remedy}")
    with np.errstate(all="ignore"):
        whole = array.astype(np.int64)
    if (changed := whole != array).any():
        raise InputError(f"the label {array[changed].flat[0]} is no class; {remedy}")
    return whole


def _from_one_hot(given: NDArray[Any], found: _Choices) -> NDArray[Any]:
    samples, width = found.chosen.size, given.shape[-1] if given.ndim > 1 else 1
    is_one_hot = width > 1 and given.dtype.kind == "i" and given.min(initial=0) >= 0
    is_one_hot = is_one_hot and bool((given.sum(axis=-1) == 1).all())
    if not is_one_hot or given.size != samples * width:
        count = given.size // width if is_one_hot else given.size
        raise InputError(
            f"there are {count:,} labels, but the model chose {samples:,} classes; give one "
            "label for each sample, in the samples' order"
        )
    if (total := len(found.classes) if found.classes else found.class_count) not in (None, width):
        raise InputError(
            f"the one-hot labels have {width} columns, but the model has {total} classes; give "
            "the labels of this model's classes"
        )
    places: NDArray[Any] = given.argmax(axis=-1)
    if found.classes:
        return np.take(_as_labels(list(found.classes)), places)
    if not set(found.chosen.tolist()) <= set(range(width)):
        raise InputError(
            "the model names its classes, so a one-hot row does not say which is meant; give "
            "the classes themselves"
        )
    return places


def _check_classes(given: NDArray[Any], found: _Choices) -> None:
    ours, theirs = ("strings" if x.dtype.kind == "U" else "integers" for x in (found.chosen, given))
    known = found.classes or np.unique(found.chosen).tolist()
    listed = first_few([*map(repr, known)], _CLASSES_SHOWN)
    listed = f"0 to {len(known) - 1}" if isinstance(known, range) else listed
    if ours != theirs:
        raise InputError(
            f"the labels are {theirs}, but the model's classes are {ours} ({listed}); give those"
        )
    distinct = set(given.tolist())
    if found.classes and (strays := sorted(distinct.difference(found.classes))):
        raise InputError(
            f"the label {strays[0]!r} is no class of the model, which has {listed}; give the "
            "classes as the model has them"
        )
    if found.class_count and len(distinct.union(known)) > found.class_count:
        raise InputError(
            f"the labels include {sorted(distinct.difference(known))}, too many for a model of "
            f"{found.class_count} classes that chose {listed}; give the model's own classes"
        )
