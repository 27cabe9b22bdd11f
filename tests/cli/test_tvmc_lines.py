"""Whole command lines as TVM's users and their tools write them, through the real compiler."""

import json

import numpy as np
import onnx
import pytest

from mlfc.mlf import read_archive, read_params
from tests.external import tool
from tests.models import Net, assert_same, normal, reference

COMMON = "--runtime crt --pass-config tir.disable_vectorize=True --opt-level 3 -f mlf"


@pytest.fixture(autouse=True)
def net(cli):
    net = Net()
    hidden = net.Softmax(net.MatMul(net.input(normal(2, 8), "x"), normal(8, 8)))
    net.MatMul(hidden, normal(8, 4))
    onnx.save(net.model(), "m.onnx")
    np.savez("in.npz", **net.feeds)
    return net


def run_and_compare(cli, net, flags=""):
    cli(f"run m.tar --input in.npz --output out.npz {flags}")
    assert_same(dict(np.load("out.npz")), reference(net.model(), net.feeds))


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--target 'cmsis-nn -mcpu=cortex-m55, c'", "Helium"),
        ("--target cmsis-nn,c --target-cmsis-nn-mcpu cortex-m55", "Helium"),
        ("--target 'c -mcpu=stm32f407'", "SMLAD"),
        ("--target 'c -mcpu=esp32'", "plain C"),
        ("--target 'opencl, llvm'", "OpenCL"),
    ],
)
def test_compile_and_inspect_name_the_kernels(cli, flags, word):
    assert f"kernels: {word}" in cli(f"compile m.onnx -o m.tar {flags}").out
    assert ["kernels", word.split()[0]] in [
        x.split()[:2] for x in cli("inspect m.tar").out.split("\n")
    ]
    (report,) = json.loads(cli("inspect m.tar --json").out)["modules"]
    assert report["instruction_set"].startswith(word)


@pytest.mark.parametrize("target", ["c", "llvm"])
def test_a_graph_with_linked_weights_runs(cli, net, target):
    flags = "--executor graph --runtime-crt-system-lib 1 --executor-graph-link-params 1"
    cli(f"compile m.onnx --target {target} {COMMON} {flags} --output m.tar")
    assert not read_params(read_archive("m.tar")[0].files["parameters/default.params"])
    run_and_compare(cli, net, "--profile")


def test_a_system_lib_has_a_registry(cli, net):
    cli(f"compile m.onnx --target c {COMMON} --executor aot --runtime-crt-system-lib 1 -o m.tar")
    (module,) = read_archive("m.tar")
    assert b"TVMSystemLibEntryPoint" in bytes(module.files["codegen/host/src/default_lib0.c"])
    run_and_compare(cli, net)


def test_a_board_runs_tvms_names_and_an_allocated_workspace(cli, net):
    flags = "--output-names tvm --pass-config tir.usmp.enable=False"
    cli(f"compile m.onnx --target 'c -mcpu=cortex-m4' {COMMON} {flags} -o m.tar")
    run_and_compare(cli, net)
    for name in ("make", "arm-none-eabi-gcc", "qemu-system-arm"):
        tool(name)
    run_and_compare(cli, net, "--board cortex-m4")
