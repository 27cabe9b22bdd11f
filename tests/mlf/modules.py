"""Modules made up for tests, which need no compiler."""

from dataclasses import replace

import numpy as np

from mlfc.mlf import KernelInfo, Linkage, Module, TensorInfo, write_params


def tensor(name, shape=(2,), dtype="float32"):
    return TensorInfo(name, shape, np.dtype(dtype))


def module(name="default", **changes):
    code, constants = (f"codegen/host/lib/{name}_lib{n}.o" for n in range(2))
    plain = Module(
        name=name,
        target="llvm -keys=cpu",
        executor="aot",
        inputs=(tensor("z:0", (1, 3)), tensor("a", (), "int64")),
        outputs=(tensor("logits", (1, 2)),),
        workspace_bytes=192,
        constants_bytes=1000,
        alignment=64,
        threads=2,
        kernels=(KernelInfo(f"tvmgen_{name}_fused_add", 16, ("/add",)),),
        faults={2: "an index is out of range", -1: "wrong arguments"},
        linkage=Linkage("x86_64-unknown-linux-gnu", ("sse2",), (code,), constants, 64),
        files={
            code: b"code",
            constants: memoryview(np.random.default_rng(0).bytes(1064)),
            f"parameters/{name}.params": write_params({}),
            "runtime/include/empty.h": b"",
            "runtime/pool.o": b"pool",
        },
    )
    return replace(plain, **changes)
