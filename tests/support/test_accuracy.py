"""The classes that outputs choose, and their accuracy."""

import numpy as np
import pytest

from mlfc.errors import InputError
from mlfc.support.accuracy import accuracy, choices

SCORES = np.array([[1, 9, 3], [7, 2, 3], [0, 1, 2], [5, 6, 4]], np.float32)
NAMES = np.array(["b", "a", "c", "b"], object)
MAPS = [dict(zip("abc", row, strict=True)) for row in SCORES.tolist()]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([SCORES], [1, 0, 2, 1]),
        ([SCORES.astype(np.int8)], [1, 0, 2, 1]),
        ([SCORES.astype(np.int32)], [1, 0, 2, 1]),
        ([SCORES[:, :, None, None]], [1, 0, 2, 1]),
        ([SCORES.reshape(2, 2, 3)], [1, 0, 2, 1]),
        ([SCORES[0]], [1]),
        ([SCORES, np.array(4)], [1, 0, 2, 1]),
        ([SCORES, np.array([5, 3, 7, 5])], [5, 3, 7, 5]),
        ([NAMES, MAPS], list("bacb")),
        ([MAPS], list("bacb")),
        ([np.array([[0.2], [0.7]])], [0, 1]),
        ([np.array([[0.2], [-0.7]])], [1, 0]),
        ([np.array([[-100], [100]], np.int8)], [0, 1]),
        ([np.array([[np.nan, 1]])], [-1]),
    ],
)
def test_choices(outputs, expected):
    assert choices({f"y{n}": x for n, x in enumerate(outputs)}).tolist() == expected


def test_what_cannot_be_a_classifier_chooses_nothing():
    assert choices({"y": [SCORES], "z": np.zeros((1, 0))}) is None
    with pytest.raises(InputError, match="no accuracy"):
        accuracy([{"y": SCORES}, {"y": SCORES[:, :2]}], range(8))


@pytest.mark.parametrize(
    "labels", [[1, 0, 2, 2], [[1], [0], [2], [2]], [1.0, 0, 2, 2], np.eye(3)[[1, 0, 2, 2]]]
)
def test_the_forms_of_labels(labels):
    assert accuracy([{"y": SCORES[:1]}, {"y": SCORES[1:]}], labels) == 0.75


@pytest.mark.parametrize(
    "labels", [list("bacc"), np.array(list("bacc"), "S"), np.eye(3)[[1, 0, 2, 2]]]
)
def test_named_classes(labels):
    assert accuracy([{"label": NAMES, "scores": MAPS}], labels) == 0.75


def test_all_the_runs_tell_logits_from_probabilities():
    assert accuracy([{"y": np.array([[x]])} for x in (0.3, 0.8)], [False, True]) == 1
    assert accuracy([{"y": np.array([[x]])} for x in (0.3, -2.0)], [True, False]) == 1
    assert accuracy([{"y": np.array([0.3, 0.8, 0.9])}], [0, 1, 1]) == 1


@pytest.mark.parametrize(
    ("outputs", "labels", "message"),
    [
        ([SCORES], [1, 0, 2], "there are 3 labels, but the model chose 4"),
        ([SCORES], [], "there are 0 labels"),
        ([SCORES], np.eye(3), "there are 3 labels"),
        ([SCORES], np.eye(4), "4 columns, but the model has 3"),
        ([SCORES], [2, 1, 3, 3], "label 3 is no class of the model, which has 0 to 2"),
        ([SCORES], [0.5, 1, 1, 1], "label 0.5 is no class"),
        ([SCORES], [None] * 4, "neither numbers nor strings"),
        ([SCORES], [[1], [1, 2]], "no array"),
        ([SCORES], list("abca"), "labels are strings, but the model's classes are integers"),
        ([NAMES, MAPS], [0, 1, 2, 0], "labels are integers, but the model's classes are strings"),
        ([NAMES, MAPS], list("abcd"), "label 'd' is no class"),
        ([NAMES, SCORES], list("abcd"), r"include \['d'\]"),
        ([NAMES, SCORES], np.eye(3)[[0, 1, 2, 0]], "names its classes"),
    ],
)
def test_labels_that_do_not_fit_are_refused(outputs, labels, message):
    with pytest.raises(InputError, match=message):
        accuracy([{f"y{n}": x for n, x in enumerate(outputs)}], labels)
