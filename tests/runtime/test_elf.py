"""Our linker of ELF objects. Every test that runs a model uses it for this machine's."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

import mlfc
from mlfc.mlf.names import main_symbol
from mlfc.runtime.elf import Image
from tests.external import tool
from tests.models import Net, assert_same, normal, reference

BASE = 0x7000000000
"""Too far from the program for a branch, so that its functions are reached through stubs."""

# With no input, it prints the addresses of what the image imports.
HOST = """
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <math.h>
int main(int count, char** words) {
  void* imports[] = {%(imports)s};
  if (count == 1) return !fwrite(imports, sizeof imports, 1, stdout);
  char* base = mmap((void*)%(base)d, 1 << 24, 7, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  char *x = base + %(size)d, *y = x + (1 << 20);
  if (!fread(base, 1, 1 << 24, stdin)) return 1;
  ((int (*)(int))(base + atol(words[1])))(2);
  int status = ((int (*)(void*, void*, void*))(base + atol(words[2])))(x, y, y + (1 << 20));
  fwrite(y, 4, 64 * 64, stdout);
  return status;
}
"""


@pytest.fixture(scope="module")
def net():
    net = Net()
    net.Softmax(net.Sin(net.MatMul(net.input(normal(64, 64)), normal(64, 64))))
    return net


@pytest.mark.slow
def test_aarch64(net, tmp_path):
    module = mlfc.build(net.model(), target="llvm -mtriple=aarch64-linux-gnu", threads=2).module
    members = *module.linkage.objects, module.linkage.constants_member
    image = Image(bytes(module.files[member]) for member in members)
    names = []
    image.write(memoryview(bytearray(image.size)), BASE, {}, lambda x: names.append(x) or 8)
    values = {"imports": ", ".join(names), "base": BASE, "size": image.size}
    (tmp_path / "host.c").write_text(HOST % values)
    compiler, host = tool("aarch64-linux-gnu-gcc"), [tool("qemu-aarch64"), tmp_path / "a.out"]
    subprocess.run([compiler, "-static", "host.c", "-lm", "-pthread"], cwd=tmp_path, check=True)
    found = np.frombuffer(subprocess.check_output(host), np.int64).tolist()

    memory = bytearray(image.size)
    addresses = image.write(memoryview(memory), BASE, {}, dict(zip(names, found, strict=True)).get)
    entries = [str(addresses[x] - BASE) for x in ("mlfc_pool_start", main_symbol("default"))]
    data = subprocess.check_output([*host, *entries], input=memory + net.feeds["x0"].tobytes())
    actual = {module.outputs[0].name: np.frombuffer(data, np.float32).reshape(64, 64)}
    assert_same(actual, reference(net.model(), net.feeds))


@pytest.mark.parametrize("kept", [0, 20, 1000, -100])
def test_a_truncated_object_is_an_error(net, kept):
    module = mlfc.build(net.model()).module
    member = module.linkage.objects[0]
    files = {**module.files, member: module.files[member][:kept]}
    with pytest.raises(mlfc.ArchiveError, match="does not link"):
        mlfc.load(mlfc.Library(replace(module, files=files)))
