"""Gives each test a GPU target that can run here: on a device, or on a driver's double."""

import zlib
from importlib.util import find_spec

import pytest

from mlfc.codegen.gpu import compilers
from mlfc.codegen.gpu.nvrtc import compile_cuda
from mlfc.runtime.gpu import cuda, rocm
from tests.external import unavailable
from tests.hip_kernels import require_hiprtc
from tests.runtime.gpu import double as doubles
from tests.runtime.gpu.double import Double, HipDouble
from tests.sampling import keep_samples


@pytest.fixture(scope="session")
def built_double(tmp_path_factory):
    if not find_spec("cuda"):
        unavailable("NVRTC is not installed")
    return Double(tmp_path_factory.mktemp("double"))


@pytest.fixture
def double(built_double, monkeypatch):
    """Puts the double in the driver's place, for this process and for its children."""

    def compile_for_both(source, arch):
        cubin, ptx = compile_cuda(source, arch)
        built_double.add(source, ptx)
        return cubin, ptx

    monkeypatch.setattr(compilers, "compile_cuda", compile_for_both)
    monkeypatch.setattr(cuda, "LIBRARY", str(built_double.path))
    monkeypatch.setenv("FAKE_CUDA_KERNELS", str(built_double.folder))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(built_double.folder), prepend=":")
    return built_double


@pytest.fixture
def sm_90_double(double, monkeypatch):
    """The double as an sm_90, with 227 KiB of shared memory, in place of an sm_86 with 99."""
    monkeypatch.setenv("FAKE_CUDA_ARCH", "90")
    return double


@pytest.fixture(scope="session")
def built_hip_double(tmp_path_factory):
    require_hiprtc()
    return HipDouble(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def hip_double(built_hip_double, monkeypatch):
    """Like `double`, for the HIP runtime."""
    built_hip_double.install(monkeypatch)
    return built_hip_double


def _rocm_target(request):
    """Tests are shared between wavefronts of 64 and of 32."""
    monkeypatch = request.getfixturevalue("monkeypatch")
    if request.param == "hip":
        request.getfixturevalue("hip_double")
        monkeypatch.setenv(
            "FAKE_HIP_ARCH", ("90a", "1100")[zlib.crc32(request.node.name.encode()) % 2]
        )
    monkeypatch.setattr(doubles, "platform", rocm)
    return rocm.devices()[0].target


def pytest_collection_modifyitems(items):
    """Of the tests that other targets share with HIP's double and Vulkan, some are samples."""

    def group(item):
        params = getattr(getattr(item, "callspec", None), "params", {})
        kind, file = params.get("target") or params.get("stream_target"), item.path.name
        if kind == "hip" or (kind == "vulkan" and file in _SAMPLES[kind]):
            return (kind, file), _SAMPLES[kind].get(file, 0)
        return None

    keep_samples(items, group)


def _target(request):
    if request.param in ("hip", "rocm"):
        return _rocm_target(request)
    if request.param == "double":
        request.getfixturevalue("double")
        return "cuda -arch=sm_75"
    if request.param == "vulkan":
        request.getfixturevalue("validated")
    return cuda.devices()[0].target if request.param == "cuda" else request.param


CUDA = ["double", pytest.param("cuda", marks=pytest.mark.requires_gpu("cuda"))]
_ROCM = ["hip", pytest.param("rocm", marks=pytest.mark.requires_gpu("rocm"))]
_SAMPLES = {
    "hip": {"test_host.py": 4, "test_streams.py": 8, "test_random_graphs.py": 2},
    "vulkan": {"test_parallel_operators.py": 5},
}
_OPENCL = pytest.param("opencl", marks=pytest.mark.requires_gpu("opencl"))
_VULKAN = pytest.param("vulkan", marks=pytest.mark.requires_gpu("vulkan"))


@pytest.fixture(params=[*CUDA, *_ROCM, _OPENCL, _VULKAN])
def target(request):
    return _target(request)


@pytest.fixture(params=CUDA)
def cuda_target(request):
    return _target(request)


@pytest.fixture(params=[*CUDA, *_ROCM])
def stream_target(request):
    """One that takes device arrays and streams."""
    return _target(request)
