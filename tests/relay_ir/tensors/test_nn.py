"""Layers that are built with no file format agree with NumPy."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from mlfc.errors import ModelError
from mlfc.relay_ir.tensors.nn.cells import LSTM
from mlfc.relay_ir.tensors.nn.convolution import convolve, convolve_transposed
from mlfc.relay_ir.tensors.nn.normalization import standardize
from mlfc.relay_ir.tensors.nn.pooling import average_pool, pool
from mlfc.relay_ir.tensors.nn.recurrent import Direction, Weights, recur
from mlfc.relay_ir.tensors.nn.resize import Alignment, Interpolation, Rounding, Scaling, resample
from mlfc.relay_ir.tensors.nn.softmax import log_softmax, softmax
from mlfc.relay_ir.tensors.nn.taps import linear_taps
from mlfc.relay_ir.tensors.nn.window import Same, make_transposed_window, make_window
from mlfc.relay_ir.tensors.tensor import GraphBuilder, constant, primitive


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


IMAGE = normal(2, 4, 6, 7)


@pytest.fixture(autouse=True)
def builder():
    """Stages on constants fold, so each result has a value."""
    with GraphBuilder().active():
        yield


def assert_close(tensor, expected):
    np.testing.assert_allclose(tensor.value, expected, rtol=1e-9, atol=1e-12, strict=True)


def patches(pads, fill):
    """The image under a window of 3 by 3, with strides of 2."""
    padded = np.pad(IMAGE, [(0, 0), (0, 0), *pads], constant_values=fill)
    return sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2]


@pytest.mark.parametrize(
    ("padding", "pads"),
    [
        (None, [(0, 0), (0, 0)]),
        (Same.MORE_AFTER, [(0, 1), (1, 1)]),
        (Same.MORE_BEFORE, [(1, 0), (1, 1)]),
        ([(2, 1), (0, 2)], [(2, 1), (0, 2)]),
    ],
)
def test_convolution_and_pools(padding, pads):
    x, w = constant(IMAGE), normal(5, 4, 3, 3)
    window = make_window((6, 7), (3, 3), (2, 2), padding=padding)
    expected = np.einsum("ncyxij,fcij->nfyx", patches(pads, 0), w)
    assert_close(convolve(x, constant(w), window), expected)
    assert_close(pool("max", x, window), patches(pads, -np.inf).max((4, 5)))
    assert_close(average_pool(x, window), np.nanmean(patches(pads, np.nan), (4, 5)))
    assert_close(average_pool(x, window, count_padding=True), patches(pads, 0).mean((4, 5)))


def test_transposed_convolution():
    w, expected = normal(4, 5, 3, 2), np.zeros((2, 5, 13, 20))
    for i, j in np.ndindex(3, 2):
        expected[..., i::2, j::3][..., :6, :7] += np.einsum("ncyx,cf->nfyx", IMAGE, w[..., i, j])
    window = make_transposed_window((6, 7), (3, 2), (2, 3), padding=[(1, 0), (0, 2)])
    assert_close(convolve_transposed(constant(IMAGE), constant(w), window), expected[..., 1:, :-2])


def test_weights_must_suit_the_channels():
    with pytest.raises(ModelError, match="do not suit 4 channels"):
        convolve(constant(IMAGE), constant(normal(5, 3, 1, 1)), make_window((6, 7), (1, 1)))


def test_softmax_and_normalization():
    x, axes = constant(IMAGE), (1, 3)
    shares = np.exp(IMAGE) / np.exp(IMAGE).sum(axes, keepdims=True)
    assert_close(softmax(x, axes), shares)
    assert_close(log_softmax(x, axes), np.log(shares))
    centre, variance = IMAGE.mean(axes, keepdims=True), IMAGE.var(axes, keepdims=True)
    assert_close(standardize(x, axes, 0.5)[0], (IMAGE - centre) / np.sqrt(variance + 0.5))


def test_resize():
    x = constant(IMAGE)
    assert_close(
        resample(x, [Scaling(2, 6, 12, Alignment.START)], Rounding.DOWN), IMAGE.repeat(2, 2)
    )
    lines = np.apply_along_axis(partial(np.interp, np.linspace(0, 6, 10), range(7)), 3, IMAGE)
    assert_close(
        resample(x, [Scaling(3, 7, 10, Alignment.CORNERS)], Interpolation(linear_taps)), lines
    )


def test_lstm_in_reverse():
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    x, w, r, b = normal(5, 2, 4), normal(1, 12, 4), normal(1, 12, 3), normal(1, 24)
    states = h, c = normal(2, 1, 2, 3)
    expected = np.empty((5, 1, 2, 3))
    for time in reversed(range(5)):
        gates = x[time] @ w[0].T + h @ r[0].T + b[0, :12] + b[0, 12:]
        admit, output, keep, new = np.split(gates, 4, -1)
        c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(new)
        h = expected[time] = sigmoid(output) * np.tanh(c)

    tanh = partial(primitive, "tanh")
    direction = Direction([lambda x: tanh(x / 2) / 2 + 0.5, tanh, tanh], reverse=True)
    weights = Weights(*map(constant, (w, r, b)))
    results = recur(LSTM, [direction], weights, constant(x), list(map(constant, states)))
    for result, wanted in zip(results, (expected, h, c), strict=True):
        assert_close(result, wanted)
