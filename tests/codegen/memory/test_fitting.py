"""Overlaps, views, ordering and streaming save memory, and change no bit of any result."""

import ctypes
import functools
import random
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import typer
from onnxruntime.quantization import quantize_static

import mlfc
from mlfc.cli.sizes import parse_size
from mlfc.codegen.memory import fitting, plan_memory
from mlfc.mlf.names import pool_taking_symbol
from mlfc.runtime.code import load_code
from tests.backends import fenced
from tests.models import Net, assert_same, i64, normal, reference, run
from tests.random_models import random_model
from tests.relay_ir.quantization.test_networks import conv, through_files
from tests.sampling import seeds

M4 = "c -mcpu=cortex-m4"


def plainly(program, options):
    return program


def build(model, fit=fitting.arrange_memory, *, threads=1, io_in_workspace=True, **options):
    """The module, its program and its plan."""
    built = SimpleNamespace(threads=threads)

    def spy(program, settled):
        built.program = fit(program, settled)
        built.pool = plan_memory(built.program, settled)
        return built.program

    with mock.patch.object(fitting, "arrange_memory", spy):
        library = mlfc.build(model, threads=threads, io_in_workspace=io_in_workspace, **options)
    built.module = library.module
    assert built.module.workspace_bytes == built.pool.size
    return built


def run_in_place(built, feeds):
    """As firmware does: with the ports where they were planned, in a workspace full of garbage."""
    module, program, offsets = built.module, built.program, built.pool.offsets
    symbol = pool_taking_symbol(module)
    code = load_code(module, [symbol], built.threads)
    size = -(-module.workspace_bytes // module.alignment) * module.alignment
    results = []
    for at_end in (False, True):
        garbage = np.random.default_rng(int(at_end)).integers(0, 256, size, np.uint8)
        pool = fenced(garbage, at_end=at_end)
        ports = []
        for info, port in zip(
            (*module.inputs, *module.outputs), (*program.inputs, *program.outputs), strict=True
        ):
            memory = pool[offsets[port.buffer] :] if port.buffer in offsets else None
            memory = np.full(info.nbytes, 113, np.uint8) if memory is None else memory
            ports.append(memory[: info.nbytes].view(info.dtype).reshape(info.shape))
        inputs = list(zip(program.inputs, ports, strict=False))
        for port, array in inputs:
            array[...] = feeds[port.name]
        code.prepare()
        main = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * (len(ports) + 1))
        assert main(code[symbol])(*(x.ctypes.data for x in (*ports, pool))) == 0
        for port, array in inputs:
            assert port.buffer in offsets or array.tobytes() == feeds[port.name].tobytes()
        outputs = zip(module.outputs, ports[len(inputs) :], strict=True)
        results.append({info.name: array.copy() for info, array in outputs})
    assert_same(*results, tolerance=0)
    return results[0]


def least_ram(model, **options):
    with pytest.raises(mlfc.OptionError, match="does not fit") as refusal:
        build(model, max_ram=1, **options)
    return int(re.search(r"least reached is ([\d,]+\d|\d)", str(refusal.value))[1].replace(",", ""))


def ram(built):
    ports = (*built.program.inputs, *built.program.outputs)
    outside = (port.buffer for port in ports if port.buffer not in built.pool.offsets)
    return built.pool.size + sum(buffer.nbytes for buffer in outside)


def compare(model, feeds, **options):
    """The bytes of a plain plan, of the default, and of the least. All give the same results."""
    builds = [build(model, plainly, **options), build(model, **options)]
    least = least_ram(model, **options) if ram(builds[1]) > 1 else ram(builds[1])
    if least < ram(builds[1]):
        builds.append(build(model, max_ram=least, **options))
    expected, *others = (run_in_place(built, feeds) for built in builds)
    for actual in others:
        assert_same(actual, expected, tolerance=0)
    assert ram(builds[-1]) == least
    return ram(builds[0]), ram(builds[1]), least


def quantized(net):
    reader = SimpleNamespace(get_next=functools.partial(next, iter([net.feeds]), None))
    return through_files(quantize_static, net.model(), reader, per_channel=True)


def random_network(seed):
    """Windows of all kinds in one or two dimensions, with branches, wider inside than outside."""
    pick, net = random.Random(seed), Net()
    sizes = [pick.randint(90, 200)] if seed % 3 == 2 else [pick.randint(20, 33), pick.randint(5, 9)]
    rank, channels = len(sizes), pick.randint(1, 3)

    def window(x, inputs, outputs, *, stride=1, group=1):
        taps, dilation = pick.choice([1, 2, 3, 3, 5]), pick.choice([1, 1, 2])
        before = pick.randint(0, (taps - 1) * dilation)
        pads = [before] * rank + [(taps - 1) * dilation - before] * rank
        attributes = {"strides": [stride] * rank, "dilations": [dilation] * rank, "group": group}
        return conv(net, x, outputs, inputs // group, *[taps] * rank, pads=pads, **attributes)

    x = net.input(normal(1, channels, *sizes))
    for kind in ["wide", *pick.choices(["wide", "depthwise", "residual", "pool", "fork"], k=3)]:
        width = pick.choice([5, 8, 12, 16])
        if kind == "wide":
            x, channels = net.Relu(window(x, channels, width)), width
        elif kind == "depthwise":
            x = window(x, channels, channels, group=channels, stride=pick.choice([1, 2]))
        elif kind == "residual":
            x = net.Add(x, window(net.Relu(window(x, channels, width)), width, channels))
        elif kind == "pool":
            pool = pick.choice(["MaxPool", "AveragePool"])
            x = net.node(pool, x, kernel_shape=[3] * rank, pads=[1] * 2 * rank)
        else:
            x = net.Concat(window(x, channels, width), window(x, channels, 4), axis=1)
            channels = width + 4
    window(x, channels, 2, stride=2)
    return net


@pytest.mark.parametrize("seed", seeds(9, 600))
def test_random_models(seed):
    options = [{"target": "llvm", "threads": 2}, {"target": "llvm"}, {"target": "c"}][seed % 3]
    compare(*random_model(seed), io_in_workspace=seed % 4 != 3, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, 100))
def test_random_float_networks(seed):
    net = random_network(seed)
    options = {"target": "llvm", "threads": 2} if seed % 4 == 1 else {"target": M4}
    compare(net.model(), net.feeds, io_in_workspace=seed % 2 == 0, **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(2, 100))
def test_random_quantised_networks(seed):
    net = random_network(seed)
    target = [M4, "c -mcpu=cortex-m55", "c", "llvm"][seed % 4]
    compare(quantized(net), net.feeds, target=target, io_in_workspace=seed % 5 != 3)


@pytest.mark.parametrize("sizes", [(48, 6), (400,)])
@pytest.mark.sampled(1)
def test_a_residual_block_streams(sizes):
    net, rank = Net(), len(sizes)
    same = {"pads": [2] * 2 * rank, "dilations": [2] * rank}
    x = net.Relu(conv(net, net.input(normal(1, 1, *sizes)), 8, 1, *[3] * rank, **same))
    y = net.Relu(conv(net, x, 8, 8, *[3] * rank, **same))
    x = net.Add(x, conv(net, y, 8, 8, *[3] * rank, **same))
    conv(net, x, 1, 8, *[3] * rank, strides=[2] * rank)
    tensor = 8 * np.prod(sizes) * 4
    plain, overlapped, streamed = compare(net.model(), net.feeds, target=M4)
    assert plain >= 3 * tensor > overlapped >= 2 * tensor
    assert streamed < tensor


def test_a_chain_needs_two_buffers_however_long():
    net = Net()
    x = net.input(normal(16, 64))
    for seed in range(8):
        x = net.MatMul(x, normal(64, 64, seed=seed))
    assert mlfc.build(net.model(), threads=1).module.workspace_bytes == 2 * 16 * 64 * 4


@pytest.mark.parametrize("threads", [1, 2])
def test_an_epilogue_works_in_place_on_any_number_of_threads(threads):
    net = Net()
    x = net.MatMul(net.input(normal(256, 64)), normal(64, 64))
    net.MatMul(net.Add(x, net.MatMul(net.MatMul(x, normal(64, 8)), normal(8, 64))), normal(64, 2))
    built = build(net.model(), threads=threads, io_in_workspace=False)
    assert built.pool.size == 256 * (64 + 8) * 4
    assert_same(run_in_place(built, net.feeds), reference(net.model(), net.feeds))


def test_nothing_overlaps_what_is_read_in_an_order_that_data_chooses():
    net = Net()
    order = net.input(np.random.default_rng(0).permutation(64))
    net.Gather(net.MatMul(net.input(normal(64, 2)), normal(2, 32)), order)
    plain, overlapped, streamed = compare(net.model(), net.feeds, target="c")
    assert plain >= overlapped >= streamed >= 2 * 64 * 32 * 4


@pytest.mark.parametrize("target", ["llvm", "c"])
@pytest.mark.parametrize(("rows", "columns", "views"), [(1, 16, 2), (5, 16, 2), (5, 3, 0)])
def test_a_concatenation_of_aligned_rows_is_no_call(target, rows, columns, views):
    net = Net()
    parts = [net.MatMul(net.input(normal(n, 4)), normal(4, columns)) for n in (rows, 7)]
    net.MatMul(net.Concat(*parts, axis=0), normal(columns, 3, seed=1))
    built = build(net.model(), target=target)
    assert (len(built.program.views), len(built.program.calls)) == (views, 3 if views else 4)
    assert_same(run_in_place(built, net.feeds), reference(net.model(), net.feeds))


def test_a_part_that_is_concatenated_twice_is_copied():
    net = Net()
    x, y = (net.MatMul(net.input(normal(n, 4)), normal(4, 16)) for n in (2, 3))
    joins = net.Concat(x, y, axis=0), net.Concat(y, x, axis=0), net.Concat(x, x, axis=0)
    model = net.model(*(net.MatMul(join, normal(16, 3)) for join in joins))
    assert_same(run_in_place(build(model), net.feeds), reference(model, net.feeds))


def test_a_branch_is_finished_before_the_next_is_begun():
    net = Net()
    x = net.input(normal(16, 4))
    wide = [net.MatMul(x, normal(4, 256, seed=seed)) for seed in range(4)]
    model = net.model(*(net.MatMul(y, normal(256, 2)) for y in wide))
    built = build(model, io_in_workspace=False)
    assert built.pool.size == 16 * 256 * 4
    assert_same(run_in_place(built, net.feeds), reference(model, net.feeds))


def test_a_check_stays_ahead_of_what_it_guards():
    net = Net()
    wide = net.MatMul(net.input(normal(64, 2)), normal(2, 64))
    net.Gather(wide, net.input(i64(3, 1 << 40)))
    with pytest.raises(mlfc.InputError):
        run(net.model(), net.feeds, target="c", io_in_workspace=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "max_ram", "most"),
    [
        ("kws", None, 10_500),
        ("vww", None, 39_500),
        ("ad", None, 2_200),
        ("resnet8", None, 35_500),
        ("resnet8", 23_500, 23_500),
    ],
)
@pytest.mark.sampled(2)
def test_mlperf_tiny(shared, name, max_ram, most):
    model = shared / "tiny" / f"{name}_int8.onnx"
    built = build(model, target=M4, max_ram=max_ram)
    assert built.pool.size <= most
    feeds = {built.module.inputs[0].name: np.load(model.with_suffix(".npz"))["input"][:1]}
    assert_same(run_in_place(built, feeds), run(model, feeds))


def test_a_refusal_gives_the_least_size_and_the_layers_that_set_it():
    net = Net()
    x = net.MatMul(net.input(normal(1, 4)), normal(4, 4), name="small")
    x = net.MatMul(x, normal(4, 1000), name="up")
    net.MatMul(x, normal(1000, 2), name="down")
    with pytest.raises(mlfc.OptionError, match=r"is 4,0\d\d, set by MatMul 'up', MatMul 'down';"):
        mlfc.build(net.model(), target="c", max_ram=1000)


@pytest.mark.parametrize("max_ram", [0, -5, 1.5, "32K", True])
def test_a_limit_is_a_positive_whole_number(max_ram):
    with pytest.raises(mlfc.OptionError, match="positive whole number"):
        mlfc.build(random_model(0)[0], max_ram=max_ram)


def test_the_graph_executor_takes_no_limit():
    with pytest.raises(mlfc.OptionError, match="AOT"):
        mlfc.build(random_model(0)[0], executor="graph", max_ram=1 << 20)


def test_sizes_on_the_command_line():
    sizes = {None: None, "24000": 24_000, "32K": 32_768, "2 kB": 2048, "1.5MiB": 3 << 19}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "K", "-1", "1.5", "32KK", "1e3"):
        with pytest.raises(typer.BadParameter):
            parse_size(text)
