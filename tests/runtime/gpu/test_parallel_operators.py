"""Sorts, scans, scatters and recurrences use a GPU's threads, and give the CPU's results."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlfc
from mlfc.target import parse_target
from mlfc.tir.lowering.lower import lower
from mlfc.tir.procedure import Procedure
from mlfc.tuning.sketches.default import default_schedule
from mlfc.tuning.sketches.sketch import SketchInput
from tests.external import tool
from tests.frontend.onnx import test_loops as loops
from tests.gpu_kernels import require_opencl, run_schedules
from tests.models import Net, assert_same, i64, kernels_of, normal, reference, run


def integers(high, *shape, low=0):
    return np.random.default_rng([high, *shape]).integers(low, high, shape)


def tied(*shape):
    return np.round(normal(*shape) * 8)


def top_k(x, k, **attributes):
    return lambda n: n.TopK(n.input(x), i64(k), outputs=2, **attributes)


def boxes(*shape):
    centres, sides = normal(*shape, 2) * 3, np.abs(normal(*shape, 2, seed=1)) + 0.5
    return np.concatenate([centres - sides, centres + sides], -1)


def suppression(batch, classes, count, limit, *thresholds):
    return lambda n: n.NonMaxSuppression(
        n.input(boxes(batch, count)),
        n.input(tied(batch, classes, count)),
        i64(limit),
        *map(np.float32, thresholds),
    )


def cum_sum(x, axis, **attributes):
    return lambda n: n.CumSum(n.input(x), np.int64(axis), **attributes)


def scatter(op, shape, indices, updates, **attributes):
    operands = normal(*shape), indices, normal(*updates, seed=1)
    return lambda n: n.node(op, *map(n.input, operands), **attributes)


def recurrent(op, gates, size, lengths=None, **attributes):
    ways = 1 + (attributes.get("direction") == "bidirectional")
    weights = (normal(ways, gates * size, depth) / depth for depth in (5, size))
    operands = *weights, normal(ways, 2 * gates * size)
    return lambda n: n.node(
        op,
        n.input(normal(4, 3, 5)),
        *operands,
        lengths and n.input(np.int32(lengths)),
        hidden_size=size,
        outputs=2,
        **attributes,
    )


CASES = {
    "top_of_short_rows": top_k(tied(37, 7), 3),
    "top_of_one": top_k(tied(50, 1), 1),
    "top_in_a_tile": top_k(tied(3, 301), 17, largest=0),
    "top_of_tiles": top_k(tied(2, 2111), 300),
    "sorted_columns": top_k(integers(50, 1301, 2), 1301, axis=0),
    "top_in_two_merges": top_k(tied(13 * 1024 + 1), 2),
    "suppression": suppression(2, 3, 150, 20, 0.4, -2),
    "suppression_of_all": suppression(1, 1, 1100, 2**40, 0.6),
    "suppression_of_few": suppression(1, 2, 5, 3, 0.1, 100),
    "sum_of_short_rows": cum_sum(normal(41, 5), 1, exclusive=1),
    "sum_in_a_tile": cum_sum(normal(2, 100, 3), 1, reverse=1),
    "sum_of_tiles": cum_sum(integers(100, 2, 4611), 1, exclusive=1, reverse=1),
    "non_zero": lambda n: n.NonZero(n.input(integers(2, 3, 29, 31) > 0)),
    "compress": lambda n: n.Compress(n.input(normal(70, 3)), n.input(normal(67) > 0), axis=0),
    "scatter_of_rows": scatter("ScatterND", (23, 7), integers(23, 9, 5, 1, low=-23), (9, 5, 7)),
    "scatter_of_sums": scatter("ScatterND", (9, 11), integers(9, 1100, 2), [1100], reduction="add"),
    "scatter_of_elements": scatter("ScatterElements", (9, 8), integers(9, 6, 7), (6, 7)),
    "lstm": recurrent("LSTM", 4, 67, direction="bidirectional"),
    "gru": recurrent("GRU", 3, 19, [4, 0, 2], direction="reverse"),
    "rnn": recurrent("RNN", 1, 33),
}
LARGE = "top_in_two_merges", "suppression_of_all"
SMALL = "opencl -max_num_threads=24 -max_shared_memory_per_block=600"
SPILLING = "top_in_a_tile", "suppression", "sum_of_tiles", "lstm"


def net_of(build):
    net = Net(18)
    build(net)
    return net


@pytest.mark.parametrize("name", CASES)
def test_results_are_onnxruntimes(target, name):
    net_of(CASES[name]).check(target=target, tolerance=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_no_procedure_has_one_thread(name):
    machine = parse_target("cuda").machine
    kernels = [x.kernel for x in kernels_of(net_of(CASES[name]).model(), "cuda").calls]
    procedures = [x for x in kernels if isinstance(x.stages[0], Procedure) and x.inputs[0].size > 2]
    assert procedures
    for kernel in procedures:
        assert lower(default_schedule(SketchInput(kernel, machine, 1)), "f").launch.block > 1


@pytest.mark.requires_gpu("opencl")
@pytest.mark.parametrize("name", SPILLING)
def test_buffers_beyond_shared_memory_go_in_scratch(name):
    net_of(CASES[name]).check(target=SMALL, tolerance=1e-5)


def odd(*shape):
    values = np.float32([np.nan, -np.inf, np.inf, 0.0, -0.0, 1, -1])
    return values[integers(len(values), *shape)]


def odd_suppression(*thresholds):
    corners = np.where(normal(1, 90, 4) > 1.5, odd(1, 90, 4), boxes(1, 90))
    return lambda n: n.NonMaxSuppression(
        n.input(corners), n.input(odd(1, 2, 90)), n.input(i64(70)), *map(np.float32, thresholds)
    )


ODD = {
    "largest": top_k(odd(1100), 700),
    "smallest": top_k(odd(2, 50).astype(np.float16), 50, largest=0),
    "suppression": odd_suppression(0.3),
    "suppression_above_a_floor": odd_suppression(0.3, -np.inf),
    "product": lambda n: n.CumProd(n.input(np.float32([0] + [1e30] * 99)), np.int64(0)),
}


@pytest.mark.parametrize("name", ODD)
def test_nans_and_infinities(target, name):
    """The CPU is the oracle, since onnxruntime leaves the order of NaNs open."""
    net = Net(26)
    ODD[name](net)
    actual = run(net.model(), net.feeds, target=target)
    for output, wanted in run(net.model(), net.feeds).items():
        np.testing.assert_array_equal(actual[output], wanted, strict=True)
        assert (np.signbit(actual[output]) == np.signbit(wanted))[wanted == 0].all()


def varying(n, count):
    """Every operator, on `count` elements."""
    scores = n.input(tied(1, 2, count), declared=[1, 2, "n"])
    corners = n.input(boxes(1, count), declared=[1, "n", 4])
    places = n.input(integers(7, 1, 2, count), declared=[1, 2, "n"])
    return [
        *n.TopK(scores, n.input(i64(min(count, 40))), outputs=2),
        n.NonMaxSuppression(corners, scores, i64(9), np.float32(0.5)),
        n.CumSum(scores, np.int64(2), reverse=1),
        n.NonZero(scores),
        n.ScatterElements(n.input(tied(1, 2, 7)), places, scores, axis=2, reduction="add"),
    ]


@pytest.mark.slow
def test_sizes_that_vary(target):
    nets = {count: Net(18) for count in (2400, 1, 1025, 77)}
    names = [varying(net, count) for count, net in nets.items()]
    model = nets[1].model(*names[0])
    loaded = mlfc.load(mlfc.build(model, target=target, dims={"n": range(1, 2401)}))
    for net in nets.values():
        assert_same(loaded.run(net.feeds), reference(model, net.feeds))


INSIDE_A_LOOP = loops.loop(
    "y",
    "n, yes, h0",
    "float[] h",
    "last",
    f"""{loops.CELL} top, places = TopK(next, v4) sums = CumSum(next, i1)
    last = ScatterElements <axis = 1> (sums, places, top)""",
)
LOOPS = {x: loops.CASES[x] for x in ("cell", "append what it has seen", "prepend", "nested")}
LOOPS["operators in a loop"] = INSIDE_A_LOOP


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_a_block_shares_the_body_of_a_loop(target, name):
    loops.check(loops.parsed(LOOPS[name]), (1, 7), dims=loops.DIMS, target=target)


def test_a_branch_that_is_not_taken(target):
    wide = "wide = MatMul(x, w) e, places = TopK(wide, v3) t = CumSum(e, i0)"
    body = f"""one = Equal(n, i1) y = If(one) <then_branch = a () => (k) {{ k = Neg(x) }},
        else_branch = b () => (t) {{ {wide} }}>"""
    loops.check(loops.parsed(body), (1, 50), dims=loops.DIMS, target=target)


def model_of(name):
    if name in LOOPS:
        return loops.parsed(LOOPS[name], length=34), {"x": normal(34, 3)}
    net = net_of(CASES[name])
    return net.model(), net.feeds


def run_kernels(name, target, *, on_noise):
    """Each kernel in turn, with every buffer in an allocation of its own."""
    (model, feeds), random = model_of(name), np.random.default_rng(0)
    graph, machine = kernels_of(model, target), parse_target(target).machine
    values = {**graph.constants, **{port.buffer: feeds[port.name] for port in graph.inputs}}
    for call in (call for call in graph.calls if call.results):
        pairs = zip(call.kernel.inputs, call.args, strict=True)
        arrays = {x: np.reshape(values[arg], x.shape) for x, arg in pairs}
        for x in arrays if on_noise else ():
            arrays[x] = random.integers(-5000, 5000, x.shape).astype(x.dtype.numpy)
        schedule = default_schedule(SketchInput(call.kernel, machine, 1))
        values.update(zip(call.results, run_schedules([schedule], arrays, target)[0], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "on_noise"), [("opencl", False), ("opencl", True), (SMALL, False)]
)
@pytest.mark.sampled(1)
def test_oclgrind_finds_no_race_and_no_bad_access(tmp_path, target, on_noise):
    """After a failed check a kernel may be given anything. It must still keep to its buffers."""
    require_opencl()
    names = SPILLING if target == SMALL else [x for x in CASES if x not in LARGE]
    names = [*names, *([] if on_noise else ["cell", "operators in a loop"])]
    checks = [] if on_noise else ["--data-races", "--uniform-writes"]
    script = (
        "from tests.runtime.gpu.test_parallel_operators import run_kernels\n"
        f"for name in {names}: run_kernels(name, {target!r}, on_noise={on_noise})"
    )
    command = [tool("oclgrind"), *checks, "--log", tmp_path / "log", sys.executable, "-c", script]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    assert (tmp_path / "log").read_text() == ""
