"""Both hosts keep to what a modest OpenCL device allows, and get the same results from it."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from mlfc.codegen.gpu.rounding import ROUNDED_FUNCTIONS
from mlfc.errors import ArchiveError
from mlfc.runtime.gpu import opencl
from tests.gpu_kernels import opencl_queue
from tests.models import Net, assert_same, reference
from tests.runtime.gpu.hosts import interposed, layers, run_from

pytestmark = pytest.mark.requires_gpu("opencl")
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def modest_loader(tmp_path_factory):
    return interposed(opencl.LIBRARY, HERE / "modest_opencl.c", tmp_path_factory.mktemp("modest"))


@pytest.fixture(params=["python", "c"])
def run(request, modest_loader, monkeypatch, tmp_path):
    """Builds and runs a `Net` on the modest device. A refusal is an `ArchiveError`."""
    monkeypatch.setattr(opencl, "LIBRARY", str(modest_loader))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(modest_loader.parent), prepend=":")
    return partial(run_from, request.param, tmp_path / "c")


@pytest.mark.parametrize("executor", ["aot", "graph"])
def test_a_model_is_spread_over_several_allocations(run, executor, monkeypatch):
    monkeypatch.setenv("MODEST_BYTES", "5000")
    assert_same(run(*layers(), target="opencl", executor=executor), reference(*layers()))


def test_a_tensor_that_no_allocation_holds_is_refused(run, monkeypatch):
    monkeypatch.setenv("MODEST_BYTES", "4095")
    with pytest.raises(ArchiveError, match=r"takes 4096 bytes.* at most 4095 at once"):
        run(*layers(), target="opencl")


def test_too_many_threads_are_refused_with_a_target_that_runs(run, monkeypatch):
    monkeypatch.setenv("MODEST_THREADS", "12")
    with pytest.raises(ArchiveError, match="CL_KERNEL_WORK_GROUP_SIZE") as error:
        run(*layers(), target="opencl")
    target = re.search("'(opencl .*)'", str(error.value))[1]
    assert_same(run(*layers(), target=target), reference(*layers()))


def test_quantising_is_exact_where_the_device_divides_roughly(run):
    net, scale = Net(), np.float32(0.3)
    net.QuantizeLinear(net.input(np.arange(-127.5, 127, dtype="f") * scale), scale, np.int8(0))
    assert_same(run(net.model(), net.feeds, target="opencl"), reference(net.model(), net.feeds))


@pytest.mark.parametrize("ulps", [-3, 0, 3])
def test_quotients_and_roots_are_rounded_correctly_from_any_guess(ulps):
    cl, queue = opencl_queue()
    source = ROUNDED_FUNCTIONS
    for guess in "m / n", "sqrt(m)":
        assert source.count(guess) == 1
        source = source.replace(guess, f"as_float(as_int({guess}) + {ulps})")
    source += """__kernel void both(__global float2* pairs) {
        float2 x = pairs[get_global_id(0)];
        pairs[get_global_id(0)] = (float2)(rounded_div(x.x, x.y), rounded_sqrt(x.x)); }"""
    info, rng = np.finfo("f"), np.random.default_rng(0)
    ends = np.float32([0, info.smallest_subnormal, info.tiny, 1, 2, 3, 4, 9, info.max, np.inf])
    ends = np.concatenate(
        [ends, np.nextafter(ends, 0), np.nextafter(ends[:-2], 99), -ends], dtype="f"
    )
    pairs = np.concatenate(
        [
            np.stack(np.meshgrid(ends, ends), -1).reshape(-1, 2),
            rng.integers(0, 2**32, (200_000, 2), np.uint32).view("f"),
            # Subnormal quotients are the only ones that can be halves.
            np.float32([[n * info.smallest_subnormal, 2] for n in range(9)]),
        ]
    )
    with np.errstate(all="ignore"):
        expected = np.stack([pairs[:, 0] / pairs[:, 1], np.sqrt(pairs[:, 0])], -1)
    buffer = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=pairs)
    program = cl.Program(queue.context, source).build(["-w"], cache_dir=False)
    cl.Kernel(program, "both")(queue, (len(pairs),), None, buffer)
    cl.enqueue_copy(queue, actual := np.empty_like(pairs), buffer)
    held = np.ones_like(pairs, bool)
    if not queue.device.single_fp_config & cl.device_fp_config.DENORM:
        held = ~((abs(pairs) < info.tiny).any(1, keepdims=True) | (abs(expected) < info.tiny))
    np.testing.assert_array_equal(actual[held], expected[held])
    assert (np.signbit(actual) == np.signbit(expected))[held & ~np.isnan(expected)].all()
