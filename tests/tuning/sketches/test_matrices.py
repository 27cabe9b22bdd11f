"""Products on matrix instructions: Arm's under QEMU, and x86's on the CPU or else its emulator."""

import ctypes
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mlfc
from mlfc.runtime import linker
from mlfc.target import missing_features, parse_target, probes
from mlfc.target.cpus import MATRIX_FEATURES
from mlfc.tuning.sketches import default
from tests.c_programs import driver
from tests.external import tool
from tests.models import Net, assert_same, normal, reference, run
from tests.relay_ir.quantization.checks import integers
from tests.relay_ir.quantization.reference import Reference
from tests.sampling import seeds

NARROW = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}
CASES = {
    "tdpbssd": ("sapphirerapids", np.int8),
    "tdpbusd": ("sapphirerapids", np.uint8),
    "tdpbf16ps": ("sapphirerapids", "bfloat16"),
    "tdpfp16ps": ("graniterapids", "float16"),
    "vdpbf16ps": ("znver4", "bfloat16"),
    "smmla": ("neoverse-v1", np.int8),
    "usmmla": ("neoverse-v1", np.uint8),
    "bfmmla": ("neoverse-v1", "bfloat16"),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    path = tmp_path_factory.mktemp("matrices") / "matrices.so"
    source = Path(__file__).with_name("matrices.c")
    subprocess.run([tool("gcc"), "-O2", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    return ctypes.CDLL(path)


@pytest.fixture
def on_cpu(request, tmp_path, monkeypatch):
    """Runs a model for a CPU, and checks that its code has the instruction."""

    def running(instruction, model, feeds, **options):
        cpu, kind = CASES[instruction]
        texts = []
        options |= {
            "target": f"llvm -mcpu={cpu}",
            "precision": kind if kind in NARROW else None,
            "threads": 2,
            "dump": lambda kind, _, text: texts.append(text()) if kind == "ll" else None,
        }
        if cpu == "neoverse-v1":
            options |= {"compiler": "aarch64-linux-gnu-gcc"}
            program = driver(tmp_path, model, "static", "-static", **options)
            results = program.run(feeds, tool("qemu-aarch64"))
        else:
            if missing_features(parse_target("llvm -mcpu=cascadelake").features):
                pytest.skip("the emulator has only what this CPU lacks beyond AVX-512 with VNNI")
            emulator = request.getfixturevalue("emulator")
            monkeypatch.setattr(linker, "missing_features", lambda features: [])
            probe = probes._probe
            monkeypatch.setattr(
                probes, "_probe", lambda x, y: {} if y in MATRIX_FEATURES else probe(x, y)
            )
            emulator.install()
            request.addfinalizer(emulator.uninstall)
            results = run(model, feeds, **options)
        assert any(f"call i32 @{instruction}" in text for text in texts)
        return results

    return running


def layers(kind, rng):
    """A convolution and a dense layer. Floats are such that 16 bits hold them exactly."""
    net = Net()

    def data(*shape):
        if kind in NARROW:
            return net.input(np.float32(normal(*shape).astype(NARROW[kind])))
        values = net.input(integers(*shape, dtype=kind))
        return net.DequantizeLinear(values, np.float32(0.02), kind(7))

    def weights(*shape):
        if kind in NARROW:
            return np.float32(normal(*shape, seed=1).astype(NARROW[kind]))
        return net.DequantizeLinear(integers(*shape, seed=1), np.float32(0.003), np.int8(0))

    def result(x):
        return net.Relu(x) if kind in NARROW else net.QuantizeLinear(x, np.float32(0.1), kind(3))

    channels, filters = (int(rng.choice(x)) for x in ([32, 40, 64], [32, 61, 80]))
    image = net.Transpose(data(1, 13, 15, channels), perm=[0, 3, 1, 2])
    y = net.Conv(
        image, weights(filters, channels, 3, 2), normal(filters), pads=[1, 0, 1, 1], strides=[2, 1]
    )
    rows, depth, columns = (int(rng.integers(*x)) for x in ((45, 70), (100, 128), (45, 100)))
    z = net.Add(net.MatMul(data(rows, depth), weights(depth, columns)), normal(columns))
    return net.model(result(net.Transpose(y, perm=[0, 2, 3, 1])), result(z)), net.feeds


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(1, 12))
@pytest.mark.parametrize("instruction", CASES)
def test_any_candidate_gives_the_same_results(instruction, seed, on_cpu, monkeypatch):
    rng, kind = np.random.default_rng(seed), CASES[instruction][1]
    model, feeds = layers(kind, rng)
    values = reference(model, feeds) if kind in NARROW else Reference(model).run(feeds)
    expected = {x.name: values[x.name] for x in model.graph.output}
    every = default.MatrixSketch.candidates
    monkeypatch.setattr(
        default.MatrixSketch,
        "candidates",
        lambda sketch: [x._replace(cycles=rng.random()) for x in every(sketch)],
    )
    assert_same(on_cpu(instruction, model, feeds), expected, 1e-5)


@pytest.mark.parametrize("instruction", ["tdpbf16ps", "tdpfp16ps"])
def test_operands_round_to_even_and_open_rows_stay_apart(instruction, on_cpu):
    dtype, x, w = NARROW[CASES[instruction][1]], normal(3, 13, 64), normal(64, 48)
    x[0, 0, :2], x[1, 2, 5], x[2, 0, 0] = (1 + 2**-8, 1 + 3 * 2**-8), np.nan, np.inf
    net = Net()
    net.MatMul(net.Relu(net.input(x, "x", ("batch", "length", 64))), w)
    dims = {"batch": range(1, 5), "length": range(1, 200)}
    (actual,) = on_cpu(instruction, net.model(), {"x": x}, dims=dims).values()
    expected = np.float64(np.maximum(x, 0).astype(dtype)) @ np.float64(w.astype(dtype))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "precision", "needed"),
    [(64, None, set()), (1, "bfloat16", set()), (64, "bfloat16", {"amx-tile", "amx-bf16"})],
)
def test_an_archive_needs_only_the_features_that_it_uses(rows, precision, needed):
    net = Net()
    net.MatMul(net.input(normal(rows, 64)), normal(64, 64))
    library = mlfc.build(net.model(), target="llvm -mcpu=sapphirerapids", precision=precision)
    plain = parse_target("llvm -mcpu=icelake-server").features
    assert {*library.module.linkage.features} == {*plain, *needed}
