"""Runs shared libraries that are for other machines: under wasmtime, QEMU and Wine."""

import os
import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import mlfc
from mlfc.mlf.description import read_description
from mlfc.mlf.module import first_state
from mlfc.runtime.sizes import front, input_sizes
from mlfc.shipping.link import compiler_for
from mlfc.shipping.platforms import platform_of
from mlfc.target import parse_target
from mlfc.target.triples import has_threads, system_of
from tests.external import packaged, tool, unavailable
from tests.sampling import FULL

WASM = "llvm -mtriple=wasm32-wasi"
RELAXED = f"{WASM} -mattr=+relaxed-simd"
ARM = "llvm -mtriple=armv7-linux-gnueabihf"
ARM_FMA = f"{ARM} -mcpu=cortex-a7"
WINDOWS = "llvm -mtriple=x86_64-windows-gnu"
WINDOWS_AVX2 = f"{WINDOWS} -mcpu=haswell"

HERE = Path(__file__).parent
ARM_ROOT = Path("/usr/arm-linux-gnueabihf")


def heavy(*programs):
    """Skip a test that only `make test-platforms` runs, or whose programs are missing."""
    if not (FULL or os.environ.get("MLFC_TEST_PLATFORMS") == "1"):
        pytest.skip("it takes long, so `make test-platforms` runs it")
    for name in programs:
        if not shutil.which(name):
            pytest.skip(f"{name} is not installed")


def launcher(target):
    """What goes before a program for that target. It skips the test if that cannot run."""
    match system_of(parse_target(target).triple):
        case "windows":
            heavy("wine")
            return ["env", "WINEDEBUG=-all", f"WINEPREFIX={_folder().name}/wine", "wine"]
        case "linux":
            if not (ARM_ROOT / "lib/libc.so.6").exists():
                unavailable("libc6-armhf-cross is not installed")
            cpu = parse_target(target).option("mcpu").replace("generic", "cortex-a8")
            return [tool("qemu-arm"), "-L", ARM_ROOT, "-cpu", cpu]
    packaged("wasmtime", "__init__.py")
    return []


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="mlfc-tests-", ignore_cleanup_errors=True)


def program(triple, path, *arguments):
    packaged("ziglang", "__main__.py")
    subprocess.run([*compiler_for(triple), "-O2", "-s", *arguments, "-o", path], check=True)
    return path


@cache
def _host(triple):
    return program(triple, Path(_folder().name) / f"{triple}.exe", HERE / "host.c")


def export(folder, model, target, *, threads=1, **options):
    packaged("ziglang", "__main__.py")
    launcher(target)
    triple = parse_target(target).triple
    path = folder / f"model{platform_of(triple).suffix}"
    threads = threads if has_threads(triple) else 1
    mlfc.build(model, target=target, threads=threads, **options).export(path)
    return path


class Foreign:
    """A library that is known only by its description, with the `run` of a loaded model."""

    def __init__(self, path):
        self._path, (self._module, _) = path, read_description(path)
        self._state = first_state(self._module.states).ljust(self._module.state_bytes, b"\0")

    def run(self, feeds):
        module = self._module
        arrays = [np.asarray(feeds[x.name]) for x in module.inputs]
        sizes = input_sizes(module, arrays)
        given = [np.array([sizes[x.name] for x in module.input_sizes], np.int64)] * bool(sizes)
        arguments = [x.tobytes() for x in (*arrays, *given)]
        first = len(arguments)
        # As floats these are NaN, which shows a read of what was never written.
        arguments += [
            b"\xff" * n for n in (*module.port_bytes[1], *(x.size for x in module.blocks))
        ]
        call = self._in_wasmtime if self._path.suffix == ".wasm" else self._in_host
        status, results = call(arguments + [self._state] * bool(module.states))
        self._state = results[-1]
        if status:
            raise mlfc.InputError(module.fault(status))
        outputs = results[first:]
        if module.output_sizes:
            found = np.frombuffer(outputs[len(module.outputs)], np.int64).tolist()
            sizes |= {x.name: n for x, n in zip(module.output_sizes, found, strict=True)}
        return {
            x.name: front(np.frombuffer(data, x.dtype).reshape(x.shape), x, sizes)
            for x, data in zip(module.outputs, outputs, strict=False)
        }

    def _in_host(self, arguments):
        module = self._module
        host = [*launcher(module.target), _host(module.linkage.triple)]
        data = b"".join(struct.pack("<I", len(x)) + x for x in arguments)
        command = [*host, self._path, str(module.threads)]
        done = subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True, timeout=300)
        status, *results = struct.unpack(
            "<i" + "".join(f"{len(x)}s" for x in arguments), done.stdout
        )
        return status, results

    def _in_wasmtime(self, arguments):
        import wasmtime

        engine = wasmtime.Engine()
        code = wasmtime.Module(engine, self._path.read_bytes())
        store = wasmtime.Store(engine)
        exports = wasmtime.Instance(store, code, []).exports(store)
        exports["_initialize"](store)
        memory = exports["memory"]

        def placed(data):
            start = (exports["malloc"](store, len(data) + 64) + 63) // 64 * 64
            memory.write(store, data or b"\0", start)
            return start

        starts = [placed(x) for x in arguments]
        status = exports["tvmgen_default_invoke"](store, placed(np.uint32(starts).tobytes()))
        places = zip(starts, arguments, strict=True)
        return status, [bytes(memory.read(store, at, at + len(x))) for at, x in places]
