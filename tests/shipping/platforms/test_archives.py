"""C programs for other platforms call an archive's objects, whose structs differ there."""

import shlex
import subprocess

import pytest

import mlfc
from mlfc.shipping.link import compiler_for
from mlfc.target import parse_target
from tests.c_programs import FORMS, driver, unpack
from tests.models import Net, assert_same, normal, reference
from tests.sampling import FULL
from tests.shipping.platforms.machines import ARM, WINDOWS, launcher, program

pytestmark = pytest.mark.slow

MAPPED = """#include "tvmgen_default.h"
static _Alignas(64) char workspace[TVMGEN_DEFAULT_WORKSPACE_SIZE];
int main(void) {
  struct tvmgen_default_workspace_pools pools = {workspace};
  struct tvmgen_default_inputs inputs = tvmgen_default_map_inputs(&pools);
  *(float*)inputs.x = 7, *(float*)inputs.y = 3;
  if (tvmgen_default_run(&pools)) return 1;
  return *(float*)tvmgen_default_map_outputs(&pools).t0 == 4 ? 0 : 2;
}
"""


@pytest.mark.parametrize("form", FORMS if FULL else ["packed"])
def test_each_interface_with_32_bit_pointers(tmp_path, form):
    qemu, net = launcher(ARM), Net()
    net.Add(net.MatMul(net.input(normal(5, 24)), normal(24, 9)), net.input(normal(9)))
    command = shlex.join(compiler_for(parse_target(ARM).triple))
    # Zig's cache would give each form the driver that it compiled for the first.
    command += ' -O2 -s -DFOLDER="$PWD"'
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    compiler.chmod(0o755)
    linked = driver(tmp_path, net.model(), form, compiler=compiler, target=ARM, threads=2)
    assert_same(linked.run(net.feeds, *qemu), reference(net.model(), net.feeds))


@pytest.mark.parametrize("target", [ARM, WINDOWS])
def test_structs_of_one_pointer_and_of_two_are_returned(tmp_path, target):
    command, net = launcher(target), Net()
    net.Sub(net.input(normal(1), "x"), net.input(normal(1), "y"))
    unpack(tmp_path, mlfc.build(net.model(), target=target, threads=1, io_in_workspace=True))
    (tmp_path / "main.c").write_text(MAPPED)
    files = tmp_path / "main.c", *tmp_path.glob("codegen/host/lib/*.o")
    headers = f"-I{tmp_path}/codegen/host/include"
    path = program(parse_target(target).triple, tmp_path / "main.exe", headers, *files)
    subprocess.run([*command, path], check=True, timeout=300)
