"""The device plugin, run by pytest in a project of its own against a stand-in CUDA driver."""

import subprocess
import sys

import pytest

import mlfc.testing
from mlfc.errors import OptionError
from tests.external import tool

SUITE = """
import pytest
import mlfc.testing

def test_plain(): pass

@mlfc.testing.uses_gpu
@pytest.mark.parametrize("device", mlfc.testing.enabled_devices())
def test_each(device): pass

@mlfc.testing.requires_gpu
def test_any_gpu(): pass

@pytest.mark.requires_gpu("opencl")
def test_opencl(): pass
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses LD_LIBRARY_PATH")


@pytest.fixture
def run(pytester, monkeypatch, tmp_path):
    """Runs SUITE with no C compiler, no OpenCL or Vulkan, and the given CUDA driver."""

    def run(*options, devices=None, gpus=0, init="return 0;"):
        source = (
            "#include <stdlib.h>\n"
            f"int cuInit(unsigned flags) {{ {init} }}\n"
            f"int cuDeviceGetCount(int *count) {{ *count = {gpus}; return 0; }}\n"
        )
        command = [tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(command, input=source, text=True, check=True)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
        monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")
        monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.delenv("MLFC_TEST_DEVICES", raising=False)
        if devices is not None:
            monkeypatch.setenv("MLFC_TEST_DEVICES", devices)
        pytester.makepyfile(SUITE)
        return pytester.runpytest_subprocess("--strict-markers", "-Werror", "-v", "-rs", *options)

    return run


@linux_only
@pytest.mark.slow
class TestPlugin:
    def test_missing_devices_skip_with_a_reason(self, run):
        result = run()
        result.assert_outcomes(passed=2, skipped=2)
        result.stdout.fnmatch_lines(["*cuda: the NVIDIA driver finds no device; opencl: *OpenCL*"])

    def test_present_devices_are_found(self, run):
        result = run(gpus=1)
        result.assert_outcomes(passed=4, skipped=1)
        result.stdout.re_match_lines([r".*test_each\[cuda\] PASSED", r".*test_any_gpu PASSED"])

    def test_the_variable_leaves_out_a_present_device(self, run):
        result = run(devices="llvm", gpus=1)
        result.assert_outcomes(passed=2, skipped=2)
        result.stdout.fnmatch_lines(["*cuda: MLFC_TEST_DEVICES does not name it*"])

    @pytest.mark.parametrize(
        ("init", "reason"), [("return 100;", "CUDA error 100"), ("abort();", "crashed")]
    )
    def test_a_named_device_that_is_missing_fails_the_run(self, run, init, reason):
        result = run(devices="llvm,cuda", init=init)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        result.stderr.fnmatch_lines([f"*MLFC_TEST_DEVICES names cuda, but *{reason}*"])

    def test_requiring_a_gpu_counts_as_using_one(self, run):
        run("-m", "not uses_gpu").assert_outcomes(passed=1, deselected=3)


@pytest.mark.parametrize("value", ["llvm,c", "c;llvm", " llvm, c, "])
def test_the_variable_lists_devices(monkeypatch, value):
    monkeypatch.setenv("MLFC_TEST_DEVICES", value)
    monkeypatch.setenv("CC", f"{sys.executable} -O2")
    assert mlfc.testing.enabled_devices() == ("llvm", "c")
    assert mlfc.testing.device_enabled("llvm -mcpu=znver3")
    assert not mlfc.testing.device_enabled("cuda -arch=sm_90")


def test_a_missing_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("MLFC_TEST_DEVICES", "")
    assert not mlfc.testing.device_enabled("c")
    monkeypatch.setenv("MLFC_TEST_DEVICES", "c")
    with pytest.raises(OptionError, match="'no-such-compiler' is not installed"):
        mlfc.testing.enabled_devices()


def test_a_misspelt_device_is_an_error(monkeypatch):
    with pytest.raises(OptionError, match="'gpu' is not a device"):
        mlfc.testing.device_enabled("gpu")
    monkeypatch.setenv("MLFC_TEST_DEVICES", "llvm,cdua")
    with pytest.raises(OptionError, match=r"MLFC_TEST_DEVICES: 'cdua'.*llvm, c, cuda, opencl"):
        mlfc.testing.enabled_devices()
