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
def test_any_integer_but_zero_may_divide_any_other(tmp_path, target):
    net, expected = Net(), {}
    for dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint32, np.uint64):
        low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        values = [low, high, 0, 7, -1 if low else 1]
        values = np.array(values, dtype)
        top, bottom = (x.ravel() for x in np.meshgrid(values, values[values != 0]))
        a = net.input(top)
        for b, divisors in [(net.input(bottom), bottom), (values[-1], values[-1])]:
            # NumPy too wraps the least integer over -1.
            with np.errstate(all="ignore"):
                rest = np.fmod(top, divisors)
                expected[net.Div(a, b)] = (top - rest) // divisors
                expected[net.Mod(a, b)] = top % divisors
                expected[net.Mod(a, b, fmod=1)] = rest
    assert_same(Program(tmp_path, net.model(*expected), target).outputs(net.feeds), expected)


@each_target
@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
@pytest.mark.parametrize(("op", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_an_integer_divisor_of_zero_is_an_error(target, dtype, op, attributes):
    net = Net()
    a, b = net.input(np.arange(12, dtype=dtype).reshape(4, 3)), net.input(dtype([1, 2, 3]), "b")
    net.node(op, a, b, name="ratio", **attributes)
    model = mlfc.load(mlfc.build(net.model(), target=target))
    with pytest.raises(mlfc.InputError, match=f"divided by zero, in the {op} node 'ratio'"):
        model.run({**net.feeds, "b": dtype([1, 2, 0])})
    assert_same(model.run(net.feeds), reference(net.model(), net.feeds))


def test_a_constant_divisor_of_zero_is_refused():
    net = Net()
    net.Div(net.input(i64(4, 5)), i64(2, 0))
    with pytest.raises(mlfc.ModelError, match="divided by zero"):
        mlfc.build(net.model())


def test_a_division_that_is_not_made_cannot_fail():
    net = Net()
    kept = net.input(np.array([False, True, False]), "kept")
    a, b = (net.Compress(net.input(x), kept) for x in (i64(7, 8, 9), i64(0, 2, 0)))
    results = net.Div(a, b), net.Mod(a, net.input(np.int64(3), "modulus"))
    model = mlfc.load(mlfc.build(net.model(*results)))
    assert [x.tolist() for x in model.run(net.feeds).values()] == [[4], [2]]
    nothing = {**net.feeds, "kept": np.zeros(3, bool), "modulus": np.int64(0)}
    assert [x.size for x in model.run(nothing).values()] == [0, 0]


@pytest.mark.parametrize(("sizes", "checks"), [(range(1, 9), 0), (range(9), 1)])
def test_a_size_is_checked_as_a_divisor_only_if_it_may_be_zero(sizes, checks):
    net = Net()
    net.Div(net.input(i64(12, 13)), net.Shape(net.input(normal(4), declared=["n"])))
    faults = mlfc.build(net.model(), dims={"n": sizes}).module.faults
    assert sum("divided by zero" in x for x in faults.values()) == checks


def test_an_integer_zero_has_no_negative_power():
    net = Net()
    y = net.Pow(net.input(i64(0, 2, 1)), net.input(i64(0, 3, -1), "n"))
    model = mlfc.load(mlfc.build(net.model()))
    assert model.run(net.feeds)[y].tolist() == [1, 8, 1]
    with pytest.raises(mlfc.InputError, match="divided by zero"):
        model.run({**net.feeds, "n": i64(-1, 3, 1)})
