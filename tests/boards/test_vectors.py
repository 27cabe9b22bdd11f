"""Each spelling of an instruction gives the bits of its fallback, and a fallback says so."""

import re
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import mlfc
from mlfc.boards import write_project
from mlfc.boards.board import find_board
from mlfc.target import parse_target
from tests.boards.test_flags import KERNELS, compiler, write_layer
from tests.external import tool
from tests.models import Net, assert_same, check, normal, reference
from tests.narrow_floats import assert_within_rounding, narrowed, narrowed_feeds
from tests.random_models import random_case
from tests.relay_ir.quantization.checks import integers
from tests.sampling import seeds
from tests.test_random_models import INTEGER_KINDS, check_case

f32, i8 = np.float32, np.int8
M4, M55, RVV = map(find_board, ("cortex-m4", "cortex-m55", "rv32v"))
WIDE = replace(
    RVV,
    target="c -march=rv32imafc_zve32x_zvl128b",
    flags=RVV.flags.replace("zve32x", "zve32x_zvl128b"),
)
NOT_GNU = "gcc -O1 -U__GNUC__ -Wno-unknown-pragmas"


@cache
def floats():
    """Sums with tails, borders, compressed weights and each kind of epilogue."""
    net = Net()
    image = normal(1, 6, 5, 5)
    image[0, 0, 0, 0], image[0, 1, 4, 4] = np.nan, -np.inf
    x, row = net.input(image), net.input(normal(1, 40))
    y = net.Relu(net.Conv(x, normal(10, 6, 3, 3), normal(10), pads=[1] * 4))
    depthwise = net.Conv(y, normal(10, 1, 3, 3), group=10, strides=[2, 2])
    wide = net.Conv(
        net.input(normal(1, 32, 3, 3)), net.DequantizeLinear(integers(32, 32, 2, 2), f32(0.1))
    )
    outputs = [
        y,
        net.Clip(depthwise, f32(-1), f32(6)),
        net.Sub(f32(1), net.Mul(wide, f32(0.3))),
        net.Div(net.MatMul(row, normal(40, 8)), f32(3)),
    ]
    return net.model(*outputs), net.feeds


@cache
def halves():
    """The first row of the product is its bias, which has each kind of float16 and of rounding."""
    net, f16 = Net(), np.float16
    rows = normal(3, 32).astype(f16)
    rows[0] = 0
    weights = normal(32, 40).astype(f16)
    weights[0, :4] = 6e-8, -3e-6, 65504, -65504
    bias = np.resize(f16([6e-8, -2e-7, 6.1e-5, 65504, np.inf, -np.inf, np.nan, -0.0, 1.001]), 40)
    sums = net.Add(net.MatMul(net.input(rows), weights), bias)
    image = net.Conv(net.input(normal(1, 16, 3, 3).astype(f16)), normal(16, 16, 2, 2).astype(f16))
    return net.model(net.Mul(sums, f16(1.5)), net.Relu(image)), net.feeds


@cache
def bytes_():
    net = Net()

    def quantized(value, scale, zero):
        steps = net.QuantizeLinear(value, f32(scale), i8(zero))
        return steps, net.DequantizeLinear(steps, f32(scale), i8(zero))

    def weights(*shape):
        return net.DequantizeLinear(integers(*shape), f32(0.002))

    x = net.DequantizeLinear(net.input(integers(1, 16, 4, 3)), f32(0.05), i8(3))
    _, y = quantized(net.Relu(net.Conv(x, weights(22, 16, 3, 3), pads=[1] * 4)), 0.1, -128)
    _, z = quantized(net.Conv(y, weights(22, 1, 3, 3), group=22, pads=[1] * 4), 0.1, 5)
    return net.model(quantized(net.Add(y, z), 0.2, -7)[0]), net.feeds


@cache
def padded():
    """Whole vectors of its taps are the padding's value, which is not zero."""
    net, i16 = Net(21), np.int16
    x = net.DequantizeLinear(net.input(integers(1, 7, 17).astype(i16)), f32(0.05), i16(-4605))
    weights = net.DequantizeLinear(integers(2, 17, 3), f32(0.002))
    y = net.Conv(net.Transpose(x, perm=[0, 2, 1]), weights, dilations=[2], pads=[2, 2])
    return net.model(
        net.Transpose(net.QuantizeLinear(y, f32(0.1), i16(7)), perm=[0, 2, 1])
    ), net.feeds


@cache
def built(case, target):
    """The module, and the outputs of its fallbacks on the host."""
    model, feeds = case()
    library = mlfc.build(model, target=target)
    return library.module, mlfc.load(library).run(feeds)


def run_compiled(case, board, command, folder, vlen=128):
    """Asserts that the board gives the host's bits, with the kernels compiled by `command`."""
    tool(board.toolchain.emulator)
    module, expected = built(case, board.target)
    write_project(module, board.name, folder)
    makefile = folder / "Makefile"
    makefile.write_text(makefile.read_text().replace("vlen=128", f"vlen={vlen}"))
    (folder / "inputs.bin").write_bytes(b"".join(x.tobytes() for x in case()[1].values()))
    (folder / "build/model/src").mkdir(parents=True)
    name, *flags = command.split()
    flags += f"-Wall -Werror -c {KERNELS} -o build/{KERNELS[:-1]}o".split()
    done = subprocess.run([*compiler(name, board), *flags], cwd=folder, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    subprocess.run([tool("make"), "-s", "run"], cwd=folder, input=b"", check=True)
    data = (folder / "outputs.bin").read_bytes()
    for wanted in expected.values():
        actual, data = np.frombuffer(data, wanted.dtype, wanted.size), data[wanted.nbytes :]
        np.testing.assert_array_equal(actual.reshape(wanted.shape), wanted)


@pytest.mark.parametrize("target", [M4.target, M55.target])
def test_floats_agree_with_onnxruntime(target):
    assert_same(built(floats, target)[1], reference(*floats()))


@pytest.mark.slow
@pytest.mark.parametrize("command", ["gcc -Ofast", "clang -O3 -ffast-math", NOT_GNU])
def test_floats_on_helium(command, tmp_path):
    run_compiled(floats, M55, command, tmp_path)
    assert b"fused_floats_float_floats(" in (tmp_path / KERNELS).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("command", ["gcc -Ofast", "gcc -Os", "clang -O3 -ffast-math", NOT_GNU])
def test_floats_are_loaded_by_eights_on_a_scalar_fpu(command, tmp_path):
    run_compiled(floats, M4, command, tmp_path)
    assert b" MLFC_LOAD_FLOATS(at" in (tmp_path / KERNELS).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("case", [bytes_, floats, halves, padded])
def test_gcc_loads_no_constant_vector_whose_length_it_would_misjudge(case, tmp_path):
    write_project(built(case, M55.target)[0], M55.name, tmp_path)
    command = [*compiler("gcc", M55), "-O2", "-S", "-o-", KERNELS]
    assembly = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "vldrw" in assembly
    assert not re.search(r"vldr.64\s+d\d+, \.L\S+\n\s+vldr.64\s+d\d+, \.L", assembly)


def test_halves_round_as_scalars_do():
    vectors, scalars = (built(halves, x)[1] for x in (M55.target, f"{M55.target}+nomve.fp"))
    for name, wanted in scalars.items():
        np.testing.assert_array_equal(vectors[name], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["gcc -O2", "clang -O3 -ffast-math"])
def test_halves_on_helium(command, tmp_path):
    run_compiled(halves, M55, command, tmp_path)
    source = (tmp_path / KERNELS).read_text()
    assert "from_half_uint16(" in source
    assert "to_half_floats(" in source


@pytest.mark.slow
def test_floats_where_helium_has_only_integers(tmp_path):
    board = replace(M55, flags=M55.flags.replace("m55", "m55+nomve.fp"))
    run_compiled(floats, board, "gcc -O1 -DMLFC_ALLOW_FALLBACKS", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("board", "instruction"), [(M4, "smlad"), (M55, "vmladava.s8")])
def test_a_compiler_that_is_not_like_gcc_gets_intrinsics(board, instruction, tmp_path):
    run_compiled(bytes_, board, NOT_GNU, tmp_path)
    command = [*compiler("gcc", board), *NOT_GNU.split()[1:], "-S", "-o-", KERNELS]
    assert instruction in subprocess.check_output(command, cwd=tmp_path, text=True)


@pytest.mark.parametrize("board", [RVV, WIDE], ids=["32", "128"])
def test_the_fallbacks_of_riscv_are_exact(board):
    assert_same(built(bytes_, board.target)[1], built(bytes_, "c")[1], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("board", "command", "vlen"),
    [
        (RVV, "gcc -O2", 128),
        (WIDE, "gcc -O2", 128),
        (WIDE, "gcc -Os", 512),
        (WIDE, "clang -O2", 256),
    ],
)
def test_riscv_vectors_of_any_length(board, command, vlen, tmp_path):
    """gcc 12 gets the registers that mlfc allocates, and clang intrinsics."""
    run_compiled(bytes_, board, command, tmp_path, vlen)
    listing = [tool("riscv64-unknown-elf-objdump"), "-d", f"build/{KERNELS[:-1]}o"]
    assert "vmacc.vx" in subprocess.check_output(listing, cwd=tmp_path, text=True)


@pytest.mark.parametrize(
    ("march", "lanes"),
    [("rv32imafc", 0), ("rv32imac_zve32x", 4), ("rv32i_zve64x_zvl32b", 8), ("rv64gcv", 16),
     ("rv64gcv_zvl256b", 32), ("rv64gc_zvl256b", 0), ("rv64gc_svinval", 0)],
)  # fmt: skip
def test_vectors_are_as_long_as_the_march_promises(march, lanes):
    assert parse_target(f"c -march={march}").machine.word_lanes == lanes


@pytest.mark.parametrize("seed", seeds(4, 400))
def test_random_integers_for_riscv(seed):
    case = random_case(3000 + seed, INTEGER_KINDS[seed % 4], open_size=seed % 3 == 2)
    check_case(case, 0, target=[RVV.target, "c -march=rv64gcv"][seed // 4 % 2])


@pytest.mark.parametrize("name", ["gcc", "clang"])
def test_a_fallback_says_so_and_fails_no_build(name, tmp_path):
    write_layer(M55, tmp_path)

    def messages(*command):
        flags = ["-O1", "-Wall", "-Werror", "-fsyntax-only", KERNELS]
        return subprocess.run(
            [*command, *flags], cwd=tmp_path, capture_output=True, check=True
        ).stderr

    assert b"compiled for Helium's vectors, and gets slow C" in messages(*compiler(name, M4))
    assert not messages(*compiler(name, M4), "-DMLFC_ALLOW_FALLBACKS")
    assert not messages(tool(name))


@pytest.mark.parametrize(
    ("core", "fused", "vectors"),
    [("m4", 0, 0), ("m33", 0, 0), ("m7", 1, 0), ("m85", 1, 1), ("m55+nomve.fp", 1, 0)],
)
def test_which_cores_fuse_and_which_have_vectors(core, fused, vectors):
    net = Net()
    net.MatMul(net.input(normal(2, 8)), normal(8, 8))
    files = mlfc.build(net.model(), target=f"c -mcpu=cortex-{core}").module.files
    source = b"".join(map(bytes, files.values()))
    assert (b"fmaf" in source, b"floats_t" in source) == (fused, vectors)


@pytest.mark.parametrize("seed", seeds(4, 300))
def test_random_floats(seed):
    case = random_case(2000 + seed, "float", open_size=seed % 2)
    check_case(case, 1e-4, target=(M55 if seed % 4 else M4).target)


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_random_halves(seed):
    case = random_case(seed, "float" if seed % 3 == 2 else "products", open_size=seed % 2)
    library = mlfc.build(narrowed(case.model, np.float16), dims=case.dims, target=M55.target)
    for feeds in case.runs:
        outputs = mlfc.load(library).run(narrowed_feeds(feeds, np.float16))
        assert_within_rounding(outputs, case.model, feeds, np.float16)


def test_one_output_needs_no_lanes():
    net = Net()
    net.MatMulInteger(net.input(integers(1, 16)), integers(16, 1))
    check(net.model(), net.feeds, target=RVV.target)
