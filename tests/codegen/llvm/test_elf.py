"""Objects that are merged work as they do apart, under the system's linker."""

import subprocess

import pytest

import mlfc
from mlfc.codegen.llvm.elf import merged
from mlfc.codegen.llvm.objects import compile_object
from mlfc.target import parse_target
from tests.external import tool
from tests.pinned.models import classifier

PART = """
@text = private constant [3 x i8] c"{n}{n}\\00"
declare i32 @puts(ptr)
declare double @f{next}(double)
define internal double @own(double %x) noinline {{
  %y = fmul double %x, {n}.25
  ret double %y
}}
define double @f{n}(double %x) {{
  call i32 @puts(ptr @text)
  %y = call double @own(double %x)
  %z = call double @f{next}(double %y)
  ret double %z
}}
"""
MAIN = """#include <stdio.h>
double f1(double);
double f4(double x) { return x; }
int main(void) { printf("%g", f1(64)); }
"""


@pytest.mark.parametrize(
    ("target", "tools"),
    [
        ("llvm", ["cc"]),
        ("llvm -mtriple=aarch64-linux-gnu", ["aarch64-linux-gnu-gcc", "qemu-aarch64"]),
    ],
)
def test_each_part_keeps_its_own_constants_and_finds_the_others(tmp_path, target, tools):
    compiler, *emulator = map(tool, tools)
    texts = (PART.format(n=n, next=n + 1) for n in (2, 1, 3))
    objects = [compile_object([text], parse_target(target)) for text in texts]
    (tmp_path / "all.o").write_bytes(merged(objects))
    (tmp_path / "main.c").write_text(MAIN)
    flags = ["-static"] * bool(emulator)
    subprocess.run(
        [compiler, *flags, "-Wl,--fatal-warnings", "main.c", "all.o"], cwd=tmp_path, check=True
    )
    assert subprocess.check_output([*emulator, tmp_path / "a.out"]) == b"11\n22\n33\n585"


def test_mach_o_kernels_are_in_one_object_too():
    module = mlfc.build(classifier()[0], target="llvm -mtriple=arm64-apple-darwin").module
    kernels = bytes(module.files["codegen/host/lib/default_lib1.o"])
    assert kernels.startswith(b"\xcf\xfa\xed\xfe") and module.kernels
    assert all(x.name.encode() in kernels for x in module.kernels)
