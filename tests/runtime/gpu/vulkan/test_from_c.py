"""Whole models are valid SPIR-V, and give onnxruntime's results from C, under either executor."""

import runpy

import numpy as np
import onnx
import pytest

import mlfc
from mlfc.runtime.gpu.vulkan.devices import chosen_device
from tests.models import assert_same, reference, run
from tests.runtime.gpu.hosts import c_runner
from tests.sampling import SEED, sample
from tests.vulkan import assert_valid

pytestmark = [
    pytest.mark.slow,
    pytest.mark.requires_gpu("vulkan"),
    pytest.mark.usefixtures("validated"),
]
TINY = [f"{x}_{dtype}" for x in ("ad", "kws", "resnet8", "vww") for dtype in ("f32", "int8")]


def from_c(model, feeds, number, folder):
    """Cases take turns with the executors, and with the default target and the device's own."""
    target = chosen_device().target if number // 2 % 2 else "vulkan"
    library = mlfc.build(model, target=target, executor=("aot", "graph")[number % 2])
    assert_valid(library.module.files)
    return c_runner(library, folder / "c")(feeds)


def test_the_stress_cases(shared, tmp_path):
    cases = runpy.run_path(shared / "cases" / "stress_cases.py")["CASES"]
    for number, make in sample(enumerate(cases.values(), 1), 4, SEED):
        model, feeds = make()
        assert_same(from_c(model, feeds, number, tmp_path), reference(model, feeds), 1e-5)
    assert cases


@pytest.mark.parametrize("name", sample(TINY, 2, SEED))
def test_the_tiny_models(shared, name, tmp_path):
    model, peers = (
        onnx.load(shared / "tiny" / f"{name}.onnx"),
        np.load(shared / "tiny" / f"{name}.npz"),
    )
    feeds, output = {model.graph.input[0].name: peers["input"][:1]}, model.graph.output[0].name
    # Correct engines differ in rounding, so for integers the CPU's result is the oracle.
    expected = run(model, feeds) if "int8" in name else {output: peers["onnxruntime"][:1]}
    assert_same(from_c(model, feeds, TINY.index(name) * 3 // 2, tmp_path), expected)
