"""A module forbids what a GPU's driver would otherwise do, though no driver for a CPU does it."""

import re
import subprocess

import pytest

from mlfc.codegen.gpu.spirv.printer import kernel_module
from mlfc.target.vulkan import vulkan_limits
from mlfc.tir.dtype import FLOAT32
from mlfc.tir.expr import ZERO, Buffer, Var, const, op
from mlfc.tir.stmt import Barrier, For, Function, LaunchShape, Store, seq
from tests.external import tool

X, Y = (Buffer(name, (4,), FLOAT32) for name in "xy")
COPY = Store(Y, (ZERO,), X[ZERO])


def disassembled(body):
    function = Function("kernel", (X, Y), body, launch=LaunchShape(1, 4, 0))
    module = kernel_module(function, vulkan_limits({}))
    return subprocess.check_output([tool("spirv-dis"), "-"], input=module).decode()


@pytest.mark.parametrize(
    ("body", "is_coherent"),
    [
        (COPY, False),
        (seq(Barrier(), COPY), False),
        (seq(COPY, Barrier(), COPY), True),
        (For(Var("turn"), ZERO, const(2), seq(Barrier(), COPY)), True),
    ],
)
def test_stores_on_both_sides_of_a_barrier_are_coherent(body, is_coherent):
    assert ("Coherent" in disassembled(body)) == is_coherent


def test_arithmetic_rounds_to_even_in_the_order_that_is_written():
    x = X[ZERO]
    text = disassembled(Store(Y, (ZERO,), op("fma", x, x + x, op("raw_div", x * x, x - X[1]))))
    results = re.findall(r"(%\w+) = (?:OpF(?:Add|Sub|Mul|Div)|OpExtInst .* Fma) ", text)
    assert len(results) == 5
    assert sorted(re.findall(r"(%\w+) NoContraction", text)) == sorted(results)
    assert "RoundingModeRTE 32" in text
