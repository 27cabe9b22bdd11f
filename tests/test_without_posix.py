"""Importing and compiling, in a process that lacks what Python has only on POSIX systems."""

import subprocess
import sys
from pathlib import Path

import onnx

import mlfc
from mlfc.mlf import read_archive
from tests.models import Net, assert_same, normal, reference

HIDING = """
import ctypes, mmap, os, re, signal, sys
# Python's own modules and these libraries ask the system's name, and not what it has.
import asyncio, multiprocessing.connection, numpy, onnx, psutil, shutil, subprocess, tempfile

for name in "fcntl resource pwd grp termios pty tty".split():
    sys.modules[name] = None
for module, names in {
    os: "fork.*|register_at_fork|sched_.*|get(e?[ug]id|pgid)|setsid|killpg|f?chown|fchmod|"
    "p(read|write)v?|fstatvfs|ST_.*|.*xattr|sysconf|uname|WNOHANG|RTLD_.*|memfd_create|pipe2|"
    "O_(NONBLOCK|CLOEXEC|NOFOLLOW|DIRECTORY|PATH)|posix_f.*",
    mmap: "MAP_.*|PROT_.*|MADV_.*",
    signal: "SIG(URG|KILL|ALRM|CHLD|HUP|PIPE|_BLOCK)|pthread_.*|sigwait|alarm|setitimer",
}.items():
    for name in filter(re.compile(names).fullmatch, dir(module)):
        delattr(module, name)
"""
SCRIPT = """
import mlfc, mlfc.cli, mlfc.tuning, pytest

for _ in "miss", "hit":
    library = mlfc.build("m.onnx", threads=2)
    library.export("m.tar")
mlfc.build("m.onnx", target="c -mcpu=cortex-m4").export("c.tar")
assert mlfc.InferenceSession("m.onnx").get_inputs()[0].name == "x"

open("r.jsonl", "w").write('{"version":1,"ker')
mlfc.tuning.JSONDatabase("r.jsonl").commit(mlfc.tuning.Record("k", "c", 1, "f", [], None, {}, []))
assert mlfc.tuning.JSONDatabase("r.jsonl").unreadable == 1 and len([*open("r.jsonl")]) == 2

with pytest.raises(mlfc.ArchiveError, match="only on Linux and macOS"):
    mlfc.load("m.tar")
with pytest.raises(mlfc.UnsupportedError, match="Linux or macOS"):
    mlfc.tune("m.onnx", records="t.jsonl", trials=1)
"""


def test_importing_and_compiling(tmp_path):
    net = Net()
    # The weights are enough to be mapped from the file.
    net.Softmax(net.MatMul(net.input(normal(1, 1024), "x"), normal(1024, 1100)))
    onnx.save(net.model(), tmp_path / "m.onnx")
    root = f"import sys; sys.path.insert(0, {str(Path(mlfc.__file__).parents[1])!r})"
    cache = "\nos.environ['MLFC_CACHE'] = 'cache'"
    subprocess.run([sys.executable, "-c", root + HIDING + cache + SCRIPT], cwd=tmp_path, check=True)
    assert_same(mlfc.load(tmp_path / "m.tar").run(net.feeds), reference(net.model(), net.feeds))
    assert read_archive(tmp_path / "c.tar")[0].target.startswith("c ")
    assert list((tmp_path / "cache").iterdir())
