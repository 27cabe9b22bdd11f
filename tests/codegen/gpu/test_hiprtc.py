"""The `rocm` target: its options, how hiprtc is found and called, and the code that comes of it."""

import re
from pathlib import Path

import numpy as np
import pytest

import mlfc
from mlfc.codegen.gpu import compilers, hiprtc
from mlfc.codegen.gpu.hiprtc import compile_hip, hiprtc_version
from mlfc.errors import OptionError, UnsupportedError
from mlfc.support.rocm_paths import rocm_libraries
from mlfc.target import parse_target
from mlfc.tir.dtype import FLOAT16, FLOAT32, FLOAT64
from mlfc.tir.expr import cast, op
from mlfc.tir.lowering.lower import lower
from mlfc.tir.scheduling.block_tiles import BlockTiling
from mlfc.tuning.sketches.default import default_schedule, sketch_for
from tests.codegen.gpu.test_gpu_source import elementwise
from tests.gpu_kernels import for_device
from tests.hip_kernels import beyond_registers, kernels_in, require_hiprtc
from tests.models import Net, normal
from tests.random_models import random_case
from tests.sampling import SEED, sample
from tests.test_random_models import INTEGER_KINDS
from tests.tuning.sketches.test_gpu_sketches import LAYERS, large, octets

SOURCE = 'extern "C" __global__ void twice(float* x) { x[threadIdx.x] *= 2; }'
WAVEFRONTS = {"gfx90a": 64, "gfx1100": 32}
each_processor = pytest.mark.parametrize("mcpu", WAVEFRONTS)


@pytest.fixture
def compiler():
    require_hiprtc()


def test_targets():
    target = parse_target("rocm -mcpu=gfx90a, llvm")
    assert str(target) == "rocm -keys=rocm,gpu -mcpu=gfx90a" and parse_target(str(target)) == target
    gpu = parse_target("rocm -mcpu=gfx1100 -max_shared_memory_per_block=99999").machine.gpu
    assert (gpu.warp_size, gpu.shared_bytes, gpu.tensor_types) == (32, 65536, ())
    for options, message in {
        "": "needs -mcpu",
        "-mcpu=gfx803": "from gfx900 on",
        "-mcpu=gfx90a:xnack-": "without features",
        "-mcpu=gfx90a -thread_warp_size=32": "wavefronts of 64",
        "-mcpu=gfx1100 -thread_warp_size=64": "wavefronts of 32",
        "-arch=sm_90": "has no option -arch",
    }.items():
        with pytest.raises(OptionError, match=message):
            parse_target(f"rocm {options}")


def test_the_places_that_are_searched(monkeypatch, tmp_path):
    for variable, name in ("ROCM_PATH", "libx.so.6"), ("CONDA_PREFIX", "libx.so.7"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
        (tmp_path / variable / "lib").mkdir(parents=True)
        (tmp_path / variable / "lib" / name).touch()
    assert [x.removeprefix(f"{tmp_path}/") for x in rocm_libraries("x")] == [
        *("libx.so.7", "libx.so.6", "ROCM_PATH/lib/libx.so.6", "CONDA_PREFIX/lib/libx.so.7"),
        "libx.so",
    ]


def test_a_missing_or_broken_hiprtc_is_refused_with_the_remedy(monkeypatch, tmp_path):
    net = Net()
    net.Relu(net.input(normal(4)))
    (broken := tmp_path / "libhiprtc.so.6").write_text("no library")
    for found, reason in ("libnone.so", "is not found"), (str(broken), "too short"):
        monkeypatch.setattr(hiprtc, "rocm_libraries", lambda _, x=found: [x])
        assert hiprtc_version() is None
        with pytest.raises(UnsupportedError, match=f"needs hiprtc .*{reason}.*ROCM_PATH"):
            mlfc.build(net.model(), target="rocm -mcpu=gfx90a")


def test_the_version_is_the_true_one(compiler):
    assert re.match(r"libhiprtc\.so\.\d+\.\d+\.\d+", hiprtc_version())


def test_what_cannot_be_compiled_is_refused(compiler):
    with pytest.raises(OptionError, match=r"does not know -mcpu=gfx1199; .*gfx1100"):
        compile_hip(SOURCE, "gfx1199")
    with pytest.raises(UnsupportedError, match="undeclared identifier 'y'"):
        compile_hip(SOURCE.replace("x[", "y["), "gfx90a")


def test_a_build_repeats_whatever_flags_the_environment_adds(compiler, monkeypatch):
    first = compile_hip(SOURCE, "gfx90a").image
    monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", "-ffast-math -O0 --unheard-of")
    assert compile_hip(SOURCE, "gfx90a").image == first


def test_the_assembly_can_be_dumped(compiler):
    net, texts = Net(), {}
    net.Neg(net.input(normal(4)))

    def dump(kind, title, text):
        if kind == "asm":
            texts[Path(title).name] = text()

    mlfc.build(net.model(), target="rocm -mcpu=gfx1100", dump=dump)
    assert "s_endpgm" in texts["default_kernels.hsaco"]


@each_processor
def test_the_instructions_round_as_a_cpus_do(compiler, mcpu):
    """The double runs the source, so only this sees what AMD's compiler makes of it."""
    formulas = {
        "sum": (FLOAT32, lambda x, y: [x * y + x]),
        "wide_sum": (FLOAT64, lambda x, y: [x * y + x]),
        "fused": (FLOAT32, lambda x, y: [op("fma", x, y, x)]),
        "quotient": (FLOAT32, lambda x, y: [x / y]),
        "root": (FLOAT32, lambda x, y: [op("sqrt", x)]),
        "greater": (FLOAT32, lambda x, y: [op("max", x, y), op("min", x, y)]),
        "narrowed": (FLOAT32, lambda x, y: [cast(x * y, FLOAT16)]),
    }
    functions = [
        lower(elementwise(list(np.ones((2, 7), dtype.numpy)), dtype, formula)[0], name)
        for name, (dtype, formula) in formulas.items()
    ]
    source = for_device(functions, f"rocm -mcpu={mcpu}")[1]
    text = compile_hip(source, mcpu, with_assembly=True).assembly

    def of_floats(name):
        body = re.search(rf"(?ms)^{name}:.*?^\.Lfunc_end", text)[0]
        return set(re.findall(r"\bv_(?:dual_)?(\w+?)_f(?:16|32|64)", body))

    assert of_floats("sum") == of_floats("wide_sum") == {"mul", "add"}
    assert of_floats("fused") in ({"fma"}, {"fmac"})
    # The hardware's reciprocal and root are guesses, which remainders then correct.
    assert of_floats("quotient") >= {"div_scale", "div_fmas", "div_fixup"}
    assert of_floats("root") >= {"sqrt", "fma"}
    # v_max_f32 and v_min_f32 would pass over a NaN.
    assert all(x.startswith("cmp") for x in of_floats("greater")) and of_floats("greater")
    assert of_floats("narrowed") == {"mul", "cvt"}
    # Subnormal values are kept, and ties go to even.
    modes = set(re.findall(r"\.amdhsa_float_(denorm|round)_mode_\w+ (\d)", text))
    assert modes == {("denorm", "3"), ("round", "0")}


@each_processor
def test_default_tiles_stay_in_registers(compiler, mcpu):
    target = f"rocm -mcpu={mcpu}"
    tasks = [task for layer in sample(LAYERS, 2, SEED) for task in large(layer, target)]
    functions = [lower(default_schedule(task), f"kernel{n}") for n, task in enumerate(tasks)]
    compiled, source = for_device(functions, target)
    image = compile_hip(source, mcpu).image
    assert beyond_registers(image) == {}
    assert [(x[".max_flat_workgroup_size"], x[".wavefront_size"]) for x in kernels_in(image)] == [
        (x.launch.block, WAVEFRONTS[mcpu]) for x in compiled
    ]
    assert parse_target(target).machine.gpu.warp_size == WAVEFRONTS[mcpu]


def test_a_tile_of_integers_stays_in_registers(compiler):
    def product(net):
        data = net.input(octets(128, 384, dtype=np.uint8))
        net.MatMulInteger(data, octets(384, 1536))

    (task,) = large(product, target := "rocm -mcpu=gfx1100")
    schedule = sketch_for(task).schedule(BlockTiling(8, 8, 4, 8, 4, 32)._asdict())
    source = for_device([lower(schedule, "kernel")], target)[1]
    assert beyond_registers(compile_hip(source, "gfx1100").image) == {}


def test_a_loop_may_choose_between_a_threads_array_and_a_tensor(compiler, monkeypatch):
    case, sources = random_case(39, INTEGER_KINDS[3], open_size=1), []
    monkeypatch.setattr(
        compilers, "compile_hip", lambda *x: sources.append(x[0]) or compile_hip(*x)
    )
    mlfc.build(case.model, dims=case.dims, target="rocm -mcpu=gfx90a")
    assert re.search(r"\? in\d+\[.*\] : s0\[", sources[0])


def test_a_spill_would_be_noticed(compiler):
    source = """extern "C" __global__ void __launch_bounds__(1024) crowded(volatile float* x) {
      float held[300];
      _Pragma("unroll") for (int i = 0; i < 300; ++i) held[i] = x[threadIdx.x];
      _Pragma("unroll") for (int i = 0; i < 300; ++i) x[threadIdx.x] = held[i];
    }"""
    assert beyond_registers(compile_hip(source, "gfx1100").image)["crowded"][0] > 0
