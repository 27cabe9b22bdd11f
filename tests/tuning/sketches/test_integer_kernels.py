"""Integer contractions give the same bits on every dot-product instruction, at every tile."""

import random

import numpy as np
import pytest

import mlfc
from mlfc.boards import run_on_board
from mlfc.target import missing_features, parse_target
from tests.c_programs import driver
from tests.external import tool
from tests.models import TARGETS, Net, reference, run
from tests.sampling import seeds

BOARDS = {"cortex-m4": "c -mcpu=cortex-m4", "cortex-m55": "c -mcpu=cortex-m55"}
CPUS = {
    "cortex-a53": "@dot2.4",
    "cortex-a76": "aarch64.neon.sdot",
    "skylake-avx512": "pmaddubs.w.512",
    "cascadelake": "vpdpbusd.512",
    "alderlake": "vpdpbusd.256",
}
"""Those whose dot products the host may lack, each with what its LLVM text calls."""


def random_layer(seed):
    """A convolution whose scales are powers of two, so that onnxruntime's floats are exact."""
    choose, rng = random.Random(seed), np.random.default_rng(seed)
    rank, kind = choose.choice([1, 2]), choose.choice([np.int8, np.int8, np.uint8])
    channels = choose.choice([1, 3, 4, 6, 8, 16, 19, 32])
    group = choose.choice([1, 1, 1, channels, 2 - channels % 2])
    filters = group * (1 if group == channels > 1 else choose.choice([1, 2, 5, 8, 17]))
    size = [choose.choice([1, 2, 3]) for _ in range(rank)]
    image = [choose.randint(5, 9) for _ in range(rank)]
    limits, net = np.iinfo(kind), Net()

    def integers(*shape):
        return rng.integers(limits.min, limits.max, shape, kind, endpoint=True)

    x = net.input(integers(choose.choice([1, 2]), *image, channels))
    x = net.Transpose(x, perm=[0, rank + 1, *range(1, rank + 1)])
    low, high = (-64, 65) if seed % 2 else (-128, 128)
    weights = rng.integers(low, high, (filters, channels // group, *size), np.int8)
    bias = rng.integers(-5000, 5000, filters, np.int32)
    y = net.Conv(
        net.DequantizeLinear(x, np.float32(0.5), integers()),
        # Less a zero point, the weights take 16 bits.
        net.DequantizeLinear(weights, np.float32(0.25), np.int8(-77 * (seed % 3 == 2))),
        net.DequantizeLinear(bias, np.float32(0.125)),
        group=group,
        pads=[choose.randrange(extent) for extent in size * 2],
        strides=[choose.choice([1, 2]) for _ in size],
        dilations=[choose.choice([1, 2]) for _ in size],
    )
    net.QuantizeLinear(y, np.float32(64), integers())
    return net.model(), net.feeds


@pytest.mark.parametrize("seed", seeds(12, 300))
def test_on_the_host(any_candidate, seed):
    tool("cc")
    model, feeds = random_layer(seed)
    expected = reference(model, feeds)
    for target in [TARGETS[seed % len(TARGETS)], "c", "c -mcpu=cortex-m0plus", *BOARDS.values()]:
        np.testing.assert_equal(run(model, feeds, target=target, threads=2), expected, target)


@pytest.mark.parametrize("seed", seeds(4, 300))
def test_riscv_vectors_on_the_host(any_candidate, seed):
    tool("cc")
    model, feeds = random_layer(2000 + seed)
    target = f"c -march={['rv32imafc_zve32x', 'rv64gcv'][seed % 2]}"
    np.testing.assert_equal(run(model, feeds, target=target), reference(model, feeds))


def run_on_cpu(folder, model, feeds, cpu):
    """The outputs and the LLVM text. QEMU stands in for a CPU that this machine cannot."""
    texts = []
    options = {"dump": lambda kind, _, text: kind == "ll" and texts.append(text())}
    if cpu.startswith("cortex"):
        options |= {"target": f"llvm -mtriple=aarch64-linux-gnu -mcpu={cpu}", "threads": 1}
        compiler = "aarch64-linux-gnu-gcc"
        program = driver(folder, model, "static", "-static", compiler=compiler, **options)
        return program.run(feeds, tool("qemu-aarch64"), "-cpu", cpu), "".join(texts)
    target = f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}"
    if missing := missing_features(parse_target(target).features):
        pytest.skip(f"{cpu} is not tested: this CPU lacks {missing[0]}, and so does QEMU")
    return run(model, feeds, target=target, **options), "".join(texts)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("seed", seeds(4, 100))
def test_on_other_cpus(any_candidate, tmp_path, seed, cpu):
    model, feeds = random_layer(2000 + seed)
    np.testing.assert_equal(run_on_cpu(tmp_path, model, feeds, cpu)[0], reference(model, feeds))


@pytest.mark.parametrize("cpu", CPUS)
def test_each_cpu_runs_its_instruction(tmp_path, cpu):
    rng, net = np.random.default_rng(0), Net()
    x = rng.integers(-128, 128, (5, 70), np.int8)
    weights = rng.integers(-64, 65, (70, 37), np.int8)
    x[0], x[1], weights[:, 0], weights[:, 1] = -128, 127, -64, 64
    y = net.MatMulInteger(net.input(x), weights)
    outputs, text = run_on_cpu(tmp_path, net.model(), net.feeds, cpu)
    np.testing.assert_array_equal(outputs[y], x.astype(np.int32) @ weights, strict=True)
    assert CPUS[cpu] in text


@pytest.mark.skipif("llvm -mcpu=haswell" not in TARGETS, reason="needs a CPU with AVX2")
@pytest.mark.parametrize("weight", [-65, -64, 64, 65])
def test_the_saturating_product_is_used_only_where_it_is_exact(weight):
    net, texts = Net(), []
    net.MatMulInteger(
        net.input(np.full((5, 32), 255, np.uint8)), np.full((32, 16), weight, np.int8)
    )
    options = {"dump": lambda kind, _, text: kind == "ll" and texts.append(text())}
    (result,) = run(net.model(), net.feeds, target="llvm -mcpu=haswell", **options).values()
    np.testing.assert_array_equal(result, np.full((5, 16), 255 * 32 * weight))
    assert ("pmaddubsw" in "".join(texts)) == (abs(weight) == 64)


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("seed", seeds(6, 100))
def test_on_the_real_instructions(any_candidate, seed, board):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    model, feeds = random_layer(1000 + seed)
    module = mlfc.build(model, target=BOARDS[board]).module
    np.testing.assert_equal(run_on_board(module, board, feeds).outputs, reference(model, feeds))


@pytest.mark.parametrize(
    ("board", "data", "zero_point", "instruction"),
    [
        ("cortex-m4", np.int8, 128, "arm_smlad"),
        ("cortex-m4", np.uint8, 100, "arm_smlad"),
        ("cortex-m4", np.int16, 128, "arm_smlad"),
        ("cortex-m55", np.uint8, 128, "vmladava_int32"),
        ("cortex-m55", np.uint8, 100, "arm_smlad"),
    ],
)
def test_each_type_of_operand_has_an_instruction(board, data, zero_point, instruction):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    rng, net = np.random.default_rng(0), Net(opset=21)
    x = net.input(rng.integers(-128, 128, (5, 32)).astype(data))
    y = net.MatMul(
        net.DequantizeLinear(x, np.float32(0.5), data(3)),
        net.DequantizeLinear(
            rng.integers(0, 256, (32, 7), np.uint8), np.float32(0.25), np.uint8(zero_point)
        ),
    )
    net.QuantizeLinear(y, np.float32(256), np.int8(0))
    module = mlfc.build(net.model(), target=BOARDS[board]).module
    assert instruction.encode() in bytes(module.files["codegen/host/src/default_lib1.c"])
    outputs = run_on_board(module, board, net.feeds).outputs
    np.testing.assert_equal(outputs, reference(net.model(), net.feeds))


@pytest.mark.parametrize("channels", [3, 9, 14, 19])
def test_helium_takes_the_whole_vectors_of_any_count_of_channels(channels):
    tool("arm-none-eabi-gcc"), tool("qemu-system-arm")
    rng, net = np.random.default_rng(0), Net()
    x = net.input(rng.integers(-128, 128, (1, 7, channels), np.int8))
    x = net.DequantizeLinear(net.Transpose(x, perm=[0, 2, 1]), np.float32(0.5), np.int8(3))
    weights = rng.integers(-128, 128, (channels, 1, 3), np.int8)
    # No sum lies near a half of this scale, so onnxruntime's floats round as integers do.
    y = net.Conv(x, net.DequantizeLinear(weights, np.float32(0.25)), group=channels, pads=[1, 1])
    net.Transpose(net.QuantizeLinear(y, np.float32(255 / 8), np.int8(0)), perm=[0, 2, 1])
    module = mlfc.build(net.model(), target=BOARDS["cortex-m55"]).module
    source = bytes(module.files["codegen/host/src/default_lib1.c"])
    assert (b"mul_words_" in source) == (channels >= 4)
    outputs = run_on_board(module, "cortex-m55", net.feeds).outputs
    np.testing.assert_equal(outputs, reference(net.model(), net.feeds))


@pytest.mark.parametrize("cpu", ["haswell", "icelake-server"])
def test_a_window_is_packed_by_whole_vectors(cpu):
    net, texts = Net(), []
    image = net.Transpose(net.input(np.zeros((1, 6, 6, 64), np.uint8)), perm=[0, 3, 1, 2])
    weights = np.random.default_rng(0).integers(-64, 65, (32, 64, 3, 3), np.int8)
    net.Transpose(net.ConvInteger(image, weights, pads=[1] * 4), perm=[0, 2, 3, 1])

    def dump(kind, _, text):
        texts.extend([text()] * (kind == "ll"))

    mlfc.build(net.model(), target=f"llvm -mcpu={cpu}", threads=1, dump=dump)
    assert texts and not any("llvm.masked" in text for text in texts)
