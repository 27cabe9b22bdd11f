"""Compiles float models for ROCm, and runs them on HIP's double. It fails on a spill or an error.

python -m tests.runtime.gpu.rocm_models MODEL.onnx ...

Each model's inputs are in the .npz file beside it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import mlfc
from tests.hip_kernels import beyond_registers, kernels_in
from tests.models import reference
from tests.runtime.gpu.double import HipDouble

TOLERANCE = 1e-5
"""Of an output's largest value."""


def check(path, target):
    feeds = dict(np.load(path.with_suffix(".npz")))
    library = mlfc.build(path, target=target, shapes={k: v.shape for k, v in feeds.items()})
    image = library.module.files[library.module.device.images[0]]
    outputs, expected = mlfc.load(library).run(feeds), reference(onnx.load(path), feeds)
    error = np.max([np.abs(outputs[k] - v).max() / np.abs(v).max() for k, v in expected.items()])
    registers, spills = [x[".vgpr_count"] for x in kernels_in(image)], beyond_registers(image)
    row = path.stem, target, len(registers), max(registers), len(spills), f"{error:.1e}"
    print(f"| {' | '.join(map(str, row))} |", flush=True)
    return error < TOLERANCE and not spills


def main():
    print("| Model | Target | Kernels | Most registers | Kernels that spill | Error |")
    passed = []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        HipDouble(Path(folder)).install(patch)
        patch.setenv("MLFC_CACHE", "off")
        for path in map(Path, sys.argv[1:]):
            for processor in "90a", "1100":
                patch.setenv("FAKE_HIP_ARCH", processor)
                passed.append(check(path, f"rocm -mcpu=gfx{processor}"))
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
