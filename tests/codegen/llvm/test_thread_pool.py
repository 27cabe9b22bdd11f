"""The thread pool, linked into C programs for both architectures and loaded with no linker."""

import ctypes
import platform
import re
import subprocess
import threading
import time
from pathlib import Path

import llvmlite.binding as llvm
import psutil
import pytest

import mlfc
from mlfc.codegen.llvm.thread_pool import thread_pool_ir
from mlfc.errors import UnsupportedError
from tests.external import tool

HOST = {"arm64": "aarch64"}.get(platform.machine(), platform.machine())
INCLUDE = Path(mlfc.__file__).parent / "runtime" / "include"
DRIVER = Path(__file__).with_name("thread_pool_scenarios.c")
SCENARIOS = re.findall(r"^ +SCENARIO\((\w+)\)", DRIVER.read_text(), re.MULTILINE)
TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def pool_object(arch, triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    module = llvm.parse_assembly(thread_pool_ir(arch))
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    return machine.emit_object(module)


def link(folder, compiler, pool, *flags):
    (folder / "pool.o").write_bytes(pool)
    strict = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-pthread"]
    command = [compiler, *strict, *flags, f"-I{INCLUDE}", DRIVER, "pool.o", "-o", "scenarios"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "scenarios"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def native_program(tmp_path_factory):
    pool = pool_object(HOST, llvm.get_process_triple())
    return link(tmp_path_factory.mktemp("native"), tool("cc"), pool)


@pytest.fixture(scope="module")
def aarch64_program(tmp_path_factory):
    pool = pool_object("aarch64", "aarch64-linux-gnu")
    return link(tmp_path_factory.mktemp("aarch64"), tool("aarch64-linux-gnu-gcc"), pool, "-static")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_native(native_program, scenario):
    run(native_program, scenario)


# qemu-user itself aborts when the child of a threaded process starts a thread.
@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "forked_children"])
def test_aarch64(aarch64_program, scenario):
    run(tool("qemu-aarch64"), aarch64_program, scenario)


@pytest.mark.parametrize(
    ("arch", "triple"), [("x86_64", "x86_64-apple-darwin"), ("aarch64", "arm64-apple-darwin")]
)
def test_compiles_for_macos(arch, triple):
    assert b"_mlfc_parallel_for" in pool_object(arch, triple)


def test_unknown_architecture_names_the_known_ones():
    with pytest.raises(UnsupportedError, match=r"'riscv64'.*x86_64 or aarch64"):
        thread_pool_ir("riscv64")


@pytest.fixture
def loaded():
    """The pool's start, stop and parallel_for, linked into this process by LLVM."""
    signatures = {
        "mlfc_pool_start": ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int32),
        "mlfc_pool_stop": ctypes.CFUNCTYPE(None),
        "mlfc_parallel_for": ctypes.CFUNCTYPE(
            None, TASK, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64
        ),
    }
    builder = llvm.JITLibraryBuilder().add_current_process()
    builder.add_object_img(pool_object(HOST, llvm.get_process_triple()))
    for name in signatures:
        builder.export_symbol(name)
    jit = llvm.create_lljit_compiler()
    library = builder.link(jit, "pool")
    start, stop, parallel_for = (kind(library[name]) for name, kind in signatures.items())
    yield start, stop, parallel_for
    stop()


def test_loads_without_a_linker(loaded):
    start, _, parallel_for = loaded
    everyone, calls = threading.Barrier(3, timeout=60), []

    def task(_context, index, slot):
        everyone.wait()
        calls.append((index, slot))

    assert start(3) == 0
    parallel_for(TASK(task), None, 3, 8)
    assert sorted(calls) == [(0, 0), (1, 1), (2, 2)]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux gives each thread's status")
def test_idle_workers_sleep_and_stopped_ones_exit(loaded):
    start, stop, _ = loaded

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    assert start(4) == 0
    workers = threads() - before
    assert len(workers) == 3
    eventually(lambda: all(psutil.Process(id).status() == psutil.STATUS_SLEEPING for id in workers))
    stop()
    eventually(lambda: not workers & threads())
