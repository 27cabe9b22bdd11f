"""A custom operator that calls a packed function in C."""

import ctypes
import subprocess
import tarfile
from importlib import resources

import numpy as np
import pytest

import mlfc
from mlfc import tensor as T
from tests.external import tool
from tests.models import normal, run
from tests.tensor.test_custom import model_of

SOURCE = """
#include "mlfc_packed.h"
/* The element at a row and a column, times a gain. */
int32_t test_pick(void* values, void* codes, int32_t count, void* result, void* code, void* self) {
  const mlfc_value* args = values;
  const int* kinds = codes;
  const mlfc_tensor* x = args[0].handle;
  const int64_t* shape = x->shape;
  (void)self;
  if (count != 4 || kinds[0] != 7 || kinds[1] != 0 || kinds[3] != 2 || x->rank != 2) return 1;
  if (args[1].integer >= shape[0]) return 2;
  ((mlfc_value*)result)->real =
      ((const float*)x->data)[args[1].integer * shape[1] + args[2].integer] * args[3].real;
  *(int*)code = 2;
  return 0;
}
"""
X = normal(50, 70)


@pytest.fixture(scope="module", autouse=True)
def linked_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    (folder / "pick.c").write_text(SOURCE)
    include = f"-I{resources.files('mlfc.runtime') / 'include'}"
    command = [tool("cc"), "-shared", "-fPIC", include, "pick.c", "-o", "pick.so"]
    subprocess.run(command, cwd=folder, check=True)
    ctypes.CDLL(str(folder / "pick.so"), ctypes.RTLD_GLOBAL)


def picked(x, row):
    return T.call_packed("test_pick", x, row, 1, 0.5, returns="float32")


@pytest.mark.parametrize("executor", ["aot", "graph"])
@pytest.mark.parametrize("target", ["llvm", "c"])
def test_the_returned_value_is_used(target, executor):
    def definition(x):
        fixed = picked(T.constant(X[:3, :2]), 2)
        return x * picked(T.transpose(x, (1, 0)), 60) + picked(x + 1, 3) + fixed

    (actual,) = run(*model_of(definition, X), target=target, executor=executor).values()
    expected = X * X[1, 60] / 2 + (X[3, 1] + 1) / 2 + X[2, 1] / 2
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_a_failure_fails_the_run(target):
    with pytest.raises(mlfc.InputError, match="test_pick failed, in the Mine node"):
        run(*model_of(lambda x: x * picked(x, 50), X), target=target)


def test_the_c_source_declares_the_function(tmp_path):
    model, _ = model_of(lambda x: x * picked(x, 0), X)
    mlfc.build(model, target="c").export(tmp_path / "m.tar")
    with tarfile.open(tmp_path / "m.tar") as archive:
        archive.extractall(tmp_path, filter="data")
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-Werror", "-Icodegen/host/include", "-c"]
    sources = tmp_path.glob("codegen/host/src/*.c")
    subprocess.run([tool("gcc"), *flags, *sources], cwd=tmp_path, check=True)


@pytest.mark.parametrize("target", ["llvm", "c"])
def test_a_function_that_is_not_linked_in_is_an_error(target):
    model, feeds = model_of(lambda x: x * T.call_packed("test_absent", x, returns="float32"), X)
    with pytest.raises(mlfc.ArchiveError, match=r"test_absent|load any packed function"):
        run(model, feeds, target=target)


def test_gpus_refuse_the_call():
    with pytest.raises(mlfc.UnsupportedError, match="packed function test_pick"):
        mlfc.build(model_of(lambda x: x * picked(x, 0), X)[0], target="opencl")
