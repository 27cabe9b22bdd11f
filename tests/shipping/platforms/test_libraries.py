"""Libraries for WebAssembly, 32-bit Arm and Windows give onnxruntime's results."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.codegen.llvm.objects import thread_pool_object
from mlfc.shipping.tags import platform_tag
from mlfc.target import parse_target
from mlfc.target.triples import normalize
from tests.models import Net, assert_same, normal, reference
from tests.random_models import random_case
from tests.sampling import FULL, seeds
from tests.shipping.platforms import machines
from tests.shipping.platforms.machines import (
    ARM,
    ARM_FMA,
    RELAXED,
    WASM,
    WINDOWS,
    WINDOWS_AVX2,
    Foreign,
    export,
)
from tests.stateful import CASES

pytestmark = pytest.mark.slow

PLATFORMS = {"wasm": (WASM, RELAXED), "arm": (ARM, ARM_FMA), "windows": (WINDOWS, WINDOWS_AVX2)}
KINDS = ("float", "quantized", "products", "attention", "int32", "compressed", "float")


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("seed", seeds(4, 210))
@pytest.mark.sampled(6)
def test_random_graphs(tmp_path, seed, platform):
    kind, target = KINDS[seed % len(KINDS)], PLATFORMS[platform][seed // 2 % 2]
    case = random_case(seed, kind, open_size=seed % 3 == 0)
    library = Foreign(export(tmp_path, case.model, target, dims=case.dims, threads=1 + seed % 2))
    tolerance = 0 if kind in ("quantized", "int32") else 1e-4
    for feeds in case.runs:
        assert_same(library.run(feeds), reference(case.model, feeds), tolerance)


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", CASES if FULL else ["checked"])
def test_state_and_failed_checks(tmp_path, name, platform):
    case, target = CASES[name](), PLATFORMS[platform][0]
    case.check(Foreign(export(tmp_path, case.model, target, state=case.state, dims=case.dims)))


def test_the_least_powers_of_two_survive_neon(tmp_path):
    net = Net(24)
    x = net.input(np.float32([0, 2**-127, 1.25 * 2**-127, 2**-126, 1, 3, np.inf, np.nan]))
    net.Cast(net.Cast(x, to=onnx.TensorProto.FLOAT8E8M0), to=onnx.TensorProto.FLOAT)
    (powers,) = Foreign(export(tmp_path, net.model(), ARM)).run(net.feeds).values()
    np.testing.assert_array_equal(np.log2(powers), [-127, -127, -126, -126, 0, 2, 127, np.nan])


@pytest.mark.parametrize("platform", PLATFORMS)
def test_threads_share_a_convolution(tmp_path, platform):
    net = Net()
    image = net.Conv(net.input(normal(1, 16, 20, 20)), normal(16, 16, 3, 3), pads=[1] * 4)
    net.Pow(net.Add(net.Abs(image), np.float32(1)), net.Sigmoid(image))
    library = Foreign(export(tmp_path, net.model(), PLATFORMS[platform][1], threads=3))
    assert_same(library.run(net.feeds), reference(net.model(), net.feeds))


def test_objects_for_microsofts_tools_link_without_them(tmp_path):
    """That is the default target on Windows. Attention's frame is large enough to be probed."""
    case, target = random_case(3, "attention"), "llvm -mtriple=x86_64-pc-windows-msvc -mcpu=haswell"
    library = Foreign(export(tmp_path, case.model, target, threads=2))
    assert_same(library.run(case.runs[0]), reference(case.model, case.runs[0]))


@pytest.mark.parametrize("target", [ARM, WINDOWS])
def test_the_pool_has_real_threads(tmp_path, target):
    launcher, triple = machines.launcher(target), parse_target(target).triple
    (pool := tmp_path / "pool.o").write_bytes(thread_pool_object(triple))
    headers = f"-I{Path(mlfc.__file__).parent}/runtime/include"
    path = machines.program(triple, tmp_path / "a.exe", headers, machines.HERE / "threads.c", pool)
    subprocess.run([*launcher, path], check=True, timeout=120)


@pytest.mark.parametrize("target", [WASM, ARM, ARM_FMA])
def test_subnormals(tmp_path, target):
    """NEON takes float32's for zeros. Those of float16 are normal numbers once widened."""
    net = Net()
    halves = np.arange(1, 65, dtype=np.uint16).view(np.float16)
    narrow = net.Cast(net.Mul(net.Cast(net.input(halves), to=1), np.float32(3)), to=10)
    tiny = net.Add(net.input(np.full(64, 1e-40, np.float32)), np.full(64, 1e-41, np.float32))
    model = net.model(narrow, tiny)
    results, expected = (
        Foreign(export(tmp_path, model, target)).run(net.feeds),
        reference(model, net.feeds),
    )
    np.testing.assert_array_equal(results[narrow], expected[narrow])
    np.testing.assert_array_equal(results[tiny], expected[tiny] if target == WASM else 0)


def test_rounding_without_an_instruction(tmp_path):
    net, edges = Net(), [0, 0.3, 0.5, 0.50001, 1.5, 2.5, 2**22 + 0.5, 2**23 + 1, 3e38, np.inf]
    net.Round(net.input(values := np.float32([*edges, *np.negative(edges), np.nan])))
    (result,) = Foreign(export(tmp_path, net.model(), ARM)).run(net.feeds).values()
    assert result.tobytes() == np.rint(values).tobytes()


def test_an_older_arm_core_gets_a_status(tmp_path, monkeypatch):
    net = Net()
    net.MatMul(net.input(normal(4, 8)), normal(8, 8))
    library, older = Foreign(export(tmp_path, net.model(), ARM_FMA)), machines.launcher(ARM)
    monkeypatch.setattr(machines, "launcher", lambda _: older)
    with pytest.raises(mlfc.InputError, match=r"-2|CPU"):
        library.run(net.feeds)


@pytest.mark.parametrize(
    ("triple", "tag"),
    [("arm64-apple-macosx13", "macosx_13_0_arm64"), ("x86_64-apple-darwin", "macosx_11_0_x86_64")],
)
def test_a_library_for_macos_links(tmp_path, triple, tag):
    machines.heavy()
    net = Net()
    net.Sin(net.MatMul(net.input(normal(64, 64)), normal(64, 64)))
    mlfc.build(net.model(), target=f"llvm -mtriple={triple}").export(tmp_path / "sine.dylib")
    image = (tmp_path / "sine.dylib").read_bytes()
    assert struct.unpack_from("<I8xI", image) == (0xFEEDFACF, 6)  # MH_DYLIB
    assert b"_tvmgen_default_invoke\0" in image
    assert b"@rpath/sine.dylib\0" in image
    assert platform_tag(normalize(triple), image) == tag


def test_a_model_beyond_32_bits_is_refused():
    net = Net()
    net.Relu(net.input(normal(1), declared=[1 << 28]))
    with pytest.raises(mlfc.UnsupportedError, match="only 2 GiB"):
        mlfc.build(net.model(), target=WASM)
