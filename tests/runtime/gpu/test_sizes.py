"""Sizes that only a run can tell, on the GPU targets."""

import subprocess

import numpy as np
import pytest

import mlfc
from tests.c_programs import link, unpack
from tests.frontend.onnx import test_loops
from tests.frontend.onnx.test_bad_values import CHECKED, outside, with_index
from tests.models import Net, assert_same, i64, normal, reference
from tests.relay_ir.passes.test_after_failure import assert_ends, endless_after_a_failure
from tests.runtime.gpu.test_random_graphs import newer
from tests.test_dynamic import CASES, DIMS, SIZES, dynamic_model

MAIN = """
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <sys/mman.h>
#include "tvmgen_default.h"
int main(void) {
  /* The input ends where the memory does. */
  char* pages = mmap(NULL, 2 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  float* x = (float*)(pages + (1 << 16)) - 2 * 5 * 8;
  static float y[3 * 40 * 5];
  struct tvmgen_default_inputs inputs = {x};
  struct tvmgen_default_outputs outputs = {y};
  struct tvmgen_default_dims dims = {0};
  if (mprotect(pages + (1 << 16), 1 << 16, PROT_NONE)) return 1;
  if (fread(x, sizeof(float), 80, stdin) != 80) return 1;
  dims.n = 2;
  const int64_t wrong[] = {0, -1, 41, INT64_MAX, INT64_MIN, ((int64_t)1 << 32) + 5};
  for (int i = 0; i < 6; ++i) {
    dims.s = wrong[i];
    if (tvmgen_default_run(&inputs, &outputs, &dims) <= 0) return 2;
  }
  dims.s = 5;
  if (tvmgen_default_run(&inputs, &outputs, &dims) || dims.t5_1 != 25) return 3;
  fwrite(y, sizeof(float), 50, stdout);
  tvmgen_default_release();
  return dims.n != 2 || dims.s != 5;
}
"""


@pytest.mark.parametrize("name", CASES)
def test_one_build_serves_every_size(target, name):
    model = dynamic_model(name)
    loaded = mlfc.load(mlfc.build(model, dims=DIMS, target=target))
    for n, s in SIZES:
        feeds = {"x": normal(n, s, 8)}
        assert_same(loaded.run(feeds), reference(model, feeds))


def test_from_c_with_an_input_of_just_its_actual_size(target, tmp_path):
    model, x = dynamic_model("merged_axes"), normal(2, 5, 8)
    unpack(tmp_path, mlfc.build(model, dims=DIMS, target=target))
    (tmp_path / "main.c").write_text(MAIN)
    program = link(tmp_path, "main.c", "-pedantic", "-Wl,--no-as-needed", "-ldl")
    done = subprocess.run([program], input=x.tobytes(), capture_output=True, check=True)
    actual = {"t5": np.frombuffer(done.stdout, np.float32).reshape(2, 25)}
    assert_same(actual, reference(model, {"x": x}))


def test_the_graph_executor_suggests_aot():
    with pytest.raises(mlfc.UnsupportedError, match="AOT"):
        mlfc.build(dynamic_model("reductions"), dims=DIMS, target="opencl", executor="graph")


@pytest.mark.parametrize("nested", [False, True])
def test_a_loop_does_not_start_after_a_failure(target, nested):
    assert_ends(endless_after_a_failure(nested=nested), target)


def test_the_least_and_the_greatest_integers_are_safe_as_indices(target):
    net, results = Net(24), []
    for op, *operands, attributes in CHECKED.values():
        results.append(net.node(op, *map(net.input, operands), **attributes))
    loaded = mlfc.load(mlfc.build(net.model(*results), target=target))
    expected = loaded.run(net.feeds)
    for name in (name for name, x in net.feeds.items() if x.dtype.kind == "i"):
        for index in outside(net.feeds[name].dtype):
            with pytest.raises(mlfc.InputError, match="outside"):
                loaded.run(with_index(net.feeds, name, index))
    assert_same(loaded.run(net.feeds), expected, 0)


def test_indices_have_32_bits_and_sizes_still_have_64(target):
    net = Net()
    x, ends = net.input(normal(9, 5), "x"), net.input(i64(3), "ends")
    net.Softmax(net.Slice(x, i64(1), ends))
    library = mlfc.build(net.model(), target=target)
    if target != "vulkan":
        (source,) = (
            x for name, x in library.module.files.items() if name.endswith((".cu", ".hip", ".cl"))
        )
        assert b"const int thread" in source and b"const ptrdiff_t thread" not in source
    loaded = mlfc.load(library)
    for end in (3, -2, 2**32 + 2, -(2**32) + 4, 2**63 - 1, -(2**63)):
        feeds = {**net.feeds, "ends": i64(end)}
        assert_same(loaded.run(feeds), reference(net.model(), feeds))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_product_whose_sum_is_far_shorter_than_its_room(target, dtype):
    net = Net()
    shapes = ["n", "s", "k"], ["k", 40]
    a, b = (net.input(dtype(0), name, shape) for name, shape in zip("ab", shapes, strict=True))
    y = net.MatMul(a, b)
    dims = {"n": range(1, 3), "s": range(1, 73), "k": range(641)}
    loaded = mlfc.load(mlfc.build(net.model(), dims=dims, target=newer(target, True)))
    for n, s, k in [(2, 72, 640), (2, 3, 0), (1, 40, 1), (2, 17, 64), (2, 1, 257)]:
        # Small whole numbers, whose sums are exact.
        feeds = {"a": dtype(np.sign(normal(n, s, k))), "b": dtype(np.sign(normal(k, 40)))}
        assert_same(loaded.run(feeds), {y: feeds["a"] @ feeds["b"]}, 0)


def test_many_threads_write_an_output_densely():
    net = Net()
    net.Softmax(net.input(np.float32(0), declared=["n", "s", 64]))
    device = mlfc.build(net.model(), dims=DIMS, target="opencl").module.device
    last = device.kernels[device.plan.launches[-1].kernel]
    assert last.grid * last.block >= 3 * 40 * 64


@pytest.mark.parametrize("name", ["break", "several rows"])
def test_a_loop_over_an_open_length(target, name):
    """Threads meet in inner loops, which may make no turn."""
    model = test_loops.parsed(test_loops.LOOPS[name])
    test_loops.check(model, (2, 7), dims=test_loops.DIMS, target=target)
