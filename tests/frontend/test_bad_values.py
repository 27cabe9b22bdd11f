"""No index and no divisor makes a compiled program crash, or touch memory outside its tensors.

C runs under ASan and UBSan. Objects run with each buffer against a page that faults.
"""

import numpy as np
import pytest

import mlfc
from tests.c_programs import SANITIZED, driver, parse_outputs
from tests.models import Net, assert_same, i64, normal, reference

each_target = pytest.mark.parametrize("target", ["c", "llvm"])
N = 5
X = normal(N, N)
IMAGES = normal(N, 1, 3, 3)

# The operands of each, of which the one of integers has the indices. Its first element is varied.
CHECKED = {
    "Gather": ("Gather", X, i64(0, 1, 2), {"axis": 1}),
    "Gather of int32": ("Gather", X, np.int32([0, 1]), {}),
    "GatherElements": ("GatherElements", X, np.zeros((N, 19), np.int64), {"axis": 1}),
    "GatherND": ("GatherND", X, i64([0, 1], [2, 3]), {}),
    "GatherND of batches": ("GatherND", X, np.zeros((N, 1), np.int64), {"batch_dims": 1}),
    "ScatterElements": ("ScatterElements", X, i64([0, 1]), normal(1, 2), {}),
    "ScatterND": ("ScatterND", X, i64([0], [1]), normal(2, N), {"reduction": "add"}),
    "NegativeLogLikelihoodLoss": ("NegativeLogLikelihoodLoss", X, i64(0, 1, 2, 3, 4), {}),
    "RoiAlign": ("RoiAlign", IMAGES, np.float32([[0, 0, 2, 2]]), i64(0), {}),
    "MaxUnpool": ("MaxUnpool", normal(1, 1, 1), i64([[0]]), {"kernel_shape": [N]}),
    "ReverseSequence": ("ReverseSequence", X[1:], i64(1, 1, 2, 3, 4), {}),
    "TensorScatter": ("TensorScatter", X[None], normal(1, 1, N), i64(0), {}),
}


class Program:
    def __init__(self, folder, model, target):
        flags = SANITIZED if target == "c" else ()
        self._driver = driver(folder, model, "caller", *flags, target=target, threads=1)
        self._fences = [{}] if target == "c" else [{"FENCE": "start"}, {"FENCE": "end"}]

    def outputs(self, feeds):
        """None if the model returns an error."""
        for fence in self._fences:
            done = self._driver.start(feeds, **fence)
            # A signal makes the status negative, and a sanitizer writes a report.
            assert (done.returncode >= 0, done.stderr.decode()) == (True, "")
        return None if done.returncode else parse_outputs(self._driver.module, done.stdout)


def outside(dtype):
    limits = np.iinfo(dtype)
    wrapping = [2**32, -(2**32), 2**61, 2**62] if limits.bits == 64 else []
    return [N, -N - 1, limits.min, limits.min + 1, limits.max, *wrapping]


def with_index(feeds, name, index):
    indices = feeds[name].copy()
    indices.flat[0] = index
    return {**feeds, name: indices}


@each_target
@pytest.mark.parametrize("case", CHECKED)
def test_an_index_out_of_range_is_an_error(tmp_path, case, target):
    op, *operands, attributes = CHECKED[case]
    net = Net(24)
    net.node(op, *map(net.input, operands), **attributes)
    (name,) = (name for name, x in net.feeds.items() if x.dtype.kind == "i")
    program = Program(tmp_path, net.model(), target)
    last = with_index(net.feeds, name, N - 1)
    assert_same(program.outputs(last), mlfc.load(mlfc.build(net.model())).run(last))
    for index in outside(net.feeds[name].dtype):
        assert program.outputs(with_index(net.feeds, name, index)) is None, index


@each_target
def test_an_index_that_the_model_computes_is_checked_before_a_fused_read(tmp_path, target):
    net = Net()
    at = net.Cast(net.Mul(net.input(np.float32([1, -2]), "at"), np.float32(2)), to=7)
    net.MatMul(net.Relu(net.Gather(X, at)), normal(N, 20))
    program = Program(tmp_path, net.model(), target)
    assert_same(program.outputs(net.feeds), reference(net.model(), net.feeds))
    for value in (N / 2, -N, 1e30, np.inf, -np.inf):
        assert program.outputs(with_index(net.feeds, "at", value)) is None, value


@each_target
@pytest.mark.parametrize("op", ["Gather", "ScatterElements"])
def test_no_index_is_inside_an_empty_tensor(tmp_path, op, target):
    net = Net()
    found = net.Compress(net.input(X[0]), net.input(np.zeros(N, bool)))
    net.ReduceSum(net.node(op, found, net.input(i64(0)), *[normal(1)] * (op != "Gather")))
    assert Program(tmp_path, net.model(), target).outputs(net.feeds) is None


@each_target
def test_one_hot_of_an_index_out_of_range_is_cold(tmp_path, target):
    net = Net()
    net.OneHot(net.input(i64(-1, *outside(np.int64))), np.int64(N), np.float32([0, 1]))
    (y,) = Program(tmp_path, net.model(), target).outputs(net.feeds).values()
    assert np.argwhere(y).tolist() == [[0, N - 1]]


@each_target
def test_coordinates_may_be_anything(tmp_path, target):
    values = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 2**31, -(2**31), 2**63, 0])
    net = Net()
    images = net.input(IMAGES)
    points = net.input(np.random.default_rng(0).choice(values, (N, 4, 4, 2)))
    results = [
        net.GridSample(images, points, mode=mode, padding_mode=padding)
        for mode, padding in [("bilinear", "zeros"), ("bicubic", "reflection")]
    ]
    boxes = net.Reshape(points, i64(40, 4))
    results += [net.RoiAlign(images, boxes, i64(*[1] * 40), sampling_ratio=n) for n in (0, 2)]
    assert Program(tmp_path, net.model(*results), target).outputs(net.feeds) is not None


@each_target
def test_any_integer_may_divide_any_other(tmp_path, target):
    net, expected = Net(), {}
    for dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32, np.uint64):
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        values = [low, high, 0, 7, -1 if low else 1]
        top, bottom = (x.ravel() for x in np.meshgrid(*[np.array(values, dtype)] * 2))
        a = net.input(top)
        fixed = [(np.array(n, dtype), np.full_like(top, n)) for n in (0, values[-1])]
        for b, divisors in [(net.input(bottom), bottom), *fixed]:
            # NumPy too gives 0 for a division by zero, and wraps.
            with np.errstate(all="ignore"):
                rest = np.fmod(top, divisors)
                expected[net.Div(a, b)] = (top - rest) // divisors
                expected[net.Mod(a, b)] = top % divisors
                expected[net.Mod(a, b, fmod=1)] = rest
    assert_same(Program(tmp_path, net.model(*expected), target).outputs(net.feeds), expected)
