"""CUDA and HIP kernels compute what is defined. CUDA's suit its own assembler and header."""

import subprocess
from pathlib import Path

import pytest

from mlfc.codegen.gpu import nvrtc
from mlfc.tir.lowering.lower import lower
from tests.codegen.gpu.test_gpu_source import SOME_TYPES, all_primitives
from tests.codegen.test_primitives import assert_same
from tests.external import packaged, tool
from tests.gpu_kernels import for_device, run_on_cuda
from tests.sampling import FULL
from tests.tuning.sketches.test_gpu_sketches import KERNELS, assert_close, sample, tasks_of

pytestmark = pytest.mark.slow


def test_primitives(stream_target):
    cases = list(map(all_primitives, SOME_TYPES))
    results = run_on_cuda([case[:2] for case in cases], stream_target)
    for outputs, (_, _, expected) in zip(results, cases, strict=True):
        for result, (name, wanted) in zip(outputs, expected, strict=True):
            assert_same(name, result, wanted)


def test_candidates_of_every_sketch(stream_target):
    tasks = [task for build in KERNELS.values() for task in tasks_of(build, stream_target)]
    drawn = [(x, *rest) for task, *rest in tasks for x in sample(task, 6 if FULL else 1)]
    results = run_on_cuda([case[:2] for case in drawn], stream_target)
    for outputs, (_, _, expected) in zip(results, drawn, strict=True):
        assert_close(outputs, expected)


def test_the_ptx_needs_no_more_than_the_version_that_it_states(tmp_path):
    """The assembler is the one inside the oldest driver that is supported, that of CUDA 12.0."""
    ptxas = packaged("nvidia-cuda-nvcc-cu12", "ptxas")
    functions = [lower(all_primitives(dtype)[0], f"of_{dtype}") for dtype in SOME_TYPES]
    _, ptx = nvrtc.compile_cuda(for_device(functions, "cuda")[1], "sm_75")
    assert b"\n.version 8.0\n" in ptx
    (tmp_path / "kernels.ptx").write_bytes(ptx)
    subprocess.run([ptxas, "-arch=sm_90", "kernels.ptx"], check=True, cwd=tmp_path)


def test_the_double_has_the_prototypes_of_cuda_h():
    headers = packaged("nvidia-cuda-runtime", "cuda.h").parent
    source = Path(__file__).with_name("fake_cuda.cpp")
    flags = ["-std=c++17", "-fsyntax-only", "-DFAKE_CUDA_HEADER", f"-I{headers}"]
    subprocess.run([tool("g++"), *flags, source], check=True)
